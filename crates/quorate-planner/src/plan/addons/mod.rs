//! The steps for the pod network's chart, NodeLocal DNS and the other add-ons.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use quorate_model::base::{Finding, NodeName, Program, Role, StaticPod};
use quorate_model::cluster::addons;
use quorate_model::cluster::addons::{Builtin, Release};
use quorate_model::observed::State;

use super::{Action, Inputs, Plan, Site, StepId};
use crate::render::{Group, HASH_ANNOTATION, LOCAL_DNS_DAEMON_SET};

/// Where kubespray keeps its NodeLocal DNS, and where Quorate and upstream's manifest do.
pub const DNS_CACHES: [&str; 2] =
    ["/apis/apps/v1/namespaces/kube-system/daemonsets/nodelocaldns", LOCAL_DNS_DAEMON_SET];

#[derive(Clone, Debug)]
pub enum AddonAction {
    /// Runs Helm on the step's host, and waits for none of the release's pods.
    Install {
        release: Box<Release>,
        runs: bool,
    },
    /// Of a pod network, only what runs without one is awaited, and that on each of `nodes`.
    Await {
        release: Box<Release>,
        nodes: BTreeSet<NodeName>,
    },
    Uninstall(Box<Release>),
    AwaitDnsCache,
}

impl AddonAction {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Install { .. } => "install-addon",
            Self::Await { .. } => "await-addon",
            Self::Uninstall(_) => "uninstall-addon",
            Self::AwaitDnsCache => "await-dns-cache",
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Install { release, runs } => {
                format!("{} {} in {}", if *runs { "Upgrade" } else { "Install" }, release.title(), release.namespace)
            }
            Self::Await { release, .. } => format!("Wait for {}", release.name),
            Self::Uninstall(release) => format!("Uninstall {} from {}", release.name, release.namespace),
            Self::AwaitDnsCache => "Wait for NodeLocal DNS".to_owned(),
        }
    }
}

pub struct Addons<'a> {
    inputs: &'a Inputs<'a>,
    /// The control plane on which Helm runs.
    site: Option<&'a Site<'a>>,
    /// Those that have yet to be planned, with no finding against them.
    releases: Vec<(Release, State)>,
    /// The steps that the first use of Helm needs.
    helm: Option<Vec<StepId>>,
}

impl<'a> Addons<'a> {
    pub(super) fn new(plan: &mut Plan, inputs: &'a Inputs<'a>, sites: &'a [Site<'a>]) -> Self {
        let planes = sites.iter().filter(|site| site.host.has(Role::ControlPlane));
        let site =
            planes.min_by_key(|site| (!inputs.survey.is_ready(site.name(), StaticPod::ApiServer), !has_helm(site)));
        let (mut own, mut left_alone) = (Vec::new(), BTreeSet::new());
        for release in addons::releases(inputs.cluster) {
            let state = inputs.contents.addons.state(&release);
            if left_alone.contains(&release.addon) {
                continue;
            }
            if let Some(finding) = obstacle(&release, &state) {
                plan.findings.push(finding);
                left_alone.insert(release.addon);
            } else {
                own.push((release, state));
            }
        }
        plan.findings.extend(unused_network_values(inputs));
        Self { inputs, site, releases: own, helm: None }
    }

    /// Installs the pod network, and waits for it once `marks` have shown each node to be registered.
    pub(super) fn network(&mut self, plan: &mut Plan, needs: Vec<StepId>, marks: &[StepId]) -> Option<StepId> {
        let index = self.releases.iter().position(|(release, _)| release.is_network())?;
        let (release, state) = self.releases.remove(index);
        let survey = self.inputs.survey;
        let is_awaited = |name: &&NodeName| {
            survey.facts.contains_key(*name) && survey.node(name).is_none_or(|node| !node.is_ready())
        };
        let nodes = self.inputs.cluster.nodes().map(|host| &host.name).filter(is_awaited).cloned().collect();
        let last = self.steps(plan, release, &state, needs, nodes)?;
        plan.steps[last].after.extend(marks);
        Some(last)
    }

    /// Each needs the one before it, and the first needs `needs`.
    pub(super) fn rest(mut self, plan: &mut Plan, mut needs: Vec<StepId>, after: &[StepId]) {
        for (release, state) in std::mem::take(&mut self.releases) {
            let first = plan.steps.len();
            if let Some(last) = self.steps(plan, release, &state, needs.clone(), BTreeSet::new()) {
                let own = plan.steps[first..].iter_mut().filter(|step| matches!(step.action, Action::Addon(_)));
                own.take(1).for_each(|step| step.after.extend(after));
                needs = vec![last];
            }
        }
    }

    fn steps(
        &mut self,
        plan: &mut Plan,
        release: Release,
        state: &State,
        mut needs: Vec<StepId>,
        nodes: BTreeSet<NodeName>,
    ) -> Option<StepId> {
        let release = Box::new(release);
        match state {
            State::Outdated { runs, .. } => {
                let site = self.site?;
                needs.extend(self.helm.get_or_insert_with(|| helm(plan, self.inputs, site)).iter().copied());
                if release.chart.is_none() {
                    let disruption = format!("{} is uninstalled, with the objects that it made", release.name);
                    let id = plan.add(Some(site.name()), Action::Addon(AddonAction::Uninstall(release)), needs);
                    plan.steps[id].disruption = Some(disruption);
                    return Some(id);
                }
                let install = AddonAction::Install { release: release.clone(), runs: *runs };
                let id = plan.add(Some(site.name()), Action::Addon(install), needs);
                plan.steps[id].disruption = (*runs && release.is_network())
                    .then(|| format!("the pods of {}, the pod network, may restart on each node", release.name));
                needs = vec![id];
            }
            State::Settled if nodes.is_empty() => return None,
            _ => {}
        }
        Some(plan.add(None, Action::Addon(AddonAction::Await { release, nodes }), needs))
    }
}

