//! Whether a running cluster can go from its versions to the wanted ones.

use quorate_model::base::finding::error_if;
use quorate_model::cluster::Package;
use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, NodeName, Version, list};
use quorate_model::cluster::{Cluster, EtcdLayout, Versions};
use quorate_model::observed::installation::flag_for;
use quorate_model::observed::{Node, Observation};
use quorate_model::spec::Origins;

use crate::render::etcd_flags;
use crate::resolve::route;
use quorate_model::cluster::releases::{self, ETCD_FLOORS, KUBELET_SKEW};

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
    // What a later stage would refuse must stop the first.
    let stages = [new].into_iter().chain(&cluster.onward);
    findings.extend(stages.zip(&cluster.onward).flat_map(|(from, to)| between(from, to, origins)));
    if old.kubernetes != new.kubernetes {
        // A node that does not answer sits out every stage.
        let wanted = |name| if observed.facts.contains_key(name) { new.kubernetes } else { cluster.goal().kubernetes };
        findings.extend(observed.nodes.iter().flatten().filter_map(|(name, node)| skew(name, node, wanted(name))));
    }
    if old.etcd.minor < cluster.goal().etcd.minor {
        findings.extend(removed_flags(cluster, observed));
    }
    findings.extend(turning_back(new.kubernetes, origins, observed));
    findings.extend(theirs(cluster, &old, origins, observed));
    findings
}

/// What stands in the way on nodes whose runtime Quorate did not install.
fn theirs(cluster: &Cluster, old: &Versions, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let Some(adoption) = &observed.adoption else { return Vec::new() };
    let nodes = cluster.nodes().filter_map(|host| adoption.hosts.get_key_value(&host.name));
    let (theirs, ours): (Vec<_>, Vec<_>) = nodes.partition(|(_, found)| found.has_their_runtime());
    let (goal, mut findings) = (cluster.goal(), Vec::new());
    for package in [Package::Containerd, Package::Runc, Package::Cni] {
        let (place, wanted) = (origins.describe(package.field()), goal.of(package));
        let is_asked = cluster.settings.given.has(package.field());
        let (moves, mut left) = (old.of(package) != wanted, Vec::new());
        for &(name, found) in &theirs {
            let is_containerd = found.installation.runtime.as_ref().is_some_and(|own| !own.programs.is_empty());
            let own = observed.runtime_version(name, package);
            left.extend((is_asked && moves && (!is_containerd || own > Some(wanted))).then_some(name));
            let Some(own) = own.filter(|_| package == Package::Containerd) else { continue };
            let (next, oldest) = (cluster.settings.versions.containerd, releases::oldest(package, goal.kubernetes));
            if is_asked && !route::is_one_step(package, own, next) {
                let message =
                    format!("containerd on {name} would go from {own} to {next}, past a release that it needs");
                findings.push(
                    Code::UpgradeSkipsMinor.error(message, "bring it to the control planes' release first").on(name),
                );
            } else if !is_asked && own < oldest && old.kubernetes.minor < goal.kubernetes.minor {
                let message = format!("{name} has containerd {own}, and Kubernetes {} needs {oldest}", goal.kubernetes);
                let usual = releases::default_versions(Some(goal.kubernetes)).containerd;
                let fix = format!("write `containerd.version: {usual}` to have it replaced, or upgrade it yourself");
                findings.push(Code::VersionUnsupported.error(message, fix).on(name));
            }
        }
        let message = format!("{place} asks for {wanted}, but {} has another runtime, or a newer one", list(&left));
        let fix = "change it there with the tool that installed it, or leave the field out";
        let stops = package == Package::Containerd && ours.is_empty() && left.len() == theirs.len();
        findings
            .extend((!left.is_empty()).then(|| error_if(stops, Code::VersionTheirs.error(message, fix).on_all(left))));
    }
    findings
}

/// What forbids the step from `old` to `new`. Within a minor release, any patch may follow any other.
pub fn between(old: &Versions, new: &Versions, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for package in [Package::Kubernetes, Package::Etcd, Package::Containerd] {
        let (from, to) = (old.of(package), new.of(package));
        let step = format!("{} takes {package} from {from} to {to}", origins.describe(package.field()));
        if to.line() < from.line() && package != Package::Containerd {
            let message = format!("{step}, which may not read the data that {from} has written");
            findings.push(Code::VersionDowngrade.error(message, format!("write {from} or a later version")));
        } else if !route::is_one_step(package, from, to) {
            let message = format!("{step}, past a minor release of which Quorate knows no version");
            findings.push(Code::UpgradeSkipsMinor.error(message, "write a version of the next minor release first"));
        }
    }
    let (from, to) = (old.etcd, new.etcd);
    if let Some(floor) =
        ETCD_FLOORS.into_iter().find(|floor| floor.line() == from.line() && from < *floor && to.line() > from.line())
    {
        let message = format!(
            "etcd {from} cannot go straight to {to} ({}): its member list may be damaged",
            origins.describe("etcd.version")
        );
        findings.push(Code::EtcdUpgradeFloor.error(message, format!("go to etcd {floor} or a later patch first")));
    }
    findings
}

/// As a flag, one of these stops etcd. As a variable it lapses in silence.
fn removed_flags(cluster: &Cluster, observed: &Observation) -> Option<Finding> {
    let (settings, version) = (&cluster.settings, cluster.goal().etcd);
    let own = &settings.tuning.etcd;
    // In Quorate's layout, all other flags are rendered anew for the version.
    let members = observed.facts.values().filter_map(|facts| facts.installation.etcd.as_ref());
    let theirs = members.filter(|member| member.layout != EtcdLayout::Quorate).flat_map(|member| {
        let changes = etcd_flags::modernised(&member.flags, version);
        member.flags.keys().filter(move |flag| !changes.contains_key(*flag))
    });
    let flags = own.args.keys().chain(theirs).cloned().chain(own.env.keys().filter_map(|name| flag_for(name)));
    let removed: BTreeSet<String> = flags.filter(|flag| etcd_flags::is_removed(flag, version)).collect();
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
    fn a_downgrade_in_a_later_stage_stops_the_first() {
        let mut cluster = testing::cluster();
        let (observed, now) = (testing::World::running(&cluster).observed, cluster.settings.versions);
        let codes = |cluster: &Cluster| {
            Vec::from_iter(findings(cluster, &Origins::default(), &observed).iter().map(|own| own.code))
        };
        cluster.onward = vec![now];
        assert_eq!(codes(&cluster), []);
        cluster.onward.push(Versions { kubernetes: Version::new(1, now.kubernetes.minor - 1, 0), ..now });
        assert_eq!(codes(&cluster), [Code::VersionDowngrade]);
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
