//! etcd's members, and how they are laid out.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::base::ETCD_PEER_PORT;
use crate::cluster::Addresses;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// A peer URL, made from a resolved host or reported by etcd.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerUrl(String);

impl PeerUrl {
    pub fn of(addresses: &Addresses) -> Self {
        Self(format!("https://{}", SocketAddr::new(addresses.advertise, ETCD_PEER_PORT)))
    }

    pub fn reported_by_etcd(url: String) -> Self {
        Self(url)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `None` unless it has the form `https://ADDRESS:PORT`.
    pub fn socket(&self) -> Option<SocketAddr> {
        self.0.strip_prefix("https://")?.parse().ok()
    }
}

impl fmt::Display for PeerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    /// Empty until an added member has started.
    pub name: String,
    pub peer_urls: Vec<PeerUrl>,
    pub learner: bool,
}

/// Whose data a host's data folder holds, read from its write-ahead log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataIdentity {
    pub cluster_id: u64,
    pub id: MemberId,
}

/// The end of a member's log. The order is Raft's: the greater log holds every committed entry that the lesser holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition {
    pub term: u64,
    pub index: u64,
}

pub fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

/// How a cluster runs etcd. New members match it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EtcdLayout {
    /// A unit that Quorate wrote, with kubeadm's certificates.
    #[default]
    Quorate,
    /// A static pod.
    Kubeadm,
    /// A unit with `/etc/etcd.env`, and certificates in `/etc/ssl/etcd/ssl`.
    Kubespray,
    /// Any other unit, or members on hosts that Quorate does not reach. It gets no new members.
    Other,
}

impl fmt::Display for EtcdLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Quorate => "Quorate's unit",
            Self::Kubeadm => "kubeadm's static pod",
            Self::Kubespray => "kubespray's unit",
            Self::Other => "a service of its own",
        })
    }
}

pub fn variable_for(flag: &str) -> String {
    format!("ETCD_{}", flag.to_ascii_uppercase().replace('-', "_"))
}
