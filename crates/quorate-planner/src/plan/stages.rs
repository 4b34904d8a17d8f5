//! Flags that an API server may get only once other hosts are ready for them, and so in a later round of restarts.

use crate::plan::Disruption;
use quorate_model::base::Service;
use std::collections::BTreeSet;

use quorate_model::base::{CLUSTER_CA, Code, ENCRYPTION_CHANGE, File, NodeName, Role, StaticPod, list};
use quorate_model::cluster::{ENCRYPTION_FLAG, KUBELET_CA_FLAG, Settings};
use quorate_model::rpc::{KubeRequest, Verb};

use super::control_plane::restart_pod;
use super::encryption::Course;
use super::{Action, Graph, Inputs, Milestone, StepId, Target};
use crate::render::change::FileChange;
use crate::render::encryption::Phase;
use crate::render::{self, Group, edit};

pub(super) struct Stages {
    pub encryption: Course,
    /// Whether some server does not check the kubelets' certificates yet, and is to.
    begins_checking: bool,
}

impl Target<'_> {
    /// The API server's manifest as it is on the host.
    pub(super) fn api_manifest(&self) -> Option<&File> {
        self.contents.inspection.files.get(&StaticPod::ApiServer.manifest_path())
    }

    /// `wanted`, with the flags that need stages as they are on the host.
    pub(super) fn without_stages(&self, wanted: &File) -> File {
        let Some(present) = self.api_manifest() else { return wanted.clone() };
        let kubelet_ca = edit::flag(present, KUBELET_CA_FLAG);
        edit::with_flag(&Phase::of(present).put_in(wanted), KUBELET_CA_FLAG, kubelet_ca.as_deref())
    }
}

fn checks_kubelets(manifest: &File) -> bool {
    edit::flag(manifest, KUBELET_CA_FLAG).is_some()
}

impl Stages {
    pub fn set(graph: &mut Graph, inputs: &Inputs, servers: &[&Target]) -> Self {
        let settings = &inputs.cluster.settings;
        let is_ours =
            settings.security.kubelet_certificates && !settings.tuning.api_server.args.contains_key(KUBELET_CA_FLAG);
        let lags = |target: &&Target| target.api_manifest().is_some_and(|manifest| !checks_kubelets(manifest));
        Self { encryption: Course::set(graph, inputs, servers), begins_checking: is_ours && servers.iter().any(lags) }
    }

    /// The API server's manifest for the first round, which carries every other change.
    pub fn first(&self, target: &Target) -> File {
        self.manifest(target, self.encryption.first_phase(target.name()), false)
    }

    fn manifest(&self, target: &Target, phase: Phase, kubelets_are_ready: bool) -> File {
        let manifest = phase.put_in(&target.desired.manifests[&StaticPod::ApiServer]);
        if self.begins_checking && !kubelets_are_ready && !target.api_manifest().is_some_and(checks_kubelets) {
            return edit::with_flag(&manifest, KUBELET_CA_FLAG, None);
        }
        manifest
    }

    /// Plans what follows the `first_round`. Gives the last restart, if there is one.
    pub fn finish(
        &self,
        graph: &mut Graph,
        inputs: &Inputs,
        targets: &[Target],
        first_round: Vec<StepId>,
    ) -> Option<StepId> {
        let servers: Vec<&Target> = targets.iter().filter(|target| target.host.has(Role::ControlPlane)).collect();
        let confirm = |phases: &[Phase]| {
            let servers = servers.iter().map(|target| target.name().clone()).collect();
            Action::ConfirmEncryption { servers, phases: phases.to_vec() }
        };
        let rewrite = |encrypted| Action::RewriteSecrets { encrypted };
        let Course { goal, rewrites, .. } = self.encryption;
        let mut gate = first_round;
        if rewrites && goal == Phase::Encrypting {
            gate = vec![graph.add(None, confirm(&[Phase::Reading, Phase::Encrypting]), gate)];
        } else if rewrites {
            let confirmed = graph.add(None, confirm(&[Phase::Off, Phase::Reading]), gate);
            gate = vec![graph.add(None, rewrite(false), [confirmed])];
        }
        let certified = self.begins_checking.then(|| confirm_kubelets(graph, inputs, targets)).flatten();
        gate.extend(certified);

        let mut last = None;
        for target in &servers {
            if self.encryption.first_phase(target.name()) == goal && certified.is_none() {
                continue;
            }
            let (before, after) = (self.first(target), self.manifest(target, goal, certified.is_some()));
            if before != after {
                let files = vec![FileChange { before: Some(before), after }];
                let needs = gate.iter().copied().chain(last);
                last = Some(restart_pod(graph, inputs, target.name(), StaticPod::ApiServer, files, needs));
            }
        }
        gate.extend(last);
        if rewrites && goal == Phase::Encrypting {
            let confirmed = graph.add(None, confirm(&[Phase::Encrypting]), gate);
            gate = vec![graph.add(None, rewrite(true), [confirmed])];
        }
        for target in servers.iter().filter(|target| self.encryption.leaves_mark_on(target)) {
            let remove = Action::RemoveFiles { paths: vec![ENCRYPTION_CHANGE.to_owned()], stale: None };
            graph.add(Some(target.name()), remove, gate.clone());
        }
        last
    }
}

