//! Checks every plan before it is shown, for every order that its graph allows and whichever step fails.
//!
//! It shares no code with the planners. It knows the observed state, the roles, and each step's [`effects`].

mod availability;
mod effects;
mod hygiene;
mod versions;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;

use self::effects::Effect;
use super::{Plan, Step, StepId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Order,
    Quorum,
    ApiServer,
    Skew,
    Data,
    Secrets,
    Cordon,
    Record,
}

/// A bug in a planner.
#[derive(Clone, Debug)]
pub struct Violation {
    pub rule: Rule,
    step: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let harm = match self.rule {
            Rule::Order => "waits for one that is not before it",
            Rule::Quorum => "could cost etcd its quorum",
            Rule::ApiServer => "could leave no API server ready",
            Rule::Skew => "could break the version skew policy",
            Rule::Data => "could destroy data that has no copy",
            Rule::Secrets => "would give a secret to a host that has no need of it",
            Rule::Cordon => "would leave its node cordoned",
            Rule::Record => "could write files before the host has a record",
        };
        write!(f, "{} {harm}", self.step)
    }
}

/// A plan that has passed. Nothing else can be shown or run.
#[derive(Clone, Debug)]
pub struct Verified {
    plan: Plan,
    /// What was proved, in a sentence.
    pub proof: String,
}

impl Deref for Verified {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

/// `findings` tell what the operator has waived.
pub fn verify(
    plan: Plan,
    cluster: &Cluster,
    observed: &Observation,
    findings: &[Finding],
) -> Result<Verified, Violation> {
    let is_misplaced = |(place, step): &(usize, &Step)| {
        step.id != *place || step.needs.iter().chain(&step.after).any(|id| id >= place)
    };
    if let Some((_, step)) = plan.steps.iter().enumerate().find(is_misplaced) {
        return Err(violation(Rule::Order, step));
    }
    let mut effects: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for step in &plan.steps {
        effects::of(step, cluster, observed)
            .into_iter()
            .for_each(|(host, effect)| effects.entry(host).or_default().push((step.id, effect)));
    }
    let subject = Subject { steps: &plan.steps, cluster, observed, effects, followers: RefCell::default() };
    hygiene::check(&subject)?;
    versions::check(&subject, findings.iter().any(|finding| finding.waived && finding.code == Code::UpgradeSkew))?;
    let proof = availability::check(&subject)?;
    Ok(Verified { plan, proof })
}

fn violation(rule: Rule, step: &Step) -> Violation {
    let place = step.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    Violation { rule, step: format!("step {} ({}{place})", step.id, step.action.kind()) }
}

struct Subject<'a> {
    steps: &'a [Step],
    cluster: &'a Cluster,
    observed: &'a Observation,
    effects: BTreeMap<Option<&'a NodeName>, Vec<(StepId, Effect)>>,
    /// For a step, whether each one from it on needs it, as far as that has been asked.
    followers: RefCell<BTreeMap<StepId, Vec<bool>>>,
}

impl<'a> Subject<'a> {
    /// Whether `later` starts only once `earlier` has succeeded.
    fn follows(&self, later: StepId, earlier: StepId) -> bool {
        if later <= earlier || self.steps[later].needs.contains(&earlier) {
            return later > earlier;
        }
        let mut followers = self.followers.borrow_mut();
        let known = followers.entry(earlier).or_insert_with(|| vec![true]);
        while known.len() <= later - earlier {
            known.push(self.steps[earlier + known.len()].needs.range(earlier..).any(|id| known[id - earlier]));
        }
        known[later - earlier]
    }

    fn all(&self) -> impl Iterator<Item = (Option<&'a NodeName>, StepId, Effect)> {
        self.effects.iter().flat_map(|(host, own)| own.iter().map(|(id, effect)| (*host, *id, *effect)))
    }

    fn on(&self, host: Option<&'a NodeName>) -> impl Iterator<Item = (StepId, Effect)> {
        self.effects.get(&host).into_iter().flatten().copied()
    }

    fn steps_with(&self, host: Option<&'a NodeName>, wanted: Effect) -> impl Iterator<Item = StepId> {
        self.on(host).filter(move |(_, effect)| *effect == wanted).map(|(id, _)| id)
    }

    /// Whether the step follows one with this effect on the host.
    fn comes_after(&self, step: StepId, host: Option<&'a NodeName>, effect: Effect) -> bool {
        self.steps_with(host, effect).any(|earlier| self.follows(step, earlier))
    }

    fn ensure(&self, holds: bool, rule: Rule, step: StepId) -> Result<(), Violation> {
        if holds { Ok(()) } else { Err(violation(rule, &self.steps[step])) }
    }
}
