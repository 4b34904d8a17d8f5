//! A host's part in regaining a lost quorum.

pub mod fence;
pub(crate) mod force;
pub(crate) mod journal;
mod process;
pub(crate) mod stand_in;

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::statvfs;
use quorate_model::base::{Authority, ETCD_PEER_PORT, STATE_DIR};
use quorate_model::cluster::{Member, MemberId, PeerUrl};
use quorate_model::observed::EtcdMember;
use quorate_model::rpc::{BeginRecovery, DataReport, FinishRecovery, InspectData, WakeEtcd};
use quorate_model::stored::Record;
use tokio::task::spawn_blocking;

use self::fence::{Firewall, Rules};
use super::local::{self, Listener};
use super::{control, data, lifecycle, wal};
use crate::sys;
use crate::sys::state::HostState;
use crate::sys::{disk, installed};

/// The stand-ins' key, data and logs.
const WORK_DIR: &str = "/var/lib/quorate/etcd-stand-ins";
pub(crate) const FAILED_START: &str = "/run/quorate-etcd-start-failed";
const FAILED_START_LIFETIME: Duration = Duration::from_secs(600);

fn own_id(state: &HostState) -> Result<MemberId> {
    let data_dir = local::data_dir(state);
    Ok(wal::identity(&state.path(&data_dir))?.with_context(|| format!("{data_dir} holds no member"))?.id)
}

fn peer_port(member: &EtcdMember) -> u16 {
    Listener::for_peers(member).map_or(ETCD_PEER_PORT, |listener| listener.socket.port())
}

async fn firewall(state: &HostState, member: &EtcdMember) -> Option<Firewall> {
    Firewall::find(local::addresses(state, member).ok()?.address).await
}

fn sockets<'a>(members: impl IntoIterator<Item = &'a Member>) -> impl Iterator<Item = SocketAddr> {
    members.into_iter().flat_map(|member| &member.peer_urls).filter_map(PeerUrl::socket)
}

pub(crate) async fn inspect(state: Arc<HostState>, request: InspectData) -> Result<DataReport> {
    let member = installed::member(&state);
    // Stand-ins need a certificate that the peers trust.
    let text = |path: &Option<String>| fs::read(state.path(path.as_ref()?)).ok();
    let can_sign = crate::pki::renewal::can_sign(&state, Authority::Etcd)
        && member.as_ref().is_none_or(|member| text(&member.peer_ca) == text(&member.ca));
    let folder = state.path(&local::data_dir_of(member.as_ref()));
    if wal::identity(&folder)?.is_none() {
        let is_founder =
            |record: Record| record.founders.is_some_and(|founders| founders.contains_key(&record.claim.name));
        return Ok(DataReport {
            can_sign,
            founding: installed::record(&state).is_some_and(is_founder),
            ..DataReport::default()
        });
    }
    // Data that no installed member uses cannot be started.
    let Some(member) = member else { return Ok(DataReport { can_sign, failed_start: true, ..DataReport::default() }) };
    let can_redirect = firewall(&state, &member).await.is_some();
    spawn_blocking(move || {
        let disk = statvfs(&state.path(STATE_DIR)).with_context(|| format!("cannot measure {STATE_DIR}"))?;
        let free: u128 = u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
        let failed_at = fs::metadata(state.path(FAILED_START)).and_then(|marker| marker.modified());
        Ok(DataReport {
            log_end: request.read_log.then(|| wal::last_position(&folder).ok()).flatten(),
            committed: request.read_log.then(|| wal::committed(&folder).ok()).flatten(),
            was_away: !has_served_since_boot(&state, &folder),
            dropped_for: None,
            has_diverged: false,
            data_bytes: data::size(&folder),
            // What an interrupted run left is removed before it is needed again.
            free_bytes: u64::try_from(free)? + data::size(&state.path(WORK_DIR)),
            can_sign,
            can_redirect,
            founding: false,
            backing_off: control::is_backing_off(&state),
            failed_start: failed_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < FAILED_START_LIFETIME)),
            journal: journal::read(&state)?,
        })
    })
    .await?
}

/// A start touches the log and the database. Only a member that serves makes its folder, or a snapshot of its log.
fn has_served_since_boot(state: &HostState, folder: &std::path::Path) -> bool {
    let Ok(uptime) = sys::uptime(state) else { return false };
    let snapshots = disk::entries(folder.join("member/snap")).map(|entry| entry.path());
    let made =
        snapshots.filter(|path| path.extension().is_some_and(|end| end == "snap")).chain([folder.join("member")]);
    made.filter_map(|path| path.metadata().ok()?.modified().ok()?.elapsed().ok()).any(|age| age < uptime)
}

pub(crate) async fn wake(state: Arc<HostState>, _: WakeEtcd) -> Result<()> {
    state.require_lock()?;
    refuse_while_unfinished(&state)?;
    own_id(&state)?;
    journal::yield_to(&state, None)?;
    lifecycle::enable_and_start(&state, false).await
}

pub(crate) async fn begin(state: Arc<HostState>, request: BeginRecovery) -> Result<()> {
    state.require_lock()?;
    own_id(&state)?;
    let mut journal = journal::read(&state)?;
    journal.yielded_to = None;
    let unfinished = journal.unfinished.get_or_insert_default();
    unfinished.losses = request.losses;
    for member in &request.leaving {
        if unfinished.leaving.iter().all(|known| known.id != member.id) {
            unfinished.leaving.push(member.clone());
        }
    }
    let needs_copy = unfinished.copy.is_none();
    journal::write(&state, &journal)?;
    // The rules do not outlast a reboot, so etcd must not come back without them.
    control::set_enabled(&state, false).await?;
    let member = local::require(&state)?;
    if let Some(firewall) = firewall(&state, &member).await {
        let refused = sockets(&request.leaving).collect();
        firewall.raise(&Rules { port: Some(peer_port(&member)), refused, redirects: Vec::new() }).await?;
    }
    if needs_copy {
        // Without a quorum nothing is applied, so the files hold still.
        sys::blocking(&state, |state| {
            let copy = data::copy_aside(state)?;
            journal::update(state, |unfinished| unfinished.copy = Some(copy))
        })
        .await?;
    }
    control::start(&state, false).await
}

pub(crate) async fn finish(state: Arc<HostState>, _: FinishRecovery) -> Result<()> {
    state.require_lock()?;
    let mut journal = journal::read(&state)?;
    let Some(unfinished) = journal.unfinished.take() else { return Ok(()) };
    take_down(&state).await?;
    control::set_enabled(&state, true).await?;
    journal.retired.extend(unfinished.leaving.iter().map(|member| member.id));
    journal::write(&state, &journal)
}

async fn take_down(state: &HostState) -> Result<()> {
    stand_in::stop(state).await?;
    fence::lift().await?;
    disk::unless_absent(fs::remove_dir_all(state.path(WORK_DIR))).with_context(|| format!("cannot remove {WORK_DIR}"))
}

/// Removes all that recoveries have left on a host whose member is gone, apart from the kept data.
pub async fn forget(state: &HostState) -> Result<()> {
    state.require_lock()?;
    if journal::read(state).map_or(true, |journal| journal.unfinished.is_some()) {
        take_down(state).await?;
    }
    journal::remove(state)
}

/// A member that joined now could not get through the rules, and the next recovery would remove it.
pub fn refuse_while_unfinished(state: &HostState) -> Result<()> {
    let finished = journal::read(state)?.unfinished.is_none();
    ensure!(finished, "a recovery of etcd was interrupted on this host: run `quorate recover` to finish it");
    Ok(())
}
