//! The parts of a Node object that Quorate reads and owns.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::objects::{Condition, Labels, Node, NodeTaint, condition, holds};
use crate::base::NodeName;
use crate::cluster::{CONTROL_PLANE, Declared, Omitted};
use crate::spec::Taint;

/// The labels and taints that `cluster.yaml` gave the Node. Only these are ever taken away again.
const DECLARED: &str = "quorate/declared";
/// That annotation's digest. A kubelet may write its Node's annotations, and no label with this prefix.
const SEAL: &str = "node-restriction.kubernetes.io/quorate-declared";
/// Marks a cordon as Quorate's own. Its value is a [`Cordon`].
pub const CORDONED: &str = "quorate/cordoned";
/// The annotation from which kubeadm learns a node's container runtime.
pub const CRI_SOCKET: &str = "kubeadm.alpha.kubernetes.io/cri-socket";
pub const WORKER_LABEL: &str = "node-role.kubernetes.io/worker";
pub const NOT_BALANCED_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Why Quorate has cordoned a node, which says what may uncordon it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cordon {
    /// For an upgrade or a removal. Any `apply` uncordons it.
    Drained,
    /// The operator's command may have run halfway, so only a reboot that succeeds uncordons it.
    Reboot,
    /// By `quorate drain`. Only `quorate uncordon` ends it.
    Asked,
}

/// What a Node should carry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub declared: Declared,
    pub omitted: Omitted,
}

impl Node {
    pub fn path(name: &NodeName) -> String {
        format!("/api/v1/nodes/{name}")
    }

    pub fn name(&self) -> Option<NodeName> {
        self.metadata.name.parse().ok()
    }

    fn ready_condition(&self) -> Option<&Condition> {
        condition(&self.status.conditions, "Ready")
    }

    /// Whether its kubelet has stopped reporting.
    pub fn is_lost(&self) -> bool {
        self.ready_condition().is_some_and(|ready| ready.status == "Unknown")
    }

    /// The kubelet has no reason code for this.
    pub fn lacks_pod_network(&self) -> bool {
        self.why_not_ready().contains("cni plugin")
    }

    pub fn is_ready(&self) -> bool {
        holds(&self.status.conditions, "Ready")
    }

    pub fn why_not_ready(&self) -> &str {
        self.ready_condition().and_then(|condition| condition.message.as_deref()).unwrap_or("no status yet")
    }

