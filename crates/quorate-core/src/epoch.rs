//! Fences what a recovery or a restore has dropped, so that it never serves as a second cluster.
//!
//! Each raises an epoch that names the members which carry on. Every host keeps the newest, and tells it to any that asks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::diagnosis::span;
use crate::etcd::{DataIdentity, EtcdView, LogPosition};
use crate::finding::Finding;
use crate::names::{NodeName, list};
use crate::observed::Survey;

pub const FORMAT: u32 = 1;
pub const FILE: &str = "/var/lib/quorate/epoch.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    /// The cluster's ID.
    pub cluster: String,
    /// When it was raised, in seconds since 1970, and above every earlier one. So it also outranks one that nobody recalls.
    pub number: i64,
    /// Rises as hosts leave `fenced`.
    pub revision: u32,
    /// The data that carries on. A member that joins later has heard of the epoch first.
    pub members: BTreeMap<NodeName, DataIdentity>,
    /// The end of the survivor's log. `None` where the histories share nothing that can be compared, as after a restore.
    pub fork: Option<LogPosition>,
    /// No balancer leads to an API server at one of these.
    pub fenced: BTreeSet<IpAddr>,
}

impl Epoch {
    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.number, self.revision) > (other.number, other.revision)
    }

    pub fn carries_on(&self, data: DataIdentity) -> bool {
        self.members.values().any(|own| *own == data)
    }

    /// What a proof has for its subject.
    pub fn subject(&self) -> String {
        format!("quorate:epoch:{}", hex::encode(&Sha256::digest(serde_json::json!(self).to_string())[..24]))
    }

    /// Whether a dropped member that has committed up to this index may hold writes that the cluster lacks.
    pub fn has_diverged(&self, committed: Option<u64>) -> bool {
        self.fork.zip(committed).is_none_or(|(fork, committed)| committed > fork.index)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed {
    pub epoch: Epoch,
    /// A certificate from the cluster's CA and one from etcd's, for a key that nobody has. Without them, only SSH can tell it.
    pub proofs: Vec<String>,
}

/// What a host keeps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heard {
    pub version: u32,
    #[serde(flatten)]
    pub signed: Signed,
    /// The host's own data, if the epoch has left that behind.
    pub dropped: Option<DataIdentity>,
}

impl Heard {
    /// `None` if it is no news. `data` is what the host holds now.
    pub fn after(before: Option<&Self>, signed: Signed, data: Option<DataIdentity>) -> Option<Self> {
        let dropped = match before {
            Some(before) if !signed.epoch.is_newer_than(&before.signed.epoch) => return None,
            Some(before) if before.signed.epoch.number == signed.epoch.number => before.dropped,
            _ => data.filter(|data| !signed.epoch.carries_on(*data)),
        };
        Some(Self { version: FORMAT, signed, dropped })
    }
}

/// What the hosts that answer have heard.
#[derive(Clone, Debug, Default)]
pub struct Epochs {
    /// The newest that a trusted host has, or that a worker can prove.
    pub newest: Option<Signed>,
    pub heard: BTreeMap<NodeName, Heard>,
}

impl Epochs {
    pub fn epoch(&self) -> Option<&Epoch> {
        self.newest.as_ref().map(|signed| &signed.epoch)
    }

    pub fn is_behind(&self, host: &NodeName) -> bool {
        self.epoch().is_some_and(|epoch| self.heard.get(host).is_none_or(|own| epoch.is_newer_than(&own.signed.epoch)))
    }

    /// The hosts whose data is of a history that has ended.
    pub fn dropped(&self, view: &EtcdView) -> BTreeSet<NodeName> {
        let Some(newest) = &self.newest else { return BTreeSet::new() };
        let is_left_behind = |host: &NodeName| {
            let (heard, data) = (self.heard.get(host), view.hosts[host].data);
            let now = Heard::after(heard, newest.clone(), data);
            data.is_some() && now.as_ref().or(heard).is_some_and(|now| now.dropped == data)
        };
        // Another tool may have joined it since, and told it nothing.
        let has_joined = |host: &NodeName| {
            let current = view.hosts.iter().filter(|(name, local)| local.has_quorum && !is_left_behind(name));
            let mut members = current.flat_map(|(_, local)| local.members.iter().flatten());
            !self.heard.contains_key(host)
                && members.any(|member| view.hosts[host].data.is_some_and(|data| data.id == member.id))
        };
        view.hosts.keys().filter(|host| is_left_behind(host) && !has_joined(host)).cloned().collect()
    }
}

