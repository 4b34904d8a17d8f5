//! Adding to a running control plane.

use anyhow::{Result, ensure};

use super::build::has_voters;
use super::{N1, N2, N3, N4, N5};
use crate::cluster_file::{ALL_ROLES, PLANE, WORKER};
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;
use crate::process::Run;

pub fn one_three_five_three(world: &mut World) -> Result<()> {
    let all = Host::first(5);
    let kubectl = world.build(&world.file().with(&[N1], ALL_ROLES))?;
    let writer = Writer::api(world, &kubectl, &all)?;

    // The founder is listed last, since order must mean nothing.
    let mut file = world.file();
    for (joiners, count) in [([N3, N2], 3), ([N4, N5], 5)] {
        world.say(format!("growing to {count}"));
        file = file.with(&joiners, ALL_ROLES).with(&[N1], ALL_ROLES);
        let outcome = world.apply(&file)?;
        world.figure(format!("{count} planes in {:.0} s", outcome.seconds));
        has_voters(world, &all[..count])?;
        kubectl.has_ready_nodes(&all[..count])?;
    }

    // The first to go is the leader and still in the file; the second is neither.
    let leader = world.etcd(N1).leader()?;
    let second = if leader == N1 { N4 } else { N1 };
    let left: Vec<_> = all.into_iter().filter(|host| ![leader, second].contains(host)).collect();
    world.say(format!("removing {leader}, the leader, and {second}"));
    world.quorate(&format!("remove {leader} --yes")).succeed()?;
    world.write(&file.without(leader).without(second))?;
    world.check("four voters get a warning, and a host missing from the file stays", || {
        world.quorate("plan --output json").succeed()?.finding("warning", "even-voters")?;
        world.etcd(left[0]).id_of(second).map(drop)
    });
    world.quorate(&format!("remove {second} --yes")).succeed()?;
    has_voters(world, &left)?;
    kubectl.via(left[0]).has_ready_nodes(&left)?;
    for host in [leader, second] {
        world.check(&format!("{host} runs nothing and holds no CA key"), || {
            let script = "pgrep -l '^(etcd|kube)' || true; ls /etc/kubernetes/pki/ca.key 2>/dev/null || true";
            let left = world.lab.sh(host, script)?;
            ensure!(left.is_empty(), "it has {left}");
            Ok(())
        });
    }
    writer.await_writes(30)?;
    writer.verify(world, left[0])
}

pub fn gain_roles(world: &mut World) -> Result<()> {
    let hosts = [N1, N2, N3];
    let file = world.file().with(&[N1], PLANE).with(&[N2, N3], WORKER);
    let kubectl = world.build(&file)?;
    let writer = Writer::api(world, &kubectl, &[N1, N2])?;
    let identity = || anyhow::Ok(kubectl.get("node n2")?["metadata"]["uid"].clone());
    let before = identity()?;

    world.say("two workers gain etcd");
    let file = file.with(&[N2, N3], &["etcd", "worker"]);
    world.apply(&file)?;
    has_voters(world, &hosts)?;

    world.say("one gains the control plane too");
    world.apply(&file.with(&[N2], ALL_ROLES))?;
    kubectl.via(N2).command("get --raw=/readyz").run()?;
    kubectl.via(N2).has_ready_nodes(&hosts)?;
    ensure!(identity()? == before, "n2's Node was replaced");

    world.say("which makes the founder dispensable");
    world.lab.off(N1)?;
    writer.await_writes(60)?;
    kubectl.via(N2).await_heartbeats(&[N2, N3], 40)?;
    writer.verify(world, N2)
}
