//! Containers' logs, from the kubelet's files alone: neither the API nor the runtime need answer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use quorate_model::base::log::{Line, SYSTEM_NAMESPACES};
use quorate_model::rpc::{ComponentState, LogPart, LogStart};
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::{is_worth_reading, seconds_since};
use crate::runtime::containers::{CONTAINER_LOGS, POD_LOGS};
use crate::sys::disk::entries;
use crate::sys::processes;
use crate::sys::state::HostState;

const BYTES_PER_LINE: u64 = 2048;
/// Of one file in one reply. Whoever follows the log gets the rest in the next.
const MOST_BYTES: u64 = 4 << 20;

/// One start of a container, or a rotated part of it. The order of the fields makes the newest the greatest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LogFile {
    made: SystemTime,
    attempt: u32,
    is_rotated: bool,
    in_kube_system: bool,
    pod: String,
    container: String,
    path: PathBuf,
    identity: String,
    bytes: u64,
}

/// Oldest first.
fn files(state: &HostState) -> Vec<LogFile> {
    let mut files = Vec::new();
    for folder in entries(state.path(POD_LOGS)) {
        let name = folder.file_name().to_string_lossy().into_owned();
        let [namespace, pod, _] = name.split('_').collect::<Vec<_>>()[..] else { continue };
        for container in entries(folder.path()).filter(|_| SYSTEM_NAMESPACES.contains(&namespace)) {
            files.extend(entries(container.path()).filter_map(|log| {
                let name = log
                    .file_name()
                    .into_string()
                    .ok()
                    .filter(|name| !name.ends_with(".gz") && !name.ends_with(".tmp"))?;
                let (attempt, rotation) = name.split_once(".log")?;
                let file = fs::metadata(log.path()).ok()?;
                Some(LogFile {
                    made: file.created().or_else(|_| file.modified()).ok()?,
                    attempt: attempt.parse().ok()?,
                    is_rotated: !rotation.is_empty(),
                    in_kube_system: namespace == "kube-system",
                    pod: pod.to_owned(),
                    container: container.file_name().into_string().ok()?,
                    path: log.path(),
                    identity: format!("{} {:?}", file.ino(), file.created().ok()),
                    bytes: file.len(),
                })
            }));
        }
    }
    files.sort();
    files
}

/// Those of `kube-system` if it has such a container, else those of the add-ons' namespaces.
fn files_of(state: &HostState, container: &str) -> Vec<LogFile> {
    let mut files = files(state);
    files.retain(|file| file.container == container);
    let in_kube_system = files.iter().any(|file| file.in_kube_system);
    files.retain(|file| file.in_kube_system == in_kube_system);
    files
}

pub fn has_log(state: &HostState, container: &str) -> bool {
    !files_of(state, container).is_empty()
}

pub fn read(state: &HostState, container: &str, from: &LogStart) -> Result<LogPart> {
    let files = files_of(state, container);
    let known = match from {
        LogStart::Last(wanted) => {
            let next = LogStart::Files(files.iter().map(|file| (file.identity.clone(), file.bytes)).collect());
            return Ok(LogPart { lines: last(&files, *wanted)?, next });
        }
        LogStart::Files(known) => known,
        LogStart::Journal(_) => &BTreeMap::new(),
    };
    let (mut lines, mut next) = (Vec::new(), BTreeMap::new());
    for file in &files {
        let start = known.get(&file.identity).copied().filter(|start| *start <= file.bytes).unwrap_or(0);
        let mut bytes = part(file, start, file.bytes.min(start + MOST_BYTES))?;
        // A line that is still being written waits for the next call.
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        lines.extend(messages(&String::from_utf8_lossy(&bytes)));
        next.insert(file.identity.clone(), start + bytes.len() as u64);
    }
    Ok(LogPart { lines, next: LogStart::Files(next) })
}

