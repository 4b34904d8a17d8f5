//! Calls that test the network between hosts. They need no lock, and leave nothing behind.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::NodeName;
use crate::observed::Filter;

calls! {
    OpenListeners => Listeners,
    CloseListeners => (),
    Dial => Vec<Dialled>,
    ReadFilters => Vec<Filter>,
    CatchDatagrams => Option<BTreeSet<String>>,
    SendDatagrams => (),
}

/// Listens on each of `ports` that is free, and on one spare port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenListeners {
    /// What the listeners call their host, for a dialler that expected another.
    pub name: NodeName,
    pub address: IpAddr,
    pub ports: BTreeSet<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listeners {
    /// Random, and in each of their answers.
    pub token: String,
    /// False for a port on which something else listens already.
    pub temporary: BTreeMap<u16, bool>,
    pub spare_port: u16,
}

/// Returns when the ports are free again.
#[derive(Debug, Serialize, Deserialize)]
pub struct CloseListeners {
    pub token: String,
}

/// Dials all targets at once, from whichever address the kernel picks. The reply is in the same order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Dial {
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// An address, or a DNS name.
    pub host: String,
    pub port: u16,
    /// Absent for a server that is on none of the hosts.
    pub listeners: Option<Listeners>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dialled {
    pub verdict: Verdict,
    /// The source address that the receiver saw, or failing that, the dialler's own.
    pub source: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    NotConnected {
        how: Failure,
        /// The spare port could be reached, so the address is right and the port is at fault.
        spare_connected: bool,
    },
    /// With its name, if one of Quorate's listeners answered.
    WrongHost(Option<NodeName>),
    LargePacketsLost {
        /// On the way back to the dialler.
        returning: bool,
    },
    /// Neither shown to work nor to fail, and why.
    Undecided(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    TimedOut,
    Refused,
    /// No answer to ARP, or a firewall's ICMP message.
    HostUnreachable,
    NoRoute,
    /// The dialler's own kernel refused.
    Denied,
    UnknownName,
}

/// The firewall chains that could stop the cluster's traffic.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadFilters;

/// Listens on a UDP port for a moment. Gives the texts that did not come, or `None` if the port is in use.
#[derive(Debug, Serialize, Deserialize)]
pub struct CatchDatagrams {
    pub address: SocketAddr,
    pub awaited: BTreeSet<String>,
    /// They come with pod addresses, and are read off the wire.
    pub as_pods: bool,
}

/// Sends the text to each target until it is echoed, for as long as a receiver listens.
#[derive(Debug, Serialize, Deserialize)]
pub struct SendDatagrams {
    pub text: String,
    pub targets: Vec<SocketAddr>,
    /// With addresses of this range, and the target only as the next hop. Nothing echoes those.
    pub as_pods: Option<ipnet::IpNet>,
}
