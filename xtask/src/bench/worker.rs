//! Adding one worker to a small cluster and to a larger one.

use anyhow::Result;

use super::install::apply;
use super::median;
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::{World, is_complete, leaving_alone};
use crate::lab::Host;

/// The nodes that are there before the first timed join.
const SIZES: [u8; 2] = [3, 12];
const JOINS: u8 = 3;
pub const HOSTS: u8 = SIZES[1] + 1;

pub fn run(world: &mut World) -> Result<()> {
    let newcomer = Host(HOSTS);
    for size in SIZES {
        let nodes = Host::first(size);
        let file = world.file().with(&nodes[..1], PLANE).with(&nodes[1..], WORKER);
        world.apply(&file)?;
        let mut times = Vec::new();
        for _ in 0..JOINS {
            world.write(&file.clone().with(&[newcomer], WORKER))?;
            times.push(leaving_alone(world, &nodes, || apply(world))?.seconds);
            is_complete(&world.kubectl()?, &[&nodes[..], &[newcomer]].concat())?;
            world.quorate(&format!("remove {newcomer} --yes")).succeed()?;
            world.lab.wipe(newcomer)?;
        }
        let all: Vec<String> = times.iter().map(|seconds| format!("{seconds:.1}")).collect();
        println!("To {size} nodes: median {:.1} s (of {}), with no restart on them", median(times), all.join(", "));
    }
    Ok(())
}
