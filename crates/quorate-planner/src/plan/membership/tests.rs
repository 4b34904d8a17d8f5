//! Single situations, and what is said about them. `tests/simulation` covers their combinations.

use quorate_model::base::NodeName;
use quorate_model::cluster::{DataIdentity, Member, MemberId, PeerUrl};
use quorate_model::observed::{EtcdView, LocalEtcd, MemberStatus};

use super::*;

const JOIN: [&str; 5] = ["add-learner", "start-learner", "await-learner", "promote-learner", "confirm-voter"];

fn name(number: u64) -> NodeName {
    format!("n{number}").parse().unwrap()
}

fn url(number: u64) -> PeerUrl {
    PeerUrl::reported_by_etcd(format!("https://198.18.1.{number}:2380"))
}

/// Member N is on host nN, and member 1 leads.
struct Scene {
    wanted: Wanted,
    view: EtcdView,
}

impl Scene {
    /// The first `voters` of the hosts are healthy voters, and the rest are blank.
    fn new(voters: u64, hosts: u64) -> Self {
        let wanted = Wanted { members: (1..=hosts).map(|n| (name(n), url(n))).collect(), remove: None };
        let view = EtcdView { hosts: (1..=hosts).map(|n| (name(n), LocalEtcd::default())).collect() };
        (1..=voters).fold(Self { wanted, view }, |scene, number| scene.with_member(number, false))
    }

    fn with_member(mut self, number: u64, learner: bool) -> Self {
        let id = MemberId(number);
        let status = MemberStatus {
            cluster_id: 7,
            id,
            version: None,
            leader: Some(MemberId(1)),
            learner,
            term: 2,
            committed_index: 100,
            applied_index: 100,
            db_size: 1000,
            db_size_in_use: 100,
            errors: Vec::new(),
        };
        let members = Some(self.view.members().to_vec());
        let data = Some(DataIdentity { cluster_id: 7, id });
        *self.host(number) = LocalEtcd { unit_active: true, data, status: Some(status), members, has_quorum: !learner };
        // Named as kubespray does, so that nothing can rest on a member's name.
        let member = Member { id, name: format!("etcd{number}"), peer_urls: vec![url(number)], learner };
        self.edit(|members| members.push(member.clone()))
    }

    fn edit(mut self, change: impl Fn(&mut Vec<Member>)) -> Self {
        self.view.hosts.values_mut().filter_map(|local| local.members.as_mut()).for_each(change);
        self
    }

    fn host(&mut self, number: u64) -> &mut LocalEtcd {
        self.view.hosts.get_mut(&name(number)).unwrap()
    }

    fn status(&mut self, number: u64) -> &mut MemberStatus {
        self.host(number).status.as_mut().unwrap()
    }

    fn dead(mut self, number: u64) -> Self {
        self.view.hosts.remove(&name(number));
        self
    }

    fn holding(mut self, number: u64, data: Option<(u64, u64)>) -> Self {
        let data = data.map(|(cluster_id, id)| DataIdentity { cluster_id, id: MemberId(id) });
        *self.host(number) = LocalEtcd { data, ..LocalEtcd::default() };
        self
    }

    fn without_quorum(mut self) -> Self {
        self.view.hosts.values_mut().for_each(|local| local.has_quorum = false);
        self
    }

    fn removing(mut self, host: &str) -> Self {
        self.wanted.remove = Some(host.parse().unwrap());
        self
    }

    fn changes(&self) -> Vec<Change> {
        plan(&self.wanted, &self.view).changes.into_iter().map(|planned| planned.change).collect()
    }

    #[track_caller]
    fn plans(&self, first: &[&str], joiners: &[u64]) {
        let show = |change: &Change| format!("{} {}", change.kind(), change.host().map_or("-", NodeName::as_str));
        let steps: Vec<String> = self.changes().iter().map(show).collect();
        let joins = joiners.iter().flat_map(|number| JOIN.map(|kind| format!("{kind} n{number}")));
        assert_eq!(steps, first.iter().map(ToString::to_string).chain(joins).collect::<Vec<_>>());
    }

    #[track_caller]
    fn says(&self, code: &str, is_error: bool, fix: &str) {
        let MembershipPlan { changes, findings } = plan(&self.wanted, &self.view);
        let [finding] = &findings[..] else { panic!("{findings:#?}") };
        assert_eq!((finding.code.as_str(), finding.is_error()), (code, is_error));
        assert!(finding.fix.contains(fix), "{}", finding.fix);
        assert!(!is_error || changes.is_empty());
    }
}

fn join(number: u64, voters: usize) -> Join {
    Join { host: name(number), url: url(number), voters, replaces: None }
}

#[test]
fn hosts_join_one_at_a_time_and_only_the_second_voter_is_a_disruption() {
    let scene = Scene::new(1, 3);
    scene.plans(&[], &[2, 3]);
    let disruptive: Vec<_> = scene.changes().into_iter().filter(|change| change.disruption().is_some()).collect();
    assert_eq!(disruptive, [Change::PromoteLearner(join(2, 1))]);
    assert_eq!(plan(&Scene::new(3, 3).wanted, &Scene::new(3, 3).view), MembershipPlan::default());
}

#[test]
fn a_running_learner_is_resumed_first_and_any_other_is_replaced() {
    let half = || Scene::new(1, 3).with_member(3, true);
    half().plans(&["await-learner n3", "promote-learner n3", "confirm-voter n3"], &[2]);
    half().holding(3, None).plans(&["remove-member n3", "clear-member n3"], &[2, 3]);
    half()
        .edit(|members| members[1].peer_urls = vec![url(99)])
        .plans(&["remove-member n3", "clear-member n3"], &[2, 3]);
    half().dead(3).plans(&["remove-member n3"], &[2]);
    half().dead(3).says("joiner-unreachable", false, "quorate apply");
}

