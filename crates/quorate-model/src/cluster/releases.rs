//! The one table of versions: what goes with each Kubernetes minor, and when each release ends.

use crate::base::Version;
use crate::cluster::{Package, Versions};

const REGISTRY: &str = "registry.k8s.io";

/// By how many minor releases a kubelet may be older than the API servers.
pub const KUBELET_SKEW: u32 = 3;

/// The patch that every member must run before any moves to the next minor release.
pub const ETCD_FLOORS: [Version; 2] = [v(3, 5, 32), v(3, 6, 11)];

/// An upgrade may go straight from one of these releases of containerd to the next.
pub const CONTAINERD_LONG_TERM: [(u32, u32); 2] = [(1, 7), (2, 3)];

/// Downloaded only for a control plane that has none yet.
pub const HELM: Version = v(4, 2, 4);

pub const LOCAL_DNS: Version = v(1, 25, 0);

const RUNC: Version = v(1, 4, 3);
const CNI: Version = v(1, 9, 1);

/// A minor release.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    /// The patch that Quorate picks.
    pub version: Version,
    /// Its last day of upstream's support, where upstream has named one.
    pub ends: Option<&'static str>,
}

struct Release {
    kubernetes: Line,
    etcd: Line,
    containerd: Line,
    oldest_containerd: Version,
    dns: Version,
    pause: &'static str,
}

const fn v(major: u32, minor: u32, patch: u32) -> Version {
    Version::new(major, minor, patch)
}

const fn until(version: Version, day: &'static str) -> Line {
    Line { version, ends: Some(day) }
}

const fn open(version: Version) -> Line {
    Line { version, ends: None }
}

const ETCD: [Line; 4] = [until(v(3, 4, 45), "2026-06-01"), open(v(3, 5, 33)), open(v(3, 6, 17)), open(v(3, 7, 4))];

const CONTAINERD: [Line; 7] = [
    until(v(1, 6, 39), "2025-08-23"),
    until(v(1, 7, 34), "2026-09-30"),
    until(v(2, 0, 11), "2027-03-31"),
    until(v(2, 1, 9), "2026-07-03"),
    until(v(2, 2, 7), "2026-11-06"),
    until(v(2, 3, 4), "2028-04-30"),
    open(v(2, 4, 0)),
];

/// Oldest first. The pause and CoreDNS tags are the ones that kubeadm pins.
static RELEASES: [Release; 10] = {
    const fn release(kubernetes: Line, etcd: Line, oldest: Version, dns: Version, pause: &'static str) -> Release {
        let containerd = if kubernetes.version.minor < 34 { CONTAINERD[1] } else { CONTAINERD[5] };
        Release { kubernetes, etcd, containerd, oldest_containerd: oldest, dns, pause }
    }
    let [_, etcd_3_5, etcd_3_6, etcd_3_7] = ETCD;
    [
        release(until(v(1, 29, 14), "2025-02-28"), etcd_3_5, v(1, 7, 0), v(1, 11, 1), "3.9"),
        release(until(v(1, 30, 14), "2025-07-15"), etcd_3_5, v(1, 7, 0), v(1, 11, 1), "3.9"),
        release(until(v(1, 31, 14), "2025-11-11"), etcd_3_5, v(1, 7, 0), v(1, 11, 3), "3.10"),
        release(until(v(1, 32, 13), "2026-02-28"), etcd_3_5, v(1, 7, 0), v(1, 11, 3), "3.10"),
        release(until(v(1, 33, 13), "2026-06-28"), etcd_3_5, v(1, 7, 0), v(1, 12, 0), "3.10"),
        release(until(v(1, 34, 11), "2026-10-27"), etcd_3_6, v(1, 7, 0), v(1, 12, 1), "3.10.1"),
        release(until(v(1, 35, 12), "2027-02-28"), etcd_3_6, v(1, 7, 28), v(1, 13, 1), "3.10.1"),
        release(until(v(1, 36, 8), "2027-06-28"), etcd_3_6, v(2, 2, 0), v(1, 14, 2), "3.10.2"),
        release(until(v(1, 37, 4), "2027-10-28"), etcd_3_7, v(2, 3, 0), v(1, 14, 6), "3.10.2"),
        release(open(v(1, 38, 0)), etcd_3_7, v(2, 3, 0), v(1, 14, 7), "3.10.2"),
    ]
};

/// The known minor releases, oldest first. Packages that upgrade freely have none.
pub fn lines(package: Package) -> Vec<Line> {
    match package {
        Package::Kubernetes => RELEASES.iter().map(|release| release.kubernetes).collect(),
        Package::Etcd => ETCD.into(),
        Package::Containerd => CONTAINERD.into(),
        Package::Runc | Package::Cni | Package::Dns => Vec::new(),
    }
}

pub fn line_of(package: Package, line: (u32, u32)) -> Option<Line> {
    lines(package).into_iter().find(|known| known.version.line() == line)
}

/// The row of this minor, or the nearest one for a minor outside the table.
fn nearest(kubernetes: Version) -> &'static Release {
    RELEASES.iter().rfind(|release| release.kubernetes.version.line() <= kubernetes.line()).unwrap_or(&RELEASES[0])
}

/// What a new cluster gets with this Kubernetes, by default the newest minor that has had a patch release.
pub fn default_versions(kubernetes: Option<Version>) -> Versions {
    let patched = || RELEASES.iter().rfind(|release| release.kubernetes.version.patch > 0).unwrap_or(&RELEASES[0]);
    let kubernetes = kubernetes.unwrap_or_else(|| patched().kubernetes.version);
    let Release { etcd, containerd, dns, .. } = *nearest(kubernetes);
    Versions { kubernetes, etcd: etcd.version, dns, containerd: containerd.version, runc: RUNC, cni: CNI }
}

/// The oldest version that Quorate sets up beside this Kubernetes.
pub fn oldest(package: Package, kubernetes: Version) -> Version {
    match package {
        Package::Kubernetes => v(1, 29, 0),
        Package::Etcd => v(3, 5, 0),
        Package::Containerd => nearest(kubernetes).oldest_containerd,
        Package::Runc | Package::Cni | Package::Dns => v(0, 0, 0),
    }
}

/// The same, or where that is higher, the oldest that kubeadm accepts.
pub fn advised(package: Package, kubernetes: Version) -> Version {
    match (package, kubernetes.minor) {
        (Package::Etcd, 35..) => v(3, 5, 24),
        (Package::Etcd, 31..) => v(3, 5, 11),
        _ => oldest(package, kubernetes),
    }
}

/// The newest Kubernetes whose kubelet runs under cgroup v1 without being told to.
pub fn newest_for_cgroup_v1() -> Version {
    nearest(v(1, 34, 0)).kubernetes.version
}

pub fn local_dns_image(version: Version) -> String {
    format!("{REGISTRY}/dns/k8s-dns-node-cache:{version}")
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

/// The patch that an etcd must reach before it is safe to defragment while it receives a snapshot; `None` if it has.
pub fn safe_to_defragment_from(etcd: Version) -> Option<Version> {
    [Version::new(3, 5, 23), Version::new(3, 6, 5)].into_iter().find(|safe| safe.line() == etcd.line() && etcd < *safe)
}
