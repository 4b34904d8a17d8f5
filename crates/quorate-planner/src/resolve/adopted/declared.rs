//! The labels, taints and kubelet settings that go into a host's entry of the cluster file.

use quorate_model::base::NodeName;
use quorate_model::base::json::items;
use quorate_model::cluster::Declared;
use quorate_model::observed::{Adoption, Node, Verdict};
use quorate_model::spec::Taint;
use serde_json::Value;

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
    if let Some(Node(node)) = node {
        let labels = node["metadata"]["labels"].as_object().into_iter().flatten().filter(|(key, _)| is_operators(key));
        declared.labels.extend(labels.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))));
        let taints = items(&node["spec"]["taints"]).iter().filter_map(taint).filter(|taint| is_operators(&taint.key));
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

/// Without the time at which it was added.
fn taint(live: &Value) -> Option<Taint> {
    let (key, effect) = (live["key"].as_str()?.to_owned(), serde_json::from_value(live["effect"].clone()).ok()?);
    Some(Taint { key, value: live["value"].as_str().map(str::to_owned), effect })
}
