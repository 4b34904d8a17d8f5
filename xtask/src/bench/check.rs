//! `check` on bare hosts: when all is well, and when a firewall drops packets in silence.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::cost::profiled;
use super::{floor, median};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::{World, measure};
use crate::lab::{Direction, Host, Lab, remove_tree};

const RUNS: usize = 5;
const CHECK: &str = "check --output json";

pub fn run(lab: &Lab, quorate: &Path, sizes: &[u8]) -> Result<()> {
    let times = sizes.iter().map(|&hosts| measure(lab, quorate, hosts, |world| on(world, hosts)));
    if let [first, .., last] = times.collect::<Result<Vec<f64>>>()?[..] {
        println!("When all is well, the last takes {:.1} times as long as the first", last / first);
    }
    Ok(())
}

/// Gives the seconds when all is well.
fn on(world: &World, hosts: u8) -> Result<f64> {
    let (lab, all) = (&world.lab, Host::first(hosts));
    let (planes, workers) = all.split_at(3);
    world.write(&world.file().with(planes, ALL_ROLES).with(workers, WORKER))?;
    println!("check on {hosts} bare hosts");
    let first_contact = |_| {
        all.iter().try_for_each(|&host| remove_tree(&lab.var_lib(host).join("quorate")))?;
        profiled(lab, || time(world, "a first contact, with the helper's upload", 1, None))
    };
    println!("  first contact: {:.2} s (median of 3)", median((0..3).map(first_contact).collect::<Result<_>>()?));
    println!("  bare logins: {:.2} s", floor::bare_logins(lab)?);
    println!("  a copy and fewer questions, with stock programs: {:.2} s", floor::first_contact(lab, &world.program)?);
    let seconds = time(world, "all well", RUNS, None)?;
    memory(world)?;
    lab.block_port(planes[1], 2380, Direction::In)?;
    time(world, "one port dropped", RUNS, Some("port-blocked"))?;
    lab.heal(planes[1])?;
    lab.partition(planes[1])?;
    time(world, "all but SSH dropped", RUNS, Some("address-unreachable"))?;
    Ok(seconds)
}

/// A run counts only if it ends as it should: with `error`, or without any.
fn time(world: &World, case: &str, runs: usize, error: Option<&str>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let outcome = world.quorate(CHECK).finish()?;
        times.push(outcome.seconds);
        match error {
            Some(code) => drop(outcome.refused(code)?),
            None => drop(outcome.exited(0)?),
        }
    }
    let (slowest, median) = (times.iter().copied().fold(0.0, f64::max), median(times));
    println!("  {case}: {median:.2} s (median of {runs}, slowest {slowest:.2} s)");
    Ok(median)
}

/// In a run of its own, since looking takes time. Pages that the processes share count once.
fn memory(world: &World) -> Result<()> {
    let running = world.quorate(CHECK).start()?;
    let pid = running.pid().to_string();
    let watcher = std::thread::spawn(move || {
        let sample = || {
            std::thread::sleep(Duration::from_millis(50));
            let own = kibibytes(&pid, "status", "VmHWM:")?;
            let all = children(&pid).into_iter().chain([pid.clone()]);
            Some((own, all.filter_map(|pid| kibibytes(&pid, "smaps_rollup", "Pss:")).sum::<u64>()))
        };
        std::iter::from_fn(sample).fold((0, 0), |most, now| (most.0.max(now.0), most.1.max(now.1)))
    });
    running.finish()?.exited(0)?;
    let (own, all) = watcher.join().unwrap_or_default();
    ensure!(own > 0, "the program's memory could not be read");
    println!("  peak memory: {} MB, and {} MB with its ssh processes", own * 1024 / 1_000_000, all * 1024 / 1_000_000);
    Ok(())
}

fn children(pid: &str) -> Vec<String> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let names = processes.filter_map(|entry| entry.file_name().into_string().ok());
    let is_child = |other: &String| {
        let stat = fs::read_to_string(format!("/proc/{other}/stat")).unwrap_or_default();
        // After the name come the state and the parent.
        stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(1)) == Some(pid)
    };
    names.filter(is_child).collect()
}

fn kibibytes(pid: &str, file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
