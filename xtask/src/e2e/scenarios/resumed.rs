//! `restore`, `recover` and `rotate-ca` are killed around every kind of step, and once by a power cut.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::build::has_voters;
use super::disasters::{VIRTUAL_IP, rejoin, with_virtual_ip};
use super::production::settles;
use super::{N1, N2, N3, N4};
use crate::cluster_file::{ALL_ROLES, PLANE, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;
use crate::process::Run;

const RESTORE: &str = "restore all.tar.gz --confirm lab";
const PLANES: [Host; 3] = [N1, N2, N3];

/// One job, run again and again. Each run is killed at the first start or end of a kind of step that none has died at.
struct Ordeal<'a> {
    command: &'a str,
    /// This host loses power as this kind of step first starts.
    power_cut: (Host, &'a str),
    /// Called after each kill, with its moment. Gives the job's phase, each of which has its own kills, or `None` at its end.
    after_kill: &'a dyn Fn(&str) -> Result<Option<String>>,
}

impl Ordeal<'_> {
    fn run(&self, world: &World) -> Result<()> {
        let (mut moments, mut phase, mut was_cut) = (BTreeSet::new(), Some(String::new()), false);
        while let Some(now) = &phase {
            let mut run = world.quorate(self.command).start()?;
            let moment = loop {
                let Some(event) = run.next_event()? else { break None };
                let moment = match (event.verb.as_str(), event.kind.as_str()) {
                    ("start" | "done", kind) => format!("{} {kind}", event.verb),
                    // Only its words tell the parts of this step apart.
                    (_, "shrink-etcd") => event.text.replace(|letter: char| letter.is_ascii_digit(), ""),
                    _ => continue,
                };
                if moments.insert((now.clone(), moment.clone())) {
                    break Some(moment);
                }
            };
            let Some(moment) = moment else {
                run.finish()?.exited(0)?;
                break;
            };
            let (host, kind) = self.power_cut;
            if !was_cut && moment == format!("start {kind}") {
                world.say(format!("{host} loses power at {moment}"));
                world.lab.off(host)?;
                run.kill()?;
                world.lab.on(host)?;
                was_cut = true;
            } else {
                world.say(format!("killed at {moment}"));
                run.kill()?;
            }
            phase = (self.after_kill)(&moment)?;
        }
        ensure!(was_cut, "`{}` never came among {moments:?}", self.power_cut.1);
        world.figure(format!("`{}` was killed {} times", self.command, moments.len()));
        Ok(())
    }
}

/// The cluster that an undisturbed restore gives: the backup's data, behind the virtual IP, and just the file's Nodes.
fn is_restored(world: &World, kubectl: &Kubectl, planes: &[Host]) -> Result<()> {
    kubectl.await_writable(30)?;
    let names = kubectl.list("configmaps")?;
    ensure!(names.contains_key("earlier") && !names.contains_key("later"), "there are {:?}", names.keys());
    has_voters(world, planes)?;
    kubectl.await_heartbeats(planes, 60)?;
    kubectl.has_ready_nodes(planes)?;
    settles(world)?;
    let said = world.quorate("status --output json").succeed()?.printed();
    ensure!(!said.contains("-unfinished"), "status says {said}");
    Ok(())
}

fn back_up(world: &World, planes: &[Host]) -> Result<Kubectl> {
    let kubectl = world.build(&with_virtual_ip(world).with(planes, ALL_ROLES))?;
    kubectl.command("create configmap earlier").run()?;
    world.quorate("backup all.tar.gz").succeed()?;
    kubectl.command("create configmap later").run()?;
    Ok(kubectl)
}

/// Between the halt and the start, every command names the restore.
fn is_named(world: &World, moment: &str) -> Result<Option<String>> {
    if moment == "done swap-data" {
        for command in ["plan", "doctor", "recover --yes"] {
            world.check(&format!("{command} names the restore"), || {
                let outcome = world.quorate(&format!("{command} --output json")).finish()?;
                outcome.finding("error", "restore-unfinished")?;
                outcome.mentions(RESTORE)
            });
        }
    }
    Ok(Some(String::new()))
}

