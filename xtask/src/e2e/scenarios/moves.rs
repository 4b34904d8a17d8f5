//! Hosts that stay in the cluster get new addresses, or lose a role.

use crate::process::Run;
use anyhow::{Result, ensure};
use serde_json::json;

use super::{N1, N2, N3, N4};
use crate::cluster_file::{ALL_ROLES, ClusterFile, WORKER};
use crate::e2e::writer::Writer;
use crate::e2e::{World, pods, workload};
use crate::lab::Host;

/// The cluster is on the second cards, so the operator and the writer keep their way in.
fn renumber(world: &World, file: ClusterFile, host: Host, address: &str) -> Result<ClusterFile> {
    world.lab.sh(host, &format!("ip address flush dev eth1; ip address add {address}/24 dev eth1"))?;
    Ok(file.set_on(host, "address", address))
}

fn killed_once(world: &World, file: &ClusterFile, verb: &str, kind: &str) -> Result<f64> {
    world.write(file)?;
    let mut run = world.quorate("apply --yes").start()?;
    run.until(verb, kind)?;
    run.kill()?;
    let seconds = world.apply(file)?.seconds;
    let plan = world.quorate("plan --exit-code").finish()?;
    plan.exited(0).map(|_| seconds)
}

pub fn addresses(world: &mut World) -> Result<()> {
    let planes = [N1, N2, N3];
    let listed = |file: ClusterFile, host: Host, roles| {
        file.with(&[host], roles).set_on(host, "address", host.back()).set_on(host, "ssh.host", host.name())
    };
    let file = listed(world.file(), N1, ALL_ROLES).set("endpoint.extraNames", json!(planes.map(Host::lan)));
    let kubectl = world.build(&file)?.via(N1);
    let writer = Writer::api(world, &kubectl, &planes)?;
    world.say("the only control plane loses its address, and gets another");
    let file = renumber(world, file, N1, "198.18.2.101")?;
    world.figure(format!("the only control plane: {:.0} s", killed_once(world, &file, "start", "restart-pod")?));

    let file = listed(listed(listed(file, N2, ALL_ROLES), N3, ALL_ROLES), N4, WORKER);
    world.apply(&file)?;
    let [near, far] = pods::start(&kubectl, [("near", N2), ("far", N4)])?;
    world.say("one of three moves while it still has its old address");
    world.lab.sh(N2, "ip address add 198.18.2.102/24 dev eth1")?;
    let mut file = file.set_on(N2, "address", "198.18.2.102");
    world.figure(format!("one of three: {:.0} s", killed_once(world, &file, "done", "move-member")?));

    world.say("every host moves to another network, and etcd has no quorum");
    for host in [N1, N2, N3, N4] {
        file = renumber(world, file, host, &format!("198.18.3.{}", host.0))?;
    }
    world.lab.sh(N3, "systemctl restart --no-block etcd")?;
    world.figure(format!("all at once: {:.0} s", killed_once(world, &file, "done", "set-peer-url")?));
    world.check("nothing names an old address, and the pods have run on", || {
        let told = [world.etcd(N1).etcdctl("member list")?, kubectl.command("get nodes,endpointslices -o wide").text()?].concat();
        ensure!(!told.contains("198.18.2."), "{told}");
        world.lab.sh(N1, "! nft list tables | grep quorate_recovery && ! grep -r 198.18.2. /etc/quorate/daemon.json /etc/kubernetes/manifests")?;
        ensure!(near.reaches(&far)?, "they do not reach each other");
        kubectl.command("delete pod near far").run()?;
        workload::run(&kubectl, N4, N1)
    });

    world.say("a control plane becomes a worker");
    let file = file.set_on(N3, "roles", json!(WORKER));
    world.write(&file)?;
    let refused = world.quorate("apply --yes").finish()?;
    refused.mentions("--confirm")?;
    ensure!(world.etcd(N1).members()?.len() == 3, "it did not wait to be confirmed");
    world.figure(format!("a role taken away: {:.0} s", world.quorate("apply --confirm lab").succeed()?.seconds));
    world.lab.sh(N3, "test ! -e /etc/kubernetes/pki/ca.key && test ! -e /var/lib/etcd/member")?;
    ensure!(world.etcd(N1).members()?.len() == 2, "it is still a member");
    kubectl.has_ready_nodes(&[N1, N2, N3, N4])?;
    writer.verify(world, N1)
}
