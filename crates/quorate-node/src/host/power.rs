//! Halting the control plane, and reboots.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use quorate_model::base::{STATE_DIR, Secret, Service, StaticPod};
use quorate_model::rpc::{NoteWork, ReadBootMark, ReadWork, Reboot, ResumeControlPlane, WorkDone};
use quorate_shared::atomic;
use quorate_shared::digest::sha256_of_stream;
use tokio::time::{Instant, sleep};

use crate::runtime::containers;
use crate::sys::state::HostState;
use crate::sys::systemd::systemctl;
use crate::sys::{first_process_start, systemd};

/// Longer than an API server takes to finish its requests.
const STOPS_WITHIN: Duration = Duration::from_secs(90);
const KILLED_AFTER: Duration = Duration::from_secs(10);

/// In the state folder, each on a line: the format's version, the digest of the last command of `quorate reboot` that
/// succeeded, and the boot in which it did.
const LAST_WORK: &str = "last-work";
const FORMAT: u32 = 1;

async fn has_kubelet() -> bool {
    systemd::is(Service::Kubelet, |unit| unit.enabled || unit.active).await
}

pub(crate) async fn halt(state: &HostState, is_everywhere: bool) -> Result<()> {
    state.require_lock()?;
    if has_kubelet().await {
        systemctl(&["stop"], Service::Kubelet.units()).await?;
    }
    StaticPod::ALL.into_iter().try_for_each(|pod| containers::terminate(state, pod.name()))?;
    let began = Instant::now();
    while let Some(pod) = StaticPod::ALL.into_iter().find(|pod| containers::health(state, pod.name()).running) {
        if is_everywhere && began.elapsed() > KILLED_AFTER {
            containers::signal(state, pod.name(), Signal::SIGKILL)?;
        }
        ensure!(began.elapsed() < STOPS_WITHIN, "{pod} did not stop within {} s", STOPS_WITHIN.as_secs());
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

pub(crate) async fn resume(state: Arc<HostState>, _: ResumeControlPlane) -> Result<()> {
    state.require_lock()?;
    crate::etcd::restore::resume(&state).await?;
    if has_kubelet().await {
        systemctl(&["start"], Service::Kubelet.units()).await?;
    }
    Ok(())
}

/// The API server leaves the balancers and its own address behind it while its etcd still runs.
pub(crate) async fn reboot(state: Arc<HostState>, _: Reboot) -> Result<()> {
    let rebooted = async {
        halt(&state, false).await?;
        systemctl(&["reboot", "--no-block"], &[]).await.map(drop)
    };
    let rebooted = rebooted.await;
    if rebooted.is_err() && has_kubelet().await {
        systemctl(&["start"], Service::Kubelet.units()).await?;
    }
    rebooted
}

/// A system container shares the machine's boot, and has a first process of its own.
pub(crate) fn boot_mark(state: &HostState, _: ReadBootMark) -> Result<String> {
    let boot = fs::read_to_string(state.path("/proc/sys/kernel/random/boot_id"))?;
    Ok(format!("{} {}", boot.trim(), first_process_start(state)?))
}

pub(crate) fn note_work(state: &HostState, NoteWork(command): NoteWork) -> Result<()> {
    state.require_lock()?;
    let text = format!("{FORMAT}\n{}\n{}", digest_of(command.as_ref())?, boot_mark(state, ReadBootMark)?);
    atomic::write(&state.path(STATE_DIR).join(LAST_WORK), text.as_bytes(), 0o600)
}

pub(crate) fn read_work(state: &HostState, ReadWork(command): ReadWork) -> Result<Option<WorkDone>> {
    let path = state.path(STATE_DIR).join(LAST_WORK);
    let (text, digest) = (fs::read_to_string(&path).unwrap_or_default(), digest_of(command.as_ref())?);
    let Some(boot) = text.strip_prefix(&format!("{FORMAT}\n{digest}\n")) else { return Ok(None) };
    let seconds_ago = path.metadata()?.modified()?.elapsed()?.as_secs().try_into()?;
    Ok(Some(WorkDone { seconds_ago, has_booted: boot != boot_mark(state, ReadBootMark)? }))
}

fn digest_of(command: Option<&Secret>) -> Result<String> {
    Ok(sha256_of_stream(command.map_or("", |command| command.expose()).as_bytes())?)
}
