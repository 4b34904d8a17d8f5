//! Whether the listed hosts are one cluster, and the one that the file describes.

use std::collections::{BTreeMap, BTreeSet};

use crate::finding::{Finding, Severity};
use crate::names::{NodeName, Role, list};
use crate::observed::Survey;
use crate::record::Identity;
use crate::spec::{Origins, Spec};

/// Why hosts do not answer.
pub fn unreachable(spec: &Spec, survey: &Survey) -> Vec<Finding> {
    survey.unreachable.iter().map(|(name, finding)| weigh(spec, survey, name, finding.clone())).collect()
}

/// A founding needs every host, since the silent one may hold a cluster. A cluster that exists carries on without a
/// dead host, and without one of its workers whatever ails it.
pub fn weigh(spec: &Spec, survey: &Survey, name: &NodeName, finding: Finding) -> Finding {
    let is_worker =
        spec.hosts.iter().any(|host| host.name == *name && host.roles.iter().all(|role| *role == Role::Worker));
    let may_have_joined = survey.nodes.is_none() || survey.node(name).is_some();
    let can_do_without = finding.code == "host-unreachable" || (is_worker && may_have_joined);
    if survey.joined().next().is_some() && can_do_without {
        Finding { severity: Severity::Warning, ..finding }
    } else {
        finding
    }
}

pub fn findings(spec: &Spec, origins: &Origins, survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut clusters: BTreeMap<&Identity, Vec<&NodeName>> = BTreeMap::new();
    for (name, facts) in &survey.facts {
        if let Some(fault) = &facts.record_fault {
            let fix = "use the release of Quorate that wrote it, or put the file back from a backup";
            findings.push(Finding::error("record-unreadable", format!("on {name}, {fault}"), fix).on(name));
        }
        let Some(record) = &facts.record else { continue };
        clusters.entry(&record.claim.cluster).or_default().push(name);
        if record.claim.name != *name {
            let joined = &record.claim.name;
            let message = format!("the host listed as {name} joined the cluster as {joined}");
            let fix = format!("name it {joined} again, or check that {name}'s SSH settings lead to the right machine");
            findings.push(Finding::error("host-renamed", message, fix).on(name));
        }
    }
    if clusters.len() > 1 {
        let lines =
            clusters.iter().map(|(cluster, hosts)| format!("{} ({}): {}", cluster.name, cluster.id, list(hosts)));
        let fix = "take the other cluster's hosts out of the file; to reuse them, `quorate reset` them with a file that lists only them";
        let finding = Finding::error("two-clusters", "the hosts belong to different clusters", fix);
        findings.push(finding.on_all(clusters.values().flatten().copied()).details(lines));
    } else if let Some((cluster, hosts)) = clusters
        .first_key_value()
        .filter(|(cluster, hosts)| cluster.name != spec.name && hosts.iter().any(|name| survey.is_recorded(name)))
    {
        let message = format!(
            "the hosts belong to the cluster {}, but {} says {}",
            cluster.name,
            origins.describe("name"),
            spec.name
        );
        let fix = format!("check that this is the right file, and write `name: {}`", cluster.name);
        findings.push(Finding::error("other-cluster", message, fix).on_all(hosts.iter().copied()));
    }
    findings
}

/// Nodes that the file does not list. They are reported, and never removed.
pub fn unlisted(spec: &Spec, survey: &Survey) -> Vec<Finding> {
    let listed: BTreeSet<&NodeName> = spec.hosts.iter().map(|host| &host.name).collect();
    let finding = |name: &NodeName| {
        let fix = format!("add it to the file, or take it out with `quorate remove {name}`");
        Finding::warning("host-unlisted", format!("{name} is a node of the cluster, but is not in the file"), fix)
            .on(name)
    };
    survey.nodes.iter().flat_map(BTreeMap::keys).filter(|name| !listed.contains(name)).map(finding).collect()
}
