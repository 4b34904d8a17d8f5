//! Broken paths between hosts are named before anything changes.

use anyhow::{Result, ensure};

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE};
use crate::e2e::quorate::Finding;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Direction;

const LIMIT_SECONDS: f64 = 10.0;
/// On no network that n1 can reach.
const ISLAND: &str = "198.18.9.12";

pub fn refusals(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES);
    let two = one.clone().with(&[N2], PLANE);
    let kubectl = world.build(&one)?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    let names_path = |finding: Finding, ports: &[&str]| {
        ensure!(ports.iter().any(|port| finding.text.contains(port)), "no port of {ports:?} is in {}", finding.text);
        finding.names(&[N1, N2])
    };
    let any_port = ["2380", "2379", "6443", "10250"];

    for direction in [Direction::In, Direction::Out, Direction::Both] {
        world.lab.block_port(N2, 2380, direction)?;
        world.check(&format!("2380 blocked ({direction:?}) is refused"), || {
            names_path(refusal(world, &two, "port-blocked")?, &["2380"])
        });
        world.lab.heal(N2)?;
    }

    world.lab.black_hole(N2, 1200)?;
    world.check("a black hole for large packets is refused", || {
        names_path(refusal(world, &two, "large-packets-lost")?, &any_port)
    });
    world.lab.heal(N2)?;

    let on_island = two.set_on(N2, "ssh.host", N2.name()).set_on(N2, "address", ISLAND);
    world.check("an address that the host lacks is refused", || {
        refusal(world, &on_island, "address-not-local")?.names(&[N2])
    });
    world.lab.sh(N2, &format!("ip address add {ISLAND}/24 dev eth1"))?;
    world.check("an address on the wrong interface is refused", || {
        names_path(refusal(world, &on_island, "address-unreachable")?, &any_port)
    });
    writer.verify(world, N1)
}

/// Applies a file that must be refused, quickly and with nothing changed.
fn refusal(world: &World, file: &ClusterFile, code: &str) -> Result<Finding> {
    world.write(file)?;
    let outcome = world.quorate("apply --yes --output json").finish()?;
    let seconds = outcome.seconds;
    let finding = outcome.refused(code)?;
    world.figure(format!("{code} in {seconds:.1} s"));
    world.etcd(N1).has_voters(&[N1])?;
    world.lab.sh(N2, "test ! -e /etc/kubernetes; test ! -e /usr/local/bin/etcd")?;
    ensure!(seconds <= LIMIT_SECONDS, "the refusal took {seconds:.1} s");
    Ok(finding)
}
