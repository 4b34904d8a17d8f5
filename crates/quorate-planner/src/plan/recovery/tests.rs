use quorate_model::base::Finding;
use quorate_model::cluster::{DataIdentity, LogPosition, PeerUrl, majority};
use quorate_model::observed::{EtcdView, LocalEtcd};
use quorate_model::stored::Unfinished;

use super::*;

fn name(id: u64) -> NodeName {
    format!("n{id}").parse().unwrap()
}

fn voter(id: u64) -> Member {
    let url = PeerUrl::reported_by_etcd(format!("https://192.0.2.{id}:2380"));
    Member { id: MemberId(id), name: format!("n{id}"), peer_urls: vec![url], learner: false }
}

#[derive(Default)]
struct World {
    view: EtcdView,
    reports: Reports,
}

impl World {
    /// `voters` members without a quorum, of which those in `logs` are reachable, with that term and index.
    fn new(voters: u64, logs: &[(u64, u64, u64)]) -> Self {
        let mut world = Self::default();
        for &(id, term, index) in logs {
            let data = Some(DataIdentity { cluster_id: 1, id: MemberId(id) });
            let members = Some((1..=voters).map(voter).collect());
            world.view.hosts.insert(name(id), LocalEtcd { unit_active: true, data, members, ..LocalEtcd::default() });
            let report = DataReport {
                log_end: Some(LogPosition { term, index }),
                data_bytes: 100,
                free_bytes: 1000,
                can_sign: true,
                can_redirect: true,
                ..DataReport::default()
            };
            world.reports.insert(name(id), report);
        }
        world
    }

    fn local(&mut self, id: u64) -> &mut LocalEtcd {
        self.view.hosts.get_mut(&name(id)).unwrap()
    }

    fn report(&mut self, id: u64) -> &mut DataReport {
        self.reports.get_mut(&name(id)).unwrap()
    }

    fn serve(&mut self, id: u64, members: &[u64]) {
        self.local(id).has_quorum = true;
        self.local(id).members = Some(members.iter().copied().map(voter).collect());
    }

    fn stop(&mut self, id: u64) {
        self.local(id).unit_active = false;
        self.local(id).members = None;
    }

    fn plan(&self) -> Recovery {
        plan(&self.view, &self.reports).unwrap().unwrap()
    }

    fn is_lossy(&self) -> bool {
        !self.plan().losses.is_empty()
    }

    fn refusal(&self) -> Finding {
        plan(&self.view, &self.reports).unwrap_err()
    }

    fn rebuild(&self) -> Rebuild {
        let Strategy::Rebuild(rebuild) = self.plan().strategy else { panic!("not a rebuild: {:?}", self.plan()) };
        rebuild
    }
}

#[test]
fn a_quorum_needs_nothing_even_with_a_stopped_member() {
    let mut world = World::new(3, &[(1, 2, 9), (3, 2, 5)]);
    world.serve(1, &[1, 2, 3]);
    world.stop(3);
    assert_eq!(plan(&world.view, &world.reports), Ok(None));
}

#[test]
fn stopped_members_are_started_first_but_not_for_ever() {
    let mut world = World::new(3, &[(1, 2, 9), (2, 2, 10)]);
    world.stop(2);
    assert_eq!((world.plan().strategy, world.is_lossy()), (Strategy::Start { hosts: vec![name(2)] }, false));

    // The longer log is on a member that cannot run, so it counts as lost.
    world.report(2).failed_start = true;
    assert_eq!((world.rebuild().survivor, world.is_lossy()), (name(1), true));
    world.report(2).log_end = Some(LogPosition { term: 2, index: 9 });
    assert!(world.plan().losses.is_empty());
}

#[test]
fn the_later_term_beats_the_higher_index() {
    let world = World::new(3, &[(1, 2, 90), (2, 3, 40), (3, 3, 39)]);
    assert_eq!(world.rebuild().survivor, name(2));
    assert_eq!((world.plan().set_aside, world.is_lossy()), (vec![name(1), name(3)], false));
}

#[test]
fn it_is_lossy_exactly_when_a_majority_of_started_voters_is_lost() {
    for (voters, seen, lossy) in [(2, 1, false), (3, 1, true), (4, 1, true), (4, 2, false), (5, 2, true), (5, 3, false)]
    {
        let logs: Vec<_> = (1..=seen).map(|id| (id, 2, 9)).collect();
        assert_eq!(World::new(voters, &logs).is_lossy(), lossy, "{seen} of {voters}");
    }
    let mut world = World::new(3, &[(1, 2, 9)]);
    world.local(1).members.as_mut().unwrap()[2].name.clear();
    assert!(world.plan().losses.is_empty());
}

#[test]
fn a_lossy_recovery_carries_its_loss() {
    let plan = World::new(3, &[(1, 2, 9)]).plan().steps(&crate::testing::cluster(), &Default::default());
    let kinds = Vec::from_iter(plan.steps.iter().map(|step| step.action.kind()));
    assert_eq!(
        kinds,
        ["confirm-recovery", "begin-recovery", "raise-epoch", "shrink-etcd", "finish-recovery", "await-api"]
    );
    assert!(plan.losses().next().unwrap().to_string().starts_with("n2 and n3 are a majority of the 3 voters"));
}

