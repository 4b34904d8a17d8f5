//! The worst day: a lost quorum whose members come back, and a cluster that has lost every control plane.

use anyhow::{Result, ensure};

use super::build::has_voters;
use super::production::settles;
use super::{N1, N2, N3, N4};
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;
use crate::process::{Run, eventually};

pub(super) const VIRTUAL_IP: &str = "198.18.1.100";

pub(super) fn with_virtual_ip(world: &World) -> ClusterFile {
    world.file().set("endpoint.virtualIp.address", VIRTUAL_IP)
}

fn holds_virtual_ip(world: &World, host: Host) -> Result<bool> {
    Ok(world.lab.sh(host, "ip -brief address")?.contains(VIRTUAL_IP))
}

/// Together the two that were dropped are a majority of the cluster that they remember.
pub fn fencing(world: &mut World) -> Result<()> {
    let (planes, dropped) = ([N1, N2, N3], [N2, N3]);
    let file = with_virtual_ip(world).with(&planes, PLANE).with(&[N4], WORKER);
    let kubectl = world.build(&file)?;
    world.say("n2 and n3 are lost, and the cluster goes on from n1");
    dropped.iter().try_for_each(|&host| world.lab.off(host))?;
    world.quorate("recover --confirm lab").succeed()?;
    let writer = Writer::api(world, &kubectl, &planes)?;

    world.say("n1 goes off, and the old pair comes back with only the worker to tell it");
    world.lab.off(N1)?;
    world.lab.on_all(&dropped)?;
    world.check("the old pair takes no write, no virtual IP and no request of the worker", || {
        for _ in 0..10 {
            for host in dropped {
                ensure!(world.etcd(host).etcdctl("put probe 1 --command-timeout=1s").is_err(), "{host} takes writes");
                ensure!(!holds_virtual_ip(world, host)?, "{host} has the virtual IP");
            }
            let answer = world.lab.sh(N4, "curl -fsk --max-time 1 https://127.0.0.1:6445/readyz");
            ensure!(answer.is_err(), "the worker's balancer leads to a server");
            std::thread::sleep(std::time::Duration::from_millis(1500));
        }
        Ok(())
    });
    world.check("going back to the dropped members is not called lossless", || {
        let outcome = world.quorate("recover --yes").finish()?;
        ensure!(matches!(outcome.code, Some(2 | 3)), "wanted a refusal from {outcome}");
        outcome.mentions("--confirm")
    });

    world.say("n1 returns, and apply joins the others again");
    world.lab.on(N1)?;
    writer.await_writes(120)?;
    world.check("doctor names the dropped members", || {
        world.quorate("doctor --output json").finish()?.finding("error", "member-dropped").map(drop)
    });
    rejoin(world)?;
    has_voters(world, &planes)?;
    kubectl.await_heartbeats(&[N1, N2, N3, N4], 60)?;
    world.check("the worker's balancer uses a server that has joined again", || {
        world.lab.off(N1)?;
        kubectl.via(N2).await_heartbeats(&[N4], 90)
    });
    writer.verify(world, N2)
}

/// A member that had committed more than the survivor is moved aside only on request.
pub(super) fn rejoin(world: &World) -> Result<()> {
    let outcome = world.quorate("apply --yes").finish()?;
    if outcome.code == Some(0) {
        return Ok(());
    }
    outcome.mentions("two histories")?;
    world.say("apply has found two histories, and asks");
    world.quorate("apply --confirm lab").succeed().map(drop)
}

pub fn planes_lost(world: &mut World) -> Result<()> {
    let old = with_virtual_ip(world).with(&[N1], PLANE).with(&[N2], WORKER);
    let kubectl = world.build(&old)?;
    workload::run(&kubectl, N2, N2)?;
    kubectl.command("create secret generic kept --from-literal=word=plain-word").run()?;
    world.quorate("backup all.tar.gz").succeed()?;
    let restore = || world.quorate("restore all.tar.gz --confirm lab --output json").finish();
    world.check("a restore beside the running cluster is refused its address", || {
        world.write(&with_virtual_ip(world).with(&[N3], ALL_ROLES))?;
        let finding = restore()?.refused("original-running")?;
        ensure!(finding.text.contains("virtual IP"), "{}", finding.text);
        world.lab.sh(N3, "test ! -e /etc/kubernetes").map(drop)
    });
    world.check("with another address it makes a copy, which has an ID of its own", || copy(world, &old, &kubectl));

    world.say("the control plane is destroyed, and a blank host takes the backup");
    let server = || world.lab.sh(N2, "pgrep -f '^httpd'");
    let before = server()?;
    world.lab.off(N1)?;
    world.lab.wipe(N3)?;
    world.write(&with_virtual_ip(world).with(&[N3], PLANE).with(&[N2], WORKER))?;
    world.figure(format!("restored in {:.0} s", restore()?.exited(0)?.seconds));
    kubectl.await_heartbeats(&[N2, N3], 60)?;
    kubectl.has_ready_nodes(&[N2, N3])?;
    workload::verify(&kubectl, 60)?;
    ensure!(server()? == before, "the worker's pod was restarted");

    world.check("a worker whose Node was deleted registers again", || {
        kubectl.command("delete node n2").run()?;
        world.quorate("apply --yes").succeed()?;
        kubectl.has_ready_nodes(&[N2, N3])
    });
    world.check("the old control plane, a quorum by itself, stays down when it boots", || {
        world.lab.on(N1)?;
        eventually("n1 to hear", 30, || world.lab.sh(N1, "journalctl --boot | grep 'its member was dropped'"))?;
        ensure!(world.etcd(N1).etcdctl("put probe 1 --command-timeout=2s").is_err(), "it takes writes");
        ensure!(!holds_virtual_ip(world, N1)?, "it has the virtual IP");
        Ok(())
    });
    settles(world)
}

fn copy(world: &World, old: &ClusterFile, kubectl: &Kubectl) -> Result<()> {
    let id = || anyhow::Ok(world.quorate("status --output json").succeed()?.json()?["id"].take());
    world.write(old)?;
    let original = id()?;
    let spare = world.file().with(&[N3], ALL_ROLES).set("endpoint.virtualIp.address", "198.18.1.101");
    world.write(&spare)?;
    world.quorate("restore all.tar.gz --confirm lab").succeed()?;
    ensure!(original.is_string() && id()? != original, "both have the ID {original}");
    kubectl.via(N3).get("secret kept")?;
    kubectl.via(N3).has_ready_nodes(&[N3])?;
    kubectl.await_writable(5)?;
    kubectl.has_ready_nodes(&[N1, N2])?;
    // The copy has the original's name, and only the ID tells them apart.
    world.write(&spare.set("id", original))?;
    world.quorate("reset --confirm lab --output json").finish()?.refused("other-cluster").map(drop)
}
