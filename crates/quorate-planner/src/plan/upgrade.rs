//! New versions: a backup; etcd; the control plane; the nodes, each drained; and last what runs in pods.
//!
//! What is outdated is read from what runs, so a run that was killed carries on where it was.

use crate::plan::Plan;
use quorate_model::cluster::Package;
use quorate_model::observed::AdoptedHost;
use quorate_model::spec::Hook;
use std::collections::BTreeMap;
use std::collections::BTreeSet;

use quorate_model::base::{
    Code, Finding, NodeName, Program, Role, Secret, Service, StaticPod, Version, list, version_in,
};
use quorate_model::cluster::{Host, Versions};
use quorate_model::observed::{Cordon, Runner};
use quorate_model::rpc::BackUpHere;
use quorate_model::stored::Subject;

use super::outage::cannot_spare;
use super::{Action, Graph, Inputs, Milestone, StepId, Target, Workloads, outage};
use crate::plan::{ProgramPaths, drain};
use crate::render::bundle;
use crate::resolve::route;

/// A host's programs that are to be replaced, by the service that restarts for them.
pub(super) type Outdated = BTreeMap<Option<Service>, ProgramPaths>;

pub(super) fn moves_kubernetes(inputs: &Inputs) -> bool {
    inputs.observed.settled().is_some_and(|old| old.kubernetes != inputs.cluster.settings.versions.kubernetes)
}

fn has_begun(inputs: &Inputs, old: &Versions) -> bool {
    let (observed, new) = (inputs.observed, inputs.cluster.settings.versions);
    let mut servers = observed.facts.values().filter_map(|facts| facts.installation.api_server()?.version);
    let mut members = observed.etcd.hosts.values().filter_map(|local| local.status.as_ref()?.version);
    servers.any(|own| own == new.kubernetes && own != old.kubernetes)
        || members.any(|own| own == new.etcd && own != old.etcd)
}

pub(super) fn outdated(inputs: &Inputs, host: &Host, settled: Option<Versions>) -> Outdated {
    let (observed, new) = (inputs.observed, inputs.cluster.settings.versions);
    let Some((old, facts)) = settled.zip(observed.facts.get(&host.name)) else { return Outdated::new() };
    let installation = &facts.installation;
    let own = |programs: &[Program]| -> ProgramPaths {
        let paths = programs.iter().map(|program| (*program, program.host_path()));
        paths.filter(|(_, path)| facts.owns_file(path)).collect()
    };
    let reported = observed.node(&host.name).map(|node| node.status.node_info.clone()).unwrap_or_default();
    let mut outdated = Outdated::new();
    let is_theirs = observed
        .adoption
        .as_ref()
        .is_some_and(|all| all.hosts.get(&host.name).is_some_and(AdoptedHost::has_their_runtime));
    for (package, service) in
        [(Package::Containerd, Some(Service::Containerd)), (Package::Runc, None), (Package::Cni, None)]
    {
        let (moves, wanted) = (old.of(package) != new.of(package), new.of(package));
        // The program on the disk may be the new one already, while the old one runs.
        let running = reported.container_runtime_version.as_deref().filter(|_| service.is_some()).and_then(version_in);
        let running = running.or_else(|| observed.runtime_version(&host.name, package));
        let programs = if is_theirs {
            // What the operator has installed is replaced only on request, and never by something older.
            let is_due =
                inputs.cluster.settings.given.has(package.field()) && running.map_or(moves, |own| own < wanted);
            let found = installation.runtime.iter().flat_map(|runtime| &runtime.programs);
            let found = found.filter(|(program, _)| is_due && package.programs().contains(program));
            found.map(|(program, found)| (*program, found.path.clone())).collect()
        } else {
            let is_past = |own: Version| own > wanted && !inputs.cluster.onward.is_empty();
            // A killed run may have replaced some of a package's programs.
            let is_due = moves && (service.is_none() || running.is_some_and(|own| own != wanted && !is_past(own)));
            own(if is_due { package.programs() } else { &[] })
        };
        outdated.entry(service).or_default().extend(programs);
    }
    if !host.has(Role::Etcd) && old.etcd != new.etcd {
        outdated.entry(None).or_default().extend(own(&Program::ETCD));
    }
    outdated.retain(|_, programs| !programs.is_empty());
    // A node that was away during an upgrade catches up. On an adopted cluster, an old kubelet may be meant so.
    let goes_on = old.kubernetes != inputs.cluster.goal().kubernetes;
    let is_due = |own: Version| {
        let is_drained = outdated.contains_key(&Some(Service::Containerd));
        own != new.kubernetes
            && (goes_on || facts.owns_file(&Program::Kubelet.host_path()))
            && (is_drained || route::moves_kubelet(own, &new, &inputs.cluster.onward))
    };
    if let Some(kubelet) =
        installation.kubelet.as_ref().filter(|_| observed.kubelet_version(&host.name).is_some_and(is_due))
    {
        let programs = own(&[Program::Kubectl]).into_iter().chain([(Program::Kubelet, kubelet.program.clone())]);
        outdated.insert(Some(Service::Kubelet), programs.collect());
    }
    let member = observed.etcd.hosts.get(&host.name).and_then(|local| local.status.as_ref()?.version);
    if let Some(Runner::Unit { program, .. }) = installation.etcd.as_ref().map(|etcd| &etcd.runner)
        && old.etcd != new.etcd
        && member.is_some_and(|own| own != new.etcd)
    {
        let programs = own(&Program::ETCD).into_iter().chain([(Program::Etcd, program.clone())]);
        outdated.insert(Some(Service::Etcd), programs.collect());
    }
    outdated
}

