//! Flags that an API server may get only once other hosts are ready for them, and so in a later round of restarts.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{CLUSTER_CA, ENCRYPTION_CHANGE, File, Finding, NodeName, Role, StaticPod, list};
use quorate_model::cluster::{ENCRYPTION_FLAG, KUBELET_CA_FLAG, Settings};
use quorate_model::rpc::{KubeRequest, Verb};

use super::control_plane::restart_pod;
use super::encryption::Course;
use super::{Action, Inputs, Plan, SettingStep, Site, StepId};
use crate::render::change::FileChange;
use crate::render::encryption::Phase;
use crate::render::{self, Group, edit};

pub(super) struct Stages {
    pub encryption: Course,
    /// Whether some server does not check the kubelets' certificates yet, and is to.
    begins_checking: bool,
}

impl Site<'_> {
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
    pub fn set(plan: &mut Plan, inputs: &Inputs, servers: &[&Site]) -> Self {
        let settings = &inputs.cluster.settings;
        let is_ours =
            settings.security.kubelet_certificates && !settings.tuning.api_server.args.contains_key(KUBELET_CA_FLAG);
        let lags = |site: &&Site| site.api_manifest().is_some_and(|manifest| !checks_kubelets(manifest));
        Self { encryption: Course::set(plan, inputs, servers), begins_checking: is_ours && servers.iter().any(lags) }
    }

    /// The API server's manifest for the first round, which carries every other change.
    pub fn first(&self, site: &Site) -> File {
        self.manifest(site, self.encryption.first_phase(site.name()), false)
    }

    fn manifest(&self, site: &Site, phase: Phase, kubelets_are_ready: bool) -> File {
        let manifest = phase.put_in(&site.needs.manifests[&StaticPod::ApiServer]);
        if self.begins_checking && !kubelets_are_ready && !site.api_manifest().is_some_and(checks_kubelets) {
            return edit::with_flag(&manifest, KUBELET_CA_FLAG, None);
        }
        manifest
    }

    /// Plans what follows the `first_round`. Gives the last restart, if there is one.
    pub fn finish(
        &self,
        plan: &mut Plan,
        inputs: &Inputs,
        sites: &[Site],
        first_round: Vec<StepId>,
        kubelets: &BTreeMap<NodeName, StepId>,
    ) -> Option<StepId> {
        let servers: Vec<&Site> = sites.iter().filter(|site| site.host.has(Role::ControlPlane)).collect();
        let confirm = |phases: &[Phase]| {
            let servers = servers.iter().map(|site| site.name().clone()).collect();
            Action::Setting(SettingStep::ConfirmEncryption { servers, phases: phases.to_vec() })
        };
        let rewrite = |encrypted| Action::Setting(SettingStep::RewriteSecrets { encrypted });
        let Course { goal, rewrites, .. } = self.encryption;
        let mut gate = first_round;
        if rewrites && goal == Phase::Encrypting {
            gate = vec![plan.add(None, confirm(&[Phase::Reading, Phase::Encrypting]), gate)];
        } else if rewrites {
            let confirmed = plan.add(None, confirm(&[Phase::Off, Phase::Reading]), gate);
            gate = vec![plan.add(None, rewrite(false), [confirmed])];
        }
        let certified = self.begins_checking.then(|| confirm_kubelets(plan, inputs, sites, kubelets)).flatten();
        gate.extend(certified);

        let mut last = None;
        for site in &servers {
            let (before, after) = (self.first(site), self.manifest(site, goal, certified.is_some()));
            if before != after {
                let files = vec![FileChange { before: Some(before), after }];
                let needs = gate.iter().copied().chain(last);
                last = Some(restart_pod(plan, inputs, site.name(), StaticPod::ApiServer, files, needs));
            }
        }
        gate.extend(last);
        if rewrites && goal == Phase::Encrypting {
            let confirmed = plan.add(None, confirm(&[Phase::Encrypting]), gate);
            gate = vec![plan.add(None, rewrite(true), [confirmed])];
        }
        for site in servers.iter().filter(|site| self.encryption.leaves_mark_on(site)) {
            let remove = SettingStep::RemoveFiles { paths: vec![ENCRYPTION_CHANGE.to_owned()] };
            plan.add(Some(site.name()), Action::Setting(remove), gate.clone());
        }
        last
    }
}

/// `None` while a node is out of this run's reach: a server that checked would refuse its logs and `exec`.
fn confirm_kubelets(
    plan: &mut Plan,
    inputs: &Inputs,
    sites: &[Site],
    kubelets: &BTreeMap<NodeName, StepId>,
) -> Option<StepId> {
    let nodes: BTreeSet<NodeName> =
        sites.iter().filter(|site| site.host.is_node()).map(|site| site.name().clone()).collect();
    let missing: Vec<&NodeName> = inputs.survey.nodes.as_ref()?.keys().filter(|name| !nodes.contains(*name)).collect();
    if missing.is_empty() {
        let confirm = Action::Setting(SettingStep::ConfirmKubelets { nodes });
        return Some(plan.add(None, confirm, kubelets.values().copied()));
    }
    let message = format!(
        "the API servers do not check kubelets against {CLUSTER_CA} yet, as no certificate can be given to {}",
        list(&missing)
    );
    let fix = "list every node and let it answer, then run `quorate apply` again";
    plan.findings.push(Finding::warning("kubelets-unchecked", message, fix).on_all(missing));
    None
}

/// Also where a killed run has applied the objects already.
fn prove_kube_proxy(plan: &mut Plan, inputs: &Inputs, running: &Settings) {
    let mut before = inputs.cluster.clone();
    before.settings.tuning.kube_proxy.clone_from(&running.tuning.kube_proxy);
    let objects = render::objects(&before, Group::KubeProxy, "").into_iter();
    let undo = objects.map(|object| KubeRequest { verb: Verb::Apply(object.body), path: object.path }).collect();
    let steps = |is_it: fn(&Action) -> bool| -> Vec<StepId> {
        plan.steps.iter().filter(|step| is_it(&step.action)).map(|step| step.id).collect()
    };
    let applied = steps(|action| matches!(action, Action::ApplyObjects { group: Group::KubeProxy, .. }));
    // A node that has yet to register has no pod to show anything.
    let registered = steps(|action| matches!(action, Action::MarkNode(_)));
    let id = plan.add(None, Action::Setting(SettingStep::ProveKubeProxy { undo }), applied);
    plan.steps[id].after.extend(registered);
}

/// What follows every other change of settings: kube-proxy is proved, and files that nothing reads any more go.
pub(super) fn conclude(plan: &mut Plan, inputs: &Inputs, sites: &[Site]) {
    let Some(running) = inputs.survey.running().map(|claim| &claim.settings) else { return };
    let wanted = &inputs.cluster.settings;
    if inputs.survey.adoption.is_none() && running.tuning.kube_proxy != wanted.tuning.kube_proxy {
        prove_kube_proxy(plan, inputs, running);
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
    for site in sites {
        let paths: Vec<String> = unread.iter().filter(|path| site.facts.owns_file(path)).cloned().collect();
        if !paths.is_empty() {
            let on_host = plan.steps.iter().filter(|step| step.host.as_ref() == Some(site.name()));
            let needs: Vec<StepId> = on_host.map(|step| step.id).collect();
            plan.add(Some(site.name()), Action::Setting(SettingStep::RemoveFiles { paths }), needs);
        }
    }
}
