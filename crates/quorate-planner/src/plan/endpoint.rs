//! The virtual IP, and moving the endpoint. These steps come last, and nothing that makes the cluster work waits for
//! them.
//!
//! A move goes: certificates, the virtual IP, proof that the new endpoint answers, and only then what names it.

use quorate_model::observed::KUBEADM_CONFIG;
use std::collections::BTreeSet;

use quorate_model::base::{
    Code, Credential, DAEMON_CONFIG, Finding, KUBE_VIP_CONFIG, KUBE_VIP_MANIFEST, Role, Service, StaticPod, Storage,
};
use quorate_model::cluster::{Cluster, VirtualIp};
use quorate_model::observed::{Manifest, moving_to};
use quorate_model::stored::{Candidacy, Config, EtcdAccess};

use super::founding::Start;
use super::{Action, Disruption, Graph, Inputs, Plan, StepId, Target};
use crate::render::adopted::objects::CLUSTER_INFO;
use crate::render::change::FileChange;
use crate::render::{Group, kube_vip};

/// The objects that name the endpoint.
const NAMING_OBJECTS: [&str; 2] = [CLUSTER_INFO, KUBEADM_CONFIG];

impl Plan {
    /// Lets the endpoint move without proof, if the finding that it could not be had was waived.
    pub fn heed_endpoint_waivers(&mut self, cluster: &Cluster, findings: &[Finding]) {
        let is_waived = |finding: &Finding| {
            finding.waived && [Code::EndpointUnproven, Code::EndpointForeign].contains(&finding.code)
        };
        let Some(endpoint) = cluster.settings.endpoint.as_ref().filter(|_| findings.iter().any(is_waived)) else {
            return;
        };
        for step in &mut self.steps {
            if matches!(&step.action, Action::AwaitEndpoint(awaited) if awaited == endpoint) {
                step.action = Action::TrustEndpoint(endpoint.clone());
            }
        }
    }
}

impl Target<'_> {
    /// Puts into the daemon's wanted configuration the virtual IP that it has now. Only this module's steps start and
    /// end one, so that two providers never overlap.
    pub(super) fn keeping_virtual_ip(mut self, cluster: &Cluster) -> Self {
        if let Some(running) = self.running_candidacy() {
            let wanted = self.wanted_candidacy(cluster).filter(|wanted| wanted.address == running.address);
            let kept = self.daemon_change(Some(wanted.unwrap_or(running)));
            self.desired.daemon_config = kept.map(|change| change.after).or(self.desired.daemon_config);
        }
        self
    }

    fn running_candidacy(&self) -> Option<Candidacy> {
        Config::parse(self.contents.inspection.files.get(DAEMON_CONFIG)?.text.as_bytes()).ok()?.virtual_ip
    }

    fn wanted_candidacy(&self, cluster: &Cluster) -> Option<Candidacy> {
        let is_plane = self.host.has(Role::ControlPlane);
        let virtual_ip = cluster.settings.virtual_ip.as_ref().filter(|own| is_plane && own.kube_vip.is_none())?;
        let planned =
            self.desired.manifests.get(&StaticPod::ApiServer).and_then(|file| Manifest::parse(&file.path, &file.text));
        let inherited = self.facts.installation.api_server().filter(|manifest| !self.facts.owns_file(&manifest.path));
        let etcd = EtcdAccess::of(inherited.or(planned.as_ref())?)?;
        Some(Candidacy { address: virtual_ip.address, interface: virtual_ip.interface(self.facts)?.to_owned(), etcd })
    }

    /// From the daemon's configuration as the earlier steps leave it, to that with this candidacy.
    fn daemon_change(&self, virtual_ip: Option<Candidacy>) -> Option<FileChange> {
        let before = self.desired.daemon_config.clone()?;
        let after = Config { virtual_ip, ..Config::parse(before.text.as_bytes()).ok()? }.to_file();
        (before != after).then_some(FileChange { before: Some(before), after })
    }

    /// An adopted cluster may have one of its own, which stays.
    fn has_kube_vip(&self) -> bool {
        let is_adopted = self.facts.record.as_ref().is_some_and(|record| record.is_adopted());
        let is_ours = |path: &str| !is_adopted || self.facts.owns_file(path);
        [KUBE_VIP_MANIFEST, KUBE_VIP_CONFIG]
            .iter()
            .any(|path| self.contents.inspection.files.contains_key(*path) && is_ours(path))
    }
}

