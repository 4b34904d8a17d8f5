//! What only checks ask of a host. It needs no lock, and leaves nothing behind.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::calls;

calls! {
    Examine => Examination,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Examine {
    /// Paths that should exist.
    pub files: BTreeSet<String>,
    /// A resolver file whose servers are wanted.
    pub resolver: Option<String>,
    /// Folders whose file systems are wanted. They need not exist.
    pub folders: BTreeSet<String>,
    /// A folder to whose disk writes are timed.
    pub time_syncs_in: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Examination {
    pub missing: BTreeSet<String>,
    pub nameservers: Option<Vec<IpAddr>>,
    /// For each folder, the file system that holds it or would hold it.
    pub disks: BTreeMap<String, Disk>,
    /// How long each sync took. Empty if the disk cannot be written.
    pub sync_microseconds: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub mount: String,
    /// Such as `ext4` or `tmpfs`.
    pub kind: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub read_only: bool,
    pub no_exec: bool,
}

/// etcd's guide asks that 99 syncs in 100 take less.
pub const SLOW_SYNC_MS: u64 = 10;

/// Of some times in microseconds; 0 of none. One hiccup does not move it.
pub fn median_ms(microseconds: &[u64]) -> u64 {
    let mut times = microseconds.to_vec();
    times.sort_unstable();
    times.get(times.len().saturating_sub(1) / 2).map_or(0, |time| time / 1000)
}
