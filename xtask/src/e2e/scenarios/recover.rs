//! Regaining a lost quorum.

use anyhow::{Result, ensure};

use super::build::has_voters;
use super::disasters::rejoin;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;
use crate::process::eventually;

/// The follower holds writes that it does not know to be committed. `--force-new-cluster` would drop them.
pub fn partition(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1, N2], ALL_ROLES);
    let kubectl = world.build(&file)?;
    let leader = world.etcd(N1).leader()?;
    let survivor = if leader == N1 { N2 } else { N1 };
    let api_writer = Writer::api(world, &kubectl, &[leader, survivor])?;
    let etcd_writer = Writer::etcd(world, leader)?;

    world.say(format!("{leader}, the leader, is cut off amid writes, then dies"));
    world.lab.partition(leader)?;
    world.lab.off(leader)?;
    world.lab.heal(leader)?;
    recover(world, survivor, "--yes")?;
    etcd_writer.verify(world, survivor)?;
    api_writer.await_writes(90)?;

    bring_back(world, &kubectl, survivor, &[leader])?;
    api_writer.verify(world, leader)
}

pub fn majority(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1, N2, N3], ALL_ROLES);
    let kubectl = world.build(&file)?;
    let writer = Writer::api(world, &kubectl, &[N1, N2, N3])?;

    // Once n1 is gone every write needs n3, so none has to be lost. Quorate cannot know that, and must ask.
    world.say("n1 dies, then n2");
    world.lab.off(N1)?;
    writer.await_writes(30)?;
    world.lab.off(N2)?;
    world.check("apply changes nothing without a quorum, and names the way out", || {
        world.quorate("apply --yes").finish()?.exited(3)?.mentions("quorate recover")
    });
    let unconfirmed = world.quorate("recover --yes").finish()?;
    ensure!(matches!(unconfirmed.code, Some(2 | 3)), "writes could be lost, so wanted a refusal from {unconfirmed}");
    unconfirmed.mentions("--confirm")?;
    recover(world, N3, &format!("--confirm {CLUSTER_NAME}"))?;
    writer.await_writes(90)?;

    // Together, the two old members are a majority of the cluster that they remember.
    bring_back(world, &kubectl, N3, &[N1, N2])?;
    writer.verify(world, N1)
}

pub fn ghost_voter(world: &mut World) -> Result<()> {
    let kubectl = world.build(&world.file().with(&[N1], ALL_ROLES))?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.say("another tool adds a voter that never starts");
    world.etcd(N1).add_ghost(N2, false)?;
    recover(world, N1, "--yes")?;
    writer.await_writes(90)?;

    world.say("the mended member survives a reboot");
    world.lab.off(N1)?;
    world.lab.on(N1)?;
    kubectl.await_writable(90)?;
    has_voters(world, &[N1])?;
    writer.verify(world, N1)
}

fn recover(world: &World, survivor: Host, consent: &str) -> Result<()> {
    let etcd = world.etcd(survivor);
    ensure!(etcd.etcdctl("put probe 1 --command-timeout=2s").is_err(), "the quorum was never lost");
    let outcome = world.quorate(&format!("recover {consent}")).succeed()?;
    world.figure(format!("recovered in {:.0} s", outcome.seconds));
    etcd.etcdctl("put probe 2")?;
    etcd.has_voters(&[survivor])
}

/// Old members boot with their old data, disturb nothing, and join as new ones.
fn bring_back(world: &World, kubectl: &Kubectl, survivor: Host, returning: &[Host]) -> Result<()> {
    world.say("the dead come back, and do no harm");
    world.lab.on_all(returning)?;
    for &host in returning {
        let has_heard = "journalctl --boot | grep 'its member was dropped'";
        eventually(&format!("{host}'s old member to be stopped"), 30, || world.lab.sh(host, has_heard))?;
    }
    world.etcd(survivor).has_voters(&[survivor])?;
    kubectl.via(survivor).await_writable(10)?;

    world.say("apply joins them again");
    rejoin(world)?;
    let hosts = world.lab.hosts();
    has_voters(world, &hosts)?;
    kubectl.via(survivor).has_ready_nodes(&hosts)
}
