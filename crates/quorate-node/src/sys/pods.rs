//! The processes of pods, found by their cgroups, so that neither the kubelet nor the runtime need answer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::rpc::{PodSignal, SignalPods};

use crate::sys::state::HostState;

/// By their numbers, each with its folder in `/proc`.
pub fn processes(uid: &str) -> Result<BTreeMap<i32, PathBuf>> {
    ensure!(uid.len() >= 32, "{uid:?} does not identify a pod");
    let names = [format!("pod{uid}"), format!("pod{}", uid.replace('-', "_"))];
    let of_pod = |entry: fs::DirEntry| {
        let (pid, cgroup) =
            (entry.file_name().to_str()?.parse().ok()?, fs::read_to_string(entry.path().join("cgroup")).ok()?);
        names.iter().any(|name| cgroup.contains(name)).then(|| (pid, entry.path()))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(of_pod).collect())
}

pub fn signal(state: &HostState, SignalPods(pods): SignalPods) -> Result<BTreeSet<String>> {
    state.require_lock()?;
    let mut running = BTreeSet::new();
    for (uid, signal) in pods {
        let mut processes = processes(&uid)?;
        processes.retain(|_, folder| field(folder, "State:").is_some_and(|state| !state.starts_with('Z')));
        for (&pid, folder) in &processes {
            let parent = field(folder, "PPid:").and_then(|parent| parent.parse().ok());
            let signal = match signal {
                Some(PodSignal::Kill) => Signal::SIGKILL,
                Some(PodSignal::Terminate) if parent.is_none_or(|parent| !processes.contains_key(&parent)) => {
                    Signal::SIGTERM
                }
                _ => continue,
            };
            // It may have ended meanwhile.
            kill(Pid::from_raw(pid), signal).ok();
        }
        running.extend((!processes.is_empty()).then_some(uid));
    }
    Ok(running)
}

fn field(process: &Path, name: &str) -> Option<String> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim().to_owned())
}
