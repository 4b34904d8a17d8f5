//! `check` on bare hosts: when all is well, and when a firewall drops packets in silence.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::median;
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::{World, measure};
use crate::lab::{Direction, Host, Lab};

const RUNS: usize = 5;

pub fn run(lab: &Lab, quorate: &Path, hosts: u8) -> Result<()> {
    measure(lab, quorate, hosts, |world| {
        let all = Host::first(hosts);
        let (planes, workers) = all.split_at(3);
        world.write(&world.file().with(planes, ALL_ROLES).with(workers, WORKER))?;
        println!("check on {hosts} bare hosts");
        time(world, "first contact, with the helper's upload", 1, None, None)?;
        time(world, "all well", RUNS, Some(5), None)?;
        lab.block_port(planes[1], 2380, Direction::In)?;
        time(world, "one port dropped", RUNS, Some(10), Some("port-blocked"))?;
        lab.heal(planes[1])?;
        lab.partition(planes[1])?;
        time(world, "all but SSH dropped", RUNS, Some(10), Some("address-unreachable"))
    })
}

/// A run counts only if it ends as it should: with `error`, or without any.
fn time(world: &World, case: &str, runs: usize, target: Option<u32>, error: Option<&str>) -> Result<()> {
    let (mut times, mut peak_kib) = (Vec::new(), 0);
    for _ in 0..runs {
        let running = world.quorate("check --output json").start()?;
        let status = format!("/proc/{}/status", running.pid());
        let watcher = std::thread::spawn(move || peak_memory_kib(&status));
        let outcome = running.finish()?;
        peak_kib = peak_kib.max(watcher.join().unwrap_or_default());
        times.push(outcome.seconds);
        match error {
            Some(code) => drop(outcome.refused(code)?),
            None => drop(outcome.exited(0)?),
        }
    }
    ensure!(peak_kib > 0, "the program's memory could not be read");
    let slowest = times.iter().copied().fold(0.0, f64::max);
    let target = target.map(|seconds| format!(", target {seconds} s")).unwrap_or_default();
    let (median, peak) = (median(times), peak_kib / 1024);
    println!("  {case}: {median:.1} s (median of {runs}, slowest {slowest:.1} s{target}), peak memory {peak} MiB");
    Ok(())
}

/// The kernel's own high-water mark, read until the process ends. It leaves out the `ssh` processes.
fn peak_memory_kib(status: &str) -> u64 {
    let read = || {
        std::thread::sleep(Duration::from_millis(20));
        let text = fs::read_to_string(status).ok()?;
        text.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?.parse::<u64>().ok()
    };
    std::iter::from_fn(read).max().unwrap_or_default()
}