#[test]
fn a_voter_that_never_started_is_removed() {
    let ghost = Member { id: MemberId(9), name: String::new(), peer_urls: vec![url(99)], learner: false };
    Scene::new(2, 3).edit(|members| members.push(ghost.clone())).plans(&["remove-member -"], &[3]);
}

#[test]
fn a_wiped_or_returned_host_joins_again_and_its_old_data_is_kept() {
    Scene::new(3, 3).holding(2, None).plans(&["remove-member n2", "clear-member n2"], &[2]);
    Scene::new(3, 3).holding(2, Some((7, 50))).plans(&["remove-member n2", "clear-member n2"], &[2]);
    let returned = Scene::new(2, 3).holding(3, Some((7, 50)));
    returned.plans(&["clear-member n3"], &[3]);
    assert_eq!(
        guard(&returned.changes()[0], &returned.view),
        Verdict::Go(Action::Clear { host: name(3), keep_data: true })
    );
}

#[test]
fn a_dead_or_unlisted_voter_is_never_removed_unasked() {
    Scene::new(3, 4).dead(3).says("voter-blocks-join", true, "`quorate remove n3`");
    Scene::new(3, 3).dead(3).says("voter-down", false, "`quorate remove n3`");
    let mut unlisted = Scene::new(3, 3).dead(3);
    unlisted.wanted.members.remove(&name(3));
    unlisted.says("member-not-listed", false, "`quorate remove etcd3`");
    unlisted.plans(&[], &[]);
    unlisted.removing("etcd3").plans(&["remove-member -"], &[]);
}

#[test]
fn a_cluster_that_is_not_understood_is_not_changed() {
    Scene::new(2, 3).dead(2).without_quorum().says("no-quorum", true, "`quorate recover`");
    Scene::new(2, 3).holding(3, Some((8, 1))).says("foreign-etcd-data", true, "n3");
    Scene::new(3, 3).edit(|members| members[1].peer_urls = vec![url(99)]).says("peer-url-differs", true, "n2");

    let mut founded_twice = Scene::new(2, 3);
    founded_twice.status(2).cluster_id = 8;
    founded_twice.says("two-clusters", true, "keep");
    // A forced recovery keeps the cluster ID, and the members left out can come back as a quorum of their own.
    let mut split = Scene::new(3, 3);
    split.host(1).members.as_mut().unwrap().truncate(1);
    split.says("two-clusters", true, "keep");
}

#[test]
fn remove_moves_the_leader_works_on_a_dead_host_and_keeps_the_quorum() {
    Scene::new(3, 4).removing("n1").plans(&["move-leader n1", "remove-member n1", "clear-member n1"], &[]);
    Scene::new(3, 3).dead(3).removing("n3").plans(&["remove-member n3"], &[]);
    Scene::new(2, 3).removing("n3").plans(&[], &[]);
    Scene::new(3, 3).dead(3).removing("n2").says("quorum-at-risk", true, "`quorate remove n3`");
    Scene::new(5, 5).dead(5).removing("n2").says("quorum-at-risk", true, "`quorate remove n5`");
    Scene::new(1, 1).removing("n1").says("quorum-at-risk", true, "add another");
}

#[test]
fn guards_check_the_reason_again() {
    let wiped = Scene::new(3, 3).holding(2, None).changes();
    for change in &wiped[..3] {
        assert!(matches!(guard(change, &Scene::new(3, 3).view), Verdict::Refuse(_)), "{change:?}");
    }
    let promote = Change::PromoteLearner(join(4, 3));
    let ready = || Scene::new(3, 4).with_member(4, true);
    assert_eq!(guard(&promote, &ready().view), Verdict::Go(Action::Promote { via: name(1), id: MemberId(4) }));
    let mut behind = ready();
    behind.status(4).applied_index = 99;
    for scene in [behind, ready().dead(4), ready().dead(2), ready().without_quorum()] {
        assert!(matches!(guard(&promote, &scene.view), Verdict::Wait(_)));
    }
}

#[test]
fn undo_takes_back_only_what_the_join_added() {
    let Undo::Remove { remove, clear } = undo(&join(2, 1), &Scene::new(1, 2).with_member(2, true).view) else {
        panic!()
    };
    assert!(matches!(remove, Change::RemoveMember { id: MemberId(2), why: Removal::Learner, .. }));
    assert_eq!(clear, Some(Change::ClearMember { host: name(2), discard: Some(MemberId(2)) }));

    assert_eq!(undo(&join(2, 1), &Scene::new(2, 2).view), Undo::Joined);
    assert!(matches!(undo(&join(3, 2), &Scene::new(3, 3).dead(3).view), Undo::Remove { clear: None, .. }));
    let second = undo(&join(2, 1), &Scene::new(2, 2).dead(2).without_quorum().view);
    assert!(
        matches!(second, Undo::DropSecondVoter { survivor, dead } if survivor == name(1) && dead.id == MemberId(2))
    );
    assert_eq!(undo(&join(3, 2), &Scene::new(3, 3).dead(2).dead(3).without_quorum().view), Undo::NoQuorum);
    let not_begun = Join { replaces: Some(MemberId(3)), ..join(3, 2) };
    assert_eq!(undo(&not_begun, &Scene::new(3, 3).dead(3).view), Undo::Nothing);
}
