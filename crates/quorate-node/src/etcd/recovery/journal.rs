//! The survivor's note of a recovery, which lets the next run finish it.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result, ensure};
use quorate_model::base::{NodeName, STATE_DIR};
use quorate_model::stored::{Journal, Unfinished};
use quorate_shared::atomic;
use serde_json::Value;

use crate::sys::disk::unless_absent;
use crate::sys::installed;
use crate::sys::state::HostState;

const JOURNAL: &str = "/var/lib/quorate/etcd-recovery.json";
const FORMAT: u64 = 1;

pub fn read(state: &HostState) -> Result<Journal> {
    match fs::read(state.path(JOURNAL)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Journal::default()),
        other => {
            let bytes = other.with_context(|| format!("cannot read {JOURNAL}"))?;
            let stored: Value = serde_json::from_slice(&bytes).with_context(|| format!("{JOURNAL} is damaged"))?;
            ensure!(stored["version"].as_u64() <= Some(FORMAT), "{JOURNAL} is from a later release of Quorate");
            serde_json::from_value(stored).with_context(|| format!("{JOURNAL} is damaged"))
        }
    }
}

pub fn write(state: &HostState, journal: &Journal) -> Result<()> {
    let mut stored = serde_json::to_value(journal)?;
    stored["version"] = FORMAT.into();
    installed::note(state, |record| record.owned.files.extend([JOURNAL.to_owned()]))?;
    fs::create_dir_all(state.path(STATE_DIR))?;
    atomic::write(&state.path(JOURNAL), &serde_json::to_vec_pretty(&stored)?, 0o600)
}

pub fn yield_to(state: &HostState, survivor: Option<NodeName>) -> Result<()> {
    let journal = read(state)?;
    if journal.yielded_to == survivor { Ok(()) } else { write(state, &Journal { yielded_to: survivor, ..journal }) }
}

pub fn remove(state: &HostState) -> Result<()> {
    unless_absent(fs::remove_file(state.path(JOURNAL))).with_context(|| format!("cannot remove {JOURNAL}"))
}

/// Fails unless this session may change the host, and a recovery has begun on it.
pub fn unfinished(state: &HostState) -> Result<Unfinished> {
    state.require_lock()?;
    read(state)?.unfinished.context("no recovery has begun on this host")
}

pub fn update(state: &HostState, change: impl FnOnce(&mut Unfinished)) -> Result<()> {
    let mut unfinished = unfinished(state)?;
    change(&mut unfinished);
    write(state, &Journal { unfinished: Some(unfinished), ..read(state)? })
}
