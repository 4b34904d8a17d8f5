//! What the first release built and saved, in the hands of today's program.

use anyhow::{Result, ensure};
use serde_json::json;

use super::build::{changes_nothing, has_voters};
use super::trust::RECORD;
use super::{N1, N2, N3, N4};
use crate::cargo;
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::load::Load;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::{Host, write_file};
use crate::process::Run;

const RELEASE: &str = "0a7ba82";
const PLANES: [Host; 3] = [N1, N2, N3];
const HOSTS: [Host; 4] = [N1, N2, N3, N4];
const VIRTUAL_IP: &str = "198.18.1.100";
const VARIABLE: &str = "only-for-the-api-server";

pub fn carries_on(world: &mut World) -> Result<()> {
    let released = cargo::build_commit(&world.lab, RELEASE)?;
    let todays = std::mem::replace(&mut world.program, released);
    write_file(&world.path("note.yaml"), "{apiVersion: v1, kind: ConfigMap, metadata: {name: note}}")?;
    let file = (world.file().with(&PLANES, ALL_ROLES).with(&[N4], WORKER))
        .set("endpoint.virtualIp.address", VIRTUAL_IP)
        .set("apiServer", json!({"env": {"TOKEN": VARIABLE}, "args": {"event-ttl": "2h"}}))
        .set("security.audit.maxAge", 7)
        .set("images.registries", json!({"lab.example": {"mirrors": ["https://b.example", "https://a.example"]}}))
        .set("backups", json!({"keep": 5}))
        .set("addons.note.manifest", "note.yaml")
        .set_on(N4, "labels", json!({"zone": "b"}))
        .set_on(N4, "taints", json!([{"key": "spot", "effect": "PreferNoSchedule"}]));
    let kubectl = world.build(&file)?;
    workload::run(&kubectl, N4, N1)?;
    kubectl.command("create secret generic kept --from-literal=word=plain-word").run()?;
    world.quorate("backup old.tar.gz").succeed()?;
    world.lab.sh(N4, &format!("grep {VARIABLE} {RECORD}"))?;

    world.say("today's program applies the same file");
    world.program = todays;
    let processes = || {
        let of_host = |host| world.lab.sh(host, "pgrep -l '^(etcd|kube.*|containerd|coredns)$' | grep -v kubectl");
        HOSTS.into_iter().map(of_host).collect::<Result<Vec<_>>>()
    };
    let (before, writer) = (processes()?, Writer::api(world, &kubectl, &PLANES)?);
    let (outcome, tallies) = Load::prepare(world, &kubectl, VIRTUAL_IP, 2)?.during(|| world.apply(&file))?;
    world.figure(format!("converged in {:.0} s", outcome.seconds));
    writer.verify(world, N1)?;
    world.check("no request through a balancer fails", || tallies.no_balancer_failed());
    world.check("only Quorate's daemon has restarted", || {
        ensure!(processes()? == before, "the processes were {before:?}, and are {:?}", processes()?);
        Ok(())
    });
    world
        .check("the worker's record is cleaned", || world.lab.sh(N4, &format!("! grep {VARIABLE} {RECORD}")).map(drop));
    world.check("a second apply has no steps", || changes_nothing(world, &HOSTS));
    world.check("the Node's label and taint are still the file's to take away", || {
        world.apply(&file.clone().set_on(N4, "labels", json!({})).set_on(N4, "taints", json!([])))?;
        let node = kubectl.get("node n4")?;
        ensure!(node["metadata"]["labels"]["zone"].is_null() && node["spec"]["taints"].is_null(), "it is {node}");
        Ok(())
    });

    world.say("the old backup is restored");
    kubectl.command("delete secret kept").run()?;
    let outcome = world.quorate("restore old.tar.gz --confirm lab").succeed()?;
    world.figure(format!("restored on three members in {:.0} s", outcome.seconds));
    has_voters(world, &PLANES)?;
    kubectl.await_writable(30)?;
    ensure!(kubectl.get("secret kept")?["data"]["word"] == "cGxhaW4td29yZA==", "the Secret has changed");
    world.check("the daemons keep the rights that the backup lacks", || {
        kubectl
            .command("auth can-i watch networkpolicies --all-namespaces --as=n4 --as-group=quorate:daemons")
            .run()
            .map(drop)
    });
    world.apply(&file)?;
    workload::verify(&kubectl, 60)
}
