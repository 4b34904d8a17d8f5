//! Looking at files and removing them, where one that is absent is no fault.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};

use crate::sys::state::HostState;

pub fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// A folder's entries; none if it cannot be read.
pub fn entries<P: AsRef<Path>>(folder: P) -> impl Iterator<Item = fs::DirEntry> + use<P> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub fn paths_in(state: &HostState, folder: &str) -> Vec<String> {
    entries(state.path(folder)).map(|entry| format!("{folder}/{}", entry.file_name().display())).collect()
}

/// Empty if the file cannot be read.
pub fn text(state: &HostState, path: &str) -> String {
    String::from_utf8_lossy(&fs::read(state.path(path)).unwrap_or_default()).into_owned()
}

pub(crate) fn remove_file(path: &Path) -> Result<()> {
    removed(path, fs::remove_file(path))
}

pub(crate) fn removed(path: &Path, outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}
