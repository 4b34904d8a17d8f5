//! The backups on the host's disk, and how those of a host that leaves get to another.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::Secret;
use quorate_model::rpc::{DeleteStoredBackups, ListStoredBackups, ReadStoredBackup, WriteStoredBackup};
use quorate_model::stored::{DIRECTORY, Series, Shelf};
use quorate_shared::atomic;
use quorate_shared::digest::sha256_of;

use super::PART_BYTES;
use super::schedule::{self, make_folder, unstaged};
use crate::sys::disk::{names_in, remove_file};
use crate::sys::state::HostState;

/// With a host's name after it, the subfolder for the backups that it left behind.
const INHERITED: &str = "from-";

fn folder_for_new(state: &HostState) -> String {
    schedule::schedule(state).ok().flatten().map_or_else(|| DIRECTORY.to_owned(), |own| own.directory)
}

/// Several hosts or clusters may share a folder, so a backup is told by its name.
pub fn list(state: &HostState, _: ListStoredBackups) -> Result<Shelf> {
    let Some(claim) = state.record()?.map(|record| record.claim) else { return Ok(Shelf::default()) };
    let _turn = schedule::wait_for_turn(state)?;
    let own = [
        Series::of_host(&claim.cluster, &claim.settings, &claim.name),
        Series::before_upgrades(&claim.cluster, &claim.settings),
    ];
    let (current, mut folders) = (folder_for_new(state), schedule::history(state).folders);
    folders.extend([DIRECTORY.to_owned(), current.clone()]);
    let mut paths = BTreeSet::new();
    for folder in folders.iter().map(|folder| folder.trim_end_matches('/')) {
        for name in names_in(&state.path(folder)) {
            let path = format!("{folder}/{name}");
            if name.strip_prefix(INHERITED).is_some_and(|host| host != claim.name.as_str()) {
                let is_ours =
                    |name: &String| name.starts_with(&claim.cluster.name) && own[0].may_share_cluster_with(name);
                paths.extend(
                    names_in(&state.path(&path)).into_iter().filter(is_ours).map(|name| format!("{path}/{name}")),
                );
            } else if own.iter().any(|series| series.may_hold(unstaged(&name).unwrap_or(&name))) {
                // What a killed backup left holds keys too.
                paths.insert(path);
            }
        }
    }
    let sized = |path: String| {
        Some((path.clone(), fs::symlink_metadata(state.path(&path)).ok().filter(|it| it.is_file())?.len()))
    };
    let existing = state.path(&current).ancestors().find(|folder| folder.exists()).map(Path::to_owned);
    Ok(Shelf {
        backups: paths.into_iter().filter_map(sized).collect(),
        room: existing.map_or(Ok(0), |folder| super::room::in_folder(state, &folder))?,
    })
}

pub fn read(state: &HostState, ReadStoredBackup { path, offset }: ReadStoredBackup) -> Result<Secret> {
    let (mut file, mut part) =
        (File::open(state.path(&path)).with_context(|| format!("cannot read {path}"))?, Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    file.take(PART_BYTES).read_to_end(&mut part)?;
    Ok(Secret::new(BASE64_STANDARD.encode(part)))
}

pub fn write(
    state: &HostState,
    WriteStoredBackup { from, name, offset, part, sha256 }: WriteStoredBackup,
) -> Result<()> {
    state.require_lock()?;
    ensure!(Path::new(&name).file_name().is_some_and(|plain| *plain == *name), "{name:?} is not a backup's name");
    let path = make_folder(state, &format!("{}/{INHERITED}{from}", folder_for_new(state)))?.join(&name);
    let staged = atomic::staging_path(&path);
    let mut file =
        if offset == 0 { atomic::create_staged(&path)? } else { OpenOptions::new().append(true).open(&staged)? };
    file.write_all(&BASE64_STANDARD.decode(part.expose())?)
        .with_context(|| format!("cannot write {}", path.display()))?;
    let Some(sha256) = sha256 else { return Ok(()) };
    ensure!(sha256_of(&staged)? == sha256, "{name} arrived altered");
    ensure!(!path.exists() || sha256_of(&path)? == sha256, "another backup lies at {}", path.display());
    atomic::commit(file, &path, 0o600)?;
    // The new folder must outlast a power cut too.
    Ok(nix::unistd::syncfs(File::open(path)?)?)
}

pub fn delete(state: &HostState, DeleteStoredBackups(paths): DeleteStoredBackups) -> Result<()> {
    state.require_lock()?;
    for path in paths.iter().map(|path| state.path(path)) {
        remove_file(&path)?;
        let is_inherited =
            |folder: &&Path| folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(INHERITED));
        path.parent().filter(is_inherited).map(fs::remove_dir);
    }
    Ok(())
}
