//! The host's lock: an `flock`, so that it ends with the helper however that ends.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::base::NodeName;
use quorate_model::rpc::{LockOutcome, TakeLock};
use serde::{Deserialize, Serialize};

use crate::sys::state::HostState;

const LOCK: &str = "/run/quorate.lock";
const POLL: Duration = Duration::from_millis(50);
/// Time for the helper of a run that was just killed to notice and exit.
const POLLS: u32 = 40;

/// What the file says while it is locked.
#[derive(Serialize, Deserialize)]
struct Note {
    holder: String,
    name: NodeName,
    helper_pid: i32,
}

pub async fn take(state: Arc<HostState>, TakeLock { holder, name }: TakeLock) -> Result<LockOutcome> {
    let path = state.path(LOCK);
    let own = Note { holder, name, helper_pid: Pid::this().as_raw() };
    let mut polls = 0;
    while state.require_lock().is_err() {
        if let Some(file) = try_lock(&path, &own).with_context(|| format!("cannot lock {LOCK}"))? {
            state.hold_lock(file);
            break;
        }
        match fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Note>(&bytes).ok()) {
            Some(note) if note.holder == own.holder && note.name != own.name => {
                return Ok(LockOutcome::SameMachine { name: note.name });
            }
            // This run's own helper, on a connection that is lost, would otherwise wait out its 30 s.
            Some(note) if note.holder == own.holder && polls < 5 * POLLS => {
                stop_helper(&state, note.helper_pid, if polls < POLLS { Signal::SIGTERM } else { Signal::SIGKILL });
            }
            note if polls >= POLLS => {
                let holder = note.map_or_else(|| format!("an unknown holder of {LOCK}"), |note| note.holder);
                return Ok(LockOutcome::Busy { holder });
            }
            _ => {}
        }
        polls += 1;
        tokio::time::sleep(POLL).await;
    }
    Ok(LockOutcome::Taken)
}

fn try_lock(path: &Path, note: &Note) -> io::Result<Option<File>> {
    let mut file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        other => other?,
    }
    // The last holder may have removed this file just before letting go of it.
    if fs::metadata(path).ok().map(|named| named.ino()) != Some(file.metadata()?.ino()) {
        return Ok(None);
    }
    file.set_len(0)?;
    file.write_all(&serde_json::to_vec(note)?)?;
    Ok(Some(file))
}

fn stop_helper(state: &HostState, pid: i32, signal: Signal) {
    let is_helper =
        fs::read(state.path(&format!("/proc/{pid}/cmdline"))).is_ok_and(|line| line.ends_with(b"\0helper\0"));
    if is_helper && pid != Pid::this().as_raw() {
        kill(Pid::from_raw(pid), signal).ok();
    }
}

/// For a helper that is about to exit.
pub fn remove_file(state: &HostState) {
    if state.require_lock().is_ok() {
        fs::remove_file(state.path(LOCK)).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_busy_lock_names_its_holder_and_ends_with_it() {
        let (root, first) = crate::host::fixture::host_with(&[(LOCK, "left by a helper that was killed")]);
        let (first, second) = (Arc::new(first), Arc::new(HostState::at(root.path())));
        let ask = async |state: &Arc<HostState>, holder: &str, name: &str| {
            take(state.clone(), TakeLock { holder: holder.into(), name: name.parse().unwrap() }).await.unwrap()
        };
        assert_eq!(ask(&first, "ann", "n1").await, LockOutcome::Taken);
        assert_eq!(ask(&first, "ann", "n1").await, LockOutcome::Taken);
        assert_eq!(ask(&second, "ann", "n2").await, LockOutcome::SameMachine { name: "n1".parse().unwrap() });
        assert_eq!(ask(&second, "bob", "n1").await, LockOutcome::Busy { holder: "ann".into() });
        assert!(second.require_lock().is_err());

        let exit = async move {
            remove_file(&first);
            drop(first);
        };
        let (outcome, ()) = tokio::join!(biased; ask(&second, "bob", "n1"), exit);
        assert_eq!(outcome, LockOutcome::Taken);
    }
}
