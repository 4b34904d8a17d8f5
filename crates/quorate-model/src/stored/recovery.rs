//! The journal of a recovery, on its survivor's host.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::base::{ETCD_CA, NodeName, list};
use crate::cluster::{Member, MemberId};

/// A way in which acknowledged writes could be lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    /// These voters were enough to commit without the survivor.
    Majority {
        lost: Vec<String>,
        voters: usize,
    },
    Forced(Obstacle),
    /// These hosts have had a quorum apart from the cluster that goes on.
    Rivals(Vec<NodeName>),
    /// The cluster has gone on from these hosts, which do not answer, without any that does.
    Superseded(Vec<NodeName>),
    /// It may have gone on from these members while the survivor's host was off.
    Unproven(Vec<String>),
}

/// Why stand-ins cannot work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    NoSigner,
    NoFirewall,
    NamedPeers,
    Stalled,
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Majority { lost, voters } => write!(
                f,
                "{} are a majority of the {voters} voters, so writes that only they received are lost. \
                 Bringing one of them back first avoids that.",
                list(lost)
            ),
            Self::Rivals(hosts) => write!(
                f,
                "etcd on {} may have accepted writes apart from the cluster that goes on. \
                 Those stay only in the data that is moved aside.",
                list(hosts)
            ),
            Self::Superseded(hosts) => write!(
                f,
                "An earlier recovery or restore dropped the members that answer, and went on from {0}. All that was written \
                 since is lost. Bringing {0} back avoids that.",
                list(hosts)
            ),
            Self::Unproven(unseen) => write!(
                f,
                "The survivor's host has been off, and the cluster may have been recovered from {} meanwhile. \
                 All that was written after that would be lost.",
                list(unseen)
            ),
            Self::Forced(obstacle) => {
                f.write_str("--force-new-cluster drops the last writes, which the survivor has not seen committed. ")?;
                f.write_str("Stand-ins would keep them, but ")?;
                match obstacle {
                    Obstacle::NoSigner => write!(
                        f,
                        "no reachable host has the key of etcd's CA: bring a control plane back, or put the key \
                         beside its certificate on the survivor, which as a rule is {ETCD_CA}."
                    ),
                    Obstacle::NoFirewall => f.write_str("the survivor needs nftables or iptables: install one."),
                    Obstacle::NamedPeers => f.write_str("they need peer URLs of the form https://ADDRESS:PORT."),
                    Obstacle::Stalled => f.write_str("they have been tried twice, and brought no quorum."),
                }
            }
        }
    }
}

/// What a survivor remembers of recoveries, for as long as it has its data. Later releases must read this format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Journal {
    pub unfinished: Option<Unfinished>,
    /// The members that finished recoveries left behind. Their data belongs to a history that has ended.
    pub retired: BTreeSet<MemberId>,
    /// The survivor for which this member was stopped, and which may have taken writes since.
    pub yielded_to: Option<NodeName>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unfinished {
    /// The members other than the survivor, when the recovery began.
    pub leaving: Vec<Member>,
    /// What the operator agreed to.
    pub losses: Vec<Loss>,
    /// The folder with the copy of the survivor's data.
    pub copy: Option<String>,
    /// In how many runs the stand-ins brought no quorum.
    pub stalls: u32,
    pub forced: bool,
}
