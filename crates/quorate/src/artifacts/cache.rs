//! Verified programs, kept between runs.
//!
//! There is no lock. Each file appears by a rename, two runs write the same bytes, and a program counts only while
//! it matches the digest beside it.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aws_lc_rs::digest::{self, SHA256};
use flate2::read::GzDecoder;
use quorate_model::base::{Code, Finding, Program};
use quorate_shared::digest::sha256_of;

use super::download::MAX_FILE_BYTES;
use super::partial::Partial;
use super::upstream::Asset;

const PARTIAL: &str = ".partial-";
/// A partial file that is this old was left by a run that was killed.
const ABANDONED: Duration = Duration::from_secs(3600);
const FIX: &str = "make room there, or set XDG_CACHE_HOME to a folder that you can write";

pub fn no_home() -> Finding {
    Code::CacheFailed.error("there is no home folder to keep downloads in", "set XDG_CACHE_HOME or HOME")
}

pub fn unwritable(what: &str, error: &io::Error) -> Finding {
    Code::CacheFailed.error(format!("cannot write {what} to the download cache: {error}"), FIX)
}

/// The folder for the programs of one download.
pub(super) struct Shelf(PathBuf);

impl Shelf {
    /// Named by the URL, so that one mirror's files never stand in for another's or for upstream's, and by any pin.
    pub fn new(root: &Path, asset: &Asset) -> Self {
        let url = digest::digest(&SHA256, (asset.shown(&asset.file) + asset.pinned().unwrap_or_default()).as_bytes());
        let name = asset.title.replace(['(', ')'], "").replace(' ', "-");
        Self(root.join("programs").join(format!("{name}-{}", hex::encode(&url.as_ref()[..8]))))
    }

    pub fn intact(&self, program: Program) -> Option<PathBuf> {
        let path = self.0.join(program.file_name());
        let recorded = fs::read_to_string(path.with_extension("sha256")).ok()?;
        (sha256_of(&path).ok()? == recorded).then_some(path)
    }

    pub fn partial(&self) -> Result<Partial, Finding> {
        Partial::open(&self.0, "download")
    }

    /// Keeps every program that a verified download holds, and returns the path of `wanted`.
    pub fn fill(&self, asset: &Asset, download: File, wanted: Program) -> Result<PathBuf, Finding> {
        self.sweep();
        let kept = match asset.members {
            [] => self.keep(wanted, download),
            members => self.unpack(download, members),
        };
        let unusable = |fault: String| {
            let fix = format!("check `{}`, and what any mirror serves under this name", asset.field);
            Code::DownloadFailed.error(format!("{} {fault}", asset.shown(&asset.file)), fix)
        };
        match kept {
            Ok(()) => self.intact(wanted).ok_or_else(|| unusable(format!("does not hold {wanted}"))),
            Err(error) if error.raw_os_error().is_some() => Err(self.failed(&error)),
            Err(error) => Err(unusable(format!("cannot be unpacked: {error}"))),
        }
    }

    /// Members are only matched by name: no path in the archive is ever used as a path here.
    fn unpack(&self, download: File, members: &[Program]) -> io::Result<()> {
        for entry in tar::Archive::new(GzDecoder::new(download)).entries()? {
            let entry = entry?;
            let path = entry.path()?;
            let member = members.iter().find(|member| path.ends_with(member.file_name()));
            if let Some(&member) = member.filter(|_| entry.header().entry_type().is_file()) {
                if entry.size() > MAX_FILE_BYTES {
                    return Err(io::Error::other(format!("{member} is larger than 1 GiB")));
                }
                self.keep(member, entry)?;
            }
        }
        Ok(())
    }

    fn keep(&self, program: Program, contents: impl Read) -> io::Result<()> {
        let path = self.0.join(program.file_name());
        self.replace(&path, contents, 0o755)?;
        self.replace(&path.with_extension("sha256"), sha256_of(&path)?.as_bytes(), 0o644)
    }

    fn replace(&self, path: &Path, mut contents: impl Read, mode: u32) -> io::Result<()> {
        let mut partial = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.0)?;
        io::copy(&mut contents, partial.as_file_mut())?;
        partial.as_file().set_permissions(Permissions::from_mode(mode))?;
        partial.persist(path)?;
        Ok(())
    }

    fn sweep(&self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age =
                entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
            if entry.file_name().to_string_lossy().starts_with(PARTIAL) && age > Some(ABANDONED) {
                // It only wastes space if it stays.
                fs::remove_file(entry.path()).ok();
            }
        }
    }

    fn failed(&self, error: &io::Error) -> Finding {
        unwritable(&self.0.display().to_string(), error)
    }
}
