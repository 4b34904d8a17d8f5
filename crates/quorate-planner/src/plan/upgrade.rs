//! New versions: a backup; etcd; the control plane; the nodes, each drained; and last what runs in pods.
//!
//! What is outdated is read from what runs, so a run that was killed carries on where it was.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Finding, NodeName, Program, Role, Secret, Service, StaticPod, Version, list, version_in};
use quorate_model::cluster::{Host, Versions};
use quorate_model::observed::{Cordon, Node, Runner};
use quorate_model::rpc::BackUpHere;
use quorate_model::stored::{Schedule, Subject};

use super::control_plane::Started;
use super::host::Prepared;
use super::maintenance::{cannot_spare, evicts};
use super::upkeep_step::Placed;
use super::{Action, Inputs, Plan, Site, StepId, UpkeepStep, Workloads};
use crate::plan::drain;
use crate::render::Group;
use crate::render::adopted::objects::KUBEADM_CONFIG;

/// A host's programs that are to be replaced, by the service that restarts for them.
pub(super) type Outdated = BTreeMap<Option<Service>, Placed>;

/// The versions with which a run last finished.
pub(super) fn settled(inputs: &Inputs) -> Option<Versions> {
    let recorded = inputs.survey.adoption.as_ref().and_then(|adoption| adoption.recorded.as_ref());
    let running = inputs.survey.running()?.settings.versions;
    // Another tool may have moved an adopted cluster on since; what runs then counts.
    let wanted = inputs.cluster.settings.versions.kubernetes;
    let behind = recorded.map(|settings| settings.versions.kubernetes).filter(|_| running.kubernetes == wanted);
    let is_unfinished = lags(inputs) && !kubeadm_has(inputs, wanted);
    Some(Versions { kubernetes: behind.filter(|_| is_unfinished).unwrap_or(running.kubernetes), ..running })
}

/// kubeadm stores a new version before the kubelets move, and Quorate only after.
fn kubeadm_has(inputs: &Inputs, version: Version) -> bool {
    let stored = inputs.survey.adoption.as_ref().and_then(|adoption| adoption.objects.as_ref()?.get(KUBEADM_CONFIG));
    let text = stored.and_then(|map| map["data"]["ClusterConfiguration"].as_str()).unwrap_or_default();
    text.lines().filter_map(|line| line.strip_prefix("kubernetesVersion:")).any(|own| version_in(own) == Some(version))
}

pub(super) fn moves_kubernetes(inputs: &Inputs) -> bool {
    settled(inputs).is_some_and(|old| old.kubernetes != inputs.cluster.settings.versions.kubernetes)
}

fn has_begun(inputs: &Inputs, old: &Versions) -> bool {
    let (survey, new) = (inputs.survey, inputs.cluster.settings.versions);
    let mut servers = survey.facts.values().filter_map(|facts| facts.installation.api_server()?.version);
    let mut members = survey.etcd.hosts.values().filter_map(|local| local.status.as_ref()?.version);
    servers.any(|own| own == new.kubernetes && own != old.kubernetes)
        || members.any(|own| own == new.etcd && own != old.etcd)
}

fn lags(inputs: &Inputs) -> bool {
    let wanted = inputs.cluster.settings.versions.kubernetes;
    inputs
        .survey
        .nodes
        .iter()
        .flatten()
        .any(|(_, node)| reported(node, "kubeletVersion").is_some_and(|own| own < wanted))
}

fn reported(node: &Node, field: &str) -> Option<Version> {
    version_in(node.0["status"]["nodeInfo"][field].as_str()?)
}

