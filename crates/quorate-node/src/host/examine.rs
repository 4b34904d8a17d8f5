//! Looks for the files that settings name, looks at file systems, and times etcd's disk.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::fcntl::OFlag;
use nix::sys::statvfs::{FsFlags, statvfs};
use quorate_model::rpc::{Disk, Examination, Examine, SLOW_SYNC_MS, median_ms};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::facts;
use crate::sys::state::HostState;
use crate::sys::{blocking, disk};

/// About what etcd appends to its log for one write.
const ENTRY: [u8; 2300] = [b'q'; 2300];
const SYNCS: usize = 21;
/// A slow disk gets fewer syncs, but enough that one hiccup is not the median.
const FEWEST_SYNCS: usize = 3;
const ENOUGH_TIME: Duration = Duration::from_millis(400);
/// A disk that seems slow is timed again, since it may only be writing out the helper or someone's download.
const ROUNDS: usize = 3;
const SETTLE: Duration = Duration::from_millis(250);
const NO_NEW_ROUND_AFTER: Duration = Duration::from_secs(2);
const STUCK: Duration = Duration::from_secs(3);

pub async fn examine(state: Arc<HostState>, request: Examine) -> Result<Examination> {
    let Examine { files, resolver, folders, time_syncs_in } = request;
    let sync_microseconds = match time_syncs_in {
        Some(folder) => best_round(&state.path(&folder)).await,
        None => Vec::new(),
    };
    blocking(&state, move |state| {
        let mounts = disk::text(state, "/proc/self/mounts");
        let with_disk = |folder: String| disk(&state.path(&folder), &mounts).map(|disk| (folder, disk));
        Ok(Examination {
            missing: files.into_iter().filter(|path| !state.path(path).exists()).collect(),
            nameservers: resolver.and_then(|path| facts::nameservers(state, &path)),
            disks: folders.into_iter().filter_map(with_disk).collect(),
            sync_microseconds,
        })
    })
    .await
}

/// The folder itself, or the one that it would be made in, with links followed.
fn nearest_existing(folder: &Path) -> PathBuf {
    folder.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default()
}

pub(super) fn disk(folder: &Path, mounts: &str) -> Option<Disk> {
    let folder = nearest_existing(folder);
    let numbers = statvfs(&folder).ok()?;
    let holding = mounts.lines().filter_map(|line| {
        let mut columns = line.split(' ').skip(1);
        let (mount, kind) = (columns.next()?.replace("\\040", " "), columns.next()?);
        folder.starts_with(&mount).then_some((mount, kind))
    });
    // Of two mounts at one place, the later hides the earlier.
    let (mount, kind) = holding.max_by_key(|(mount, _)| mount.len())?;
    Some(Disk {
        mount,
        kind: kind.to_owned(),
        total_bytes: numbers.blocks() * numbers.fragment_size(),
        free_bytes: numbers.blocks_available() * numbers.fragment_size(),
        read_only: numbers.flags().contains(FsFlags::ST_RDONLY),
        no_exec: numbers.flags().contains(FsFlags::ST_NOEXEC),
    })
}

async fn best_round(folder: &Path) -> Vec<u64> {
    let began = Instant::now();
    let mut best = sync_times(folder.into()).await;
    for _ in 1..ROUNDS {
        if median_ms(&best) <= SLOW_SYNC_MS || began.elapsed() > NO_NEW_ROUND_AFTER {
            break;
        }
        sleep(SETTLE).await;
        best = std::cmp::min_by_key(best, sync_times(folder.into()).await, |times| median_ms(times));
    }
    best
}

async fn sync_times(folder: PathBuf) -> Vec<u64> {
    let (sender, mut receiver) = mpsc::channel(SYNCS);
    // A thread of its own, so that a disk which never answers holds up neither this call nor the helper's exit.
    std::thread::spawn(move || -> io::Result<()> {
        let mut file = nameless_file(&nearest_existing(&folder))?;
        let began = Instant::now();
        for _ in (0..SYNCS).take_while(|done| *done < FEWEST_SYNCS || began.elapsed() < ENOUGH_TIME) {
            let start = Instant::now();
            file.write_all(&ENTRY)?;
            file.sync_data()?;
            sender.try_send(start.elapsed()).map_err(io::Error::other)?;
        }
        Ok(())
    });
    let mut times = Vec::new();
    while let Some(time) = timeout(STUCK, receiver.recv()).await.unwrap_or(Some(STUCK)) {
        times.push(u64::try_from(time.as_micros()).unwrap_or(u64::MAX));
        if time >= STUCK {
            break;
        }
    }
    times
}

/// It is in no folder, so not even a kill leaves it behind. Network file systems have no such files, and get a name
/// that goes at once.
fn nameless_file(folder: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(folder).or_else(|_| {
        let path = folder.join(format!(".quorate-sync-{}", std::process::id()));
        let file = File::create_new(&path)?;
        std::fs::remove_file(path).map(|()| file)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;
    use crate::sys::disk::entries;

    #[tokio::test]
    async fn the_disk_is_timed_and_nothing_is_left() {
        let (root, state) = host_with(&[("/var/lib/other", ""), ("/etc/pods.conf", "nameserver 192.0.2.1\n")]);
        let files = ["/etc/pods.conf", "/etc/gone"].map(str::to_owned).into();
        let (resolver, time_syncs_in) = (Some("/etc/pods.conf".into()), Some("/var/lib/etcd".into()));
        let request = Examine { files, resolver, time_syncs_in, ..Examine::default() };
        let seen = examine(Arc::new(state), request).await.unwrap();
        assert!(!seen.sync_microseconds.is_empty());
        assert_eq!(Vec::from_iter(seen.missing), ["/etc/gone"]);
        assert_eq!(seen.nameservers, Some(vec![[192, 0, 2, 1].into()]));
        assert_eq!(entries(root.path().join("var/lib")).count(), 1);
    }

    #[test]
    fn a_folder_to_be_made_is_on_the_last_and_deepest_mount() {
        let (root, state) = host_with(&[("/var/lib/other", "")]);
        let base = root.path().canonicalize().unwrap().display().to_string();
        let mounts = format!("a / ext4 rw\nb {base}/var xfs rw\nc {base}/var tmpfs rw\nd {base}/var/li nfs rw\n");
        assert_eq!(disk(&state.path("/var/lib/etcd"), &mounts).unwrap().kind, "tmpfs");
    }
}
