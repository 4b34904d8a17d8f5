//! What add-ons need of hosts, and leave on them.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Builtin, metallb};
use crate::cluster::{Cluster, Host, Settings};
use crate::spec::{Plugin, PoolSpec};

/// Set together with the Node's address, and so what flannel's pod waits for.
pub const FLANNEL_LABEL: &str = "quorate/flannel";

/// A port on which every node must reach every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    pub udp: bool,
    pub used_by: &'static str,
}

/// Of the built-in add-ons, as far as the user's values tell.
pub fn ports(cluster: &Cluster) -> Vec<Port> {
    let value = |builtin: Builtin, pointer| cluster.addons.get(builtin.name()).and_then(|addon| addon.value(pointer));
    let text = |builtin, pointer| value(builtin, pointer).and_then(Value::as_str);
    let port = |builtin, pointer, usual: u16| {
        let written = value(builtin, pointer).and_then(Value::as_u64).and_then(|port| port.try_into().ok());
        written.filter(|port| *port > 0).unwrap_or(usual)
    };
    let mut ports = Vec::new();
    let mut add = |number, udp, used_by| ports.push(Port { number, udp, used_by });
    match Builtin::of_plugin(cluster.settings.plugin) {
        Some(cilium @ Builtin::Cilium) => {
            if text(cilium, "/routingMode") != Some("native") {
                let usual = if text(cilium, "/tunnelProtocol") == Some("geneve") { 6081 } else { 8472 };
                add(port(cilium, "/tunnelPort", usual), true, "Cilium's tunnels");
            }
            add(4240, false, "Cilium's health checks");
        }
        Some(calico @ Builtin::Calico) => {
            let encapsulation = text(calico, "/installation/calicoNetwork/ipPools/0/encapsulation");
            if encapsulation.is_none_or(|kind| kind.starts_with("VXLAN")) {
                add(port(calico, "/defaultFelixConfiguration/vxlanPort", 4789), true, "Calico's tunnels");
            }
            let is_foreign = cluster.settings.network_chart().is_none();
            if is_foreign || text(calico, "/installation/calicoNetwork/bgp") == Some("Enabled") {
                add(179, false, "Calico's BGP");
            }
            add(5473, false, "Calico's Typha");
        }
        Some(flannel @ Builtin::Flannel) => match text(flannel, "/flannel/backend").unwrap_or("vxlan") {
            "vxlan" => add(port(flannel, "/flannel/backendPort", 8472), true, "flannel's tunnels"),
            "wireguard" => add(port(flannel, "/flannel/backendPort", 51820), true, "flannel's tunnels"),
            _ => {}
        },
        _ => {}
    }
    if cluster.settings.addons.charts.contains_key(Builtin::MetalLb.name()) {
        let number = port(Builtin::MetalLb, "/speaker/memberlist/mlBindPort", 7946);
        [false, true].into_iter().for_each(|udp| add(number, udp, "MetalLB's speakers"));
    }
    ports
}

/// The name of a pod network that routes to each node as a neighbour, with no tunnel.
pub fn needs_one_network(cluster: &Cluster) -> Option<&'static str> {
    let value = |pointer| cluster.addons.get(cluster.settings.network_chart()?.name())?.value(pointer);
    match cluster.settings.plugin {
        Plugin::Direct => Some("the direct pod network"),
        Plugin::Flannel if value("/flannel/backend")? == "host-gw" => Some("flannel's host-gw backend"),
        Plugin::Cilium if value("/autoDirectNodeRoutes")? == true => Some("Cilium with `autoDirectNodeRoutes`"),
        _ => None,
    }
}

/// Pods cannot load these themselves.
pub fn kernel_modules(settings: &Settings) -> impl Iterator<Item = &'static str> {
    settings.network_chart().map(|_| "vxlan").into_iter().chain(settings.addons.local_dns.map(|_| "dummy"))
}

pub fn pools(cluster: &Cluster) -> impl Iterator<Item = (&String, PoolSpec)> {
    cluster.addons.get(Builtin::MetalLb.name()).filter(|addon| addon.is_enabled()).into_iter().flat_map(metallb::pools)
}

/// flannel takes the interface that has the address, whatever each host calls it.
pub fn node_annotations(settings: &Settings, host: &Host) -> BTreeMap<String, String> {
    if settings.network_chart() != Some(Builtin::Flannel) {
        return BTreeMap::new();
    }
    let own = host.addresses;
    let local = [own.node_ip()].into_iter().chain(own.secondary).map(|address| ("node-", address, ""));
    let annotation = |(start, address, end): (&str, std::net::IpAddr, &str)| {
        let family = if address.is_ipv6() { "v6" } else { "" };
        (format!("flannel.alpha.coreos.com/{start}public-ip{family}{end}"), address.to_string())
    };
    local.chain(own.nat.then_some(("", own.advertise, "-overwrite"))).map(annotation).collect()
}

/// What the pods of add-ons put on a host, for a reset to remove.
#[derive(Debug, Default)]
pub struct Leftovers {
    pub paths: &'static [&'static str],
    pub interfaces: Vec<&'static str>,
}

pub fn leftovers(settings: &Settings) -> Leftovers {
    let (paths, interfaces): (&[&str], &[&str]) = match settings.network_chart() {
        Some(Builtin::Cilium) => (
            &[
                "/etc/cni/net.d/05-cilium.conflist",
                "/opt/cni/bin/cilium-cni",
                "/etc/sysctl.d/99-zzz-override_cilium.conf",
            ],
            &["cilium_host", "cilium_vxlan", "cilium_geneve", "cilium_wg0"],
        ),
        Some(Builtin::Calico) => (
            &[
                "/etc/cni/net.d/10-calico.conflist",
                "/etc/cni/net.d/calico-kubeconfig",
                "/opt/cni/bin/calico",
                "/opt/cni/bin/calico-ipam",
                "/var/lib/calico/nodename",
                "/var/lib/calico/mtu",
            ],
            &["vxlan.calico", "vxlan-v6.calico", "wireguard.cali"],
        ),
        Some(Builtin::Flannel) => (
            &["/etc/cni/net.d/10-flannel.conflist", "/opt/cni/bin/flannel", "/run/flannel/subnet.env"],
            &["cni0", "flannel.1", "flannel-v6.1", "flannel-wg", "flannel-wg-v6"],
        ),
        _ => (&[], &[]),
    };
    let cache = settings.addons.local_dns.map(|_| "nodelocaldns");
    Leftovers { paths, interfaces: interfaces.iter().copied().chain(cache).collect() }
}
