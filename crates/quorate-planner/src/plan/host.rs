//! What a host gets before it takes part: programs, keys, the container runtime, images and the daemon.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Credential, Issued, Profile, Program, Role, Service, Storage};

use super::founding::Start;
use super::images::{Images, missing_images};
use super::{Action, Inputs, Plan, Site, StepId};
use crate::render;

/// The steps that later ones wait for.
#[derive(Default)]
pub struct Prepared {
    /// After these, etcd can start.
    pub for_etcd: Vec<StepId>,
    /// After these, the kubelet can start.
    pub for_kubelet: Vec<StepId>,
    /// Loads the images that a control plane's own pods do not need, while it joins etcd or starts.
    pub late_images: Option<StepId>,
    /// The names of the credentials that are issued anew.
    pub issued: BTreeSet<String>,
}

/// Lets one host try each restart before the others follow.
#[derive(Default)]
pub struct Rollout(BTreeMap<Service, StepId>);

pub fn prepare(plan: &mut Plan, inputs: &Inputs, start: &Start, site: &Site, rollout: &mut Rollout) -> Prepared {
    let claimed: Vec<StepId> = start.found.into_iter().chain(start.claims.get(site.name()).copied()).collect();
    let mut inherited = claimed.clone();
    inherited.extend(super::adopted::inherit(plan, site, claimed));
    let claimed = inherited;
    let mut add = |action: Option<Action>, needs: &[Option<StepId>]| {
        let needs = claimed.iter().chain(needs.iter().flatten()).copied();
        action.map(|action| plan.add(Some(site.name()), action, needs))
    };
    let mut credentials =
        outdated_credentials(site, inputs.contents.now, inputs.cluster.settings.upkeep.renewal_margin());
    credentials.retain(|credential| !super::endpoint::credential_waits(inputs, site, credential));
    credentials.extend(renewed_by_upgrade(inputs, start, site, &credentials));
    let issued: BTreeSet<String> = credentials.iter().map(|credential| credential.name.clone()).collect();
    let unsignable = super::adopted::unsignable(inputs, &start.signer, site, &credentials);
    let keys = add(share_keys(inputs, start, site), &[]);
    let issue = (!issued.is_empty()).then(|| Action::IssueCredentials { signer: start.signer.clone(), credentials });
    let issue = add(issue, &[keys]);

    // Three steps, so that the runtime and etcd start while the largest programs are still on their way.
    let runtime = add(install(site, |program| Program::RUNTIME.contains(program)), &[]);
    let etcd = add(install(site, |program| [Program::Etcd, Program::Etcdutl].contains(program)), &[]);
    let rest = add(install(site, |program| *program == Program::Kubelet || program.is_cni()), &[]);
    let tools = install(site, |program| [Program::Kubectl, Program::Etcdctl].contains(program));
    let for_etcd = claimed.iter().copied().chain([keys, issue, etcd].into_iter().flatten()).collect();
    let kernel = add(prepare_kernel(site), &[]);
    let lacks_daemon = site.needs.daemon_config.is_some() && !site.contents.inspection.daemon_current;
    let daemon = add(lacks_daemon.then_some(Action::InstallDaemon), &[]);
    let files = site.changes(&site.needs.daemon_config);
    let config = add((!files.is_empty()).then_some(Action::Configure { what: "the daemon", files }), &[]);
    if !site.host.is_node() {
        add(tools, &[etcd]);
        plan.findings.extend(unsignable);
        let needs = claimed.iter().copied().chain([daemon, config].into_iter().flatten()).collect();
        run(plan, site, Service::Quorate, daemon.is_some(), needs, rollout);
        return Prepared { for_etcd, issued, ..Prepared::default() };
    }

    let files = site.changes(&site.needs.registry_files);
    let registries = add((!files.is_empty()).then_some(Action::Configure { what: "registries", files }), &[]);
    plan.findings.extend(unsignable);
    let with_claim =
        |steps: &[Option<StepId>]| claimed.iter().chain(steps.iter().flatten()).copied().collect::<Vec<_>>();
    let containerd = run(plan, site, Service::Containerd, false, with_claim(&[runtime, kernel, registries]), rollout);
    // Nothing can be scheduled on the first control planes yet, so even their kubelets need not wait for all images.
    let leads = site.host.has(Role::ControlPlane) && inputs.starts_from_nothing();
    let joins_etcd = site.host.has(Role::Etcd)
        && !inputs.survey.has_etcd_data(site.name())
        && inputs.survey.etcd.has_quorum()
        && inputs.survey.adoption.is_none();
    let is_early = |image: &str| {
        !leads && !joins_etcd || render::control_plane_images(&inputs.cluster.settings).iter().any(|it| it == image)
    };
    let (early, late) = missing_images(inputs, site).split(is_early);
    let mut load = |images: Images, earlier| {
        let needs = with_claim(&[runtime, containerd, registries, earlier]);
        images.load(site).map(|load| plan.add(Some(site.name()), load, needs))
    };
    let images = load(early, None);
    let late_images = load(late, images);
    // Only people use these, so they travel while the host starts.
    if let Some(tools) = tools {
        let id = plan.add(Some(site.name()), tools, claimed.clone());
        plan.steps[id].after.extend([rest, images].into_iter().flatten());
    }
    let balancer = run(
        plan,
        site,
        Service::Quorate,
        daemon.is_some(),
        with_claim(&[daemon, config, keys, issue, kernel]),
        rollout,
    );
    Prepared {
        for_etcd,
        for_kubelet: with_claim(&[
            keys,
            issue,
            rest,
            kernel,
            registries,
            containerd,
            images,
            balancer,
            late_images.filter(|_| !leads),
        ]),
        late_images,
        issued,
    }
}

