//! etcd's part of a plan: first members start together, later ones join, and running ones restart in turn.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{NodeName, Role, Service, any_error};
use quorate_model::cluster::{EtcdLayout, Member};
use quorate_model::observed::Quorum;

use super::control_plane::run_kubelet;
use super::founding::Start;
use super::host::Rollout;
use super::inherited_etcd::{self, Joining};
use super::membership::{Change, roster};
use super::{Action, Graph, Inputs, Milestone, StepId, Target, maintenance, outage};
use crate::plan::membership;
use crate::plan::membership::Wanted;
use crate::render::change::FileChange;

pub fn converge(graph: &mut Graph, inputs: &Inputs, start: &Start, targets: &[Target], rollout: &Rollout) {
    let members: Vec<&Target> = targets.iter().filter(|target| target.host.has(Role::Etcd)).collect();
    graph.findings.extend(inherited_etcd::unusable_settings(inputs));
    if inputs.cluster.settings.etcd_layout == EtcdLayout::Other {
        for name in members.iter().map(|target| target.name()).filter(|name| !inputs.observed.has_etcd_data(name)) {
            let message = format!("this cluster's etcd is a service of its own, to which Quorate cannot add {name}");
            graph.findings.push(inherited_etcd::cannot_grow(name, message, "take the role etcd from that host"));
        }
        return;
    }
    let (founders, others): (Vec<&Target>, Vec<&Target>) =
        members.iter().partition(|target| is_founding(inputs, start, target));
    let is_down = |target: &&Target| is_stopped_voter(inputs, target) || is_misconfigured(inputs, target);
    let stopped: Vec<&Target> = others.iter().copied().filter(is_down).collect();
    if founders.is_empty() && stopped.is_empty() {
        return change_members(graph, inputs, start, &members, rollout);
    }

    // No member starts before every first member has the list, so that a host without a record is a wiped one.
    let mut gate: Vec<StepId> =
        founders.iter().flat_map(|target| graph.on(target.name(), Milestone::Enrolled)).collect();
    let founded = graph.at(Milestone::Founded);
    let signer_holds_list =
        !founded.is_empty() || inputs.observed.record(&start.signer).is_some_and(|record| record.founders.is_some());
    if signer_holds_list && start.unstarted.as_ref().is_some_and(|founders| !founders.contains_key(&start.signer)) {
        gate = vec![graph.add(Some(&start.signer), Action::ForgetFounders, [gate, founded].concat())];
    }
    gate.extend(founders.iter().flat_map(|target| configure(graph, target, inherited_etcd::staying(inputs, target))));
    let mut started: Vec<StepId> =
        founders.iter().map(|target| graph.add(Some(target.name()), Action::FoundEtcd, gate.clone())).collect();
    for target in &stopped {
        let action = Action::Start { service: Service::Etcd, files: inherited_etcd::staying(inputs, target) };
        started.push(graph.add(Some(target.name()), action, graph.ready_for_etcd(target.name())));
    }
    let names: BTreeSet<NodeName> = founders.iter().chain(&stopped).map(|target| target.name().clone()).collect();
    let quorum = graph.add(None, Action::AwaitQuorum { members: names }, started);
    graph.partial = start.unstarted.is_none() || !others.is_empty();
    if !graph.partial {
        graph[quorum].quorum = Some(Quorum::new(founders.len(), founders.len(), 0));
    }
    graph.reach(None, Milestone::EtcdReady, [quorum]);
}

fn is_founding(inputs: &Inputs, start: &Start, target: &Target) -> bool {
    let own_list = target.facts.record.as_ref().and_then(|record| record.founders.as_ref());
    let Some(url) = start.unstarted.as_ref().or(own_list).and_then(|founders| founders.get(target.name())) else {
        return false;
    };
    // The others may have removed it meanwhile; then it joins like any new host.
    let view = &inputs.observed.etcd;
    !view.has_quorum() || view.members().iter().any(|member| !member.learner && member.peer_urls.contains(url))
}

