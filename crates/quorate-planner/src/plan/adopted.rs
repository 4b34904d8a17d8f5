//! The steps that only an adopted cluster has, and the ones that it is spared.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Authority, CLUSTER_CA, Code, Credential, Finding, NodeName, PKI_DIR, Role, Storage, list};
use quorate_model::cluster::{CONTROL_PLANE, Cluster, Declared, host};
use quorate_model::observed::installation::etcd;
use quorate_model::observed::{
    AdoptedHost, Adoption, CRI_SOCKET, KeyPair, Marks, NOT_BALANCED_LABEL, Node, Observation, WORKER_LABEL,
    balancer_url,
};

use super::{Action, Graph, Inputs, Milestone, Plan, Step, StepId, Target};
use crate::render::adopted::objects::{KUBE_PROXY, Patch};
use crate::render::adopted::{objects, paths_of};
use crate::render::{self, DAEMON_GROUP, Group, Object};

/// Where no control plane has all the keys, the one with the most.
pub(super) fn best_signer<'a, 'b>(inputs: &Inputs, targets: &'a [Target<'b>]) -> Option<&'a Target<'b>> {
    let adoption = inputs.observed.adoption.as_ref()?;
    let members = targets.iter().filter(|target| adoption.control_planes().any(|(name, _)| name == target.name()));
    members.max_by_key(|target| target.contents.keys.shared.len())
}

/// The host, if the other tool joined it.
pub(super) fn is_theirs<'a>(inputs: &Inputs<'a>, name: &NodeName) -> Option<&'a AdoptedHost> {
    inputs.observed.adoption.as_ref()?.hosts.get(name).filter(|found| found.is_theirs())
}

/// Gives a member the record that any change needs.
pub(super) fn claim(graph: &mut Graph, cluster: &Cluster, observed: &Observation, name: &NodeName) -> Option<StepId> {
    let mut claim = Box::new(observed.record(name).filter(|_| !observed.is_recorded(name))?.claim.clone());
    claim.cluster.name.clone_from(&cluster.name);
    Some(graph.add(Some(name), Action::Claim { claim, founders: None, trees: BTreeSet::new() }, []))
}

/// Copies what the host inherits. Gives the last step.
pub(super) fn inherit(graph: &mut Graph, target: &Target, needs: Vec<StepId>) -> Option<StepId> {
    graph.findings.extend(target.desired.fit.findings.iter().cloned());
    target.desired.fit.inherited.iter().fold(None, |last, files| {
        let action = Action::InheritFiles(files.clone());
        Some(graph.add(Some(target.name()), action, needs.iter().copied().chain(last)))
    })
}

/// Lists the certificates that must be supplied, since the signer lacks their authority's key or cannot use it.
pub(super) fn unsignable(
    inputs: &Inputs,
    signer: &NodeName,
    target: &Target,
    wanted: &[Credential],
) -> Option<Finding> {
    inputs.observed.adoption.as_ref()?;
    let (name, keys) = (target.name(), &inputs.contents.hosts.get(signer)?.keys);
    let has_key = |authority: Authority| keys.shared.contains_key(&format!("{}.key", authority.stem()));
    let can_sign = |authority: Authority| has_key(authority) && !keys.cannot_sign.contains_key(&authority);
    let lacking: Vec<&Credential> = wanted.iter().filter(|credential| !can_sign(credential.authority)).collect();
    let authorities: BTreeSet<Authority> = lacking.iter().map(|credential| credential.authority).collect();
    let files = |authority: &Authority| match authority {
        Authority::Etcd => etcd::etcd_authority(inputs.cluster.settings.etcd_layout),
        other => KeyPair::at(&format!("{PKI_DIR}/{}", other.stem())),
    };
    let message = format!(
        "{signer} has no usable {}, so Quorate cannot sign what {name} needs",
        list(authorities.iter().map(|authority| files(authority).key))
    );
    let fix = format!("put the key on {signer} for this run, or put the listed files on {name}");
    let faults = authorities.iter().filter(|one| has_key(**one)).filter_map(|one| keys.cannot_sign.get(one).cloned());
    // By the cluster's own CA, a joiner's files are told from those that another cluster has left.
    let mut copies: BTreeSet<String> = authorities.iter().map(|authority| files(authority).certificate).collect();
    copies.insert(CLUSTER_CA.to_owned());
    let copies = inputs.observed.record(name).is_none().then(|| format!("{}: as on {signer}", list(copies)));
    let details = faults.chain(lacking.iter().copied().map(to_supply)).chain(copies);
    (!lacking.is_empty()).then(|| Code::CaKeyMissing.error(message, fix).on(name).details(details))
}

