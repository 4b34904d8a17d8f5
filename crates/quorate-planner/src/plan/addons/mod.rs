//! The steps for the pod network's chart, NodeLocal DNS and the other add-ons.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, NodeName, Program, Role, StaticPod};
use quorate_model::cluster::addons;
use quorate_model::cluster::addons::{Builtin, Release};
use quorate_model::observed::State;

use super::{Action, Disruption, Graph, Inputs, Plan, StepId, Target};
use crate::render::{Group, HASH_ANNOTATION, LOCAL_DNS_DAEMON_SET};

/// Where kubespray keeps its NodeLocal DNS, and where Quorate and upstream's manifest do.
pub const DNS_CACHES: [&str; 2] =
    ["/apis/apps/v1/namespaces/kube-system/daemonsets/nodelocaldns", LOCAL_DNS_DAEMON_SET];

pub struct Addons<'a> {
    inputs: &'a Inputs<'a>,
    /// The control plane on which Helm runs.
    target: Option<&'a Target<'a>>,
    /// Those that have yet to be planned, with no finding against them.
    releases: Vec<(Release, State)>,
    /// The steps that the first use of Helm needs.
    helm: Option<Vec<StepId>>,
}

impl<'a> Addons<'a> {
    pub(super) fn new(graph: &mut Graph, inputs: &'a Inputs<'a>, targets: &'a [Target<'a>]) -> Self {
        let planes = targets.iter().filter(|target| target.host.has(Role::ControlPlane));
        let target = planes
            .min_by_key(|target| (!inputs.observed.is_ready(target.name(), StaticPod::ApiServer), !has_helm(target)));
        let (mut own, mut left_alone) = (Vec::new(), BTreeSet::new());
        for release in addons::releases(inputs.cluster) {
            let state = inputs.contents.addons.state(&release);
            if left_alone.contains(&release.addon) {
                continue;
            }
            if let Some(finding) = obstacle(&release, &state) {
                graph.findings.push(finding);
                left_alone.insert(release.addon);
            } else {
                own.push((release, state));
            }
        }
        graph.findings.extend(unused_network_values(inputs));
        Self { inputs, target, releases: own, helm: None }
    }

    /// Installs the pod network, and waits for it once `marks` have shown each node to be registered.
    pub(super) fn network(&mut self, graph: &mut Graph, mut needs: Vec<StepId>, marks: &[StepId]) -> Option<StepId> {
        if let Some((definitions, state)) = self.releases.extract_if(.., |(release, _)| release.takes_over).last() {
            needs.extend(self.steps(graph, definitions, &state, needs.clone(), &[], BTreeSet::new()));
        }
        let index = self.releases.iter().position(|(release, _)| release.is_network())?;
        let (release, state) = self.releases.remove(index);
        let observed = self.inputs.observed;
        let is_awaited = |name: &&NodeName| {
            observed.facts.contains_key(*name) && observed.node(name).is_none_or(|node| !node.is_ready())
        };
        let nodes = self.inputs.cluster.nodes().map(|host| &host.name).filter(is_awaited).cloned().collect();
        let last = self.steps(graph, release, &state, needs, &[], nodes)?;
        graph[last].after.extend(marks);
        Some(last)
    }

    /// Each needs the one before it, and the first needs `needs`.
    pub(super) fn rest(mut self, graph: &mut Graph, mut needs: Vec<StepId>, after: &[StepId]) {
        for (release, state) in std::mem::take(&mut self.releases) {
            if let Some(last) = self.steps(graph, release, &state, needs.clone(), after, BTreeSet::new()) {
                needs = vec![last];
            }
        }
    }

    fn steps(
        &mut self,
        graph: &mut Graph,
        release: Release,
        state: &State,
        mut needs: Vec<StepId>,
        mut after: &[StepId],
        nodes: BTreeSet<NodeName>,
    ) -> Option<StepId> {
        let release = Box::new(release);
        match state {
            State::Outdated { runs, .. } => {
                let target = self.target?;
                needs.extend(self.helm.get_or_insert_with(|| helm(graph, self.inputs, target)).iter().copied());
                if release.chart.is_none() {
                    let disruption = Disruption::Uninstall(release.name.clone());
                    let id = graph.add(Some(target.name()), Action::UninstallAddon(release), needs);
                    graph[id].disruption = Some(disruption);
                    graph[id].after.extend(after);
                    return Some(id);
                }
                let install = Action::InstallAddon { release: release.clone(), runs: *runs };
                let id = graph.add(Some(target.name()), install, needs);
                graph[id].disruption =
                    (*runs && release.is_network()).then(|| Disruption::PodNetworkRestart(release.name.clone()));
                graph[id].after.extend(std::mem::take(&mut after));
                needs = vec![id];
            }
            State::Settled if let Some(objects) = self.inputs.contents.addons.drifted.get(&release.name) => {
                let id = graph.add(
                    None,
                    Action::RestoreObjects { release: release.name.clone(), objects: objects.clone() },
                    needs,
                );
                graph[id].disruption =
                    release.is_network().then(|| Disruption::PodNetworkRestart(release.name.clone()));
                needs = vec![id];
            }
            State::Settled if nodes.is_empty() => return None,
            _ => {}
        }
        let id = graph.add(None, Action::AwaitAddon { release, nodes }, needs);
        graph[id].after.extend(after);
        Some(id)
    }
}

