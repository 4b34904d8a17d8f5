//! The last look before each change.

use quorate_model::base::{NodeName, list};
use quorate_model::cluster::{Member, MemberId, PeerUrl, majority};
use quorate_model::observed::{EtcdView, Writable};

use super::change::{Change, Join, Removal};
use super::roster;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go(Action),
    /// It has happened, or is no longer needed.
    Done,
    /// Not now, for this reason: look again.
    Wait(String),
    /// The plan no longer fits the cluster.
    Refuse(String),
}

/// One call to one host. `via` is the healthy voter that takes the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Remove { via: NodeName, id: MemberId },
    Clear { host: NodeName, keep_data: bool },
    MoveLeader { via: NodeName, to: MemberId },
    AddLearner { via: NodeName, url: PeerUrl },
    Start { host: NodeName, own: MemberId, members: Vec<Member> },
    Promote { via: NodeName, id: MemberId },
}

impl Action {
    /// Whether its success ends the change. A removal goes on after it has moved the leadership.
    pub fn completes(&self, change: &Change) -> bool {
        !matches!((self, change), (Self::MoveLeader { .. }, Change::RemoveMember { .. }))
    }
}

/// Decides what to do about `change` now. The view must be fresh, and a learner's status newer than the leader's.
pub fn guard(change: &Change, view: &EtcdView) -> Verdict {
    // Without a quorum the member list may be stale, and nothing can be concluded from it.
    if !view.has_quorum() {
        let is_lost = view.writable() == Writable::No;
        return Verdict::Wait(
            if is_lost { "etcd has no quorum" } else { "too few of etcd's members are seen" }.to_owned(),
        );
    }
    if let Some(rival) = roster::rival(view) {
        return Verdict::Wait(format!("etcd on {rival} has a quorum apart from the other members"));
    }
    match change {
        Change::RemoveMember { id, host, why, leaves_two } => remove(view, *id, host.as_ref(), *why, *leaves_two),
        Change::ClearMember { host, discard } => clear(view, host, *discard),
        Change::MoveLeader { from, .. } => move_leader(view, *from).unwrap_or(Verdict::Done),
        Change::AddLearner(join) => add(view, join),
        Change::StartLearner(join) => for_learner(view, join, |learner| start(view, join, learner)),
        Change::AwaitLearner(join) => {
            for_learner(view, join, |learner| unready(view, join, learner).map_or(Verdict::Done, Verdict::Wait))
        }
        Change::PromoteLearner(join) => for_learner(view, join, |learner| promote(view, join, learner)),
        Change::ConfirmVoter(join) => confirm(view, join),
    }
}

fn unreachable(host: &NodeName) -> Verdict {
    Verdict::Wait(format!("{host} does not answer"))
}

fn through_voter(view: &EtcdView, except: Option<MemberId>, action: impl FnOnce(NodeName) -> Action) -> Verdict {
    match roster::best_voter(view, except) {
        Some((via, _)) => Verdict::Go(action(via.clone())),
        None => Verdict::Wait("no healthy voter can take the request".to_owned()),
    }
}

fn remove(view: &EtcdView, id: MemberId, host: Option<&NodeName>, why: Removal, leaves_two: bool) -> Verdict {
    let Some(member) = roster::member(view, id) else { return Verdict::Done };
    let healthy = view.is_healthy(member);
    let changed = match why {
        Removal::Asked => None,
        Removal::Learner => (!member.learner).then_some("has become a voter"),
        Removal::NeverStarted => (!member.name.is_empty() || view.live(id).is_some()).then_some("has started"),
        Removal::Wiped => roster::holder(view, id).map(|_| "has its data again"),
        Removal::DeadNewcomer => healthy.then_some("is healthy again"),
    };
    if let Some(changed) = changed {
        return Verdict::Refuse(format!("etcd member {} {changed}, so it stays", roster::label(view, member)));
    }
    if let Some(host) = host.filter(|host| why == Removal::Wiped && !view.hosts.contains_key(host)) {
        return unreachable(host);
    }
    let before = view.quorum();
    let after = roster::without(before, member, healthy);
    if let Some(risk) = roster::removal_risk(before, after) {
        let reason = format!("etcd member {} cannot be removed: {risk}", roster::label(view, member));
        return if after.voters == 0 { Verdict::Refuse(reason) } else { Verdict::Wait(reason) };
    }
    if before.survives > 0 && after.voters == 2 && !leaves_two {
        return Verdict::Refuse("the removal would now leave two of three healthy voters, unlike the plan".to_owned());
    }
    move_leader(view, id).unwrap_or_else(|| through_voter(view, Some(id), |via| Action::Remove { via, id }))
}

/// `None` unless `from` leads and can be asked to hand over.
fn move_leader(view: &EtcdView, from: MemberId) -> Option<Verdict> {
    let (via, _) = view.live(from).filter(|_| view.leader() == Some(from))?;
    Some(match roster::best_voter(view, Some(from)) {
        Some((_, to)) => Verdict::Go(Action::MoveLeader { via: via.clone(), to }),
        None => Verdict::Wait("no other voter is healthy enough to lead".to_owned()),
    })
}

