//! The health of `kube-system`'s containers, from files alone: neither the API nor containerd need answer.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::rpc::{Health, MarkPod, StopContainer};

use crate::sys::disk::entries;
use crate::sys::state::HostState;

/// Holds `NAMESPACE_POD_UID/CONTAINER/ATTEMPT.log`.
pub const POD_LOGS: &str = "/var/log/pods";
/// Holds links to those, named `POD_NAMESPACE_CONTAINER-ID.log`.
pub const CONTAINER_LOGS: &str = "/var/log/containers";
/// Holds a folder for each container that has a task.
pub const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";

/// One start of a container. The order of the fields makes the newest the greatest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Attempt {
    made: Option<SystemTime>,
    number: u32,
    pod_uid: String,
    log: PathBuf,
}

/// Newest first.
fn attempts(state: &HostState, container: &str) -> Vec<Attempt> {
    let mut attempts = Vec::new();
    for pod in entries(state.path(POD_LOGS)) {
        let name = pod.file_name().to_string_lossy().into_owned();
        let Some((_, uid)) = name.strip_prefix("kube-system_").and_then(|rest| rest.rsplit_once('_')) else { continue };
        let logs = entries(pod.path()).filter(|folder| folder.file_name() == container);
        attempts.extend(logs.flat_map(|folder| entries(folder.path())).filter_map(|log| {
            let number = log.file_name().to_str()?.strip_suffix(".log")?.parse().ok()?;
            let file = log.metadata().ok()?;
            let made = file.created().or_else(|_| file.modified()).ok();
            Some(Attempt { made, number, pod_uid: uid.to_owned(), log: log.path() })
        }));
    }
    attempts.sort_by(|one, other| other.cmp(one));
    attempts
}

/// When the kubelet last started a container of this name, under any runtime.
pub fn last_start(state: &HostState, container: &str) -> Option<SystemTime> {
    attempts(state, container).first()?.made
}

/// As [`last_start`], if that container still runs.
pub fn running_since(state: &HostState, container: &str) -> Option<SystemTime> {
    attempts(state, container).first().filter(|attempt| process(state, &attempt.log).is_some())?.made
}

pub fn health(state: &HostState, container: &str) -> Health {
    attempts(state, container).first().map_or_else(Health::default, |attempt| Health {
        running: process(state, &attempt.log).is_some(),
        instance: Some(format!("{}/{}", attempt.pod_uid, attempt.number)),
        restarts: attempt.number,
    })
}

pub fn stop(state: &HostState, StopContainer { pod }: StopContainer) -> Result<()> {
    state.require_lock()?;
    terminate(state, pod.name())?;
    state.update_record(|record| record.stale_pods.retain(|stale| *stale != pod))
}

/// Asks the container to end, if it runs.
pub fn terminate(state: &HostState, container: &str) -> Result<()> {
    signal(state, container, Signal::SIGTERM)
}

pub fn signal(state: &HostState, container: &str, signal: Signal) -> Result<()> {
    let running = attempts(state, container).first().and_then(|attempt| process(state, &attempt.log));
    match running.map(|pid| kill(pid, signal)) {
        None | Some(Ok(()) | Err(Errno::ESRCH)) => Ok(()),
        Some(Err(error)) => Err(error).with_context(|| format!("cannot stop {container}")),
    }
}

pub fn mark(state: &HostState, MarkPod { pod, stale }: MarkPod) -> Result<()> {
    state.update_record(|record| {
        record.stale_pods.remove(&pod);
        record.stale_pods.extend(stale.then_some(pod));
    })
}

/// The first process of the container that writes this log, while it runs.
fn process(state: &HostState, log: &Path) -> Option<Pid> {
    let runs = |link: &str| {
        let (_, id) = link.strip_suffix(".log")?.rsplit_once('-')?;
        let pid: i32 = fs::read_to_string(state.path(BUNDLES).join(id).join("init.pid")).ok()?.trim().parse().ok()?;
        // The number alone may have passed to another process.
        fs::read_to_string(state.path(&format!("/proc/{pid}/cgroup"))).ok()?.contains(id).then(|| Pid::from_raw(pid))
    };
    let links = entries(state.path(CONTAINER_LOGS)).filter(|link| fs::read_link(link.path()).is_ok_and(|to| to == log));
    links.filter_map(|link| runs(&link.file_name().to_string_lossy())).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "/var/log/pods/kube-system_kube-scheduler-n1_5eed/kube-scheduler";

    fn restarted_scheduler() -> (tempfile::TempDir, HostState) {
        crate::host::fixture::host_with(&[
            (&format!("{POD}/9.log"), "t stderr F starting\nt stderr P unknown \nt stderr F flag: --x\n"),
            (&format!("{POD}/10.log"), "t stderr F starting again\n"),
            ("/var/log/pods/default_web_1/kube-scheduler/11.log", "t stdout F someone else's\n"),
            (&format!("{BUNDLES}/c0ffee/init.pid"), "42"),
            ("/proc/42/cgroup", "0::/kubepods.slice/cri-containerd-c0ffee.scope\n"),
            (&format!("{CONTAINER_LOGS}/other.log"), ""),
        ])
    }

    #[test]
    fn a_container_runs_while_its_own_process_does() {
        let (_root, state) = restarted_scheduler();
        let link = state.path(CONTAINER_LOGS).join("kube-scheduler-n1_kube-system_kube-scheduler-c0ffee.log");
        std::os::unix::fs::symlink(state.path(POD).join("10.log"), link).unwrap();
        let wanted = Health { running: true, instance: Some("5eed/10".into()), restarts: 10 };
        assert_eq!(health(&state, "kube-scheduler"), wanted);
        fs::write(state.path("/proc/42/cgroup"), "0::/user.slice\n").unwrap();
        assert_eq!(health(&state, "kube-scheduler"), Health { running: false, ..wanted });
        assert_eq!(health(&state, "kube-apiserver"), Health::default());
    }
}