pub(super) fn outdated(inputs: &Inputs, host: &Host, settled: Option<Versions>) -> Outdated {
    let (survey, new) = (inputs.survey, inputs.cluster.settings.versions);
    let Some((old, facts)) = settled.zip(survey.facts.get(&host.name)) else { return Outdated::new() };
    let installation = &facts.installation;
    let own = |programs: &[Program]| -> Placed {
        programs
            .iter()
            .map(|program| (*program, program.host_path()))
            .filter(|(_, path)| facts.owns_file(path))
            .collect()
    };
    let differs =
        |field, wanted| survey.node(&host.name).and_then(|node| reported(node, field)).is_some_and(|own| own != wanted);
    let mut outdated = Outdated::new();

    // A node that was away during an upgrade catches up. On an adopted cluster, an old kubelet may be meant so.
    let moves = old.kubernetes != new.kubernetes || facts.owns_file(&Program::Kubelet.host_path());
    if let Some(kubelet) = installation.kubelet.as_ref().filter(|_| moves && differs("kubeletVersion", new.kubernetes))
    {
        let programs = own(&[Program::Kubectl]).into_iter().chain([(Program::Kubelet, kubelet.program.clone())]);
        outdated.insert(Some(Service::Kubelet), programs.collect());
    }
    if old.containerd != new.containerd && differs("containerRuntimeVersion", new.containerd) {
        outdated.insert(Some(Service::Containerd), own(&[Program::Containerd, Program::ContainerdShim, Program::Ctr]));
    }
    let unattended = [(old.runc != new.runc, &[Program::Runc][..]), (old.cni != new.cni, &Program::CNI[..])];
    outdated.insert(None, unattended.into_iter().filter(|(moves, _)| *moves).flat_map(|(_, all)| own(all)).collect());
    let member = survey.etcd.hosts.get(&host.name).and_then(|local| local.status.as_ref()?.version);
    if let Some(Runner::Unit { program, .. }) = installation.etcd.as_ref().map(|etcd| &etcd.runner)
        && old.etcd != new.etcd
        && member.is_some_and(|own| own != new.etcd)
    {
        let programs = own(&Program::ETCD).into_iter().chain([(Program::Etcd, program.clone())]);
        outdated.insert(Some(Service::Etcd), programs.collect());
    }
    outdated.retain(|_, programs| !programs.is_empty());
    outdated
}

impl Site<'_> {
    pub(super) fn replaces(&self, service: Service) -> bool {
        self.outdated.contains_key(&Some(service))
    }
}

#[derive(Default)]
pub(super) struct Upgrade {
    backup: Option<StepId>,
    sent: BTreeMap<NodeName, StepId>,
}

impl Upgrade {
    /// Nothing restarts before the backup is taken and the host has its new programs.
    pub fn begin(
        plan: &mut Plan,
        inputs: &Inputs,
        sites: &[Site],
        prepared: &mut BTreeMap<NodeName, Prepared>,
    ) -> Self {
        let (mut upgrade, new) = (Self::default(), inputs.cluster.settings.versions);
        let Some((old, running)) = settled(inputs).zip(inputs.survey.running()) else { return upgrade };
        if (old.kubernetes, old.etcd) != (new.kubernetes, new.etcd) {
            plan.findings.extend(unfit(inputs, sites));
            // A resumed run's backup would push out the one from before the upgrade.
            let source = inputs.survey.ready_api_servers().next().filter(|_| !has_begun(inputs, &old));
            upgrade.backup = source.map(|host| {
                let (cluster, settings) = (running.cluster.clone(), running.settings.clone());
                let recipients = inputs
                    .cluster
                    .settings
                    .supplied
                    .backups
                    .as_ref()
                    .and_then(Schedule::read)
                    .map(|own| own.recipients);
                let subject = Subject {
                    host: host.clone(),
                    cluster,
                    settings,
                    spec: inputs.cluster.settings.supplied.spec.clone().unwrap_or_else(|| Secret::new("")),
                };
                plan.add(
                    Some(host),
                    UpkeepStep::BackUp(Box::new(BackUpHere { subject, recipients })).into(),
                    prepared.get(host).into_iter().flat_map(|own| own.for_etcd.clone()),
                )
            });
        }
        for site in sites {
            let Some(prepared) = prepared.get_mut(site.name()) else { continue };
            let programs: Placed =
                site.outdated.values().flatten().map(|(program, path)| (*program, path.clone())).collect();
            plan.findings.extend(packaged(site, &programs).into_iter().chain(dropped_flag(site, new.kubernetes)));
            let send = UpkeepStep::SendPrograms { arch: site.host.platform.arch, programs };
            let sent = (!site.outdated.is_empty())
                .then(|| plan.add(Some(site.name()), send.into(), prepared.for_etcd.clone()));
            upgrade.sent.extend(sent.map(|id| (site.name().clone(), id)));
            prepared.for_etcd.extend(upgrade.backup.into_iter().chain(sent));
            prepared.for_kubelet.extend(upgrade.backup);
        }
        upgrade
    }

