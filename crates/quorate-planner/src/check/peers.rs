//! What shows only when hosts are compared: clocks, and things that each should have for itself.

use quorate_model::base::finding::error_if;
use quorate_model::base::{Code, Finding, NodeName, list};
use quorate_model::observed::facts::{FATAL_SKEW_MS, NOTABLE_SKEW_MS};
use quorate_model::observed::{Facts, Observation};

use super::subject::Subject;
use crate::resolve::group::repeated;

pub fn findings(subjects: &[Subject], observed: &Observation) -> Vec<Finding> {
    let mut findings = clocks(observed);
    let each =
        |key: fn(&Facts) -> Option<String>| sharing(observed.facts.iter().map(move |(name, facts)| (name, key(facts))));
    for (_, hosts) in each(|facts| Some(facts.machine_id.clone())) {
        let fix = "on each clone, empty /etc/machine-id and reboot; DHCP may otherwise give them one address";
        let message = format!("{} have the same machine ID", list(&hosts));
        findings.push(Code::MachineIdDuplicate.warning(message, fix).on_all(hosts));
    }
    // Containers show the UUID of the machine that holds them.
    for (uuid, hosts) in each(|facts| facts.system.product_uuid.clone().filter(|_| facts.platform.owns_kernel)) {
        let fix = "give each virtual machine a UUID of its own; storage drivers and cloud providers find nodes by it";
        let message = format!("{} have the same product UUID, {uuid}", list(&hosts));
        findings.push(Code::ProductUuidDuplicate.warning(message, fix).on_all(hosts));
    }
    for (hostname, hosts) in each(|facts| Some(facts.hostname.to_ascii_lowercase())) {
        let fix = "give each its own with `hostnamectl set-hostname`; Nodes have the file's names, but logs and some add-ons use this one";
        let message = format!("{} have the same host name, {hostname}", list(&hosts));
        findings.push(Code::HostnameDuplicate.warning(message, fix).on_all(hosts));
    }
    let card = |subject: &Subject| {
        let own = subject.interface()?;
        Some(format!("{} on {}", subject.facts.system.hardware_addresses.get(&own.interface)?, own.network.trunc()))
    };
    for (card, hosts) in sharing(subjects.iter().map(|subject| (subject.name, card(subject)))) {
        let fix = "give each network card a MAC address of its own; a switch sends their traffic to one of them";
        let message = format!("{} have the same MAC address, {card}", list(&hosts));
        findings.push(Code::MacDuplicate.warning(message, fix).on_all(hosts));
    }
    findings.extend(subjects.iter().filter_map(|subject| other_name(subject).or_else(|| name_at_boot(subject))));
    findings
}

/// The values that several hosts have, with those hosts.
fn sharing<'a>(values: impl Iterator<Item = (&'a NodeName, Option<String>)>) -> Vec<(String, Vec<&'a NodeName>)> {
    repeated(values.filter_map(|(name, value)| Some((value.filter(|value| !value.is_empty())?, name)))).collect()
}

fn short(name: &str) -> String {
    name.split('.').next().unwrap_or_default().to_ascii_lowercase()
}

/// Two entries whose logins are swapped would give each machine the other's roles.
fn other_name(subject: &Subject) -> Option<Finding> {
    let Subject { name, facts, observed, .. } = subject;
    let other: NodeName = facts.hostname.parse().ok().filter(|other| subject.is_new() && other != *name)?;
    let message = format!("the host listed as {name} calls itself {other}, which the file lists as another host");
    let fix = "check that the `ssh.host` and `address` of each lead to the right machine";
    let is_swapped = !observed.facts.get(&other)?.hostname.eq_ignore_ascii_case(&facts.hostname);
    is_swapped.then(|| Code::HostnameMismatch.warning(message, fix).on(name))
}

/// Only until the host has joined: from then on its Node's name is pinned.
fn name_at_boot(subject: &Subject) -> Option<Finding> {
    let Subject { name, facts, .. } = subject;
    let (now, later) = (short(&facts.hostname), short(facts.system.boot_hostname.as_ref()?));
    // With `localhost` there, the name comes from DHCP or the cloud at each boot.
    let changes = subject.is_new() && now == short(name.as_str()) && later != now && later != "localhost";
    let message = format!("{name} will call itself {later} after a reboot, while its Node keeps the name {name}");
    let fix = format!("run `hostnamectl set-hostname {name}`");
    changes.then(|| Code::HostnameChanges.warning(message, fix).on(name))
}

/// The right time is the one that most hosts agree on. The operator's clock, at offset 0, settles a tie.
fn clocks(observed: &Observation) -> Vec<Finding> {
    let offsets = || observed.facts.values().map(|facts| facts.clock_ms);
    let mut sorted = Vec::from_iter(offsets());
    sorted.sort_unstable();
    let below = |limit: i64| sorted.partition_point(|other| *other < limit);
    let support = |offset: &i64| {
        (below(offset + NOTABLE_SKEW_MS) - below(offset - NOTABLE_SKEW_MS + 1), std::cmp::Reverse(offset.abs()))
    };
    let Some(agreed) = offsets().max_by_key(support) else { return Vec::new() };
    let by = |skew: i64| format!("{} s {}", skew.abs() / 1000, if skew > 0 { "ahead of" } else { "behind" });
    let finding = |(name, facts): (&NodeName, &Facts)| {
        let skew = facts.clock_ms - agreed;
        let message = format!("the clock of {name} is {} the others", by(skew));
        let fix = "set the clock, and keep it right with NTP";
        let finding = error_if(skew.abs() >= FATAL_SKEW_MS, Code::ClockSkew.error(message, fix));
        (skew.abs() >= NOTABLE_SKEW_MS).then(|| finding.on(name))
    };
    let mut findings: Vec<Finding> = observed.facts.iter().filter_map(finding).collect();
    if agreed.abs() >= FATAL_SKEW_MS {
        let only = observed.facts.keys().next().filter(|_| observed.facts.len() == 1);
        let whose = only.map_or_else(|| "the hosts".to_owned(), NodeName::to_string);
        let message =
            format!("this machine's clock is {} that of {whose}, so it misjudges their certificates", by(-agreed));
        findings.push(
            Code::ClockSkew.warning(message, "set the clock that is wrong, and keep it right with NTP").on_all(only),
        );
    }
    findings
}