/// Whether a kubeconfig must wait until the new endpoint has answered.
pub(super) fn credential_waits(inputs: &Inputs, target: &Target, credential: &Credential) -> bool {
    let Storage::Kubeconfig { server, .. } = &credential.storage else { return false };
    let issued = target.contents.keys.issued.get(&credential.name).and_then(|issued| issued.server.as_ref());
    moving_to(&inputs.cluster.settings, inputs.observed).is_some()
        && *server == inputs.cluster.outside_url(target.host)
        && issued != Some(server)
}

/// Likewise for an object.
pub(super) fn object_waits(inputs: &Inputs, path: &str) -> bool {
    NAMING_OBJECTS.contains(&path) && moving_to(&inputs.cluster.settings, inputs.observed).is_some()
}

pub(super) fn converge(graph: &mut Graph, inputs: &Inputs, start: &Start, targets: &[Target]) {
    let planes: Vec<&Target> = targets.iter().filter(|target| target.host.has(Role::ControlPlane)).collect();
    let settings = &inputs.cluster.settings;
    let serving: Vec<StepId> = planes.iter().flat_map(|target| prerequisites(graph, target)).collect();
    let mut answering = serving.clone();
    let mut proof = None;
    if let Some(virtual_ip) = &settings.virtual_ip {
        // The old provider goes only once the new one has all that it needs.
        let retired = retire(graph, inputs, &planes, &serving);
        let standing = stand(graph, inputs, virtual_ip, &planes, &retired);
        if !standing.is_empty() || !retired.is_empty() || inputs.observed.holders_of(virtual_ip.address).is_empty() {
            answering.extend(retired.into_iter().chain(standing));
            let id = graph.add(None, Action::AwaitEndpoint(virtual_ip.endpoint()), answering.clone());
            proof = Some(id).filter(|_| settings.endpoint == Some(virtual_ip.endpoint()));
            answering.push(id);
        }
    }
    let proof = moving_to(settings, inputs.observed)
        .map(|endpoint| proof.unwrap_or_else(|| graph.add(None, Action::AwaitEndpoint(endpoint.clone()), answering)));
    let moved = proof.map(|proof| move_names(graph, inputs, start, targets, proof)).unwrap_or_default();
    if settings.virtual_ip.is_none() {
        retire(graph, inputs, &planes, &[serving, moved].concat());
    }
}

/// The planned steps after which a control plane has its certificates, images, rights, daemon and API server.
fn prerequisites(graph: &Graph, target: &Target) -> Vec<StepId> {
    let counts = |action: &Action| match action {
        Action::Start { service, .. } | Action::Restart { service, .. } => *service != Service::Etcd,
        Action::AwaitPod(pod) | Action::RestartPod { pod, .. } => *pod == StaticPod::ApiServer,
        Action::ApplyObjects { group, .. } => *group == Group::Access,
        Action::Claim { .. } | Action::IssueCredentials { .. } | Action::LoadImages { .. } => true,
        other => matches!(other, Action::Configure { .. }),
    };
    [graph.steps_that(None, counts), graph.steps_that(Some(target.name()), counts)].concat()
}

