//! The one table of versions: what goes with each Kubernetes minor, and what has been run.

use std::ops::RangeInclusive;

use crate::base::{Code, Finding, Version, finding};
use crate::cluster::Versions;
use crate::spec::Origins;

const REGISTRY: &str = "registry.k8s.io";

/// A major and a minor number.
type Line = (u32, u32);

struct Release {
    defaults: Versions,
    pause: &'static str,
    etcd: RangeInclusive<Line>,
    oldest_containerd: Version,
    /// Whether the end-to-end tests build clusters of this minor.
    run: bool,
}

const fn v(major: u32, minor: u32, patch: u32) -> Version {
    Version::new(major, minor, patch)
}

const fn release(kubernetes: Version, pause: &'static str, dns: Version) -> Release {
    let (etcd, containerd, runc, cni) = (v(3, 5, 33), v(1, 7, 34), v(1, 4, 3), v(1, 9, 1));
    let defaults = Versions { kubernetes, etcd, dns, containerd, runc, cni };
    Release { defaults, pause, etcd: (3, 5)..=(3, 7), oldest_containerd: v(1, 7, 0), run: true }
}

/// A minor that is rendered from upstream's documents, with etcd 3.6 and containerd 2.
const fn not_run(mut release: Release, oldest_containerd: Version) -> Release {
    release.defaults.etcd = v(3, 6, 14);
    release.defaults.containerd = v(2, 2, 7);
    release.oldest_containerd = oldest_containerd;
    release.run = false;
    release
}

/// Oldest first. The pause and CoreDNS tags are the ones that kubeadm pins.
static RELEASES: [Release; 8] = [
    release(v(1, 29, 4), "3.9", v(1, 11, 1)),
    release(v(1, 30, 3), "3.9", v(1, 11, 1)),
    release(v(1, 31, 4), "3.10", v(1, 11, 3)),
    release(v(1, 32, 3), "3.10", v(1, 11, 3)),
    release(v(1, 33, 4), "3.10", v(1, 12, 0)),
    release(v(1, 34, 3), "3.10.1", v(1, 12, 1)),
    not_run(release(v(1, 35, 0), "3.10.1", v(1, 13, 1)), v(1, 7, 28)),
    not_run(release(v(1, 36, 4), "3.10.2", v(1, 14, 2)), v(2, 2, 0)),
];

/// Downloaded only for a control plane that has none yet.
pub const HELM: Version = v(4, 2, 4);
pub const LOCAL_DNS: Version = v(1, 25, 0);

pub fn local_dns_image(version: Version) -> String {
    format!("{REGISTRY}/dns/k8s-dns-node-cache:{version}")
}

const RUN_ETCD: Line = (3, 5);
const RUN_CONTAINERD: Line = (1, 7);
const NEWEST_CONTAINERD_MAJOR: u32 = 2;

/// Before this patch of 3.5, members can disagree about the data after a crash.
const ETCD_CONSISTENT: Version = v(3, 5, 3);
/// Before these patches, a defragmentation that races with a snapshot can corrupt the database.
const ETCD_SAFE_DEFRAG: [Version; 2] = [v(3, 5, 23), v(3, 6, 5)];

fn line(version: Version) -> Line {
    (version.major, version.minor)
}

fn line_text((major, minor): Line) -> String {
    format!("{major}.{minor}")
}

/// The row of this minor, or the nearest one for a minor outside the table.
fn nearest(kubernetes: Version) -> &'static Release {
    RELEASES.iter().rfind(|release| line(release.defaults.kubernetes) <= line(kubernetes)).unwrap_or(&RELEASES[0])
}

fn newest_run() -> &'static Release {
    RELEASES.iter().rfind(|release| release.run).unwrap_or(&RELEASES[0])
}

/// What a new cluster gets with this Kubernetes, by default the newest minor that has been run.
pub fn default_versions(kubernetes: Option<Version>) -> Versions {
    match kubernetes {
        Some(kubernetes) => Versions { kubernetes, ..nearest(kubernetes).defaults },
        None => newest_run().defaults,
    }
}

pub fn pause_image(versions: &Versions) -> String {
    format!("{REGISTRY}/pause:{}", nearest(versions.kubernetes).pause)
}

pub fn dns_image(versions: &Versions) -> String {
    format!("{REGISTRY}/coredns/coredns:v{}", versions.dns)
}

/// The image of `kube-apiserver`, `kube-controller-manager`, `kube-scheduler` or `kube-proxy`.
pub fn kube_image(component: &str, versions: &Versions) -> String {
    format!("{REGISTRY}/{component}:v{}", versions.kubernetes)
}

pub fn findings(versions: &Versions, origins: &Origins) -> Vec<Finding> {
    let release = nearest(versions.kubernetes);
    let mut findings: Vec<Finding> = [
        kubernetes_finding(versions.kubernetes, release, origins),
        etcd_finding(versions.etcd, release, origins),
        containerd_finding(versions, release, origins),
    ]
    .into_iter()
    .flatten()
    .collect();
    if !finding::any_error(&findings) {
        findings.extend(not_run_finding(versions, release));
    }
    findings
}

fn kubernetes_finding(kubernetes: Version, release: &Release, origins: &Origins) -> Option<Finding> {
    let [oldest, .., newest] = &RELEASES;
    (line(release.defaults.kubernetes) != line(kubernetes)).then(|| {
        Code::VersionUnsupported.error(
            format!("Kubernetes {kubernetes} ({}) is not supported", origins.describe("kubernetes.version")),
            format!(
                "use Kubernetes {} to {}, such as {}",
                line_text(line(oldest.defaults.kubernetes)),
                line_text(line(newest.defaults.kubernetes)),
                newest_run().defaults.kubernetes
            ),
        )
    })
}

