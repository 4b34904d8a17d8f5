//! Whether a running cluster can go from its versions to the wanted ones.

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, NodeName, Version, list};
use quorate_model::cluster::{Cluster, EtcdLayout, Versions};
use quorate_model::observed::installation::flag_for;
use quorate_model::observed::{AdoptedHost, Node, Observation};
use quorate_model::spec::Origins;

use crate::diagnose::error_if;

/// The patch that every member must run before any moves to the next minor release.
const ETCD_FLOORS: [Version; 2] = [Version::new(3, 5, 32), Version::new(3, 6, 11)];
/// By how many minor releases a kubelet may be older than the API servers.
const KUBELET_SKEW: u32 = 3;

pub fn findings(cluster: &Cluster, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let Some(running) = observed.running() else { return Vec::new() };
    let (mut old, new) = (running.settings.versions, &cluster.settings.versions);
    let members = observed.etcd.hosts.iter().filter_map(|(name, local)| Some((name, local.status.as_ref()?.version?)));
    if old.etcd != new.etcd {
        old.etcd = members.clone().map(|(_, version)| version).min().unwrap_or(old.etcd);
    }
    let blame = |finding: Finding| match finding.code {
        Code::EtcdUpgradeFloor => {
            finding.on_all(members.clone().filter(|(_, its)| *its == old.etcd).map(|(name, _)| name))
        }
        _ => finding,
    };
    let mut findings: Vec<Finding> = between(&old, new, origins).into_iter().map(blame).collect();
    if old.kubernetes != new.kubernetes {
        findings.extend(observed.nodes.iter().flatten().filter_map(|(name, node)| skew(name, node, new.kubernetes)));
    }
    if old.etcd.minor < new.etcd.minor {
        findings.extend(removed_flags(cluster, observed));
    }
    findings.extend(turning_back(new.kubernetes, origins, observed));
    findings.extend(theirs(cluster, &old, origins, observed));
    findings
}

/// Quorate replaces a runtime only where it has installed one.
fn theirs(cluster: &Cluster, old: &Versions, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let Some(adoption) = &observed.adoption else { return Vec::new() };
    let nodes = cluster.nodes().filter_map(|host| adoption.hosts.get_key_value(&host.name));
    let (theirs, ours): (Vec<_>, Vec<_>) = nodes.partition(|(_, found)| found.has_their_runtime());
    let new = &cluster.settings.versions;
    // Only containerd's version is read from the hosts. Of the others, a record must say what the file asked before.
    let is_recorded = adoption.recorded.is_some();
    let fields = [
        ("containerd.version", new.containerd, old.containerd != new.containerd),
        ("runc.version", new.runc, old.runc != new.runc || !is_recorded),
        ("cni.version", new.cni, old.cni != new.cni || !is_recorded),
    ];
    let finding = |(field, version, is_changed): (&str, Version, bool)| {
        let runs_it = |found: &AdoptedHost| {
            field == "containerd.version"
                && found.installation.runtime.as_ref().is_some_and(|own| own.version == Some(version))
        };
        let hosts: Vec<&NodeName> = theirs.iter().filter(|(_, found)| !runs_it(found)).map(|(name, _)| *name).collect();
        let place = origins.describe(field);
        let message =
            format!("{place} asks for {version}, but Quorate did not install the runtime of {}", list(&hosts));
        let fix = "upgrade it there with the tool that installed it, or leave the field out";
        let stops = ours.is_empty() && (is_recorded || field == "containerd.version");
        (is_changed && origins.0.contains_key(field) && !hosts.is_empty())
            .then(|| error_if(stops, Code::VersionTheirs.error(message, fix).on_all(hosts)))
    };
    fields.into_iter().filter_map(finding).collect()
}

/// What forbids the step from `old` to `new`. Within a minor release, any patch may follow any other.
pub fn between(old: &Versions, new: &Versions, origins: &Origins) -> Vec<Finding> {
    let programs = [
        ("Kubernetes", "kubernetes.version", old.kubernetes, new.kubernetes),
        ("etcd", "etcd.version", old.etcd, new.etcd),
    ];
    let line = |version: Version| (version.major, version.minor);
    let mut findings = Vec::new();
    for (program, field, from, to) in programs {
        let step = format!("{} takes {program} from {from} to {to}", origins.describe(field));
        if line(to) < line(from) {
            let message = format!("{step}, which may not read the data that {from} has written");
            findings.push(Code::VersionDowngrade.error(message, format!("write {from} or a later version")));
        } else if line(to) > (from.major, from.minor + 1) {
            let fix = format!("go one minor release at a time: to {}.{} first", from.major, from.minor + 1);
            findings.push(Code::UpgradeSkipsMinor.error(format!("{step}, past a minor release"), fix));
        }
    }
    let (from, to) = (old.etcd, new.etcd);
    if let Some(floor) =
        ETCD_FLOORS.into_iter().find(|floor| line(*floor) == line(from) && from < *floor && line(to) > line(from))
    {
        let message = format!(
            "etcd {from} cannot go straight to {to} ({}): its member list may be damaged",
            origins.describe("etcd.version")
        );
        findings.push(Code::EtcdUpgradeFloor.error(message, format!("go to etcd {floor} or a later patch first")));
    }
    findings
}

