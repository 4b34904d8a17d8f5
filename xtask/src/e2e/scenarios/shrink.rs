//! Dead and wiped hosts.

use anyhow::{Result, ensure};
use serde_json::json;

use super::build::has_voters;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::world::World;
use crate::e2e::writer::Writer;

pub fn dead_worker(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER);
    let kubectl = world.build(&file)?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.lab.off(N2)?;

    world.say("with n2 dead, n3 still joins");
    let file = file.with(&[N3], WORKER).set_on(N3, "labels", json!({"zone": "b"}));
    world.apply(&file)?.finding("warning", "host-unreachable")?.names(&[N2])?;
    kubectl.are_ready(&[N1, N3])?;
    ensure!(kubectl.get("node n3")?["metadata"]["labels"]["zone"] == "b", "n3 lacks its label");
    world.check("status shows which host is gone", || {
        let status = world.quorate("status --output json").finish()?.json()?;
        let gone = status["hosts"].as_array().into_iter().flatten().filter(|host| host["reachable"] == false);
        ensure!(gone.map(|host| &host["name"]).eq([&json!("n2")]), "it says {status}");
        Ok(())
    });

    world.say("the dead worker is removed");
    world.quorate("remove n2 --yes").succeed()?;
    kubectl.has_ready_nodes(&[N1, N3])?;
    writer.verify(world, N1)
}

pub fn replace(world: &mut World) -> Result<()> {
    let hosts = [N1, N2, N3];
    let file = world.file().with(&hosts, ALL_ROLES);
    let kubectl = world.build(&file)?.via(N2);
    let writer = Writer::api(world, &kubectl, &hosts)?;

    world.say("n1 is wiped, and joins again under its name");
    let old_id = world.etcd(N2).id_of(N1)?;
    world.lab.wipe(N1)?;
    world.apply(&file)?;
    has_voters(world, &hosts)?;
    ensure!(world.etcd(N2).id_of(N1)? != old_id, "the blank host took over the old member");
    kubectl.await_heartbeats(&[N1], 30)?;
    kubectl.via(N1).has_ready_nodes(&hosts)?;

    world.say("with n3 dead, removing n2 would cost the quorum and is refused");
    world.lab.off(N3)?;
    writer.await_writes(30)?;
    world.quorate("remove n2 --yes").finish()?.exited(3)?;
    world.etcd(N2).has_voters(&hosts)?;
    ensure!(kubectl.get("node n2")?["spec"]["unschedulable"] != true, "the refused removal cordoned n2");

    world.say("n3 is removed, dead as it is");
    world.quorate("remove n3 --yes").succeed()?;
    world.write(&file.without(N3))?;
    has_voters(world, &[N1, N2])?;
    kubectl.has_ready_nodes(&[N1, N2])?;
    writer.verify(world, N1)
}
