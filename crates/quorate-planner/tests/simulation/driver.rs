//! One run of Quorate: the real `plan`, `guard` and `undo`, in the loop that the product puts around them.

use std::collections::BTreeMap;

use quorate_model::base::Finding;
use quorate_model::cluster::MemberId;
use quorate_model::observed::EtcdView;
use quorate_planner::plan::membership::{Action, Change, Join, Undo, Verdict, Wanted, guard, plan, undo};

use crate::referee::{Before, Picture, Step};
use crate::world::World;

/// Looks before a change is given up. It outlasts etcd's 5 s rule and a snapshot.
const TIMEOUT: usize = 5;

/// A safeguard that the driver takes out, to show that the simulation notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mutation {
    /// The newcomer is added as a voter.
    SkipLearner,
    /// The guard is always told that the learner is alive and caught up, which leaves the matter to etcd.
    TrustEtcd,
    /// No entry is committed before the last look at the learner.
    OmitMark,
}

pub enum Stop {
    /// The plan has this error.
    Refused(Box<Finding>),
    /// A change failed, or was cancelled.
    Failed,
    Killed,
    /// A promise is broken.
    Broken(String),
}

pub type Tally = BTreeMap<&'static str, u64>;

pub struct Driver {
    pub world: World,
    pub mutation: Option<Mutation>,
    /// The chance of a fault at each gap, in percent.
    pub storm: u8,
    pub tally: Tally,
    /// Kept only when a failed schedule is run again.
    pub trace: Option<Vec<String>>,
    /// Calls that timed out, and that etcd may still carry out.
    late: Vec<Step>,
    /// The member that this run's latest join promoted.
    newcomer: Option<MemberId>,
}

impl Driver {
    pub fn new(world: World, mutation: Option<Mutation>, traced: bool) -> Self {
        let trace = traced.then(Vec::new);
        Self { world, mutation, storm: 0, tally: Tally::new(), trace, late: Vec::new(), newcomer: None }
    }

