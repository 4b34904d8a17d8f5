//! Keeps the newest epoch, and stops the host's member if that has dropped it.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use quorate_model::base::{Authority, EPOCH_PORT, names};
use quorate_model::stored::epoch::FORMAT;
use quorate_model::stored::{FILE, Heard, Signed};
use quorate_shared::atomic;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::etcd::{control, local, wal};
use crate::pki::proof;
use crate::sys::installed;
use crate::sys::state::HostState;

/// Leaves time to repeat a lost SYN, and for a card that has just come up.
const ANSWER_WITHIN: Duration = Duration::from_millis(2500);
const MAX_BYTES: u64 = 64 << 10;
pub(crate) const AUTHORITIES: [Authority; 2] = [Authority::Cluster, Authority::Etcd];
/// The daemon and a helper may hear at once.
const LOCK: &str = "/run/quorate-epoch.lock";

/// One that cannot be read is heard again from the others.
pub fn read(state: &HostState) -> Option<Heard> {
    serde_json::from_slice::<Heard>(&fs::read(state.path(FILE)).ok()?).ok().filter(|heard| heard.version <= FORMAT)
}

fn is_own(state: &HostState, signed: &Signed) -> bool {
    installed::record(state).is_some_and(|record| record.claim.cluster.id == signed.epoch.cluster)
}

pub(crate) fn is_proven(state: &HostState, signed: &Signed) -> bool {
    let subject = signed.epoch.subject();
    let proves = |text: &String| {
        AUTHORITIES.into_iter().any(|authority| proof::subject(state, authority, text).is_ok_and(|own| own == subject))
    };
    is_own(state, signed) && signed.proofs.iter().any(proves)
}

pub(crate) fn keep(state: &HostState, signed: Signed, is_member: bool) -> Result<()> {
    ensure!(is_own(state, &signed), "the host does not belong to that cluster");
    let lock = fs::File::create(state.path(LOCK))?;
    lock.lock()?;
    // With a damaged file the host has heard before, and then stopped its member if that was dropped.
    let before = read(state);
    let is_member = is_member || before.is_none() && state.path(FILE).exists();
    let data = wal::identity(&state.path(&local::data_dir(state)))?.filter(|_| !is_member);
    let Some(heard) = Heard::after(before.as_ref(), signed, data) else { return Ok(()) };
    atomic::write(&state.path(FILE), &serde_json::to_vec_pretty(&heard)?, 0o644)
}

/// Asks `peers`, and then sees that a dropped member does not run. Gives a line for the journal if it stopped one.
pub async fn hear(state: &HostState, peers: impl IntoIterator<Item = IpAddr>) -> Result<Option<String>> {
    let known = read(state).map(|heard| heard.signed.epoch);
    let ask = async |peer: IpAddr| {
        let mut bytes = Vec::new();
        TcpStream::connect(SocketAddr::new(peer, EPOCH_PORT))
            .await
            .ok()?
            .take(MAX_BYTES)
            .read_to_end(&mut bytes)
            .await
            .ok()?;
        let signed: Signed = serde_json::from_slice(&bytes).ok()?;
        let is_news = known.as_ref().is_none_or(|known| signed.epoch.is_newer_than(known));
        (is_news && is_proven(state, &signed)).then(|| keep(state, signed, false))
    };
    let answers = join_all(peers.into_iter().map(|peer| tokio::time::timeout(ANSWER_WITHIN, ask(peer)))).await;
    answers.into_iter().flatten().flatten().collect::<Result<()>>()?;
    enforce(state).await
}

pub(crate) async fn enforce(state: &HostState) -> Result<Option<String>> {
    let Some(Heard { dropped: Some(dropped), signed, .. }) = read(state) else { return Ok(None) };
    let Some(member) = installed::member(state) else { return Ok(None) };
    if wal::identity(&state.path(&member.data_dir))? != Some(dropped) || !control::would_run(state, &member).await {
        return Ok(None);
    }
    // No run of Quorate wants this member up, so none is waited for.
    let unlocked = HostState::at(state.path("/"));
    unlocked.mark_locked();
    control::stop(&unlocked).await.context("cannot stop the dropped member")?;
    let others = names::list(signed.epoch.members.keys());
    Ok(Some(format!("etcd is stopped: its member was dropped when the cluster went on from {others}")))
}
