//! What a drain costs, and what holds it up.

use super::{Disruption, Graph, StepId};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Cordon;
use quorate_model::observed::Observation;
use quorate_model::spec::Hook;
use std::collections::BTreeMap;

use quorate_model::base::{Code, Finding, MOST_SHOWN, NodeName, list};
use quorate_model::observed::{Budget, Pod};

use crate::plan::{Action, Loss, Plan};

/// Adds a drain to `last`, between the host's hooks.
pub(super) fn add(
    graph: &mut Graph,
    (cluster, observed): (&Cluster, &Observation),
    name: &NodeName,
    cordon: Cordon,
    last: &mut Vec<StepId>,
) {
    let hook = |when| super::extras::hook(cluster, observed, name, when);
    hook(Hook::BeforeDrain).map(|hook| graph.then(Some(name), hook, last));
    let id = graph.then(Some(name), Action::Drain { cordon, is_abandoned: !observed.facts.contains_key(name) }, last);
    graph[id].disruption = Some(Disruption::Eviction(name.clone()));
    hook(Hook::AfterDrain).map(|hook| graph.then(Some(name), hook, last));
}

impl Plan {
    /// The first step on each node that ends its pods.
    pub fn drains(&self) -> BTreeMap<NodeName, usize> {
        let steps =
            self.steps.iter().rev().filter(|step| matches!(step.action, Action::Drain { .. } | Action::DeleteNode));
        steps.filter_map(|step| Some((step.host.clone()?, step.id))).collect()
    }

    /// Says on those steps what they delete of each node's `pods`. Gives the budgets that would hold a drain up.
    pub fn weigh_drains(&mut self, pods: &BTreeMap<NodeName, Vec<Pod>>, budgets: &[Budget]) -> Vec<Finding> {
        let mut evicted: Vec<(&NodeName, &Pod)> = Vec::new();
        for (name, id) in self.drains() {
            let (Some((name, pods)), step) = (pods.get_key_value(&name), &mut self.steps[id]) else { continue };
            let leaving = || pods.iter().filter(|pod| pod.must_leave());
            let loss = |pod: &Pod| Loss::Pod { uid: pod.uid().to_owned(), name: pod.to_string(), node: name.clone() };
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
fn blocking(budget @ Budget { metadata, status, .. }: &Budget, evicted: &[(&NodeName, &Pod)]) -> Option<Finding> {
    let (healthy, wanted) = (status.current_healthy, status.desired_healthy);
    if status.disruptions_allowed > 0 || healthy == 0 {
        return None;
    }
    let mut hosts: Vec<&NodeName> = evicted.iter().filter(|(_, pod)| pod.is_under(budget)).map(|(on, _)| *on).collect();
    hosts.dedup();
    let (namespace, name) = (&metadata.namespace, &metadata.name);
    let message = format!("the disruption budget {namespace}/{name} lets no pod go, so a drain would wait for it");
    let finding = Code::BudgetBlocksDrain.warning(message, "add a replica, or loosen the budget meanwhile");
    (!hosts.is_empty()).then(|| finding.on_all(hosts).detail(format!("it wants {wanted} healthy, and has {healthy}")))
}

pub fn left_by_reboot(name: &NodeName) -> Finding {
    let message = format!("{name} stays cordoned, since its reboot did not finish");
    let fix = format!("run `quorate reboot {name}` again, or `kubectl uncordon {name}` once the host is fit");
    Code::NodeCordoned.warning(message, fix).on(name)
}
