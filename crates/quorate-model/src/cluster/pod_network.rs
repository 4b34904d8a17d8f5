//! How the `direct` network carries packets from one node's pods to another's.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::Cluster;

/// On each Node, its [`PodLink`].
pub const LINK_ANNOTATION: &str = "quorate/pod-link";
/// On a Node behind NAT, the address at which others reach its tunnel.
pub const TUNNEL_ANNOTATION: &str = "quorate/tunnel-address";
/// Linux's own for VXLAN, which flannel, k3s and Cilium use too.
pub const TUNNEL_PORT: u16 = 8472;

/// The network on which a node's packets pass with pod addresses. Two nodes on one use plain routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodLink {
    On(IpNet),
    None,
}

impl PodLink {
    /// A node that has not been probed is taken for a neighbour.
    pub fn needs_tunnel(one: Option<Self>, other: Option<Self>) -> bool {
        [one, other].contains(&Some(Self::None)) || one.zip(other).is_some_and(|(one, other)| one != other)
    }
}

impl fmt::Display for PodLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::On(network) => network.fmt(f),
            Self::None => f.pad("none"),
        }
    }
}

impl FromStr for PodLink {
    type Err = ipnet::AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "none" { Ok(Self::None) } else { text.parse().map(Self::On) }
    }
}

/// What VXLAN's headers leave of an interface's MTU.
pub fn tunnel_mtu(of_interface: u32, node_ip: IpAddr) -> u32 {
    of_interface.saturating_sub(if node_ip.is_ipv4() { 50 } else { 70 })
}

impl Cluster {
    pub fn has_tunnels(&self) -> bool {
        let links = BTreeSet::from_iter(self.nodes().filter_map(|host| host.pod_link));
        links.len() > 1 || links.contains(&PodLink::None)
    }
}