/// The voter whose data this host holds.
fn voter<'a>(inputs: &Inputs<'a>, target: &Target) -> Option<&'a Member> {
    let view = &inputs.observed.etcd;
    let data = view.hosts.get(target.name())?.data?;
    view.members().iter().find(|member| member.id == data.id && !member.learner)
}

/// Without a quorum, which members to start is for `recover` to judge.
fn is_stopped_voter(inputs: &Inputs, target: &Target) -> bool {
    let is_active = match inputs.cluster.settings.etcd_layout {
        EtcdLayout::Kubeadm => inputs.observed.etcd.hosts.get(target.name()).is_some_and(|local| local.unit_active),
        _ => target.facts.services.get(&Service::Etcd).is_some_and(|state| state.active),
    };
    inputs.observed.etcd.has_quorum() && !is_active && voter(inputs, target).is_some()
}

/// A run that was killed while it tried bad flags leaves a member that keeps exiting, and perhaps no quorum.
fn is_misconfigured(inputs: &Inputs, target: &Target) -> bool {
    let view = &inputs.observed.etcd;
    let local = view.hosts.get(target.name());
    let is_failing = local.is_some_and(|local| local.unit_active && local.data.is_some() && local.status.is_none());
    let is_outdated = target.is_stale(Service::Etcd) || !inherited_etcd::staying(inputs, target).is_empty();
    is_failing && is_outdated && (!view.has_quorum() || voter(inputs, target).is_some())
}

/// Gives the steps after which the host's member can start.
fn configure(graph: &mut Graph, target: &Target, files: Vec<FileChange>) -> Vec<StepId> {
    let mut steps = graph.ready_for_etcd(target.name());
    if !files.is_empty() {
        steps.push(graph.add(Some(target.name()), Action::Configure { what: "etcd", files }, steps.clone()));
    }
    steps
}

fn change_members(graph: &mut Graph, inputs: &Inputs, start: &Start, targets: &[&Target], rollout: &Rollout) {
    let Inputs { cluster, observed, .. } = inputs;
    let members = cluster.with_role(Role::Etcd).map(|host| (host.name.clone(), host.addresses.peer_url())).collect();
    let changes = membership::plan(&Wanted { members, remove: None }, &observed.etcd);
    let joiners: BTreeSet<&NodeName> = changes.changes.iter().filter_map(|planned| planned.change.joiner()).collect();
    let (joining, staying): (Vec<&Target>, Vec<&Target>) =
        targets.iter().partition(|target| joiners.contains(target.name()));
    let ready = prepare_joiners(graph, inputs, start, &joining, &staying, rollout);

    let (mut last, mut quorum, mut wasteful) = (None, observed.etcd.quorum(), roster::mostly_empty(&observed.etcd));
    for planned in &changes.changes {
        if matches!(planned.change, Change::AddLearner(_)) {
            last = maintenance::in_turn(graph, cluster, observed, quorum, &std::mem::take(&mut wasteful), last);
        }
        let joiner = planned.change.joiner();
        let mut needs =
            Vec::from_iter(joiner.and_then(|name| ready.get(name)).into_iter().flatten().copied().chain(last));
        needs.extend(planned.change.host().into_iter().flat_map(|name| graph.on(name, Milestone::Enrolled)));
        (last, quorum) = (Some(add_change(graph, planned, needs)), planned.quorum_after);
        if matches!(planned.change, Change::ConfirmVoter(_)) {
            graph.reach(joiner, Milestone::MemberJoined, last);
        }
    }
    graph.findings.extend(changes.findings.iter().cloned());
    let voters = staying.into_iter().filter(|target| voter(inputs, target).is_some()).collect();
    let last = restart_members(graph, inputs, voters, quorum, last);
    graph.reach(None, Milestone::EtcdReady, last);
}

