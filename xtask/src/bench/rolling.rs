//! What clients notice while a flag rolls through three API servers, beside editing the manifests in turn.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::cluster_file::ALL_ROLES;
use crate::e2e::World;
use crate::e2e::failover::await_candidates;
use crate::e2e::load::Load;
use crate::lab::Host;
use crate::process::eventually;

pub const HOSTS: u8 = 3;
const VIRTUAL_IP: &str = "198.18.1.100";
const LONGEST_GAP: Duration = Duration::from_secs(1);

pub fn run(world: &World) -> Result<()> {
    let planes = Host::first(HOSTS);
    let file = world.file().with(&planes, ALL_ROLES).set("endpoint.virtualIp.address", VIRTUAL_IP);
    let kubectl = world.build(&file)?;
    await_candidates(world, &planes)?;
    let load = Load::prepare(world, &kubectl, VIRTUAL_IP, 5)?;

    world.say("quorate apply");
    let (outcome, ours) = load.during(|| world.apply(&file.set("apiServer.args.event-ttl", "2h")))?;
    world.figure(format!("quorate apply took {:.0} s", outcome.seconds));

    world.say("each manifest is edited once the server before it is ready");
    let (took, _) = load.during(|| {
        let start = Instant::now();
        planes.iter().try_for_each(|&host| edit(world, host))?;
        Ok(start.elapsed())
    })?;
    world.figure(format!("editing took {} s", took.as_secs()));

    ours.no_balancer_failed()?;
    ensure!(ours.virtual_ip.gap <= LONGEST_GAP, "over the goal: {}", ours.virtual_ip);
    Ok(())
}

fn edit(world: &World, host: Host) -> Result<()> {
    let manifest = "manifests/kube-apiserver.yaml";
    world.lab.sh(host, &format!("cd /etc/kubernetes; sed s/ttl=2h/ttl=3h/ {manifest} >next; mv next {manifest}"))?;
    let ready = "pgrep -af '^kube-apiserver' | grep -q ttl=3h; curl -ksf --max-time 3 https://127.0.0.1:6443/readyz";
    eventually(&format!("the new server on {host}"), 120, || world.lab.sh(host, ready)).map(drop)
}
