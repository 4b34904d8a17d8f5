//! Versions that are too old, too new to be known, unsafe, or near their end.

use quorate_model::base::{Code, Finding, Version};
use quorate_model::cluster::{Package, Settings, Versions, releases};
use quorate_model::spec::KubeProxy;
use quorate_model::spec::Origins;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// Before this patch of 3.5, members can disagree about the data after a crash.
const ETCD_CONSISTENT: Version = Version::new(3, 5, 3);

const DAY: i64 = 86_400;
const NOTICE: i64 = 90 * DAY;

pub fn findings(settings: &Settings, origins: &Origins) -> Vec<Finding> {
    let versions = &settings.versions;
    let of_package = |package| too_old(package, versions, origins).or_else(|| unknown(package, versions, origins));
    let of_packages = Package::ALL.into_iter().filter_map(of_package);
    of_packages.chain(unsafe_etcd(versions.etcd, origins)).chain(ipvs(settings)).collect()
}

fn too_old(package: Package, versions: &Versions, origins: &Origins) -> Option<Finding> {
    let (version, kubernetes) = (versions.of(package), versions.kubernetes);
    let oldest = releases::oldest(package, kubernetes);
    let with = Some(kubernetes).filter(|_| package != Package::Kubernetes);
    let beside = with.map(|kubernetes| format!(" with Kubernetes {kubernetes}")).unwrap_or_default();
    let message = format!("{package} {version} ({}) is not supported{beside}", origins.describe(package.field()));
    let fix = format!("use {package} {oldest} or later, such as {}", releases::default_versions(with).of(package));
    (version < oldest).then(|| Code::VersionUnsupported.error(message, fix))
}

/// Upstream has never changed these programs' major number lightly, so only a new minor is tried.
fn unknown(package: Package, versions: &Versions, origins: &Origins) -> Option<Finding> {
    let (version, newest) = (versions.of(package), releases::lines(package).pop()?.version);
    let subject = format!("{package} {version} ({})", origins.describe(package.field()));
    let known = format!("{}.{}", newest.major, newest.minor);
    if version.major > newest.major {
        let fix = format!("use {package} {}.x, such as {newest}", newest.major);
        return Some(Code::VersionUnsupported.error(format!("{subject} is not supported"), fix));
    }
    let message = format!("{subject} is newer than this release of Quorate, and gets the settings of {known}");
    let fix = "try it on a spare cluster first; its programs are asked about those settings before they get them";
    (version.line() > newest.line()).then(|| Code::VersionsNotRun.warning(message, fix))
}

fn unsafe_etcd(etcd: Version, origins: &Origins) -> Option<Finding> {
    let subject = format!("etcd {etcd} ({})", origins.describe("etcd.version"));
    let safe = releases::safe_to_defragment_from(etcd)?;
    let fix = format!("use etcd {safe} or a later patch");
    Some(if etcd < ETCD_CONSISTENT {
        Code::EtcdVersionUnsafe.error(format!("{subject} can lose writes when a member crashes"), fix)
    } else {
        let message = format!("{subject} can corrupt its database if it is defragmented while it receives a snapshot");
        Code::EtcdVersionUnsafe.warning(message, fix)
    })
}

fn ipvs(settings: &Settings) -> Option<Finding> {
    let kubernetes = settings.versions.kubernetes;
    let message = format!("kube-proxy's ipvs mode is deprecated in Kubernetes {kubernetes}");
    (settings.kube_proxy == KubeProxy::Ipvs && kubernetes.minor >= 35)
        .then(|| Code::EndOfLife.warning(message, "give a new cluster `network.kubeProxy: nftables`"))
}

/// Names each release whose support has ended, or does within 90 days.
pub fn end_of_life(versions: impl IntoIterator<Item = (Package, Version)>, now: i64) -> Vec<Finding> {
    let finding = |(package, version): (Package, Version)| {
        let day = releases::line_of(package, version.line())?.ends?;
        let left = OffsetDateTime::parse(&format!("{day}T00:00:00Z"), &Rfc3339).ok()?.unix_timestamp() + DAY - now;
        let tense = if left > 0 { "gets its last fixes by" } else { "has had no fixes since" };
        let message = format!("{package} {}.{} {tense} {day}", version.major, version.minor);
        let usual = releases::default_versions(None).of(package);
        let fix = match usual.line() > version.line() {
            true => format!("set `{}` to {usual}, and run `quorate apply`", package.field()),
            false => format!("set `{}` to a release that upstream supports", package.field()),
        };
        (left <= NOTICE).then(|| Code::EndOfLife.warning(message, fix))
    };
    versions.into_iter().filter_map(finding).collect()
}

#[cfg(test)]
mod tests {
    use quorate_model::base::Severity;
    use quorate_model::cluster::settings;
    use quorate_model::spec::Spec;

    use super::*;

    /// 2026-12-31, at noon.
    const TODAY: i64 = 1_798_718_400;

    fn of(kubernetes: &str, containerd: Option<&str>) -> Vec<(Code, Severity)> {
        let mut spec = Spec::default();
        spec.kubernetes.version = kubernetes.parse().ok();
        spec.containerd.version = containerd.map(|version| version.parse().unwrap());
        let found = findings(&settings::resolve(&spec, None), &Origins::default());
        found.iter().map(|finding| (finding.code, finding.severity)).collect()
    }

    #[test]
    fn every_known_minor_has_defaults_that_need_no_warning() {
        for line in releases::lines(Package::Kubernetes) {
            assert_eq!(of(&line.version.to_string(), None), []);
        }
        let usual = releases::default_versions(None);
        assert_eq!([usual.kubernetes, usual.etcd, usual.containerd].map(Version::line), [(1, 37), (3, 7), (2, 3)]);
        assert_eq!(end_of_life(Package::ALL.map(|package| (package, usual.of(package))), TODAY), []);
    }

    #[test]
    fn a_newer_minor_is_a_warning_and_an_older_one_an_error() {
        assert_eq!(of("1.41.2", None), [(Code::VersionsNotRun, Severity::Warning)]);
        assert_eq!(of("1.37.4", Some("2.9.0")), [(Code::VersionsNotRun, Severity::Warning)]);
        for (kubernetes, containerd) in [("1.28.9", None), ("2.0.0", None), ("1.36.8", Some("1.7.34"))] {
            assert_eq!(of(kubernetes, containerd), [(Code::VersionUnsupported, Severity::Error)]);
        }
    }

    #[test]
    fn an_end_is_named_with_its_day_from_ninety_days_before() {
        let said = |minor, now| {
            let found = end_of_life([(Package::Kubernetes, Version::new(1, minor, 1))], now);
            found.first().map(|finding| finding.message.clone())
        };
        assert_eq!(said(34, TODAY).unwrap(), "Kubernetes 1.34 has had no fixes since 2026-10-27");
        assert_eq!(said(35, TODAY).unwrap(), "Kubernetes 1.35 gets its last fixes by 2027-02-28");
        assert_eq!((said(36, TODAY), said(35, TODAY - 40 * DAY)), (None, None));
        for package in Package::ALL {
            let dated = releases::lines(package).into_iter().filter(|line| line.ends.is_some());
            dated.for_each(|line| assert_eq!(end_of_life([(package, line.version)], 2 * TODAY).len(), 1, "{line:?}"));
        }
    }
}
