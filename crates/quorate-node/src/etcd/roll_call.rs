//! How members take turns at defragmenting. They need not reach each other's client ports, so they speak through etcd.

use anyhow::Context;
use quorate_model::cluster::MemberId;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use quorate_model::observed::installation::EtcdMember;

use super::client::{self, Client};
use super::kv::{Compare, Grant, LeaseId, LeaseState, MOD_REVISION, Operation, Put, Transaction, Verdict};
use crate::sys::state::HostState;

pub const EVERY: Duration = Duration::from_secs(20);
const PRESENT: &str = "/quorate/defragment/present/";
const TURN: &str = "/quorate/defragment/turn";
const DUE: &[u8] = b"due";
/// Longer than a defragmenting is waited for.
const TURN_SECONDS: i64 = 35 * 60;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

async fn lease(client: &Client, seconds: i64) -> Result<i64> {
    Ok(client.call::<_, LeaseState>("/etcdserverpb.Lease/LeaseGrant", Grant { seconds }, ANSWER_WITHIN).await?.id)
}

/// Once any member is due, each shows by a write that it serves. Gives the other voters if this one is due and can be spared.
pub async fn answer(
    state: &HostState,
    member: &EtcdMember,
    client: &Client,
    own: MemberId,
    is_due: bool,
) -> Result<Option<Vec<MemberId>>> {
    let (members, key) = (client.members(ANSWER_WITHIN).await?, |id: MemberId| format!("{PRESENT}{id}").into_bytes());
    if members.len() < 3 || members.iter().any(|member| member.learner) {
        return Ok(None);
    }
    let present = client.below(PRESENT).await?;
    if is_due || present.iter().any(|entry| entry.value == DUE) {
        let lease = lease(client, EVERY.as_secs().cast_signed() * 3 / 2).await?;
        client.put(Put { key: key(own), value: if is_due { DUE.into() } else { Vec::new() }, lease }).await?;
    }
    let others = Vec::from_iter(members.iter().filter(|other| other.id != own));
    if !is_due || !others.iter().all(|other| present.iter().any(|entry| entry.key == key(other.id))) {
        return Ok(None);
    }
    // One may have died since its write.
    let urls = others.iter().flat_map(|other| other.peer_urls.first());
    let answers = join_all(
        urls.map(|url| client::at_peer::<serde_json::Value>(state, member, url.as_str(), "version", ANSWER_WITHIN)),
    )
    .await;
    answers.into_iter().collect::<Result<Vec<_>>>().context("another member does not answer")?;
    Ok(Some(others.iter().map(|other| other.id).collect()))
}

/// Gives its lease, unless another member has the turn.
pub async fn take_turn(client: &Client) -> Result<Option<i64>> {
    let lease = lease(client, TURN_SECONDS).await?;
    let is_free = Compare { target: MOD_REVISION, key: TURN.into(), mod_revision: Some(0), lease: None };
    let take = Operation { put: Some(Put { key: TURN.into(), value: Vec::new(), lease }) };
    let verdict: Verdict = client
        .call("/etcdserverpb.KV/Txn", Transaction { compare: vec![is_free], success: vec![take] }, ANSWER_WITHIN)
        .await?;
    if verdict.succeeded { Ok(Some(lease)) } else { end_turn(client, lease).await.map(|()| None) }
}

pub async fn end_turn(client: &Client, id: i64) -> Result<()> {
    Ok(client.call("/etcdserverpb.Lease/LeaseRevoke", LeaseId { id }, ANSWER_WITHIN).await?)
}
