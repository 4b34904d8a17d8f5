//! Taking one host out, or everything down.

use quorate_model::base::{Code, NodeName, Role, StaticPod};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::PeerUrl;
use quorate_model::observed::{Cordon, Observation};
use quorate_model::stored::Shelves;

use super::{Action, Disruption, Graph, Inputs, Plan, StepId, adopted, control_plane, etcd, objects};
use crate::plan::membership::{Change, Wanted};
use crate::plan::{Loss, membership};
use crate::render::Group;
use crate::render::adopted::objects::{patches, released};
use crate::render::change::FileChange;
use crate::resolve::adopted::callers;

/// `inputs.cluster` is the running cluster without the host; `peer_url` is the host's, where it is known.
pub fn remove(inputs: &Inputs, name: &NodeName, peer_url: Option<PeerUrl>, backups: &Shelves) -> Plan {
    let (mut graph, observed) = (Graph::default(), inputs.observed);
    let staying = inputs.cluster.with_role(Role::Etcd).map(|host| (host.name.clone(), host.addresses.peer_url()));
    let members = staying.chain(peer_url.map(|url| (name.clone(), url))).collect();
    let changes = membership::plan(&Wanted { members, remove: Some(name.clone()) }, &observed.etcd);
    graph.findings = changes.findings;
    graph.findings.extend(callers::stranded_without(observed, name));
    if observed.etcd.has_quorum() && !observed.ready_api_servers().any(|other| other != name) {
        let message = format!("without {name}, the cluster would have no ready API server");
        let fix = "add or mend another control plane first; to take the whole cluster down, run `quorate reset`";
        graph.findings.push(Code::LastControlPlane.error(message, fix).on(name));
    }

    if observed.nodes.is_none() && observed.ready_api_servers().next().is_some() {
        let message = "the API did not list the nodes, so it is unknown whether there are pods to evict";
        graph.findings.push(Code::ApiUnavailable.error(message, "run the command again, or see `quorate status`"));
    }

    let (node, theirs, mut last) = (observed.node(name), adopted::is_theirs(inputs, name), Vec::new());
    let answers = observed.facts.contains_key(name);
    if node.is_some_and(|node| node.is_ready() || answers) {
        super::drain::add(&mut graph, (inputs.cluster, observed), name, Cordon::Drained, &mut last);
    }
    // Its API server leaves the balancers before the member under it goes.
    if theirs.is_some_and(|found| found.is_node()) {
        // A kubelet that ran on would register its Node again.
        last.extend(adopted::claim(&mut graph, inputs.cluster, observed, name));
        graph.then(Some(name), Action::Retire, &mut last);
    } else if observed.facts.get(name).is_some_and(|facts| facts.owns_file(&StaticPod::ApiServer.manifest_path())) {
        graph.then(Some(name), Action::StopControlPlane, &mut last);
    }
    // The reset clears its etcd with the rest.
    for planned in changes.changes.iter().filter(|planned| !matches!(planned.change, Change::ClearMember { .. })) {
        last = vec![etcd::add_change(&mut graph, planned, last)];
    }
    let member = theirs.and_then(|found| found.installation.etcd.as_ref());
    if member.is_some_and(|member| member.has_data && member.manifest().is_none()) {
        graph.then(Some(name), Action::StopEtcd, &mut last);
    }
    let mut last = last.pop();
    last = super::backups::take_off(&mut graph, inputs, name, backups, last);
    if observed.record(name).is_some() && (observed.is_recorded(name) || node.is_some()) {
        let reset = graph.add(Some(name), Action::Reset, last);
        graph[reset].disruption = theirs.is_none().then(|| Disruption::HostWiped(name.clone()));
        graph[reset].losses.extend((observed.dropped.get(name) == Some(&true)).then(|| Loss::History(name.clone())));
        last = Some(reset);
    }
    if node.is_some() {
        let deleted = graph.add(Some(name), Action::DeleteNode, last);
        graph[deleted].disruption = (!answers).then(|| Disruption::PodsUnseen(name.clone()));
        last = Some(deleted);
    }
    forget(&mut graph, inputs, last);
    graph.finish()
}

/// Takes out the first host that the file denies a role which it runs. The next plan joins it, without that role's keys.
pub(super) fn to_rejoin(inputs: &Inputs) -> Option<Plan> {
    let told = inputs.observed.as_told();
    let (host, role) = inputs.cluster.hosts.values().find_map(|host| Some((host, told.lost_role(host)?)))?;
    // What runs, so that nothing else in the file rides along.
    let mut cluster = Cluster { settings: inputs.observed.running()?.settings.clone(), ..inputs.cluster.clone() };
    cluster.hosts.retain(|name, _| {
        *name != host.name && (inputs.observed.record(name).is_some() || !inputs.observed.facts.contains_key(name))
    });
    for other in cluster.hosts.values_mut() {
        inputs.observed.record(&other.name).iter().for_each(|record| other.roles.clone_from(&record.claim.roles));
    }
    let mut plan = remove(
        &Inputs { cluster: &cluster, ..*inputs },
        &host.name,
        Some(host.addresses.peer_url()),
        &inputs.contents.shelves,
    );
    // The next plan brings the others up to date.
    let last = plan.steps.iter().rposition(|step| matches!(step.action, Action::Reset | Action::DeleteNode));
    plan.steps.truncate(last.map_or(0, |last| last + 1));
    for step in plan.steps.iter_mut().filter(|step| matches!(step.action, Action::Reset)) {
        step.losses.push(Loss::Role(host.name.clone(), role));
    }
    Some(Plan { partial: true, ..plan })
}

/// Takes the host's address out of the others' files.
fn forget(graph: &mut Graph, inputs: &Inputs, removed: Option<StepId>) {
    let mut last = removed;
    for target in inputs.targets() {
        let existing =
            |files: Vec<FileChange>| Some(files).filter(|files| files.iter().any(|file| file.before.is_some()));
        if let Some(files) = existing(target.changes(&target.desired.daemon_config)) {
            graph.add(Some(target.name()), Action::Configure { what: "the daemon", files }, removed);
        }
        let manifest = target.desired.manifests.get(&StaticPod::ApiServer).filter(|_| !target.host.has(Role::Etcd));
        if let Some(files) = existing(target.changes(&manifest.map(|manifest| target.without_stages(manifest)))) {
            let needs = last.into_iter().chain(adopted::claim(graph, inputs.cluster, inputs.observed, target.name()));
            last = Some(control_plane::restart_pod(graph, inputs, target.name(), StaticPod::ApiServer, files, needs));
        }
    }
    objects::apply(graph, inputs, Group::Access, last);
    if let Some(adoption) = &inputs.observed.adoption {
        adopted::patch(graph, patches(adoption, inputs.cluster).others, Vec::from_iter(last));
    }
}

pub fn reset(observed: &Observation) -> Plan {
    let mut graph = Graph::default();
    let released = adopted::patch(&mut graph, observed.adoption.as_deref().into_iter().flat_map(released), Vec::new());
    for name in observed.joined().filter(|name| observed.is_recorded(name)) {
        let id = graph.add(Some(name), Action::Reset, released.clone());
        graph[id].disruption = Some(Disruption::Teardown);
        graph[id].losses.extend(observed.has_etcd_data(name).then(|| Loss::Member(name.clone())));
    }
    graph.finish()
}
