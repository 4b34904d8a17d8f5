//! The virtual IP, and moving the endpoint. These steps come last, and nothing that makes the cluster work waits for
//! them.
//!
//! A move goes: certificates, the virtual IP, proof that the new endpoint answers, and only then what names it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use quorate_model::base::{
    Credential, DAEMON_CONFIG, Finding, KUBE_VIP_CONFIG, KUBE_VIP_MANIFEST, Role, Service, StaticPod, Storage,
};
use quorate_model::cluster::{Cluster, Endpoint, VirtualIp};
use quorate_model::observed::{Manifest, moving_to};
use quorate_model::stored::{Candidacy, Config, EtcdAccess};

use super::founding::Start;
use super::{Action, Inputs, Plan, Site, StepId};
use crate::render::adopted::objects::{CLUSTER_INFO, KUBEADM_CONFIG};
use crate::render::change::FileChange;
use crate::render::{Group, kube_vip};

/// The objects that name the endpoint.
const NAMING_OBJECTS: [&str; 2] = [CLUSTER_INFO, KUBEADM_CONFIG];

#[derive(Clone, Debug)]
pub enum EndpointStep {
    /// Enters the host in the election, through the daemon's configuration or kube-vip's files.
    Stand {
        virtual_ip: VirtualIp,
        files: Vec<FileChange>,
    },
    /// Takes the host out of the built-in election, and waits for the address to go.
    Release {
        address: IpAddr,
        files: Vec<FileChange>,
    },
    RemoveKubeVip,
    RevokeKubeVip,
    /// Until one of the cluster's API servers answers there, with a certificate that is good for it.
    Await(Endpoint),
    /// In place of that, where the operator has waived it. It only joins the steps before it to those after it.
    Trust(Endpoint),
}

impl EndpointStep {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Stand { .. } => "offer-virtual-ip",
            Self::Release { .. } => "release-virtual-ip",
            Self::RemoveKubeVip => "remove-kube-vip",
            Self::RevokeKubeVip => "revoke-kube-vip",
            Self::Await(_) => "await-endpoint",
            Self::Trust(_) => "trust-endpoint",
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Stand { virtual_ip, .. } => {
                format!("Offer to hold the virtual IP {} (provider: {})", virtual_ip.address, virtual_ip.provider())
            }
            Self::Release { address, .. } => format!("Stop offering the virtual IP {address}"),
            Self::RemoveKubeVip => "Remove kube-vip".to_owned(),
            Self::RevokeKubeVip => "Take kube-vip's rights away".to_owned(),
            Self::Await(endpoint) => format!("Wait for the API to answer on {}", endpoint.authority()),
            Self::Trust(endpoint) => format!("Take {} on trust", endpoint.authority()),
        }
    }

    pub fn files(&self) -> &[FileChange] {
        match self {
            Self::Stand { files, .. } | Self::Release { files, .. } => files,
            _ => &[],
        }
    }
}

impl Plan {
    /// Lets the endpoint move without proof, if the finding that it could not be had was waived.
    pub fn heed_endpoint_waivers(&mut self, cluster: &Cluster, findings: &[Finding]) {
        let is_waived =
            |finding: &Finding| finding.waived && ["endpoint-unproven", "endpoint-foreign"].contains(&finding.code);
        let Some(endpoint) = cluster.settings.endpoint.as_ref().filter(|_| findings.iter().any(is_waived)) else {
            return;
        };
        for step in &mut self.steps {
            if matches!(&step.action, Action::Endpoint(EndpointStep::Await(awaited)) if awaited == endpoint) {
                step.action = Action::Endpoint(EndpointStep::Trust(endpoint.clone()));
            }
        }
    }
}