    /// Follows the control plane's steps. Whatever uses the API then waits for the last node.
    pub fn nodes(
        &self,
        plan: &mut Plan,
        inputs: &Inputs,
        sites: &[Site],
        prepared: &BTreeMap<NodeName, Prepared>,
        started: &mut Started,
    ) {
        replace_etcd(plan, sites);
        let cordon = |site: &Site| inputs.survey.node(site.name())?.own_cordon();
        let held = sites.iter().filter(|site| cordon(site) == Some(Cordon::Reboot));
        plan.findings.extend(held.map(|site| drain::left_by_reboot(site.name())));
        let is_left_cordoned = |site: &&Site| !is_drained(site) && cordon(site) == Some(Cordon::Drained);
        if !moves_kubernetes(inputs) && sites.iter().all(|site| site.outdated.is_empty() && !is_left_cordoned(&site)) {
            return;
        }
        let restarts = plan
            .steps
            .iter()
            .filter(|step| step.action.restarts().is_some() || matches!(step.action, Action::AwaitPod(_)));
        let mut gate: Vec<StepId> = restarts.map(|step| step.id).chain(self.backup).chain(started.api).collect();
        // A killed run's node must take pods again before the next one is drained.
        for site in sites.iter().filter(is_left_cordoned) {
            gate.extend(started.kubelets.get(site.name()));
            plan.then(Some(site.name()), UpkeepStep::AwaitKubelet(None).into(), &mut gate);
            plan.then(Some(site.name()), UpkeepStep::Uncordon(Cordon::Drained).into(), &mut gate);
        }
        let due = sites.iter().filter(|site| site.outdated.keys().any(|service| *service != Some(Service::Etcd)));
        let (servers, workers): (Vec<&Site>, Vec<&Site>) = due.partition(|site| site.host.has(Role::ControlPlane));
        let upgrade = |plan: &mut Plan, site: &Site, after: &[StepId]| {
            let needs = after.iter().chain(&prepared[site.name()].for_kubelet).chain(self.sent.get(site.name()));
            upgrade_node(plan, inputs, site, needs.copied().collect())
        };
        for site in servers.iter().chain(workers.first()) {
            gate = upgrade(plan, site, &gate);
        }
        let mut lanes =
            vec![gate; usize::from(inputs.cluster.settings.upkeep.max_unavailable.max(1)).min(workers.len().max(1))];
        for (index, site) in workers.iter().skip(1).enumerate() {
            let lane = index % lanes.len();
            lanes[lane] = upgrade(plan, site, &lanes[lane]);
        }
        let nodes: BTreeSet<NodeName> =
            sites.iter().filter(|site| site.replaces(Service::Kubelet)).map(|site| site.name().clone()).collect();
        let version = inputs.cluster.settings.versions.kubernetes;
        if !servers.is_empty() || !workers.is_empty() || moves_kubernetes(inputs) {
            started.api = Some(plan.add(None, UpkeepStep::ConfirmUpgrade { nodes, version }.into(), lanes.concat()));
        }
    }

    /// Follows the objects' steps. A node that is down holds a DaemonSet's update up, so then there is no wait.
    pub fn conclude(plan: &mut Plan, inputs: &Inputs) {
        let is_whole = inputs.survey.nodes.iter().flatten().all(|(_, node)| node.is_ready());
        let proxy =
            plan.steps.iter().find(|step| matches!(step.action, Action::ApplyObjects { group: Group::KubeProxy, .. }));
        if let Some(applied) = proxy.map(|step| step.id).filter(|_| is_whole && moves_kubernetes(inputs)) {
            plan.add(None, UpkeepStep::AwaitWorkloads(Workloads::KubeProxy).into(), [applied]);
        }
    }
}

/// etcd's planner has put the restarts in their order, and said what they cost.
fn replace_etcd(plan: &mut Plan, sites: &[Site]) {
    let members = sites.iter().filter_map(|site| Some((site.name(), site.outdated.get(&Some(Service::Etcd))?)));
    for (name, programs) in members {
        for step in plan.steps.iter_mut().filter(|step| step.host.as_ref() == Some(name)) {
            if let Action::Restart { service: Service::Etcd, files } = &step.action {
                let (programs, files) = (programs.clone(), files.clone());
                step.action = UpkeepStep::Replace { service: Some(Service::Etcd), programs, files }.into();
            }
        }
    }
}

