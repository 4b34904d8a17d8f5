//! The settings of add-ons that depend on what is there.

use quorate_model::base::{Code, Finding};
use quorate_model::cluster::releases::LOCAL_DNS;
use quorate_model::cluster::{Cluster, releases};
use quorate_model::observed::Observation;
use quorate_model::spec::{Origins, Spec};

/// Lowers the pod network's MTU to that of each node's own interface.
pub(crate) fn measure_mtu(cluster: &mut Cluster, observed: &Observation) {
    /// What IPv6 asks of every link. No one node may take the whole network below it.
    const LOWEST_MTU: u32 = 1280;
    if cluster.settings.network_chart().is_some() || cluster.has_tunnels() {
        let seen =
            cluster.nodes().filter_map(|host| observed.facts.get(&host.name)?.interface_with(host.addresses.node_ip()));
        cluster.settings.addons.mtu =
            seen.map(|interface| interface.mtu.max(LOWEST_MTU)).chain(cluster.settings.addons.mtu).min();
    }
}

/// kubespray has NodeLocal DNS on unless told otherwise. As a mere default, that changes no running cluster, and does not
/// send hosts to a registry that they need for nothing else.
pub fn drop_default_dns_cache(
    spec: &mut Spec,
    origins: &Origins,
    is_running: bool,
    lacks_only_its_image: impl FnOnce() -> bool,
) -> Option<Finding> {
    origins.0.get("dns.localCache").filter(|origin| origin.line == 0)?;
    spec.dns.local_cache.take_if(|is_on| *is_on && (is_running || lacks_only_its_image()))?;
    let image = releases::local_dns_image(LOCAL_DNS);
    let message = format!("NodeLocal DNS, which kubespray has by default, is left out: no archive holds {image}");
    let fix = "put the image in the artifacts directory, or set `enable_nodelocaldns` to say which you want";
    (!is_running).then(|| Code::DnsCacheSkipped.warning(message, fix))
}
