//! Starting kubelets and the control plane's pods, and restarting those pods one host at a time.

use std::collections::BTreeMap;

use quorate_model::base::{File, NodeName, Role, Service, StaticPod};

use super::etcd::Serving;
use super::host::{self, Prepared, Rollout};
use super::stages::Stages;
use super::{Action, Inputs, Plan, Site, StepId};
use crate::render::change::FileChange;
use crate::render::edit;

#[derive(Default)]
pub struct Started {
    /// The step after which an API server answers; `None` if one does already.
    pub api: Option<StepId>,
    /// They load the last images of hosts whose kubelets do not wait for them.
    pub late_images: Vec<StepId>,
    /// The step that starts or restarts each kubelet.
    pub kubelets: BTreeMap<NodeName, StepId>,
}

pub fn converge(
    plan: &mut Plan,
    inputs: &Inputs,
    sites: &[Site],
    prepared: &BTreeMap<NodeName, Prepared>,
    etcd: &Serving,
    rollout: &mut Rollout,
) -> Started {
    let mut started = Started::default();
    let (control_planes, workers): (Vec<&Site>, Vec<&Site>) =
        sites.iter().filter(|site| site.host.is_node()).partition(|site| site.host.has(Role::ControlPlane));
    let stages = Stages::set(plan, inputs, &control_planes);
    let keys = stages.encryption.provide(plan, inputs, &control_planes, prepared);
    let (mut awaited, mut restarts, mut first_round) = (Vec::new(), Vec::new(), Vec::new());
    for site in &control_planes {
        let (name, prepared) = (site.name(), &prepared[site.name()]);
        let mut needs: Vec<StepId> =
            prepared.for_kubelet.iter().copied().chain(etcd.own.get(name).copied().or(etcd.all)).collect();
        needs.extend(keys.get(name));
        let (mut new, mut owed) = (Vec::new(), BTreeMap::new());
        for (&pod, manifest) in &site.needs.manifests {
            let manifest = if pod == StaticPod::ApiServer { stages.first(site) } else { manifest.clone() };
            // What the pod reads is in place before the manifest that names it.
            let mut files = site.changes(site.needs.pod_files.get(&pod).into_iter().flatten());
            let (changed, reworded): (Vec<_>, Vec<_>) =
                site.changes([&manifest]).into_iter().partition(changes_the_pod);
            files.extend(changed);
            if !site.contents.inspection.files.contains_key(&manifest.path) {
                new.extend(files);
            } else if !files.is_empty() || owes_restart(site, pod, prepared) {
                owed.insert(pod, files);
            }
            new.extend(reworded);
        }
        // Manifests go in first: a kubelet that finds no folder looks again only after 20 s.
        if !new.is_empty() {
            needs.push(plan.add(
                Some(name),
                Action::Configure { what: "the control plane", files: new },
                needs.clone(),
            ));
        }
        started.late_images.extend(prepared.late_images.filter(|id| !needs.contains(id)));
        let early = etcd.kubelets.get(name).copied();
        let kubelet = early.or_else(|| run_kubelet(plan, site, prepared, needs.clone(), rollout));
        started.kubelets.extend(kubelet.map(|id| (name.clone(), id)));
        needs.extend(kubelet);
        for &pod in site.needs.manifests.keys() {
            if let Some(files) = owed.remove(&pod) {
                restarts.push((*site, pod, files, needs.clone()));
            } else if !inputs.survey.is_ready(name, pod) {
                awaited.push((pod, plan.add(Some(name), Action::AwaitPod(pod), needs.clone())));
            }
        }
        first_round.extend(needs);
    }

    // A broken pod goes first: mending it costs nothing, and the healthy ones wait for it.
    // But nothing may be newer than the oldest API server.
    let upgrades = super::upgrade::moves_kubernetes(inputs);
    restarts.sort_by_key(|(site, pod, ..)| {
        (upgrades && *pod != StaticPod::ApiServer, inputs.survey.is_ready(site.name(), *pod))
    });
    let mut previous = None;
    for (site, pod, files, needs) in restarts {
        let id = restart_pod(plan, inputs, site.name(), pod, files, needs.into_iter().chain(previous));
        plan.steps[id].after.extend(awaited.iter().map(|(_, id)| *id));
        previous = Some(id);
    }
    let is_interrupted = |plan: &Plan| {
        inputs.survey.nodes.is_none()
            || plan.steps.iter().any(|step| step.disruption.is_some() && step.action.restarts().is_some())
    };
    if is_interrupted(plan) || upgrades {
        let first = awaited.iter().find(|(pod, _)| *pod == StaticPod::ApiServer).map(|(_, id)| *id);
        started.api = previous.or(first).or(etcd.all);
    }

    // A kubelet that starts before the API falls into a back-off.
    for site in workers {
        let prepared = &prepared[site.name()];
        let needs = prepared.for_kubelet.iter().copied().chain(started.api).collect();
        let early = etcd.kubelets.get(site.name()).copied();
        let kubelet = early.or_else(|| run_kubelet(plan, site, prepared, needs, rollout));
        started.kubelets.extend(kubelet.map(|id| (site.name().clone(), id)));
    }

    first_round
        .extend(awaited.iter().filter(|(pod, _)| *pod == StaticPod::ApiServer).map(|(_, id)| *id).chain(previous));
    let last = stages.finish(plan, inputs, sites, first_round, &started.kubelets);
    if last.is_some() && is_interrupted(plan) {
        started.api = last;
    }
    started
}

