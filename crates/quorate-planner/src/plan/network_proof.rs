//! After a founding, a join or a change to the network, real pods show that it works.

use std::collections::BTreeSet;

use quorate_model::base::Role;
use quorate_model::spec::Plugin;
use quorate_model::stored::runs::APPLY;

use super::graph::{Graph, Milestone};
use super::{Action, Inputs, Target};
use crate::render::Group;
use crate::resolve::pod_links;

/// The nodes beside the new ones that get a pod after a join.
const WITNESSES: usize = 2;

pub fn converge(graph: &mut Graph, Inputs { cluster, observed, .. }: &Inputs, targets: &[Target]) {
    let changes = |action: &Action| match action {
        Action::ApplyObjects { group, .. } => [Group::KubeProxy, Group::LocalDns].contains(group),
        Action::InstallAddon { release, .. } | Action::AwaitAddon { release, .. } => release.is_network(),
        _ => false,
    };
    let is_new = |target: &&Target| {
        observed.nodes.is_some() && observed.node(target.name()).is_none()
            || observed.running().is_none()
            || observed.moving_from(target.host).is_some()
            || observed.nodes.is_some() && target.host.pod_link != pod_links::proven(target.host, observed)
    };
    let (new, mut others): (Vec<_>, Vec<_>) = targets.iter().filter(|target| target.host.is_node()).partition(is_new);
    // The last run may have failed at this very proof.
    let is_for_all = observed.runs().is_open(APPLY)
        || graph
            .all_that(|action| {
                changes(action) && !matches!(action, Action::AwaitAddon { nodes, .. } if !nodes.is_empty())
            })
            .next()
            .is_some();
    let has_no_network = cluster.settings.plugin == Plugin::None && observed.running().is_none();
    if new.is_empty() && !is_for_all || has_no_network || !cluster.onward.is_empty() {
        return;
    }
    others.sort_by_key(|target| !target.host.has(Role::ControlPlane));
    others.truncate(if is_for_all { usize::MAX } else { WITNESSES });
    let nodes = BTreeSet::from_iter(new.iter().chain(&others).map(|target| target.name().clone()));

    // The pods start beside CoreDNS, so that they add little to the run.
    let carries = |action: &Action| {
        changes(action)
            || matches!(
                action,
                Action::AwaitNode { .. }
                    | Action::MarkNode(_)
                    | Action::Uncordon(_)
                    | Action::RestartHostPods
                    | Action::AwaitWorkloads(_)
                    | Action::ProveKubeProxy { .. }
            )
    };
    let needs = Vec::from_iter(graph.all_that(carries).chain(graph.at(Milestone::ApiReady)));
    let started = graph.add(None, Action::StartTestPods(nodes), needs);
    let dns = Vec::from_iter(graph.all_that(|action| matches!(action, Action::AwaitDns | Action::AwaitDnsCache)));
    graph.add(None, Action::ProveNetwork, dns.into_iter().chain([started]));
}
