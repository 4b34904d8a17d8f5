//! How much of a disk backups may take.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use nix::sys::statfs::{self, NFS_SUPER_MAGIC};
use quorate_model::base::layout::KUBELET_DIR;

use crate::sys::installed;
use crate::sys::state::HostState;

const MIB: u64 = 1 << 20;

/// The kubelet collects images and evicts pods below 15%. etcd needs a second copy of its database to defragment, and room
/// to grow to its quota.
fn reserve(total: u64, has_pods: bool, database: Option<u64>) -> u64 {
    let for_pods = if has_pods { total * 15 / 100 + 1024 * MIB } else { 0 };
    64 * MIB + for_pods.max(database.map_or(0, |bytes| 1024 * MIB + 2 * bytes))
}

pub fn in_folder(state: &HostState, folder: &Path) -> Result<u64> {
    with(state, folder, 0)
}

/// If `gain` bytes were freed.
pub fn with(state: &HostState, folder: &Path, gain: u64) -> Result<u64> {
    let (space, device) = (nix::sys::statvfs::statvfs(folder)?, folder.metadata()?.dev());
    let here = |path: &str| state.path(path).metadata().ok().filter(|other| other.dev() == device);
    let has_pods = [KUBELET_DIR, &crate::runtime::config::root(state)].into_iter().any(|path| here(path).is_some());
    let database = installed::member(state).and_then(|member| here(&format!("{}/member/snap/db", member.data_dir)));
    let [total, free] = [space.blocks(), space.blocks_available()].map(|blocks| blocks * space.fragment_size());
    Ok((free + gain).saturating_sub(reserve(total, has_pods, database.map(|file| file.len()))))
}

pub fn is_remote(folder: &Path) -> bool {
    const SMB: [i64; 2] = [0xfe53_4d42, 0xff53_4d42];
    statfs::statfs(folder)
        .is_ok_and(|disk| disk.filesystem_type() == NFS_SUPER_MAGIC || SMB.contains(&(disk.filesystem_type().0 as _)))
}

#[test]
fn backups_stop_before_the_kubelet_or_etcd_runs_short() {
    let total = 100_000 * MIB;
    assert!(reserve(total, true, None) > total * 15 / 100);
    assert!(reserve(total, false, Some(4000 * MIB)) > 8000 * MIB);
    assert_eq!(reserve(total, false, None), 64 * MIB);
}
