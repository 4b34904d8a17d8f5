//! Fences what a recovery or a restore has dropped, so that it never serves as a second cluster.
//!
//! Each raises an epoch that names the members which carry on. Every host keeps the newest, and tells it to any that asks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::base::NodeName;
use crate::cluster::{DataIdentity, LogPosition};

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::MemberId;
    use crate::observed::{Epochs, EtcdView, LocalEtcd};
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
