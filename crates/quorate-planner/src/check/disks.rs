//! The file systems that take the programs, the images and etcd's data.

use quorate_model::base::CONTAINERD_DIR;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{BIN_DIR, CNI_BIN_DIR, Code, Finding, KUBELET_DIR, Role, UNIT_DIR, list};
use quorate_model::rpc::{Disk, Examination, SLOW_SYNC_MS, median_ms};

use super::subject::Subject;

const MIB: u64 = 1 << 20;
const INSTALL_SPACE: u64 = 2048 * MIB;
/// What each folder needs at the least.
const SPACE: [(&str, u64); 2] = [(BIN_DIR, 400 * MIB), (CONTAINERD_DIR, 1024 * MIB)];
/// etcd keeps five logs of 64 MB.
const ETCD_SPACE: u64 = 512 * MIB;
/// The kubelet's default thresholds, in percent.
const EVICTION: [(&str, u64); 2] = [(KUBELET_DIR, 10), (CONTAINERD_DIR, 15)];
/// etcd's election timeout.
const HOPELESS_SYNC_MS: u64 = 1000;

type Disks = BTreeMap<String, Disk>;

impl<'a> Subject<'a> {
    fn containerd_root(&self) -> &'a str {
        self.host.extras.containerd_root.as_deref().unwrap_or(self.cluster.settings.tuning.extras.containerd_root())
    }

    fn usual_name<'f>(&self, folder: &'f str) -> &'f str {
        if folder == self.containerd_root() { CONTAINERD_DIR } else { folder }
    }
}

/// The folders whose disks are judged.
pub fn folders(subject: &Subject) -> BTreeSet<String> {
    let of_member = subject.host.has(Role::Etcd).then(|| subject.cluster.settings.etcd_data_dir());
    to_fill(subject).into_iter().chain(of_member).map(str::to_owned).collect()
}

pub fn findings(subject: &Subject, Examination { disks, sync_microseconds, .. }: &Examination) -> Vec<Finding> {
    let to_fill = to_fill(subject).into_iter().filter_map(|folder| Some((folder, disks.get(folder)?)));
    let to_fill: Vec<(&str, &Disk)> = to_fill.collect();
    let mut findings = mount_options(subject, &to_fill);
    findings.extend(space(subject, &to_fill).or_else(|| eviction(subject, &to_fill)));
    findings.extend(kinds(subject, disks));
    findings.extend(sync_latency(subject, sync_microseconds));
    findings
}

/// The folders that this run would start to use.
fn to_fill<'a>(subject: &Subject<'a>) -> Vec<&'a str> {
    let (node, member) = (subject.becomes_node(), subject.becomes_member());
    let all = [
        (BIN_DIR, node || member),
        (UNIT_DIR, node || member),
        (CNI_BIN_DIR, node),
        (subject.containerd_root(), node),
        (KUBELET_DIR, node),
        (subject.cluster.settings.etcd_data_dir(), member),
    ];
    all.into_iter().filter_map(|(folder, is_used)| is_used.then_some(folder)).collect()
}

fn mount_options(subject: &Subject, to_fill: &[(&str, &Disk)]) -> Vec<Finding> {
    let Subject { name, facts, .. } = subject;
    let finding = |is_bad: fn(&str, &Disk) -> bool, verb: &str, option: &str| {
        let (folders, disks): (Vec<&str>, Vec<&Disk>) =
            to_fill.iter().copied().filter(|(folder, disk)| is_bad(folder, disk)).unzip();
        let mounts: BTreeSet<&String> = disks.iter().map(|disk| &disk.mount).collect();
        let message = format!("{name} ({}) cannot {verb} {}", facts.os, list(&folders));
        let fix =
            format!("mount {} with `{option}`, in /etc/fstab too, or mount another file system there", list(mounts));
        (!folders.is_empty()).then(|| Code::FolderUnusable.error(message, fix).on(name))
    };
    let read_only = finding(|_, disk| disk.read_only, "write to", "rw");
    let no_exec =
        finding(|folder, disk| disk.no_exec && [BIN_DIR, CNI_BIN_DIR].contains(&folder), "run programs in", "exec");
    read_only.into_iter().chain(no_exec).collect()
}