fn etcd_finding(etcd: Version, release: &Release, origins: &Origins) -> Option<Finding> {
    let subject = format!("etcd {etcd} ({})", origins.describe("etcd.version"));
    if !release.etcd.contains(&line(etcd)) {
        let (oldest, newest) = (line_text(*release.etcd.start()), line_text(*release.etcd.end()));
        let fix = format!("use etcd {oldest} to {newest}, such as {}", release.defaults.etcd);
        return Some(Code::VersionUnsupported.error(format!("{subject} is not supported"), fix));
    }
    let safe = ETCD_SAFE_DEFRAG.into_iter().find(|safe| line(*safe) == line(etcd) && etcd < *safe)?;
    let fix = format!("use etcd {safe} or a later patch");
    Some(if etcd < ETCD_CONSISTENT {
        Code::EtcdVersionUnsafe.error(format!("{subject} can lose writes when a member crashes"), fix)
    } else {
        let message = format!("{subject} can corrupt its database if it is defragmented while it receives a snapshot");
        Code::EtcdVersionUnsafe.warning(message, fix)
    })
}

fn containerd_finding(versions: &Versions, release: &Release, origins: &Origins) -> Option<Finding> {
    let Versions { containerd, kubernetes, .. } = *versions;
    (containerd < release.oldest_containerd || containerd.major > NEWEST_CONTAINERD_MAJOR).then(|| {
        let place = origins.describe("containerd.version");
        Code::VersionUnsupported.error(
            format!("containerd {containerd} ({place}) is not supported with Kubernetes {kubernetes}"),
            format!(
                "use containerd {} to {NEWEST_CONTAINERD_MAJOR}.x, such as {}",
                release.oldest_containerd, release.defaults.containerd
            ),
        )
    })
}

fn not_run_finding(versions: &Versions, release: &Release) -> Option<Finding> {
    let Versions { kubernetes, etcd, containerd, .. } = *versions;
    let run = release.run && line(etcd) == RUN_ETCD && line(containerd) == RUN_CONTAINERD;
    (!run).then(|| {
        Code::VersionsNotRun
            .warning(
                format!(
                    "Quorate has not been run with Kubernetes {kubernetes}, etcd {etcd} and containerd {containerd}"
                ),
                format!(
                    "try it on a spare cluster first, or use Kubernetes {} to {} with etcd {} and containerd {}",
                    line_text(line(RELEASES[0].defaults.kubernetes)),
                    line_text(line(newest_run().defaults.kubernetes)),
                    line_text(RUN_ETCD),
                    line_text(RUN_CONTAINERD)
                ),
            )
            .detail("its files and flags follow upstream's documents, and no test has built such a cluster")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Severity;
    use crate::base::Severity::{Error, Warning};

    fn codes(versions: Versions) -> Vec<(&'static str, Severity)> {
        findings(&versions, &Origins::default())
            .iter()
            .map(|finding| (finding.code.as_str(), finding.severity))
            .collect()
    }

    #[test]
    fn every_minor_has_defaults_that_it_allows() {
        for minor in 29..=36 {
            let expected = if minor <= 34 { vec![] } else { vec![("versions-not-run", Warning)] };
            assert_eq!(codes(default_versions(Some(v(1, minor, 1)))), expected, "1.{minor}");
        }
        assert_eq!(line(default_versions(None).kubernetes), (1, 34));
    }

    #[test]
    fn unknown_minors_have_defaults_and_one_error() {
        for kubernetes in [v(0, 0, 0), v(1, 28, 15), v(1, 37, 0), v(2, 30, 0)] {
            let versions = default_versions(Some(kubernetes));
            assert_eq!(versions.kubernetes, kubernetes);
            assert_eq!(codes(versions), [("version-unsupported", Error)], "{kubernetes}");
        }
    }

    #[test]
    fn etcd_patches_are_refused_or_warned_of() {
        let with = |etcd| codes(Versions { etcd, ..default_versions(None) });
        assert_eq!(with(v(3, 4, 45)), [("version-unsupported", Error)]);
        assert_eq!(with(v(3, 5, 2)), [("etcd-version-unsafe", Error)]);
        assert_eq!(with(v(3, 5, 3)), [("etcd-version-unsafe", Warning)]);
        assert_eq!(with(v(3, 5, 23)), []);
        assert_eq!(with(v(3, 6, 4)), [("etcd-version-unsafe", Warning), ("versions-not-run", Warning)]);
        assert_eq!(with(v(3, 7, 0)), [("versions-not-run", Warning)]);
        assert_eq!(with(v(3, 8, 0)), [("version-unsupported", Error)]);
    }

    #[test]
    fn containerd_must_suit_the_minor() {
        let with = |minor, containerd| codes(Versions { containerd, ..default_versions(Some(v(1, minor, 0))) });
        assert_eq!(with(34, v(1, 6, 36)), [("version-unsupported", Error)]);
        assert_eq!(with(34, v(2, 1, 5)), [("versions-not-run", Warning)]);
        assert_eq!(with(34, v(3, 0, 0)), [("version-unsupported", Error)]);
        assert_eq!(with(36, v(1, 7, 34)), [("version-unsupported", Error)]);
    }

    #[test]
    fn images_follow_the_versions() {
        let versions = default_versions(Some(v(1, 30, 9)));
        assert_eq!(pause_image(&versions), "registry.k8s.io/pause:3.9");
        assert_eq!(dns_image(&versions), "registry.k8s.io/coredns/coredns:v1.11.1");
        assert_eq!(kube_image("kube-proxy", &versions), "registry.k8s.io/kube-proxy:v1.30.9");
    }
}
