//! How a control plane's backups have gone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::{Code, Finding, NodeName, Span, counted, text};

/// A file that cannot be read counts as empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct History {
    pub version: u32,
    /// Its note is where it lies.
    pub last_good: Option<Attempt>,
    /// Since the last good one. Its note is the cause.
    pub failure: Option<Attempt>,
    /// The last one that a throwaway etcd has opened. Its note is its name.
    pub proved: Option<Attempt>,
    /// Since then. Its note is the cause.
    pub unproved: Option<Attempt>,
    /// When one last went to a bucket, another machine's file system or the operator.
    pub left_host: Option<i64>,
    /// Each folder that has had one, so that none is overlooked when the host leaves.
    pub folders: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub time: i64,
    pub note: String,
}

/// What a backup has shown in a throwaway etcd.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct Proof {
    pub objects: u64,
    pub secrets: u64,
    pub secret: Sample,
}

/// What came of opening one Secret.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Sample {
    Opened,
    Plain,
    /// It is under the user's own configuration.
    Foreign,
    None,
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sample = match self.secret {
            Sample::Opened => " Its key opens them.",
            Sample::Plain => " They are not encrypted.",
            Sample::Foreign => " They are under your own configuration, and were not opened.",
            Sample::None => "",
        };
        write!(
            f,
            "It holds {}, with {}.{sample}",
            counted(self.objects as usize, "object"),
            counted(self.secrets as usize, "Secret")
        )
    }
}

/// A control plane's backups, as `status` is told of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub history: History,
    /// `None` without a schedule.
    pub every: Option<Span>,
}

/// The newest good backup of any control plane.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Latest {
    pub host: NodeName,
    /// Seconds since 1970.
    pub taken: i64,
    pub place: String,
    /// When a throwaway etcd last opened one.
    pub proved: Option<i64>,
    /// When one last left the hosts.
    pub left_hosts: Option<i64>,
}

pub fn latest(standings: &BTreeMap<NodeName, Standing>) -> Option<Latest> {
    let proved = standings.values().filter_map(|own| Some(own.history.proved.as_ref()?.time)).max();
    let left_hosts = standings.values().filter_map(|own| own.history.left_host).max();
    let of = |(host, own): (&NodeName, &Standing)| {
        let Attempt { time, note } = own.history.last_good.clone()?;
        Some(Latest { host: host.clone(), taken: time, place: note, proved, left_hosts })
    };
    standings.iter().filter_map(of).max_by_key(|latest| latest.taken)
}

impl Standing {
    pub fn finding(&self, host: &NodeName, now: i64) -> Option<Finding> {
        let (every, last) = (self.every?, self.history.last_good.as_ref());
        let message = match (&self.history.failure, &self.history.unproved) {
            (Some(failure), _) => format!("the last backup on {host} failed: {}", failure.note),
            (_, Some(doubt)) => format!("the last backup on {host} was not proved: {}", doubt.note),
            _ => {
                let age = last.map(|good| now - good.time).filter(|age| *age > 2 * every.seconds.cast_signed() + 60)?;
                format!("{host} is to take a backup every {every}, and has taken none for {}", text::span(age))
            }
        };
        Some(Code::BackupFailing.warning(message, format!("see `quorate logs {host} quorate`")).on(host))
    }
}
