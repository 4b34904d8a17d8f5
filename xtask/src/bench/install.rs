//! From bare hosts to a working cluster, and from one control plane to three, beside kubeadm on the same hosts.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};

use super::median;
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::{Kubeadm, Kubectl, Transport, World, idle_apply, is_complete, measure};
use crate::lab::{Host, Lab};
use crate::process::{Run, cmd, in_parallel};

const PLANES: [Host; 3] = [Host(1), Host(2), Host(3)];
const WORKERS: [Host; 3] = [Host(4), Host(5), Host(6)];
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
}

/// What one run took.
pub struct Cost {
    pub seconds: f64,
    /// Of the whole machine, so the hosts' and the operator's.
    busy_core_seconds: f64,
}

type Case = fn(&mut World) -> Result<Cost>;

pub fn bare_hosts(lab: &Lab, quorate: &Path, rounds: &Rounds) -> Result<()> {
    let plain: Case = |world| build_with_quorate(world, false);
    rounds.compare(lab, quorate, 6, [|world| build_with_quorate(world, true), plain, build_with_kubeadm])
}

pub fn grow(lab: &Lab, quorate: &Path, rounds: &Rounds) -> Result<()> {
    let plain: Case = |world| grow_with_quorate(world, false);
    rounds.compare(lab, quorate, 3, [|world| grow_with_quorate(world, true), plain, grow_with_kubeadm])
}

impl Rounds {
    /// The tools take turns, so that a slow spell of the machine falls on both.
    fn compare(&self, lab: &Lab, quorate: &Path, hosts: u8, [ours, plain, theirs]: [Case; 3]) -> Result<()> {
        let mut tools = vec![("Quorate", ours, Vec::new())];
        tools.extend(self.unhardened.then(|| ("Quorate, not hardened", plain, Vec::new())));
        tools.extend((!self.alone).then(|| ("kubeadm", theirs, Vec::new())));
        for _ in 0..self.rounds {
            for (tool, case, costs) in &mut tools {
                let cost = measure(lab, quorate, hosts, *case)?;
                println!("{tool}: {:.1} s, {:.0} busy core-seconds", cost.seconds, cost.busy_core_seconds);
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

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Cost> {
    // What the last run left to write is not this one's work.
    cmd!("sync").run()?;
    let (start, busy) = (Instant::now(), busy_core_seconds()?);
    work()?;
    Ok(Cost { seconds: start.elapsed().as_secs_f64(), busy_core_seconds: busy_core_seconds()? - busy })
}

fn busy_core_seconds() -> Result<f64> {
    const TICKS_A_SECOND: f64 = 100.0;
    let statistics = fs::read_to_string("/proc/stat")?;
    let total = statistics.lines().next().context("/proc/stat is empty")?;
    let ticks: Vec<f64> = total.split_whitespace().filter_map(|number| number.parse().ok()).collect();
    let [user, nice, system, _idle, _disk, interrupts, soft_interrupts, ..] = ticks[..] else {
        anyhow::bail!("/proc/stat starts with {total}")
    };
    Ok((user + nice + system + interrupts + soft_interrupts) / TICKS_A_SECOND)
}

/// Applies the file that has been written, and shows its critical path.
pub fn apply(world: &World) -> Result<Cost> {
    let mut said = String::new();
    let cost = timed(|| world.quorate("apply --yes --timings").succeed().map(|outcome| said = outcome.stderr))?;
    said.lines().skip_while(|line| !line.starts_with("START")).for_each(|line| println!("  {line}"));
    Ok(cost)
}

fn build_with_quorate(world: &mut World, is_hardened: bool) -> Result<Cost> {
    world.write(&world.file().set("security.hardened", is_hardened).with(&PLANES, PLANE).with(&WORKERS, WORKER))?;
    let cost = apply(world)?;
    is_complete(&world.kubectl()?, &Host::first(6))?;
    let idle = (0..IDLE_RUNS).map(|_| idle_apply(world, &Host::first(6))).collect::<Result<_>>()?;
    println!("  with nothing to do: {:.2} s (median of {IDLE_RUNS})", median(idle));
    Ok(cost)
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
    timed(|| {
        kubeadm.install(&PLANES, &WORKERS)?;
        let kubectl = kubeadm.init()?;
        let planes = || PLANES[1..].iter().try_for_each(|&host| kubeadm.join_control_plane(host));
        let workers = || in_parallel(&WORKERS, |&host| kubeadm.join_worker(host)).map(drop);
        in_parallel(&[&planes as &(dyn Fn() -> Result<()> + Sync), &workers], |join| join())?;
        await_complete(&kubectl)
    })
}

fn grow_with_kubeadm(world: &mut World) -> Result<Cost> {
    let kubeadm = over_ssh(world)?;
    let kubectl = Kubeadm::new(world).build(&PLANES[..1], &[])?;
    await_complete(&kubectl)?;
    timed(|| {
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
