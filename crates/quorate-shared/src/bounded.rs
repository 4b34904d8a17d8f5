//! Reads files of unknown size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Gives at most one byte more than `limit`, by which the caller knows a file that is too large or endless.
pub fn read(path: impl AsRef<Path>, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The same, for UTF-8.
pub fn read_text(path: impl AsRef<Path>, limit: usize) -> io::Result<String> {
    io::read_to_string(&read(path, limit)?[..])
}
