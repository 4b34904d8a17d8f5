//! The parts of a Node object that Quorate reads and owns.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::names::NodeName;
use crate::spec::Taint;

/// The labels and taints that `cluster.yaml` gave the Node. Only these are ever taken away again.
const DECLARED: &str = "quorate/declared";
/// Marks a cordon as Quorate's own, which it may undo.
pub const CORDONED: &str = "quorate/cordoned";
/// A label and a taint.
pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// The annotation from which kubeadm learns a node's container runtime.
pub const CRI_SOCKET: &str = "kubeadm.alpha.kubernetes.io/cri-socket";
pub const WORKER_LABEL: &str = "node-role.kubernetes.io/worker";
pub const NOT_BALANCED_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Declared {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The host's own kubelet settings. The Node gets them only once its kubelet runs with them.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub kubelet: Map<String, Value>,
}

/// What a Node should carry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub declared: Declared,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node(pub Value);

impl Node {
    pub fn path(name: &NodeName) -> String {
        format!("/api/v1/nodes/{name}")
    }

    pub fn name(&self) -> Option<NodeName> {
        self.0["metadata"]["name"].as_str()?.parse().ok()
    }

    fn ready_condition(&self) -> Option<&Value> {
        Some(crate::json::condition(&self.0, "Ready")).filter(|ready| !ready.is_null())
    }

    pub fn is_ready(&self) -> bool {
        self.ready_condition().is_some_and(|condition| condition["status"] == "True")
    }

    pub fn why_not_ready(&self) -> &str {
        self.ready_condition().and_then(|condition| condition["message"].as_str()).unwrap_or("no status yet")
    }

    /// When the kubelet last reported, which it does on every start.
    pub fn heartbeat(&self) -> Option<&str> {
        self.ready_condition()?["lastHeartbeatTime"].as_str()
    }

    pub fn address(&self) -> Option<IpAddr> {
        let addresses = self.0["status"]["addresses"].as_array()?;
        addresses.iter().find(|entry| entry["type"] == "InternalIP")?["address"].as_str()?.parse().ok()
    }

    pub fn kubelet_version(&self) -> Option<&str> {
        self.0["status"]["nodeInfo"]["kubeletVersion"].as_str()
    }

    pub fn has_our_cordon(&self) -> bool {
        !self.0["metadata"]["annotations"][CORDONED].is_null()
    }

    pub fn is_cordoned(&self) -> bool {
        self.0["spec"]["unschedulable"] == true
    }

    pub fn declared(&self) -> Declared {
        let annotation = self.0["metadata"]["annotations"][DECLARED].as_str();
        annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// The merge patch that gives the Node its marks and leaves those of others; `None` if it has them.
    pub fn patch_for(&self, marks: &Marks) -> Option<Value> {
        let (metadata, before) = (&self.0["metadata"], self.declared());
        let mut labels = differing(&metadata["labels"], &marks.labels);
        // A control plane that becomes a worker too goes from Quorate's own exclusion to none.
        let was_dedicated =
            metadata["labels"].get(WORKER_LABEL).is_none() && metadata["labels"].get(NOT_BALANCED_LABEL).is_some();
        let outgrown =
            (was_dedicated && marks.labels.contains_key(WORKER_LABEL)).then(|| NOT_BALANCED_LABEL.to_owned());
        let dropped = before.labels.keys().chain(&outgrown).filter(|key| !marks.labels.contains_key(*key));
        labels.extend(dropped.map(|key| (key.clone(), Value::Null)));

        let mut annotations = differing(&metadata["annotations"], &marks.annotations);
        if before != marks.declared {
            annotations.insert(DECLARED.to_owned(), json!(marks.declared).to_string().into());
        }
        let mut spec = Map::new();
        if self.has_our_cordon() {
            annotations.insert(CORDONED.to_owned(), Value::Null);
            spec.insert("unschedulable".to_owned(), Value::Null);
        }
        let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        if let Some(taints) = self.taints_for(marks, &before) {
            spec.insert("taints".to_owned(), taints.into());
            // The list is replaced whole, and controllers change it too.
            patch["metadata"]["resourceVersion"] = metadata["resourceVersion"].clone();
        }
        let unchanged = labels.is_empty() && annotations.is_empty() && spec.is_empty();
        patch["spec"] = spec.into();
        (!unchanged).then_some(patch)
    }

    fn taints_for(&self, marks: &Marks, before: &Declared) -> Option<Vec<Value>> {
        let live = self.0["spec"]["taints"].as_array().map(Vec::as_slice).unwrap_or_default();
        let same_slot = |taint: &Taint, live: &Value| live["key"] == taint.key && live["effect"] == json!(taint.effect);
        let is_ours = |live: &Value| {
            live["key"] == CONTROL_PLANE || marks.taints.iter().chain(&before.taints).any(|t| same_slot(t, live))
        };
        let (ours, others): (Vec<&Value>, Vec<&Value>) = live.iter().partition(|live| is_ours(live));
        let is_there = |taint: &Taint| {
            let value = taint.value.as_deref().unwrap_or_default();
            ours.iter().any(|live| same_slot(taint, live) && live["value"].as_str().unwrap_or_default() == value)
        };
        let right = ours.len() == marks.taints.len() && marks.taints.iter().all(is_there);
        (!right).then(|| others.into_iter().cloned().chain(marks.taints.iter().map(|taint| json!(taint))).collect())
    }
}

fn differing(live: &Value, wanted: &BTreeMap<String, String>) -> Map<String, Value> {
    let changed = wanted.iter().filter(|(key, value)| live[key.as_str()] != **value);
    changed.map(|(key, value)| (key.clone(), value.as_str().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::TaintEffect;

    fn marked_node() -> Node {
        let declared = r#"{"labels":{"zone":"a"},"taints":[{"key":"gpu","effect":"NoSchedule"}]}"#;
        Node(json!({
            "metadata": {"resourceVersion": "7", "labels": {"zone": "a", "theirs": "x"}, "annotations": {DECLARED: declared}},
            "spec": {"taints": [{"key": "theirs", "effect": "NoExecute"}, {"key": "gpu", "effect": "NoSchedule"}]},
        }))
    }

    #[test]
    fn a_node_with_its_marks_needs_no_patch() {
        let labels = BTreeMap::from([("zone".to_owned(), "a".to_owned())]);
        let taints = vec![Taint { key: "gpu".into(), value: None, effect: TaintEffect::NoSchedule }];
        let declared = Declared { labels: labels.clone(), taints: taints.clone(), ..Declared::default() };
        assert_eq!(marked_node().patch_for(&Marks { labels, taints, declared, ..Marks::default() }), None);
    }

    #[test]
    fn only_declared_marks_are_taken_away() {
        let patch = marked_node().patch_for(&Marks::default()).unwrap();
        assert_eq!(patch["metadata"]["labels"], json!({"zone": null}));
        assert_eq!(patch["spec"]["taints"], json!([{"key": "theirs", "effect": "NoExecute"}]));
        assert_eq!(patch["metadata"]["resourceVersion"], "7");
    }

    #[test]
    fn only_quorates_own_cordon_is_undone() {
        let theirs = Node(json!({"metadata": {}, "spec": {"unschedulable": true}}));
        assert_eq!(theirs.patch_for(&Marks::default()), None);
        let ours = Node(json!({"metadata": {"annotations": {CORDONED: "remove"}}, "spec": {"unschedulable": true}}));
        assert_eq!(ours.patch_for(&Marks::default()).unwrap()["spec"], json!({"unschedulable": null}));
    }
}
