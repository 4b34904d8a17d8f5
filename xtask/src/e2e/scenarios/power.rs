//! Power cuts in a cluster whose control planes are n1 to n3.

use std::time::Instant;

use anyhow::Result;

use super::{N1, N2, N3, N4};
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;
use crate::process::{Run, eventually, in_parallel};

/// Kubernetes gives up on a silent node after 40 s, or 50 s from 1.32.
const NODE_GRACE_SECONDS: u64 = 40;

pub fn each_plane_off(world: &mut World) -> Result<()> {
    let planes = [N1, N2, N3];
    let kubectl = world.build(&world.file().with(&planes, PLANE).with(&[N4], WORKER))?;
    let writer = Writer::api(world, &kubectl, &planes)?;
    for plane in planes {
        plane_off(world, &kubectl, &writer, plane)?;
        world.lab.on(plane)?;
        await_api_servers(&kubectl, &[plane])?;
        kubectl.via(plane).await_heartbeats(&[plane], 60)?;
        eventually("the node to be Ready", 60, || kubectl.via(plane).are_ready(&[plane]))?;
    }
    writer.verify(world, N1)
}

/// Powers a control plane off, and leaves it so.
pub fn plane_off(world: &World, kubectl: &Kubectl, writer: &Writer, plane: Host) -> Result<()> {
    world.say(format!("with {plane} off, writes go on and the other nodes stay Ready"));
    let others: Vec<_> = world.lab.hosts().into_iter().filter(|&host| host != plane).collect();
    let survivor = kubectl.via(others[0]);
    let start = Instant::now();
    world.lab.off(plane)?;
    writer.await_writes(30)?;
    survivor.await_heartbeats(&others, NODE_GRACE_SECONDS)?;
    world.figure(format!("all kubelets heard {} s after {plane} went off", start.elapsed().as_secs()));
    survivor.are_ready(&others)
}

/// Powers every host off and on.
pub fn blackout(world: &World, kubectl: &Kubectl, writer: &Writer) -> Result<()> {
    world.say("after all hosts were off, the cluster comes back by itself");
    let hosts = world.lab.hosts();
    let lab = &world.lab;
    in_parallel(&hosts, |&host| lab.off(host))?;
    let start = Instant::now();
    world.lab.on_all(&hosts)?;
    writer.await_writes(120)?;
    world.figure(format!("writable {} s after a blackout", start.elapsed().as_secs()));
    await_api_servers(kubectl, &[N1, N2, N3])?;
    kubectl.await_heartbeats(&hosts, 90)?;
    eventually("every node to be Ready", 90, || kubectl.has_ready_nodes(&hosts))
}

fn await_api_servers(kubectl: &Kubectl, planes: &[Host]) -> Result<()> {
    planes.iter().try_for_each(|&plane| {
        eventually(&format!("{plane}'s API server"), 120, || kubectl.via(plane).command("get --raw=/readyz").run())
    })
}
