//! Taking one host out, or everything down.

use quorate_model::base::{Finding, NodeName, Role, StaticPod};
use quorate_model::cluster::PeerUrl;
use quorate_model::observed::{Cordon, Survey};
use quorate_model::stored::Shelves;

use super::{Action, Inputs, Plan, StepId, adopted, control_plane, etcd, objects};
use crate::plan::membership;
use crate::plan::membership::{Change, Wanted};
use crate::render::Group;
use crate::render::change::FileChange;
use crate::resolve::adopted::callers;

/// `inputs.cluster` is the running cluster without the host; `peer_url` is the host's, where it is known.
pub fn remove(inputs: &Inputs, name: &NodeName, peer_url: Option<PeerUrl>, backups: &Shelves) -> Plan {
    let (mut plan, survey) = (Plan::default(), inputs.survey);
    let staying = inputs.cluster.with_role(Role::Etcd).map(|host| (host.name.clone(), host.addresses.peer_url()));
    let members = staying.chain(peer_url.map(|url| (name.clone(), url))).collect();
    let changes = membership::plan(&Wanted { members, remove: Some(name.clone()) }, &survey.etcd);
    plan.findings = changes.findings;
    plan.findings.extend(callers::stranded_without(survey, name));
    if survey.etcd.has_quorum() && !survey.ready_api_servers().any(|other| other != name) {
        let message = format!("without {name}, the cluster would have no ready API server");
        let fix = "add or mend another control plane first; to take the whole cluster down, run `quorate reset`";
        plan.findings.push(Finding::error("last-control-plane", message, fix).on(name));
    }

    if survey.nodes.is_none() && survey.ready_api_servers().next().is_some() {
        let message = "the API did not list the nodes, so it is unknown whether there are pods to evict";
        plan.findings.push(Finding::error(
            "api-unavailable",
            message,
            "run the command again, or see `quorate status`",
        ));
    }

    let (node, mut last) = (survey.node(name), None);
    let answers = survey.facts.contains_key(name);
    if node.is_some_and(|node| node.is_ready() || answers) {
        last = Some(plan.add(Some(name), Action::Drain { cordon: Cordon::Drained, is_abandoned: !answers }, last));
        plan.steps[0].disruption = Some(super::maintenance::evicts(name));
    }
    // Its API server leaves the balancers before the member under it goes.
    if let Some(retired) = adopted::retire(&mut plan, inputs, name, last) {
        last = Some(retired);
    } else if survey.facts.get(name).is_some_and(|facts| facts.owns_file(&StaticPod::ApiServer.manifest_path())) {
        last = Some(plan.add(Some(name), Action::StopControlPlane, last));
    }
    // The reset clears its etcd with the rest.
    for planned in changes.changes.iter().filter(|planned| !matches!(planned.change, Change::ClearMember { .. })) {
        last = Some(etcd::add_change(&mut plan, planned, Vec::from_iter(last)));
    }
    last = adopted::stop_etcd(&mut plan, inputs, name, last).or(last);
    last = super::backups::take_off(&mut plan, inputs, name, backups, last);
    if survey.record(name).is_some() && (survey.is_recorded(name) || node.is_some()) {
        let reset = plan.add(Some(name), Action::Reset, last);
        plan.steps[reset].disruption = adopted::is_theirs(inputs, name)
            .is_none()
            .then(|| format!("{name} loses its keys, and any etcd data, kept copies included"));
        plan.steps[reset].losses.extend(super::epoch::second_history(survey, name, "are deleted"));
        last = Some(reset);
    }
    if node.is_some() {
        let deleted = plan.add(Some(name), Action::DeleteNode, last);
        plan.steps[deleted].disruption = (!answers)
            .then(|| format!("{name} does not answer, so its pods may still run as they start elsewhere: keep it off"));
        last = Some(deleted);
    }
    forget(&mut plan, inputs, last);
    plan.checked()
}

/// Takes the host's address out of the others' files.
fn forget(plan: &mut Plan, inputs: &Inputs, removed: Option<StepId>) {
    let mut last = removed;
    for site in inputs.sites() {
        let existing =
            |files: Vec<FileChange>| Some(files).filter(|files| files.iter().any(|file| file.before.is_some()));
        if let Some(files) = existing(site.changes(&site.needs.daemon_config)) {
            plan.add(Some(site.name()), Action::Configure { what: "the daemon", files }, removed);
        }
        let manifest = site.needs.manifests.get(&StaticPod::ApiServer).filter(|_| !site.host.has(Role::Etcd));
        if let Some(files) = existing(site.changes(&manifest.map(|manifest| site.without_stages(manifest)))) {
            let needs = last.into_iter().chain(adopted::claim(plan, inputs, site.name()));
            last = Some(control_plane::restart_pod(plan, inputs, site.name(), StaticPod::ApiServer, files, needs));
        }
    }
    objects::apply(plan, inputs, Group::Access, last);
    if let Some(adoption) = &inputs.survey.adoption {
        adopted::patch(
            plan,
            crate::render::adopted::objects::patches(adoption, inputs.cluster).others,
            Vec::from_iter(last),
        );
    }
}

pub fn reset(survey: &Survey) -> Plan {
    let mut plan = Plan::default();
    let released = adopted::patch(
        &mut plan,
        survey.adoption.iter().flat_map(|it| crate::render::adopted::objects::released(it)),
        Vec::new(),
    );
    for name in survey.joined().filter(|name| survey.is_recorded(name)) {
        plan.add(Some(name), Action::Reset, released.clone());
    }
    plan
}
