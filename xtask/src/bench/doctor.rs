//! `doctor` on three control planes, one of which is down.

use anyhow::Result;

use super::median;
use crate::cluster_file::ALL_ROLES;
use crate::e2e::{BY_HOST, World, host_down, is_well};
use crate::lab::Host;

pub const HOSTS: u8 = 3;
const RUNS: usize = 5;

pub fn run(world: &mut World) -> Result<()> {
    world
        .build(&world.file().with(&Host::first(HOSTS), ALL_ROLES).set("endpoint.virtualIp.address", "198.18.1.100"))?;
    world.check("all are well", || is_well(world, "doctor", HOSTS.into(), &[]));
    world.lab.off(Host(HOSTS))?;
    for command in ["doctor", BY_HOST] {
        let seconds = (0..RUNS).map(|_| host_down(world, command, Host(HOSTS))).collect::<Result<Vec<_>>>()?;
        world.figure(format!(
            "`{command}` with a host down: median {:.1} s of {RUNS} runs (goal 10 s)",
            median(seconds)
        ));
    }
    Ok(())
}
