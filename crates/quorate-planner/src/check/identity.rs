//! Whether the listed hosts are one cluster, and the one that the file describes.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, Finding, NodeName, Role, Severity, list, text};
use quorate_model::cluster::Member;
use quorate_model::observed::Observation;
use quorate_model::observed::installation::host_of;
use quorate_model::spec::{Origins, Spec};
use quorate_model::stored::Identity;
use quorate_model::stored::record::RecordFault;

/// Why hosts do not answer.
pub fn unreachable(spec: &Spec, observed: &Observation) -> Vec<Finding> {
    observed.unreachable.iter().map(|(name, finding)| weigh(spec, observed, name, finding.clone())).collect()
}

/// A founding needs every host, since the silent one may hold a cluster. A cluster that exists carries on without a
/// dead host, and without one of its workers whatever ails it.
pub fn weigh(spec: &Spec, observed: &Observation, name: &NodeName, finding: Finding) -> Finding {
    let is_worker =
        spec.hosts.iter().any(|host| host.name == *name && host.roles.iter().all(|role| *role == Role::Worker));
    let may_have_joined = observed.nodes.is_none() || observed.node(name).is_some();
    let can_do_without = finding.code == Code::HostUnreachable || (is_worker && may_have_joined);
    if observed.joined().next().is_some() && can_do_without {
        Finding { severity: Severity::Warning, ..finding }
    } else {
        finding
    }
}

pub fn findings(spec: &Spec, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut clusters: BTreeMap<&Identity, Vec<&NodeName>> = BTreeMap::new();
    for (name, facts) in &observed.facts {
        if let Some(fault) = &facts.record_fault {
            let fix = match fault {
                RecordFault::Damaged => "let another control plane answer: `quorate apply` then rebuilds the record",
                RecordFault::Later(_) => "use the release of Quorate that wrote it",
                RecordFault::Unreadable(_) => "mend that on the host",
            };
            findings.push(Code::RecordUnreadable.error(format!("on {name}, {fault}"), fix).on(name));
        }
        let Some(record) = &facts.record else { continue };
        clusters.entry(&record.claim.cluster).or_default().push(name);
        if record.claim.name != *name {
            let joined = &record.claim.name;
            let message = format!("the host listed as {name} joined the cluster as {joined}");
            let fix = format!("name it {joined} again, or check that {name}'s SSH settings lead to the right machine");
            findings.push(Code::HostRenamed.error(message, fix).on(name));
        }
    }
    if clusters.len() > 1 {
        let lines =
            clusters.iter().map(|(cluster, hosts)| format!("{} ({}): {}", cluster.name, cluster.id, list(hosts)));
        let fix = "take the other cluster's hosts out of the file; to reuse them, `quorate reset` them with a file that lists only them";
        let finding = Code::TwoClusters.error("the hosts belong to different clusters", fix);
        findings.push(finding.on_all(clusters.values().flatten().copied()).details(lines));
    } else if let Some((cluster, hosts)) = clusters
        .first_key_value()
        .filter(|(cluster, hosts)| cluster.name != spec.name && hosts.iter().any(|name| observed.is_recorded(name)))
    {
        let message = format!(
            "the hosts belong to the cluster {}, but {} says {}",
            cluster.name,
            origins.describe("name"),
            spec.name
        );
        let fix = format!("check that this is the right file, and write `name: {}`", cluster.name);
        findings.push(Code::OtherCluster.error(message, fix).on_all(hosts.iter().copied()));
    } else if let Some((cluster, hosts)) =
        clusters.first_key_value().filter(|(own, _)| spec.id.as_ref().is_some_and(|id| *id != own.id))
    {
        let message =
            format!("the hosts' cluster has the ID {}, and {} gives another", cluster.id, origins.describe("id"));
        findings
            .push(Code::OtherCluster.error(message, "check that this is the right file").on_all(hosts.iter().copied()));
    }
    findings
}

/// A file with an ID is of a cluster that exists.
pub fn founding_with_id(spec: &Spec, origins: &Origins, observed: &Observation) -> Option<Finding> {
    let message = format!("{} names a cluster, and these hosts have none", origins.describe("id"));
    let fix = "check the hosts, or `quorate restore` its backup; to found a new cluster, delete the field";
    (spec.id.is_some() && observed.joined().next().is_none() && observed.restored.is_none())
        .then(|| Code::OtherCluster.error(message, fix))
}

/// For a command that replaces or deletes etcd's data: a voter that it leaves out would go on alone, or lose its quorum.
pub fn members_left_out(spec: &Spec, observed: &Observation, members: &[Member]) -> Option<Finding> {
    let is_listed = |member: &Member| {
        let is_at = |text: &str| member.peer_urls.iter().any(|url| host_of(url.as_str()) == text);
        spec.hosts.iter().any(|host| {
            let mut addresses =
                host.address.iter().chain(&host.advertise).map(ToString::to_string).chain(spec.ssh_for(host).host);
            let data = observed.etcd.hosts.get(&host.name).and_then(|local| local.data);
            member.name.eq_ignore_ascii_case(host.name.as_str())
                || data.is_some_and(|data| data.id == member.id)
                || addresses.any(|own| is_at(&own))
        })
    };
    let lacking: Vec<&Member> =
        members.iter().filter(|member| !member.learner && !member.name.is_empty() && !is_listed(member)).collect();
    let message = format!("etcd has voters that the file lacks: {}", list(lacking.iter().map(|member| &member.name)));
    let fix = "list them, even if they are dead; while etcd has its quorum, `quorate remove` takes one out";
    let details = lacking.iter().map(|member| format!("{} is at {}", member.name, list(&member.peer_urls)));
    (!lacking.is_empty()).then(|| Code::MembersLeftOut.error(message, fix).details(details))
}

/// Which cluster this is, for whoever is asked to confirm a loss.
pub fn introduction(observed: &Observation, now: i64) -> Option<String> {
    let Identity { name, id } = &observed.running()?.cluster;
    let keyed = observed.records().filter_map(|(name, _)| observed.facts[name].keyed_at).min();
    let age = keyed.map(|time| format!(", set up {} ago", text::span(now - time))).unwrap_or_default();
    let hosts: BTreeSet<&NodeName> = observed.joined().chain(observed.nodes.iter().flat_map(BTreeMap::keys)).collect();
    let more = hosts.len().checked_sub(8).filter(|more| *more > 0).map(|more| format!("{more} more"));
    Some(format!("This is {name} ({id}){age}, on {}.", list(hosts.iter().take(8).map(ToString::to_string).chain(more))))
}

/// Nodes that the file does not list. They are reported, and never removed.
pub fn unlisted(spec: &Spec, observed: &Observation) -> Vec<Finding> {
    let listed: BTreeSet<&NodeName> = spec.hosts.iter().map(|host| &host.name).collect();
    let finding = |name: &NodeName| {
        let fix = format!("add it to the file, or take it out with `quorate remove {name}`");
        Code::HostUnlisted.warning(format!("{name} is a node of the cluster, but is not in the file"), fix).on(name)
    };
    observed.nodes.iter().flat_map(BTreeMap::keys).filter(|name| !listed.contains(name)).map(finding).collect()
}
