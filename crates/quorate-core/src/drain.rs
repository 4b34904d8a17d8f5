//! What a drain does to the pods of a node, and what holds it up.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::finding::{Finding, MOST_SHOWN};
use crate::json::{condition, items, text};
use crate::names::{NodeName, list};
use crate::plan::{Action, Loss, Plan};

pub const BUDGETS: &str = "/apis/policy/v1/poddisruptionbudgets";
/// A pod that is not ready after this many seconds no longer counts as starting.
const LONGEST_START: i64 = 3600;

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
        let is_doctors = self.0["metadata"]["labels"].get(crate::diagnosis::active::LABEL).is_some();
        self.controller().is_none() && !self.is_ending() && !is_doctors
    }

    fn has_empty_dir(&self) -> bool {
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

impl Plan {
    /// The first step on each node that ends its pods.
    pub fn drains(&self) -> BTreeMap<NodeName, usize> {
        let steps =
            self.steps.iter().rev().filter(|step| matches!(step.action, Action::Drain { .. } | Action::DeleteNode));
        steps.filter_map(|step| Some((step.host.clone()?, step.id))).collect()
    }

    /// Says on those steps what they delete of each node's `pods`. Gives the budgets that would hold a drain up.
    pub fn weigh_drains(&mut self, pods: &BTreeMap<NodeName, Vec<Pod>>, budgets: &[Value]) -> Vec<Finding> {
        let mut evicted: Vec<(&NodeName, &Pod)> = Vec::new();
        for (name, id) in self.drains() {
            let (Some((name, pods)), step) = (pods.get_key_value(&name), &mut self.steps[id]) else { continue };
            let leaving = || pods.iter().filter(|pod| pod.must_leave());
            let loss = |pod: &Pod| Loss {
                id: pod.uid().to_owned(),
                what: format!("the pod {pod} on {name}, which has no controller to make it again"),
            };
            step.losses = leaving().filter(|pod| pod.is_unmanaged()).map(loss).collect();
            let mut names: Vec<String> = leaving().filter(|pod| pod.has_empty_dir()).map(Pod::to_string).collect();
            let more = names.drain(MOST_SHOWN.min(names.len())..).count();
            names.extend((more > 0).then(|| format!("{more} more")));
            step.deletes
                .extend((!names.is_empty()).then(|| format!("the emptyDir volumes of {} on {name}", list(names))));
            if matches!(step.action, Action::Drain { .. }) {
                evicted.extend(leaving().map(|pod| (name, pod)));
            }
        }
        budgets.iter().filter_map(|budget| blocking(budget, &evicted)).collect()
    }
}

/// A warning, since a budget that is used up now may have room by the time of the drain.
fn blocking(budget: &Value, evicted: &[(&NodeName, &Pod)]) -> Option<Finding> {
    let (metadata, status) = (&budget["metadata"], &budget["status"]);
    let (healthy, wanted) = (status["currentHealthy"].as_u64()?, status["desiredHealthy"].as_u64()?);
    if status["disruptionsAllowed"] != 0 || healthy == 0 {
        return None;
    }
    let mut hosts: Vec<&NodeName> = evicted.iter().filter(|(_, pod)| pod.is_under(budget)).map(|(on, _)| *on).collect();
    hosts.dedup();
    let (namespace, name) = (text(&metadata["namespace"]), text(&metadata["name"]));
    let message = format!("the disruption budget {namespace}/{name} lets no pod go, so a drain would wait for it");
    let finding = Finding::warning("budget-blocks-drain", message, "add a replica, or loosen the budget meanwhile");
    (!hosts.is_empty()).then(|| finding.on_all(hosts).detail(format!("it wants {wanted} healthy, and has {healthy}")))
}

pub fn left_by_reboot(name: &NodeName) -> Finding {
    let message = format!("{name} stays cordoned, since its reboot did not finish");
    let fix = format!("run `quorate reboot {name}` again, or `kubectl uncordon {name}` once the host is fit");
    Finding::warning("node-cordoned", message, fix).on(name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{self, World, name};

    fn pod(name: &str, more: Value) -> Pod {
        let owner = json!([{"kind": "ReplicaSet", "controller": true}]);
        let metadata =
            json!({"name": name, "namespace": "db", "uid": name, "labels": {"app": name}, "ownerReferences": owner});
        let mut pod = json!({"metadata": metadata, "spec": {"nodeName": "n4"}});
        crate::json::merge_patch(&mut pod, more.as_object().unwrap());
        Pod(pod)
    }

    fn budget(selector: Value) -> Value {
        json!({"metadata": {"name": "b", "namespace": "db"}, "spec": {"selector": selector},
            "status": {"disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1}})
    }

    #[test]
    fn a_plan_names_what_its_drains_delete_and_only_their_budgets() {
        let cluster = testing::cluster();
        let mut plan =
            crate::plan::maintenance::reboot(&cluster, &World::running(&cluster).survey, &[name("n4")].into(), None);
        let pods = vec![
            pod("bare", json!({"metadata": {"ownerReferences": [{"kind": "ConfigMap"}]}})),
            pod("done", json!({"metadata": {"ownerReferences": null}, "status": {"phase": "Succeeded"}})),
            pod("cache", json!({"spec": {"volumes": [{"emptyDir": {}}]}})),
        ];
        let budgets = ["cache", "elsewhere"].map(|app| budget(json!({"matchLabels": {"app": app}})));
        let findings = plan.weigh_drains(&[(name("n4"), pods)].into(), &budgets);
        assert_eq!(Vec::from_iter(plan.losses().map(|loss| &loss.id)), ["bare"]);
        assert_eq!(plan.steps[0].deletes, ["the emptyDir volumes of db/cache on n4"]);
        assert_eq!(Vec::from_iter(findings.iter().map(|finding| &finding.hosts)), [&[name("n4")]]);
    }

    #[test]
    fn a_budget_selects_as_the_api_does() {
        let selects = |selector| pod("a", json!({})).is_under(&budget(selector));
        let term = |key, operator| json!({"matchExpressions": [{"key": key, "operator": operator, "values": ["a"]}]});
        assert!(
            [json!({}), term("app", "In"), term("x", "NotIn"), term("app", "Exists"), term("x", "DoesNotExist")]
                .into_iter()
                .all(selects)
        );
        assert!(
            ![json!(null), term("x", "In"), term("app", "NotIn"), term("x", "Exists"), term("app", "DoesNotExist")]
                .into_iter()
                .any(selects)
        );
    }

    #[test]
    fn a_pod_is_starting_until_it_is_ready_stuck_or_old() {
        let waiting = |reason| json!({"status": {"containerStatuses": [{"state": {"waiting": {"reason": reason}}}]}});
        assert!(pod("a", waiting("ContainerCreating")).is_starting(600));
        assert!(!pod("a", json!({})).is_starting(LONGEST_START));
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        for other in [waiting("CrashLoopBackOff"), ready, json!({"spec": {"nodeName": null}})] {
            assert!(!pod("a", other).is_starting(0));
        }
    }
}