pub fn restore_in_place(world: &mut World) -> Result<()> {
    let kubectl = back_up(world, &PLANES)?;
    Ordeal { command: RESTORE, power_cut: (N2, "swap-data"), after_kill: &|moment| is_named(world, moment) }
        .run(world)?;
    is_restored(world, &kubectl, &PLANES)
}

pub fn restore_on_blank_hosts(world: &mut World) -> Result<()> {
    let kubectl = back_up(world, &[N4])?;
    world.lab.off(N4)?;
    world.write(&with_virtual_ip(world).with(&PLANES, ALL_ROLES))?;
    Ordeal { command: RESTORE, power_cut: (N2, "swap-data"), after_kill: &|moment| is_named(world, moment) }
        .run(world)?;
    is_restored(world, &kubectl, &PLANES)
}

pub fn recover(world: &mut World) -> Result<()> {
    let kubectl = world.build(&world.file().with(&[N1], ALL_ROLES).with(&[N2], PLANE))?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.lab.off(N2)?;
    let after_kill = &|_: &str| Ok(Some(String::new()));
    Ordeal { command: "recover --yes", power_cut: (N1, "shrink-etcd"), after_kill }.run(world)?;
    has_voters(world, &[N1])?;
    writer.await_writes(90)?;
    world.lab.on(N2)?;
    rejoin(world)?;
    has_voters(world, &[N1, N2])?;
    writer.verify(world, N2)
}

pub fn rotate_ca(world: &mut World) -> Result<()> {
    let hosts = [N1, N2];
    let old = world.build(&world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER))?;
    let authority = || world.lab.sh(N1, "cat /etc/kubernetes/pki/ca.crt");
    let first = authority()?;
    old.command("create configmap earlier").run()?;
    let after_kill = &|moment: &str| {
        let journal = world.lab.sh(N1, "cat /var/lib/quorate/ca-rotation.json 2>/dev/null || true")?;
        let Ok(journal) = serde_json::from_str::<serde_json::Value>(&journal) else {
            return Ok((authority()? == first).then(String::new));
        };
        if moment == "done write-authorities" {
            world.quorate("doctor").finish()?.mentions("rotate-ca")?;
        }
        Ok(Some(journal["phase"].to_string()))
    };
    Ordeal { command: "certs rotate-ca --all --yes", power_cut: (N1, "write-authorities"), after_kill }.run(world)?;
    let last = authority()?;
    ensure!(!last.contains(first.trim()) && last.matches("BEGIN").count() == 1, "ca.crt is {last}");
    let new = world.kubectl()?;
    new.await_heartbeats(&hosts, 60)?;
    new.has_ready_nodes(&hosts)?;
    new.get("configmap earlier")?;
    settles(world)
}

pub fn restore_three(world: &mut World) -> Result<()> {
    let kubectl = back_up(world, &PLANES)?;
    // In the fourth incident, the virtual IP needed rights that could be granted only through it.
    world.check("one apply brings up the virtual IP, and no part of the cluster dials it", || {
        ensure!(std::fs::read_to_string(world.path("kubeconfig"))?.contains(VIRTUAL_IP), "kubectl does not use it");
        let mut servers = kubectl.get("configmap kube-proxy -n kube-system")?["data"].to_string();
        for host in PLANES {
            servers += &world
                .lab
                .sh(host, "cd /etc/kubernetes; grep server kubelet.conf controller-manager.conf scheduler.conf")?;
        }
        ensure!(servers.contains("https://") && !servers.contains(VIRTUAL_IP), "they dial {servers}");
        Ok(())
    });
    world.figure(format!("restored in {:.0} s", world.quorate(RESTORE).succeed()?.seconds));
    is_restored(world, &kubectl, &PLANES)?;
    crate::e2e::workload::run(&kubectl, N1, N2)
}
