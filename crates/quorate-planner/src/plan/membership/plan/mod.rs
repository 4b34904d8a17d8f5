//! From the wanted members and a view to an ordered list of changes.

mod findings;

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Finding, NodeName, any_error};
use quorate_model::cluster::{Member, MemberId, PeerUrl};
use quorate_model::observed::{EtcdView, Quorum};

use super::change::{Change, Join, Removal};
use super::roster;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// The listed etcd hosts whose addresses are known, reachable or not.
    pub members: BTreeMap<NodeName, PeerUrl>,
    /// Plans this host's removal and nothing else. A member with no known host goes by its name or its ID.
    pub remove: Option<NodeName>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MembershipPlan {
    /// To be run strictly in order. Empty if any finding is an error.
    pub changes: Vec<PlannedChange>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedChange {
    pub change: Change,
    pub quorum_after: Quorum,
}

/// Plans for a cluster that has been founded, and whose stopped members have been started.
pub fn plan(wanted: &Wanted, view: &EtcdView) -> MembershipPlan {
    let mut planner = Planner { wanted, view, quorum: view.quorum(), gone: BTreeSet::new(), plan: Default::default() };
    match (planner.unusable(), &wanted.remove) {
        (Some(finding), _) => planner.report(finding),
        (None, Some(host)) => planner.take_out(host),
        (None, None) => planner.converge(),
    }
    let mut plan = planner.plan;
    if any_error(&plan.findings) {
        plan.changes.clear();
    }
    plan
}

struct Planner<'a> {
    wanted: &'a Wanted,
    view: &'a EtcdView,
    /// As it will be after the changes so far.
    quorum: Quorum,
    /// The members that those changes remove.
    gone: BTreeSet<MemberId>,
    plan: MembershipPlan,
}

impl<'a> Planner<'a> {
    fn push(&mut self, change: Change) {
        self.plan.changes.push(PlannedChange { change, quorum_after: self.quorum });
    }

    fn report(&mut self, finding: Finding) {
        self.plan.findings.push(finding);
    }

    /// Why the member list cannot be relied on.
    fn unusable(&self) -> Option<Finding> {
        let view = self.view;
        if !view.has_quorum() {
            let clusters = self.wanted.members.keys().filter_map(|host| roster::identity(view.hosts.get(host)?));
            let several = clusters.map(|(cluster, _)| cluster).collect::<BTreeSet<_>>().len() > 1;
            return Some(if several { findings::two_clusters(view) } else { findings::no_quorum(self.wanted, view) });
        }
        roster::rival(view).map(|_| findings::two_clusters(view))
    }

