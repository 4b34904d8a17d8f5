//! flannel, a plain pod network.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::builtin::*;
use crate::cluster::{Addresses, Cluster, Settings};
use crate::spec::{AddonSpec, Plugin};

/// Set together with the Node's address, and so what flannel's pod waits for.
const FLANNEL_LABEL: &str = "quorate/flannel";

pub struct Flannel;

impl Addon for Flannel {
    fn about(&self) -> About {
        About {
            name: "flannel",
            chart: "flannel",
            repository: "https://flannel-io.github.io/flannel",
            version: "0.28.9",
            namespace: "kube-flannel",
            images: &[
                ("flannel.image", "ghcr.io/flannel-io/flannel"),
                ("flannel.flannel_cni.image", "ghcr.io/flannel-io/flannel-cni-plugin"),
                ("netpol.image", "registry.k8s.io/networking/kube-network-policies"),
            ],
            signs: &[
                "/apis/apps/v1/namespaces/kube-flannel/daemonsets/kube-flannel-ds",
                "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-flannel",
            ],
            plugin: Some(Plugin::Flannel),
            main_image: Some("ghcr.io/flannel-io/flannel"),
            is_privileged: true,
            node_label: Some(FLANNEL_LABEL),
            paths: &["/etc/cni/net.d/10-flannel.conflist", "/opt/cni/bin/flannel", "/run/flannel/subnet.env"],
            interfaces: &["cni0", "flannel.1", "flannel-v6.1", "flannel-wg", "flannel-wg-v6"],
            ..About::default()
        }
    }

    fn values(&self, Cluster { settings, .. }: &Cluster, _: &AddonSpec) -> Value {
        let [ipv4, ipv6] = ranges(settings).map(|range| range.map(|range| range.to_string()).unwrap_or_default());
        let mut values = json!({
            "podCidr": ipv4,
            "podCidrv6": ipv6,
            // Before its Node names its address, flannel would take the default route's interface.
            "flannel": {"nodeSelector": {FLANNEL_LABEL: "true"}},
        });
        if let Some(mtu) = settings.addons.mtu {
            set(&mut values, "flannel.mtu", mtu);
        }
        values
    }

    fn ports(&self, _: &Settings, addon: &AddonSpec) -> Vec<Port> {
        let usual = match addon.text("/flannel/backend").unwrap_or("vxlan") {
            "vxlan" => 8472,
            "wireguard" => 51820,
            _ => return Vec::new(),
        };
        vec![Port::udp(addon.port("/flannel/backendPort", usual), "flannel's tunnels")]
    }

    fn needs_one_network(&self, addon: &AddonSpec) -> Option<&'static str> {
        (addon.text("/flannel/backend")? == "host-gw").then_some("flannel's host-gw backend")
    }

    /// flannel takes the interface that has the address, whatever each host calls it.
    fn node_annotations(&self, own: Addresses) -> BTreeMap<String, String> {
        let local = own.node_ips().into_iter().map(|address| ("node-", address, ""));
        let annotation = |(start, address, end): (&str, IpAddr, &str)| {
            let family = if address.is_ipv6() { "v6" } else { "" };
            (format!("flannel.alpha.coreos.com/{start}public-ip{family}{end}"), address.to_string())
        };
        local.chain(own.nat.then_some(("", own.advertise, "-overwrite"))).map(annotation).collect()
    }

    fn needs_kube_proxy(&self, _: &AddonSpec) -> Option<Fault> {
        Some(("flannel does not route Services", "choose nftables or iptables, or `network.plugin: cilium`"))
    }

    fn conflict(&self, settings: &Settings, addon: &AddonSpec) -> Option<Fault> {
        let mut ranges = ["/podCidr", "/podCidrv6"].into_iter().filter_map(|pointer| addon.text(pointer));
        let is_other =
            |range: &str| !range.is_empty() && !range.parse().is_ok_and(|range| settings.pod_ranges().contains(&range));
        let fault = "give flannel another range than `network.pods`, from which the nodes get theirs";
        ranges.any(is_other).then_some((fault, "remove `podCidr`, and set `network.pods`"))
    }
}
