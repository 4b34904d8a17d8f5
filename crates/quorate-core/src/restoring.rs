//! How far a restore has come. The control planes' records say so from its first change on, so that it can be resumed.

use serde::{Deserialize, Serialize};

use crate::finding::Finding;
use crate::names::Role;
use crate::observed::Survey;
use crate::record::Founders;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restoring {
    /// The command that finishes it.
    pub command: String,
    /// The SHA-256 of the snapshot.
    pub snapshot: String,
    /// The hosts were blank.
    pub is_founding: bool,
    pub stage: Stage,
    /// No epoch from before it has this number or a higher one.
    pub since: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Some members may have the snapshot, and none runs with it.
    Begun,
    /// All have it, and may have taken writes since. It is not put in place again.
    Swapped,
    /// What is left is no more than `apply` does.
    Serving,
}

impl Restoring {
    #[must_use]
    pub fn at(&self, stage: Stage) -> Self {
        Self { stage, ..self.clone() }
    }

    /// An error for as long as no other command can make sense of the hosts.
    pub fn finding(&self) -> Finding {
        let (message, fix) = (
            "a restore has begun, and has not finished",
            format!("unless it is still at work, run `{}`", self.command),
        );
        match self.stage {
            Stage::Serving => Finding::warning("run-unfinished", message, fix),
            _ => Finding::error("restore-unfinished", message, fix),
        }
    }
}

impl Survey {
    /// A stage is noted only once every host has reached it, so the furthest holds. A host that a later epoch has left out
    /// still has the mark of a restore that ended without it.
    pub fn restoring(&self) -> Option<&Restoring> {
        let is_over = |name, own: &Restoring| {
            self.epochs.epoch().is_some_and(|epoch| epoch.number >= own.since && !epoch.members.contains_key(name))
        };
        let marks =
            self.records().filter_map(|(name, record)| record.restoring.as_ref().filter(|own| !is_over(name, own)));
        marks.max_by_key(|restoring| restoring.stage)
    }

    /// Shows blank hosts whose restore was killed amid the swaps as they were before the first.
    pub fn forget_swaps(&mut self) {
        if !self.restoring().is_some_and(|own| own.is_founding && own.stage == Stage::Begun) {
            return;
        }
        let members = self.records().filter(|(_, record)| record.claim.roles.contains(&Role::Etcd));
        let members: Founders =
            members.map(|(name, record)| (name.clone(), record.claim.addresses.peer_url())).collect();
        let founders = self.records().find_map(|(_, record)| record.founders.clone()).unwrap_or(members);
        for (name, facts) in self.facts.iter_mut().filter(|(name, _)| founders.contains_key(*name)) {
            self.etcd.hosts.insert(name.clone(), Default::default());
            facts.record.iter_mut().for_each(|record| record.founders = Some(founders.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::epoch::{Epoch, Signed};
    use crate::etcd::{DataIdentity, MemberId};
    use crate::testing::{self, World, name};

    #[test]
    fn the_mark_of_a_host_that_a_restore_went_on_without_is_void() {
        let mut survey = World::running(&testing::cluster()).survey;
        let (command, snapshot) = Default::default();
        let mark = Restoring { command, snapshot, is_founding: false, stage: Stage::Begun, since: 10 };
        survey.facts.get_mut(&name("n3")).unwrap().record.as_mut().unwrap().restoring = Some(mark);
        let mut counts = |number, member| {
            let members = [(name(member), DataIdentity { cluster_id: 1, id: MemberId(1) })].into();
            let epoch = Epoch { cluster: "id".into(), number, revision: 0, members, fork: None, fenced: [].into() };
            survey.epochs.newest = Some(Signed { epoch, proofs: Vec::new() });
            survey.restoring().is_some()
        };
        assert_eq!([counts(9, "n1"), counts(10, "n3"), counts(10, "n1")], [true, true, false]);
    }
}