/// Of the access rules, only those of Quorate's daemon and of the features that the file turns on.
pub(super) fn is_ours(inputs: &Inputs, group: Group) -> impl Fn(&Object) -> bool {
    let cluster = inputs.cluster;
    let theirs = inputs.observed.adoption.as_ref().map(|adoption| {
        let is_daemons = |object: &Object| object.body["metadata"]["name"] == DAEMON_GROUP;
        let bare = Cluster { settings: adoption.bare.clone(), ..cluster.clone() };
        let is_balanced = adoption.is_balanced(cluster);
        let usual = render::objects(&bare, group, "").into_iter().filter(|object| !(is_balanced && is_daemons(object)));
        (usual.map(|object| object.path).collect::<BTreeSet<String>>(), adoption.objects.is_some())
    });
    move |object| theirs.as_ref().is_none_or(|(paths, has_api)| *has_api && !paths.contains(&object.path))
}

/// A member's Node keeps the labels and taints that the other tool gave it, until its roles change.
pub(super) fn marks(adoption: &Adoption, target: &Target, node: Option<&Node>, mut marks: Marks) -> Marks {
    let Some(found) = adoption.hosts.get(target.name()) else { return marks };
    let runtime = found.installation.runtime.as_ref().filter(|_| found.has_their_runtime());
    if let Some((socket, runtime)) = marks.annotations.get_mut(CRI_SOCKET).zip(runtime) {
        *socket = format!("unix://{}", runtime.socket);
    }
    let Some(node) = node else { return marks };

    marks.annotations.retain(|key, _| node.metadata.annotation(key).is_none() && !found.is_theirs());
    if [Role::ControlPlane, Role::Worker].into_iter().all(|role| found.has(role) == target.host.has(role)) {
        let is_optional = |key: &str| [WORKER_LABEL, NOT_BALANCED_LABEL].contains(&key);
        marks.labels.retain(|key, _| !is_optional(key) || target.host.labels.contains_key(key));
        let live = node.spec.taints.iter().filter(|taint| taint.key == CONTROL_PLANE);
        marks.taints.retain(|taint| taint.key != CONTROL_PLANE);
        marks.taints.extend(live.map(|taint| taint.as_written()));
    }
    marks
}

/// Once the control plane is as it should be: the kubelets move to their balancers, then kube-proxy, then what kubeadm
/// reads. Nothing moves while a control plane is silent, since its certificate may lack the new names.
pub(super) fn converge(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let Some(adoption) = inputs.observed.adoption.as_ref().filter(|adoption| adoption.objects.is_some()) else {
        return;
    };
    let core = inputs.cluster.hosts.values().filter(|host| host.is_trusted());
    let base: Vec<StepId> = core
        .flat_map(|host| graph.steps_on(Some(&host.name)))
        .chain(graph.steps_on(None))
        .chain(graph.at(Milestone::ApiReady))
        .collect();
    let patches = objects::patches(adoption, inputs.cluster);
    let nodes = || targets.iter().filter(|target| target.host.is_node());
    let moving = |target: &Target| {
        let found = adoption.hosts.get(target.name())?;
        let kubeconfig = found.installation.kubelet.as_ref()?.kubeconfig_path.clone()?;
        let is_elsewhere = found.kubelet_server().is_some_and(|server| server != balancer_url());
        (is_elsewhere && target.desired.daemon_config.is_some()).then_some(kubeconfig)
    };
    let is_absent = |name: &&NodeName| targets.iter().all(|target| target.name() != *name);
    let planes = inputs.cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let silent: Vec<&NodeName> = planes.filter(is_absent).collect();
    if !silent.is_empty() {
        if patches.proxy_server.is_some() || nodes().any(|target| moving(target).is_some()) {
            graph.findings.push(postponed("the nodes keep their API server", &silent));
        }
        return;
    }

    let mut moved: Vec<StepId> = Vec::new();
    for (target, kubeconfig) in nodes().filter_map(|target| Some((target, moving(target)?))) {
        let action = Action::PointKubelet { kubeconfig, server: balancer_url() };
        let needs = base.iter().copied().chain(graph.steps_on(Some(target.name()))).chain(moved.first().copied());
        let id = graph.add(Some(target.name()), action, needs.collect::<Vec<_>>());
        moved.push(id);
    }
    let mut needs: Vec<StepId> = base.iter().chain(&moved).copied().collect();
    let unseen: Vec<&NodeName> = inputs.observed.nodes.iter().flat_map(BTreeMap::keys).filter(is_absent).collect();
    let mut changes = Vec::new();
    match &patches.proxy_server {
        Some(_) if !unseen.is_empty() => graph.findings.push(postponed("kube-proxy keeps its API server", &unseen)),
        Some(server) => {
            for target in nodes() {
                let prepares = |action: &Action| !matches!(action, Action::PointKubelet { .. });
                let own = base.iter().copied().chain(graph.steps_that(Some(target.name()), prepares));
                needs.push(graph.add(Some(target.name()), Action::AwaitServer(server.clone()), own));
            }
            changes = patches.proxy;
        }
        None => changes = patches.proxy,
    }
    let is_reconfigured = !changes.is_empty() && !patches.proxy_undo.is_empty();
    let restart = changes.iter().rfind(|change| change.path == KUBE_PROXY).cloned();
    // Pods that refuse the configuration never get ready, and a failed wait would skip the step that puts it back.
    let changes = changes.into_iter().map(|change| Patch { is_awaited: !is_reconfigured, ..change });
    let mut needs = patch(graph, changes, needs);
    if is_reconfigured {
        needs = vec![graph.add(None, Action::ProveKubeProxy { undo: patches.proxy_undo }, needs)];
        needs = patch(graph, restart.map(|again| Patch { what: "Wait for kube-proxy".to_owned(), ..again }), needs);
    }
    patch(graph, patches.others, needs);
}

