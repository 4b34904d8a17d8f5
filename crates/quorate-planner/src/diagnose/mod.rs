//! What is wrong with a running cluster, and what follows from what.
//!
//! Each finding may say which parts it breaks, and which broken parts would explain it. The rules run from the hosts
//! up to the pods, so that a cause is always on record before its symptoms.

pub mod active;
pub mod audit;
mod certificates;
mod components;
mod endpoint;
mod etcd;
mod examination;
mod hosts;
pub mod overview;
mod paths;
pub mod probe;
pub mod rollout;
pub mod services;
mod setup;
pub mod signature;
pub mod stuck;
#[cfg(test)]
mod tests;
mod versions;
mod virtual_ip;
mod workloads;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use quorate_model::base::{Finding, NodeName, Severity, finding};

pub use self::examination::{Examination, ExaminedHost, NodeState, PodState, SilentHost};
pub use self::setup::{ApiServerSetup, KubeletSetup, MemberSetup, Setup};

/// Root causes come first, the gravest at the top, each followed by its symptoms.
/// `unreachable` says why each of the examination's silent hosts is so.
pub fn diagnose(examination: &Examination, unreachable: &BTreeMap<NodeName, Finding>) -> Vec<Finding> {
    let (view, mut chart) = (examination.etcd(), Chart::default());
    hosts::silent(examination, unreachable, &mut chart);
    hosts::examined(examination, &mut chart);
    certificates::diagnose(examination, &mut chart);
    paths::diagnose(examination, &mut chart);
    components::services(examination, &mut chart);
    etcd::diagnose(examination, &view, &mut chart);
    components::control_plane(examination, &mut chart);
    virtual_ip::diagnose(examination, &mut chart);
    endpoint::diagnose(examination, &mut chart);
    workloads::diagnose(examination, &mut chart);
    services::diagnose(examination, &mut chart);
    versions::diagnose(examination, &view, &mut chart);
    chart.in_order()
}

/// Moves each error, with the symptoms that stand under it, before the warnings.
pub fn errors_first(findings: &[Finding]) -> Vec<Finding> {
    let mut groups: Vec<&[Finding]> = findings.chunk_by(|_, next| next.follows_from.is_some()).collect();
    groups.sort_by_key(|group| !finding::any_error(group));
    groups.concat()
}

/// Something that can be broken.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Host(NodeName),
    Clock(NodeName),
    /// The host's connections on this port, in or out.
    Port(NodeName, u16),
    Component(NodeName, String),
    /// The host's own certificate for calling this component. Without it, the component only seems dead.
    Sight(NodeName, String),
    Quorum,
    Api,
    VirtualIp,
    Node(NodeName),
}

impl Part {
    fn of(host: &NodeName, component: &str) -> Self {
        Self::Component(host.clone(), component.to_owned())
    }
}

struct Entry {
    finding: Finding,
    breaks: Vec<Part>,
    /// The index of its root cause, which is its own if it is one.
    root: usize,
}

#[derive(Default)]
struct Chart(Vec<Entry>);

impl Chart {
    fn add(&mut self, finding: Finding) -> &mut Entry {
        self.add_after(finding, [])
    }

    /// Adds a finding as a symptom of whatever breaks the first of `suspects` that is broken, else as a root cause.
    fn add_after(&mut self, mut finding: Finding, suspects: impl IntoIterator<Item = Part>) -> &mut Entry {
        let index = self.0.len();
        let root = suspects.into_iter().find_map(|part| self.breaker(&part)).map(|entry| entry.root);
        if let Some(cause) = root.map(|root| &mut self.0[root].finding) {
            // What stops a cluster is an error, however harmless it would be alone.
            cause.severity = cause.severity.min(finding.severity);
            (finding.follows_from, finding.fix) = (Some(cause.code), cause.fix.clone());
        }
        self.0.push(Entry { finding, breaks: Vec::new(), root: root.unwrap_or(index) });
        &mut self.0[index]
    }

    fn breaker(&self, part: &Part) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.breaks.contains(part))
    }

    fn in_order(self) -> Vec<Finding> {
        let root_of = |part| self.breaker(&part).map(|entry| entry.root);
        let (quorum, api) = (root_of(Part::Quorum), root_of(Part::Api));
        let weight = |root: usize| -> (Severity, Reverse<(bool, bool)>, usize) {
            (self.0[root].finding.severity, Reverse((quorum == Some(root), api == Some(root))), root)
        };
        let mut entries: Vec<&Entry> = self.0.iter().collect();
        entries.sort_by_key(|entry| weight(entry.root));
        entries.into_iter().map(|entry| entry.finding.clone()).collect()
    }
}

impl Entry {
    fn breaking(&mut self, parts: impl IntoIterator<Item = Part>) {
        self.breaks.extend(parts);
    }
}