/// Reaches back into earlier attempts, since the newest may not have come to its error yet.
fn last(files: &[LogFile], wanted: usize) -> Result<Vec<Line>> {
    let mut lines: Vec<Line> = Vec::new();
    for file in files.iter().rev() {
        if lines.len() >= wanted {
            break;
        }
        if let Some(later) = lines.first_mut() {
            later.first = !file.is_rotated;
        }
        let start = file.bytes.saturating_sub((wanted as u64 + 32) * BYTES_PER_LINE);
        let bytes = part(file, start, file.bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let whole: Vec<&str> = text.lines().skip(usize::from(start > 0)).collect();
        // Twice as many, since a long message takes several lines.
        lines.splice(..0, messages(&whole[whole.len().saturating_sub(2 * wanted + 32)..].join("\n")));
    }
    Ok(lines.split_off(lines.len().saturating_sub(wanted)))
}

fn part(file: &LogFile, start: u64, end: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(&file.path).and_then(|mut open| {
        open.seek(SeekFrom::Start(start))?;
        open.take(end - start).read_to_end(&mut bytes)
    });
    match read {
        // The kubelet has just removed it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        other => other.map(|_| bytes).with_context(|| format!("cannot read {}", file.path.display())),
    }
}

/// Each line is `TIME STREAM TAG TEXT`, where the tag `P` means that the next line goes on with it; or Docker's JSON.
fn messages(text: &str) -> Vec<Line> {
    let age = |time: &str| OffsetDateTime::parse(time, &Rfc3339).map_or(0, |time| seconds_since(time.into()));
    let (mut messages, mut message) = (Vec::new(), String::new());
    for line in text.lines() {
        if let Some(entry) = line.starts_with('{').then(|| serde_json::from_str::<Value>(line).ok()).flatten() {
            let field = |name: &str| entry[name].as_str().unwrap_or_default().trim_end().to_owned();
            messages.push(Line { age: age(&field("time")), text: field("log"), first: false });
            continue;
        }
        let mut fields = line.splitn(4, ' ');
        let (Some(time), Some(tag)) = (fields.next(), fields.nth(1)) else { continue };
        message += fields.next().unwrap_or_default();
        if tag != "P" {
            messages.push(Line { age: age(time), text: std::mem::take(&mut message), first: false });
        }
    }
    messages.extend((!message.is_empty()).then_some(Line { text: message, ..Line::default() }));
    messages
}

/// The logs of the containers that have a process. Every runtime puts a container's identifier in its cgroup's name.
fn running_logs(state: &HostState) -> BTreeSet<PathBuf> {
    let cgroups = processes(state).filter_map(|(_, folder)| fs::read_to_string(folder.join("cgroup")).ok());
    let cgroups: BTreeSet<String> = cgroups.collect();
    let runs = |link: fs::DirEntry| {
        let name = link.file_name().into_string().ok()?;
        let (_, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
        cgroups.iter().any(|cgroup| cgroup.contains(id)).then(|| fs::read_link(link.path()).ok())?
    };
    entries(state.path(CONTAINER_LOGS)).filter_map(runs).collect()
}

pub fn components(state: &HostState, lines: usize) -> Vec<ComponentState> {
    let mut containers: BTreeMap<(String, String), Vec<LogFile>> = BTreeMap::new();
    for file in files(state) {
        containers.entry((file.container.clone(), file.pod.clone())).or_default().push(file);
    }
    let running = running_logs(state);
    let describe = |((name, pod), files): ((String, String), Vec<LogFile>)| {
        let newest = files.last()?;
        let mut component = ComponentState {
            name,
            pod: Some(pod),
            running: files.iter().any(|file| running.contains(&file.path)),
            restarts: newest.attempt,
            age: Some(seconds_since(newest.made)),
            ..ComponentState::default()
        };
        if is_worth_reading(&component) {
            component.log = last(&files, lines).unwrap_or_default();
        }
        Some(component)
    };
    containers.into_iter().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    const POD: &str = "/var/log/pods/kube-system_kube-scheduler-n1_5eed/kube-scheduler";

    fn restarted_scheduler() -> (tempfile::TempDir, HostState) {
        host_with(&[
            (&format!("{POD}/9.log"), "t stderr F starting\nt stderr P unknown \nt stderr F flag: --x\n"),
            (&format!("{POD}/10.log"), "t stderr F starting again\n"),
            ("/var/log/pods/default_web_1/kube-scheduler/11.log", "t stdout F someone else's\n"),
            ("/proc/42/cgroup", "0::/kubepods.slice/crio-c0ffee.scope\n"),
            (&format!("{CONTAINER_LOGS}/other.log"), ""),
        ])
    }

    fn texts(part: &LogPart) -> Vec<&str> {
        part.lines.iter().map(|line| line.text.as_str()).collect()
    }

    #[test]
    fn the_log_reaches_back_to_the_attempt_that_failed() {
        let (_root, state) = restarted_scheduler();
        let last = |container| read(&state, container, &LogStart::Last(2)).unwrap();
        assert_eq!(texts(&last("kube-scheduler")), ["unknown flag: --x", "starting again"]);
        assert!(last("kube-apiserver").lines.is_empty());
    }

    #[test]
    fn following_misses_and_repeats_nothing_across_a_rotation_and_a_restart() {
        let (_root, state) = restarted_scheduler();
        let (folder, after) = (state.path(POD), |part: &LogPart| read(&state, "kube-scheduler", &part.next).unwrap());
        let first = read(&state, "kube-scheduler", &LogStart::Last(0)).unwrap();
        fs::write(folder.join("10.log"), "t stderr F starting again\nt stderr F one\n").unwrap();
        fs::rename(folder.join("10.log"), folder.join("10.log.20260101-000000")).unwrap();
        fs::write(folder.join("11.log"), "t stderr F two\nt stderr F thr").unwrap();
        let second = after(&first);
        assert_eq!(texts(&second), ["one", "two"]);
        fs::write(folder.join("11.log"), "t stderr F two\nt stderr F three\n").unwrap();
        assert_eq!(texts(&after(&second)), ["three"]);
    }

    #[test]
    fn a_container_runs_under_any_runtime() {
        let (_root, state) = restarted_scheduler();
        assert!(!components(&state, 1)[0].running);
        let link = state.path(CONTAINER_LOGS).join("kube-scheduler-n1_kube-system_kube-scheduler-c0ffee.log");
        std::os::unix::fs::symlink(state.path(POD).join("10.log"), link).unwrap();
        let [scheduler] = &components(&state, 1)[..] else { panic!("another namespace was listed") };
        assert_eq!((scheduler.running, scheduler.restarts, scheduler.log.len()), (true, 10, 1));
        assert_eq!(messages(r#"{"log":"from Docker\n","time":"2020-01-01T00:00:00Z"}"#)[0].text, "from Docker");
    }
}
