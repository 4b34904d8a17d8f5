//! What the membership planner has to say.

use quorate_model::base::{Code, Finding, NodeName, list};
use quorate_model::cluster::{Member, PeerUrl};
use quorate_model::observed::{EtcdView, Quorum};

use super::Wanted;
use crate::plan::membership::roster;

/// What etcd is doing on a host that takes no part in a quorum.
fn condition(view: &EtcdView, host: &NodeName) -> &'static str {
    match view.hosts.get(host) {
        None => "the host does not answer",
        Some(local) if local.status.is_some() => "etcd runs, but reaches no majority of the voters",
        Some(local) if local.data.is_none() => "it has no etcd data",
        Some(local) if local.unit_active => "etcd is started, but does not answer",
        Some(_) => "etcd is stopped",
    }
}

pub fn no_quorum(wanted: &Wanted, view: &EtcdView) -> Finding {
    if wanted.members.keys().all(|host| !view.hosts.contains_key(host)) {
        let message = "no member of etcd was seen, so it is unknown whether it has a quorum";
        return Code::QuorumUnknown
            .error(message, "let the hosts with etcd answer over SSH")
            .on_all(wanted.members.keys());
    }
    let unstarted = roster::voters(view).filter(|voter| voter.name.is_empty());
    let mut hosts: Vec<_> = wanted.members.keys().collect();
    hosts.sort_by_key(|host| view.hosts.get(host).is_some_and(|local| local.status.is_some()));
    Code::NoQuorum
        .error(
            "etcd has no quorum, so it takes no writes and its members cannot be changed",
            "bring the failed members back, or run `quorate recover`",
        )
        .on_all(hosts)
        .details(wanted.members.keys().map(|host| format!("{host}: {}", condition(view, host))))
        .details(unstarted.map(|voter| format!("voter {} ({}) never started", voter.id, list(&voter.peer_urls))))
}

pub fn two_clusters(view: &EtcdView) -> Finding {
    let held: Vec<_> =
        view.hosts.iter().filter_map(|(host, local)| Some((host, local, roster::identity(local)?))).collect();
    Code::TwoClusters.error("the hosts belong to more than one etcd cluster",
        "choose the cluster to keep; on the other's hosts, stop etcd and move its data away, or take them out of the file",
    )
    .on_all(held.iter().map(|(host, ..)| *host))
    .details(held.iter().map(|(host, local, (cluster, id))| {
        let quorum = local.members.iter().filter(|_| local.has_quorum);
        let with: String = quorum.map(|all| format!(", in a quorum of {}", list(all.iter().map(|one| one.id)))).collect();
        format!("{host}: member {id} of cluster {cluster:x}{with}")
    }))
}

pub fn foreign_data(view: &EtcdView, host: &NodeName, cluster: u64) -> Finding {
    Code::ForeignEtcdData.error(format!("{host} holds the data of another etcd cluster"),
        format!(
            "check that {host} is the host you mean; if its data is not needed, stop etcd there and move the data away"
        ),
    )
    .on(host)
    .detail(format!("{host} has cluster {cluster:x}"))
    .details(roster::cluster_id(view).map(|ours| format!("the quorum has cluster {ours:x}")))
}

pub fn peer_url_differs(host: &NodeName, url: &PeerUrl, voter: &Member) -> Finding {
    Code::PeerUrlDiffers
        .error(
            format!("etcd knows {host} as {}, but its address now gives {url}", list(&voter.peer_urls)),
            format!(
                "set {host}'s address to the one that etcd knows; to move it, run `quorate remove {host}`, then apply"
            ),
        )
        .on(host)
}

pub fn unlisted(handle: &str, member: &Member) -> Finding {
    let role = if member.learner { "learner" } else { "voter" };
    Code::MemberNotListed.warning(
        format!("etcd has the {role} {handle} ({}), which is not listed as an etcd host", list(&member.peer_urls)),
        format!("list it with the etcd role, or run `quorate remove {handle}`"),
    )
}

pub fn joiner_unreachable(host: &NodeName) -> Finding {
    Code::JoinerUnreachable
        .warning(
            format!("{host} does not answer, so it does not join etcd in this run"),
            format!("run `quorate apply` again once {host} is back"),
        )
        .on(host)
}

pub fn voter_down(view: &EtcdView, handle: &str, host: Option<&NodeName>, joiners: &[&NodeName]) -> Finding {
    let back = if host.is_some() { "bring it back" } else { "list it with the etcd role" };
    let fix = format!("{back}, or run `quorate remove {handle}` if it is gone for good");
    let finding = if joiners.is_empty() {
        Code::VoterDown.warning(format!("the etcd voter {handle} takes no part in the quorum"), fix)
    } else {
        let message = format!("{} cannot join etcd until the voter {handle} is seen to be healthy", list(joiners));
        Code::VoterBlocksJoin.error(message, fix)
    };
    finding
        .on_all(host)
        .details(host.map(|host| format!("{host}: {}", condition(view, host))))
        .detail(format!("etcd has {}", view.quorum()))
}

pub fn quorum_at_risk(handle: &str, risk: &str, before: Quorum, down: &[String]) -> Finding {
    let fix = match down.first() {
        Some(first) => format!("bring {} back first, or run `quorate remove {first}` first", list(down)),
        None => "add another etcd host first, or run `quorate reset` to take the whole cluster down".to_owned(),
    };
    Code::QuorumAtRisk.error(format!("{handle} cannot leave etcd: {risk}"), fix).detail(format!("etcd has {before}"))
}
