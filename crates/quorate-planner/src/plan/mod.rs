//! The planner: from the cluster that is wanted and what was observed, to a graph of steps.

pub mod addon_losses;
mod addons;
mod adopted;
mod backups;
mod control_plane;
pub mod drain;
#[cfg(test)]
mod drain_tests;
mod encryption;
mod endpoint;
#[cfg(test)]
mod endpoint_tests;
mod epoch;
mod etcd;
mod founding;
mod host;
mod images;
mod inherited_etcd;
#[cfg(test)]
mod inherited_etcd_tests;
pub mod limit;
pub mod maintenance;
pub mod membership;
mod objects;
mod policy;
pub mod record;
pub mod recovery;
mod remove;
pub mod renewal;
pub mod restore;
pub mod saved;
mod setting_step;
mod stages;
mod step;
mod upgrade;
mod upkeep_step;

use std::collections::{BTreeMap, BTreeSet};

pub use addons::{AddonAction, DNS_CACHES, obstacle};
pub use adopted::Adopted;
pub use endpoint::EndpointStep;
pub use policy::PolicyAction;
use quorate_model::base::{Arch, File, Finding, ImageArchives, NodeName, Program, Role, any_error};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Contents, Facts, HostContents, Quorum, Survey};
pub use remove::{remove, reset};
pub use setting_step::SettingStep;
pub use step::{Action, Loss, Step, StepId};
pub use upkeep_step::{Placed, UpkeepStep, Workloads};

use crate::render::change::FileChange;
use crate::render::desired::Needs;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub findings: Vec<Finding>,
    /// The rest can be planned only once these steps are done.
    pub partial: bool,
}

pub struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub survey: &'a Survey,
    pub contents: &'a Contents,
    pub archives: &'a ImageArchives,
    /// A random identifier, for the case that a cluster is founded.
    pub fresh_id: &'a str,
}

/// A host that answered, with what it should have and what it has.
struct Site<'a> {
    host: &'a Host,
    needs: Needs,
    facts: &'a Facts,
    contents: &'a HostContents,
    outdated: upgrade::Outdated,
    /// The API lacks its Node. A kubelet registers only as it starts.
    is_unregistered: bool,
}

impl<'a> Inputs<'a> {
    /// Whether the plan founds a cluster whose API holds no object yet.
    fn starts_from_nothing(&self) -> bool {
        self.survey.running().is_none() && self.survey.restored.is_none()
    }

    fn sites(&self) -> Vec<Site<'a>> {
        let (settled, needs_of) =
            (upgrade::settled(self), Needs::within(self.cluster, self.survey.adoption.as_deref()));
        let site = |host: &'a Host| {
            let (facts, contents) = (self.survey.facts.get(&host.name)?, self.contents.hosts.get(&host.name)?);
            let (needs, outdated) = (needs_of(host), upgrade::outdated(self, host, settled));
            let is_unregistered = self.survey.nodes.is_some() && self.survey.node(&host.name).is_none();
            Some(Site { host, needs, facts, contents, outdated, is_unregistered }.keeping_virtual_ip(self.cluster))
        };
        let mut sites: Vec<Site> = self.cluster.hosts.values().filter_map(site).collect();
        if self.survey.adoption.is_none() {
            sites.iter_mut().for_each(Site::keep_retired_flag);
        }
        // The first host tries each restart for the rest, and no worker's failure may hold them up.
        sites.sort_by_key(|site| !site.host.has(Role::ControlPlane));
        sites
    }
}

impl Site<'_> {
    fn name(&self) -> &NodeName {
        &self.host.name
    }

    /// Those of `files` that differ from the host's.
    fn changes<'f>(&self, files: impl IntoIterator<Item = &'f File>) -> Vec<FileChange> {
        let change = |file: &File| {
            let before = self.contents.inspection.files.get(&file.path);
            before
                .is_none_or(|before| !before.says_the_same(file))
                .then(|| FileChange { before: before.cloned(), after: file.clone() })
        };
        files.into_iter().filter_map(change).collect()
    }
}

