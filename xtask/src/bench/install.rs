//! Building a cluster, growing it and upgrading it, beside kubeadm on the same hosts.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::cost::{Cost, profiled, timed};
use super::{floor, median};
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::{Kubeadm, Kubectl, Transport, World, idle_apply, is_complete, measure};
use crate::lab::{Host, Lab};
use crate::prepare::{DEFAULT_VERSION, VERSIONS, prepare};
use crate::process::{Run, in_parallel};

const PLANES: [Host; 3] = [Host(1), Host(2), Host(3)];
const WORKERS: [Host; 3] = [Host(4), Host(5), Host(6)];
const EARLIER: &str = VERSIONS[VERSIONS.len() - 2];
const IDLE_RUNS: usize = 5;

#[derive(clap::Args)]
pub struct Rounds {
    /// How often each tool runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Leave kubeadm out
    #[arg(long)]
    alone: bool,
    /// Also run Quorate with `security.hardened: false`
    #[arg(long)]
    unhardened: bool,
    /// Put the operator behind 100 Mbit/s and 40 ms
    #[arg(long)]
    thin_link: bool,
}

type Case = fn(&mut World) -> Result<Cost>;

pub fn bare_hosts(lab: &Lab, quorate: &Path, hosts: u8, rounds: &Rounds) -> Result<()> {
    let plain: Case = |world| build_with_quorate(world, false);
    rounds.compare(lab, quorate, hosts, [|world| build_with_quorate(world, true), plain, build_with_kubeadm])?;
    if usize::from(hosts) == PLANES.len() + WORKERS.len() && !rounds.thin_link {
        let copy = |_| measure(lab, quorate, hosts, floor::with_stock_programs).map(|cost| cost.busy_core_seconds);
        let busy = median((0..rounds.rounds).map(copy).collect::<Result<_>>()?);
        println!("Only the files, with zstd, ssh and openssl: median {busy:.1} busy core-seconds");
    }
    Ok(())
}

pub fn grow(lab: &Lab, quorate: &Path, rounds: &Rounds) -> Result<()> {
    let plain: Case = |world| grow_with_quorate(world, false);
    rounds.compare(lab, quorate, 3, [|world| grow_with_quorate(world, true), plain, grow_with_kubeadm])
}

pub fn upgrade(lab: &Lab, quorate: &Path, rounds: &Rounds) -> Result<()> {
    prepare(lab, EARLIER)?;
    let plain: Case = |world| upgrade_with_quorate(world, false);
    rounds.compare(lab, quorate, 6, [|world| upgrade_with_quorate(world, true), plain, upgrade_with_kubeadm])
}

impl Rounds {
    /// The tools take turns, so that a slow spell of the machine falls on both.
    fn compare(&self, lab: &Lab, quorate: &Path, hosts: u8, [ours, plain, theirs]: [Case; 3]) -> Result<()> {
        let mut tools = vec![("Quorate", ours, Vec::new())];
        tools.extend(self.unhardened.then(|| ("Quorate, not hardened", plain, Vec::new())));
        tools.extend((!self.alone).then(|| ("kubeadm", theirs, Vec::new())));
        for _ in 0..self.rounds {
            for (tool, case, costs) in &mut tools {
                let cost = measure(lab, quorate, hosts, |world| {
                    self.thin_link.then(|| lab.thin_uplink()).transpose()?;
                    case(world)
                })?;
                let Cost { seconds, busy_core_seconds, megabytes } = cost;
                println!("{tool}: {seconds:.1} s, {busy_core_seconds:.0} busy core-seconds, {megabytes:.0} MB sent");
                costs.push(cost);
            }
        }
        let mut medians = Vec::new();
        for (tool, _, costs) in &tools {
            let all: Vec<String> = costs.iter().map(|cost| format!("{:.1}", cost.seconds)).collect();
            let seconds = median(costs.iter().map(|cost| cost.seconds).collect());
            let busy = median(costs.iter().map(|cost| cost.busy_core_seconds).collect());
            println!("{tool}: median {seconds:.1} s (of {}), {busy:.0} busy core-seconds", all.join(", "));
            medians.push((tool, seconds));
        }
        for (tool, seconds) in &medians[1..] {
            println!("Ratio to {tool}: {:.2}", medians[0].1 / seconds);
        }
        Ok(())
    }
}

/// Applies the file that has been written, and shows its critical path.
pub fn apply(world: &World) -> Result<Cost> {
    let mut said = String::new();
    let run = || world.quorate("apply --yes --timings").succeed().map(|outcome| said = outcome.stderr);
    let cost = profiled(&world.lab, || timed(&world.lab, run))?;
    said.lines().skip_while(|line| !line.starts_with("START")).for_each(|line| println!("  {line}"));
    Ok(cost)
}

