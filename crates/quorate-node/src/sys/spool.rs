//! Compressed artifacts on a host: for the length of a run, and on control planes for later joiners too.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quorate_model::rpc::Artifact;
use quorate_shared::digest::sha256_of;

use super::disk::{entries, unless_absent};

/// A part that no run has resumed by then is not wanted.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

pub struct Spool {
    folder: PathBuf,
    kept: PathBuf,
    /// The digests that this session has checked.
    verified: Mutex<BTreeSet<String>>,
}

impl Spool {
    pub fn within(state_folder: PathBuf) -> Self {
        Self { folder: state_folder.join("spool"), kept: state_folder.join("artifacts"), verified: Mutex::default() }
    }

    fn verified(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.verified.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many bytes of it are here. A whole file with another digest is deleted.
    pub fn measure(&self, artifact: &Artifact) -> Result<u64> {
        let path = self.folder.join(&artifact.sha256);
        let bytes = path.metadata().map_or(0, |file| file.len());
        if bytes < artifact.bytes || self.verified().contains(&artifact.sha256) {
            return Ok(bytes);
        } else if sha256_of(&path)? != artifact.sha256 {
            return Ok(fs::remove_file(path).map(|()| 0)?);
        }
        self.verified().insert(artifact.sha256.clone());
        Ok(bytes)
    }

    pub fn append(&self, artifact: &Artifact) -> Result<File> {
        fs::create_dir_all(&self.folder)?;
        self.verified().remove(&artifact.sha256);
        let path = self.folder.join(&artifact.sha256);
        OpenOptions::new()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// A part stays for the next try, unless it has filled the disk.
    pub fn after_failure(&self, artifact: &Artifact, error: &anyhow::Error) {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::StorageFull) {
            fs::remove_file(self.folder.join(&artifact.sha256)).ok();
        }
    }

    pub fn whole(&self, artifact: &Artifact) -> Result<PathBuf> {
        ensure!(self.measure(artifact)? == artifact.bytes, "{} arrived damaged", artifact.name);
        Ok(self.folder.join(&artifact.sha256))
    }

    /// A kept file is only measured, since whoever fetches it checks the digest.
    pub fn find(&self, artifact: &Artifact) -> Option<PathBuf> {
        let fits = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() == artifact.bytes);
        [self.folder.join(&artifact.sha256), self.kept.join(&artifact.name)].into_iter().find(fits)
    }

    /// In place of any other version.
    pub fn keep(&self, artifact: &Artifact) -> Result<()> {
        let (whole, kept) = (self.whole(artifact)?, self.kept.join(&artifact.name));
        fs::create_dir_all(&self.kept)?;
        let _alone = self.verified();
        unless_absent(fs::remove_file(&kept))?;
        Ok(fs::hard_link(whole, kept)?)
    }

    /// Leaves only what the next run could resume.
    pub fn clear(&self) {
        for entry in entries(&self.folder) {
            let age = entry.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            if age > Some(ABANDONED) || self.verified().contains(&*entry.file_name().to_string_lossy()) {
                fs::remove_file(entry.path()).ok();
            }
        }
        fs::remove_dir(&self.folder).ok();
    }
}