/// The steps that make the hosts what the file says.
pub fn converge(inputs: &Inputs) -> Plan {
    let (mut plan, sites) = (Plan::default(), inputs.sites());
    let Some(mut start) = founding::begin(&mut plan, inputs, &sites) else { return plan.checked() };
    epoch::converge(&mut plan, inputs, &mut start, &sites);
    let mut rollout = host::Rollout::default();
    let mut prepared: BTreeMap<NodeName, host::Prepared> = sites
        .iter()
        .map(|site| (site.name().clone(), host::prepare(&mut plan, inputs, &start, site, &mut rollout)))
        .collect();
    policy::converge(&mut plan, inputs, &start, &sites, &mut prepared);
    let upgrade = upgrade::Upgrade::begin(&mut plan, inputs, &sites, &mut prepared);
    let etcd = etcd::converge(&mut plan, inputs, &start, &sites, &prepared);
    if plan.partial {
        return plan.checked();
    }
    let mut started = control_plane::converge(&mut plan, inputs, &sites, &prepared, &etcd, &mut rollout);
    upgrade.nodes(&mut plan, inputs, &sites, &prepared, &mut started);
    objects::converge(&mut plan, inputs, &sites, &started);
    stages::conclude(&mut plan, inputs, &sites);
    endpoint::converge(&mut plan, inputs, &start, &sites);
    adopted::converge(&mut plan, inputs, &sites, &started);
    upgrade::Upgrade::conclude(&mut plan, inputs);
    founding::record_settings(&mut plan, inputs, &start, &sites);
    backups::converge(&mut plan, inputs, &sites);
    adopted::claim_sparingly(&mut plan, inputs);
    plan.checked()
}

impl Plan {
    fn add(&mut self, host: Option<&NodeName>, action: Action, needs: impl IntoIterator<Item = StepId>) -> StepId {
        let (id, needs) = (self.steps.len(), needs.into_iter().collect());
        self.steps.push(Step {
            id,
            host: host.cloned(),
            action,
            needs,
            after: BTreeSet::new(),
            quorum: None,
            disruption: None,
            deletes: Vec::new(),
            losses: Vec::new(),
        });
        id
    }

    /// Adds a step that follows the `last` ones, and is the last from now on.
    fn then(&mut self, host: Option<&NodeName>, action: Action, last: &mut Vec<StepId>) -> StepId {
        let id = self.add(host, action, std::mem::take(last));
        last.push(id);
        id
    }

    /// A plan with an error has no steps, so that nothing can run it.
    fn checked(mut self) -> Self {
        if any_error(&self.findings) {
            self.steps.clear();
        }
        self
    }

    /// Gives a record to each host of an adopted cluster that the steps change, since a change needs one.
    pub fn claim_first(&mut self, cluster: &Cluster, survey: &Survey) {
        let needs_record = |step: &&Step| {
            matches!(step.action, Action::IssueCredentials { .. } | Action::Start { .. } | Action::RestartPod { .. })
        };
        let hosts: BTreeSet<NodeName> =
            self.steps.iter().filter(needs_record).filter_map(|step| step.host.clone()).collect();
        let (contents, archives) = (Contents::default(), ImageArchives::new());
        let inputs = Inputs { cluster, survey, contents: &contents, archives: &archives, fresh_id: "" };
        let rest = std::mem::take(&mut self.steps);
        let claims: Vec<StepId> = hosts.iter().filter_map(|name| adopted::claim(self, &inputs, name)).collect();
        let moved = |ids: BTreeSet<StepId>| ids.into_iter().map(|id| id + claims.len());
        self.steps.extend(rest.into_iter().map(|step| Step {
            id: step.id + claims.len(),
            needs: moved(step.needs).chain(claims.iter().copied()).collect(),
            after: moved(step.after).collect(),
            ..step
        }));
    }

    pub fn programs(&self) -> BTreeSet<(Arch, Program)> {
        let of_step = |step: &Step| match &step.action {
            Action::InstallPrograms { arch, programs } => programs.iter().map(|program| (*arch, *program)).collect(),
            Action::Upkeep(step) => step.programs(),
            _ => Vec::new(),
        };
        self.steps.iter().flat_map(of_step).collect()
    }

    /// etcd as it will be once the plan has run.
    pub fn final_quorum(&self, survey: &Survey) -> Quorum {
        self.steps.iter().rev().find_map(|step| step.quorum).unwrap_or_else(|| survey.etcd.quorum())
    }

    pub fn losses(&self) -> impl Iterator<Item = &Loss> {
        self.steps.iter().flat_map(|step| &step.losses)
    }

    pub fn disruptions(&self) -> BTreeSet<&str> {
        self.steps.iter().filter_map(|step| step.disruption.as_deref()).collect()
    }
}

#[cfg(test)]
pub(crate) mod tests;
