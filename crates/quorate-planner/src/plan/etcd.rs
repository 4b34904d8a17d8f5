//! etcd's part of a plan: first members start together, later ones join, and running ones restart in turn.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{NodeName, Role, Service};
use quorate_model::cluster::{EtcdLayout, Member};
use quorate_model::observed::Quorum;

use super::control_plane::run_kubelet;
use super::founding::Start;
use super::host::{Prepared, Rollout};
use super::inherited_etcd::{self, Joining};
use super::{Action, Inputs, Plan, Site, StepId};
use crate::plan::membership;
use crate::plan::membership::Wanted;
use crate::render::change::FileChange;

/// The steps after which etcd serves the control planes.
#[derive(Default)]
pub struct Serving {
    /// For each host whose own member starts in this plan.
    pub own: BTreeMap<NodeName, StepId>,
    /// For everything else.
    pub all: Option<StepId>,
    /// The kubelets that start early, since they run a joining member.
    pub kubelets: BTreeMap<NodeName, StepId>,
}

pub fn converge(
    plan: &mut Plan,
    inputs: &Inputs,
    start: &Start,
    sites: &[Site],
    prepared: &BTreeMap<NodeName, Prepared>,
) -> Serving {
    let members: Vec<&Site> = sites.iter().filter(|site| site.host.has(Role::Etcd)).collect();
    plan.findings.extend(inherited_etcd::unusable_settings(inputs));
    if inputs.cluster.settings.etcd_layout == EtcdLayout::Other {
        for name in members.iter().map(|site| site.name()).filter(|name| !inputs.survey.has_etcd_data(name)) {
            let message = format!("this cluster's etcd is a service of its own, to which Quorate cannot add {name}");
            plan.findings.push(inherited_etcd::cannot_grow(name, message, "take the role etcd from that host"));
        }
        return Serving::default();
    }
    let (founders, others): (Vec<&Site>, Vec<&Site>) =
        members.iter().partition(|site| is_founding(inputs, start, site));
    let stopped: Vec<&Site> = others
        .iter()
        .copied()
        .filter(|site| is_stopped_voter(inputs, site) || is_misconfigured(inputs, site))
        .collect();
    if founders.is_empty() && stopped.is_empty() {
        return change_members(plan, inputs, start, &members, prepared);
    }

    // No member starts before every first member has the list, so that a host without a record is a wiped one.
    let mut gate: Vec<StepId> = founders.iter().filter_map(|site| start.claims.get(site.name()).copied()).collect();
    let signer_holds_list =
        start.found.is_some() || inputs.survey.record(&start.signer).is_some_and(|record| record.founders.is_some());
    if signer_holds_list && start.unstarted.as_ref().is_some_and(|founders| !founders.contains_key(&start.signer)) {
        gate = vec![plan.add(Some(&start.signer), Action::ForgetFounders, gate.iter().copied().chain(start.found))];
    }
    gate.extend(
        founders.iter().flat_map(|site| configure(plan, site, inherited_etcd::staying(inputs, site), prepared)),
    );
    let mut started: Vec<StepId> =
        founders.iter().map(|site| plan.add(Some(site.name()), Action::FoundEtcd, gate.clone())).collect();
    for site in &stopped {
        let action = Action::Start { service: Service::Etcd, files: inherited_etcd::staying(inputs, site) };
        started.push(plan.add(Some(site.name()), action, prepared[site.name()].for_etcd.clone()));
    }
    let names: BTreeSet<NodeName> = founders.iter().chain(&stopped).map(|site| site.name().clone()).collect();
    let quorum = plan.add(None, Action::AwaitQuorum { members: names }, started);
    plan.partial = start.unstarted.is_none() || !others.is_empty();
    if !plan.partial {
        plan.steps[quorum].quorum = Some(Quorum::new(founders.len(), founders.len(), 0));
    }
    Serving { all: Some(quorum), ..Serving::default() }
}

fn is_founding(inputs: &Inputs, start: &Start, site: &Site) -> bool {
    let own_list = site.facts.record.as_ref().and_then(|record| record.founders.as_ref());
    let Some(url) = start.unstarted.as_ref().or(own_list).and_then(|founders| founders.get(site.name())) else {
        return false;
    };
    // The others may have removed it meanwhile; then it joins like any new host.
    let view = &inputs.survey.etcd;
    !view.has_quorum() || view.members().iter().any(|member| !member.learner && member.peer_urls.contains(url))
}

/// The voter whose data this host holds.
fn voter<'a>(inputs: &Inputs<'a>, site: &Site) -> Option<&'a Member> {
    let view = &inputs.survey.etcd;
    let data = view.hosts.get(site.name())?.data?;
    view.members().iter().find(|member| member.id == data.id && !member.learner)
}

/// Without a quorum, which members to start is for `recover` to judge.
fn is_stopped_voter(inputs: &Inputs, site: &Site) -> bool {
    let is_active = match inputs.cluster.settings.etcd_layout {
        EtcdLayout::Kubeadm => inputs.survey.etcd.hosts.get(site.name()).is_some_and(|local| local.unit_active),
        _ => site.facts.services.get(&Service::Etcd).is_some_and(|state| state.active),
    };
    inputs.survey.etcd.has_quorum() && !is_active && voter(inputs, site).is_some()
}

