//! IPv4 and IPv6: the cluster's ranges in each family that it has.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::cluster::{Addresses, Cluster, Host, Settings};
use crate::names::Role;
use crate::spec::SecondarySpec;

/// The ranges of one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Family {
    pub pods: IpNet,
    pub node_prefix: u8,
    pub services: IpNet,
}

impl Settings {
    /// The primary family, then the secondary one of a dual-stack cluster.
    pub fn families(&self) -> Vec<Family> {
        let primary = Family { pods: self.pods, node_prefix: self.node_prefix, services: self.services };
        std::iter::once(primary).chain(self.secondary).collect()
    }

    /// One range for each family, the primary first.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.families().iter().map(|family| family.pods).collect()
    }

    pub fn has_family_of(&self, address: IpAddr) -> bool {
        self.pod_ranges().iter().any(|range| range.addr().is_ipv4() == address.is_ipv4())
    }

    /// One range for each family, the primary first.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        self.families().iter().map(|family| family.services).collect()
    }
}

impl Addresses {
    /// The Node's address in each family, the primary first.
    pub fn node_ips(&self) -> Vec<IpAddr> {
        std::iter::once(self.node_ip()).chain(self.secondary).collect()
    }
}

impl Cluster {
    /// The nodes at their secondary addresses, for probing that network.
    pub fn in_secondary_family(&self) -> Option<Self> {
        self.settings.secondary?;
        let moved = |host: &Host| {
            let roles = host.roles.iter().copied().filter(|role| *role != Role::Etcd).collect();
            let addresses = Addresses::plain(host.addresses.secondary?);
            Some((host.name.clone(), Host { roles, addresses, ..host.clone() }))
        };
        let settings = Settings { endpoint: None, ..self.settings.clone() };
        Some(Self { hosts: self.nodes().filter_map(moved).collect(), settings, ..self.clone() })
    }
}

pub fn family_name(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// One item for each family, as Kubernetes' flags take them.
pub fn joined(items: Vec<impl ToString>) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// The controller manager's flags for each node's share of the pod ranges, where its defaults will not do.
pub(crate) fn mask_flags(settings: &Settings) -> Vec<(&'static str, String)> {
    let flag = |family: Family| {
        let (default, of_dual_stack) = if family.pods.addr().is_ipv4() {
            (24, "node-cidr-mask-size-ipv4")
        } else {
            (64, "node-cidr-mask-size-ipv6")
        };
        let name = if settings.secondary.is_some() { of_dual_stack } else { "node-cidr-mask-size" };
        (family.node_prefix != default).then(|| (name, family.node_prefix.to_string()))
    };
    settings.families().into_iter().filter_map(flag).collect()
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
pub(crate) fn secondary(written: Option<&SecondarySpec>, running: Option<Family>) -> Option<Family> {
    let Some(written) = written else { return running };
    let pods = written.pods.or(running.map(|family| family.pods))?;
    let services = written.services.or(running.map(|family| family.services))?;
    let node_prefix = written.node_prefix.or(running.map(|family| family.node_prefix));
    Some(Family { pods, node_prefix: node_prefix.unwrap_or(default_node_prefix(pods)), services })
}
