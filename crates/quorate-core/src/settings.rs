//! From what was written to the cluster's settings: a written field wins, an omitted one keeps what runs, and
//! defaults apply only at creation.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use crate::addons::AddonSettings;
use crate::cluster::{Settings, Tuning, Versions};
use crate::registry::Images;
use crate::registry::proxy::Proxy;
use crate::security::{ENCRYPTION_FLAG, Security};
use crate::spec::{KubeProxy, Plugin, Spec};
use crate::tuning::Supplied;
use crate::upkeep::Upkeep;
use crate::version::Version;
use crate::{families, releases};

const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);
/// The first release in which kube-proxy's nftables mode needs no feature gate.
pub const NFTABLES_SINCE: Version = Version::new(1, 31, 0);

pub fn resolve(spec: &Spec, running: Option<&Settings>) -> Settings {
    let base = running.cloned().unwrap_or_else(|| defaults(spec.kubernetes.version));
    let network = &spec.network;
    let (plugin, kube_proxy) = (network.plugin.unwrap_or(base.plugin), network.kube_proxy.unwrap_or(base.kube_proxy));
    let first_prefix = network.pods.filter(|_| running.is_none()).map(families::default_node_prefix);
    let endpoint = crate::endpoint::endpoint(spec.endpoint.as_ref(), &base);
    let tuning = crate::tuning::resolve(spec, base.tuning);
    let has_other_key = base.supplied.theirs.encrypts || tuning.api_server.args.contains_key(ENCRYPTION_FLAG);
    let extra_names = spec.endpoint.as_ref().and_then(|endpoint| endpoint.extra_names.as_ref());
    Settings {
        adopted_from: base.adopted_from,
        versions: Versions {
            kubernetes: spec.kubernetes.version.unwrap_or(base.versions.kubernetes),
            etcd: spec.etcd.version.unwrap_or(base.versions.etcd),
            dns: spec.dns.version.unwrap_or(base.versions.dns),
            containerd: spec.containerd.version.unwrap_or(base.versions.containerd),
            runc: spec.runc.version.unwrap_or(base.versions.runc),
            cni: spec.cni.version.unwrap_or(base.versions.cni),
        },
        pods: network.pods.unwrap_or(base.pods),
        node_prefix: network.node_prefix.or(first_prefix).unwrap_or(base.node_prefix),
        services: network.services.unwrap_or(base.services),
        secondary: families::secondary(network.secondary.as_ref(), base.secondary),
        images: Images::resolve(&spec.images, base.images),
        proxy: Proxy::resolve(&spec.proxy, base.proxy),
        host_policy: spec.host_policy.over(base.host_policy),
        plugin,
        kube_proxy,
        addons: AddonSettings::resolve(spec, plugin, kube_proxy, running),
        etcd_layout: base.etcd_layout,
        dns_domain: spec.dns.domain.as_deref().map_or(base.dns_domain, canonical_name),
        endpoint,
        virtual_ip: crate::endpoint::virtual_ip(spec.endpoint.as_ref(), base.virtual_ip.as_ref()),
        extra_names: extra_names.map_or(base.extra_names, |names| names.iter().map(|n| canonical_name(n)).collect()),
        security: Security::resolve(&spec.security, base.security, has_other_key),
        etcd_data_dir: crate::tuning::etcd_data_dir(&spec.etcd, base.etcd_data_dir),
        upkeep: Upkeep::resolve(spec, base.upkeep),
        supplied: Supplied { theirs: base.supplied.theirs, ..Supplied::written(spec) },
        tuning,
    }
}

/// A DNS name as certificates and resolvers compare it: in lower case, without the root's dot.
pub fn canonical_name(name: &str) -> String {
    let name = name.trim();
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

fn defaults(kubernetes: Option<Version>) -> Settings {
    let versions = releases::default_versions(kubernetes);
    Settings {
        adopted_from: None,
        versions,
        pods: IpNet::V4(PODS),
        node_prefix: 24,
        services: IpNet::V4(SERVICES),
        secondary: None,
        images: Images::default(),
        proxy: None,
        host_policy: Default::default(),
        plugin: Plugin::Direct,
        kube_proxy: if versions.kubernetes >= NFTABLES_SINCE { KubeProxy::Nftables } else { KubeProxy::Iptables },
        etcd_layout: Default::default(),
        addons: AddonSettings::default(),
        dns_domain: "cluster.local".to_owned(),
        endpoint: None,
        virtual_ip: None,
        extra_names: BTreeSet::new(),
        security: Security::AT_CREATION,
        etcd_data_dir: None,
        upkeep: Upkeep::AT_CREATION,
        supplied: Supplied::default(),
        tuning: Tuning::default(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(fields: Value) -> Spec {
        serde_json::from_value(fields).unwrap()
    }

    fn running() -> Settings {
        let written = json!({
            "kubernetes": {"version": "1.30.3"},
            "etcd": {"version": "3.5.16", "args": {"quota-backend-bytes": "1"}},
            "network": {"pods": "10.8.0.0/14", "nodePrefix": 25, "plugin": "none"},
            "endpoint": {"host": "API.example.org.", "port": 443, "extraNames": ["a.example.org"]},
            "apiServer": {"args": {"v": "2"}, "env": {"A": "b"}},
            "kubelet": {"config": {"maxPods": 50}},
        });
        resolve(&spec(written), None)
    }

    #[test]
    fn a_new_cluster_gets_defaults_that_suit_its_kubernetes() {
        let settings = resolve(&Spec::default(), None);
        assert_eq!(settings.pods.to_string(), "10.244.0.0/16");
        assert_eq!(settings.services.to_string(), "10.96.0.0/12");
        assert_eq!((settings.kube_proxy, settings.endpoint), (KubeProxy::Nftables, None));
        assert_eq!(running().kube_proxy, KubeProxy::Iptables);
        assert_eq!(running().endpoint.unwrap().authority(), "api.example.org:443");
    }

    #[test]
    fn omitted_fields_keep_what_runs() {
        assert_eq!(resolve(&Spec::default(), Some(&running())), running());
        assert_eq!(resolve(&spec(json!({"endpoint": {}})), Some(&running())), running());
    }

    #[test]
    fn a_new_kubernetes_moves_nothing_else() {
        let mut expected = running();
        expected.versions.kubernetes = Version::new(1, 31, 4);
        assert_eq!(resolve(&spec(json!({"kubernetes": {"version": "1.31.4"}})), Some(&running())), expected);
    }

    #[test]
    fn an_empty_map_or_list_clears_only_itself() {
        let written = spec(json!({"apiServer": {"args": {}}, "endpoint": {"extraNames": []}}));
        let mut expected = running();
        expected.tuning.api_server.args.clear();
        expected.extra_names.clear();
        assert_eq!(resolve(&written, Some(&running())), expected);
    }
}
