//! The runs that have begun and not ended. The control planes' records have them, so that any later command knows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::diagnosis::span;
use crate::finding::Finding;
use crate::installation::version_in;
use crate::observed::Survey;
use crate::version::Version;

pub const APPLY: &str = "quorate apply";
pub const RECOVER: &str = "quorate recover";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runs {
    /// Rises with each change, so that a host which was away does not bring an ended run back.
    serial: u64,
    /// By the command that finishes it, when each began, in seconds since 1970.
    open: BTreeMap<String, i64>,
}

impl Runs {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.serial > other.serial
    }

    pub fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn is_open(&self, command: &str) -> bool {
        self.open.contains_key(command)
    }

    #[must_use]
    pub fn begin(mut self, command: &str, now: i64) -> Self {
        self.open.entry(command.to_owned()).or_insert(now);
        Self { serial: self.serial + 1, ..self }
    }

    /// Once `command` has succeeded. `None` if that ends no run.
    pub fn end(&self, command: &str) -> Option<Self> {
        // A whole `apply` leaves the hosts as the file says, whatever was tried before.
        let is_ended = |open: &str| open == command || command == APPLY;
        let mut open = self.open.clone();
        open.retain(|other, _| !is_ended(other));
        (open != self.open).then_some(Self { serial: self.serial + 1, open })
    }
}

impl Survey {
    pub fn runs(&self) -> Runs {
        self.records().map(|(_, record)| &record.runs).max_by_key(|runs| runs.serial).cloned().unwrap_or_default()
    }

    /// The old and the new version of Kubernetes, while an upgrade is halfway.
    pub fn upgrading(&self) -> Option<(Version, Version)> {
        let servers = || self.facts.values().filter_map(|facts| facts.installation.api_server()?.version);
        let settled = match &self.adoption {
            Some(adoption) => adoption.recorded.as_ref()?,
            None => &self.running()?.settings,
        };
        let old = settled.versions.kubernetes;
        let new = servers().find(|version| *version != old)?;
        // kubeadm may have finished an upgrade that the record knows nothing of.
        let mut kubelets = self.nodes.iter().flatten().filter_map(|(_, node)| version_in(node.kubelet_version()?));
        let is_halfway = self.adoption.is_none() || servers().chain(&mut kubelets).any(|version| version == old);
        is_halfway.then_some((old, new))
    }
}

pub fn findings(survey: &Survey, is_rotating: bool, now: i64) -> Vec<Finding> {
    let finding = |message: String, command: &str| {
        Finding::warning("run-unfinished", message, format!("unless it is still at work, run `{command}`"))
    };
    let (mut open, mut findings) = (survey.runs().open, Vec::new());
    if let Some((old, new)) = survey.upgrading() {
        open.remove(APPLY);
        findings.push(finding(format!("the upgrade from Kubernetes {old} to {new} is unfinished"), APPLY));
    }
    if let Some(restoring) = survey.restoring() {
        open.remove(&restoring.command);
        findings.push(restoring.finding());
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{self, World, name};

    #[test]
    fn a_run_is_named_until_any_host_knows_that_it_has_ended() {
        let mut survey = World::running(&testing::cluster()).survey;
        let mut note = |host: &str, runs: Runs| {
            survey.facts.get_mut(&name(host)).unwrap().record.as_mut().unwrap().runs = runs;
            Vec::from_iter(findings(&survey, false, 600).into_iter().map(|finding| finding.message))
        };
        let begun = Runs::default().begin("quorate remove n5", 0);
        assert_eq!(note("n4", begun.clone()), [""; 0], "a worker's word does not count");
        assert_eq!(note("n1", begun.clone()), ["`quorate remove n5` began 10 minutes ago, and has not finished"]);
        assert_eq!(begun.end("quorate defrag"), None);
        assert_eq!(note("n2", begun.end(APPLY).unwrap()), [""; 0]);
    }
}