fn build_with_quorate(world: &mut World, is_hardened: bool) -> Result<Cost> {
    let hosts = world.lab.hosts();
    world.write(&world.file().set("security.hardened", is_hardened).with(&PLANES, PLANE).with(&hosts[3..], WORKER))?;
    let cost = apply(world)?;
    is_complete(&world.kubectl()?, &hosts)?;
    let idle = (0..IDLE_RUNS).map(|_| idle_apply(world, &hosts)).collect::<Result<_>>()?;
    println!("  with nothing to do: {:.2} s (median of {IDLE_RUNS})", median(idle));
    println!("  bare logins: {:.2} s", floor::bare_logins(&world.lab)?);
    println!("  fewer questions, with stock programs: {:.2} s", floor::asking_nodes(&world.lab)?);
    apply(world).map(|_| cost)
}

fn upgrade_with_quorate(world: &mut World, is_hardened: bool) -> Result<Cost> {
    let file = world.file().set("security.hardened", is_hardened).with(&PLANES, PLANE).with(&WORKERS, WORKER);
    let earlier = file.clone().set("kubernetes.version", EARLIER);
    world.apply(&earlier.set("artifacts.directory", json!(world.lab.artifacts(EARLIER))))?;
    world.write(&file)?;
    apply(world)
}

/// As its manual has it: one host after another, each drained before its kubelet is replaced.
fn upgrade_with_kubeadm(world: &mut World) -> Result<Cost> {
    let earlier = Kubeadm { version: EARLIER, ..over_ssh(world)? };
    let kubectl = earlier.build(&PLANES, &WORKERS)?;
    await_complete(&kubectl)?;
    let kubeadm = Kubeadm { version: DEFAULT_VERSION, ..earlier };
    timed(&world.lab, || {
        kubeadm.upgrade_with_drains(&kubectl, &PLANES, &WORKERS)?;
        kubectl.command("rollout status daemonset/kube-proxy --namespace=kube-system").run()?;
        await_complete(&kubectl)
    })
}

fn grow_with_quorate(world: &mut World, is_hardened: bool) -> Result<Cost> {
    let file = world.file().set("security.hardened", is_hardened).with(&PLANES[..1], PLANE);
    world.apply(&file)?;
    world.write(&file.with(&PLANES, PLANE))?;
    let cost = apply(world)?;
    is_complete(&world.kubectl()?, &PLANES)?;
    world.etcd(PLANES[0]).has_voters(&PLANES).map(|()| cost)
}

/// Programs and images go to all hosts at once. Workers join together, beside the control planes, which join in turn.
fn build_with_kubeadm(world: &mut World) -> Result<Cost> {
    let kubeadm = over_ssh(world)?;
    let others = &world.lab.hosts()[3..];
    let build = || {
        kubeadm.install(&PLANES, others)?;
        let kubectl = kubeadm.init()?;
        let planes = || PLANES[1..].iter().try_for_each(|&host| kubeadm.join_control_plane(host));
        let workers = || in_parallel(others, |&host| kubeadm.join_worker(host)).map(drop);
        in_parallel(&[&planes as &(dyn Fn() -> Result<()> + Sync), &workers], |join| join())?;
        await_complete(&kubectl)
    };
    profiled(&world.lab, || timed(&world.lab, build))
}

fn grow_with_kubeadm(world: &mut World) -> Result<Cost> {
    let kubeadm = over_ssh(world)?;
    let kubectl = Kubeadm::new(world).build(&PLANES[..1], &[])?;
    await_complete(&kubectl)?;
    timed(&world.lab, || {
        kubeadm.install(&PLANES[1..], &[])?;
        PLANES[1..].iter().try_for_each(|&host| kubeadm.join_control_plane(host))?;
        await_complete(&kubectl)
    })
}

fn over_ssh(world: &World) -> Result<Kubeadm> {
    let kubeadm = Kubeadm { transport: Transport::Ssh, ..Kubeadm::new(world) };
    kubeadm.artifacts().map(|_| kubeadm)
}

/// Watches, as `apply` does, until every node is Ready and DNS is available.
fn await_complete(kubectl: &Kubectl) -> Result<()> {
    ["--for=condition=Ready nodes --all", "--for=condition=Available deployment/coredns --namespace=kube-system"]
        .iter()
        .try_for_each(|what| crate::process::eventually(what, 180, || kubectl.command(&format!("wait {what}")).run()))
}
