//! Starting kubelets and the control plane's pods, and restarting those pods one host at a time.

use std::collections::BTreeMap;

use quorate_model::base::{File, NodeName, Role, Service, StaticPod};

use super::host::Rollout;
use super::stages::Stages;
use super::{Action, Graph, Inputs, Milestone, StepId, Target, host, outage};
use crate::render::change::FileChange;

pub fn converge(graph: &mut Graph, inputs: &Inputs, targets: &[Target], rollout: &mut Rollout) {
    let (control_planes, workers): (Vec<&Target>, Vec<&Target>) =
        targets.iter().filter(|target| target.host.is_node()).partition(|target| target.host.has(Role::ControlPlane));
    let stages = Stages::set(graph, inputs, &control_planes);
    let keys = stages.encryption.provide(graph, inputs, &control_planes);
    let (mut awaited, mut restarts, mut first_round) = (Vec::new(), Vec::new(), Vec::new());
    for target in &control_planes {
        let name = target.name();
        let joined = Some(graph.on(name, Milestone::MemberJoined)).filter(|own| !own.is_empty());
        let mut needs =
            [graph.ready_for_kubelet(name), joined.unwrap_or_else(|| graph.at(Milestone::EtcdReady))].concat();
        needs.extend(keys.get(name));
        let (mut new, mut owed) = (Vec::new(), BTreeMap::new());
        for (&pod, manifest) in &target.desired.manifests {
            let manifest = if pod == StaticPod::ApiServer { stages.first(target) } else { manifest.clone() };
            // What the pod reads is in place before the manifest that names it.
            let mut files = target.changes(target.desired.pod_files.get(&pod).into_iter().flatten());
            let (changed, reworded): (Vec<_>, Vec<_>) =
                target.changes([&manifest]).into_iter().partition(changes_the_pod);
            files.extend(changed);
            if !target.contents.inspection.files.contains_key(&manifest.path) {
                new.extend(files);
            } else if !files.is_empty() || owes_restart(target, pod, rollout) {
                owed.insert(pod, files);
            }
            new.extend(reworded);
        }
        // Manifests go in first: a kubelet that finds no folder looks again only after 20 s.
        if !new.is_empty() {
            let configure = Action::Configure { what: "the control plane", files: new };
            needs.push(graph.add(Some(name), configure, needs.clone()));
        }
        needs.extend(start_kubelet(graph, target, needs.clone(), rollout));
        for &pod in target.desired.manifests.keys() {
            if let Some(files) = owed.remove(&pod) {
                // Also where the member has just joined: a restart of another takes that host's API server away.
                restarts.push((*target, pod, files, [needs.clone(), graph.at(Milestone::EtcdReady)].concat()));
            } else if !inputs.observed.is_ready(name, pod) {
                awaited.push((pod, graph.add(Some(name), Action::AwaitPod(pod), needs.clone())));
            }
        }
        first_round.extend(needs);
    }

    // A broken pod goes first: mending it costs nothing, and the healthy ones wait for it.
    // But nothing may be newer than the oldest API server.
    let upgrades = super::upgrade::moves_kubernetes(inputs);
    restarts.sort_by_key(|(target, pod, ..)| {
        (upgrades && *pod != StaticPod::ApiServer, inputs.observed.is_ready(target.name(), *pod))
    });
    let mut previous = None;
    for (target, pod, files, needs) in restarts {
        let id = restart_pod(graph, inputs, target.name(), pod, files, needs.into_iter().chain(previous));
        graph[id].after.extend(awaited.iter().map(|(_, id)| *id));
        previous = Some(id);
    }
    let is_interrupted = |graph: &Graph| {
        inputs.observed.nodes.is_none()
            || graph.steps().iter().any(|step| step.disruption.is_some() && step.action.restarts().is_some())
    };
    let servers = Vec::from_iter(awaited.iter().filter(|(pod, _)| *pod == StaticPod::ApiServer).map(|(_, id)| *id));
    let first = servers.first().copied();
    let serving =
        previous.or(first).or(graph.at(Milestone::EtcdReady).pop()).filter(|_| is_interrupted(graph) || upgrades);
    // A kubelet that starts before the API falls into a back-off.
    for target in workers {
        let needs = graph.ready_for_kubelet(target.name()).into_iter().chain(serving).collect();
        start_kubelet(graph, target, needs, rollout);
    }
    first_round.extend(servers.into_iter().chain(previous));
    let last = stages.finish(graph, inputs, targets, first_round).filter(|_| is_interrupted(graph));
    graph.reach(None, Milestone::ControlPlaneReady, last.or(serving));
}

fn start_kubelet(graph: &mut Graph, target: &Target, needs: Vec<StepId>, rollout: &mut Rollout) -> Option<StepId> {
    let early = graph.on(target.name(), Milestone::MemberKubeletStarted).pop();
    let started = early.or_else(|| run_kubelet(graph, target, needs, rollout));
    graph.reach(Some(target.name()), Milestone::KubeletStarted, started);
    started
}

pub fn restart_pod(
    graph: &mut Graph,
    inputs: &Inputs,
    host: &NodeName,
    pod: StaticPod,
    files: Vec<FileChange>,
    needs: impl IntoIterator<Item = StepId>,
) -> StepId {
    let id = graph.add(Some(host), Action::RestartPod { pod, files }, needs);
    if pod == StaticPod::ApiServer {
        graph[id].disruption = outage::of_api(inputs.cluster, inputs.observed, host, "restarts");
    }
    id
}

pub fn run_kubelet(graph: &mut Graph, target: &Target, needs: Vec<StepId>, rollout: &mut Rollout) -> Option<StepId> {
    let mut own = target.desired.credentials.iter().filter(|credential| credential.is_kubelets());
    let reissued = own.any(|credential| rollout.is_issued(target.name(), &credential.name));
    host::run(graph, target, Service::Kubelet, reissued || target.is_unregistered, needs, rollout)
}

fn owes_restart(target: &Target, pod: StaticPod, rollout: &Rollout) -> bool {
    let is_marked = target.facts.record.as_ref().is_some_and(|record| record.stale_pods.contains(&pod));
    is_marked || pod.kubeconfig().is_some_and(|name| rollout.is_issued(target.name(), name))
}

/// The kubelet restarts a pod only when its manifest's meaning changes, not its comments or layout.
fn changes_the_pod(change: &FileChange) -> bool {
    let meaning = |file: &File| serde_saphyr::from_str::<serde_json::Value>(&file.text).ok();
    change.before.as_ref().is_some_and(|before| meaning(before) != meaning(&change.after))
}