/// The images that later stages would have a control plane pull, as a plan that is checked and never run.
pub fn later_pulls(inputs: &Inputs) -> Plan {
    let mut graph = Graph::default();
    let planes = inputs.cluster.with_role(Role::ControlPlane);
    for host in planes.filter(|host| inputs.observed.facts.contains_key(&host.name)).take(1) {
        let arch = host.platform.arch;
        let archived = || inputs.archives.get(&arch).into_iter().flatten().flat_map(|archive| &archive.references);
        let held = inputs.contents.hosts.get(&host.name).and_then(|contents| contents.policy.images.as_ref());
        let stages = inputs.cluster.stages().skip(1).filter(|_| held.is_some());
        let mut images = BTreeSet::from_iter(stages.flat_map(|stage| bundle::images(&stage, inputs.observed)));
        images.retain(|image| !archived().chain(held.into_iter().flatten()).any(|own| own == image));
        graph.add(
            Some(&host.name),
            Action::LoadImages { arch, archives: Vec::new(), pulls: Vec::from_iter(images) },
            [],
        );
    }
    graph.finish()
}

impl Target<'_> {
    pub(super) fn replaces(&self, service: Service) -> bool {
        self.outdated.contains_key(&Some(service))
    }
}

/// Nothing restarts before the backup is taken and the host has its new programs.
pub(super) fn begin(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let (secrets, new) = (&inputs.cluster.secrets, inputs.cluster.settings.versions);
    let Some((old, running)) = inputs.observed.settled().zip(inputs.observed.running()) else { return };
    let installed =
        |graph: &Graph, host| [graph.on(host, Milestone::EtcdInstalled), graph.at(Milestone::PathsOpen)].concat();
    if (old.kubernetes, old.etcd) != (new.kubernetes, new.etcd) {
        graph.findings.extend(unfit(inputs, targets));
        // A resumed run's backup would push out the one from before the upgrade.
        if let Some(host) = inputs.observed.ready_api_servers().next().filter(|_| !has_begun(inputs, &old)) {
            let recipients = secrets.schedule().map(|own| own.recipients);
            let spec = secrets.spec.clone().unwrap_or_else(|| Secret::new(""));
            let subject = Subject {
                host: host.clone(),
                cluster: running.cluster.clone(),
                settings: running.settings.clone(),
                spec,
            };
            let backup = Action::BackUp(Box::new(BackUpHere { subject, recipients }));
            let backup = graph.add(Some(host), backup, installed(graph, host));
            graph.reach(None, Milestone::BackedUp, [backup]);
        }
    }
    for target in targets.iter().filter(|target| !target.outdated.is_empty()) {
        let programs: ProgramPaths = target.outdated.values().flat_map(Clone::clone).collect();
        graph.findings.extend(packaged(target, &programs));
        let send = Action::SendPrograms { arch: target.host.platform.arch, programs };
        let sent = graph.add(Some(target.name()), send, installed(graph, target.name()));
        graph.reach(Some(target.name()), Milestone::ProgramsSent, [sent]);
    }
}

