//! Which network paths to test before a change, and what the results mean.

mod blame;
pub(crate) mod report;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{API_PORT, EPOCH_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, KUBELET_PORT, NodeName, Role};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::rpc::{Dialled, Listeners, OpenListeners, Target, Verdict};
use serde::{Deserialize, Serialize};

pub use self::report::{Evidence, findings, not_probed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    EtcdPeer,
    EtcdClient,
    Api,
    Kubelet,
    /// A control plane behind NAT dials its own advertised address, as its pods do.
    Hairpin,
    /// A control plane dials the private address of a node behind NAT.
    KubeletBehindNat,
    /// A member's host asks another whether the cluster has gone on without it.
    Epoch,
}

impl Purpose {
    pub fn port(self) -> u16 {
        match self {
            Self::EtcdPeer => ETCD_PEER_PORT,
            Self::EtcdClient => ETCD_CLIENT_PORT,
            Self::Api | Self::Hairpin => API_PORT,
            Self::Kubelet | Self::KubeletBehindNat => KUBELET_PORT,
            Self::Epoch => EPOCH_PORT,
        }
    }

    /// Without the others, nodes still become Ready.
    fn is_required(self) -> bool {
        !matches!(self, Self::Hairpin | Self::KubeletBehindNat | Self::Epoch)
    }
}

/// One connection that the cluster will make.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Path {
    pub purpose: Purpose,
    pub from: NodeName,
    pub to: NodeName,
    pub address: IpAddr,
}

impl Path {
    pub fn port(&self) -> u16 {
        self.purpose.port()
    }

    pub fn target(&self, listeners: &Listeners) -> Target {
        Target { host: self.address.to_string(), port: self.port(), listeners: Some(listeners.clone()) }
    }

    pub(super) fn touches(&self, host: &NodeName) -> bool {
        self.from == *host || self.to == *host
    }
}

pub type Results = BTreeMap<Path, Dialled>;

/// The paths with an end in `scope`. Each has a control plane or an etcd host at one end, so their number grows in
/// line with the hosts.
pub fn paths(cluster: &Cluster, scope: &BTreeSet<NodeName>) -> Vec<Path> {
    let mut paths = Vec::new();
    let mut add = |purpose, from: &Host, to: &Host, address| {
        if scope.contains(&from.name) || scope.contains(&to.name) {
            paths.push(Path { purpose, from: from.name.clone(), to: to.name.clone(), address });
        }
    };
    for member in cluster.with_role(Role::Etcd) {
        for other in cluster.hosts.values().filter(|other| other.name != member.name) {
            if other.has(Role::Etcd) {
                add(Purpose::EtcdPeer, other, member, member.addresses.advertise);
                add(Purpose::Epoch, other, member, member.addresses.advertise);
            } else if other.has(Role::ControlPlane) {
                add(Purpose::EtcdClient, other, member, member.addresses.advertise);
            }
        }
    }
    for plane in cluster.with_role(Role::ControlPlane) {
        if plane.addresses.nat {
            add(Purpose::Hairpin, plane, plane, plane.addresses.advertise);
        }
        for node in cluster.nodes() {
            let (itself, node_ip) = (node.name == plane.name, node.addresses.node_ip());
            add(Purpose::Api, node, plane, if itself { node_ip } else { plane.addresses.advertise });
            let kubelet = if node.addresses.nat && !itself { Purpose::KubeletBehindNat } else { Purpose::Kubelet };
            add(kubelet, plane, node, node_ip);
        }
    }
    paths
}

/// What each host must listen on. The node IP is where traffic for the advertised address arrives, with NAT too.
pub fn listeners(cluster: &Cluster, paths: &[Path]) -> Vec<OpenListeners> {
    let mut ports: BTreeMap<&NodeName, BTreeSet<u16>> = BTreeMap::new();
    for path in paths {
        ports.entry(&path.to).or_default().insert(path.port());
    }
    let request = |(name, ports): (&NodeName, _)| {
        Some(OpenListeners { name: name.clone(), address: cluster.hosts.get(name)?.addresses.node_ip(), ports })
    };
    ports.into_iter().filter_map(request).collect()
}

/// The source addresses of each etcd host's connections to its peers, which its peer certificate must name.
pub fn sources(results: &Results) -> BTreeMap<NodeName, BTreeSet<IpAddr>> {
    let mut sources: BTreeMap<NodeName, BTreeSet<IpAddr>> = BTreeMap::new();
    for (path, dialled) in results {
        if let (Purpose::EtcdPeer, Some(source)) = (path.purpose, dialled.source) {
            sources.entry(path.from.clone()).or_default().insert(source);
        }
    }
    sources
}

/// The hosts whose firewalls could explain a failure.
pub fn suspects(results: &Results) -> BTreeSet<NodeName> {
    let failed =
        results.iter().filter(|(path, dialled)| path.purpose.is_required() && dialled.verdict != Verdict::Passed);
    failed.flat_map(|(path, _)| [path.from.clone(), path.to.clone()]).collect()
}
