//! The joiner fails in the middle of a join. Going from one voter to two is the hardest case, so all use that.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::build::has_voters;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, PLANE};
use crate::e2e::quorate::Event;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::{Direction, Host, Lab};

/// A progress line's verb and kind.
type Moment = (&'static str, &'static str);
type Action = fn(&Lab, Host) -> Result<()>;

const AFTER_PROMOTION: Moment = ("done", "promote-learner");
const EVERY_STEP: [Moment; 5] = [
    ("start", "add-learner"),
    ("start", "start-learner"),
    ("start", "await-learner"),
    ("start", "promote-learner"),
    AFTER_PROMOTION,
];

pub fn after_promotion(world: &mut World) -> Result<()> {
    fail_joins(world, &[AFTER_PROMOTION], Lab::off, Lab::on)
}

pub fn power_loss(world: &mut World) -> Result<()> {
    fail_joins(world, &EVERY_STEP, Lab::off, Lab::on)
}

pub fn link_loss(world: &mut World) -> Result<()> {
    fail_joins(world, &EVERY_STEP, Lab::cut, Lab::heal)
}

fn fail_joins(world: &World, moments: &[Moment], fault: Action, repair: Action) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES);
    let two = one.clone().with(&[N2], PLANE);
    let kubectl = world.build(&one)?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.write(&two)?;

    for &(verb, kind) in moments {
        world.say(format!("n2 fails at `{verb} {kind}`"));
        let mut run = world.quorate("apply --yes").start()?;
        run.until(verb, kind)?;
        run.paused(|| fault(&world.lab, N2))?;
        let start = Instant::now();
        let outcome = run.finish()?.exited(1)?;
        let mut remedy = "by itself".to_owned();
        // etcd says at once whether there is a quorum; the API server may need longer to notice.
        if world.etcd(N1).etcdctl("endpoint health").is_err() {
            let command =
                named_command(&outcome.stderr).with_context(|| format!("no way out is named in {outcome}"))?;
            world.quorate(&format!("{command} --yes")).succeed()?;
            remedy = format!("by `{command}`");
        }
        writer.await_writes(90)?;
        world.figure(format!("{verb} {kind}: settled {remedy} in {} s", start.elapsed().as_secs()));
        world.etcd(N1).has_voters(&[N1])?;
        repair(&world.lab, N2)?;
    }

    world.say("n2 is back, and joins");
    world.apply(&two)?;
    has_voters(world, &[N1, N2])?;
    kubectl.has_ready_nodes(&[N1, N2])?;
    writer.verify(world, N2)
}

/// Each fault comes after the probes, so that only the wait for the learner can name it.
pub fn diagnosed(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES);
    let kubectl = world.build(&one)?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.write(&one.with(&[N2], &["etcd"]))?;
    let lab = &world.lab;
    let fails_with = |words: &str, fault: &dyn Fn() -> Result<()>| {
        world.say(format!("the learner's failure is named: {words}"));
        let mut run = world.quorate("apply --yes").start()?;
        run.until("start", "add-learner")?;
        run.paused(fault)?;
        let outcome = run.finish()?.exited(1)?;
        let error = outcome.stderr.split_once("\nerror: ").map_or("", |(_, error)| error);
        ensure!(error.contains(words) && error.contains("rolled back"), "wanted {words:?} from {outcome}");
        world.etcd(N1).has_voters(&[N1])
    };

    let own_key = "/etc/kubernetes/pki/etcd/peer.key";
    fails_with("has not started", &|| lab.sh(N2, &format!("mv {own_key} /root")).map(drop))?;
    let self_sign = format!("openssl req -x509 -key {own_key} -subj /CN=n2 -out /etc/kubernetes/pki/etcd/peer.crt");
    fails_with("a certificate is refused", &|| lab.sh(N2, &self_sign).map(drop))?;
    fails_with("are unreachable for each other", &|| lab.block_port(N2, 2380, Direction::Out))?;
    lab.heal(N2)?;

    world.quorate("apply --yes").succeed()?;
    has_voters(world, &[N1, N2])?;
    writer.verify(world, N1)
}

/// The first command that a failure's message names, leaving out the progress above it.
fn named_command(stderr: &str) -> Option<&'static str> {
    let message: String = stderr.lines().filter(|line| Event::parse(line).is_none()).collect();
    let found = ["recover", "remove n2", "apply"].map(|command| (message.find(&format!("quorate {command}")), command));
    found.into_iter().filter(|(position, _)| position.is_some()).min().map(|(_, command)| command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_command_of_the_message_is_the_way_out() {
        let stderr = "[   1.0s] n2 fail confirm-voter: try quorate apply\nRun `quorate recover`, then `quorate apply`.";
        assert_eq!(named_command(stderr), Some("recover"));
        assert_eq!(named_command("error: it broke"), None);
    }
}
