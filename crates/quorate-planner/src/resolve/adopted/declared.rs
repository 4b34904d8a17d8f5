//! The labels, taints and kubelet settings that go into a host's entry of the cluster file.

use quorate_model::base::NodeName;
use quorate_model::cluster::Declared;
use quorate_model::observed::{Adoption, Node, Verdict};

use super::running::is_unset;

/// In the report, it comes before each of the kubelet's fields that is carried host by host.
pub const PER_HOST: &str = "hosts[].kubelet.config.";

/// A key with a domain is most often a controller's, and the file would pin its value.
fn is_operators(key: &str) -> bool {
    match key.split_once('/') {
        Some(("node-role.kubernetes.io", role)) => !["control-plane", "master", "worker"].contains(&role),
        Some((domain, _)) => ["topology.kubernetes.io", "node-restriction.kubernetes.io"].contains(&domain),
        None => !key.ends_with("ClusterAutoscaler"),
    }
}

pub fn of(adoption: &Adoption, name: &NodeName, node: Option<&Node>) -> Declared {
    let mut declared = node.map(Node::declared).unwrap_or_default();
    if let Some(node) = node {
        declared.labels.extend(node.metadata.labels.clone().into_iter().filter(|(key, _)| is_operators(key)));
        let taints = node.spec.taints.iter().map(|taint| taint.as_written()).filter(|taint| is_operators(&taint.key));
        for taint in taints {
            declared.taints.retain(|other| (&other.key, other.effect) != (&taint.key, taint.effect));
            declared.taints.push(taint);
        }
    }
    let Some(kubelet) = adoption.hosts.get(name).and_then(|found| found.installation.kubelet.as_ref()) else {
        return declared;
    };
    let carried = adoption.report.iter().filter(|setting| setting.verdict == Verdict::Carried);
    let fields = carried.filter_map(|setting| kubelet.config.get_key_value(setting.name.strip_prefix(PER_HOST)?));
    declared.kubelet.extend(fields.filter(|(_, value)| !is_unset(value)).map(|(key, it)| (key.clone(), it.clone())));
    declared
}
