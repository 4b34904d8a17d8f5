//! What a run takes: time, the operator's link, and processor time by program.

use std::collections::BTreeMap;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::lab::{Host, Lab};
use crate::process::{Run, cmd};

const TICKS_A_SECOND: f64 = 100.0;
/// Where a host's kernel lists the processes that have ended.
const ACCOUNTS: &str = "accounts";

pub struct Cost {
    pub seconds: f64,
    /// Of the whole machine, so the hosts' and the operator's.
    pub busy_core_seconds: f64,
    /// What the operator has sent, headers included.
    pub megabytes: f64,
}

pub fn timed(lab: &Lab, work: impl FnOnce() -> Result<()>) -> Result<Cost> {
    // What the last run left to write is not this one's work.
    cmd!("sync").run()?;
    let (sent, busy, start) = (lab.operators_bytes()?, busy_core_seconds()?, Instant::now());
    work()?;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        busy_core_seconds: busy_core_seconds()? - busy,
        megabytes: (lab.operators_bytes()? - sent) as f64 / 1e6,
    })
}

fn busy_core_seconds() -> Result<f64> {
    let statistics = fs::read_to_string("/proc/stat")?;
    let total = statistics.lines().next().context("/proc/stat is empty")?;
    let ticks: Vec<f64> = total.split_whitespace().filter_map(|number| number.parse().ok()).collect();
    let [user, nice, system, _idle, _disk, interrupts, soft_interrupts, ..] = ticks[..] else {
        anyhow::bail!("/proc/stat starts with {total}")
    };
    Ok((user + nice + system + interrupts + soft_interrupts) / TICKS_A_SECOND)
}

/// Prints the core-seconds that each program spends during `work`.
pub fn profiled<T>(lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = format!(
        r#": >/var/lib/{ACCOUNTS}; perl -e 'syscall({}, $_ = shift) and die $!' /var/lib/{ACCOUNTS}"#,
        nix::libc::SYS_acct
    );
    lab.hosts().into_iter().try_for_each(|host| lab.sh(host, &start).map(drop))?;
    let operator = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        anyhow::Ok((usage.user_time() + usage.system_time()).num_milliseconds() as f64 / 1e3)
    };
    let (before, began) = (spent(lab)?, operator()?);
    let outcome = work()?;
    let mut all = vec![("the operator's programs".to_owned(), operator()? - began)];
    all.extend(spent(lab)?.into_iter().map(|(name, seconds)| {
        let earlier = before.get(&name).unwrap_or(&0.0);
        (name, seconds - earlier)
    }));
    all.sort_by(|one, other| other.1.total_cmp(&one.1));
    let shown = Vec::from_iter(all.iter().take(20).map(|(name, seconds)| format!("{name} {seconds:.2}")));
    println!("  core-seconds: {}", shown.join(", "));
    Ok(outcome)
}

/// One process, in ticks.
struct Spent {
    name: String,
    own: f64,
    kernel: f64,
}

/// On all hosts so far.
fn spent(lab: &Lab) -> Result<BTreeMap<String, f64>> {
    let mut all = BTreeMap::new();
    for host in lab.hosts() {
        let (ended, running) = (ended(lab, host)?.into_iter(), running(lab, host)?.into_iter());
        for (Spent { name, own, kernel }, has_ended) in ended.map(|it| (it, true)).chain(running.map(|it| (it, false)))
        {
            let mut add = |name: &str, ticks| *all.entry(name.to_owned()).or_default() += ticks / TICKS_A_SECOND;
            // The helper's name has its digest, and a process is known by the thread that ended last.
            if !["helper-", "tokio-", "wire", "quorate"].iter().any(|start| name.starts_with(start)) {
                add(&name, own + kernel);
            } else if has_ended {
                add("the helper", own);
                add("the kernel for the helper", kernel);
            } else {
                add("the daemon", own + kernel);
            }
        }
    }
    Ok(all)
}

/// Reads the records of `acct(5)`, version 3.
fn ended(lab: &Lab, host: Host) -> Result<Vec<Spent>> {
    let one = |record: &[u8]| {
        let ticks = |at: usize| {
            let packed = u16::from_le_bytes([record[at], record[at + 1]]);
            f64::from(packed & 0x1fff) * 8_f64.powi((packed >> 13).into())
        };
        let name = String::from_utf8_lossy(&record[48..]).trim_end_matches('\0').to_owned();
        Spent { name, own: ticks(32), kernel: ticks(34) }
    };
    Ok(fs::read(lab.var_lib(host).join(ACCOUNTS))?.chunks_exact(64).map(one).collect())
}

fn running(lab: &Lab, host: Host) -> Result<Vec<Spent>> {
    let one = |line: &str| {
        let (name, rest) = line.split_once('(')?.1.rsplit_once(") ")?;
        let mut ticks = rest.split(' ').skip(11).map(|ticks| ticks.parse().ok());
        Some(Spent { name: name.to_owned(), own: ticks.next()??, kernel: ticks.next()?? })
    };
    Ok(lab.sh(host, "cat /proc/[0-9]*/stat 2>/dev/null || true")?.lines().filter_map(one).collect())
}
