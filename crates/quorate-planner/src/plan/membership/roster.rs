//! What a view says about members and hosts: the questions that planning and guarding share.

use quorate_model::base::{NodeName, list};
use quorate_model::cluster::{Member, MemberId, majority};
use quorate_model::observed::{EtcdView, LocalEtcd, MemberStatus, Quorum};

/// Below this, a snapshot moves quickly even over a slow link.
const SIZEABLE_DATABASE: u64 = 32_000_000;

pub fn member(view: &EtcdView, id: MemberId) -> Option<&Member> {
    view.members().iter().find(|member| member.id == id)
}

pub fn voters(view: &EtcdView) -> impl Iterator<Item = &Member> {
    view.members().iter().filter(|member| !member.learner)
}

/// The cluster and member that a host runs, or else keeps the data of.
pub fn identity(local: &LocalEtcd) -> Option<(u64, MemberId)> {
    let running = local.status.as_ref().map(|status| (status.cluster_id, status.id));
    running.or(local.data.map(|data| (data.cluster_id, data.id)))
}

pub fn cluster_id(view: &EtcdView) -> Option<u64> {
    Some(identity(view.witness()?.1)?.0)
}

/// Whether the host runs this member or keeps its data.
pub fn holds(view: &EtcdView, host: &NodeName, id: MemberId) -> bool {
    let held = view.hosts.get(host).and_then(identity);
    held.is_some_and(|(cluster, held)| held == id && Some(cluster) == cluster_id(view))
}

pub fn holder(view: &EtcdView, id: MemberId) -> Option<&NodeName> {
    view.hosts.keys().find(|host| holds(view, host, id))
}

/// A host that has a quorum of its own, apart from the witness's: the cluster has been split or founded twice.
pub fn rival(view: &EtcdView) -> Option<&NodeName> {
    let (cluster, witness) = identity(view.witness()?.1)?;
    let apart = |local: &LocalEtcd| {
        identity(local).is_some_and(|(other, id)| other != cluster || member(view, id).is_none())
            || local.members.as_ref().is_some_and(|members| members.iter().all(|member| member.id != witness))
    };
    view.hosts.iter().find(|(_, local)| local.has_quorum && apart(local)).map(|(host, _)| host)
}

/// What to call a member in a message.
pub fn label(view: &EtcdView, member: &Member) -> String {
    match holder(view, member.id) {
        Some(host) => host.to_string(),
        None if member.name.is_empty() => member.id.to_string(),
        None => member.name.clone(),
    }
}

pub fn unhealthy_voters(view: &EtcdView) -> String {
    list(voters(view).filter(|voter| !view.is_healthy(voter)).map(|voter| label(view, voter)))
}

/// A healthy voter other than `except`, with its host: the leader if it will do, else the one furthest along.
pub fn best_voter(view: &EtcdView, except: Option<MemberId>) -> Option<(&NodeName, MemberId)> {
    voters(view)
        .filter(|voter| Some(voter.id) != except && view.is_healthy(voter))
        .filter_map(|voter| view.live(voter.id))
        .max_by_key(|(_, status)| (view.leader() == Some(status.id), status.applied_index))
        .map(|(host, status)| (host, status.id))
}

/// The voters whose database is mostly free pages, the leader last. A snapshot is the whole file, and any voter may be
/// the leader that sends it.
pub fn mostly_empty(view: &EtcdView) -> Vec<NodeName> {
    let mut wasteful = Vec::from_iter(
        voters(view).filter_map(|voter| view.live(voter.id)).filter(|(_, status)| is_mostly_empty(status)),
    );
    wasteful.sort_by_key(|(host, status)| (view.leader() == Some(status.id), *host));
    wasteful.into_iter().map(|(host, _)| host.clone()).collect()
}

pub fn without(quorum: Quorum, member: &Member, healthy: bool) -> Quorum {
    if member.learner {
        Quorum::new(quorum.voters, quorum.healthy, quorum.learners.saturating_sub(1))
    } else {
        Quorum::new(quorum.voters.saturating_sub(1), quorum.healthy.saturating_sub(healthy.into()), quorum.learners)
    }
}

/// Why a removal that takes the cluster from `before` to `after` must not be made.
pub fn removal_risk(before: Quorum, after: Quorum) -> Option<String> {
    let Quorum { voters, healthy, .. } = after;
    if voters == before.voters {
        None
    } else if voters == 0 {
        Some("it is etcd's last voter".to_owned())
    } else if healthy < majority(voters) {
        Some(format!("only {healthy} of the {voters} voters left would be healthy, which is no quorum"))
    } else if after.survives == 0 && before.survives > 0 && voters > 2 {
        // Two voters never survive a failure, and the plan says so. More than two can, once the dead are gone.
        Some(format!(
            "only {healthy} of the {voters} voters left would be healthy, so one more failure would stop etcd"
        ))
    } else {
        None
    }
}

pub fn is_mostly_empty(status: &MemberStatus) -> bool {
    // Old versions report no size in use.
    status.db_size >= SIZEABLE_DATABASE && (1..=status.db_size / 2).contains(&status.db_size_in_use)
}