    /// When the kubelet last reported, which it does on every start.
    pub fn heartbeat(&self) -> Option<&str> {
        self.ready_condition()?.last_heartbeat_time.as_deref()
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.addresses().next()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.status.addresses.iter().filter(|own| own.r#type == "InternalIP").filter_map(|own| own.address.parse().ok())
    }

    pub fn kubelet_version(&self) -> Option<&str> {
        self.status.node_info.kubelet_version.as_deref()
    }

    /// `None` unless it is cordoned, and by Quorate.
    pub fn own_cordon(&self) -> Option<Cordon> {
        Cordon::deserialize(json!(self.metadata.annotation(CORDONED))).ok().filter(|_| self.is_cordoned())
    }

    /// No kubelet may give its Node this label.
    pub fn is_control_plane(&self) -> bool {
        self.metadata.labels.contains_key(CONTROL_PLANE)
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable
    }

    fn annotated(&self) -> Declared {
        self.metadata.annotation(DECLARED).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Without its seal, the annotation may be the kubelet's work. It then gains the Node no label and costs it no taint.
    pub fn declared(&self) -> Declared {
        let (mut declared, labels) = (self.annotated(), &self.metadata.labels);
        if labels.get(SEAL) != seal(&declared).as_ref() {
            declared.labels.retain(|key, value| labels.get(key) == Some(value));
            declared.taints.clear();
        }
        declared
    }

    /// The keys of the taints that stay, though the annotation gives them as Quorate's and `marks` lacks them.
    pub fn unproven_taints(&self, marks: &Marks) -> Vec<String> {
        let (proven, live) = (self.declared().taints, &self.spec.taints);
        let stays = |taint: &Taint| {
            let is_known = proven.iter().chain(&marks.taints).any(|known| known.key == taint.key);
            !is_known && live.iter().any(|live| live.key == taint.key)
        };
        self.annotated().taints.into_iter().filter(stays).map(|taint| taint.key).collect()
    }

    /// The merge patch that gives the Node its marks and leaves those of others; `None` if it has them.
    pub fn patch_for(&self, marks: &Marks) -> Option<Value> {
        let (metadata, before) = (&self.metadata, self.declared());
        let marks = &marks.keeping(&before);
        let mut labels = differing(&metadata.labels, &marks.labels);
        // A control plane that becomes a worker too goes from Quorate's own exclusion to none.
        let was_dedicated = metadata.label(WORKER_LABEL).is_none() && metadata.label(NOT_BALANCED_LABEL).is_some();
        let outgrown =
            (was_dedicated && marks.labels.contains_key(WORKER_LABEL)).then(|| NOT_BALANCED_LABEL.to_owned());
        // A restore may have brought it back to a host that has joined again as a worker.
        let former = self.is_control_plane().then(|| CONTROL_PLANE.to_owned());
        let runtimes = metadata.labels.keys().filter(|key| key.starts_with(crate::cluster::extras::RUNTIME_LABEL));
        let dropped = before
            .labels
            .keys()
            .chain(runtimes)
            .chain(&outgrown)
            .chain(&former)
            .filter(|key| !marks.labels.contains_key(*key));
        labels.extend(dropped.map(|key| (key.clone(), Value::Null)));

        let mut annotations = differing(&metadata.annotations, &marks.annotations);
        if self.annotated() != marks.declared {
            annotations.insert(DECLARED.to_owned(), json!(marks.declared).to_string().into());
        }
        if metadata.label(SEAL) != seal(&marks.declared).as_deref() {
            labels.insert(SEAL.to_owned(), seal(&marks.declared).into());
        }
        // Someone has uncordoned it, and a later cordon is theirs.
        if !self.is_cordoned() && metadata.annotation(CORDONED).is_some() {
            annotations.insert(CORDONED.to_owned(), Value::Null);
        }
        let mut spec = Map::new();
        let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        if let Some(taints) = self.taints_for(marks, &before) {
            spec.insert("taints".to_owned(), taints.into());
            // The list is replaced whole, and controllers change it too.
            patch["metadata"]["resourceVersion"] = json!(metadata.resource_version);
        }
        let unchanged = labels.is_empty() && annotations.is_empty() && spec.is_empty();
        patch["spec"] = spec.into();
        (!unchanged).then_some(patch)
    }

    fn taints_for(&self, marks: &Marks, before: &Declared) -> Option<Vec<Value>> {
        let same_slot = |taint: &Taint, live: &NodeTaint| (&live.key, live.effect) == (&taint.key, taint.effect);
        let is_ours = |live: &NodeTaint| {
            live.key == CONTROL_PLANE || marks.taints.iter().chain(&before.taints).any(|t| same_slot(t, live))
        };
        let (ours, others): (Vec<_>, Vec<_>) = self.spec.taints.iter().partition(|live| is_ours(live));
        let is_there = |taint: &Taint| {
            let value = taint.value.as_deref().unwrap_or_default();
            ours.iter().any(|live| same_slot(taint, live) && live.value.as_deref().unwrap_or_default() == value)
        };
        let right = ours.len() == marks.taints.len() && marks.taints.iter().all(is_there);
        (!right).then(|| {
            others.into_iter().map(|other| json!(other)).chain(marks.taints.iter().map(|taint| json!(taint))).collect()
        })
    }
}

impl Marks {
    /// With what the file leaves out as it is `declared`. The plan may have been made with the API down.
    fn keeping(&self, declared: &Declared) -> Self {
        let mut marks = self.clone();
        if self.omitted.labels && self.declared.labels.is_empty() {
            marks.labels.extend(declared.labels.clone());
            marks.declared.labels.clone_from(&declared.labels);
        }
        if self.omitted.taints && self.declared.taints.is_empty() {
            marks.taints.extend(declared.taints.iter().filter(|taint| taint.key != CONTROL_PLANE).cloned());
            marks.declared.taints.clone_from(&declared.taints);
        }
        marks
    }
}

/// `None` where there is nothing to prove.
fn seal(declared: &Declared) -> Option<String> {
    let digest = Sha256::digest(json!([declared.labels, declared.taints]).to_string());
    (!declared.labels.is_empty() || !declared.taints.is_empty()).then(|| hex::encode(&digest[..16]))
}

fn differing(live: &Labels, wanted: &Labels) -> Map<String, Value> {
    let changed = wanted.iter().filter(|(key, value)| live.get(*key) != Some(value));
    changed.map(|(key, value)| (key.clone(), value.as_str().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::TaintEffect;

    fn marked_node() -> Node {
        let declared = r#"{"labels":{"zone":"a"},"taints":[{"key":"gpu","effect":"NoSchedule"}]}"#;
        let sealed = seal(&serde_json::from_str(declared).unwrap());
        crate::testing::object::<Node>(json!({
            "metadata": {"resourceVersion": "7", "labels": {"zone": "a", "theirs": "x", SEAL: sealed}, "annotations": {DECLARED: declared}},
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
        assert_eq!(patch["metadata"]["labels"], json!({"zone": null, SEAL: null}));
        assert_eq!(patch["spec"]["taints"], json!([{"key": "theirs", "effect": "NoExecute"}]));
        assert_eq!(patch["metadata"]["resourceVersion"], "7");
    }

    #[test]
    fn an_annotation_that_a_kubelet_forged_gains_no_label_and_costs_no_taint() {
        let mut node = marked_node();
        let forged = r#"{"labels":{"admin":"yes"},"taints":[{"key":"theirs","effect":"NoExecute"}]}"#;
        node.metadata.annotations.insert(DECLARED.into(), forged.into());
        assert_eq!(node.declared(), Declared::default());
        assert_eq!(node.patch_for(&Marks::default()).unwrap()["spec"], json!({}));
    }

    #[test]
    fn no_patch_of_marks_uncordons() {
        let ours = crate::testing::object::<Node>(
            json!({"metadata": {"annotations": {CORDONED: "drained"}}, "spec": {"unschedulable": true}}),
        );
        assert_eq!((ours.own_cordon(), ours.patch_for(&Marks::default())), (Some(Cordon::Drained), None));
    }
}
