//! Halting the control plane, and reboots.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quorate_core::file::{Service, StaticPod};
use quorate_core::rpc::upkeep::{EndContainer, HaltControlPlane, ReadBootMark, Reboot, ResumeControlPlane};
use tokio::time::{Instant, sleep};

use super::containers;
use super::systemd::{self, systemctl};
use crate::router::Router;
use crate::state::HostState;

/// Longer than an API server takes to finish its requests.
const STOPS_WITHIN: Duration = Duration::from_secs(90);

pub fn routes(router: &mut Router) {
    // A package manager that is stopped halfway leaves more to mend than one that finishes.
    router.add_to_finish(super::shell::run);
    router.add_to_finish(|state, _: HaltControlPlane| async move { halt(&state).await });
    router.add_to_finish(reboot);
    router.add_to_finish(resume);
    router.add_blocking(boot_mark);
    router.add_blocking(|state, EndContainer { name }| {
        state.require_lock()?;
        containers::terminate(state, &name)
    });
}

async fn has_kubelet() -> bool {
    systemd::show(Service::Kubelet.units())
        .await
        .is_ok_and(|units| units.iter().any(|unit| unit.enabled || unit.active))
}

async fn halt(state: &HostState) -> Result<()> {
    state.require_lock()?;
    if has_kubelet().await {
        systemctl(&["stop"], Service::Kubelet.units()).await?;
    }
    StaticPod::ALL.into_iter().try_for_each(|pod| containers::terminate(state, pod.name()))?;
    let deadline = Instant::now() + STOPS_WITHIN;
    while let Some(pod) = StaticPod::ALL.into_iter().find(|pod| containers::health(state, pod.name()).running) {
        ensure!(Instant::now() < deadline, "{pod} did not stop within {} s", STOPS_WITHIN.as_secs());
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

async fn resume(state: Arc<HostState>, _: ResumeControlPlane) -> Result<()> {
    state.require_lock()?;
    crate::etcd::restore::resume(&state).await?;
    if has_kubelet().await {
        systemctl(&["start"], Service::Kubelet.units()).await?;
    }
    Ok(())
}

/// The API server leaves the balancers and its own address behind it while its etcd still runs.
async fn reboot(state: Arc<HostState>, _: Reboot) -> Result<()> {
    let rebooted = async {
        halt(&state).await?;
        systemctl(&["reboot", "--no-block"], &[]).await.map(drop)
    };
    let rebooted = rebooted.await;
    if rebooted.is_err() && has_kubelet().await {
        systemctl(&["start"], Service::Kubelet.units()).await?;
    }
    rebooted
}

/// A system container shares the machine's boot, and has a first process of its own.
fn boot_mark(state: &HostState, _: ReadBootMark) -> Result<String> {
    let boot = fs::read_to_string(state.path("/proc/sys/kernel/random/boot_id"))?;
    Ok(format!("{} {}", boot.trim(), first_process_start(state)?))
}

/// Since the host's first process started.
pub fn uptime(state: &HostState) -> Result<Duration> {
    let kernels: f64 = fs::read_to_string(state.path("/proc/uptime"))?.split(' ').next().unwrap_or_default().parse()?;
    Ok(Duration::try_from_secs_f64(kernels)?.saturating_sub(Duration::from_millis(10 * first_process_start(state)?)))
}

/// In hundredths of a second since the kernel's boot.
fn first_process_start(state: &HostState) -> Result<u64> {
    const STARTED_FIELD: usize = 19;
    let first = fs::read_to_string(state.path("/proc/1/stat"))?;
    let started = first.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(STARTED_FIELD));
    Ok(started.context("the first process has no start time")?.parse()?)
}