/// Whatever uses the API waits for the last node.
pub(super) fn nodes(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let confirmed = upgrade_nodes(graph, inputs, targets);
    let ready = confirmed.map_or_else(|| graph.at(Milestone::ControlPlaneReady), |id| vec![id]);
    graph.reach(None, Milestone::ApiReady, ready);
}

fn upgrade_nodes(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) -> Option<StepId> {
    let cordon = |target: &Target| inputs.observed.node(target.name())?.own_cordon();
    let held = targets.iter().filter(|target| cordon(target) == Some(Cordon::Reboot));
    graph.findings.extend(held.map(|target| drain::left_by_reboot(target.name())));
    let is_left_cordoned = |target: &&Target| !is_drained(target) && cordon(target) == Some(Cordon::Drained);
    if !moves_kubernetes(inputs)
        && targets.iter().all(|target| target.outdated.is_empty() && !is_left_cordoned(&target))
    {
        return None;
    }
    let restarts = graph.all_that(|action| action.restarts().is_some() || matches!(action, Action::AwaitPod(_)));
    let mut gate = [restarts.collect(), graph.at(Milestone::BackedUp), graph.at(Milestone::ControlPlaneReady)].concat();
    // A killed run's node must take pods again before the next one is drained.
    for target in targets.iter().filter(is_left_cordoned) {
        gate.extend(graph.on(target.name(), Milestone::KubeletStarted));
        graph.then(Some(target.name()), Action::AwaitKubelet(None), &mut gate);
        super::extras::hook(inputs.cluster, inputs.observed, target.name(), Hook::AfterUpgrade)
            .map(|hook| graph.then(Some(target.name()), hook, &mut gate));
        graph.then(Some(target.name()), Action::Uncordon(Cordon::Drained), &mut gate);
    }
    // No node stays drained, and no cluster half upgraded, while a file travels.
    for target in targets.iter().filter(|target| !target.outdated.is_empty()) {
        gate.extend(
            [Milestone::ProgramsSent, Milestone::NodeInstalled, Milestone::ImagesLoaded]
                .iter()
                .flat_map(|&staged| graph.on(target.name(), staged)),
        );
    }
    let due = targets.iter().filter(|target| target.outdated.keys().any(|service| *service != Some(Service::Etcd)));
    let (servers, workers): (Vec<&Target>, Vec<&Target>) = due.partition(|target| target.host.has(Role::ControlPlane));
    let upgrade = |graph: &mut Graph, target: &Target, after: &[StepId]| {
        let needs = [after, &graph.ready_for_kubelet(target.name()), &graph.on(target.name(), Milestone::ProgramsSent)]
            .concat();
        upgrade_node(graph, inputs, target, needs)
    };
    for target in &servers {
        gate = upgrade(graph, target, &gate);
    }
    let hosts = Vec::from_iter(workers.iter().map(|target| target.host));
    let gate = super::rollout::workers(graph, inputs.cluster, inputs.observed, &hosts, gate, |graph, index, after| {
        upgrade(graph, workers[index], &after)
    });
    let nodes =
        targets.iter().filter(|target| target.replaces(Service::Kubelet)).map(|target| target.name().clone()).collect();
    let confirm = Action::ConfirmUpgrade { nodes, version: inputs.cluster.settings.versions.kubernetes };
    (!servers.is_empty() || !workers.is_empty() || moves_kubernetes(inputs)).then(|| graph.add(None, confirm, gate))
}

/// A node that is down holds a DaemonSet's update up, so then there is no wait.
pub(super) fn conclude(graph: &mut Graph, inputs: &Inputs) {
    let is_whole = inputs.observed.nodes.iter().flatten().all(|(_, node)| node.is_ready());
    let applied = graph.at(Milestone::KubeProxyApplied);
    if !applied.is_empty() && is_whole && moves_kubernetes(inputs) {
        graph.add(None, Action::AwaitWorkloads(Workloads::KubeProxy), applied);
    }
}