/// `None` while a node is out of this run's reach: a server that checked would refuse its logs and `exec`.
fn confirm_kubelets(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) -> Option<StepId> {
    let nodes: BTreeSet<NodeName> =
        targets.iter().filter(|target| target.host.is_node()).map(|target| target.name().clone()).collect();
    let missing: Vec<&NodeName> =
        inputs.observed.nodes.as_ref()?.keys().filter(|name| !nodes.contains(*name)).collect();
    if missing.is_empty() {
        let started = Vec::from_iter(targets.iter().flat_map(|it| graph.on(it.name(), Milestone::KubeletStarted)));
        return Some(graph.add(None, Action::ConfirmKubelets { nodes }, started));
    }
    let message = format!(
        "the API servers do not check kubelets against {CLUSTER_CA} yet, as no certificate can be given to {}",
        list(&missing)
    );
    let fix = "list every node and let it answer, then run `quorate apply` again";
    graph.findings.push(Code::KubeletsUnchecked.warning(message, fix).on_all(missing));
    None
}

/// Also where a killed run has applied the objects already.
fn prove_kube_proxy(graph: &mut Graph, inputs: &Inputs, running: &Settings) {
    let mut before = inputs.cluster.clone();
    before.settings.tuning.kube_proxy.clone_from(&running.tuning.kube_proxy);
    (before.settings.kube_proxy, before.settings.addons.strict_arp) = (running.kube_proxy, running.addons.strict_arp);
    let objects = render::objects(&before, Group::KubeProxy, "").into_iter();
    let undo = objects.map(|object| KubeRequest { verb: Verb::Apply(object.body), path: object.path }).collect();
    let id = graph.add(None, Action::ProveKubeProxy { undo }, graph.at(Milestone::KubeProxyApplied));
    // A node that has yet to register has no pod to show anything.
    graph[id].after = graph.at(Milestone::NodesMarked).into_iter().collect();
    if running.kube_proxy != inputs.cluster.settings.kube_proxy {
        graph[id].disruption = Some(Disruption::ProxyMode);
        graph.add(None, Action::AwaitWorkloads(super::Workloads::KubeProxy), [id]);
    }
}

/// What follows every other change of settings: kube-proxy is proved, and files that nothing reads any more go.
pub(super) fn conclude(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let Some(running) = inputs.observed.running().map(|claim| &claim.settings) else { return };
    let wanted = &inputs.cluster.settings;
    let restarts =
        Vec::from_iter(graph.all_that(|action| matches!(action, Action::Restart { service: Service::Kubelet, .. })));
    for id in restarts.into_iter().filter(|_| wanted.tuning.hardened && !running.tuning.hardened) {
        graph[id].disruption.get_or_insert(Disruption::Reserves);
    }
    if inputs.observed.adoption.is_none()
        && (running.kube_proxy, &running.tuning.kube_proxy) != (wanted.kube_proxy, &wanted.tuning.kube_proxy)
    {
        prove_kube_proxy(graph, inputs, running);
    }
    let paths = |settings: &Settings| -> BTreeSet<String> {
        let of_pods = StaticPod::ALL.into_iter().flat_map(|pod| render::pod_paths(settings, pod));
        of_pods.chain(settings.tuning.etcd.files.iter().cloned()).collect()
    };
    // A flag can read a file that is no longer listed, and backups still need a key that was given up.
    let readers = StaticPod::ALL.map(|pod| wanted.overrides(pod)).into_iter().chain([&wanted.tuning.etcd]);
    let old_key = running.tuning.api_server.args.get(ENCRYPTION_FLAG);
    let named: BTreeSet<String> = readers.flat_map(|own| own.args.values()).chain(old_key).cloned().collect();
    let unread = &(&paths(running) - &paths(wanted)) - &named;
    for target in targets {
        let is_hosts = |path: &String| target.desired.host_files.iter().any(|file| file.path == *path);
        let paths =
            Vec::from_iter(unread.iter().filter(|path| target.facts.owns_file(path) && !is_hosts(path)).cloned());
        if !paths.is_empty() {
            graph.add(
                Some(target.name()),
                Action::RemoveFiles { paths, stale: None },
                graph.steps_on(Some(target.name())),
            );
        }
    }
}
