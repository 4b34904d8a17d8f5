//! etcd's systemd unit.

use std::time::Duration;

use anyhow::{Result, ensure};
use quorate_model::base::Service;
use quorate_shared::atomic;
use tokio::time::{Instant, sleep};

use crate::sys::state::HostState;
use crate::sys::systemd;
use crate::sys::systemd::systemctl;

/// Longer than systemd gives a process to stop.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Started, which includes waiting for a quorum or to be restarted after a crash.
pub async fn is_active() -> bool {
    systemd::show(Service::Etcd.units()).await.is_ok_and(|units| units.iter().any(|unit| unit.active))
}

/// Waits until systemd has acted, but not until etcd is ready, which needs a quorum.
pub async fn restart() -> Result<()> {
    // This lifts the limit on starts, and fails for a unit that is not loaded.
    systemctl(&["reset-failed"], Service::Etcd.units()).await.ok();
    systemctl(&["restart", "--no-block"], Service::Etcd.units()).await?;
    let deadline = Instant::now() + TIMEOUT;
    while !is_active().await {
        ensure!(Instant::now() < deadline, "systemd did not start etcd within {} s", TIMEOUT.as_secs());
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Until the next boot. Of a unit with `Type=notify`, systemd would end the start in the middle of a long snapshot.
pub async fn allow_slow_start(state: &HostState) -> Result<()> {
    let folder = state.path("/run/systemd/system/etcd.service.d");
    std::fs::create_dir_all(&folder)?;
    atomic::write(&folder.join("quorate-join.conf"), b"[Service]\nTimeoutStartSec=infinity\n", 0o644)?;
    systemd::reload().await
}

pub async fn stop_and_disable() -> Result<()> {
    systemd::stop_and_disable(Service::Etcd).await
}
