//! What a host gets before it takes part: programs, keys, the container runtime, images and the daemon.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Credential, Issued, NodeName, Profile, Program, Role, Service, Storage};

use super::founding::Start;
use super::images::{Images, missing_images};
use super::{Action, Graph, Inputs, Milestone, StepId, Target};
use crate::render;

/// What decides whether a service restarts, and when.
#[derive(Default)]
pub struct Rollout {
    /// The restart with which one host tries a service before the others follow.
    first: BTreeMap<Service, StepId>,
    /// The names of the credentials that each host is issued anew.
    issued: BTreeMap<NodeName, BTreeSet<String>>,
}

impl Rollout {
    pub fn is_issued(&self, host: &NodeName, credential: &str) -> bool {
        self.issued.get(host).is_some_and(|names| names.contains(credential))
    }

    /// For a restart that waits for no other host's.
    pub fn alone(&self) -> Self {
        Self { first: BTreeMap::new(), issued: self.issued.clone() }
    }
}

pub fn converge(graph: &mut Graph, inputs: &Inputs, start: &Start, targets: &[Target]) -> Rollout {
    let mut rollout = Rollout::default();
    targets.iter().for_each(|target| prepare(graph, inputs, start, target, &mut rollout));
    rollout
}

fn prepare(graph: &mut Graph, inputs: &Inputs, start: &Start, target: &Target, rollout: &mut Rollout) {
    let name = target.name();
    let mut claimed = graph.enrolled(name);
    claimed.extend(super::adopted::inherit(graph, target, claimed.clone()));
    let has_drop_ins = super::extras::before_install(graph, inputs, target, &mut claimed);
    let mut add = |action: Option<Action>, needs: &[Option<StepId>]| {
        let needs = claimed.iter().chain(needs.iter().flatten()).copied();
        action.map(|action| graph.add(Some(name), action, needs))
    };
    let mut credentials =
        outdated_credentials(target, inputs.contents.now, inputs.cluster.settings.maintenance.renewal_margin());
    credentials.retain(|credential| !super::endpoint::credential_waits(inputs, target, credential));
    credentials.extend(renewed_by_upgrade(inputs, start, target, &credentials));
    rollout.issued.insert(name.clone(), credentials.iter().map(|credential| credential.name.clone()).collect());
    let unsignable = super::adopted::unsignable(inputs, &start.signer, target, &credentials);
    let keys = add(share_keys(inputs, start, target), &[]);
    let issue =
        (!credentials.is_empty()).then(|| Action::IssueCredentials { signer: start.signer.clone(), credentials });
    let issue = add(issue, &[keys]);

    // Three steps, so that the runtime and etcd start while the largest programs are still on their way.
    let runtime = add(install(target, |program| Program::RUNTIME.contains(program)), &[]);
    let etcd = add(install(target, |program| [Program::Etcd, Program::Etcdutl].contains(program)), &[]);
    let rest = add(install(target, |program| *program == Program::Kubelet || program.is_cni()), &[]);
    let tools = install(target, |program| [Program::Kubectl, Program::Etcdctl, Program::Helm].contains(program));

    let kernel = add(prepare_kernel(target), &[]);
    let lacks_daemon = target.desired.daemon_config.is_some() && !target.contents.inspection.daemon_current;
    let daemon = add(lacks_daemon.then_some(Action::InstallDaemon), &[]);
    let files = target.changes(&target.desired.daemon_config);
    let config = add((!files.is_empty()).then_some(Action::Configure { what: "the daemon", files }), &[]);
    let files = target.changes(&target.desired.registry_files);
    let registries = add((!files.is_empty()).then_some(Action::Configure { what: "registries", files }), &[]);
    let with_claim = |steps: &[Option<StepId>]| Vec::from_iter(claimed.iter().chain(steps.iter().flatten()).copied());
    graph.findings.extend(unsignable);
    graph.reach(Some(name), Milestone::RuntimeInstalled, with_claim(&[runtime]));
    graph.reach(Some(name), Milestone::EtcdInstalled, with_claim(&[keys, issue, etcd]));
    if !target.host.is_node() {
        if let Some(tools) = tools {
            graph.add(Some(name), tools, with_claim(&[etcd]));
        }
        run(graph, target, Service::Quorate, daemon.is_some(), with_claim(&[daemon, config]), rollout);
        return;
    }
    let merger = daemon.filter(|_| !render::merges_drop_ins(&inputs.cluster.settings));
    let containerd = run(
        graph,
        target,
        Service::Containerd,
        has_drop_ins,
        with_claim(&[runtime, kernel, registries, merger]),
        rollout,
    );
    // Nothing can be scheduled on the first control planes yet, so even their kubelets need not wait for all images.
    let leads = target.host.has(Role::ControlPlane) && inputs.starts_from_nothing();
    let joins_etcd = target.host.has(Role::Etcd)
        && !inputs.observed.has_etcd_data(name)
        && inputs.observed.etcd.has_quorum()
        && inputs.observed.adoption.is_none();
    let is_early = |image: &str| {
        !leads && !joins_etcd || render::control_plane_images(&inputs.cluster.settings).iter().any(|it| it == image)
    };
    let (early, late) = missing_images(inputs, target).split(is_early);
    let mut load = |images: Images, earlier| {
        let needs = with_claim(&[runtime, containerd, registries, earlier]);
        images.load(target).map(|load| graph.add(Some(name), load, needs))
    };
    let images = load(early, None);
    let late_images = load(late, images);
    // Only people use these, so they travel while the host starts.
    if let Some(tools) = tools {
        let id = graph.add(Some(name), tools, claimed.clone());
        graph[id].after.extend([rest, images].into_iter().flatten());
    }
    let needs = with_claim(&[daemon, config, keys, issue, kernel]);
    let balancer = run(graph, target, Service::Quorate, daemon.is_some(), needs, rollout);
    let installed = with_claim(&[keys, issue, rest, kernel, registries, containerd, images, balancer]);
    graph.reach(Some(name), Milestone::NodeInstalled, installed);
    match leads {
        true => graph.reach(None, Milestone::LateImagesLoaded, late_images),
        false => graph.reach(Some(name), Milestone::ImagesLoaded, late_images),
    }
}

