//! What only checks ask of a host. It needs no lock, and leaves nothing behind.

use std::collections::BTreeSet;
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
    /// Whether to time writes to the disk that holds, or would hold, etcd's data.
    pub time_syncs: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Examination {
    pub missing: BTreeSet<String>,
    pub nameservers: Option<Vec<IpAddr>>,
    /// How long each sync took. Empty if the disk cannot be written.
    pub sync_microseconds: Vec<u64>,
}

/// etcd's guide asks that 99 syncs in 100 take less.
pub const SLOW_SYNC_MS: u64 = 10;

/// Of some times in microseconds; 0 of none. One hiccup does not move it.
pub fn median_ms(microseconds: &[u64]) -> u64 {
    let mut times = microseconds.to_vec();
    times.sort_unstable();
    times.get(times.len().saturating_sub(1) / 2).map_or(0, |time| time / 1000)
}