fn has_helm(site: &Site) -> bool {
    site.contents.inspection.present.contains(&Program::Helm.host_path())
}

/// Helm talks to its own host's API server, so it comes after all that is done to that.
fn helm(plan: &mut Plan, inputs: &Inputs, site: &Site) -> Vec<StepId> {
    let on_host = |is_meant: fn(&Action) -> bool| -> Vec<StepId> {
        let steps = plan.steps.iter().filter(|step| step.host.as_ref() == Some(site.name()));
        steps.filter(|step| is_meant(&step.action)).map(|step| step.id).collect()
    };
    let mut claimed = on_host(|action| matches!(action, Action::Found { .. } | Action::Claim { .. }));
    let mut needs = on_host(|action| {
        matches!(
            action,
            Action::AwaitPod(StaticPod::ApiServer) | Action::RestartPod { .. } | Action::IssueCredentials { .. }
        )
    });
    // The programs that the control plane waits for go first.
    let uploads = on_host(|action| matches!(action, Action::InstallPrograms { .. } | Action::LoadImages { .. }));
    if !has_helm(site) {
        if claimed.is_empty() {
            claimed.extend(super::adopted::claim(plan, inputs, site.name()));
        }
        let install = Action::InstallPrograms { arch: site.host.platform.arch, programs: [Program::Helm].into() };
        let id = plan.add(Some(site.name()), install, claimed);
        plan.steps[id].after.extend(uploads);
        needs.push(id);
    }
    needs
}

/// Why a release is left as it is.
pub fn obstacle(release: &Release, state: &State) -> Option<Finding> {
    let Release { name, addon, namespace, .. } = release;
    Some(match state {
        State::Settled | State::Unsettled(_) | State::Outdated { .. } => return None,
        State::Foreign(why) => Finding::warning(
            "addon-foreign",
            format!("{name} was installed by something else, and is left alone: {why}"),
            format!("remove `addons.{addon}`, or uninstall that one for Quorate to install its own"),
        ),
        State::Busy(revision) => Finding::warning(
            "addon-busy",
            format!("{name} is left alone: revision {} is pending, and Quorate did not start it", revision.number),
            format!("wait for that helm to end; if it was killed, run `helm rollback {name} --namespace {namespace}`"),
        ),
        State::Elsewhere(other) => Finding::error(
            "addon-moved",
            format!("{name} is installed in the namespace {other}, and the file has it in {namespace}"),
            format!(
                "write `namespace: {other}` under `addons.{addon}`; to move it, apply that with `enabled: false` first"
            ),
        ),
        State::ValuesOmitted => Finding::warning(
            "addon-values-omitted",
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
    Some(Finding::warning(
        "addon-foreign",
        message,
        "remove that, and change the network with the tool that installed it",
    ))
}

/// Applies NodeLocal DNS, and gives the step that waits for it.
pub fn dns_cache(plan: &mut Plan, inputs: &Inputs, needs: Vec<StepId>, after: &[StepId]) -> Option<StepId> {
    let seen = &inputs.contents.addons.signs;
    let is_ours = |path: &str| seen.get(path).map(|pods| pods["metadata"]["annotations"][HASH_ANNOTATION].is_string());
    if inputs.cluster.settings.addons.local_dns.is_none() {
        plan.findings.extend((is_ours(LOCAL_DNS_DAEMON_SET) == Some(true)).then(|| {
            Finding::warning(
                "dns-cache-left",
                "NodeLocal DNS is off, and keeps running for the pods that were started with it",
                "once those are replaced, run `kubectl delete daemonset node-local-dns --namespace kube-system`",
            )
        }));
        return None;
    }
    if DNS_CACHES.into_iter().any(|path| is_ours(path) == Some(false)) {
        return None;
    }
    let applied = super::objects::apply(plan, inputs, Group::LocalDns, needs.clone());
    let live = inputs.contents.api.as_ref().and_then(|api| api.objects.get(LOCAL_DNS_DAEMON_SET));
    let serves = live.is_some_and(|pods| pods["status"]["numberAvailable"].as_u64() > Some(0));
    let wait = (applied.is_some() || !serves).then_some(Action::Addon(AddonAction::AwaitDnsCache))?;
    let id = plan.add(None, wait, needs.into_iter().chain(applied));
    plan.steps[id].after.extend(after);
    Some(id)
}

impl Plan {
    /// The releases for which Helm is to be given a chart.
    pub fn installs(&self) -> impl Iterator<Item = &Release> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::Addon(AddonAction::Install { release, .. }) => Some(&**release),
            _ => None,
        })
    }
}