/// Stops the providers that are no longer wanted.
fn retire(graph: &mut Graph, inputs: &Inputs, planes: &[&Target], needs: &[StepId]) -> Vec<StepId> {
    let settings = &inputs.cluster.settings;
    let is_builtin = settings.virtual_ip.as_ref().is_some_and(|own| own.kube_vip.is_none());
    let mut steps = Vec::new();
    for &target in planes {
        if let Some(Candidacy { address, .. }) = target.running_candidacy().filter(|_| !is_builtin) {
            let files = Vec::from_iter(target.daemon_change(None));
            steps.push(graph.add(Some(target.name()), Action::ReleaseVirtualIp { address, files }, needs.to_vec()));
        }
        if settings.kube_vip().is_none() && target.has_kube_vip() {
            steps.push(graph.add(Some(target.name()), Action::RemoveKubeVip, needs.to_vec()));
        }
    }
    declare_outage(graph, inputs, steps.first());
    let had_kube_vip = inputs.observed.running().is_some_and(|claim| claim.settings.kube_vip().is_some());
    if settings.kube_vip().is_none() && (had_kube_vip || planes.iter().any(|target| target.has_kube_vip())) {
        graph.add(None, Action::RevokeKubeVip, needs.iter().chain(&steps).copied());
    }
    steps
}

fn stand(
    graph: &mut Graph,
    inputs: &Inputs,
    virtual_ip: &VirtualIp,
    planes: &[&Target],
    retired: &[StepId],
) -> Vec<StepId> {
    let mut steps: Vec<StepId> = Vec::new();
    for &target in planes {
        let files = match target.wanted_candidacy(inputs.cluster) {
            Some(candidacy) => Vec::from_iter(target.daemon_change(Some(candidacy))),
            None => {
                let render = |interface| kube_vip::files(&inputs.cluster.settings, target.host, interface);
                target.changes(&virtual_ip.interface(target.facts).map(render).unwrap_or_default())
            }
        };
        if files.is_empty() {
            continue;
        }
        // A kube-vip that runs is replaced one host at a time.
        let previous = steps.last().filter(|_| virtual_ip.kube_vip.is_some() && target.has_kube_vip());
        let needs = [prerequisites(graph, target), retired.to_vec(), Vec::from_iter(previous.copied())].concat();
        let offer = Action::OfferVirtualIp { virtual_ip: virtual_ip.clone(), files };
        steps.push(graph.add(Some(target.name()), offer, needs));
    }
    if retired.is_empty() {
        declare_outage(graph, inputs, steps.first());
    }
    steps
}

fn declare_outage(graph: &mut Graph, inputs: &Inputs, step: Option<&StepId>) {
    let old = inputs.observed.running().and_then(|claim| claim.settings.virtual_ip.as_ref());
    let (Some(&step), Some(old)) = (step, old) else { return };
    graph[step].disruption = match &inputs.cluster.settings.virtual_ip {
        Some(new) if new.address == old.address => (new.provider() != old.provider())
            .then(|| Disruption::VirtualIpMoves(old.address, new.provider().to_string())),
        _ => Some(Disruption::VirtualIpEnds(old.address)),
    };
}

/// Moves the kubeconfigs and objects that were held back.
fn move_names(graph: &mut Graph, inputs: &Inputs, start: &Start, targets: &[Target], proof: StepId) -> Vec<StepId> {
    let mut steps = Vec::new();
    for target in targets {
        let waiting =
            target.desired.credentials.iter().filter(|credential| credential_waits(inputs, target, credential));
        let credentials: Vec<Credential> = waiting.cloned().collect();
        if !credentials.is_empty() {
            let issue = Action::IssueCredentials { signer: start.signer.clone(), credentials };
            steps.push(graph.add(Some(target.name()), issue, [proof]));
        }
    }
    // An adopted cluster's are patched, once its nodes have moved.
    if inputs.observed.adoption.is_none() {
        let paths = BTreeSet::from(NAMING_OBJECTS.map(str::to_owned));
        steps.push(graph.add(None, Action::ApplyObjects { group: Group::Access, paths }, [proof]));
    }
    steps
}