/// A run that was killed while it tried bad flags leaves a member that keeps exiting, and perhaps no quorum.
fn is_misconfigured(inputs: &Inputs, site: &Site) -> bool {
    let view = &inputs.survey.etcd;
    let is_failing = view
        .hosts
        .get(site.name())
        .is_some_and(|local| local.unit_active && local.data.is_some() && local.status.is_none());
    let is_outdated = site.is_stale(Service::Etcd) || !inherited_etcd::staying(inputs, site).is_empty();
    is_failing && is_outdated && (!view.has_quorum() || voter(inputs, site).is_some())
}

/// Gives the steps after which the host's member can start.
fn configure(
    plan: &mut Plan,
    site: &Site,
    files: Vec<FileChange>,
    prepared: &BTreeMap<NodeName, Prepared>,
) -> Vec<StepId> {
    let mut steps = prepared[site.name()].for_etcd.clone();
    if !files.is_empty() {
        steps.push(plan.add(Some(site.name()), Action::Configure { what: "etcd", files }, steps.clone()));
    }
    steps
}

fn change_members(
    plan: &mut Plan,
    inputs: &Inputs,
    start: &Start,
    sites: &[&Site],
    prepared: &BTreeMap<NodeName, Prepared>,
) -> Serving {
    let members =
        inputs.cluster.with_role(Role::Etcd).map(|host| (host.name.clone(), host.addresses.peer_url())).collect();
    let changes = membership::plan(&Wanted { members, remove: None }, &inputs.survey.etcd);
    let joiners: BTreeSet<&NodeName> = changes.changes.iter().filter_map(|planned| planned.change.joiner()).collect();
    let (joining, staying): (Vec<&Site>, Vec<&Site>) = sites.iter().partition(|site| joiners.contains(site.name()));

    // The members' own certificates come first: a joiner may see them at a source address that they lack.
    let mut certified: Vec<StepId> = staying.iter().flat_map(|site| prepared[site.name()].for_etcd.clone()).collect();
    let mut voters: Vec<&Site> = staying.into_iter().filter(|site| voter(inputs, site).is_some()).collect();
    let layout = inputs.cluster.settings.etcd_layout;
    for site in voters.iter().filter(|_| !joining.is_empty() && layout != EtcdLayout::Quorate) {
        let own = &prepared[site.name()];
        if let Some(wider) = inherited_etcd::widened_certificate(site).filter(|one| !own.issued.contains(&one.name)) {
            let credentials = vec![wider];
            plan.findings.extend(super::adopted::unsignable(inputs, &start.signer, site, &credentials));
            let action = Action::IssueCredentials { signer: start.signer.clone(), credentials };
            certified.push(plan.add(Some(site.name()), action, own.for_etcd.clone()));
        }
    }
    let (mut ready, mut serving) = (BTreeMap::<&NodeName, Vec<StepId>>::new(), Serving::default());
    for site in joining {
        let Joining { files, image } = inherited_etcd::joining(inputs, site, &voters).unwrap_or_else(|finding| {
            plan.findings.push(finding);
            Joining::default()
        });
        let own = &prepared[site.name()];
        let mut steps = configure(plan, site, files, prepared);
        steps.extend(own.for_kubelet.iter().filter(|id| Some(**id) != own.late_images).chain(&certified));
        steps.extend(image.map(|load| plan.add(Some(site.name()), load, own.for_kubelet.clone())));
        if layout == EtcdLayout::Kubeadm {
            let kubelet = run_kubelet(plan, site, own, steps.clone(), &mut Rollout::default());
            serving.kubelets.extend(kubelet.map(|id| (site.name().clone(), id)));
            steps.extend(kubelet);
        }
        ready.insert(site.name(), steps);
    }
    for planned in &changes.changes {
        let joiner = planned.change.joiner();
        let needs = joiner.and_then(|name| ready.get(name)).into_iter().flatten().copied().chain(serving.all);
        let claim = planned.change.host().and_then(|name| start.claims.get(name)).copied();
        let id = add_change(plan, planned, needs.chain(claim).collect());
        serving.all = Some(id);
        serving.own.extend(joiner.map(|name| (name.clone(), id)));
    }
    plan.findings.extend(changes.findings.iter().cloned());

    let quorum = changes.changes.last().map_or_else(|| inputs.survey.etcd.quorum(), |planned| planned.quorum_after);
    voters.sort_by_key(|site| voter(inputs, site).map(|member| Some(member.id) == inputs.survey.etcd.leader()));
    // No member moves before every host has the new image.
    let load = |site: &&Site| {
        Some(plan.add(
            Some(site.name()),
            inherited_etcd::load_new_image(inputs, site)?,
            prepared[site.name()].for_etcd.clone(),
        ))
    };
    let images: Vec<StepId> = voters.iter().filter_map(load).collect();
    for site in voters {
        let files = inherited_etcd::staying(inputs, site);
        if !files.is_empty() || site.is_stale(Service::Etcd) {
            let needs = prepared[site.name()].for_etcd.iter().chain(&images).copied().chain(serving.all);
            let id = plan.add(Some(site.name()), Action::Restart { service: Service::Etcd, files }, needs);
            plan.steps[id].quorum = Some(quorum);
            plan.steps[id].disruption = (quorum.voters <= 2).then(|| {
                format!(
                    "etcd has {}, so the API stops while a member restarts",
                    if quorum.voters == 1 { "one voter" } else { "two voters" }
                )
            });
            serving.all = Some(id);
        }
    }
    serving
}

pub fn add_change(plan: &mut Plan, planned: &membership::PlannedChange, needs: Vec<StepId>) -> StepId {
    let id = plan.add(planned.change.host(), Action::Membership(planned.change.clone()), needs);
    plan.steps[id].quorum = Some(planned.quorum_after);
    plan.steps[id].disruption = planned.change.disruption();
    id
}