fn space(subject: &Subject, to_fill: &[(&str, &Disk)]) -> Option<Finding> {
    let Subject { name, facts, observed, .. } = subject;
    if facts.record.is_none() && subject.is_new() && facts.free_disk_bytes < INSTALL_SPACE {
        let message = format!("{name} has {} MiB free in /var/lib", facts.free_disk_bytes / MIB);
        return Some(Code::DiskFull.error(message, "free at least 2 GiB there").on(name));
    }
    let database = observed.etcd.hosts.values().filter_map(|local| Some(local.status.as_ref()?.db_size)).max();
    to_fill.iter().copied().filter(|(_, disk)| !disk.read_only).find_map(|(folder, disk)| {
        // A joiner holds the snapshot, and a defragment a second copy.
        let for_etcd =
            (folder == subject.cluster.settings.etcd_data_dir()).then(|| ETCD_SPACE + 2 * database.unwrap_or(0));
        let needed =
            for_etcd.or_else(|| Some(SPACE.iter().find(|(path, _)| *path == subject.usual_name(folder))?.1))?;
        let message = format!("{name} has {} MiB free for {folder}", disk.free_bytes / MIB);
        let fix = format!("free at least {} MiB in {}", needed / MIB, disk.mount);
        // An interrupted run has used some of that space already.
        let is_untouched = facts.record.is_none() || for_etcd.is_some();
        (disk.free_bytes < needed).then(|| subject.blame(Code::DiskFull.error(message, fix), is_untouched))
    })
}

fn eviction(subject: &Subject, to_fill: &[(&str, &Disk)]) -> Option<Finding> {
    if subject.kubelet_setting("evictionHard").is_some() {
        return None;
    }
    to_fill.iter().copied().find_map(|(folder, disk)| {
        let (least, free) = (
            EVICTION.iter().find(|(path, _)| *path == subject.usual_name(folder))?.1,
            (disk.free_bytes * 100).checked_div(disk.total_bytes)?,
        );
        let message =
            format!("{} has {free}% free for {folder}, and below {least}% the kubelet evicts pods", subject.name);
        let fix = format!("free space in {}, or set `kubelet.config.evictionHard`", disk.mount);
        (free < least).then(|| Code::DiskFull.warning(message, fix).on(subject.name))
    })
}

fn kinds(subject: &Subject, disks: &Disks) -> Vec<Finding> {
    let (name, data, mut findings) = (subject.name, subject.cluster.settings.etcd_data_dir(), Vec::new());
    let is_remote = |kind: &str| kind.starts_with("nfs") || ["cifs", "smb3", "9p", "vboxsf"].contains(&kind);
    if let Some(Disk { kind, .. }) = disks.get(data).filter(|_| subject.host.has(Role::Etcd)) {
        let fix = format!("mount a local disk at {data}");
        if ["tmpfs", "ramfs"].contains(&kind.as_str()) {
            let message = format!("{data} on {name} is in memory ({kind}), so a reboot would erase etcd's data");
            findings.push(subject.blame(Code::EtcdDiskVolatile.error(message, fix), subject.becomes_member()));
        } else if is_remote(kind) {
            let message = format!("{data} on {name} is on {kind}, where etcd's locks and syncs are not reliable");
            findings.push(Code::FilesystemUnsuitable.warning(message, fix).on(name));
        }
    }
    let root = subject.containerd_root();
    let images =
        disks.get(root).filter(|disk| subject.becomes_node() && (disk.kind == "overlay" || is_remote(&disk.kind)));
    findings.extend(images.map(|Disk { kind, .. }| {
        let message = format!("{root} on {name} is on {kind}, which cannot hold containerd's overlays");
        Code::FilesystemUnsuitable.error(message, format!("mount ext4 or xfs at {root}")).on(name)
    }));
    findings
}

fn sync_latency(subject: &Subject, microseconds: &[u64]) -> Option<Finding> {
    let (slowest, median) = (microseconds.iter().max()? / 1000, median_ms(microseconds));
    let message =
        format!("a sync of etcd's disk on {} takes {median} ms, and etcd needs under {SLOW_SYNC_MS}", subject.name);
    let fix = format!("put {} on an SSD that nothing else keeps busy", subject.cluster.settings.etcd_data_dir());
    let finding =
        Code::DiskSlow.error(message, fix).detail(format!("the slowest of {} took {slowest} ms", microseconds.len()));
    (median > SLOW_SYNC_MS).then(|| subject.blame(finding, median >= HOPELESS_SYNC_MS && subject.becomes_member()))
}
