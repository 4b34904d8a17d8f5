//! Quorate itself is stopped halfway.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::build::{changes_nothing, has_voters, is_complete};
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, PLANE};
use crate::e2e::quorate::Running;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;

const KILLS: usize = 6;

pub fn killed(world: &mut World) -> Result<()> {
    let hosts = [N1, N2, N3];
    world.write(&world.file().with(&hosts, ALL_ROLES))?;
    let planned = world.quorate("plan --output json").succeed()?.steps()?;
    let mut first = world.quorate("apply --yes").start()?;
    while !planned.contains(&first.next_event()?.context("the first apply ended before any step")?.kind) {}
    world.check("a second apply refuses, and names the first", || {
        let finding = world.quorate("apply --yes --output json").finish()?.refused("locked")?;
        let names_holder = finding.text.contains(&first.pid().to_string()) && finding.text.contains("root");
        ensure!(names_holder, "it does not name root's process {}: {}", first.pid(), finding.text);
        Ok(())
    });
    first.kill()?;

    let mut random = fastrand::Rng::with_seed(world.seed);
    let (mut kills, mut authorities) = (1, BTreeSet::new());
    while kills < KILLS {
        // Each run gets about its share of the steps, which spreads the kills over the whole build.
        let share = planned.len() / (KILLS - 1);
        let mut run = world.quorate("apply --yes").start()?;
        let Some(kind) = skip_starts(&mut run, random.usize(share / 2..=share * 3 / 2) + 1)? else {
            run.finish()?.exited(0)?;
            break;
        };
        std::thread::sleep(Duration::from_millis(random.u64(..300)));
        run.kill()?;
        kills += 1;
        world.say(format!("killed after the start of {kind}"));
        authorities.extend(certificate_authorities(world, &hosts)?);
    }
    ensure!(kills > 2, "only {kills} kills landed");
    world.figure(format!("{kills} kills with seed {}", world.seed));

    world.quorate("apply --yes").succeed()?;
    world.check("there has only ever been one CA", || {
        let now = certificate_authorities(world, &hosts)?;
        ensure!(now.len() == hosts.len(), "only {} hosts have a CA", now.len());
        authorities.extend(now);
        ensure!(authorities.len() == 1, "there have been {authorities:?}");
        Ok(())
    });
    world.check("there is one etcd cluster", || {
        let ids = hosts.iter().map(|&host| Ok(world.etcd(host).status()?.header.cluster_id));
        let ids = ids.collect::<Result<BTreeSet<_>>>()?;
        ensure!(ids.len() == 1, "there are the clusters {ids:?}");
        has_voters(world, &hosts)
    });
    is_complete(&world.kubectl()?, &hosts)?;
    changes_nothing(world, &hosts)
}

/// Lets `count` steps start, and returns the last one's kind.
fn skip_starts(run: &mut Running, mut count: usize) -> Result<Option<String>> {
    while let Some(event) = run.next_event()? {
        count -= usize::from(event.verb == "start");
        if count == 0 {
            return Ok(Some(event.kind));
        }
    }
    Ok(None)
}

/// The hash of the cluster's CA on each host that has one.
fn certificate_authorities(world: &World, hosts: &[Host]) -> Result<Vec<String>> {
    let hashes =
        hosts.iter().map(|&host| world.lab.sh(host, "sha256sum /etc/kubernetes/pki/ca.crt 2>/dev/null || true"));
    Ok(hashes.collect::<Result<Vec<_>>>()?.into_iter().filter(|hash| !hash.is_empty()).collect())
}

pub fn join(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES);
    let two = one.clone().with(&[N2], PLANE);
    let kubectl = world.build(&one)?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.write(&two)?;

    world.say("Ctrl-C removes the learner and cleans its host");
    let run = join_until_learning(world)?;
    run.ctrl_c()?;
    let outcome = run.finish()?;
    ensure!(outcome.code.is_some_and(|code| code != 0), "wanted an orderly failure from {outcome}");
    world.etcd(N1).has_voters(&[N1])?;
    world.lab.sh(N2, "if pgrep -lx etcd; then exit 1; fi; test ! -e /var/lib/etcd/member")?;
    world.lab.heal(N2)?;

    world.say("after kill -9, the next run finishes the join");
    join_until_learning(world)?.kill()?;
    ensure!(world.etcd(N1).members()?.iter().any(|member| member.is_learner), "the kill left no learner");
    world.lab.heal(N2)?;
    world.apply(&two)?.finding("warning", "even-voters")?;
    has_voters(world, &[N1, N2])?;

    world.say("another tool's leftover learner makes way");
    world.etcd(N1).add_ghost(Host(40), true)?;
    world.apply(&two.with(&[N3], PLANE))?;
    has_voters(world, &[N1, N2, N3])?;
    kubectl.has_ready_nodes(&[N1, N2, N3])?;
    writer.verify(world, N3)
}

/// Starts n2's join, and slows its link so much that it stays a learner until healed.
fn join_until_learning(world: &World) -> Result<Running> {
    let mut run = world.quorate("apply --yes").start()?;
    run.until("start", "add-learner")?;
    run.paused(|| world.lab.slow(N2, 200))?;
    run.until("start", "await-learner")?;
    Ok(run)
}
