//! Files as editors on any system save them.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use quorate_model::base::text;
use quorate_model::base::text::Decoded;

use crate::error::{Place, Result};
use crate::limits;

pub fn read(path: &Path) -> Result<String> {
    let place = Place::file(path.display());
    let unreadable = |error| place.error(format!("cannot be read: {error}"), "check the path and its permissions");
    // Opening a pipe or a device could wait for ever.
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(place.error("is not a regular file", "name an inventory file, or the folder that holds one"));
    }
    let mut bytes = Vec::new();
    let file = fs::File::open(path).map_err(unreadable)?;
    file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > limits::FILE_BYTES {
        let message = format!("is larger than the limit of {} MiB", limits::FILE_BYTES >> 20);
        return Err(place.error(message, "split it, or move it out of the inventory"));
    }
    decode(&bytes, &place)
}

pub fn decode(bytes: &[u8], place: &Place) -> Result<String> {
    let Decoded { text, bad_line } = text::decode(bytes);
    if text.contains('\0') {
        return Err(place.error("is not UTF-8 text", "save it as UTF-8, or move it out of the inventory"));
    }
    bad_line.map_or(Ok(text), |line| Err(place.at(line).error("this line is not UTF-8", "save the file as UTF-8")))
}

/// Lists folders, and bounds the work that links between them can cause.
#[derive(Default)]
pub struct Walk {
    entries: usize,
}

impl Walk {
    /// The names and paths in a folder, sorted by name.
    pub fn list(&mut self, folder: &Path, depth: usize) -> Result<Vec<(String, PathBuf)>> {
        let place = Place::file(folder.display());
        let fix = "look for a link that points at its own folder, or name the inventory file itself";
        if depth > limits::FOLDER_DEPTH {
            return Err(place.error(format!("folders nest deeper than the limit of {}", limits::FOLDER_DEPTH), fix));
        }
        let unreadable = |error| place.error(format!("cannot be listed: {error}"), "check its permissions");
        let mut found = Vec::new();
        for entry in fs::read_dir(folder).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            self.entries += 1;
            if self.entries > limits::FOLDER_ENTRIES {
                return Err(place.error(format!("holds more than the limit of {} files", limits::FOLDER_ENTRIES), fix));
            }
            found.push((entry.file_name().to_string_lossy().into_owned(), entry.path()));
        }
        found.sort();
        Ok(found)
    }
}