/// Starts a service that does not run, or restarts one that runs with other files. Not for etcd.
pub fn run(
    graph: &mut Graph,
    target: &Target,
    service: Service,
    stale: bool,
    needs: Vec<StepId>,
    rollout: &mut Rollout,
) -> Option<StepId> {
    let files = target.changes(target.desired.services.get(&service)?);
    let state = target.facts.services.get(&service).cloned().unwrap_or_default();
    let stale = stale || target.is_stale(service) || !files.is_empty();
    if state.active && target.replaces(service) {
        return None;
    } else if state.active && stale {
        let needs = needs.into_iter().chain(rollout.first.get(&service).copied());
        let id = graph.add(Some(target.name()), Action::Restart { service, files }, needs);
        rollout.first.entry(service).or_insert(id);
        return Some(id);
    }
    (!state.active || !state.enabled).then(|| graph.add(Some(target.name()), Action::Start { service, files }, needs))
}

impl Target<'_> {
    pub(super) fn is_stale(&self, service: Service) -> bool {
        self.facts.record.as_ref().is_some_and(|record| record.stale.contains(&service)) || self.replaces(service)
    }
}

fn share_keys(inputs: &Inputs, start: &Start, target: &Target) -> Option<Action> {
    let mut names = render::shared_keys(target.host);
    names.retain(|name| !target.contents.keys.shared.contains_key(name));
    if let Some(adoption) = &inputs.observed.adoption {
        // The operator may keep a CA's key away from some hosts, or from all.
        let is_joining = adoption.hosts.get(target.name()).is_some_and(|found| found.is_joining(target.host));
        let signer = inputs.contents.hosts.get(&start.signer);
        names.retain(|name| is_joining && signer.is_some_and(|signer| signer.keys.shared.contains_key(name)));
    }
    (!names.is_empty() && *target.name() != start.signer)
        .then(|| Action::ShareKeys { from: start.signer.clone(), names })
}

fn outdated_credentials(target: &Target, now: i64, margin: i64) -> Vec<Credential> {
    let outdated = |wanted: &Credential| match target.contents.keys.issued.get(&wanted.name) {
        Some(issued) if serves(issued, wanted, now, margin) => None,
        // Names stay in a certificate: a client or a peer may still depend on one.
        Some(issued) => {
            let dns_names = &wanted.profile.dns_names | &issued.profile.dns_names;
            let addresses = &wanted.profile.addresses | &issued.profile.addresses;
            Some(Credential { profile: Profile { dns_names, addresses, ..wanted.profile.clone() }, ..wanted.clone() })
        }
        None => Some(wanted.clone()),
    };
    let ours = target.desired.credentials.iter().filter(|own| !target.desired.fit.kept.contains(&own.name));
    ours.filter_map(outdated).collect()
}

/// kubeadm renews a control plane's certificates with each upgrade, and a cluster that does not renew its own relies on it.
fn renewed_by_upgrade(inputs: &Inputs, start: &Start, target: &Target, outdated: &[Credential]) -> Vec<Credential> {
    let settings = &inputs.cluster.settings;
    let is_behind =
        target.facts.installation.api_server().is_some_and(|own| own.version != Some(settings.versions.kubernetes));
    if settings.maintenance.auto_renew || !is_behind || !super::upgrade::moves_kubernetes(inputs) {
        return Vec::new();
    }
    let is_due = |own: &&Credential| {
        !own.is_kubelets()
            && !outdated.iter().any(|other| other.name == own.name)
            && super::adopted::unsignable(inputs, &start.signer, target, std::slice::from_ref(own)).is_none()
    };
    let as_issued = |own: &Credential| Some(own.clone().as_issued(target.contents.keys.issued.get(&own.name)?));
    target.desired.credentials.iter().filter(is_due).filter_map(as_issued).collect()
}

fn serves(issued: &Issued, wanted: &Credential, now: i64, margin: i64) -> bool {
    let in_place = match &wanted.storage {
        Storage::Kubeconfig { server, .. } => issued.server.as_ref() == Some(server),
        Storage::Pair { .. } | Storage::Kubelet => true,
    };
    // The kubelet renews its own, however short a life the cluster gives it.
    let margin = if wanted.storage == Storage::Kubelet { 0 } else { margin };
    in_place && issued.not_after - now > margin && render::covers(&issued.profile, &wanted.profile)
}

fn install(target: &Target, belongs: impl Fn(&Program) -> bool) -> Option<Action> {
    let is_missing = |program: &Program| !target.contents.inspection.present.contains(&program.host_path());
    let programs: BTreeSet<Program> =
        target.desired.programs.iter().copied().filter(belongs).filter(is_missing).collect();
    (!programs.is_empty()).then_some(Action::InstallPrograms { arch: target.host.platform.arch, programs })
}

fn prepare_kernel(target: &Target) -> Option<Action> {
    let (files, kernel) = (target.changes(&target.desired.kernel_files), &target.desired.kernel);
    let is_set = kernel.sysctls.iter().all(|(key, value)| target.contents.inspection.sysctls.get(key) == Some(value));
    (!files.is_empty() || !is_set).then(|| Action::PrepareKernel { files, kernel: kernel.clone() })
}