    pub fn count(&mut self, what: &'static str, detail: impl FnOnce(&World) -> String) {
        *self.tally.entry(what).or_default() += 1;
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>4}s {what} {}", self.world.now, detail(&self.world)));
        }
    }

    /// True once in `rarity` times as often as a fault.
    fn chance(&mut self, rarity: u32) -> bool {
        self.world.rng.u32(..100 * rarity) < self.storm.into()
    }

    pub fn disturb(&mut self) {
        while self.chance(1) {
            if let Some((what, index)) = self.world.disturb() {
                self.count(what, |world| world.hosts[index].name.to_string());
            }
        }
    }

    /// The time between any two things that Quorate does.
    fn gap(&mut self) -> Result<(), Stop> {
        self.disturb();
        if !self.late.is_empty() && self.world.rng.u8(..3) == 0 {
            self.land_late_calls()?;
        }
        if self.chance(8) {
            self.count("quorate killed", |_| String::new());
            return Err(Stop::Killed);
        }
        Ok(())
    }

    pub fn land_late_calls(&mut self) -> Result<(), Stop> {
        for step in std::mem::take(&mut self.late) {
            self.count("call landed late", |_| String::new());
            self.land(&step)?;
        }
        Ok(())
    }

    /// Whether it was accepted.
    fn land(&mut self, step: &Step) -> Result<bool, Stop> {
        let before = Before::of(step, &self.world, self.newcomer);
        if self.world.perform(&step.action, self.mutation == Some(Mutation::SkipLearner)).is_err() {
            self.count("call refused", |_| step.change.summary());
            return Ok(false);
        }
        if let Action::Promote { id, .. } = step.action {
            self.newcomer = Some(id);
        }
        self.count(step.change.kind(), |_| format!("{:?}: {}", step.change.host(), step.change.summary()));
        let limit = before.judge(step, &self.world);
        if let Some(limit) = limit.map_err(|harm| Stop::Broken(format!("{} {harm}", step.change.kind())))? {
            self.count(limit, |_| String::new());
        }
        Ok(true)
    }

    /// `quorate apply`, or `quorate remove`.
    pub fn run(&mut self, wanted: &Wanted) -> Result<(), Stop> {
        self.count("runs", |world| format!("remove {:?}; members {:?}", wanted.remove, world.members));
        self.start_stopped_members();
        let plan = plan(wanted, &self.world.observe());
        if let Some(error) = plan.findings.into_iter().find(Finding::is_error) {
            self.count(error.code.as_str(), |_| error.message.clone());
            return Err(Stop::Refused(Box::new(error)));
        }
        for planned in &plan.changes {
            match (self.drive(&planned.change, true), planned.change.join()) {
                (Err(Stop::Failed), Some(join)) => return self.roll_back(join).and(Err(Stop::Failed)),
                (outcome, _) => outcome?,
            }
            if self.storm == 0 && self.world.observe().quorum() != planned.quorum_after {
                return Err(Stop::Broken(format!("{:?} did not give {}", planned.change, planned.quorum_after)));
            }
        }
        Ok(())
    }

    fn start_stopped_members(&mut self) {
        for index in 0..self.world.hosts.len() {
            let host = &self.world.hosts[index];
            if host.answers() && host.etcd.data.is_some_and(|id| self.world.voters().contains(&id)) {
                self.world.hosts[index].etcd.unit = true;
            }
        }
        self.world.tick();
    }

    fn drive(&mut self, change: &Change, cancellable: bool) -> Result<(), Stop> {
        for _ in 0..TIMEOUT {
            self.gap()?;
            if cancellable && !matches!(change, Change::ConfirmVoter(_)) && self.chance(8) {
                self.count("quorate cancelled", |_| String::new());
                return Err(Stop::Failed);
            }
            let view = self.look(change);
            match guard(change, &view) {
                Verdict::Done => return Ok(()),
                Verdict::Refuse(_) => return Err(Stop::Failed),
                Verdict::Wait(_) => {}
                Verdict::Go(action) => {
                    let completes = action.completes(change);
                    let step = Step { change: change.clone(), action, seen: Picture::visible(&self.world) };
                    self.gap()?;
                    if self.call(step)? && completes {
                        return Ok(());
                    }
                }
            }
            self.world.tick();
        }
        Err(Stop::Failed)
    }

    fn look(&mut self, change: &Change) -> EtcdView {
        let promoting = matches!(change, Change::PromoteLearner(_));
        if promoting && self.mutation != Some(Mutation::OmitMark) && self.world.leader.is_some() {
            self.world.committed += 1;
            self.world.settle();
        }
        let mut view = self.world.observe();
        if let (Some(join), Some(Mutation::TrustEtcd)) = (change.join().filter(|_| promoting), self.mutation) {
            vouch_for_learner(join, &mut view);
        }
        view
    }

    /// Whether Quorate hears of a success.
    fn call(&mut self, step: Step) -> Result<bool, Stop> {
        if !self.chance(1) {
            return self.land(&step);
        }
        self.count("outcome unknown", |_| String::new());
        let proposal =
            matches!(step.action, Action::AddLearner { .. } | Action::Promote { .. } | Action::Remove { .. });
        match self.world.rng.u8(..3) {
            0 => {}
            1 if proposal => self.late.push(step),
            _ => drop(self.land(&step)?),
        }
        Ok(false)
    }

    fn roll_back(&mut self, join: &Join) -> Result<(), Stop> {
        self.gap()?;
        match undo(join, &self.world.observe()) {
            Undo::Nothing | Undo::Joined | Undo::Unsafe(_) | Undo::NoQuorum => Ok(()),
            Undo::Remove { remove, clear } => {
                self.count("joins rolled back", |_| join.host.to_string());
                [remove].iter().chain(&clear).try_for_each(|change| self.drive(change, false))
            }
            Undo::DropSecondVoter { survivor, dead } => {
                let survivor = self.world.hosts[self.world.index(&survivor)].etcd.data;
                let others: Vec<_> = self.world.voters().into_iter().filter(|id| *id != dead.id).collect();
                let Some(survivor) = survivor.filter(|survivor| others == [*survivor]) else {
                    return Err(Stop::Broken("would have dropped more voters than the second".to_owned()));
                };
                self.count("second voters dropped", |_| join.host.to_string());
                self.recover(survivor);
                Ok(())
            }
        }
    }

    pub fn recover(&mut self, survivor: MemberId) {
        // A recovery restarts etcd, which ends the calls that it still held.
        self.late.clear();
        self.world.keep_only(survivor);
    }
}

fn vouch_for_learner(join: &Join, view: &mut EtcdView) {
    let Some(id) = join.newcomer(view).map(|member| member.id) else { return };
    let Some(mut status) = view.witness().and_then(|(_, local)| local.status.clone()) else { return };
    (status.id, status.learner) = (id, true);
    view.hosts.entry(join.host.clone()).or_default().status = Some(status);
}
