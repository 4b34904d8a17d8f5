//! A kubespray inventory in which every host has both `ip` and `access_ip`.

use anyhow::{Context, Result, ensure};

use super::build::is_complete;
use super::{N1, N2, N3, N4, N5};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::{Host, write_file};

const INVENTORY: &str = include_str!("../../../../examples/kubespray/two-addresses/inventory.ini");

pub fn second_card(world: &mut World) -> Result<()> {
    use_inventory(world)?;
    world.lab.sh(N2, &format!("ip address delete {}/24 dev eth1", N2.back()))?;
    world.check("an unreachable access_ip is refused, with its line", || {
        let line = INVENTORY.lines().position(|line| line.contains(&N2.back())).context("n2 is not listed")? + 1;
        let outcome = world.quorate("apply --yes").finish()?.exited(3)?;
        world.figure(format!("refused in {:.1} s", outcome.seconds));
        outcome.mentions("access_ip")?;
        outcome.mentions(&format!("inventory.ini:{line}"))
    });
    world.lab.sh(N2, &format!("ip address add {}/24 dev eth1", N2.back()))?;

    let kubectl = build(world)?;
    world.say("a pod reaches a pod on another host by a Service's name");
    workload::run(&kubectl, N4, N5)
}

pub fn nat(world: &mut World) -> Result<()> {
    use_inventory(world)?;
    world.lab.nat()?;
    build(world)?.await_writable(10)
}

fn use_inventory(world: &mut World) -> Result<()> {
    write_file(&world.path("two-addresses/inventory.ini"), INVENTORY)?;
    world.inventory = Some(world.path("two-addresses"));
    world.write(&world.file().set("dns.localCache", false))
}

fn build(world: &World) -> Result<Kubectl> {
    world.say("building the cluster");
    world.figure(format!("built in {:.0} s", world.quorate("apply --yes").succeed()?.seconds));
    let kubectl = world.kubectl()?;
    is_complete(&kubectl, &Host::first(6))?;
    let mut peers: Vec<_> = world.etcd(N1).members()?.into_iter().flat_map(|member| member.peer_urls).collect();
    peers.sort();
    ensure!(peers == [N1, N2, N3].map(|host| format!("https://{}:2380", host.back())), "etcd's peers are {peers:?}");
    Ok(kubectl)
}
