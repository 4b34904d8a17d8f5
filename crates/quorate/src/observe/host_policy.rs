//! Probes around firewalls that the plan is about to open, and in both address families.

use std::collections::BTreeSet;

use futures::future::join_all;
use quorate_model::base::{Finding, NodeName};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::Observation;
use quorate_model::rpc::InspectPolicy;
use quorate_model::spec::FirewallPolicy;
use quorate_planner::render::host_policy::firewall::Pending;

use crate::observe::probe;
use crate::observe::probe::Outcome;
use crate::remote::fleet::Fleet;

/// The hosts whose firewalls have yet to be opened. Paths to them are probed by a step, once they are.
pub async fn closed(fleet: &Fleet, cluster: &Cluster, observed: &Observation) -> BTreeSet<NodeName> {
    if cluster.settings.host_policy.firewall != Some(FirewallPolicy::Open) {
        return BTreeSet::new();
    }
    let is_closed = async |host: &Host| {
        let seen = fleet.get(&host.name).ok()?.call(InspectPolicy).await.ok()?;
        Pending::of(cluster, host, observed, &seen).opens().then(|| host.name.clone())
    };
    join_all(cluster.hosts.values().map(is_closed)).await.into_iter().flatten().collect()
}

pub async fn probe(
    fleet: &Fleet,
    cluster: &Cluster,
    scope: &BTreeSet<NodeName>,
    closed: &BTreeSet<NodeName>,
) -> Outcome {
    let mut outcome = probe::run(fleet, cluster, scope, closed).await;
    if let Some(secondary) = cluster.in_secondary_family() {
        let findings = probe::run(fleet, &secondary, scope, closed).await.findings;
        let news: Vec<Finding> = findings.into_iter().filter(|finding| !outcome.findings.contains(finding)).collect();
        outcome.findings.extend(news);
    }
    outcome
}

/// The hosts that these findings of a probe blame.
pub fn blocked(findings: &[Finding]) -> BTreeSet<NodeName> {
    findings.iter().filter(|finding| finding.is_error()).flat_map(|finding| finding.hosts.iter().cloned()).collect()
}
