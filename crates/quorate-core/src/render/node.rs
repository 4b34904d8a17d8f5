//! What a host's Node object carries.

use std::collections::BTreeMap;

use super::kubelet::runtime_endpoint;
use crate::cluster::{Cluster, Host};
use crate::names::Role;
use crate::node::{CONTROL_PLANE, CRI_SOCKET, NOT_BALANCED_LABEL, WORKER_LABEL};
use crate::spec::{Taint, TaintEffect};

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
