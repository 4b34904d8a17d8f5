//! Starts, seals and clears the host's member.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use quorate_model::base::{ETCD_MEMBERSHIP_ENV, Service};
use quorate_model::cluster::EtcdLayout;
use quorate_model::observed::EtcdMember;
use quorate_model::rpc::{ClearEtcd, SealEtcd, Start, StartEtcd};
use quorate_model::stored::Record;
use quorate_shared::atomic;

use super::{control, data, local, membership, recovery, wal};
use crate::sys::state::HostState;
use crate::sys::{blocking, disk, installed, systemd};

fn record(state: &HostState) -> Result<Record> {
    state.record()?.context("the host has no record: it belongs to no cluster")
}

pub async fn start(state: Arc<HostState>, request: StartEtcd) -> Result<()> {
    state.require_lock()?;
    let record = record(&state)?;
    let member = local::require(&state)?;
    let data = wal::identity(&state.path(&member.data_dir))?;
    if let (Start::Join { own, .. }, Some(holder)) = (&request.start, data.map(|data| data.id)) {
        ensure!(holder == *own, "{} holds the data of member {holder}, not of the joining {own}", member.data_dir);
    }
    match data {
        Some(_) => recovery::refuse_while_unfinished(&state)?,
        None => recovery::forget(&state).await?,
    }
    if member.layout == EtcdLayout::Quorate {
        let settings = match &request.start {
            Start::Found => {
                let refusal = "this host is not a first member of etcd, or has started before: it can only join";
                membership::founding(&record.claim, record.founders.as_ref().context(refusal)?)?
            }
            Start::Join { own, members } => membership::joining(&record.claim, *own, members)?,
        };
        // A member with data needs none of this, and may be sealed already.
        let settings = if data.is_some() { membership::sealed(&record.claim)? } else { settings };
        state.write_owned(ETCD_MEMBERSHIP_ENV, settings.as_bytes(), 0o644, None)?;
    } else if data.is_none() {
        enter_members(&state, &member, &request.start).await?;
    }
    if local::is_own(&state, &member) {
        data::own_private_tree(&state, &member.data_dir)?;
    }
    enable_and_start(&state, data.is_none()).await
}

/// In another tool's layout the member list is in the member's own file, as that tool writes it.
async fn enter_members(state: &HostState, member: &EtcdMember, start: &Start) -> Result<()> {
    let Start::Join { own, members } = start else { bail!("a member of this layout can only join") };
    // An earlier attempt's pod may be there still, with an earlier list.
    control::stop(state).await?;
    let member = installed::member(state).unwrap_or_else(|| member.clone());
    let list = membership::initial_cluster(*own, &member.name, members)?;
    let file = member.joining(list).context("this etcd has no file that Quorate can change")?;
    if member.manifest().is_none() && !local::is_own(state, &member) {
        allow_slow_start(state).await?;
    }
    atomic::write(&state.path(&file.path), file.text.as_bytes(), file.mode)
}

/// Until the next boot. Of a unit with `Type=notify`, systemd would end the start in the middle of a long snapshot.
async fn allow_slow_start(state: &HostState) -> Result<()> {
    let folder = state.path("/run/systemd/system/etcd.service.d");
    fs::create_dir_all(&folder)?;
    atomic::write(&folder.join("quorate-join.conf"), b"[Service]\nTimeoutStartSec=infinity\n", 0o644)?;
    systemd::reload().await
}

/// Restarts only a `blank` member: one that runs with data may be voting, or receiving a snapshot.
pub async fn enable_and_start(state: &HostState, blank: bool) -> Result<()> {
    let member = local::require(state)?;
    let is_own = local::is_own(state, &member);
    installed::note(state, |record| record.owned.services.extend(is_own.then_some(Service::Etcd)))?;
    control::set_enabled(state, true).await?;
    let starts_afresh = blank || !control::is_active(state, Some(&member)).await;
    control::start(state, blank).await?;
    installed::note(state, |record| record.stale.retain(|service| !starts_afresh || *service != Service::Etcd))
}

pub fn seal(state: &HostState, _: SealEtcd) -> Result<bool> {
    state.require_lock()?;
    let member = local::require(state)?;
    let has_data = wal::identity(&state.path(&member.data_dir))?.is_some();
    // The other layouts never start as `new` here, and a changed manifest would restart the pod.
    if !has_data || member.layout != EtcdLayout::Quorate {
        return Ok(has_data);
    }
    // The file comes first: the founders are what tells the next run that sealing is unfinished.
    state.write_owned(ETCD_MEMBERSHIP_ENV, membership::sealed(&record(state)?.claim)?.as_bytes(), 0o644, None)?;
    state.update_record(|record| record.founders = None)?;
    Ok(true)
}

pub async fn clear(state: Arc<HostState>, request: ClearEtcd) -> Result<()> {
    state.require_lock()?;
    // A recovery needs no record, and deletes nothing.
    if installed::record(&state).is_none() && !(request.keep_data && installed::member(&state).is_some()) {
        let data_dir = local::data_dir(&state);
        let untouched = !state.path(&data_dir).join("member").exists();
        ensure!(untouched, "the host has no record, so the data in {data_dir} is not Quorate's to remove");
        return Ok(());
    }
    control::stop(&state).await?;
    blocking(&state, move |state| {
        installed::note(state, |record| record.founders = None)?;
        disk::unless_absent(fs::remove_file(state.path(ETCD_MEMBERSHIP_ENV)))
            .with_context(|| format!("cannot remove {ETCD_MEMBERSHIP_ENV}"))?;
        if request.keep_data { data::move_aside(state) } else { data::remove(state) }
    })
    .await?;
    // Only now: until the data is gone, the journal must keep it from being started.
    recovery::forget(&state).await
}
