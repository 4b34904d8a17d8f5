//! IPv4 and IPv6: the cluster's ranges in each family that it has.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::cluster::Settings;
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

    /// One range for each family, the primary first.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        self.families().iter().map(|family| family.services).collect()
    }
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
