//! MetalLB, and its pools, announcements and BGP peers.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::builtin::*;
use crate::base::Role;
use crate::cluster::{Cluster, Settings};
use crate::spec::{AddonSpec, PoolSpec, Router};

/// A release of its own, since MetalLB's webhook must answer before it accepts any of it.
pub const POOLS_RELEASE: &str = "metallb-pools";

/// Addresses of one family, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

impl From<IpNet> for Span {
    fn from(range: IpNet) -> Self {
        Self { first: range.network(), last: range.broadcast() }
    }
}

impl From<IpAddr> for Span {
    fn from(address: IpAddr) -> Self {
        Self { first: address, last: address }
    }
}

impl FromStr for Span {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        if let Ok(range) = text.trim().parse::<IpNet>() {
            return Ok(range.into());
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let [first, last] = [first, last].map(|end| end.trim().parse::<IpAddr>().map_err(drop));
        let span = Self { first: first?, last: last? };
        (span.first.is_ipv4() == span.last.is_ipv4() && span.first <= span.last).then_some(span).ok_or(())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

pub fn pools(addon: &AddonSpec) -> impl Iterator<Item = (&String, PoolSpec)> {
    addon.pools.iter().flatten().map(|(name, pool)| (name, pool.spec()))
}

/// `false` on a Node that is not on the pool's network while others are.
pub fn pool_label(pool: &str) -> String {
    format!("pool.quorate/{pool}")
}

/// Those of a pool's ranges that are well formed.
pub fn spans(pool: &PoolSpec) -> impl Iterator<Item = Span> {
    pool.addresses.iter().filter_map(|text| text.parse().ok())
}

pub fn lacks_workers(cluster: &Cluster) -> bool {
    cluster.with_role(Role::Worker).next().is_none()
}

fn has_ipv6_bgp(addon: &AddonSpec) -> bool {
    addon.peers.iter().flatten().any(|(_, peer)| peer.address.is_ipv6())
        || pools(addon).any(|(_, pool)| pool.by_bgp() && spans(&pool).any(|span| span.first.is_ipv6()))
}

/// `None` if `pools` is left out, which keeps those that there are.
pub(super) fn objects(addon: &AddonSpec) -> Option<Vec<Value>> {
    addon.pools.as_ref()?;
    let mut objects = Vec::new();
    for (name, pool) in pools(addon) {
        let spec = json!({
            "addresses": Vec::from_iter(spans(&pool).map(|span| span.to_string())),
            "autoAssign": pool.auto_assign.unwrap_or(true),
            "avoidBuggyIPs": pool.avoid_buggy_ips.unwrap_or(false),
        });
        objects.push(object("v1beta1", "IPAddressPool", name, spec));
        let nodes =
            json!([{"matchExpressions": [{"key": pool_label(name), "operator": "NotIn", "values": ["false"]}]}]);
        let (near, routed) =
            (json!({"ipAddressPools": [name], "nodeSelectors": nodes}), json!({"ipAddressPools": [name]}));
        objects.extend(pool.on_layer2().then(|| object("v1beta1", "L2Advertisement", name, near)));
        objects.extend(pool.by_bgp().then(|| object("v1beta1", "BGPAdvertisement", name, routed)));
    }
    objects.extend(addon.peers.iter().flatten().flat_map(|(name, peer)| of_peer(name, peer)));
    Some(objects)
}

fn of_peer(name: &str, peer: &Router) -> Vec<Value> {
    let mut spec = json!({
        "peerAddress": peer.address,
        "peerASN": peer.asn,
        "myASN": peer.local_asn,
        "peerPort": peer.port.unwrap_or(179),
        "ebgpMultiHop": peer.multi_hop.unwrap_or(false),
    });
    if let Some(time) = &peer.hold_time {
        spec["holdTime"] = json!(time);
    }
    let mut objects = Vec::new();
    if let Some(password) = &peer.password {
        let name = format!("bgp-{name}");
        spec["passwordSecret"] = json!({"name": name});
        objects.push(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name},
            "type": "kubernetes.io/basic-auth",
            "stringData": {"password": password},
        }));
    }
    objects.push(object("v1beta2", "BGPPeer", name, spec));
    objects
}

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("metallb.io/{version}"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub struct MetalLb;

impl Addon for MetalLb {
    fn about(&self) -> About {
        About {
            name: "metallb",
            chart: "metallb",
            repository: "https://metallb.github.io/metallb",
            version: "0.16.1",
            namespace: "metallb-system",
            images: &[
                ("controller.image", "quay.io/metallb/controller"),
                ("speaker.image", "quay.io/metallb/speaker"),
                ("frr-k8s.frrk8s.image", "quay.io/metallb/frr-k8s"),
                ("frr-k8s.frrk8s.frr.image", "quay.io/frrouting/frr"),
            ],
            signs: &["/apis/apiextensions.k8s.io/v1/customresourcedefinitions/ipaddresspools.metallb.io"],
            main_image: Some("quay.io/metallb/speaker"),
            is_privileged: true,
            host_ports: &[7472],
            ..About::default()
        }
    }

    fn values(&self, cluster: &Cluster, addon: &AddonSpec) -> Value {
        json!({
            // MetalLB's own BGP needs no further pods, but has no IPv6.
            "frrk8s": {"enabled": has_ipv6_bgp(addon)},
            "controller": {"tolerations": on_control_planes()},
            "speaker": {
                "frr": {"enabled": false},
                // A control plane that is no worker is labelled to be left out, and then nobody would announce.
                "ignoreExcludeLB": lacks_workers(cluster),
            },
        })
    }

    fn ports(&self, _: &Settings, addon: &AddonSpec) -> Vec<Port> {
        let number = addon.port("/speaker/memberlist/mlBindPort", 7946);
        vec![Port::tcp(number, "MetalLB's speakers"), Port::udp(number, "MetalLB's speakers")]
    }
}
