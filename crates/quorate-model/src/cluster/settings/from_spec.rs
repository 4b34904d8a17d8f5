//! From what was written to the settings: a written field wins, an omitted one keeps what runs, and defaults apply
//! only at creation.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use crate::cluster::addons::AddonSettings;
use crate::cluster::settings::canonical_name;
use crate::cluster::{
    ENCRYPTION_FLAG, Images, NFTABLES_SINCE, Proxy, Security, Settings, Supplied, Upkeep, Versions, addons, endpoint,
    families, releases, tuning,
};
use crate::spec::{KubeProxy, Plugin, Spec, omitted};

const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);

const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);

/// Beyond [`filled`], `running` gives only what no field can say.
pub fn resolve(written: &Spec, running: Option<&Settings>) -> Settings {
    let spec = &running.map_or_else(|| written.clone(), |running| filled(written, running));
    let (network, usual) = (&spec.network, releases::default_versions(spec.kubernetes.version));
    let versions = Versions {
        kubernetes: spec.kubernetes.version.unwrap_or(usual.kubernetes),
        etcd: spec.etcd.version.unwrap_or(usual.etcd),
        dns: spec.dns.version.unwrap_or(usual.dns),
        containerd: spec.containerd.version.unwrap_or(usual.containerd),
        runc: spec.runc.version.unwrap_or(usual.runc),
        cni: spec.cni.version.unwrap_or(usual.cni),
    };
    let usual_mode = if versions.kubernetes >= NFTABLES_SINCE { KubeProxy::Nftables } else { KubeProxy::Iptables };
    let (plugin, kube_proxy) = (network.plugin.unwrap_or(Plugin::Direct), network.kube_proxy.unwrap_or(usual_mode));
    let pods = network.pods.unwrap_or(IpNet::V4(PODS));
    let tuning = tuning::resolve(written, spec, running.map(|running| &running.tuning));
    let theirs = running.map(|running| running.supplied.theirs.clone()).unwrap_or_default();
    let has_other_key = theirs.encrypts || tuning.api_server.args.contains_key(ENCRYPTION_FLAG);
    let extra_names = spec.endpoint.iter().flat_map(|endpoint| endpoint.extra_names.iter().flatten());
    Settings {
        adopted_from: running.and_then(|running| running.adopted_from),
        versions,
        pods,
        node_prefix: network.node_prefix.unwrap_or(families::default_node_prefix(pods)),
        services: network.services.unwrap_or(IpNet::V4(SERVICES)),
        secondary: families::secondary(network.secondary.as_ref()),
        images: Images::of(&spec.images, running.map(|running| &running.images)),
        proxy: Proxy::of(&spec.proxy),
        host_policy: spec.host_policy,
        plugin,
        kube_proxy,
        addons: AddonSettings::resolve(spec, plugin, kube_proxy, running),
        etcd_layout: running.map(|running| running.etcd_layout).unwrap_or_default(),
        dns_domain: canonical_name(spec.dns.domain.as_deref().unwrap_or("cluster.local")),
        endpoint: endpoint::endpoint(spec.endpoint.as_ref()),
        virtual_ip: endpoint::virtual_ip(spec.endpoint.as_ref()),
        extra_names: extra_names.map(|name| canonical_name(name)).collect(),
        security: Security::of(&spec.security, has_other_key),
        etcd_data_dir: tuning::etcd_data_dir(&spec.etcd),
        upkeep: Upkeep::of(spec),
        restore_id: running.and_then(|running| running.restore_id.clone()),
        given: running.map(|running| running.given.clone()).unwrap_or_default(),
        supplied: Supplied { theirs, ..Supplied::written(written) },
        tuning,
    }
}

/// The file, with each field that it omits as it runs.
fn filled(written: &Spec, running: &Settings) -> Spec {
    let (mut own, mut kept) = (written.only_settings(), running.as_spec());
    // `files` and `filesFrom` are one list.
    for ((_, _, sources), (_, files, _)) in own.component_files().into_iter().zip(kept.component_files()) {
        files.take_if(|_| sources.is_some());
    }
    kept.network.strict_arp.take_if(|is_on| !*is_on && addons::announces(written, Some(running)));
    let mut whole = Spec { addons: written.addons.clone(), ..omitted::filled(&own, &kept) };
    // A copy has lost the password.
    whole.proxy.url = written.proxy.url.clone().or(whole.proxy.url);
    whole
}
