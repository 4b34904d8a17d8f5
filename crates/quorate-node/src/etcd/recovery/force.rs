//! `--force-new-cluster`. The flag is written to no file, since any later start with it would drop all members again.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quorate_model::observed::installation::host_of;
use quorate_model::rpc::ForceNewCluster;
use tokio::time::{Instant, sleep};

use super::process::{Launcher, Ports, Process};
use super::{WORK_DIR, journal, stand_in};
use crate::etcd::{control, data, local};
use crate::sys::state::HostState;

/// Enough to open the largest database and replay its log.
const START_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn force(state: Arc<HostState>, _: ForceNewCluster) -> Result<()> {
    if journal::unfinished(&state)?.forced {
        return Ok(());
    }
    stand_in::stop(&state).await?;
    let member = local::require(&state)?;
    let launcher = Launcher::of(&state, &member).await?;
    control::stop(&state).await?;
    let (data_dir, peer_urls) = (state.path(&member.data_dir), member.peer_urls());
    let flags = [
        "--force-new-cluster".to_owned(),
        format!("--name={}", member.name),
        format!("--data-dir={}", data_dir.display()),
        format!("--initial-advertise-peer-urls={}", peer_urls.join(",")),
    ];
    let (ports, log) = (Ports::reserve(Ipv4Addr::LOCALHOST.into())?, state.path(WORK_DIR).join("forced.log"));
    // A peer's certificate serves both sides of a connection, and names the address that peers dial.
    let identity = (member.peer.as_ref(), peer_urls.first().map_or("localhost", |url| host_of(url)));
    let mut process = Process::spawn(&state, &launcher, ports, identity, log, &flags)?;
    let deadline = Instant::now() + START_TIMEOUT;
    while process.client.read_through_quorum(Duration::from_secs(2)).await.is_err() {
        let hopeful = process.is_running() && Instant::now() < deadline;
        ensure!(hopeful, "etcd did not start with --force-new-cluster:\n{}", process.complaints().join("\n"));
        sleep(Duration::from_millis(200)).await;
    }
    process.shut_down().await?;
    data::restore_owner(&data_dir).with_context(|| format!("cannot set the owner of {}", member.data_dir))?;
    journal::update(&state, |unfinished| unfinished.forced = true)?;
    control::start(&state, true).await
}
