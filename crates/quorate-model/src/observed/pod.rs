//! What a drain does to the pods of a node, and what holds it up.

use super::objects::{Budget, Condition, Container, Pod, Requirement, condition, holds, words};
use super::objects::{PodSpec, Volume};
use crate::base::NodeName;

pub const BUDGETS: &str = "/apis/policy/v1/poddisruptionbudgets";
/// A pod that is not ready after this many seconds no longer counts as starting.
pub const LONGEST_START: i64 = 3600;

pub fn pods_on(node: &NodeName) -> String {
    format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")
}

/// On the pods that a rotation has restarted, in seconds since 1970.
pub const RESTARTED_AT: &str = "quorate/restartedAt";

impl PodSpec {
    /// With its token, or by a volume of its own.
    pub fn mounts_ca(&self) -> bool {
        let is_ca = |map: &serde_json::Value| map["name"] == "kube-root-ca.crt";
        let has_ca = |volume: &Volume| {
            let mut sources = volume.projected["sources"].as_array().into_iter().flatten();
            is_ca(&volume.config_map) || sources.any(|source| is_ca(&source["configMap"]))
        };
        self.automount_service_account_token != Some(false) || self.volumes.iter().any(has_ca)
    }
}

impl Pod {
    pub fn uid(&self) -> &str {
        &self.metadata.uid
    }

    pub fn is_ending(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_finished(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    pub fn is_ready(&self) -> bool {
        holds(&self.status.conditions, "Ready")
    }

    pub fn is_static(&self) -> bool {
        self.metadata.annotation("kubernetes.io/config.mirror").is_some()
    }

    pub fn node(&self) -> Option<NodeName> {
        self.spec.node_name.as_ref()?.parse().ok()
    }

    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses)
    }

    pub fn restarts(&self) -> u64 {
        self.containers().map(|container| container.restart_count).max().unwrap_or(0)
    }

    pub fn unscheduled(&self) -> Option<&Condition> {
        condition(&self.status.conditions, "PodScheduled").filter(|scheduled| scheduled.status == "False")
    }

    /// Why it does not run, in Kubernetes' words.
    pub fn trouble(&self) -> Option<String> {
        let state = self.containers().find(|container| !container.ready).map(|container| &container.state);
        let stopped = state.and_then(|state| state.waiting.as_ref().or(state.terminated.as_ref()));
        self.unscheduled()
            .map(|why| words(&why.reason, &why.message))
            .or(stopped.map(|why| words(&why.reason, &why.message)))
    }

    fn controller(&self) -> Option<&str> {
        self.metadata.owner_references.iter().find(|owner| owner.controller).map(|owner| owner.kind.as_str())
    }

    /// Static pods and those of DaemonSets belong to the node, and go with it.
    pub fn must_leave(&self) -> bool {
        !self.is_finished() && !self.is_static() && self.controller() != Some("DaemonSet")
    }

    /// Whether evicting it is the end of it.
    pub fn is_unmanaged(&self) -> bool {
        self.controller().is_none() && !self.is_ending() && self.metadata.label(LABEL).is_none()
    }

    pub fn has_empty_dir(&self) -> bool {
        self.spec.volumes.iter().any(|volume| volume.empty_dir.is_some())
    }

    /// Whether it has a node and is on its way to being ready, at `age` seconds.
    pub fn is_starting(&self, age: i64) -> bool {
        let is_stuck = |own: &Container| {
            !matches!(own.waits_for(), "" | "ContainerCreating" | "PodInitializing") || own.restart_count > 2
        };
        let is_over = self.is_ready() || self.is_finished() || self.is_ending();
        age < LONGEST_START && self.spec.node_name.is_some() && !is_over && !self.containers().any(is_stuck)
    }

    /// Whether this PodDisruptionBudget counts it.
    pub fn is_under(&self, budget: &Budget) -> bool {
        let (Some(selector), labels) = (&budget.spec.selector, &self.metadata.labels) else { return false };
        let holds = |Requirement { key, operator, values }: &Requirement| match operator.as_str() {
            "In" => labels.get(key).is_some_and(|own| values.contains(own)),
            "NotIn" => labels.get(key).is_none_or(|own| !values.contains(own)),
            other => labels.contains_key(key) == (other == "Exists"),
        };
        budget.metadata.namespace == self.metadata.namespace
            && selector.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && selector.match_expressions.iter().all(holds)
    }
}

impl Container {
    /// Empty unless it waits.
    pub fn waits_for(&self) -> &str {
        self.state.waiting.as_ref().and_then(|why| why.reason.as_deref()).unwrap_or_default()
    }
}

impl std::fmt::Display for Pod {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.metadata.namespace, self.metadata.name)
    }
}

/// Its value is the run's identifier.
pub const LABEL: &str = "quorate/doctor";
