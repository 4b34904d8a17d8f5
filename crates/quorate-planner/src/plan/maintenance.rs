//! Rebooting hosts and defragmenting etcd, one host at a time and the leader last.

use std::collections::BTreeSet;

use quorate_model::base::{NodeName, Role, StaticPod};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Cordon, LocalEtcd, Observation, Quorum};
use quorate_model::rpc::ReclaimSpace;

use super::outage::{self, cannot_spare, leads};
use super::{Action, Graph, Plan, StepId};

/// `work` is done on each drained host. Those that are `done` have had it, and at most need to be put back in service.
pub fn reboot(
    cluster: &Cluster,
    observed: &Observation,
    hosts: &BTreeSet<NodeName>,
    done: &BTreeSet<NodeName>,
    work: &Action,
) -> Plan {
    let (mut graph, hosts) = (Graph::default(), hosts - done);
    let (mut servers, workers): (Vec<&Host>, Vec<&Host>) =
        cluster.hosts.values().filter(|host| hosts.contains(&host.name)).partition(|host| host.is_trusted());
    servers.sort_by_key(|host| leads(observed, &host.name));
    let members = servers.iter().map(|host| &host.name).filter(|name| observed.has_etcd_data(name));
    graph.findings.extend(cannot_spare(observed, observed.etcd.quorum(), members, "a reboot"));
    let doing = if matches!(work, Action::Reboot { .. }) { "reboots" } else { "runs the command" };
    let one = |graph: &mut Graph, host: &Host, mut last: Vec<StepId>| {
        let name = &host.name;
        if observed.node(name).is_some() {
            super::drain::add(graph, (cluster, observed), name, Cordon::Reboot, &mut last);
        }
        let id = graph.then(Some(name), work.clone(), &mut last);
        graph[id].disruption = outage::of_member(cluster, observed, observed.etcd.quorum(), name, doing)
            .or(outage::of_api(cluster, observed, name, doing));
        graph[id].quorum = observed.has_etcd_data(name).then(|| observed.etcd.quorum());
        back_in_service(graph, observed, host, last)
    };
    let is_held = |host: &&Host| {
        done.contains(&host.name)
            && observed.node(&host.name).is_some_and(|node| node.own_cordon() == Some(Cordon::Reboot))
    };
    let held = cluster.hosts.values().filter(is_held);
    let gate = held.fold(Vec::new(), |after, host| back_in_service(&mut graph, observed, host, after));
    // A worker tries the command first.
    let gate = super::rollout::workers(&mut graph, cluster, observed, &workers, gate, |graph, index, after| {
        one(graph, workers[index], after)
    });
    servers.into_iter().fold(gate, |after, host| one(&mut graph, host, after));
    graph.finish()
}

fn back_in_service(graph: &mut Graph, observed: &Observation, host: &Host, mut last: Vec<StepId>) -> Vec<StepId> {
    let name = &host.name;
    let mut then = |action: Action| graph.then(Some(name), action, &mut last);
    if observed.has_etcd_data(name) {
        then(Action::AwaitQuorum { members: [name.clone()].into() });
    }
    for pod in StaticPod::ALL.into_iter().filter(|_| host.has(Role::ControlPlane)) {
        then(Action::AwaitPod(pod));
    }
    if observed.node(name).is_some() {
        then(Action::AwaitKubelet(None));
        then(Action::Uncordon(Cordon::Reboot));
    }
    last
}

/// One at a time. They stay cordoned until [`uncordon`].
pub fn drain(cluster: &Cluster, observed: &Observation, nodes: &BTreeSet<NodeName>) -> Plan {
    let (mut graph, mut last) = (Graph::default(), Vec::new());
    nodes.iter().for_each(|name| super::drain::add(&mut graph, (cluster, observed), name, Cordon::Asked, &mut last));
    graph.finish()
}

pub fn uncordon(observed: &Observation, nodes: &BTreeSet<NodeName>) -> Plan {
    let mut graph = Graph::default();
    graph.on_each(
        nodes.iter().filter(|name| observed.node(name).is_some_and(|node| node.is_cordoned())),
        &Action::Uncordon(Cordon::Asked),
        &[],
    );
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
