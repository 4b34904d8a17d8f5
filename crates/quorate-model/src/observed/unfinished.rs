//! The runs that have begun and not ended, as the hosts show them.

use crate::base::text::span;
use crate::base::{Code, Finding, Role};
use crate::observed::Observation;
use crate::stored::{APPLY, Founders, Restoring, Runs, Stage};

impl Observation {
    pub fn runs(&self) -> Runs {
        self.records().map(|(_, record)| &record.runs).max_by_key(|runs| runs.serial).cloned().unwrap_or_default()
    }
}

pub fn findings(observed: &Observation, is_rotating: bool, now: i64) -> Vec<Finding> {
    by_command(observed, is_rotating, now).into_iter().map(|(_, finding)| finding).collect()
}

/// Each with the command that finishes it.
pub fn by_command(observed: &Observation, is_rotating: bool, now: i64) -> Vec<(String, Finding)> {
    let finding = |message: String, command: &str| {
        let fix = format!("unless it is still at work, run `{command}`");
        (command.to_owned(), Code::RunUnfinished.warning(message, fix))
    };
    let (mut open, mut findings) = (observed.runs().open, Vec::new());
    if let Some((old, new)) = observed.upgrading() {
        open.remove(APPLY);
        findings.push(finding(format!("the upgrade from Kubernetes {old} to {new} is unfinished"), APPLY));
    }
    if let Some(restoring) = observed.restoring() {
        open.remove(&restoring.command);
        findings.push((restoring.command.clone(), restoring.finding()));
    }
    if is_rotating {
        let command = "quorate certs rotate-ca";
        open.remove(command);
        findings.push(finding("the replacement of the CAs is unfinished".to_owned(), command));
    }
    for (command, began) in open {
        findings.push(finding(format!("`{command}` began {} ago, and has not finished", span(now - began)), &command));
    }
    findings
}

impl Observation {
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
