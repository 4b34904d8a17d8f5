//! What kubespray sets by itself, so that only the user's changes are reported.

use std::collections::HashMap;
use std::sync::LazyLock;

use aws_lc_rs::digest;
use serde_json::Value as Json;

use crate::error::Place;
use crate::value::{Entry, Layer, Raw, Source, truth};

/// A line for each name that kubespray reads, with a digest of each value that its roles or samples give it.
/// `examples/defaults.rs` writes it.
static KNOWN: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    let lines = include_str!("../data/defaults.txt").lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_once(' ').unwrap_or((line, ""))).collect()
});

/// The defaults that shape a cluster, and those that people's templates refer to.
const VALUES: [(&str, &str); 27] = [
    ("bin_dir", "/usr/local/bin"),
    ("cluster_name", "cluster.local"),
    ("container_manager", "containerd"),
    ("gcr_image_repo", "gcr.io"),
    ("credentials_dir", "{{ inventory_dir }}/credentials"),
    ("dns_domain", "{{ cluster_name }}"),
    ("dns_mode", "coredns"),
    ("enable_nodelocaldns", "True"),
    ("etcd_data_dir", "/var/lib/etcd"),
    ("etcd_deployment_type", "host"),
    ("kube_apiserver_port", "6443"),
    ("kube_cert_dir", "{{ kube_config_dir }}/ssl"),
    ("kube_config_dir", "/etc/kubernetes"),
    ("kube_manifest_dir", "{{ kube_config_dir }}/manifests"),
    ("kube_network_node_prefix", "24"),
    ("kube_network_node_prefix_ipv6", "120"),
    ("kube_network_plugin", "calico"),
    ("kube_owner", "kube"),
    ("kube_pods_subnet", "10.233.64.0/18"),
    ("kube_pods_subnet_ipv6", "fd85:ee78:d8a6:8607::1:0000/112"),
    ("kube_pods_subnets", "{{ kube_pods_subnet }}"),
    ("kube_proxy_mode", "ipvs"),
    ("kube_service_addresses", "10.233.0.0/18"),
    ("kube_service_addresses_ipv6", "fd85:ee78:d8a6:8607::1000/116"),
    ("kube_service_subnets", "{{ kube_service_addresses }}"),
    ("local_release_dir", "/tmp/releases"),
    ("nodelocaldns_ip", "169.254.25.10"),
];

pub static ROLE_DEFAULTS: LazyLock<Layer> = LazyLock::new(|| {
    let source = Source { place: Place::file("kubespray's default"), encrypted: false };
    let mut layer = Layer::default();
    for (name, text) in VALUES {
        let value = crate::python::literal(text).unwrap_or_else(|| Raw::Text(text.to_owned()));
        layer.set(source.variable(Entry { key: name.to_owned(), line: 0, value }));
    }
    layer
});

pub fn is_known(name: &str) -> bool {
    KNOWN.contains_key(name)
}

pub fn has_default(name: &str) -> bool {
    KNOWN.get(name).is_some_and(|digests| !digests.is_empty())
}

pub fn is_default(name: &str, value: &Raw) -> bool {
    has_default(name) && {
        let digest = digest(&value.to_json());
        KNOWN.get(name).is_some_and(|digests| digests.split(' ').any(|known| known == digest))
    }
}

/// The default of a variable that is on, or off, in every release.
pub fn switch(name: &str) -> Option<bool> {
    KNOWN.get(name)?.parse().ok()
}

/// The same for values that differ only in quoting or spacing. Switches are spelt out.
pub fn digest(value: &Json) -> String {
    match canonical(value) {
        text if text == "true" || text == "false" => text,
        text => hex::encode(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..4]),
    }
}

fn canonical(value: &Json) -> String {
    let joined = |parts: Vec<String>| parts.join(",");
    match value {
        Json::Null => String::new(),
        Json::String(text) => match truth(value).filter(|_| text.trim().len() > 1) {
            Some(switch) => switch.to_string(),
            None => text.split_whitespace().collect(),
        },
        Json::Array(items) => format!("[{}]", joined(items.iter().map(canonical).collect())),
        Json::Object(map) => {
            let mut entries: Vec<_> = map.iter().map(|(key, value)| format!("{key}:{}", canonical(value))).collect();
            entries.sort();
            format!("{{{}}}", joined(entries))
        }
        Json::Bool(_) | Json::Number(_) => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_written_here_are_the_ones_that_kubespray_has() {
        // These two are derived, in kubespray from both address families.
        let derived = ["kube_pods_subnets", "kube_service_subnets"];
        for variable in ROLE_DEFAULTS.definitions().filter(|variable| !derived.contains(&variable.name.as_str())) {
            assert!(is_default(&variable.name, &variable.value), "{}", variable.name);
        }
        assert!(!is_default("kube_proxy_mode", &Raw::Text("iptables".into())));
    }
}
