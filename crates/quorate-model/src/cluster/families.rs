//! IPv4 and IPv6: the cluster's ranges in each family that it has.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::spec::SecondarySpec;

/// The ranges of one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Family {
    pub pods: IpNet,
    pub node_prefix: u8,
    pub services: IpNet,
}

pub fn family_name(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// A node's share of `pods` at creation: a /24, or a /64 where an IPv6 range has room for those.
pub fn default_node_prefix(pods: IpNet) -> u8 {
    match pods {
        IpNet::V4(_) => 24,
        IpNet::V6(_) if pods.prefix_len() < 64 => 64,
        IpNet::V6(_) => (pods.prefix_len() + 8).min(120),
    }
}

/// `None` too while a range is missing, which the offline check reports.
pub fn secondary(spec: Option<&SecondarySpec>) -> Option<Family> {
    let (pods, services, node_prefix) = (spec?.pods?, spec?.services?, spec?.node_prefix);
    Some(Family { pods, node_prefix: node_prefix.unwrap_or(default_node_prefix(pods)), services })
}
