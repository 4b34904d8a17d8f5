//! Calls about the virtual IP and the endpoint.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::calls;
use crate::cluster::Endpoint;

calls! {
    HeldAddresses => BTreeSet<IpAddr>,
    HandOver => (),
    RemoveKubeVip => (),
    AskNeighbours => Neighbours,
    ProbeEndpoint => Answer,
}

/// The virtual IPs that the host has now.
#[derive(Debug, Serialize, Deserialize)]
pub struct HeldAddresses;

/// Tells the daemon, or Quorate's kube-vip, to give the address up. It stands again a moment later.
#[derive(Debug, Serialize, Deserialize)]
pub struct HandOver;

/// Stops Quorate's kube-vip, and deletes its address and its files.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveKubeVip;

/// Asks by ARP or neighbour solicitation who has the address, in a way that changes no neighbour's cache.
#[derive(Debug, Serialize, Deserialize)]
pub struct AskNeighbours {
    pub interface: String,
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Neighbours {
    Free,
    /// With the hardware address that answered.
    Taken(String),
    /// The interface has none to ask, as a tunnel.
    None,
}

/// Opens a TLS connection, without credentials.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeEndpoint {
    pub endpoint: Endpoint,
    /// Empty while the cluster has no CA.
    pub ca_pem: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Good,
    /// One of the cluster's API servers, whose certificate lacks the name or is out of date.
    Outdated,
    /// A certificate that the cluster's CA did not sign.
    Stranger,
    /// With the reason.
    None(String),
}

impl Answer {
    pub fn is_ours(&self) -> bool {
        matches!(self, Self::Good | Self::Outdated)
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Good => "ok",
            Self::Outdated => "the API server's certificate lacks that name, or has expired",
            Self::Stranger => "a certificate from another CA",
            Self::None(reason) => reason,
        })
    }
}
