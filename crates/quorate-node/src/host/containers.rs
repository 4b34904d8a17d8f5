//! The health and logs of `kube-system`'s containers, from files alone: neither the API nor containerd need answer.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_core::rpc::host::{Health, StopContainer};

use super::entries;
use crate::state::HostState;

/// Holds `NAMESPACE_POD_UID/CONTAINER/ATTEMPT.log`.
const POD_LOGS: &str = "/var/log/pods";
/// Holds links to those, named `POD_NAMESPACE_CONTAINER-ID.log`.
const CONTAINER_LOGS: &str = "/var/log/containers";
/// Holds a folder for each container that has a task.
pub const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
const BYTES_PER_LINE: u64 = 2048;

/// One start of a container. The order of the fields makes the newest the greatest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Attempt {
    made: Option<SystemTime>,
    number: u32,
    pod_uid: String,
    log: PathBuf,
    log_bytes: u64,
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
            Some(Attempt { made, number, pod_uid: uid.to_owned(), log: log.path(), log_bytes: file.len() })
        }));
    }
    attempts.sort_by(|one, other| other.cmp(one));
    attempts
}

pub fn health(state: &HostState, container: &str) -> Health {
    attempts(state, container).first().map_or_else(Health::default, |attempt| Health {
        running: process(state, &attempt.log).is_some(),
        instance: Some(format!("{}/{}", attempt.pod_uid, attempt.number)),
        restarts: attempt.number,
        log_bytes: attempt.log_bytes,
    })
}

pub fn stop(state: &HostState, StopContainer { pod }: StopContainer) -> Result<()> {
    state.require_lock()?;
    let running = attempts(state, pod.name()).first().and_then(|attempt| process(state, &attempt.log));
    match running.map(|pid| kill(pid, Signal::SIGTERM)) {
        None | Some(Ok(()) | Err(Errno::ESRCH)) => {
            state.update_record(|record| record.stale_pods.retain(|stale| *stale != pod))
        }
        Some(Err(error)) => Err(error).with_context(|| format!("cannot stop {pod}")),
    }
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

/// Reaches back into earlier attempts, since the newest may not have come to its error yet.
pub fn log(state: &HostState, container: &str, wanted: usize) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for attempt in attempts(state, container) {
        if lines.len() >= wanted {
            break;
        }
        let text = match tail(&attempt.log, (wanted as u64 + 32) * BYTES_PER_LINE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other.with_context(|| format!("cannot read {}", attempt.log.display()))?,
        };
        lines.splice(..0, messages(&text));
    }
    Ok(lines.split_off(lines.len().saturating_sub(wanted)))
}

/// The whole lines within the last `bytes`.
fn tail(path: &Path, bytes: u64) -> io::Result<String> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(bytes);
    file.seek(SeekFrom::Start(start))?;
    let mut end = Vec::new();
    file.take(bytes).read_to_end(&mut end)?;
    let text = String::from_utf8_lossy(&end);
    Ok(if start == 0 { &text } else { text.split_once('\n').map_or("", |(_, rest)| rest) }.to_owned())
}

/// Each line is `TIME STREAM TAG TEXT`, where the tag `P` means that the next line goes on with it.
fn messages(text: &str) -> Vec<String> {
    let (mut messages, mut message) = (Vec::new(), String::new());
    for line in text.lines() {
        let mut fields = line.splitn(4, ' ').skip(2);
        let (tag, text) = (fields.next(), fields.next());
        message += text.unwrap_or_default();
        if tag != Some("P") {
            messages.push(std::mem::take(&mut message));
        }
    }
    messages.extend(Some(message).filter(|unfinished| !unfinished.is_empty()));
    messages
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
    fn the_log_reaches_back_to_the_attempt_that_failed() {
        let (_root, state) = restarted_scheduler();
        assert_eq!(log(&state, "kube-scheduler", 2).unwrap(), ["unknown flag: --x", "starting again"]);
        assert!(log(&state, "kube-apiserver", 2).unwrap().is_empty());
        assert_eq!(tail(&state.path(&format!("{POD}/9.log")), 25).unwrap(), "t stderr F flag: --x\n");
    }

    #[test]
    fn a_container_runs_while_its_own_process_does() {
        let (_root, state) = restarted_scheduler();
        let link = state.path(CONTAINER_LOGS).join("kube-scheduler-n1_kube-system_kube-scheduler-c0ffee.log");
        std::os::unix::fs::symlink(state.path(POD).join("10.log"), link).unwrap();
        let wanted = Health { running: true, instance: Some("5eed/10".into()), restarts: 10, log_bytes: 26 };
        assert_eq!(health(&state, "kube-scheduler"), wanted);
        fs::write(state.path("/proc/42/cgroup"), "0::/user.slice\n").unwrap();
        assert_eq!(health(&state, "kube-scheduler"), Health { running: false, ..wanted });
        assert_eq!(health(&state, "kube-apiserver"), Health::default());
    }
}
