//! What the Nodes say about the way to their pods.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use quorate_model::cluster::pod_network::{LINK_ANNOTATION, PodLink, TUNNEL_ANNOTATION};
use serde::Deserialize;

use crate::sys::api::{Objects, Resource};

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: NodeMetadata,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, PartialEq, Deserialize)]
struct NodeMetadata {
    /// The API server writes it, in a form that sorts by age.
    #[serde(rename = "creationTimestamp")]
    created: Option<String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Default, PartialEq, Deserialize)]
struct NodeSpec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
}

#[derive(Default, PartialEq, Deserialize)]
struct NodeStatus {
    addresses: Option<Vec<NodeAddress>>,
}

#[derive(PartialEq, Deserialize)]
struct NodeAddress {
    r#type: String,
    address: String,
}

impl Resource for Node {
    const KIND: &str = "Nodes";
    const PATH: &str = "/api/v1/nodes";
}

/// A node's part of the pod range, and the next hop to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub range: IpNet,
    pub node_ip: Option<IpAddr>,
    /// `None` until `apply` has probed the node.
    pub link: Option<PodLink>,
    /// Where its tunnel ends, which is in the primary family for both.
    pub tunnel_end: Option<IpAddr>,
}

impl Share {
    /// The far end, if the way from here to `other` is a tunnel.
    pub fn tunnel_to(&self, other: &Self) -> Option<IpAddr> {
        other.tunnel_end.filter(|_| PodLink::needs_tunnel(self.link, other.link))
    }
}

impl Node {
    /// Its share in the family of `pods`.
    pub fn share(&self, pods: IpNet) -> Option<Share> {
        let written = self.spec.pod_cidr.iter().chain(self.spec.pod_cidrs.iter().flatten());
        let range = written.filter_map(|range| range.parse().ok()).find(|range| is_same_family(*range, pods))?.trunc();
        let internal = self.status.addresses.iter().flatten().filter(|address| address.r#type == "InternalIP");
        let addresses = Vec::from_iter(internal.filter_map(|address| address.address.parse::<IpAddr>().ok()));
        let annotation = |key| self.metadata.annotations.get(key);
        Some(Share {
            range,
            node_ip: addresses.iter().copied().find(|address| address.is_ipv4() == range.addr().is_ipv4()),
            link: annotation(LINK_ANNOTATION).and_then(|text| text.parse().ok()),
            tunnel_end: annotation(TUNNEL_ANNOTATION).and_then(|text| text.parse().ok()).or(addresses.first().copied()),
        })
    }
}

/// A kubelet may register its Node with any range, so of two that overlap, the older Node's counts.
pub fn shares_of(nodes: &Objects<Node>, pods: IpNet) -> Objects<Share> {
    let mut by_age = Vec::from_iter(nodes);
    by_age.sort_by_key(|(_, node)| &node.metadata.created);
    let (mut shares, mut taken) = (Objects::new(), BTreeMap::<IpAddr, IpNet>::new());
    for (name, share) in by_age.into_iter().filter_map(|(name, node)| Some((name, node.share(pods)?))) {
        let before = taken.range(..=share.range.broadcast()).next_back();
        if before.is_none_or(|(_, other)| other.broadcast() < share.range.network()) {
            taken.extend(pods.contains(&share.range).then_some((share.range.network(), share.range)));
            shares.insert(name.clone(), share);
        }
    }
    shares
}

pub fn is_same_family(one: IpNet, other: IpNet) -> bool {
    one.addr().is_ipv4() == other.addr().is_ipv4()
}
