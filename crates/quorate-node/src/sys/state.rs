//! The host's record, and the only way to write files that Quorate owns.

use super::spool::Spool;
use bytes::Bytes;
use quorate_model::base::Program;
use quorate_model::base::STATE_DIR;
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use quorate_model::base::{RECORD, Service};
use quorate_model::stored::Record;
use quorate_model::stored::record::{FORMAT, RecordFault};
use quorate_shared::atomic;

pub struct HostState {
    root: PathBuf,
    locked: AtomicBool,
    lock_file: OnceLock<File>,
    /// Calls run side by side, and each change of the record reads it first.
    writing: Mutex<()>,
    for_trial: Mutex<BTreeMap<Program, Bytes>>,
    pub spool: Spool,
}

impl HostState {
    /// For the file system that is mounted at `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        Self {
            spool: Spool::within(root.join(STATE_DIR.trim_start_matches('/'))),
            root,
            locked: AtomicBool::new(false),
            lock_file: OnceLock::new(),
            writing: Mutex::new(()),
            for_trial: Mutex::default(),
        }
    }

    pub fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    pub fn keep_for_trial(&self, program: Program, bytes: Bytes) {
        self.for_trial.lock().unwrap_or_else(PoisonError::into_inner).insert(program, bytes);
    }

    /// It is kept no longer.
    pub fn sent_for_trial(&self, program: Program) -> Option<Bytes> {
        self.for_trial.lock().unwrap_or_else(PoisonError::into_inner).remove(&program)
    }

    /// Keeps a locked file open from now on.
    pub fn hold_lock(&self, file: File) {
        self.lock_file.get_or_init(|| file);
        self.mark_locked();
    }

    pub fn mark_locked(&self) {
        self.locked.store(true, Ordering::SeqCst);
    }

    pub fn require_lock(&self) -> Result<()> {
        ensure!(self.locked.load(Ordering::SeqCst), "this session does not hold the host's lock");
        Ok(())
    }

    pub fn record(&self) -> Result<Option<Record>, RecordFault> {
        let bytes = match fs::read(self.path(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|error| RecordFault::Unreadable(error.to_string()))?,
        };
        let value: serde_json::Value = serde_json::from_slice(&bytes).map_err(|_| RecordFault::Damaged)?;
        match value["version"].as_u64() {
            Some(version) if version > FORMAT.into() => Err(RecordFault::Later(version)),
            _ => serde_json::from_value(value).map(Some).map_err(|_| RecordFault::Damaged),
        }
    }

    /// Replaces the record with what `change` makes of the present one, if that differs.
    pub fn replace_record(&self, change: impl FnOnce(Option<Record>) -> Result<Record>) -> Result<()> {
        self.require_lock()?;
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let before = self.record()?;
        let after = change(before.clone())?;
        if before.as_ref() != Some(&after) {
            let after = Record { version: FORMAT, ..after };
            let path = self.path(RECORD);
            path.parent().map(fs::create_dir_all).transpose()?;
            atomic::write(&path, &serde_json::to_vec_pretty(&after)?, 0o600)?;
        }
        Ok(())
    }

    /// Only in place of one that cannot be read.
    pub fn mend_record(&self, record: Record) -> Result<()> {
        self.require_lock()?;
        ensure!(self.record().is_err(), "{RECORD} is not damaged");
        fs::copy(self.path(RECORD), self.path(&format!("{RECORD}.damaged")))?;
        atomic::write(&self.path(RECORD), &serde_json::to_vec_pretty(&record)?, 0o600)
    }

    pub fn update_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.replace_record(|record| {
            let mut record = record.context("the host has no record: it belongs to no cluster")?;
            change(&mut record);
            Ok(record)
        })
    }

    /// Enters files and their missing folders in the record, then makes those folders.
    pub fn own(&self, paths: &[&str], stale: Option<Service>) -> Result<()> {
        paths.iter().try_for_each(|path| check_ownable(path))?;
        let folders = || paths.iter().filter_map(|path| Path::new(path).parent()?.to_str());
        self.update_record(|record| {
            record.owned.folders.extend(folders().flat_map(|folder| self.missing_folders(folder)));
            let is_adopted = record.is_adopted();
            let ours = paths.iter().filter(|path| !is_adopted || self.path(path).symlink_metadata().is_err());
            record.owned.files.extend(ours.map(|&path| path.to_owned()));
            record.stale.extend(stale);
        })?;
        for folder in folders() {
            let made = DirBuilder::new().recursive(true).mode(0o755).create(self.path(folder));
            made.with_context(|| format!("cannot create {folder}"))?;
        }
        Ok(())
    }

    /// Those of a folder and its parents that do not exist.
    pub fn missing_folders(&self, folder: &str) -> impl Iterator<Item = String> {
        let ancestors = Path::new(folder).ancestors().filter_map(Path::to_str);
        ancestors.filter(|folder| !self.path(folder).exists()).map(str::to_owned)
    }

    pub fn write_owned(&self, path: &str, contents: &[u8], mode: u32, stale: Option<Service>) -> Result<()> {
        self.own(&[path], stale)?;
        atomic::write(&self.path(path), contents, mode)
    }
}

/// What is owned is deleted one day, so it must be a plain absolute path below a top-level folder.
pub fn check_ownable(path: &str) -> Result<()> {
    let mut parts = Path::new(path).components();
    let is_absolute = parts.next() == Some(Component::RootDir);
    let is_plain = parts.clone().count() >= 2 && parts.all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_absolute && is_plain, "{path:?} is not a path that Quorate can own");
    Ok(())
}