impl Survey {
    /// From now on these hosts count as having no member and no API server. Each comes with whether its data has diverged.
    pub fn drop_hosts(&mut self, dropped: BTreeMap<NodeName, bool>) {
        for name in dropped.keys() {
            self.etcd.hosts.insert(name.clone(), Default::default());
        }
        self.ready_pods.retain(|(name, _)| !dropped.contains_key(name));
        self.dropped = dropped;
    }
}

pub fn findings(survey: &Survey, now: i64) -> Vec<Finding> {
    let Some(epoch) = survey.epochs.epoch() else { return Vec::new() };
    let (age, others) = (span(now - epoch.number), list(epoch.members.keys()));
    let finding = |(name, has_diverged): (&NodeName, &bool)| {
        let message = format!("etcd on {name} was dropped {age} ago, when the cluster went on from {others}");
        let fix = format!(
            "with {others} up, `quorate apply` joins it again; if that is lost for good, see `quorate recover`"
        );
        let detail =
            has_diverged.then(|| format!("there are two histories: {name} may hold writes that the cluster lacks"));
        Finding::warning("member-dropped", message, fix).on(name).details(detail)
    };
    survey.dropped.iter().map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::{LocalEtcd, MemberId};
    use crate::testing::name;

    fn data(id: u64) -> DataIdentity {
        DataIdentity { cluster_id: 7, id: MemberId(id) }
    }

    /// Member `survivor` carries on.
    fn signed(number: i64, revision: u32, survivor: u64) -> Signed {
        let (members, fork) = ([(name("n1"), data(survivor))].into(), Some(LogPosition { term: 2, index: 9 }));
        Signed {
            epoch: Epoch { cluster: "id".into(), number, revision, members, fork, fenced: [].into() },
            proofs: Vec::new(),
        }
    }

    #[test]
    fn data_is_dropped_only_by_an_epoch_that_came_after_it() {
        let old = Heard::after(None, signed(5, 0, 1), Some(data(2))).unwrap();
        assert_eq!(old.dropped, Some(data(2)));
        assert_eq!(Heard::after(Some(&old), signed(4, 9, 2), Some(data(2))), None);
        assert_eq!(Heard::after(Some(&old), signed(6, 0, 2), Some(data(2))).unwrap().dropped, None);
        let joiner = Heard::after(None, signed(5, 0, 1), None).unwrap();
        assert_eq!(Heard::after(Some(&joiner), signed(5, 1, 1), Some(data(3))).unwrap().dropped, None);

        let holding = |id| LocalEtcd { data: Some(data(id)), ..LocalEtcd::default() };
        let view = EtcdView { hosts: [1, 2, 3, 4].map(|id| (name(&format!("n{id}")), holding(id))).into() };
        let epochs = Epochs { newest: Some(signed(5, 1, 1)), heard: [(name("n2"), old), (name("n3"), joiner)].into() };
        assert_eq!(epochs.dropped(&view), [name("n2"), name("n4")].into());
        assert_eq!(
            [Some(9), Some(10), None].map(|index| signed(5, 0, 1).epoch.has_diverged(index)),
            [false, true, true]
        );
    }

    #[test]
    fn the_first_format_is_read() {
        let stored = r#"{"version":1,"proofs":[],"dropped":null,"epoch":{"cluster":"id","number":5,"revision":0,
            "members":{"n1":{"cluster_id":7,"id":1}},"fork":{"term":2,"index":9},"fenced":[]}}"#;
        assert_eq!(serde_json::from_str::<Heard>(stored).unwrap().signed, signed(5, 0, 1));
    }
}
