//! The order in which workers are drained: one first, then zone by zone, as many at once as the file allows.

use quorate_model::base::Role;
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::Observation;

use super::{Graph, StepId};
use crate::resolve::group::grouped;

const ZONE: &str = "topology.kubernetes.io/zone";

/// `work` adds the steps of the host at an index, after the given ones, and gives its last. Gives the last of all.
pub(super) fn workers(
    graph: &mut Graph,
    cluster: &Cluster,
    observed: &Observation,
    hosts: &[&Host],
    mut gate: Vec<StepId>,
    mut work: impl FnMut(&mut Graph, usize, Vec<StepId>) -> Vec<StepId>,
) -> Vec<StepId> {
    let all = cluster.nodes().filter(|host| !host.has(Role::ControlPlane)).count();
    let at_once = cluster.settings.maintenance.max_unavailable.of(all);
    let zone = |host: &Host| {
        host.labels.get(ZONE).cloned().or_else(|| Some(observed.node(&host.name)?.metadata.label(ZONE)?.to_owned()))
    };
    let mut zones =
        Vec::from_iter(grouped(hosts.iter().enumerate().map(|(index, host)| (zone(host), index))).into_values());
    if let Some(first) = zones.first_mut() {
        gate = work(graph, first.remove(0), gate);
    }
    for zone in zones.into_iter().filter(|zone| !zone.is_empty()) {
        let mut lanes = vec![gate; at_once.min(zone.len())];
        for (place, index) in zone.into_iter().enumerate() {
            let lane = place % lanes.len();
            lanes[lane] = work(graph, index, std::mem::take(&mut lanes[lane]));
        }
        gate = lanes.concat();
    }
    gate
}
