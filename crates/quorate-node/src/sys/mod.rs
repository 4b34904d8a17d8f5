//! Files, units, processes, netlink and the local API server.

pub mod api;
pub mod disk;
pub mod health;
pub mod incoming;
pub mod installed;
pub mod kernel;
pub mod lock;
pub mod log;
pub mod netlink;
#[cfg(test)]
pub mod netns;
pub mod nftables;
pub mod pods;
pub mod shell;
pub mod spool;
pub mod state;
pub mod systemd;

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::unix::AsyncFd;

use anyhow::{Context, Result};

use crate::sys::state::HostState;

pub(crate) async fn blocking<T: Send + 'static>(
    state: &Arc<HostState>,
    work: impl FnOnce(&HostState) -> Result<T> + Send + 'static,
) -> Result<T> {
    let state = state.clone();
    tokio::task::spawn_blocking(move || work(&state)).await?
}

/// The folders of all processes.
pub(crate) fn processes(state: &HostState) -> impl Iterator<Item = (i32, std::path::PathBuf)> {
    disk::entries(state.path("/proc"))
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// Since the host's first process started.
pub fn uptime(state: &HostState) -> Result<Duration> {
    let kernels: f64 = fs::read_to_string(state.path("/proc/uptime"))?.split(' ').next().unwrap_or_default().parse()?;
    Ok(Duration::try_from_secs_f64(kernels)?.saturating_sub(Duration::from_millis(10 * first_process_start(state)?)))
}

/// In hundredths of a second since the kernel's boot.
pub(crate) fn first_process_start(state: &HostState) -> Result<u64> {
    const STARTED_FIELD: usize = 19;
    let first = fs::read_to_string(state.path("/proc/1/stat"))?;
    let started = first.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(STARTED_FIELD));
    Ok(started.context("the first process has no start time")?.parse()?)
}

/// A file descriptor that can be awaited.
#[expect(deprecated, reason = "its successor is unsafe, and what `AsFd` lends stays open")]
pub(crate) fn awaitable<T: AsFd + AsRawFd>(file: T) -> std::io::Result<AsyncFd<T>> {
    AsyncFd::new(file)
}
