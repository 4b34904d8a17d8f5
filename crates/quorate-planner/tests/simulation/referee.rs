//! The safety promises of `docs/guarantees.md`, checked against the real state around each step of Quorate's.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::cluster::MemberId;
use quorate_planner::plan::membership::{Action, Change, Removal};

use crate::world::World;

pub struct Picture {
    /// For each member, whether it is a learner and whether it is present.
    members: BTreeMap<MemberId, (bool, bool)>,
    /// Whose data is on some host.
    data: BTreeSet<MemberId>,
}

impl Picture {
    /// The best that a look could show now: a member on a host that does not answer seems absent.
    /// It is taken from the world, so that a careless look is no excuse.
    pub fn visible(world: &World) -> Self {
        Self::of(world, |id| world.is_present(id) && world.holder(id).is_some_and(|host| host.ssh))
    }

    fn of(world: &World, present: impl Fn(MemberId) -> bool) -> Self {
        Self {
            members: world.members.iter().map(|member| (member.id, (member.learner, present(member.id)))).collect(),
            data: world.hosts.iter().filter_map(|host| host.etcd.data).collect(),
        }
    }

    /// How many members are not as they were in this picture.
    fn surprises(&self, world: &World) -> usize {
        let real = Self::of(world, |id| world.is_present(id));
        let ids: BTreeSet<_> = self.members.keys().chain(real.members.keys()).collect();
        ids.into_iter().filter(|id| self.members.get(id) != real.members.get(id)).count()
    }
}

/// A call on its way, with the look that it rests on.
pub struct Step {
    pub change: Change,
    pub action: Action,
    pub seen: Picture,
}

/// The world just before a step takes effect.
pub struct Before {
    margin: isize,
    surprises: usize,
    /// The promise that the step breaks if etcd or the host accepts it.
    harm: Option<String>,
}

impl Before {
    pub fn of(step: &Step, world: &World, newcomer: Option<MemberId>) -> Self {
        let data_on = |host| world.hosts[world.index(host)].etcd.data;
        let harm = match &step.action {
            Action::Clear { host, keep_data } => data_on(host).and_then(|id| {
                let discarded = matches!(step.change, Change::ClearMember { discard, .. } if discard == Some(id));
                // Another tool's join can seat a host after the look. What it has by then must be kept aside.
                let in_use = world.member(id).is_some() && step.seen.data.contains(&id);
                let harmful = in_use || (!keep_data && !discarded);
                harmful.then(|| format!("took away the data of member {id}"))
            }),
            Action::Remove { id, .. } => {
                let was_voter = step.seen.members.get(id).is_some_and(|(learner, _)| !learner);
                let started = world.member(*id).is_some_and(|member| !member.name.is_empty());
                let harmful = was_voter && started && world.holder(*id).is_some() && Some(*id) != newcomer;
                (harmful && !is_asked(step)).then(|| format!("removed voter {id} unasked, though it has its data"))
            }
            _ => None,
        };
        let margin = world.margin();
        Self { margin, surprises: step.seen.surprises(world), harm }
    }

    /// Gives the stated limit that the step ran into, if any, or else the promise that it broke.
    pub fn judge(self, step: &Step, world: &World) -> Result<Option<&'static str>, String> {
        let Self { margin, surprises, harm } = self;
        let declared = step.change.disruption().is_some();
        let lost = margin >= 0 && world.margin() < 0;
        if let Some(harm) = harm {
            Err(harm)
        } else if lost && surprises >= 1 && declared && world.voters().len() == 2 {
            Ok(Some("quorum lost in the two-voter window"))
        } else if lost && surprises >= 2 {
            Ok(Some("quorum lost to two surprises in one step"))
        } else if lost {
            Err(format!("cost the quorum, with {surprises} surprises"))
        } else if world.margin() < margin && surprises == 0 && !is_asked(step) {
            Err("left the cluster able to survive fewer failures".to_owned())
        } else {
            Ok(None)
        }
    }
}

fn is_asked(step: &Step) -> bool {
    matches!(step.change, Change::RemoveMember { why: Removal::Asked, .. })
}
