//! The planner: from the cluster that is wanted and what was observed, to a graph of steps.

mod action;
pub mod addon_losses;
mod addons;
mod adopted;
mod backups;
mod control_plane;
mod cost;
mod describe;
pub mod drain;
pub mod drift;
mod encryption;
mod endpoint;
mod epoch;
mod etcd;
mod extras;
mod founding;
mod graph;
mod host;
mod images;
mod inherited_etcd;
pub mod limit;
pub mod maintenance;
pub mod membership;
mod moves;
mod network_proof;
mod objects;
pub mod outage;
mod policy;
pub mod record;
pub mod recovery;
mod remove;
pub mod renewal;
pub mod restore;
mod rollout;
pub mod saved;
mod stages;
mod step;
pub mod trial;
mod upgrade;
pub mod verify;

use std::collections::BTreeSet;

pub use action::{Action, ProgramPaths, Workloads};
pub use addons::{DNS_CACHES, obstacle};
pub use cost::{Disruption, Loss};
use graph::{Graph, Milestone};
use quorate_model::base::{Arch, File, Finding, ImageArchives, NodeName, Program, Role};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Contents, Facts, HostContents, Observation, Quorum};
pub use remove::{remove, reset};
pub use step::{Step, StepId, StepView};
pub use upgrade::later_pulls;

use crate::render::change::FileChange;
use crate::render::desired::DesiredState;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub findings: Vec<Finding>,
    /// The rest can be planned only once these steps are done.
    pub partial: bool,
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub observed: &'a Observation,
    pub contents: &'a Contents,
    pub archives: &'a ImageArchives,
    /// A random identifier, for the case that a cluster is founded.
    pub fresh_id: &'a str,
}

/// A host that answered, with what it should have and what it has.
struct Target<'a> {
    host: &'a Host,
    desired: DesiredState,
    facts: &'a Facts,
    contents: &'a HostContents,
    outdated: upgrade::Outdated,
    /// The API lacks its Node. A kubelet registers only as it starts.
    is_unregistered: bool,
}

impl<'a> Inputs<'a> {
    /// Whether the plan founds a cluster whose API holds no object yet.
    fn starts_from_nothing(&self) -> bool {
        self.observed.running().is_none() && self.observed.restored.is_none()
    }

    fn targets(&self) -> Vec<Target<'a>> {
        let (settled, desired_of) =
            (self.observed.settled(), DesiredState::within(self.cluster, self.observed.adoption.as_deref()));
        let target = |host: &'a Host| {
            let (facts, contents) = (self.observed.facts.get(&host.name)?, self.contents.hosts.get(&host.name)?);
            let (desired, outdated) = (desired_of(host), upgrade::outdated(self, host, settled));
            let is_unregistered = self.observed.nodes.is_some() && self.observed.node(&host.name).is_none();
            let state = Target { host, desired, facts, contents, outdated, is_unregistered };
            Some(state.keeping_virtual_ip(self.cluster))
        };
        let mut targets: Vec<Target> = self.cluster.hosts.values().filter_map(target).collect();

        // The first host tries each restart for the rest, and no worker's failure may hold them up.
        targets.sort_by_key(|target| !target.host.has(Role::ControlPlane));
        targets
    }
}

impl Target<'_> {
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

/// The steps that make the hosts what the file says. Each pass reaches [`Milestone`]s that later ones need.
pub fn converge(inputs: &Inputs) -> Plan {
    if let Some(plan) = remove::to_rejoin(inputs) {
        return plan;
    }
    let (mut graph, targets) = (Graph::default(), inputs.targets());
    let Some(start) = founding::begin(&mut graph, inputs, &targets) else { return graph.finish() };
    epoch::converge(&mut graph, inputs, &targets);
    let mut restarts = host::converge(&mut graph, inputs, &start, &targets);
    trial::at_founding(&mut graph, inputs, &targets);
    policy::converge(&mut graph, inputs, &targets);
    upgrade::begin(&mut graph, inputs, &targets);
    moves::members(&mut graph, inputs, &targets);
    if graph.partial {
        return graph.finish();
    }
    etcd::converge(&mut graph, inputs, &start, &targets, &restarts);
    if graph.partial {
        return graph.finish();
    }
    control_plane::converge(&mut graph, inputs, &targets, &mut restarts);
    upgrade::nodes(&mut graph, inputs, &targets);
    objects::converge(&mut graph, inputs, &targets);
    stages::conclude(&mut graph, inputs, &targets);
    endpoint::converge(&mut graph, inputs, &start, &targets);
    adopted::converge(&mut graph, inputs, &targets);
    upgrade::conclude(&mut graph, inputs);
    moves::conclude(&mut graph, inputs, &targets);
    extras::after_install(&mut graph, inputs, &targets);
    founding::record_settings(&mut graph, inputs, &start, &targets);
    images::pin(&mut graph, inputs, &targets);
    backups::converge(&mut graph, inputs, &targets);
    network_proof::converge(&mut graph, inputs, &targets);
    adopted::claim_sparingly(graph.finish(), inputs)
}

impl Plan {
    pub fn programs(&self) -> BTreeSet<(Arch, Program)> {
        self.steps.iter().flat_map(|step| step.action.programs()).collect()
    }

    /// etcd as it will be once the plan has run.
    pub fn final_quorum(&self, observed: &Observation) -> Quorum {
        self.steps.iter().rev().find_map(|step| step.quorum).unwrap_or_else(|| observed.etcd.quorum())
    }

    pub fn losses(&self) -> impl Iterator<Item = &Loss> {
        self.steps.iter().flat_map(|step| &step.losses)
    }

    pub fn disruptions(&self) -> BTreeSet<&Disruption> {
        self.steps.iter().filter_map(|step| step.disruption.as_ref()).collect()
    }
}

#[cfg(test)]
mod tests;
