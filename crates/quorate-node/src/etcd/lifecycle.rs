//! Starts, seals and clears the host's member.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quorate_core::file::Service;
use quorate_core::layout::{ETCD_DATA_DIR, ETCD_MEMBERSHIP_ENV};
use quorate_core::record::Record;
use quorate_core::rpc::etcd::{ClearEtcd, SealEtcd, Start, StartEtcd};

use super::{data, membership, recovery, unit, wal};
use crate::state::HostState;

pub fn record(state: &HostState) -> Result<Record> {
    state.record()?.context("the host has no record: it belongs to no cluster")
}

pub async fn start(state: Arc<HostState>, request: StartEtcd) -> Result<()> {
    state.require_lock()?;
    let record = record(&state)?;
    let data = wal::identity(&state.path(ETCD_DATA_DIR))?;
    let settings = match &request.start {
        Start::Found => {
            let refusal = "this host is not a first member of etcd, or has started before: it can only join";
            membership::founding(&record.claim, record.founders.as_ref().context(refusal)?)?
        }
        Start::Join { own, members } => {
            let holder = data.map_or(*own, |data| data.id);
            ensure!(holder == *own, "{ETCD_DATA_DIR} holds the data of member {holder}, not of the joining {own}");
            membership::joining(&record.claim, *own, members)?
        }
    };
    // A member with data needs none of this, and may be sealed already.
    let settings = if data.is_some() { membership::sealed(&record.claim)? } else { settings };
    match data {
        Some(_) => recovery::refuse_while_unfinished(&state)?,
        None => recovery::forget(&state).await?,
    }
    data::own_private_tree(&state, ETCD_DATA_DIR)?;
    state.write_owned(ETCD_MEMBERSHIP_ENV, settings.as_bytes(), 0o644, None)?;
    enable_and_start(&state, data.is_none()).await
}

/// Restarts only a `blank` member: one that runs with data may be voting, or receiving a snapshot.
pub async fn enable_and_start(state: &HostState, blank: bool) -> Result<()> {
    state.update_record(|record| {
        record.owned.services.insert(Service::Etcd);
    })?;
    unit::enable().await?;
    if blank || !unit::is_active().await {
        unit::restart().await?;
        state.update_record(|record| {
            record.stale.remove(&Service::Etcd);
        })?;
    }
    Ok(())
}

pub fn seal(state: &HostState, _: SealEtcd) -> Result<bool> {
    state.require_lock()?;
    if wal::identity(&state.path(ETCD_DATA_DIR))?.is_none() {
        return Ok(false);
    }
    // The file comes first: the founders are what tells the next run that sealing is unfinished.
    state.write_owned(ETCD_MEMBERSHIP_ENV, membership::sealed(&record(state)?.claim)?.as_bytes(), 0o644, None)?;
    state.update_record(|record| record.founders = None)?;
    Ok(true)
}

pub async fn clear(state: Arc<HostState>, request: ClearEtcd) -> Result<()> {
    state.require_lock()?;
    if state.record()?.is_none() {
        let untouched = !state.path(ETCD_DATA_DIR).join("member").exists();
        ensure!(untouched, "the host has no record, so the data in {ETCD_DATA_DIR} is not Quorate's to remove");
        return Ok(());
    }
    unit::stop_and_disable().await?;
    let host = Arc::clone(&state);
    tokio::task::spawn_blocking(move || {
        state.update_record(|record| record.founders = None)?;
        data::unless_absent(fs::remove_file(state.path(ETCD_MEMBERSHIP_ENV)))
            .with_context(|| format!("cannot remove {ETCD_MEMBERSHIP_ENV}"))?;
        if request.keep_data { data::move_aside(&state) } else { data::remove(&state) }
    })
    .await??;
    // Only now: until the data is gone, the journal must keep it from being started.
    recovery::forget(&host).await
}
