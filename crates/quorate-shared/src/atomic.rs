//! Writes that leave either the old file or the new one, whenever the power goes.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Beside the target and hidden, since the kubelet reads every other file among the manifests.
/// The name is fixed, so that a second try or a reset finds what a killed one left.
pub fn staging_path(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.quorate-new", path.file_name().unwrap_or_default().display()))
}

pub fn create_staged(path: &Path) -> Result<File> {
    let staged = staging_path(path);
    let opened = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&staged);
    opened.with_context(|| format!("cannot create {}", staged.display()))
}

/// Puts a file from [`create_staged`] in place.
pub fn commit(file: File, path: &Path, mode: u32) -> Result<()> {
    let finish = || {
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        drop(file);
        fs::rename(staging_path(path), path)?;
        // A bare name has an empty parent.
        path.parent().map_or(Ok(()), |folder| File::open(Path::new(".").join(folder))?.sync_all())
    };
    finish().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let mut file = create_staged(path)?;
    file.write_all(contents).with_context(|| format!("cannot write {}", path.display()))?;
    commit(file, path, mode)
}
