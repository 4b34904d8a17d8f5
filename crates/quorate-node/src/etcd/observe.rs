//! Looks at the host's own member.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use quorate_core::etcd::{LocalEtcd, Member};
use quorate_core::layout::{ETCD_CLIENT_PORT, ETCD_DATA_DIR, ETCD_PEER_PORT};
use quorate_core::rpc::etcd::ObserveEtcd;

use super::client::{Client, Credentials};
use super::{unit, wal};
use crate::state::HostState;

const READ_TIMEOUT: Duration = Duration::from_millis(1400);
const LIST_TIMEOUT: Duration = Duration::from_millis(800);

pub async fn observe(state: &HostState, pace: ObserveEtcd) -> Result<LocalEtcd> {
    let (unit_active, answers) = tokio::join!(unit::is_active(), ask(state, pace));
    let data = wal::identity(&state.path(ETCD_DATA_DIR))?;
    Ok(LocalEtcd { unit_active, data, ..answers.unwrap_or_default() })
}

/// Fails where the host has no certificates for etcd yet.
async fn ask(state: &HostState, pace: ObserveEtcd) -> Result<LocalEtcd> {
    let (reading, listing) = (pace.stretch(READ_TIMEOUT), pace.stretch(LIST_TIMEOUT));
    let credentials = Credentials::read(state)?;
    let client = Client::on_port(&credentials, ETCD_CLIENT_PORT)?;
    let (status, read) = tokio::join!(client.status(reading), client.read_through_quorum(reading));
    let mut status = status.ok();
    let members = if status.as_ref().is_some_and(|status| !status.learner) {
        // Asked again, since the read may have waited for an election.
        let (members, later) = tokio::join!(client.members(listing), client.status(listing));
        status = later.ok().or(status);
        members.ok()
    } else {
        members_at_peer_port(state, &credentials).await
    };
    let has_quorum = read.is_ok() && status.is_some() && members.is_some();
    Ok(LocalEtcd { status, members, has_quorum, ..LocalEtcd::default() })
}

async fn members_at_peer_port(state: &HostState, credentials: &Credentials) -> Option<Vec<Member>> {
    let peer = SocketAddr::new(state.record().ok()??.claim.addresses.address, ETCD_PEER_PORT);
    credentials.members_at_peer_port(peer, LIST_TIMEOUT).await.ok().filter(|members| !members.is_empty())
}
