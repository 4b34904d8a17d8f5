//! A member that is a static pod. It is stopped by taking its manifest out of the kubelet's folder, which needs
//! neither the API nor the container runtime.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::base::Service;
use quorate_model::observed::{EtcdMember, STOPPED_ETCD_MANIFEST};
use quorate_shared::atomic;
use tokio::time::{Instant, sleep};

use super::local;
use crate::runtime::containers::last_start;
use crate::runtime::revive;
use crate::sys::disk::entries;
use crate::sys::state::HostState;
use crate::sys::{disk, installed, processes, systemd};

const POLL: Duration = Duration::from_millis(100);
/// As often as a kubelet looks at its folder when it has missed a change.
const FOLDER_CHECK: Duration = Duration::from_secs(20);
/// Outlasts a kubelet's calls to an API server that hangs on another host.
const START_TIMEOUT: Duration = Duration::from_secs(150);
/// The kubelet's own limit for a pod to end.
const GRACE: Duration = Duration::from_secs(30);
/// A kubelet that was starting the container as the manifest went has done so within this.
const STAYS_AWAY: Duration = Duration::from_secs(1);

fn manifest_path(member: &EtcdMember) -> &str {
    member.manifest().map_or(STOPPED_ETCD_MANIFEST, |manifest| &manifest.path)
}

fn is_stopped(member: &EtcdMember) -> bool {
    manifest_path(member) == STOPPED_ETCD_MANIFEST
}

/// The etcd that has the member's database open, in whatever container.
pub fn process(state: &HostState, member: &EtcdMember) -> Option<Pid> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let database = identity(&state.path(&member.data_dir).join("member/snap/db"))?;
    let holds_it = |folder: &Path| {
        let mut open = entries(folder.join("fd"));
        open.any(|file| identity(&file.path()) == Some(database))
    };
    let is_etcd = |folder: &Path| fs::read_to_string(folder.join("comm")).is_ok_and(|name| name.starts_with("etcd"));
    processes(state).find(|(_, folder)| is_etcd(folder) && holds_it(folder)).map(|(pid, _)| Pid::from_raw(pid))
}

async fn has_kubelet() -> bool {
    systemd::is(Service::Kubelet, |unit| unit.active).await
}

pub async fn is_active(state: &HostState, member: &EtcdMember) -> bool {
    process(state, member).is_some() || (!is_stopped(member) && has_kubelet().await)
}

fn modified(state: &HostState, path: &str) -> Option<SystemTime> {
    fs::metadata(state.path(path)).and_then(|file| file.modified()).ok()
}

/// Returns once the kubelet has started a container from the manifest as it is now.
pub async fn start(state: &HostState, member: &EtcdMember, stale: bool) -> Result<()> {
    let container = member.manifest().map_or("etcd", |manifest| &manifest.container);
    let (before, runs) = (last_start(state, container), process(state, member).is_some());
    let written = modified(state, manifest_path(member));
    if is_stopped(member) {
        let folder = installed::files(state).manifest_dir().to_owned();
        let path = format!("{folder}/etcd.yaml");
        fs::create_dir_all(state.path(&folder)).with_context(|| format!("cannot create {folder}"))?;
        let is_own = local::is_own(state, member);
        installed::note(state, |record| record.owned.files.extend(is_own.then(|| path.clone())))?;
        // Written and not renamed, so that the kubelet sees a new file.
        atomic::write(&state.path(&path), &fs::read(state.path(STOPPED_ETCD_MANIFEST))?, 0o600)?;
    }
    disk::unless_absent(fs::remove_file(state.path(STOPPED_ETCD_MANIFEST)))?;
    let is_current = !stale || before > written;
    if runs && is_current {
        return Ok(());
    }
    // A kubelet that has run this pod before may be holding it back.
    let mut prod_at =
        Some(if has_kubelet().await && (runs || before.is_none()) { FOLDER_CHECK } else { Duration::ZERO });
    let began = Instant::now();
    let is_new = |start: Option<SystemTime>| start > before || (runs && start > written);
    while !is_new(last_start(state, container)) {
        if prod_at.take_if(|at| began.elapsed() >= *at).is_some() {
            revive::end_unready_server(state).await?;
            revive::restart_kubelet(state).await?;
            // The kubelet leaves a container alone when its manifest has changed only in form.
            if let Some(old) = process(state, member).filter(|_| runs && !is_new(last_start(state, container))) {
                kill(old, Signal::SIGTERM).ok();
            }
        }
        if began.elapsed() > START_TIMEOUT {
            let causes = revive::kubelet_faults(state).await.join("\n");
            bail!("the kubelet did not start etcd's pod within {} s\n{causes}", START_TIMEOUT.as_secs());
        }
        sleep(POLL).await;
    }
    Ok(())
}

pub async fn stop(state: &HostState, member: &EtcdMember) -> Result<()> {
    state.require_lock()?;
    let path = manifest_path(member);
    if !is_stopped(member) {
        if let Some(copy) = installed::files(state).other_pods.iter().find(|pod| pod.name == "etcd") {
            bail!("the kubelet would run etcd from {} instead: move that copy of {path} out of the folder", copy.path);
        }
        // One that waits there already, and is newer, was written for the member that is to join next.
        if modified(state, STOPPED_ETCD_MANIFEST) < modified(state, path) {
            let is_own = local::is_own(state, member);
            installed::note(state, |record| {
                record.owned.files.extend(is_own.then(|| STOPPED_ETCD_MANIFEST.to_owned()))
            })?;
            atomic::write(&state.path(STOPPED_ETCD_MANIFEST), &fs::read(state.path(path))?, 0o600)?;
        }
        fs::remove_file(state.path(path)).with_context(|| format!("cannot remove {path}"))?;
        if let Some(folder) = state.path(path).parent() {
            fs::File::open(folder)?.sync_all()?;
        }
    } else if process(state, member).is_none() {
        return Ok(());
    }
    // A kubelet that has not heard from the API since it started ends no pod, so this is not left to it.
    let (began, mut seen, mut asked) = (Instant::now(), Instant::now(), None);
    while seen.elapsed() < STAYS_AWAY {
        if let Some(pid) = process(state, member) {
            ensure!(began.elapsed() < 3 * GRACE, "etcd's pod keeps running without its manifest");
            if began.elapsed() > GRACE {
                kill(pid, Signal::SIGKILL).ok();
            } else if asked.replace(pid) != Some(pid) {
                kill(pid, Signal::SIGTERM).ok();
            }
            seen = Instant::now();
        }
        sleep(POLL).await;
    }
    Ok(())
}
