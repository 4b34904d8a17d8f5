//! What must hold of a member before it starts as the next minor release. etcd checks none of it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use quorate_model::base::{Version, version_in};
use quorate_model::rpc::PrepareForNextMinor;
use serde::Deserialize;

use super::client::{Client, at_peer_port};
use super::{local, wal};
use crate::sys::state::HostState;
use crate::sys::{blocking, disk};

/// They share their syncs.
const MARKS_AT_ONCE: usize = 64;
const ANSWER_EVERY: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
struct Versions {
    etcdserver: String,
    etcdcluster: String,
    /// From 3.6 on.
    storage: Option<String>,
}

pub async fn prepare(state: Arc<HostState>, _: PrepareForNextMinor) -> Result<Option<String>> {
    state.require_lock()?;
    let member = local::require(&state)?;
    let versions: Versions = at_peer_port(&state, &member, "version", Duration::from_secs(5)).await?;
    let line = |text: &str| version_in(text).map(Version::line);
    let own = line(&versions.etcdserver);
    // The leader raises these a few seconds after the last member has moved.
    if line(&versions.etcdcluster) != own || own >= Some((3, 6)) && versions.storage.is_some_and(|it| line(&it) != own)
    {
        return Ok(Some(format!("etcd has not finished its move to {} yet", versions.etcdserver)));
    } else if own != Some((3, 6)) {
        return Ok(None);
    }

    // 3.7 panics when it replays an entry in the old format, which 3.5 writes at each start. A member replays nothing
    // from before its last snapshot, and takes one after so many entries.
    let data_dir = state.path(&member.data_dir);
    let (snapshot, folder) = (last_snapshot(&data_dir), data_dir.clone());
    let Some(last_old) = blocking(&state, move |_| wal::last_v2_entry(&folder, snapshot)).await? else {
        return Ok(None);
    };
    let (client, began) = (Client::of(&state, &member)?, Instant::now());
    while began.elapsed() < ANSWER_EVERY && last_snapshot(&data_dir) < last_old {
        if let Err(error) = try_join_all((0..MARKS_AT_ONCE).map(|_| client.commit_mark())).await {
            return Ok(Some(format!("etcd takes no entries: {error}")));
        }
    }
    let index = client.status(ANSWER_EVERY).await?.applied_index;
    Ok(Some(format!("moving etcd's log past the entries that 3.7 cannot read: at {index}")))
}

/// Its index, from a name such as `TERM-INDEX.snap`.
fn last_snapshot(data_dir: &Path) -> u64 {
    let index = |name: &str| u64::from_str_radix(name.strip_suffix(".snap")?.split_once('-')?.1, 16).ok();
    disk::entries(data_dir.join("member/snap"))
        .filter_map(|entry| index(entry.file_name().to_str()?))
        .max()
        .unwrap_or(0)
}