fn is_drained(site: &Site) -> bool {
    site.replaces(Service::Kubelet) || site.replaces(Service::Containerd)
}

fn upgrade_node(plan: &mut Plan, inputs: &Inputs, site: &Site, mut last: Vec<StepId>) -> Vec<StepId> {
    let mut then = |plan: &mut Plan, action: Action| plan.then(Some(site.name()), action, &mut last);
    if is_drained(site) {
        let drain = then(plan, Action::Drain { cordon: Cordon::Drained, is_abandoned: false });
        plan.steps[drain].disruption = Some(evicts(site.name()));
    }
    for (&service, programs) in site.outdated.iter().filter(|(service, _)| **service != Some(Service::Etcd)) {
        let files = site.changes(service.and_then(|service| site.needs.services.get(&service)).into_iter().flatten());
        then(plan, UpkeepStep::Replace { service, programs: programs.clone(), files }.into());
    }
    if is_drained(site) {
        let version = site.replaces(Service::Kubelet).then_some(inputs.cluster.settings.versions.kubernetes);
        then(plan, UpkeepStep::AwaitKubelet(version).into());
        for pod in StaticPod::ALL.into_iter().filter(|_| site.host.has(Role::ControlPlane)) {
            then(plan, Action::AwaitPod(pod));
        }
        if inputs.survey.has_etcd_data(site.name()) {
            then(plan, Action::AwaitQuorum { members: [site.name().clone()].into() });
        }
        then(plan, UpkeepStep::Uncordon(Cordon::Drained).into());
    }
    last
}

/// A control plane that is left behind would come back too old, and a joiner would start too new.
fn unfit(inputs: &Inputs, sites: &[Site]) -> Vec<Finding> {
    let survey = inputs.survey;
    let has_joined = |host: &Host| {
        let installation = survey.facts.get(&host.name).map(|facts| &facts.installation);
        sites.iter().any(|site| *site.name() == host.name)
            && (!host.has(Role::Etcd) || survey.has_etcd_data(&host.name))
            && (!host.has(Role::ControlPlane) || installation.is_some_and(|own| own.api_server().is_some()))
    };
    let absent: Vec<&NodeName> = inputs
        .cluster
        .hosts
        .values()
        .filter(|host| host.is_trusted() && !has_joined(host))
        .map(|host| &host.name)
        .collect();
    let mut findings = Vec::from_iter(cannot_spare(survey, survey.etcd.hosts.keys(), "an upgrade"));
    if !absent.is_empty() {
        let message = format!("an upgrade needs every control plane and etcd member, and lacks {}", list(&absent));
        let fix = "with the old versions in the file, `quorate apply` brings hosts in, and `quorate remove` takes a dead one out";
        findings.push(Finding::error("upgrade-needs-all", message, fix).on_all(absent));
    } else if survey.nodes.is_none() {
        let fix = "write the old versions and run `quorate apply`, which puts the old control plane back; or see `quorate doctor`";
        findings.push(Finding::error("api-unavailable", "no API server answers, so an upgrade cannot go on", fix));
    }
    findings
}

/// kubeadm gave every kubelet this flag until 1.34.
fn dropped_flag(site: &Site, version: Version) -> Option<Finding> {
    const FLAG: &str = "pod-infra-container-image";
    let has_it = site.facts.installation.kubelet.as_ref()?.flags.contains_key(FLAG);
    let message = format!("the kubelet of {} has --{FLAG}, with which {version} does not start", site.name());
    let fix = "take it out of /var/lib/kubelet/kubeadm-flags.env, or wherever else it is set";
    (has_it && version.minor >= 35 && site.replaces(Service::Kubelet))
        .then(|| Finding::error("flag-rejected", message, fix).on(site.name()))
}

fn packaged(site: &Site, programs: &Placed) -> Option<Finding> {
    let theirs: Vec<&String> = programs.values().filter(|path| !site.facts.owns_file(path)).collect();
    let message = format!("the upgrade replaces {}, which Quorate did not install", list(&theirs));
    let fix = "if a package holds it, keep the package manager from replacing it again, as with `apt-mark hold`";
    (!theirs.is_empty()).then(|| Finding::warning("program-theirs", message, fix).on(site.name()))
}