    /// Data is the best evidence and the name the worst, since other tools name members as they like.
    fn host_of(&self, member: &Member) -> Option<&'a NodeName> {
        let listed = &self.wanted.members;
        let by_url = listed.iter().find(|(_, url)| member.peer_urls.contains(url)).map(|(host, _)| host);
        let by_name = || listed.keys().find(|host| member.name.eq_ignore_ascii_case(host.as_str()));
        by_url
            .filter(|host| roster::holds(self.view, host, member.id))
            .or_else(|| roster::holder(self.view, member.id))
            .or(by_url)
            .or_else(by_name)
    }

    /// The listed host that the member belongs to, if the two agree on the URL.
    fn seat_of(&self, member: &Member) -> Option<&'a NodeName> {
        self.host_of(member)
            .filter(|host| self.wanted.members.get(host).is_some_and(|url| member.peer_urls.contains(url)))
    }

    /// What `quorate remove` calls the member.
    fn handle(&self, member: &Member) -> String {
        match (self.host_of(member), member.name.parse::<NodeName>()) {
            (Some(host), _) => host.to_string(),
            (None, Ok(name)) => name.to_string(),
            (None, Err(_)) => member.id.to_string(),
        }
    }

    fn staying(&self) -> Vec<&'a Member> {
        self.view.members().iter().filter(|member| !self.gone.contains(&member.id)).collect()
    }

    fn remove(&mut self, member: &Member, why: Removal) {
        let before = self.quorum;
        let after = roster::without(before, member, self.view.is_healthy(member));
        let host = self.host_of(member);
        if let Some(risk) = roster::removal_risk(before, after) {
            let down = self.staying().into_iter().filter(|other| other.id != member.id && self.is_down(other));
            let down: Vec<_> = down.map(|other| self.handle(other)).collect();
            self.report(findings::quorum_at_risk(&self.handle(member), &risk, before, &down).on_all(host));
        }
        if let Some((host, _)) = self.view.live(member.id).filter(|_| self.view.leader() == Some(member.id)) {
            self.push(Change::MoveLeader { from: member.id, host: host.clone() });
        }
        self.quorum = after;
        self.gone.insert(member.id);
        let leaves_two = after.voters == 2 && before.survives > 0;
        self.push(Change::RemoveMember { id: member.id, host: host.cloned(), why, leaves_two });
    }

    fn is_down(&self, member: &Member) -> bool {
        !member.learner && !self.view.is_healthy(member)
    }

    /// Clears a host that answers, unless it is clean or what it holds is still somebody's.
    fn clear(&mut self, host: &NodeName) {
        let Some(local) = self.view.hosts.get(host) else { return };
        let removed = |member: &&Member| self.gone.contains(&member.id) && self.host_of(member) == Some(host);
        let removed = self.view.members().iter().find(removed);
        let needed = match roster::identity(local) {
            Some((cluster, id)) => {
                Some(cluster) == roster::cluster_id(self.view) && self.staying().iter().all(|member| member.id != id)
            }
            None => local.unit_active || removed.is_some(),
        };
        if needed {
            let discard = removed.filter(|member| member.learner).map(|member| member.id);
            self.push(Change::ClearMember { host: host.clone(), discard });
        }
    }

    fn take_out(&mut self, host: &NodeName) {
        for member in self.view.members() {
            let unplaced = self.host_of(member).is_none();
            if self.handle(member) == host.as_str() || (unplaced && member.id.to_string() == host.as_str()) {
                self.remove(member, Removal::Asked);
            }
        }
        self.clear(host);
    }

    fn converge(&mut self) {
        self.check_hosts();
        for voter in roster::voters(self.view) {
            self.review_voter(voter);
        }
        let joiners = self.joiners();
        let resumed = self.review_learners(!joiners.is_empty());
        for voter in self.staying() {
            // An unlisted voter is not looked at, so that it seems down is worth saying only when it blocks a join.
            if self.is_down(voter) && (!joiners.is_empty() || self.seat_of(voter).is_some()) {
                let finding = findings::voter_down(self.view, &self.handle(voter), self.host_of(voter), &joiners);
                self.report(finding);
            }
        }
        // etcd takes one learner at a time, so the one that it has goes first.
        if let Some(host) = resumed {
            self.finish_join(self.join(host));
        }
        let fresh: Vec<_> = joiners.into_iter().filter(|host| Some(*host) != resumed).collect();
        for host in &fresh {
            self.clear(host);
        }

        for host in fresh {
            let join = self.join(host);
            self.quorum.learners += 1;
            self.push(Change::AddLearner(join.clone()));
            self.push(Change::StartLearner(join.clone()));
            self.finish_join(join);
        }
    }

    fn check_hosts(&mut self) {
        let view = self.view;
        for (host, url) in &self.wanted.members {
            let held = view.hosts.get(host).and_then(roster::identity);
            if let Some((cluster, _)) = held.filter(|(cluster, _)| Some(*cluster) != roster::cluster_id(view)) {
                self.report(findings::foreign_data(view, host, cluster));
                continue;
            }
            let is_its = |voter: &&Member| {
                roster::holds(view, host, voter.id)
                    || (self.host_of(voter) == Some(host) && !never_started(view, voter))
            };
            if let Some(voter) = roster::voters(view).filter(is_its).find(|voter| !voter.peer_urls.contains(url)) {
                self.report(findings::peer_url_differs(host, url, voter));
            }
        }
    }

    fn review_voter(&mut self, voter: &Member) {
        let answers = |host: &NodeName| self.view.hosts.contains_key(host);
        if never_started(self.view, voter) {
            self.remove(voter, Removal::NeverStarted);
        } else if self.seat_of(voter).is_some_and(answers) && roster::holder(self.view, voter.id).is_none() {
            self.remove(voter, Removal::Wiped);
        } else if !self.host_of(voter).is_some_and(|host| self.wanted.members.contains_key(host)) {
            self.report(findings::unlisted(&self.handle(voter), voter).on_all(self.host_of(voter)));
        }
    }

    /// The wanted hosts that will have no voter and that answer, in name order.
    fn joiners(&mut self) -> Vec<&'a NodeName> {
        let voters = self.staying().into_iter().filter(|member| !member.learner);
        let seated: BTreeSet<_> = voters.filter_map(|voter| self.host_of(voter)).collect();
        let unseated = self.wanted.members.keys().filter(|host| !seated.contains(host));
        let (joiners, absent): (Vec<_>, Vec<_>) = unseated.partition(|host| self.view.hosts.contains_key(host));
        self.plan.findings.extend(absent.into_iter().map(findings::joiner_unreachable));
        joiners
    }

    /// Removes the leftover learners, and gives the host of one whose join can go on.
    fn review_learners(&mut self, joining: bool) -> Option<&'a NodeName> {
        let view = self.view;
        let mut resumed = None;
        for learner in view.members().iter().filter(|member| member.learner) {
            let running = |host: &&NodeName| {
                roster::holds(view, host, learner.id)
                    && (view.hosts[*host].unit_active || view.live(learner.id).is_some())
            };
            let listed = self.host_of(learner).is_some_and(|host| self.wanted.members.contains_key(host));
            if let Some(host) = self.seat_of(learner).filter(running).filter(|_| resumed.is_none()) {
                resumed = Some(host);
            } else if listed || joining || learner.name.is_empty() {
                self.remove(learner, Removal::Learner);
            } else {
                // It may be somebody's standby, and it is in nobody's way.
                self.report(findings::unlisted(&self.handle(learner), learner).on_all(self.host_of(learner)));
            }
        }
        resumed
    }

    fn join(&self, host: &NodeName) -> Join {
        let url = self.wanted.members[host].clone();
        let replaces = roster::voters(self.view).find(|voter| voter.peer_urls.contains(&url)).map(|voter| voter.id);
        Join { host: host.clone(), url, voters: self.quorum.voters, replaces }
    }

    fn finish_join(&mut self, join: Join) {
        self.push(Change::AwaitLearner(join.clone()));
        let Quorum { voters, healthy, learners, .. } = self.quorum;
        self.quorum = Quorum::new(voters + 1, healthy + 1, learners.saturating_sub(1));
        self.push(Change::PromoteLearner(join.clone()));
        self.push(Change::ConfirmVoter(join));
    }
}

fn never_started(view: &EtcdView, member: &Member) -> bool {
    member.name.is_empty() && view.live(member.id).is_none()
}
