//! What add-ons need of hosts, and leave on them.

use crate::cluster::pod_network::TUNNEL_PORT;
use std::collections::BTreeMap;

use super::builtin::{About, Port};
use super::{Builtin, metallb};
use crate::cluster::{Cluster, Host, Settings};
use crate::spec::PoolSpec;

/// Of the built-in add-ons, as far as the user's values tell. Another tool's pod network has its ports too.
pub fn ports(cluster: &Cluster) -> Vec<Port> {
    let others = cluster.settings.addons.builtins().map(|(builtin, _)| builtin).filter(|builtin| !builtin.is_network());
    let all = Builtin::of_plugin(cluster.settings.plugin).into_iter().chain(others);
    let own = cluster.has_tunnels().then(|| Port::udp(TUNNEL_PORT, "the pods' tunnels"));
    all.flat_map(|builtin| builtin.ports(&cluster.settings, &cluster.addons.written(builtin))).chain(own).collect()
}

/// The name of a pod network that routes to each node as a neighbour, with no tunnel.
pub fn needs_one_network(cluster: &Cluster) -> Option<&'static str> {
    let network = cluster.settings.network_chart()?;
    network.needs_one_network(&cluster.addons.written(network))
}

/// Pods cannot load these themselves.
pub fn kernel_modules(settings: &Settings) -> impl Iterator<Item = &'static str> {
    settings.network_chart().map(|_| "vxlan").into_iter().chain(settings.addons.local_dns.map(|_| "dummy"))
}

pub fn pools(cluster: &Cluster) -> impl Iterator<Item = (&String, PoolSpec)> {
    cluster.addons.get(Builtin::METALLB.name()).filter(|addon| addon.is_enabled()).into_iter().flat_map(metallb::pools)
}

pub fn node_annotations(settings: &Settings, host: &Host) -> BTreeMap<String, String> {
    settings.addons.builtins().flat_map(|(builtin, _)| builtin.node_annotations(host.addresses)).collect()
}

/// What the pods of add-ons put on a host, for a reset to remove.
#[derive(Debug, Default)]
pub struct Leftovers {
    pub paths: &'static [&'static str],
    pub interfaces: Vec<&'static str>,
}

pub fn leftovers(settings: &Settings) -> Leftovers {
    let About { paths, interfaces, .. } = settings.network_chart().map(|network| network.about()).unwrap_or_default();
    let cache = settings.addons.local_dns.map(|_| "nodelocaldns");
    Leftovers { paths, interfaces: interfaces.iter().copied().chain(cache).collect() }
}