/// One after the other. Gives the steps after which all are done.
pub(super) fn patch(graph: &mut Graph, patches: impl IntoIterator<Item = Patch>, needs: Vec<StepId>) -> Vec<StepId> {
    patches.into_iter().fold(needs, |needs, patch| vec![graph.add(None, Action::PatchObject(patch), needs)])
}

fn postponed(what: &str, hosts: &[&NodeName]) -> Finding {
    let message = format!("{what} for now, since {} cannot be prepared", list(hosts));
    let fix = "list those hosts and let them answer, or remove them; then run `quorate apply`";
    Code::MovePostponed.warning(message, fix).on_all(hosts.iter().copied())
}

/// Hosts get their records only when something is to change.
pub(super) fn claim_sparingly(plan: Plan, inputs: &Inputs) -> Plan {
    let Some(adoption) = &inputs.observed.adoption else { return plan };
    let is_spared = |step: &Step| match &step.action {
        // It would only note which of the Node's own labels and taints the file names.
        Action::MarkNode(marks) => step.host.as_ref().and_then(|name| inputs.observed.node(name)).is_some_and(|node| {
            let unnoted = Marks { declared: Declared::default(), ..marks.clone() };
            node.patch_for(&unnoted).is_none()
        }),
        Action::Claim { claim, .. } => inputs.observed.stored_claim(&claim.name).is_none_or(|stored| {
            !stored.holds_too_much() && host::is_trusted(&stored.roles) == host::is_trusted(&claim.roles)
        }),
        Action::RecordSettings { .. } => adoption.recorded.is_none(),
        _ => false,
    };
    let only_looks = |action: &Action| matches!(action, Action::AwaitPod(_) | Action::AwaitNode { .. });
    if !plan.steps.iter().all(|step| is_spared(step) || only_looks(&step.action)) {
        return plan;
    }
    Plan { steps: Graph::part_of(&plan, |step| !is_spared(step)).finish().steps, ..plan }
}

/// A certificate as the operator must have it made.
pub fn to_supply(credential: &Credential) -> String {
    let profile = &credential.profile;
    let mut parts = vec![format!("signed by {}", credential.authority.stem()), format!("CN={}", profile.common_name)];
    parts.extend(profile.organization.iter().map(|group| format!("O={group}")));
    let uses = [(profile.server, "server"), (profile.client, "client")];
    parts.push(format!("for a {}", list(uses.into_iter().filter(|(is, _)| *is).map(|(_, usage)| usage))));
    let names: Vec<String> =
        profile.dns_names.iter().cloned().chain(profile.addresses.iter().map(ToString::to_string)).collect();
    parts.extend((!names.is_empty()).then(|| format!("naming {}", names.join(" "))));
    match &credential.storage {
        Storage::Kubeconfig { server, .. } => parts.push(format!("as a kubeconfig for {server}")),
        Storage::Kubelet => parts.push("with its key in the same file".to_owned()),
        Storage::Pair { .. } => {}
    }
    format!("{}: {}", list(paths_of(credential)), parts.join(", "))
}
