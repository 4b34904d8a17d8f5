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

/// Those that are UTF-8.
pub fn names_in(folder: &Path) -> Vec<String> {
    entries(folder).filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

pub fn read(state: &HostState, path: &str) -> Result<Vec<u8>> {
    fs::read(state.path(path)).with_context(|| format!("cannot read {path}"))
}

pub fn try_text(state: &HostState, path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(state.path(path)).ok()?).into_owned())
}

/// Empty if the file cannot be read.
pub fn text(state: &HostState, path: &str) -> String {
    try_text(state, path).unwrap_or_default()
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