/// Gives the steps after which each joiner's member can start.
fn prepare_joiners<'a>(
    graph: &mut Graph,
    inputs: &Inputs,
    start: &Start,
    joining: &[&'a Target],
    staying: &[&Target],
    rollout: &Rollout,
) -> BTreeMap<&'a NodeName, Vec<StepId>> {
    // The members' own certificates come first: a joiner may see them at a source address that they lack.
    let mut certified: Vec<StepId> = staying.iter().flat_map(|target| graph.ready_for_etcd(target.name())).collect();
    let voters: Vec<&Target> = staying.iter().copied().filter(|target| voter(inputs, target).is_some()).collect();
    let layout = inputs.cluster.settings.etcd_layout;
    for target in voters.iter().filter(|_| !joining.is_empty() && layout != EtcdLayout::Quorate) {
        if let Some(wider) =
            inherited_etcd::widened_certificate(target).filter(|one| !rollout.is_issued(target.name(), &one.name))
        {
            let credentials = vec![wider];
            graph.findings.extend(super::adopted::unsignable(inputs, &start.signer, target, &credentials));
            let action = Action::IssueCredentials { signer: start.signer.clone(), credentials };
            certified.push(graph.add(Some(target.name()), action, graph.ready_for_etcd(target.name())));
        }
    }
    let prepare = |target: &&'a Target| {
        let name = target.name();
        let Joining { files, image } = inherited_etcd::joining(inputs, target, &voters).unwrap_or_else(|finding| {
            graph.findings.push(finding);
            Joining::default()
        });
        let mut steps = [configure(graph, target, files), graph.ready_for_pods(name), certified.clone()].concat();
        steps.extend(image.map(|load| graph.add(Some(name), load, graph.ready_for_kubelet(name))));
        if layout == EtcdLayout::Kubeadm {
            let kubelet = run_kubelet(graph, target, steps.clone(), &mut rollout.alone());
            graph.reach(Some(name), Milestone::MemberKubeletStarted, kubelet);
            steps.extend(kubelet);
        }
        (name, steps)
    };
    joining.iter().map(prepare).collect()
}

/// One at a time, and the leader last. Gives the last step.
fn restart_members(
    graph: &mut Graph,
    inputs: &Inputs,
    mut voters: Vec<&Target>,
    quorum: Quorum,
    mut last: Option<StepId>,
) -> Option<StepId> {
    let (Inputs { cluster, observed, .. }, mut restarted) = (inputs, Vec::new());
    voters.sort_by_key(|target| outage::leads(observed, target.name()));
    // No member moves before every host has the new image.
    let load = |target: &&Target| {
        let load = inherited_etcd::load_new_image(inputs, target)?;
        Some(graph.add(Some(target.name()), load, graph.ready_for_etcd(target.name())))
    };
    let images: Vec<StepId> = voters.iter().filter_map(load).collect();
    for target in voters {
        let (name, files, service) = (target.name(), inherited_etcd::staying(inputs, target), Service::Etcd);
        let action = match target.outdated.get(&Some(service)) {
            Some(programs) => Action::ReplacePrograms { service: Some(service), programs: programs.clone(), files },
            None if !files.is_empty() || target.is_stale(service) => Action::Restart { service, files },
            None => continue,
        };
        let id =
            graph.add(Some(name), action, graph.ready_for_etcd(name).into_iter().chain(images.clone()).chain(last));
        graph[id].quorum = Some(quorum);
        graph[id].disruption = outage::of_member(cluster, observed, quorum, name, "restarts its member");
        last = Some(id);
        restarted.push(name);
    }
    if !restarted.is_empty() && !any_error(&graph.findings) {
        graph.findings.extend(outage::cannot_spare(observed, quorum, restarted.into_iter(), "a restart"));
    }
    last
}

pub fn add_change(graph: &mut Graph, planned: &membership::PlannedChange, needs: Vec<StepId>) -> StepId {
    let id = graph.add(planned.change.host(), Action::Membership(planned.change.clone()), needs);
    graph[id].quorum = Some(planned.quorum_after);
    graph[id].disruption = planned.change.disruption();
    id
}
