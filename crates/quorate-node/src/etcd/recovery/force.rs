//! `--force-new-cluster`. The flag is written to no file, since any later start with it would drop all members again.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use quorate_core::layout::{ETCD_DATA_DIR, PKI_DIR};
use quorate_core::rpc::recovery::ForceNewCluster;
use tokio::time::{Instant, sleep};

use super::process::{Ports, Process};
use super::{WORK_DIR, journal, stand_in};
use crate::etcd::{data, lifecycle, unit};
use crate::state::HostState;

/// Enough to open the largest database and replay its log.
const START_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn force(state: Arc<HostState>, _: ForceNewCluster) -> Result<()> {
    if journal::unfinished(&state)?.forced {
        return Ok(());
    }
    stand_in::stop(&state).await?;
    unit::stop_and_disable().await?;
    data::own_private_tree(&state, WORK_DIR)?;
    let claim = lifecycle::record(&state)?.claim;
    let flags = [
        "--force-new-cluster".to_owned(),
        format!("--name={}", claim.name),
        format!("--data-dir={}", state.path(ETCD_DATA_DIR).display()),
        format!("--initial-advertise-peer-urls={}", claim.addresses.peer_url()),
    ];
    let (ports, log) = (Ports::reserve(Ipv4Addr::LOCALHOST.into())?, state.path(WORK_DIR).join("forced.log"));
    let mut process = Process::spawn(&state, ports, &format!("{PKI_DIR}/etcd/server"), log, &flags)?;
    let deadline = Instant::now() + START_TIMEOUT;
    while process.client.read_through_quorum(Duration::from_secs(2)).await.is_err() {
        let hopeful = process.is_running() && Instant::now() < deadline;
        ensure!(hopeful, "etcd did not start with --force-new-cluster:\n{}", process.complaints().join("\n"));
        sleep(Duration::from_millis(200)).await;
    }
    process.shut_down().await?;
    journal::update(&state, |unfinished| unfinished.forced = true)?;
    unit::restart().await
}
