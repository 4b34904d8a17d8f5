//! Which pod has which of this node's addresses. The host's own files tell that before the pod's containers start,
//! and the API only after.

use crate::sys::awaitable;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs;
use std::net::IpAddr;
use std::os::fd::AsFd;

use anyhow::Result;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde::Deserialize;

use crate::network::LEASES;
use crate::sys::disk::entries;
use crate::sys::state::HostState;

/// Where containerd keeps what it has told the CNI plugins, and their answers.
const RESULTS: &str = "/var/lib/cni/results";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    pub address: IpAddr,
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub uid: String,
}

/// Each address that is given out, with its sandbox and interface.
pub fn given_out(host: &HostState) -> impl Iterator<Item = (IpAddr, String)> {
    entries(host.path(LEASES).join("quorate"))
        .filter_map(|file| Some((file.file_name().to_str()?.parse().ok()?, fs::read_to_string(file.path()).ok()?)))
}

pub fn read(host: &HostState) -> BTreeSet<Lease> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Cached {
        cni_args: Vec<(String, String)>,
    }
    let lease = |(address, holder): (IpAddr, String)| {
        let name = Vec::from_iter(["quorate"].into_iter().chain(holder.split_whitespace())).join("-");
        let cached: Cached = serde_json::from_slice(&fs::read(host.path(RESULTS).join(name)).ok()?).ok()?;
        let mut args = BTreeMap::from_iter(cached.cni_args);
        let pod = format!("{}/{}", args.get("K8S_POD_NAMESPACE")?, args.get("K8S_POD_NAME")?);
        Some(Lease { address, pod, uid: args.remove("K8S_POD_UID")? })
    };
    given_out(host).filter_map(lease).collect()
}

/// Calls `changed` at first, and after each change.
pub async fn watch(host: &HostState, mut changed: impl FnMut()) -> Result<Infallible> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    for folder in [host.path(LEASES).join("quorate"), host.path(RESULTS)] {
        fs::create_dir_all(&folder)?;
        inotify.add_watch(
            &folder,
            AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE,
        )?;
    }
    let ready = awaitable(inotify.as_fd())?;
    loop {
        changed();
        ready.readable().await?.clear_ready();
        while let Ok(events) = inotify.read_events() {
            let is_lost = events.iter().any(|event| event.mask.contains(AddWatchFlags::IN_IGNORED));
            anyhow::ensure!(!is_lost, "a folder has been removed");
        }
    }
}
