//! The order in which workers are drained: one first, then zone by zone, as many at once as the file allows.

use quorate_model::base::Role;
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Cordon, Observation};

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
    let zone = |host: &Host| {
        host.labels.get(ZONE).cloned().or_else(|| Some(observed.node(&host.name)?.metadata.label(ZONE)?.to_owned()))
    };
    let sizes = grouped(cluster.nodes().filter(|host| !host.has(Role::ControlPlane)).map(|host| (zone(host), ())));
    // What a killed run has left out of service counts against the limit, so it comes back first.
    let (held, others): (Vec<_>, Vec<_>) = hosts.iter().enumerate().partition(|(_, host)| {
        matches!(observed.node(&host.name).and_then(|node| node.own_cordon()), Some(Cordon::Drained | Cordon::Reboot))
    });
    let mut zones = grouped(others.into_iter().map(|(index, host)| (zone(host), index)));
    let first = zones.values_mut().next().filter(|_| held.is_empty()).map(|zone| zone.remove(0));
    for index in held.into_iter().map(|(index, _)| index).chain(first) {
        gate = work(graph, index, gate);
    }
    for (name, zone) in zones.into_iter().filter(|(_, zone)| !zone.is_empty()) {
        let at_once = cluster.settings.maintenance.max_unavailable.of(sizes.get(&name).map_or(0, Vec::len));
        let mut lanes = vec![gate; at_once.min(zone.len())];
        for (place, index) in zone.into_iter().enumerate() {
            let lane = place % lanes.len();
            lanes[lane] = work(graph, index, std::mem::take(&mut lanes[lane]));
        }
        gate = lanes.concat();
    }
    gate
}