#[test]
fn forcing_is_the_last_way_and_never_taken_unasked() {
    let mut world = World::new(2, &[(1, 2, 9)]);
    let unasked = |world: &World| plan_without_second_voter(&world.view, &world.reports, &name(1), MemberId(2));
    assert_eq!(unasked(&world), Ok(world.plan()));
    assert!(unasked(&World::new(3, &[(1, 2, 9)])).is_err());

    world.report(1).can_sign = false;
    assert_eq!((world.rebuild().method, world.is_lossy()), (Method::Force(Obstacle::NoSigner), true));
    assert!(unasked(&world).is_err());
    world.reports.insert(name(7), DataReport { can_sign: true, ..DataReport::default() });
    assert_eq!(world.rebuild().method, Method::StandIns { signer: name(7) });

    world.report(1).journal.unfinished = Some(Unfinished { stalls: 2, ..Unfinished::default() });
    assert_eq!((world.rebuild().method, world.is_lossy()), (Method::Force(Obstacle::Stalled), true));
}

#[test]
fn what_cannot_be_recovered_is_refused() {
    assert_eq!(World::default().refusal().code.as_str(), "no-survivor");
    let mut world = World::new(2, &[(2, 2, 9)]);
    world.report(2).free_bytes = 199;
    assert_eq!(world.refusal().code.as_str(), "recovery-needs-space");
    world.local(2).members.as_mut().unwrap()[1].learner = true;
    assert_eq!(world.refusal().code.as_str(), "no-survivor");

    let mut world = World::new(3, &[(1, 2, 9), (2, 2, 9)]);
    world.local(2).data.as_mut().unwrap().cluster_id = 2;
    assert_eq!(world.refusal().code.as_str(), "two-etcd-clusters");
}

#[test]
fn an_interrupted_recovery_keeps_its_survivor() {
    let mut world = World::new(3, &[(1, 2, 9), (2, 2, 12)]);
    let losses = vec![Loss::Majority { lost: vec!["n2".into(), "n3".into()], voters: 3 }];
    let leaving = vec![voter(2), voter(3)];
    world.report(1).journal.unfinished = Some(Unfinished { leaving, losses, ..Unfinished::default() });
    world.stop(1);
    assert_eq!((world.rebuild().survivor, world.plan().set_aside, world.is_lossy()), (name(1), vec![name(2)], true));

    // Unless the others have come back with a quorum.
    world.serve(2, &[1, 2, 3]);
    assert_eq!((world.plan().strategy, world.plan().set_aside), (Strategy::Tidy { unfinished: None }, vec![name(1)]));

    world.local(2).has_quorum = false;
    world.serve(1, &[1]);
    assert_eq!((world.plan().strategy, world.is_lossy()), (Strategy::Tidy { unfinished: Some(name(1)) }, false));
}

#[test]
fn retired_members_are_never_started_or_believed() {
    let mut world = World::new(3, &[(1, 3, 20), (2, 9, 90), (3, 9, 90)]);
    world.report(1).journal.retired = [MemberId(2), MemberId(3)].into();
    (1..=3).for_each(|id| world.stop(id));
    assert_eq!(world.plan().strategy, Strategy::Start { hosts: vec![name(1)] });
    assert_eq!((world.plan().set_aside, world.is_lossy()), (vec![name(2), name(3)], false));

    world.serve(1, &[1]);
    world.serve(2, &[1, 2, 3]);
    assert_eq!((world.plan().set_aside, world.is_lossy()), (vec![name(2), name(3)], true));
    world.serve(2, &[2, 3]);
    assert_eq!(world.refusal().code.as_str(), "two-etcd-clusters");
}

/// Tries every size up to nine, with every number of voters that never started.
#[test]
fn each_removal_passes_etcds_rules_and_stand_ins_stay_a_minority() {
    let survivor = MemberId(1);
    for (size, unstarted) in (1..=9).flat_map(|size| (0..size).map(move |unstarted| (size, unstarted))) {
        let mut members: Vec<Member> = (1..=size).map(voter).collect();
        members.iter_mut().skip(1).take(unstarted as usize).for_each(|member| member.name.clear());
        members.push(Member { learner: true, ..voter(20) });
        let mut standing = stand_ins(&members, survivor);
        while let Some(id) = next_removal(&members, survivor, &standing) {
            members.retain(|member| member.id != id);
            standing.remove(&id);
            let voters = members.iter().filter(|member| !member.learner).count();
            assert_eq!(standing.len() + 1, majority(voters), "{size} voters, {unstarted} unstarted, without {id}");
        }
        assert_eq!(members, [voter(1)]);
    }
}

#[test]
fn going_on_without_an_earlier_runs_survivor_is_lossy() {
    let mut world = World::new(3, &[(2, 2, 9), (3, 2, 9)]);
    for id in [2, 3] {
        world.stop(id);
        world.report(id).journal.yielded_to = Some(name(1));
    }
    assert_eq!(world.plan().losses, [Loss::Rivals(vec![name(1)])]);
}

#[test]
fn a_lost_learner_may_have_been_a_voter() {
    let mut world = World::new(3, &[(1, 2, 9)]);
    world.local(1).members.as_mut().unwrap()[2].learner = true;
    assert!(world.is_lossy());
}

#[test]
fn a_recovery_is_lossless_only_if_nobody_can_have_gone_on_without_the_survivor() {
    let mut world = World::new(2, &[(2, 3, 9)]);
    assert_eq!(world.plan().losses, []);
    world.report(2).was_away = true;
    assert_eq!(world.plan().losses, [Loss::Unproven(vec!["n1".into()])]);
    world.report(2).dropped_for = Some(vec![name(1)]);
    assert_eq!(world.plan().losses[0], Loss::Superseded(vec![name(1)]));
}