fn is_drained(target: &Target) -> bool {
    target.replaces(Service::Kubelet) || target.replaces(Service::Containerd)
}

fn upgrade_node(graph: &mut Graph, inputs: &Inputs, target: &Target, mut last: Vec<StepId>) -> Vec<StepId> {
    let hook = |when| super::extras::hook(inputs.cluster, inputs.observed, target.name(), when);
    if is_drained(target) {
        drain::add(graph, (inputs.cluster, inputs.observed), target.name(), Cordon::Drained, &mut last);
    }
    let mut then = |graph: &mut Graph, action: Action| graph.then(Some(target.name()), action, &mut last);
    hook(Hook::BeforeUpgrade).filter(|_| is_drained(target)).map(|hook| then(graph, hook));
    for (&service, programs) in target.outdated.iter().filter(|(service, _)| **service != Some(Service::Etcd)) {
        let files =
            target.changes(service.and_then(|service| target.desired.services.get(&service)).into_iter().flatten());
        let id = then(graph, Action::ReplacePrograms { service, programs: programs.clone(), files });
        // A new kubelet starts the static pods anew.
        if service == Some(Service::Kubelet) {
            graph[id].disruption = outage::of_api(inputs.cluster, inputs.observed, target.name(), "restarts");
        }
    }
    if is_drained(target) {
        let version = target.replaces(Service::Kubelet).then_some(inputs.cluster.settings.versions.kubernetes);
        then(graph, Action::AwaitKubelet(version));
        for pod in StaticPod::ALL.into_iter().filter(|_| target.host.has(Role::ControlPlane)) {
            then(graph, Action::AwaitPod(pod));
        }
        if inputs.observed.has_etcd_data(target.name()) {
            then(graph, Action::AwaitQuorum { members: [target.name().clone()].into() });
        }
        hook(Hook::AfterUpgrade).map(|hook| then(graph, hook));
        then(graph, Action::Uncordon(Cordon::Drained));
    }
    last
}

/// A control plane that is left behind would come back too old, and a joiner would start too new.
fn unfit(inputs: &Inputs, targets: &[Target]) -> Vec<Finding> {
    let observed = inputs.observed;
    let has_joined = |host: &Host| {
        let installation = observed.facts.get(&host.name).map(|facts| &facts.installation);
        targets.iter().any(|target| *target.name() == host.name)
            && (!host.has(Role::Etcd) || observed.has_etcd_data(&host.name))
            && (!host.has(Role::ControlPlane) || installation.is_some_and(|own| own.api_server().is_some()))
    };
    let absent = inputs.cluster.hosts.values().filter(|host| host.is_trusted() && !has_joined(host));
    let absent: Vec<&NodeName> = absent.map(|host| &host.name).collect();
    let mut findings =
        Vec::from_iter(cannot_spare(observed, observed.etcd.quorum(), observed.etcd.hosts.keys(), "an upgrade"));
    if !absent.is_empty() {
        let message = format!("an upgrade needs every control plane and etcd member, and lacks {}", list(&absent));
        let fix = "with the old versions in the file, `quorate apply` brings hosts in, and `quorate remove` takes a dead one out";
        findings.push(Code::UpgradeNeedsAll.error(message, fix).on_all(absent));
    } else if observed.nodes.is_none() {
        let fix = "write the old versions and run `quorate apply`, which puts the old control plane back; or see `quorate doctor`";
        findings.push(Code::ApiUnavailable.error("no API server answers, so an upgrade cannot go on", fix));
    }
    findings
}

fn packaged(target: &Target, programs: &ProgramPaths) -> Option<Finding> {
    let theirs: Vec<&String> = programs.values().filter(|path| !target.facts.owns_file(path)).collect();
    let message = format!("the upgrade replaces {}, which Quorate did not install", list(&theirs));
    let fix = "if a package holds it, keep the package manager from replacing it again, as with `apt-mark hold`";
    (!theirs.is_empty()).then(|| Code::ProgramTheirs.warning(message, fix).on(target.name()))
}
