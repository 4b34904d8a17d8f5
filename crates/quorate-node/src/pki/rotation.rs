//! New CAs, and the journal of their taking over.

use quorate_model::base::ENCRYPTION_KEY;
use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use quorate_model::base::Secret;
use quorate_model::rpc::{MakeSharedKeys, ReadRotation, WriteAuthorities, WriteRotation};
use quorate_model::stored::rotation::FORMAT;
use quorate_model::stored::{JOURNAL, Rotation};
use quorate_shared::atomic;

use super::{PRIVATE, PUBLIC, read_if_present, shared};
use crate::sys::disk::unless_absent;
use crate::sys::state::HostState;

pub(crate) fn make(state: &HostState, wanted: MakeSharedKeys) -> Result<BTreeMap<String, Secret>> {
    let mut keys = shared::generate()?;
    keys.retain(|name, _| if name.starts_with("sa.") { wanted.keys } else { wanted.authorities });
    if wanted.keys && shared::hashes(state)?.contains_key(ENCRYPTION_KEY) {
        keys.insert(ENCRYPTION_KEY.to_owned(), super::encryption::next_config(&super::encryption::keys(state)?)?);
    }
    Ok(keys)
}

pub(crate) fn read_journal(state: &HostState, _: ReadRotation) -> Result<Option<Rotation>> {
    let Some(text) = read_if_present(state, JOURNAL)? else { return Ok(None) };
    // The parser's own message would quote a key.
    let journal: Rotation = serde_json::from_str(&text).ok().with_context(|| format!("{JOURNAL} is damaged"))?;
    ensure!(journal.version <= FORMAT, "{JOURNAL} is from a later release of Quorate");
    Ok(Some(journal))
}

pub(crate) fn write_journal(state: &HostState, WriteRotation(journal): WriteRotation) -> Result<()> {
    state.require_lock()?;
    match journal {
        Some(journal) => atomic::write(&state.path(JOURNAL), &serde_json::to_vec_pretty(&journal)?, PRIVATE),
        None => Ok(unless_absent(fs::remove_file(state.path(JOURNAL)))?),
    }
}

/// Names sort a certificate before its key, so the key on the disk always has its certificate beside it.
pub(crate) fn write_authorities(state: &HostState, WriteAuthorities { keys, stale }: WriteAuthorities) -> Result<()> {
    state.update_record(|record| record.stale.extend(stale))?;
    keys.iter().try_for_each(|(name, text)| {
        let mode = if name.ends_with(".crt") { PUBLIC } else { PRIVATE };
        state.write_owned(&shared::path_of(state, name)?, text.expose().as_bytes(), mode, None)
    })
}
