//! What a host's Node object carries.

use quorate_model::cluster::extras::RUNTIME_LABEL;
use quorate_model::cluster::pod_network::LINK_ANNOTATION;
use quorate_model::cluster::pod_network::TUNNEL_ANNOTATION;
use std::collections::BTreeMap;

use quorate_model::base::Role;
use quorate_model::cluster::addons::hosts::pools;
use quorate_model::cluster::addons::metallb;
use quorate_model::cluster::{CONTROL_PLANE, Cluster, Host};
use quorate_model::observed::facts::is_on;
use quorate_model::observed::{CRI_SOCKET, NOT_BALANCED_LABEL, Observation, WORKER_LABEL};
use quorate_model::spec::{Taint, TaintEffect};

use super::kubelet::runtime_endpoint;

fn is_dedicated_control_plane(host: &Host) -> bool {
    host.has(Role::ControlPlane) && !host.has(Role::Worker)
}

pub fn node_labels(host: &Host) -> BTreeMap<String, String> {
    let marks = [
        (CONTROL_PLANE, host.has(Role::ControlPlane)),
        (WORKER_LABEL, host.has(Role::Worker)),
        (NOT_BALANCED_LABEL, is_dedicated_control_plane(host)),
    ];
    let own = marks.into_iter().filter(|(_, applies)| *applies).map(|(key, _)| (key.to_owned(), String::new()));
    own.chain(host.labels.clone()).collect()
}

pub fn node_taints(host: &Host) -> Vec<Taint> {
    let own = Taint { key: CONTROL_PLANE.into(), value: None, effect: TaintEffect::NoSchedule };
    let own = is_dedicated_control_plane(host).then_some(own);
    // The API refuses two taints with one key and effect, and drops an empty value.
    let taints = own.into_iter().chain(host.taints.iter().cloned()).map(|taint| {
        let taint = Taint { value: taint.value.filter(|value| !value.is_empty()), ..taint };
        ((taint.key.clone(), taint.effect), taint)
    });
    taints.collect::<BTreeMap<_, _>>().into_values().collect()
}

pub fn node_annotations(cluster: &Cluster) -> BTreeMap<String, String> {
    // Later releases of kubeadm read the kubelet's instance-config.yaml instead.
    let wanted = cluster.settings.versions.kubernetes.minor < 34;
    wanted.then(|| (CRI_SOCKET.to_owned(), runtime_endpoint())).into_iter().collect()
}

pub fn pool_labels(cluster: &Cluster, observed: &Observation, host: &Host) -> BTreeMap<String, String> {
    let asked = cluster.settings.addons.builtins().filter_map(|(builtin, _)| builtin.about().node_label);
    let mut labels = BTreeMap::from_iter(asked.map(|label| (label.to_owned(), true.to_string())));
    let runtimes = cluster.settings.extras_for(host).runtimes.into_keys();
    labels.extend(runtimes.map(|name| (format!("{RUNTIME_LABEL}{name}"), true.to_string())));
    // MetalLB would elect any node to answer for an address, even one that never hears the question.
    for (name, pool) in pools(cluster).filter(|(_, pool)| pool.on_layer2()) {
        let hears = |host: &Host| {
            observed.facts.get(&host.name).is_some_and(|facts| metallb::spans(&pool).any(|span| is_on(facts, span)))
        };
        labels.insert(metallb::pool_label(name), (hears(host) || !cluster.nodes().any(hears)).to_string());
    }
    labels
}

pub fn pod_network_annotations(host: &Host) -> Vec<(String, String)> {
    let Some(link) = host.pod_link else { return Vec::new() };
    let tunnel = host.addresses.nat.then(|| (TUNNEL_ANNOTATION.to_owned(), host.addresses.advertise.to_string()));
    [(LINK_ANNOTATION.to_owned(), link.to_string())].into_iter().chain(tunnel).collect()
}
