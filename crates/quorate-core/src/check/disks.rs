//! The file systems that take the programs, the images and etcd's data.

use super::subject::Subject;
use crate::finding::Finding;
use crate::layout::{BIN_DIR, CNI_BIN_DIR, ETCD_DATA_DIR, KUBELET_DIR};
use crate::names::{Role, list};
use crate::rpc::check::{SLOW_SYNC_MS, median_ms};
use crate::system::{CONTAINERD_DIR, Disk, UNIT_DIR};

const MIB: u64 = 1 << 20;
const INSTALL_SPACE: u64 = 2048 * MIB;
/// What each folder needs at the least. etcd keeps five logs of 64 MB.
const SPACE: [(&str, u64); 3] = [(BIN_DIR, 400 * MIB), (CONTAINERD_DIR, 1024 * MIB), (ETCD_DATA_DIR, 512 * MIB)];
/// The kubelet's default thresholds, in percent.
const EVICTION: [(&str, u64); 2] = [(KUBELET_DIR, 10), (CONTAINERD_DIR, 15)];
/// etcd's election timeout.
const HOPELESS_SYNC_MS: u64 = 1000;

pub fn findings(subject: &Subject) -> Vec<Finding> {
    let mut findings = mount_options(subject);
    findings.extend(space(subject).or_else(|| eviction(subject)));
    findings.extend(kinds(subject));
    findings
}

/// The disks of the folders that this run would start to use.
fn to_fill<'a>(subject: &Subject<'a>) -> impl Iterator<Item = (&'a str, &'a Disk)> + use<'a> {
    let (node, member) = (subject.becomes_node(), subject.becomes_member());
    let disks = subject.facts.system.disks.iter().map(|(folder, disk)| (folder.as_str(), disk));
    disks.filter(move |(folder, _)| match *folder {
        ETCD_DATA_DIR => member,
        BIN_DIR | UNIT_DIR => node || member,
        _ => node,
    })
}

fn mount_options(subject: &Subject) -> Vec<Finding> {
    let Subject { name, facts, .. } = subject;
    let finding = |is_bad: fn(&str, &Disk) -> bool, verb: &str, option: &str| {
        let (folders, disks): (Vec<&str>, Vec<&Disk>) =
            to_fill(subject).filter(|(folder, disk)| is_bad(folder, disk)).unzip();
        let mounts: std::collections::BTreeSet<&String> = disks.iter().map(|disk| &disk.mount).collect();
        let message = format!("{name} ({}) cannot {verb} {}", facts.os, list(&folders));
        let fix =
            format!("mount {} with `{option}`, in /etc/fstab too, or mount another file system there", list(mounts));
        (!folders.is_empty()).then(|| Finding::error("folder-unusable", message, fix).on(name))
    };
    let read_only = finding(|_, disk| disk.read_only, "write to", "rw");
    let no_exec =
        finding(|folder, disk| disk.no_exec && [BIN_DIR, CNI_BIN_DIR].contains(&folder), "run programs in", "exec");
    read_only.into_iter().chain(no_exec).collect()
}

fn space(subject: &Subject) -> Option<Finding> {
    let Subject { name, facts, survey, .. } = subject;
    if facts.record.is_none() && subject.is_new() && facts.free_disk_bytes < INSTALL_SPACE {
        let message = format!("{name} has {} MiB free in /var/lib", facts.free_disk_bytes / MIB);
        return Some(Finding::error("disk-full", message, "free at least 2 GiB there").on(name));
    }
    let database = survey.etcd.hosts.values().filter_map(|local| Some(local.status.as_ref()?.db_size)).max();
    to_fill(subject).filter(|(_, disk)| !disk.read_only).find_map(|(folder, disk)| {
        // A joiner holds the snapshot, and a defragment a second copy.
        let copies = if folder == ETCD_DATA_DIR { 2 * database.unwrap_or(0) } else { 0 };
        let needed = SPACE.iter().find(|(path, _)| *path == folder)?.1 + copies;
        let message = format!("{name} has {} MiB free for {folder}", disk.free_bytes / MIB);
        let fix = format!("free at least {} MiB in {}", needed / MIB, disk.mount);
        // An interrupted run has used some of that space already.
        let is_untouched = facts.record.is_none() || folder == ETCD_DATA_DIR;
        (disk.free_bytes < needed).then(|| subject.blame(Finding::error("disk-full", message, fix), is_untouched))
    })
}

fn eviction(subject: &Subject) -> Option<Finding> {
    if subject.kubelet_setting("evictionHard").is_some() {
        return None;
    }
    to_fill(subject).find_map(|(folder, disk)| {
        let (least, free) = (
            EVICTION.iter().find(|(path, _)| *path == folder)?.1,
            (disk.free_bytes * 100).checked_div(disk.total_bytes)?,
        );
        let message =
            format!("{} has {free}% free for {folder}, and below {least}% the kubelet evicts pods", subject.name);
        let fix = format!("free space in {}, or set `kubelet.config.evictionHard`", disk.mount);
        (free < least).then(|| Finding::warning("disk-full", message, fix).on(subject.name))
    })
}

fn kinds(subject: &Subject) -> Vec<Finding> {
    let (name, disks, mut findings) = (subject.name, &subject.facts.system.disks, Vec::new());
    let is_remote = |kind: &str| kind.starts_with("nfs") || ["cifs", "smb3", "9p", "vboxsf"].contains(&kind);
    if let Some(Disk { kind, .. }) = disks.get(ETCD_DATA_DIR).filter(|_| subject.host.has(Role::Etcd)) {
        let fix = format!("mount a local disk at {ETCD_DATA_DIR}");
        if ["tmpfs", "ramfs"].contains(&kind.as_str()) {
            let message =
                format!("{ETCD_DATA_DIR} on {name} is in memory ({kind}), so a reboot would erase etcd's data");
            findings.push(subject.blame(Finding::error("etcd-disk-volatile", message, fix), subject.becomes_member()));
        } else if is_remote(kind) {
            let message =
                format!("{ETCD_DATA_DIR} on {name} is on {kind}, where etcd's locks and syncs are not reliable");
            findings.push(Finding::warning("filesystem-unsuitable", message, fix).on(name));
        }
    }
    let images = disks
        .get(CONTAINERD_DIR)
        .filter(|disk| subject.becomes_node() && (disk.kind == "overlay" || is_remote(&disk.kind)));
    findings.extend(images.map(|Disk { kind, .. }| {
        let message = format!("{CONTAINERD_DIR} on {name} is on {kind}, which cannot hold containerd's overlays");
        Finding::error("filesystem-unsuitable", message, format!("mount ext4 or xfs at {CONTAINERD_DIR}")).on(name)
    }));
    findings
}

pub fn sync_latency(subject: &Subject, microseconds: &[u64]) -> Option<Finding> {
    let (slowest, median) = (microseconds.iter().max()? / 1000, median_ms(microseconds));
    let message =
        format!("a sync of etcd's disk on {} takes {median} ms, and etcd needs under {SLOW_SYNC_MS}", subject.name);
    let fix = format!("put {ETCD_DATA_DIR} on an SSD that nothing else keeps busy");
    let finding = Finding::error("disk-slow", message, fix)
        .detail(format!("the slowest of {} took {slowest} ms", microseconds.len()));
    (median > SLOW_SYNC_MS).then(|| subject.blame(finding, median >= HOPELESS_SYNC_MS && subject.becomes_member()))
}
