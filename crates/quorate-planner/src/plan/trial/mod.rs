//! Trials: each program is asked whether it accepts its new settings, before anything runs with them.
//!
//! It gets its real flags and configuration, and a file that is missing at the point where it would begin to work.

mod questions;
#[cfg(test)]
mod tests;
mod verdict;

use quorate_model::base::Role;
use std::collections::BTreeSet;

use quorate_model::base::{Arch, ImageArchive, NodeName, Program, Version};
use quorate_model::rpc::{Executable, TryProgram};

use super::graph::{Graph, Milestone};
use super::{Action, Inputs, Plan, Target};

#[derive(Clone, Debug)]
pub struct Trial {
    /// The program's.
    pub name: &'static str,
    /// `None` where it stays as it is.
    pub version: Option<Version>,
    /// The section of the cluster file that sets it up.
    section: &'static str,
    /// Whether Quorate and the file give all its settings, so that none that it ignores can be meant so.
    is_ours: bool,
    pub request: TryProgram,
    pub arch: Arch,
    /// Its image, which the host may lack.
    pub archives: Vec<ImageArchive>,
    pub pulls: Vec<String>,
}

impl Trial {
    pub fn sent(&self) -> Option<Program> {
        match self.request.executable {
            Executable::Sent(program) => Some(program),
            _ => None,
        }
    }
}

impl Inputs<'_> {
    /// No control plane has been set up yet.
    fn is_founding(&self) -> bool {
        self.observed.facts.values().all(|facts| facts.installation.api_server().is_none())
            && self.observed.ready_pods.is_empty()
    }
}

/// For a cluster that runs, the trials are a plan of their own. It changes nothing, apart from loading images.
pub fn before_changes(inputs: &Inputs, limit: Option<&BTreeSet<NodeName>>) -> Plan {
    let (mut graph, mut targets) = (Graph::default(), inputs.targets());
    targets.retain(|target| !inputs.is_founding() && limit.is_none_or(|hosts| hosts.contains(target.name())));
    for (target, trial) in distinct(inputs, &targets) {
        graph.add(Some(target.name()), Action::Try(Box::new(trial)), []);
    }
    graph.finish()
}

/// A founding asks the programs that it has just installed, so that none is sent twice.
pub(super) fn at_founding(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    for (target, mut trial) in distinct(inputs, if inputs.is_founding() { targets } else { &[] }) {
        let name = target.name();
        let (needs, place, accepted) = match trial.name {
            "containerd" => (graph.on(name, Milestone::RuntimeInstalled), Some(name), Milestone::Accepted),
            "etcd" => (graph.on(name, Milestone::EtcdInstalled), None, Milestone::EtcdAccepted),
            "kube-proxy" => {
                let loaded = [Milestone::NodeInstalled, Milestone::ImagesLoaded].map(|own| graph.on(name, own));
                ([loaded.concat(), graph.at(Milestone::LateImagesLoaded)].concat(), None, Milestone::KubeProxyAccepted)
            }
            _ => {
                let place = Some(name).filter(|_| !target.host.has(Role::ControlPlane));
                (graph.on(name, Milestone::NodeInstalled), place, Milestone::Accepted)
            }
        };
        (trial.archives, trial.pulls) = Default::default();
        let id = graph.add(Some(name), Action::Try(Box::new(trial)), needs);
        graph.reach(place, accepted, [id]);
    }
}

/// Of hosts whose settings differ only in names and addresses, the first stands for all.
fn distinct<'t, 'a>(inputs: &Inputs, targets: &'t [Target<'a>]) -> Vec<(&'t Target<'a>, Trial)> {
    let mut all = Vec::from_iter(
        targets.iter().flat_map(|target| questions::of_host(inputs, target).into_iter().map(move |own| (target, own))),
    );
    all.extend(targets.iter().find_map(|target| Some((target, questions::kube_proxy(inputs, target)?))));
    let mut seen = BTreeSet::new();
    all.retain(|(_, Trial { name, arch, request, .. })| {
        let flags = Vec::from_iter(request.args.iter().map(|word| word.split('=').next().map(str::to_owned)));
        let texts = Vec::from_iter(request.files.iter().map(|file| file.text.clone()));
        seen.insert((*name, *arch, flags, Vec::from_iter(request.env.keys().cloned()), texts))
    });
    all
}
