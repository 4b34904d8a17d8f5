//! Looks for the files that settings name, and times etcd's disk.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::fcntl::OFlag;
use quorate_core::layout::ETCD_DATA_DIR;
use quorate_core::rpc::check::{Examination, Examine, SLOW_SYNC_MS, median_ms};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::{blocking, facts};
use crate::state::HostState;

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

pub async fn examine(state: Arc<HostState>, Examine { files, resolver, time_syncs }: Examine) -> Result<Examination> {
    let sync_microseconds = if time_syncs { best_round(&state).await } else { Vec::new() };
    blocking(&state, move |state| {
        Ok(Examination {
            missing: files.into_iter().filter(|path| !state.path(path).exists()).collect(),
            nameservers: resolver.and_then(|path| facts::nameservers(state, &path)),
            sync_microseconds,
        })
    })
    .await
}

async fn best_round(state: &Arc<HostState>) -> Vec<u64> {
    let began = Instant::now();
    let mut best = sync_times(state.clone()).await;
    for _ in 1..ROUNDS {
        if median_ms(&best) <= SLOW_SYNC_MS || began.elapsed() > NO_NEW_ROUND_AFTER {
            break;
        }
        sleep(SETTLE).await;
        best = std::cmp::min_by_key(best, sync_times(state.clone()).await, |times| median_ms(times));
    }
    best
}

async fn sync_times(state: Arc<HostState>) -> Vec<u64> {
    let (sender, mut receiver) = mpsc::channel(SYNCS);
    // A thread of its own, so that a disk which never answers holds up neither this call nor the helper's exit.
    std::thread::spawn(move || -> io::Result<()> {
        let mut file = nameless_file(&facts::nearest_existing(&state.path(ETCD_DATA_DIR)))?;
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
    use crate::host::entries;
    use crate::host::fixture::host_with;

    #[tokio::test]
    async fn the_disk_is_timed_and_nothing_is_left() {
        let (root, state) = host_with(&[("/var/lib/other", ""), ("/etc/pods.conf", "nameserver 192.0.2.1\n")]);
        let files = ["/etc/pods.conf", "/etc/gone"].map(str::to_owned).into();
        let request = Examine { files, resolver: Some("/etc/pods.conf".into()), time_syncs: true };
        let seen = examine(Arc::new(state), request).await.unwrap();
        assert!(!seen.sync_microseconds.is_empty());
        assert_eq!(Vec::from_iter(seen.missing), ["/etc/gone"]);
        assert_eq!(seen.nameservers, Some(vec![[192, 0, 2, 1].into()]));
        assert_eq!(entries(root.path().join("var/lib")).count(), 1);
    }
}
