//! Whether the host's file systems can take what a run would write.

use std::collections::BTreeMap;

use anyhow::Result;
use quorate_model::base::{DAEMON, ETCD_KEPT_DIR};
use quorate_model::rpc::{MeasureRoom, Shortfall, Write};

use super::examine::disk;
use crate::etcd::{data, local};
use crate::sys::state::HostState;

pub fn measure(state: &HostState, MeasureRoom(writes): MeasureRoom) -> Result<Vec<Shortfall>> {
    let (mounts, etcd) = (crate::sys::disk::text(state, "/proc/self/mounts"), local::data_dir(state));
    let disk_of = |path: &str| disk(&state.path(path), &mounts);
    let mount_of = |path: &str| disk_of(path).map(|disk| disk.mount);
    let length = |path: &str| state.path(path).metadata().map_or(0, |file| file.len());
    let mut by_mount: BTreeMap<String, Shortfall> = BTreeMap::new();
    for write in &writes {
        let (path, bytes) = match write {
            Write::At(path, bytes) => (path.as_str(), *bytes),
            Write::InEtcdFolder(bytes) => (etcd.as_str(), *bytes),
            Write::KeptData if mount_of(&etcd) == mount_of(ETCD_KEPT_DIR) => continue,
            Write::KeptData | Write::CopiedData => (ETCD_KEPT_DIR, data::size(&state.path(&etcd).join("member"))),
            Write::Defragmented => (etcd.as_str(), length(&format!("{etcd}/member/snap/db"))),
            Write::Daemon => (DAEMON, length("/proc/self/exe")),
        };
        let Some(disk) = disk_of(path) else { continue };
        let unused = Shortfall { mount: disk.mount.clone(), needed: 0, free: disk.free_bytes };
        by_mount.entry(disk.mount).or_insert(unused).needed += bytes;
    }
    Ok(by_mount.into_values().filter(|own| own.needed > own.free).collect())
}