/// Starts a service that does not run, or restarts one that runs with other files. Not for etcd.
pub fn run(
    plan: &mut Plan,
    site: &Site,
    service: Service,
    stale: bool,
    needs: Vec<StepId>,
    rollout: &mut Rollout,
) -> Option<StepId> {
    let files = site.changes(site.needs.services.get(&service)?);
    let state = site.facts.services.get(&service).cloned().unwrap_or_default();
    let stale = stale || site.is_stale(service) || !files.is_empty();
    if state.active && site.replaces(service) {
        return None;
    } else if state.active && stale {
        let needs = needs.into_iter().chain(rollout.0.get(&service).copied());
        let id = plan.add(Some(site.name()), Action::Restart { service, files }, needs);
        rollout.0.entry(service).or_insert(id);
        return Some(id);
    }
    (!state.active || !state.enabled).then(|| plan.add(Some(site.name()), Action::Start { service, files }, needs))
}

impl Site<'_> {
    pub(super) fn is_stale(&self, service: Service) -> bool {
        self.facts.record.as_ref().is_some_and(|record| record.stale.contains(&service)) || self.replaces(service)
    }
}

fn share_keys(inputs: &Inputs, start: &Start, site: &Site) -> Option<Action> {
    let mut names = render::shared_keys(site.host);
    names.retain(|name| !site.contents.keys.shared.contains_key(name));
    if let Some(adoption) = &inputs.survey.adoption {
        // The operator may keep a CA's key away from some hosts, or from all.
        let is_joining = adoption.hosts.get(site.name()).is_some_and(|found| found.is_joining(site.host));
        let signer = inputs.contents.hosts.get(&start.signer);
        names.retain(|name| is_joining && signer.is_some_and(|signer| signer.keys.shared.contains_key(name)));
    }
    (!names.is_empty() && *site.name() != start.signer).then(|| Action::ShareKeys { from: start.signer.clone(), names })
}

fn outdated_credentials(site: &Site, now: i64, margin: i64) -> Vec<Credential> {
    let outdated = |wanted: &Credential| match site.contents.keys.issued.get(&wanted.name) {
        Some(issued) if serves(issued, wanted, now, margin) => None,
        // Names stay in a certificate: a client or a peer may still depend on one.
        Some(issued) => {
            let dns_names = &wanted.profile.dns_names | &issued.profile.dns_names;
            let addresses = &wanted.profile.addresses | &issued.profile.addresses;
            Some(Credential { profile: Profile { dns_names, addresses, ..wanted.profile.clone() }, ..wanted.clone() })
        }
        None => Some(wanted.clone()),
    };
    site.needs.credentials.iter().filter(|own| !site.needs.fit.kept.contains(&own.name)).filter_map(outdated).collect()
}

/// kubeadm renews a control plane's certificates with each upgrade, and a cluster that does not renew its own relies on it.
fn renewed_by_upgrade(inputs: &Inputs, start: &Start, site: &Site, outdated: &[Credential]) -> Vec<Credential> {
    let settings = &inputs.cluster.settings;
    let is_behind =
        site.facts.installation.api_server().is_some_and(|own| own.version != Some(settings.versions.kubernetes));
    if settings.upkeep.auto_renew || !is_behind || !super::upgrade::moves_kubernetes(inputs) {
        return Vec::new();
    }
    let is_due = |own: &&Credential| {
        !own.is_kubelets()
            && !outdated.iter().any(|other| other.name == own.name)
            && super::adopted::unsignable(inputs, &start.signer, site, std::slice::from_ref(own)).is_none()
    };
    let as_issued = |own: &Credential| Some(own.clone().as_issued(site.contents.keys.issued.get(&own.name)?));
    site.needs.credentials.iter().filter(is_due).filter_map(as_issued).collect()
}

fn serves(issued: &Issued, wanted: &Credential, now: i64, margin: i64) -> bool {
    let (has, wants) = (&issued.profile, &wanted.profile);
    let in_place = match &wanted.storage {
        Storage::Kubeconfig { server, .. } => issued.server.as_ref() == Some(server),
        Storage::Pair { .. } | Storage::Kubelet => true,
    };
    // The kubelet renews its own, however short a life the cluster gives it.
    let margin = if wanted.storage == Storage::Kubelet { 0 } else { margin };
    in_place
        && issued.not_after - now > margin
        && (&has.common_name, &has.organization) == (&wants.common_name, &wants.organization)
        && has.dns_names.is_superset(&wants.dns_names)
        && has.addresses.is_superset(&wants.addresses)
}

fn install(site: &Site, belongs: impl Fn(&Program) -> bool) -> Option<Action> {
    let is_missing = |program: &Program| !site.contents.inspection.present.contains(&program.host_path());
    let programs: BTreeSet<Program> = site.needs.programs.iter().copied().filter(belongs).filter(is_missing).collect();
    (!programs.is_empty()).then_some(Action::InstallPrograms { arch: site.host.platform.arch, programs })
}

fn prepare_kernel(site: &Site) -> Option<Action> {
    let (files, kernel) = (site.changes(&site.needs.kernel_files), &site.needs.kernel);
    let is_set = kernel.sysctls.iter().all(|(key, value)| site.contents.inspection.sysctls.get(key) == Some(value));
    (!files.is_empty() || !is_set).then(|| Action::PrepareKernel { files, kernel: kernel.clone() })
}
