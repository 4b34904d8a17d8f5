//! What a drain does to the pods of a node, and what holds it up.

use serde_json::Value;

use crate::base::NodeName;
use crate::base::json::{condition, items, text};

pub const BUDGETS: &str = "/apis/policy/v1/poddisruptionbudgets";
/// A pod that is not ready after this many seconds no longer counts as starting.
pub const LONGEST_START: i64 = 3600;

pub fn pods_on(node: &NodeName) -> String {
    format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")
}

#[derive(Clone, Debug)]
pub struct Pod(pub Value);

impl Pod {
    pub fn uid(&self) -> &str {
        text(&self.0["metadata"]["uid"])
    }

    pub fn namespace(&self) -> &str {
        text(&self.0["metadata"]["namespace"])
    }

    pub fn name(&self) -> &str {
        text(&self.0["metadata"]["name"])
    }

    pub fn is_ending(&self) -> bool {
        self.0["metadata"]["deletionTimestamp"].is_string()
    }

    pub fn grace_seconds(&self) -> u64 {
        self.0["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(0)
    }

    fn is_finished(&self) -> bool {
        matches!(text(&self.0["status"]["phase"]), "Succeeded" | "Failed")
    }

    fn controller(&self) -> Option<&str> {
        let owners = items(&self.0["metadata"]["ownerReferences"]);
        owners.iter().find(|owner| owner["controller"] == true).map(|owner| text(&owner["kind"]))
    }

    /// Static pods and those of DaemonSets belong to the node, and go with it.
    pub fn must_leave(&self) -> bool {
        let is_static = self.0["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string();
        !self.is_finished() && !is_static && self.controller() != Some("DaemonSet")
    }

    /// Whether evicting it is the end of it.
    pub fn is_unmanaged(&self) -> bool {
        let is_doctors = self.0["metadata"]["labels"].get(LABEL).is_some();
        self.controller().is_none() && !self.is_ending() && !is_doctors
    }

    pub fn has_empty_dir(&self) -> bool {
        items(&self.0["spec"]["volumes"]).iter().any(|volume| volume.get("emptyDir").is_some())
    }

    /// Whether it has a node and is on its way to being ready, at `age` seconds.
    pub fn is_starting(&self, age: i64) -> bool {
        let status = &self.0["status"];
        let mut containers = items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
        let is_stuck = |container: &Value| {
            !matches!(text(&container["state"]["waiting"]["reason"]), "" | "ContainerCreating" | "PodInitializing")
                || container["restartCount"].as_u64() > Some(2)
        };
        age < LONGEST_START
            && self.0["spec"]["nodeName"].is_string()
            && condition(&self.0, "Ready")["status"] != "True"
            && !self.is_finished()
            && !self.is_ending()
            && !containers.any(is_stuck)
    }

    /// Whether this PodDisruptionBudget counts it.
    pub fn is_under(&self, budget: &Value) -> bool {
        let (selector, labels) = (&budget["spec"]["selector"], &self.0["metadata"]["labels"]);
        let holds = |term: &Value| {
            let own = &labels[text(&term["key"])];
            match text(&term["operator"]) {
                "In" => items(&term["values"]).contains(own),
                "NotIn" => !items(&term["values"]).contains(own),
                "Exists" => !own.is_null(),
                _ => own.is_null(),
            }
        };
        budget["metadata"]["namespace"] == self.namespace()
            && selector.is_object()
            && selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
            && items(&selector["matchExpressions"]).iter().all(holds)
    }
}

impl std::fmt::Display for Pod {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name())
    }
}

/// Its value is the run's identifier.
pub const LABEL: &str = "quorate/doctor";
