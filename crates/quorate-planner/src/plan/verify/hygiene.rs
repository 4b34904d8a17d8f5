//! Data is copied before it goes, secrets go only where they are needed, and nothing is left cordoned or unrecorded.

use quorate_model::observed::Cordon;
use std::collections::BTreeSet;

use quorate_model::base::NodeName;

use super::effects::{Data, Effect};
use super::{Rule, Subject, Violation};
use crate::plan::StepId;

pub(super) fn check(plan: &Subject) -> Result<(), Violation> {
    // Those that are known to follow their host's record, which spares most steps a search.
    let mut recorded = BTreeSet::new();
    for (host, id, effect) in plan.all() {
        let step = &plan.steps[id];
        let (rule, holds) = match effect {
            Effect::Receives(roles) => {
                // A host that is being removed is no longer listed, and gets only its own record.
                let listed = host.and_then(|name| plan.cluster.hosts.get(name)).map(|host| &host.roles);
                let own = listed.or_else(|| {
                    plan.observed.records().find(|(name, _)| Some(*name) == host).map(|(_, record)| &record.claim.roles)
                });
                (Rule::Secrets, own.is_some_and(|own| roles.iter().any(|role| own.contains(role))))
            }
            Effect::Replaces(data) => (Rule::Data, plan.comes_after(id, host, Effect::Copies(data))),
            Effect::Deletes(Data::Member) => (Rule::Data, !step.losses.is_empty() || plan.is_no_voter(host, id)),
            Effect::Deletes(Data::Cluster) => {
                (Rule::Data, plan.steps.iter().any(|own| !own.losses.is_empty() && plan.follows(id, own.id)))
            }
            Effect::Deletes(_) => (Rule::Data, !step.losses.is_empty()),
            Effect::Cordons(why) => {
                let ends = |(other, effect)| {
                    [Effect::Uncordons(why), Effect::DeletesNode].contains(&effect) && plan.follows(other, id)
                };
                (Rule::Cordon, why == Cordon::Asked || plan.on(host).any(ends))
            }
            Effect::WritesFiles if host.is_some_and(|name| !plan.observed.is_recorded(name)) => {
                let follows_one = step.needs.iter().any(|earlier| recorded.contains(&(host, *earlier)));
                recorded.insert((host, id));
                (Rule::Record, follows_one || plan.comes_after(id, host, Effect::Records))
            }
            _ => continue,
        };
        plan.ensure(holds, rule, id)?;
    }
    Ok(())
}

impl Subject<'_> {
    /// Whether the cluster does without any data on the host by the time of the step.
    fn is_no_voter(&self, host: Option<&NodeName>, step: StepId) -> bool {
        let mut held =
            self.observed.etcd.members().iter().filter(|member| !member.learner && self.holder(member.id) == host);
        held.all(|member| self.removal_of(member.id).is_some_and(|removal| self.follows(step, removal)))
    }
}