pub fn restart_pod(
    plan: &mut Plan,
    inputs: &Inputs,
    host: &NodeName,
    pod: StaticPod,
    files: Vec<FileChange>,
    needs: impl IntoIterator<Item = StepId>,
) -> StepId {
    let id = plan.add(Some(host), Action::RestartPod { pod, files }, needs);
    let is_other = |other: &NodeName| other != host && inputs.cluster.hosts.contains_key(other);
    if pod == StaticPod::ApiServer
        && inputs.survey.is_ready(host, pod)
        && !inputs.survey.ready_api_servers().any(is_other)
    {
        plan.steps[id].disruption =
            Some(format!("{host} has the only ready API server, so the API stops while it restarts"));
    }
    id
}

pub fn run_kubelet(
    plan: &mut Plan,
    site: &Site,
    prepared: &Prepared,
    needs: Vec<StepId>,
    rollout: &mut Rollout,
) -> Option<StepId> {
    let mut own = site.needs.credentials.iter().filter(|credential| credential.is_kubelets());
    let reissued = own.any(|credential| prepared.issued.contains(&credential.name));
    host::run(plan, site, Service::Kubelet, reissued || site.is_unregistered, needs, rollout)
}

impl Site<'_> {
    /// Earlier releases set this flag, with which a server that shuts down answers 429 for a moment. Dropping it is not
    /// worth a restart of its own, so it goes with the next change.
    pub(super) fn keep_retired_flag(&mut self) {
        const FLAG: &str = "shutdown-send-retry-after";
        let Some(present) = self.api_manifest().cloned() else { return };
        let Some(wanted) = self.needs.manifests.get_mut(&StaticPod::ApiServer) else { return };
        let kept = FileChange { before: Some(present), after: edit::with_flag(wanted, FLAG, Some("true")) };
        if edit::flag(wanted, FLAG).is_none() && !changes_the_pod(&kept) {
            *wanted = kept.after;
        }
    }
}

fn owes_restart(site: &Site, pod: StaticPod, prepared: &Prepared) -> bool {
    let is_marked = site.facts.record.as_ref().is_some_and(|record| record.stale_pods.contains(&pod));
    is_marked || pod.kubeconfig().is_some_and(|name| prepared.issued.contains(name))
}

/// The kubelet restarts a pod only when its manifest's meaning changes, not its comments or layout.
fn changes_the_pod(change: &FileChange) -> bool {
    let meaning = |file: &File| serde_saphyr::from_str::<serde_json::Value>(&file.text).ok();
    change.before.as_ref().is_some_and(|before| meaning(before) != meaning(&change.after))
}