fn has_helm(target: &Target) -> bool {
    target.contents.inspection.present.contains(&Program::Helm.host_path())
}

/// Helm talks to its own host's API server, so it comes after all that is done to that.
fn helm(graph: &mut Graph, inputs: &Inputs, target: &Target) -> Vec<StepId> {
    let on_host = |is_meant: fn(&Action) -> bool| graph.steps_that(Some(target.name()), is_meant);
    let mut claimed = on_host(|action| matches!(action, Action::Found { .. } | Action::Claim { .. }));
    let mut needs = on_host(|action| {
        matches!(
            action,
            Action::AwaitPod(StaticPod::ApiServer) | Action::RestartPod { .. } | Action::IssueCredentials { .. }
        )
    });
    // The programs that the control plane waits for go first.
    let uploads = on_host(|action| matches!(action, Action::InstallPrograms { .. } | Action::LoadImages { .. }));
    let planned = on_host(|action| action.programs().iter().any(|(_, program)| *program == Program::Helm));
    needs.extend(&planned);
    if !has_helm(target) && planned.is_empty() {
        if claimed.is_empty() {
            claimed.extend(super::adopted::claim(graph, inputs.cluster, inputs.observed, target.name()));
        }
        let install = Action::InstallPrograms { arch: target.host.platform.arch, programs: [Program::Helm].into() };
        let id = graph.add(Some(target.name()), install, claimed);
        graph[id].after.extend(uploads);
        needs.push(id);
    }
    needs
}

/// Why a release is left as it is.
pub fn obstacle(release: &Release, state: &State) -> Option<Finding> {
    let Release { name, addon, namespace, .. } = release;
    Some(match state {
        State::Settled | State::Unsettled(_) | State::Outdated { .. } => return None,
        State::Foreign(why) => Code::AddonForeign.warning(
            format!("{name} was installed by something else, and is left alone: {why}"),
            format!("remove `addons.{addon}`, or uninstall that one for Quorate to install its own"),
        ),
        State::Busy(revision) => Code::AddonBusy.warning(
            format!("{name} is left alone: revision {} is pending, and Quorate did not start it", revision.number),
            format!("wait for that helm to end; if it was killed, run `helm rollback {name} --namespace {namespace}`"),
        ),
        State::Elsewhere(other) => Code::AddonMoved.error(
            format!("{name} is installed in the namespace {other}, and the file has it in {namespace}"),
            format!(
                "write `namespace: {other}` under `addons.{addon}`; to move it, apply that with `enabled: false` first"
            ),
        ),
        State::ValuesOmitted => Code::AddonValuesOmitted.warning(
            format!("{name} is not brought up to date, since it runs with `values` that the file no longer has"),
            format!("write `addons.{addon}.values` again, or `values: {{}}` to drop them"),
        ),
    })
}

fn unused_network_values(inputs: &Inputs) -> Option<Finding> {
    let settings = &inputs.cluster.settings;
    let name = Builtin::of_plugin(settings.plugin).filter(|_| settings.network_chart().is_none())?.name();
    inputs.cluster.addons.get(name)?;
    let message = format!("the pod network was installed by something else, so `addons.{name}` has no effect");
    Some(Code::AddonForeign.warning(message, "remove that, and change the network with the tool that installed it"))
}

/// Applies NodeLocal DNS, and gives the step that waits for it.
pub fn dns_cache(graph: &mut Graph, inputs: &Inputs, needs: Vec<StepId>, after: &[StepId]) -> Option<StepId> {
    let seen = &inputs.contents.addons.signs;
    let is_ours = |path: &str| seen.get(path).map(|pods| pods.metadata.annotation(HASH_ANNOTATION).is_some());
    if inputs.cluster.settings.addons.local_dns.is_none() {
        graph.findings.extend((is_ours(LOCAL_DNS_DAEMON_SET) == Some(true)).then(|| {
            Code::DnsCacheLeft.warning(
                "NodeLocal DNS is off, and keeps running for the pods that were started with it",
                "once those are replaced, run `kubectl delete daemonset node-local-dns --namespace kube-system`",
            )
        }));
        return None;
    }
    if DNS_CACHES.into_iter().any(|path| is_ours(path) == Some(false)) {
        return None;
    }
    let applied = super::objects::apply(graph, inputs, Group::LocalDns, needs.clone());
    let serves = inputs.contents.workload(LOCAL_DNS_DAEMON_SET).is_some_and(|pods| pods.status.number_available > 0);
    let wait = (applied.is_some() || !serves).then_some(Action::AwaitDnsCache)?;
    let id = graph.add(None, wait, needs.into_iter().chain(applied));
    graph[id].after.extend(after);
    Some(id)
}

impl Plan {
    /// The releases for which Helm is to be given a chart.
    pub fn installs(&self) -> impl Iterator<Item = &Release> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::InstallAddon { release, .. } => Some(&**release),
            _ => None,
        })
    }
}
