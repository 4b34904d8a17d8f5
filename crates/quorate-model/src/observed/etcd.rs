//! What is observed of etcd.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::{NodeName, Version, counted};
use crate::cluster::{DataIdentity, Member, MemberId, majority};

/// A member's own answer to Status. It proves that the process lives, not that there is a quorum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub cluster_id: u64,
    pub id: MemberId,
    pub version: Option<Version>,
    pub leader: Option<MemberId>,
    pub learner: bool,
    pub term: u64,
    pub committed_index: u64,
    pub applied_index: u64,
    pub db_size: u64,
    pub db_size_in_use: u64,
    pub errors: Vec<String>,
}

/// etcd on one host, as that host sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalEtcd {
    /// Its unit is started, though the process may be crashing.
    pub unit_active: bool,
    pub data: Option<DataIdentity>,
    /// `None` when it does not answer: stopped, hung, or a learner that is receiving a snapshot.
    pub status: Option<MemberStatus>,
    /// Its own member list, which is stale without a quorum.
    pub members: Option<Vec<Member>>,
    /// `members` was read through the quorum just now.
    pub has_quorum: bool,
}

/// etcd as all reachable hosts see it, at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EtcdView {
    /// A host that did not answer is absent.
    pub hosts: BTreeMap<NodeName, LocalEtcd>,
}

impl EtcdView {
    pub fn has_quorum(&self) -> bool {
        self.hosts.values().any(|local| local.has_quorum)
    }

    /// The host whose member list counts: one with a quorum if there is any, and the furthest along of those.
    pub fn witness(&self) -> Option<(&NodeName, &LocalEtcd)> {
        self.hosts.iter().filter(|(_, local)| local.members.is_some()).max_by_key(|(_, local)| {
            (
                local.has_quorum,
                local.status.as_ref().map(|status| (status.applied_index, status.leader == Some(status.id))),
            )
        })
    }

    pub fn members(&self) -> &[Member] {
        self.witness().and_then(|(_, local)| local.members.as_deref()).unwrap_or_default()
    }

    /// `NOSPACE` or `CORRUPT`.
    pub fn has_alarm(&self, alarm: &str) -> bool {
        let statuses = self.hosts.values().filter_map(|local| local.status.as_ref());
        statuses.flat_map(|status| &status.errors).any(|error| error.contains(alarm))
    }

    pub fn leader(&self) -> Option<MemberId> {
        self.witness()?.1.status.as_ref()?.leader
    }

    /// The host on which this member answers, with its answer.
    pub fn live(&self, id: MemberId) -> Option<(&NodeName, &MemberStatus)> {
        self.hosts
            .iter()
            .find_map(|(name, local)| Some((name, local.status.as_ref().filter(|status| status.id == id)?)))
    }

    /// Whether this member answers and takes part in the quorum: a live process may be cut off from it.
    pub fn is_healthy(&self, member: &Member) -> bool {
        self.live(member.id).is_some_and(|(host, status)| {
            if member.learner { status.leader.is_some() } else { self.hosts[host].has_quorum }
        })
    }

    /// Members that were not seen may have a quorum among themselves.
    pub fn writable(&self) -> Writable {
        let voters = || self.members().iter().filter(|member| !member.learner);
        let is_seen = |member: &&Member| {
            let holds = |(name, local): (&NodeName, &LocalEtcd)| {
                name.as_str() == member.name || local.data.is_some_and(|data| data.id == member.id)
            };
            member.name.is_empty() || self.hosts.iter().any(holds)
        };
        let (all, seen) = (voters().count(), voters().filter(is_seen).count());
        match self.has_quorum() {
            true => Writable::Yes(self.quorum()),
            false if all > 0 && all - seen < majority(all) => Writable::No,
            false => Writable::Unknown,
        }
    }

    pub fn quorum(&self) -> Quorum {
        let (learners, voters): (Vec<_>, Vec<_>) = self.members().iter().partition(|member| member.learner);
        let healthy = voters.iter().filter(|member| self.is_healthy(member)).count();
        Quorum::new(voters.len(), healthy, learners.len())
    }
}

/// Whether etcd takes writes, as far as it was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writable {
    Yes(Quorum),
    No,
    Unknown,
}

impl Writable {
    /// For the end of a failed run. `again` finishes the job. Only what was seen leads to `recover`.
    pub fn account(self, again: &str) -> String {
        match self {
            Self::Yes(quorum) => format!("etcd takes writes: {quorum}.\nNext: mend any cause, then run `{again}`."),
            Self::No => "etcd has no quorum and takes no writes.\nNext: bring the failed members back, or run `quorate recover`.".to_owned(),
            Self::Unknown => format!(
                "Whether etcd takes writes is unknown, since too few of its members were seen.\n\
                 Next: once they can be reached, run `{again}`; `quorate doctor` shows how they stand."
            ),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Quorum {
    pub voters: usize,
    pub healthy: usize,
    pub learners: usize,
    /// How many more voters can fail with the cluster still writable.
    pub survives: usize,
}

impl Quorum {
    pub fn new(voters: usize, healthy: usize, learners: usize) -> Self {
        Self { voters, healthy, learners, survives: healthy.saturating_sub(majority(voters)) }
    }
}

impl fmt::Display for Quorum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", counted(self.voters, "voter"))?;
        if self.healthy < self.voters {
            write!(f, " ({} healthy)", self.healthy)?;
        }
        write!(f, ", {}, survives {}", counted(self.learners, "learner"), counted(self.survives, "failure"))
    }
}

/// Counted since the member started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct EtcdMetrics {
    pub syncs: u64,
    /// Those that took over 128 ms, which is longer than the default heartbeat.
    pub slow_syncs: u64,
    pub connected: BTreeSet<MemberId>,
}

impl EtcdMetrics {
    pub fn parse(text: &str) -> Self {
        let count = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
            value.unwrap_or_default() as u64
        };
        let peer = |line: &str| {
            let (_, remote) = line.strip_prefix("etcd_network_active_peers{")?.split_once("Remote=\"")?;
            Some(MemberId(u64::from_str_radix(remote.strip_suffix("\"} 1")?, 16).ok()?))
        };
        let syncs = count("etcd_disk_wal_fsync_duration_seconds_count");
        let quick = count("etcd_disk_wal_fsync_duration_seconds_bucket{le=\"0.128\"}");
        Self { syncs, slow_syncs: syncs.saturating_sub(quick), connected: text.lines().filter_map(peer).collect() }
    }
}
