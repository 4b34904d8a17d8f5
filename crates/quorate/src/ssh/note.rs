//! What an earlier run has worked out about a file, kept in the cache for as long as the file stays the same.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use quorate_shared::digest::sha256_of_stream;

/// A digest and a size.
pub struct Note {
    pub(super) path: PathBuf,
    stamp: String,
}

impl Note {
    /// About `file` as it is now, which was opened at `path`. `method` is whatever else the digest depends on.
    pub fn about(file: &File, path: &Path, method: &str, folder: &Path) -> io::Result<Self> {
        let (own, key) = (file.metadata()?, sha256_of_stream(std::path::absolute(path)?.as_os_str().as_bytes())?);
        // Unlike the time of the last write, `ctime` cannot be set back.
        let stamp =
            format!("{method} {} {} {} {}.{}\n", own.dev(), own.ino(), own.len(), own.ctime(), own.ctime_nsec());
        Ok(Self { path: folder.join(key), stamp })
    }

    pub fn read(&self) -> Option<(String, u64)> {
        let text = fs::read_to_string(&self.path).ok()?;
        let (sha256, bytes) = text.strip_prefix(&self.stamp)?.strip_suffix('\n')?.split_once(' ')?;
        Some((hex::encode(hex::decode(sha256).ok().filter(|digest| digest.len() == 32)?), bytes.parse().ok()?))
    }

    /// Without the note, the next run only takes longer.
    pub fn write(&self, sha256: &str, bytes: u64) {
        self.path.parent().map(fs::create_dir_all);
        fs::write(&self.path, format!("{}{sha256} {bytes}\n", self.stamp)).ok();
    }
}
