//! etcd keeps its quorum and an API server stays ready, unless the step declares otherwise.

use quorate_model::base::{NodeName, StaticPod};
use quorate_model::cluster::MemberId;

use super::effects::{Effect, Server};
use super::{Rule, Subject, Violation};
use crate::plan::{Disruption, Loss, Step, StepId};

/// Only what the cluster has can be kept. Gives what was proved.
pub(super) fn check(plan: &Subject) -> Result<String, Violation> {
    let has_quorum = plan.observed.etcd.has_quorum();
    let has_api = has_quorum && plan.observed.ready_api_servers().next().is_some();
    let may_serve = |name: &&NodeName| plan.may_be_up(Server::Api, name, plan.steps.len());
    let servers: Vec<&NodeName> = plan.observed.facts.keys().filter(may_serve).collect();
    let gives_up = |step: &&Step| {
        step.disruption.as_ref().is_some_and(Disruption::lasts)
            || step.losses.iter().any(|loss| matches!(loss, Loss::Writes(_)))
    };
    let lasting: Vec<StepId> = plan.steps.iter().filter(gives_up).map(|step| step.id).collect();
    let mut is_disrupted = false;
    for (host, id, effect) in plan.all() {
        let (rule, holds, declares): (_, _, fn(&Disruption) -> bool) = match (effect, host) {
            (Effect::Leaves(_), _) if has_quorum => (Rule::Quorum, plan.keeps_quorum(id, None), Disruption::stops_etcd),
            (Effect::Stops(Server::Member) | Effect::Pauses(Server::Member), Some(host))
                if has_quorum && plan.may_be_up(Server::Member, host, id) =>
            {
                (Rule::Quorum, plan.keeps_quorum(id, Some(host)), Disruption::stops_etcd)
            }
            (Effect::Stops(Server::Api) | Effect::Pauses(Server::Api), Some(host))
                if has_api && plan.may_be_up(Server::Api, host, id) =>
            {
                let has_other = servers.iter().any(|other| *other != host && plan.is_up(Server::Api, other, id));
                (Rule::ApiServer, has_other, Disruption::stops_api)
            }
            _ => continue,
        };
        let is_declared = || {
            plan.steps[id].disruption.as_ref().is_some_and(declares)
                || lasting.iter().any(|first| plan.follows(id, *first))
        };
        plan.ensure(holds || is_declared(), rule, id)?;
        is_disrupted |= !holds;
    }
    let kept = match (has_quorum, has_api) {
        (false, _) => return Ok("keys go only where they are needed, and no data is lost unannounced".to_owned()),
        (true, false) => "etcd keeps its quorum",
        (true, true) => "etcd keeps its quorum and an API server stays ready",
    };
    let when = if is_disrupted { "outside the outages above" } else { "at every step" };
    Ok(format!("{kept} {when}, whichever step fails"))
}

impl<'a> Subject<'a> {
    fn was_up(&self, server: Server, host: &NodeName) -> bool {
        match server {
            Server::Member => self.observed.etcd.hosts.get(host).is_some_and(|local| local.has_quorum),
            Server::Api => self.observed.is_ready(host, StaticPod::ApiServer),
        }
    }

    fn may_be_up(&self, server: Server, host: &'a NodeName, step: StepId) -> bool {
        let comes_first = |up: StepId| up != step && !self.follows(up, step);
        self.was_up(server, host) || self.steps_with(Some(host), Effect::Serves(server)).any(comes_first)
    }

    /// Whether it serves throughout the step, in whichever order the others run and whichever of them fail.
    fn is_up(&self, server: Server, host: &'a NodeName, step: StepId) -> bool {
        let seen_up = || self.steps_with(Some(host), Effect::Serves(server)).filter(|up| self.follows(step, *up));
        let is_no_threat = |(other, effect)| match effect {
            Effect::Stops(own) | Effect::Pauses(own) if own != server || self.follows(other, step) => true,
            Effect::Pauses(_) => self.follows(step, other),
            Effect::Stops(_) => seen_up().any(|up| self.follows(up, other)),
            _ => true,
        };
        (self.was_up(server, host) || seen_up().next().is_some()) && self.on(Some(host)).all(is_no_threat)
    }

    pub(super) fn holder(&self, member: MemberId) -> Option<&'a NodeName> {
        let mut hosts = self.observed.etcd.hosts.iter();
        hosts.find(|(_, local)| local.data.is_some_and(|data| data.id == member)).map(|(name, _)| name)
    }

    pub(super) fn removal_of(&self, member: MemberId) -> Option<StepId> {
        self.all().find(|(_, _, effect)| *effect == Effect::Leaves(member)).map(|(_, id, _)| id)
    }

    /// Whether a majority serves during the step, without the member on `stopped`.
    fn keeps_quorum(&self, step: StepId, stopped: Option<&NodeName>) -> bool {
        let is_up = |host: Option<&'a NodeName>| {
            host.is_some_and(|host| Some(host) != stopped && self.is_up(Server::Member, host, step))
        };
        let mut voters: Vec<bool> = Vec::new();
        for member in self.observed.etcd.members().iter().filter(|member| !member.learner) {
            match self.removal_of(member.id) {
                Some(removal) if removal == step || self.follows(step, removal) => {}
                Some(removal) if !self.follows(removal, step) => voters.push(false),
                _ => voters.push(is_up(self.holder(member.id))),
            }
        }
        let joins = self.all().filter(|(_, id, effect)| *effect == Effect::Votes && !self.follows(*id, step));
        voters.extend(joins.map(|(host, id, _)| self.follows(step, id) && is_up(host)));
        2 * voters.iter().filter(|is_up| **is_up).count() > voters.len()
    }
}