fn clear(view: &EtcdView, host: &NodeName, discard: Option<MemberId>) -> Verdict {
    let Some(local) = view.hosts.get(host) else { return unreachable(host) };
    let held = roster::identity(local);
    match held {
        Some((cluster, _)) if Some(cluster) != roster::cluster_id(view) => {
            Verdict::Refuse(format!("{host} holds the data of another etcd cluster"))
        }
        Some((_, id)) if roster::member(view, id).is_some() => {
            Verdict::Refuse(format!("{host} holds the data of etcd member {id}, which is still a member"))
        }
        _ => {
            let keep_data = held.is_none_or(|(_, id)| Some(id) != discard);
            Verdict::Go(Action::Clear { host: host.clone(), keep_data })
        }
    }
}

fn add(view: &EtcdView, join: &Join) -> Verdict {
    let Join { host, url, .. } = join;
    if join.newcomer(view).is_some() {
        return Verdict::Done;
    }
    if let Some(other) = view.members().iter().find(|member| member.learner || member.peer_urls.contains(url)) {
        return Verdict::Refuse(format!("etcd member {} ({}) is in the way", other.id, list(&other.peer_urls)));
    }
    let Some(local) = view.hosts.get(host) else { return unreachable(host) };
    if roster::identity(local).is_some() {
        return Verdict::Refuse(format!("{host} holds etcd data from before"));
    }
    let quorum = view.quorum();
    if quorum.healthy < quorum.voters {
        return Verdict::Wait(format!(
            "every voter must be healthy first; waiting for {}",
            roster::unhealthy_voters(view)
        ));
    }
    through_voter(view, None, |via| Action::AddLearner { via, url: url.clone() })
}

fn for_learner(view: &EtcdView, join: &Join, decide: impl FnOnce(&Member) -> Verdict) -> Verdict {
    match join.newcomer(view) {
        Some(member) if member.learner => decide(member),
        Some(_) => Verdict::Done,
        None => Verdict::Refuse(format!("etcd has no learner for {}", join.host)),
    }
}

fn start(view: &EtcdView, join: &Join, learner: &Member) -> Verdict {
    let host = &join.host;
    let Some(local) = view.hosts.get(host) else { return unreachable(host) };
    let own = roster::holds(view, host, learner.id);
    if own && local.unit_active {
        Verdict::Done
    } else if !own && roster::identity(local).is_some() {
        Verdict::Refuse(format!("{host} holds etcd data from before"))
    } else {
        Verdict::Go(Action::Start { host: host.clone(), own: learner.id, members: view.members().to_vec() })
    }
}

/// Why the learner cannot be trusted with a vote. etcd itself would promote one that is dead or cut off.
fn unready(view: &EtcdView, join: &Join, learner: &Member) -> Option<String> {
    let host = &join.host;
    let status = view.hosts.get(host).and_then(|local| local.status.as_ref());
    let Some(status) = status.filter(|status| status.id == learner.id) else {
        return Some(format!("the learner on {host} does not answer"));
    };
    if status.leader.is_none() {
        return Some(format!("the learner on {host} has not heard from the leader"));
    }
    // A learner that is cut off goes on naming its last leader, so only the log shows that it still listens.
    let voters = roster::voters(view).filter_map(|voter| view.live(voter.id));
    let Some(committed) = voters.map(|(_, voter)| voter.committed_index).max() else {
        return Some("no voter reports its log".to_owned());
    };
    let behind = committed.saturating_sub(status.applied_index);
    (behind > 0).then(|| format!("the learner on {host} has applied {} of {committed} entries", status.applied_index))
}

fn promote(view: &EtcdView, join: &Join, learner: &Member) -> Verdict {
    if let Some(reason) = unready(view, join, learner) {
        return Verdict::Wait(reason);
    }
    let quorum = view.quorum();
    if quorum.voters == 1 && join.voters != 1 {
        return Verdict::Refuse(format!("{} would now be the second voter, unlike the plan", join.host));
    }
    // The old voters must make the larger majority by themselves, so that nothing rests on the newcomer. One cannot.
    if quorum.voters > 1 && quorum.healthy < majority(quorum.voters + 1) {
        let down = roster::unhealthy_voters(view);
        return Verdict::Wait(format!("the quorum would rest on the new voter; waiting for {down}"));
    }
    through_voter(view, None, |via| Action::Promote { via, id: learner.id })
}

fn confirm(view: &EtcdView, join: &Join) -> Verdict {
    match join.newcomer(view) {
        Some(member) if member.learner => Verdict::Refuse(format!("{} is still a learner", join.host)),
        Some(member) if view.is_healthy(member) => Verdict::Done,
        Some(_) => Verdict::Wait(format!("the new voter on {} takes no part in the quorum", join.host)),
        None => Verdict::Refuse(format!("etcd has no member for {}", join.host)),
    }
}
