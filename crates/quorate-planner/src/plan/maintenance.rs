//! Rebooting hosts and defragmenting etcd, one host at a time and the leader last.

use std::collections::BTreeSet;

use quorate_model::base::{NodeName, Role, Secret, StaticPod};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Cordon, LocalEtcd, Observation, Quorum};
use quorate_model::rpc::ReclaimSpace;

use super::outage::{self, cannot_spare, leads};
use super::{Action, Disruption, Graph, Plan, StepId};

pub fn reboot(cluster: &Cluster, observed: &Observation, hosts: &BTreeSet<NodeName>, command: Option<&Secret>) -> Plan {
    let mut graph = Graph::default();
    let mut hosts: Vec<&Host> = cluster.hosts.values().filter(|host| hosts.contains(&host.name)).collect();
    // A worker tries the command first.
    hosts.sort_by_key(|host| (host.is_trusted(), leads(observed, &host.name)));
    let members = hosts.iter().map(|host| &host.name).filter(|name| observed.has_etcd_data(name));
    graph.findings.extend(cannot_spare(observed, observed.etcd.quorum(), members, "a reboot"));
    let mut last: Vec<StepId> = Vec::new();
    for host in hosts {
        let name = &host.name;
        let mut then = |graph: &mut Graph, action: Action| graph.then(Some(name), action, &mut last);
        let is_node = observed.node(name).is_some();
        if is_node {
            let drain = then(&mut graph, Action::Drain { cordon: Cordon::Reboot, is_abandoned: false });
            graph[drain].disruption = Some(Disruption::Eviction(name.clone()));
        }
        let reboot = then(&mut graph, Action::Reboot { command: command.cloned() });
        graph[reboot].disruption = outage::of_member(cluster, observed, observed.etcd.quorum(), name, "reboots")
            .or(outage::of_api(cluster, observed, name, "reboots"));
        if observed.has_etcd_data(name) {
            graph[reboot].quorum = Some(observed.etcd.quorum());
            then(&mut graph, Action::AwaitQuorum { members: [name.clone()].into() });
        }
        for pod in StaticPod::ALL.into_iter().filter(|_| host.has(Role::ControlPlane)) {
            then(&mut graph, Action::AwaitPod(pod));
        }
        if is_node {
            then(&mut graph, Action::AwaitKubelet(None));
            then(&mut graph, Action::Uncordon(Cordon::Reboot));
        }
    }
    graph.finish()
}

pub fn defragment(cluster: &Cluster, observed: &Observation) -> Plan {
    let mut graph = Graph::default();
    let live = |(name, local): (&'_ NodeName, &LocalEtcd)| local.has_quorum.then(|| name.clone());
    let mut members: Vec<NodeName> = observed.etcd.hosts.iter().filter_map(live).collect();
    members.sort_by_key(|name| leads(observed, name));
    let is_full = observed.etcd.has_alarm("NOSPACE");
    // Under the alarm no write succeeds anyway, and a missing member must not keep it so.
    if !is_full || members.is_empty() {
        let holders = observed.etcd.hosts.keys().filter(|name| observed.has_etcd_data(name));
        graph.findings.extend(cannot_spare(observed, observed.etcd.quorum(), holders, "defragmenting"));
    }
    let reclaim =
        |graph: &mut Graph, how, after| is_full.then(|| graph.add(members.last(), Action::Reclaim(how), after));
    let compacted = reclaim(&mut graph, ReclaimSpace::Compact, None);
    let last = in_turn(&mut graph, cluster, observed, observed.etcd.quorum(), &members, compacted);
    reclaim(&mut graph, ReclaimSpace::Disarm, last);
    graph.finish()
}

/// Defragments these members one after the other. Gives the last step.
pub(super) fn in_turn(
    graph: &mut Graph,
    cluster: &Cluster,
    observed: &Observation,
    quorum: Quorum,
    members: &[NodeName],
    after: Option<StepId>,
) -> Option<StepId> {
    members.iter().fold(after, |last, name| {
        let id = graph.add(Some(name), Action::Defragment { is_full: observed.etcd.has_alarm("NOSPACE") }, last);
        graph[id].quorum = Some(quorum);
        graph[id].disruption = outage::of_member(cluster, observed, quorum, name, "rewrites its database");
        Some(id)
    })
}
