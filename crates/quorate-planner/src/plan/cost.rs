//! What a step costs: a disruption, which `--yes` accepts, or a loss of data, which needs `--confirm`.

use std::net::IpAddr;

use quorate_model::base::{ETCD_KEPT_DIR, NodeName};
use quorate_model::stored::recovery;
use thiserror::Error;

/// What users of the cluster will notice. A `&str` says what the host does meanwhile.
#[derive(Clone, Debug, Error, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disruption {
    #[error("etcd cannot spare a member, so the API stops while {0} {1}")]
    EtcdOutage(NodeName, &'static str),
    #[error("{0} has the only ready API server, so the API stops while it {1}")]
    ApiOutage(NodeName, &'static str),
    #[error("the API stops, and all that was stored since the backup is undone")]
    Restore,
    #[error("the cluster stops for good")]
    Teardown,
    #[error("{0} becomes etcd's second voter: until there is a third, a failure of either stops writes")]
    SecondVoter(NodeName),
    #[error("etcd is left with two voters: a failure of either stops writes")]
    TwoVoters,
    #[error("the pods on {0} are evicted")]
    Eviction(NodeName),
    #[error("{0} loses its keys, and any etcd data, kept copies included")]
    HostWiped(NodeName),
    #[error("{0} does not answer, so its pods may still run as they start elsewhere: keep it off")]
    PodsUnseen(NodeName),
    #[error("{0} does not answer while it passes to {1}")]
    VirtualIpMoves(IpAddr, String),
    #[error("{0} stops answering, so kubeconfigs that name it stop working")]
    VirtualIpEnds(IpAddr),
    #[error("{0} is uninstalled, with the objects that it made")]
    Uninstall(String),
    #[error("the pods of {0}, the pod network, may restart on each node")]
    PodNetworkRestart(String),
    #[error("these NetworkPolicies, which have blocked nothing so far, begin to hold: {0}")]
    PoliciesBegin(String),
    #[error("each node sets processor time and memory aside, and ends pods whose requests then no longer fit")]
    Reserves,
    #[error("kube-proxy changes its mode on each node, which may end open connections to Services")]
    ProxyMode,
    #[error("the DaemonSets' pods on the network of {0} restart, at its new address")]
    Move(NodeName),
}

impl Disruption {
    /// Whether it goes on past its own step, through all that follow.
    pub fn lasts(&self) -> bool {
        matches!(self, Self::Restore | Self::Teardown)
    }

    pub fn stops_etcd(&self) -> bool {
        self.lasts() || matches!(self, Self::EtcdOutage(..))
    }

    pub fn stops_api(&self) -> bool {
        self.stops_etcd() || matches!(self, Self::ApiOutage(..))
    }
}

/// Data that is gone for good.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum Loss {
    #[error("the pod {name} on {node}, which has no controller to make it again")]
    Pod { uid: String, name: String, node: NodeName },
    /// An add-on's object, and what goes with it.
    #[error("the {name}{with}")]
    Object { name: String, with: String },
    #[error("{what} on {host}")]
    Backups { host: NodeName, what: String },
    #[error("etcd's data on {0}")]
    Member(NodeName),
    #[error("any writes that {0} took apart from the cluster, which are deleted")]
    History(NodeName),
    #[error("any writes that {0} took apart from the cluster, which stay only in {ETCD_KEPT_DIR}")]
    HistorySetAside(NodeName),
    #[error("all that the cluster keeps on {0}, which is reset to be rid of the role {1}, and joins again")]
    Role(NodeName, quorate_model::base::Role),
    #[error("{0}")]
    Writes(recovery::Loss),
}

impl Loss {
    /// Tells it from all others, and stays the same while its counts change.
    pub fn id(&self) -> String {
        match self {
            Self::Pod { uid: id, .. } | Self::Object { name: id, .. } => id.clone(),
            Self::Backups { host, .. } => format!("backups/{host}"),
            Self::Member(host) | Self::History(host) | Self::HistorySetAside(host) => format!("history/{host}"),
            Self::Role(host, _) => format!("role/{host}"),
            Self::Writes(loss) => loss.to_string(),
        }
    }
}
