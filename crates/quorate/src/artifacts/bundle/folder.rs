//! A bundle's folder. Each file appears whole, and is then entered in the checksums.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use quorate_model::base::{Code, Finding};
use quorate_model::stored::{CHECKSUMS, Checksums};
use quorate_shared::digest::sha256_of;
use quorate_shared::{atomic, bundle};

pub struct Folder {
    pub root: PathBuf,
    pub checksums: Checksums,
    /// Keeps a second run from writing beside this one.
    _lock: File,
}

impl Folder {
    pub fn open(root: &Path) -> Result<Self, Finding> {
        let lock = || {
            let folder = fs::create_dir_all(root).and_then(|()| File::open(root))?;
            let is_busy = matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock));
            anyhow::ensure!(!is_busy, "another run of `quorate bundle` is filling it");
            Ok(folder)
        };
        let _lock = lock().map_err(|error| unwritable(root, &error))?;
        Ok(Self { root: root.to_owned(), checksums: bundle::read(root)?, _lock })
    }

    /// `None` for a file that is not listed.
    pub fn is_intact(&self, path: &Path) -> Option<bool> {
        let listed = bundle::listed(&self.checksums, &self.root, path)?;
        Some(sha256_of(path).is_ok_and(|actual| actual == *listed))
    }

    pub fn copy_program(&mut self, from: &Path, to: &Path) -> Result<(), Finding> {
        match sha256_of(to).is_ok_and(|present| sha256_of(from).is_ok_and(|wanted| wanted == present)) {
            true => self.enter(to),
            false => self.write(to, 0o755, |file| Ok(io::copy(&mut File::open(from)?, file).map(drop)?)),
        }
    }

    pub fn write(&mut self, path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<(), Finding> {
        let write = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let mut staged = atomic::create_staged(path)?;
            fill(&mut staged).inspect_err(|_| drop(fs::remove_file(atomic::staging_path(path))))?;
            atomic::commit(staged, path, mode)
        };
        write().map_err(|error| unwritable(path, &error))?;
        self.enter(path)
    }

    pub fn enter(&mut self, path: &Path) -> Result<(), Finding> {
        let entry = || {
            let name = path.strip_prefix(&self.root)?.to_str().context("its name is not UTF-8")?;
            Ok((name.to_owned(), sha256_of(path)?))
        };
        let (name, sha256) = entry().map_err(|error| unwritable(path, &error))?;
        self.checksums.0.insert(name, sha256);
        self.save()
    }

    pub fn forget_deleted(&mut self) -> Result<(), Finding> {
        self.checksums.0.retain(|path, _| self.root.join(path).exists());
        self.save()
    }

    fn save(&self) -> Result<(), Finding> {
        let list = self.root.join(CHECKSUMS);
        atomic::write(&list, self.checksums.to_string().as_bytes(), 0o644).map_err(|error| unwritable(&list, &error))
    }
}

fn unwritable(path: &Path, error: &anyhow::Error) -> Finding {
    let message = format!("cannot write {}: {}", path.display(), error.root_cause());
    Code::BundleUnwritable.error(message, "make room there, or name a folder that you can write")
}
