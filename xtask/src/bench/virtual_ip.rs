//! How long a client loses the virtual IP, beside Debian's keepalived.
//!
//! Both run on one cluster, each with an address of its own and on the same host, so that one fault hits both.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::median;
use crate::cluster_file::ALL_ROLES;
use crate::e2e::World;
use crate::e2e::failover::{Watched, await_candidates, kill_api_server, make_etcd_leader};
use crate::lab::Host;
use crate::process::{Run, eventually, in_parallel};

pub const HOSTS: u8 = 3;
const OURS: &str = "198.18.1.100";
const THEIRS: &str = "198.18.1.101";

#[derive(Clone, Copy)]
enum Fault {
    Handover,
    ServerDies,
    PowerLoss { of_leader: bool },
}

/// With the most that the outage may be, in seconds.
const CASES: [(&str, Fault, f64); 4] = [
    ("planned handover", Fault::Handover, 0.5),
    ("API server dies", Fault::ServerDies, 1.0),
    ("power loss", Fault::PowerLoss { of_leader: false }, 5.0),
    ("power loss, etcd's leader", Fault::PowerLoss { of_leader: true }, 5.0),
];

pub fn run(world: &World, rounds: u8) -> Result<()> {
    let planes = Host::first(HOSTS);
    world.build(&world.file().with(&planes, ALL_ROLES).set("endpoint.virtualIp.address", OURS))?;
    planes.iter().try_for_each(|&host| install_keepalived(world, host))?;
    let both = [Watched::start(OURS, &planes)?, Watched::start(THEIRS, &planes)?];
    let mut outages = CASES.map(|_| (Vec::new(), Vec::new()));
    for _ in 0..rounds {
        for ((name, fault, _), (ours, theirs)) in CASES.iter().zip(&mut outages) {
            let seconds = measure(world, &planes, &both, *fault)?;
            world.say(format!("{name}: quorate {:.2} s, keepalived {:.2} s", seconds[0], seconds[1]));
            ours.push(seconds[0]);
            theirs.push(seconds[1]);
        }
    }
    println!("Seconds without a connection: the median of {rounds} rounds, and the longest");
    println!("{:<26} {:>12} {:>12} {:>5}", "", "quorate", "keepalived", "goal");
    let mut missed = Vec::new();
    for ((name, _, goal), (ours, theirs)) in CASES.into_iter().zip(outages) {
        let longest = |all: &[f64]| all.iter().copied().fold(0.0, f64::max);
        let show = |all: &[f64]| format!("{:.2} ({:.2})", median(all.to_vec()), longest(all));
        println!("{name:<26} {:>12} {:>12} {goal:>5}", show(&ours), show(&theirs));
        missed.extend((longest(&ours) > goal).then_some(name));
    }
    println!("One holder at most in {} samples", both[0].never_had_two_holders()?);
    ensure!(missed.is_empty(), "over the goal: {missed:?}");
    Ok(())
}

fn measure(world: &World, planes: &[Host], both: &[Watched; 2], fault: Fault) -> Result<Vec<f64>> {
    let lab = &world.lab;
    await_candidates(world, planes)?;
    let holder = both[0].holder(None)?;
    let others: Vec<Host> = planes.iter().copied().filter(|&host| host != holder).collect();
    gather_keepalived(world, &both[1], holder, &others)?;
    if let Fault::PowerLoss { of_leader } = fault {
        make_etcd_leader(world, if of_leader { holder } else { others[0] })?;
    }
    // Both renew at fixed intervals, so the fault must come at no fixed moment.
    std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(..1000)));
    ensure!(both.iter().all(|watched| watched.holders() == [holder]), "an address left {holder} before the fault");
    let start = Instant::now();
    match fault {
        Fault::Handover => lab.sh(holder, "systemctl stop quorate.socket quorate keepalived").map(drop),
        Fault::ServerDies => kill_api_server(world, holder),
        Fault::PowerLoss { .. } => lab.off(holder),
    }?;
    let outages = in_parallel(both, |watched| watched.outage(start, holder))?;
    lab.on(holder)?;
    lab.sh(holder, "systemctl start quorate")?;
    Ok(outages)
}

/// Leaves keepalived's address on `holder`, with the others as its backups.
fn gather_keepalived(world: &World, theirs: &Watched, holder: Host, others: &[Host]) -> Result<()> {
    let lab = &world.lab;
    let on_others = |verb: &str| in_parallel(others, |&host| lab.sh(host, &format!("systemctl {verb} keepalived")));
    world.lab.sh(holder, "systemctl start keepalived")?;
    on_others("stop")?;
    eventually("keepalived's address", 30, || {
        ensure!(theirs.holder(None)? == holder, "another host has it");
        Ok(())
    })?;
    on_others("start")?;
    // They are backups once their script has passed.
    std::thread::sleep(std::time::Duration::from_secs(2));
    Ok(())
}

/// Every timer is keepalived's default.
fn install_keepalived(world: &World, host: Host) -> Result<()> {
    world.install(host, &["keepalived"])?;
    let config = format!(
        "global_defs {{\n script_user root\n}}\n\
         vrrp_script readyz {{\n script \"/usr/bin/curl -ksf -o /dev/null https://127.0.0.1:6443/readyz\"\n}}\n\
         vrrp_instance api {{\n interface eth0\n virtual_router_id 51\n \
         virtual_ipaddress {{\n  {THEIRS}\n }}\n track_script {{\n  readyz\n }}\n}}\n"
    );
    world.lab.exec(host).args(["tee", "/etc/keepalived/keepalived.conf"]).feed(config.as_bytes()).map(drop)
}
