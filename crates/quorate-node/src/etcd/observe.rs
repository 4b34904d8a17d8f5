//! Looks at the host's own member.

use std::time::Duration;

use anyhow::{Context, Result};
use quorate_model::observed::{EtcdMember, LocalEtcd};
use quorate_model::rpc::ObserveEtcd;

use super::client::{Client, members_at_peer_port};
use super::{control, local, wal};
use crate::sys::installed;
use crate::sys::state::HostState;

const READ_TIMEOUT: Duration = Duration::from_millis(1400);
const LIST_TIMEOUT: Duration = Duration::from_millis(800);

pub async fn observe(state: &HostState, pace: ObserveEtcd) -> Result<LocalEtcd> {
    let member = installed::member(state);
    let member = member.as_ref();
    let (unit_active, answers) = tokio::join!(control::is_active(state, member), ask(state, member, pace));
    let data = wal::identity(&state.path(&local::data_dir_of(member)))?;
    Ok(LocalEtcd { unit_active, data, ..answers.unwrap_or_default() })
}

/// Fails where the host has no certificates for etcd yet.
async fn ask(state: &HostState, member: Option<&EtcdMember>, pace: ObserveEtcd) -> Result<LocalEtcd> {
    let (reading, listing) = (pace.stretch(READ_TIMEOUT), pace.stretch(LIST_TIMEOUT));
    let member = member.context("etcd is not installed")?;
    let client = Client::of(state, member)?;
    let (status, read) = tokio::join!(client.status(reading), client.read_through_quorum(reading));
    let mut status = status.ok();
    let members = if status.as_ref().is_some_and(|status| !status.learner) {
        // Asked again, since the read may have waited for an election.
        let (members, later) = tokio::join!(client.members(listing), client.status(listing));
        status = later.ok().or(status);
        members.ok()
    } else {
        members_at_peer_port(state, member, listing).await.ok().filter(|members| !members.is_empty())
    };
    let has_quorum = read.is_ok() && status.is_some() && members.is_some();
    Ok(LocalEtcd { status, members, has_quorum, ..LocalEtcd::default() })
}
