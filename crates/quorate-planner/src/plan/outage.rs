//! What it costs to take one member of etcd, or one API server, out of service for a while.

use quorate_model::base::{Code, Finding, NodeName, StaticPod, list};
use quorate_model::cluster::Cluster;
use quorate_model::observed::{Observation, Quorum};

use super::Disruption;

/// With `quorum` as it is by then.
pub fn of_member(
    cluster: &Cluster,
    observed: &Observation,
    quorum: Quorum,
    host: &NodeName,
    doing: &'static str,
) -> Option<Disruption> {
    if counts(observed, host) && quorum.survives == 0 {
        return Some(Disruption::EtcdOutage(host.clone(), doing));
    }
    let calls_others = observed.facts.get(host).is_some_and(|facts| facts.installation.etcd_servers().len() > 1);
    of_api(cluster, observed, host, doing).filter(|_| !calls_others)
}

pub fn of_api(cluster: &Cluster, observed: &Observation, host: &NodeName, doing: &'static str) -> Option<Disruption> {
    let has_other = observed.ready_api_servers().any(|other| other != host && cluster.hosts.contains_key(other));
    (observed.is_ready(host, StaticPod::ApiServer) && !has_other).then(|| Disruption::ApiOutage(host.clone(), doing))
}

fn counts(observed: &Observation, host: &NodeName) -> bool {
    observed.etcd.hosts.get(host).is_some_and(|local| local.has_quorum)
}

/// With one or two healthy voters, an outage is declared. With a sick one, it would be a bet.
pub fn cannot_spare<'a>(
    observed: &Observation,
    quorum: Quorum,
    members: impl Iterator<Item = &'a NodeName>,
    work: &str,
) -> Option<Finding> {
    if !observed.etcd.has_quorum() {
        return Some(Code::NoQuorum.error(format!("etcd has no quorum, which {work} needs"), "run `quorate recover`"));
    }
    let needed: Vec<&NodeName> = members.filter(|name| counts(observed, name)).collect();
    let message = format!("{work} on {} would cost the quorum: etcd has {quorum}", list(&needed));
    let fix = "bring the other members back first; `quorate doctor` says what ails them";
    (quorum.survives == 0 && quorum.healthy < quorum.voters && !needed.is_empty())
        .then(|| Code::QuorumAtRisk.error(message, fix).on_all(needed))
}

pub fn leads(observed: &Observation, host: &NodeName) -> bool {
    observed.etcd.leader().and_then(|id| observed.etcd.live(id)).is_some_and(|(leader, _)| leader == host)
}