fn is_removed(flag: &str, etcd: Version) -> bool {
    let in_3_6 = ["enable-v2", "experimental-enable-v2v3"].contains(&flag) || flag.starts_with("proxy");
    etcd.minor >= 6 && in_3_6 || etcd.minor >= 7 && flag.starts_with("experimental-")
}

/// As a flag, one of these stops etcd. As a variable it lapses in silence.
fn removed_flags(cluster: &Cluster, observed: &Observation) -> Option<Finding> {
    let (settings, version) = (&cluster.settings, cluster.settings.versions.etcd);
    let own = &settings.tuning.etcd;
    // In Quorate's layout, all other flags are rendered anew for the version.
    let members = observed.facts.values().filter_map(|facts| facts.installation.etcd.as_ref());
    let theirs = members.filter(|member| member.layout != EtcdLayout::Quorate).flat_map(|member| member.flags.keys());
    let flags = own.args.keys().chain(theirs).cloned().chain(own.env.keys().filter_map(|name| flag_for(name)));
    let removed: BTreeSet<String> = flags.filter(|flag| is_removed(flag, version)).collect();
    let message = format!("etcd {version} no longer has {}", list(&removed));
    let fix = "take each out of `etcd.args`, `etcd.env` or the members' own files, or use the flag that replaces it";
    (!removed.is_empty()).then(|| Code::EtcdFlagRemoved.error(message, fix))
}

/// The recorded version stays the old one until an upgrade has ended, so a file that omits it asks for the way back.
/// That is open only while some API server has yet to move, and only to someone who says so.
fn turning_back(wanted: Version, origins: &Origins, observed: &Observation) -> Option<Finding> {
    let servers = || observed.facts.values().filter_map(|facts| facts.installation.api_server()?.version);
    let (oldest, newest) = (servers().min()?, servers().max()?);
    let has_served = || observed.ready_api_servers().next().is_some();
    let is_closed = oldest.minor > wanted.minor && has_served() || !origins.0.contains_key("kubernetes.version");
    let message = format!("an upgrade to Kubernetes {newest} is under way, and this would take it back to {wanted}");
    let is_recorded = observed.running()?.settings.versions.kubernetes == wanted;
    (newest.minor > wanted.minor && is_closed && is_recorded)
        .then(|| Code::VersionDowngrade.error(message, format!("write `kubernetes.version: {newest}` to finish it")))
}

fn skew(name: &NodeName, node: &Node, wanted: Version) -> Option<Finding> {
    let kubelet: Version = node.kubelet_version()?.split(['-', '+']).next()?.parse().ok()?;
    let oldest = wanted.minor.saturating_sub(KUBELET_SKEW);
    let (relation, fix) = match kubelet.minor {
        minor if minor > wanted.minor => ("newer than", format!("go to Kubernetes 1.{minor} or later")),
        minor if minor < oldest => ("too old for", format!("bring that kubelet to 1.{oldest} or later first")),
        _ => return None,
    };
    let message = format!("the kubelet of {name} is {kubelet}, which would be {relation} API servers of {wanted}");
    Some(Code::UpgradeSkew.error(message, fix).on(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn flags_that_the_new_etcd_lacks_are_named() {
        let mut cluster = testing::cluster();
        let own = &mut cluster.settings.tuning.etcd;
        own.args.extend(["experimental-memory-mlock", "snapshot-count"].map(|flag| (flag.to_owned(), "1".to_owned())));
        own.env.insert("ETCD_ENABLE_V2".into(), "true".into());
        let mut said = |minor| {
            cluster.settings.versions.etcd = Version::new(3, minor, 1);
            removed_flags(&cluster, &Observation::default()).map(|finding| finding.message)
        };
        assert_eq!(said(5), None);
        assert_eq!(said(6).unwrap(), "etcd 3.6.1 no longer has enable-v2");
        assert_eq!(said(7).unwrap(), "etcd 3.7.1 no longer has enable-v2 and experimental-memory-mlock");
    }

    #[test]
    fn only_the_next_minor_from_a_safe_patch_is_allowed() {
        let codes = |[kubernetes, etcd]: [[&str; 2]; 2]| {
            let at = |index: usize| Versions {
                kubernetes: kubernetes[index].parse().unwrap(),
                etcd: etcd[index].parse().unwrap(),
                ..testing::settings().versions
            };
            between(&at(0), &at(1), &Origins::default()).iter().map(|finding| finding.code.as_str()).collect::<Vec<_>>()
        };
        let (kubernetes, etcd) = (["1.33.4"; 2], ["3.5.16"; 2]);
        for allowed in [
            [["1.33.4", "1.34.0"], etcd],
            [["1.33.4", "1.33.1"], ["3.5.16", "3.5.32"]],
            [kubernetes, ["3.5.32", "3.6.5"]],
        ] {
            assert_eq!(codes(allowed), [""; 0], "{allowed:?}");
        }
        assert_eq!(codes([["1.32.3", "1.34.3"], ["3.6.5", "3.5.32"]]), ["upgrade-skips-minor", "version-downgrade"]);
        assert_eq!(codes([kubernetes, ["3.5.31", "3.6.5"]]), ["etcd-upgrade-floor"]);
        assert_eq!(codes([kubernetes, ["3.6.10", "3.7.1"]]), ["etcd-upgrade-floor"]);
        assert_eq!(codes([kubernetes, ["3.5.33", "3.7.1"]]), ["upgrade-skips-minor"]);
    }
}