impl Site<'_> {
    /// Puts into the daemon's wanted configuration the virtual IP that it has now. Only this module's steps start and
    /// end one, so that two providers never overlap.
    pub(super) fn keeping_virtual_ip(mut self, cluster: &Cluster) -> Self {
        if let Some(running) = self.running_candidacy() {
            let wanted = self.wanted_candidacy(cluster).filter(|wanted| wanted.address == running.address);
            let kept = self.daemon_change(Some(wanted.unwrap_or(running)));
            self.needs.daemon_config = kept.map(|change| change.after).or(self.needs.daemon_config);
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
            self.needs.manifests.get(&StaticPod::ApiServer).and_then(|file| Manifest::parse(&file.path, &file.text));
        let inherited = self.facts.installation.api_server().filter(|manifest| !self.facts.owns_file(&manifest.path));
        let etcd = EtcdAccess::of(inherited.or(planned.as_ref())?)?;
        Some(Candidacy { address: virtual_ip.address, interface: virtual_ip.interface(self.facts)?.to_owned(), etcd })
    }

    /// From the daemon's configuration as the earlier steps leave it, to that with this candidacy.
    fn daemon_change(&self, virtual_ip: Option<Candidacy>) -> Option<FileChange> {
        let before = self.needs.daemon_config.clone()?;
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
pub(super) fn credential_waits(inputs: &Inputs, site: &Site, credential: &Credential) -> bool {
    let Storage::Kubeconfig { server, .. } = &credential.storage else { return false };
    let issued = site.contents.keys.issued.get(&credential.name).and_then(|issued| issued.server.as_ref());
    moving_to(&inputs.cluster.settings, inputs.survey).is_some()
        && *server == inputs.cluster.outside_url(site.host)
        && issued != Some(server)
}

/// Likewise for an object.
pub(super) fn object_waits(inputs: &Inputs, path: &str) -> bool {
    NAMING_OBJECTS.contains(&path) && moving_to(&inputs.cluster.settings, inputs.survey).is_some()
}

pub(super) fn converge(plan: &mut Plan, inputs: &Inputs, start: &Start, sites: &[Site]) {
    let planes: Vec<&Site> = sites.iter().filter(|site| site.host.has(Role::ControlPlane)).collect();
    let settings = &inputs.cluster.settings;
    let serving: Vec<StepId> = planes.iter().flat_map(|site| prerequisites(plan, site)).collect();
    let mut answering = serving.clone();
    let mut proof = None;
    if let Some(virtual_ip) = &settings.virtual_ip {
        // The old provider goes only once the new one has all that it needs.
        let retired = retire(plan, inputs, &planes, &serving);
        let standing = stand(plan, inputs, virtual_ip, &planes, &retired);
        if !standing.is_empty() || !retired.is_empty() || inputs.survey.holders_of(virtual_ip.address).is_empty() {
            answering.extend(retired.into_iter().chain(standing));
            let id = add(plan, None, EndpointStep::Await(virtual_ip.endpoint()), answering.clone());
            proof = Some(id).filter(|_| settings.endpoint == Some(virtual_ip.endpoint()));
            answering.push(id);
        }
    }
    let proof = moving_to(settings, inputs.survey)
        .map(|endpoint| proof.unwrap_or_else(|| add(plan, None, EndpointStep::Await(endpoint.clone()), answering)));
    let moved = proof.map(|proof| move_names(plan, inputs, start, sites, proof)).unwrap_or_default();
    if settings.virtual_ip.is_none() {
        retire(plan, inputs, &planes, &[serving, moved].concat());
    }
}

fn add(plan: &mut Plan, site: Option<&Site>, step: EndpointStep, needs: impl IntoIterator<Item = StepId>) -> StepId {
    plan.add(site.map(Site::name), Action::Endpoint(step), needs)
}

/// The planned steps after which a control plane has its certificates, images, rights, daemon and API server.
fn prerequisites(plan: &Plan, site: &Site) -> Vec<StepId> {
    let counts = |action: &Action| match action {
        Action::Start { service, .. } | Action::Restart { service, .. } => *service != Service::Etcd,
        Action::AwaitPod(pod) | Action::RestartPod { pod, .. } => *pod == StaticPod::ApiServer,
        Action::ApplyObjects { group, .. } => *group == Group::Access,
        Action::Claim { .. } | Action::IssueCredentials { .. } | Action::LoadImages { .. } => true,
        other => matches!(other, Action::Configure { .. }),
    };
    let steps = plan.steps.iter().filter(|step| step.host.as_ref().is_none_or(|host| host == site.name()));
    steps.filter(|step| counts(&step.action)).map(|step| step.id).collect()
}

/// Stops the providers that are no longer wanted.
fn retire(plan: &mut Plan, inputs: &Inputs, planes: &[&Site], needs: &[StepId]) -> Vec<StepId> {
    let settings = &inputs.cluster.settings;
    let is_builtin = settings.virtual_ip.as_ref().is_some_and(|own| own.kube_vip.is_none());
    let mut steps = Vec::new();
    for &site in planes {
        if let Some(Candidacy { address, .. }) = site.running_candidacy().filter(|_| !is_builtin) {
            let files = Vec::from_iter(site.daemon_change(None));
            steps.push(add(plan, Some(site), EndpointStep::Release { address, files }, needs.to_vec()));
        }
        if settings.kube_vip().is_none() && site.has_kube_vip() {
            steps.push(add(plan, Some(site), EndpointStep::RemoveKubeVip, needs.to_vec()));
        }
    }
    declare_outage(plan, inputs, steps.first());
    let had_kube_vip = inputs.survey.running().is_some_and(|claim| claim.settings.kube_vip().is_some());
    if settings.kube_vip().is_none() && (had_kube_vip || planes.iter().any(|site| site.has_kube_vip())) {
        add(plan, None, EndpointStep::RevokeKubeVip, needs.iter().chain(&steps).copied());
    }
    steps
}

fn stand(
    plan: &mut Plan,
    inputs: &Inputs,
    virtual_ip: &VirtualIp,
    planes: &[&Site],
    retired: &[StepId],
) -> Vec<StepId> {
    let mut steps: Vec<StepId> = Vec::new();
    for &site in planes {
        let files = match site.wanted_candidacy(inputs.cluster) {
            Some(candidacy) => Vec::from_iter(site.daemon_change(Some(candidacy))),
            None => {
                let render = |interface| kube_vip::files(&inputs.cluster.settings, site.host, interface);
                site.changes(&virtual_ip.interface(site.facts).map(render).unwrap_or_default())
            }
        };
        if files.is_empty() {
            continue;
        }
        // A kube-vip that runs is replaced one host at a time.
        let previous = steps.last().filter(|_| virtual_ip.kube_vip.is_some() && site.has_kube_vip());
        let needs = [prerequisites(plan, site), retired.to_vec(), Vec::from_iter(previous.copied())].concat();
        steps.push(add(plan, Some(site), EndpointStep::Stand { virtual_ip: virtual_ip.clone(), files }, needs));
    }
    if retired.is_empty() {
        declare_outage(plan, inputs, steps.first());
    }
    steps
}

fn declare_outage(plan: &mut Plan, inputs: &Inputs, step: Option<&StepId>) {
    let old = inputs.survey.running().and_then(|claim| claim.settings.virtual_ip.as_ref());
    let (Some(&step), Some(old)) = (step, old) else { return };
    plan.steps[step].disruption = match &inputs.cluster.settings.virtual_ip {
        Some(new) if new.address == old.address => (new.provider() != old.provider())
            .then(|| format!("{} does not answer while it passes to {}", old.address, new.provider())),
        _ => Some(format!("{} stops answering, so kubeconfigs that name it stop working", old.address)),
    };
}

/// Moves the kubeconfigs and objects that were held back.
fn move_names(plan: &mut Plan, inputs: &Inputs, start: &Start, sites: &[Site], proof: StepId) -> Vec<StepId> {
    let mut steps = Vec::new();
    for site in sites {
        let waiting = site.needs.credentials.iter().filter(|credential| credential_waits(inputs, site, credential));
        let credentials: Vec<Credential> = waiting.cloned().collect();
        if !credentials.is_empty() {
            let issue = Action::IssueCredentials { signer: start.signer.clone(), credentials };
            steps.push(plan.add(Some(site.name()), issue, [proof]));
        }
    }
    // An adopted cluster's are patched, once its nodes have moved.
    if inputs.survey.adoption.is_none() {
        let paths = BTreeSet::from(NAMING_OBJECTS.map(str::to_owned));
        steps.push(plan.add(None, Action::ApplyObjects { group: Group::Access, paths }, [proof]));
    }
    steps
}
