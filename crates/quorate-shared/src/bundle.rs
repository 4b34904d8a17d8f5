//! Where a bundle keeps its helpers, and its list of checksums.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use quorate_model::base::{Arch, Code, Finding};
use quorate_model::stored::{CHECKSUMS, Checksums};

use crate::bounded;

pub fn helper(directory: &Path, arch: Arch) -> PathBuf {
    directory.join(format!("{arch}/bin/quorate"))
}

pub fn read(directory: &Path) -> Result<Checksums, Finding> {
    let path = directory.join(CHECKSUMS);
    let parsed = match bounded::read(&path, MAX_LIST_BYTES) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Checksums::default())
        }
        Err(error) => Err(format!(" {error}")),
        Ok(bytes) if bytes.len() > MAX_LIST_BYTES => Err(" it is over the limit of 1 MiB".to_owned()),
        Ok(bytes) => Checksums::parse(&String::from_utf8_lossy(&bytes)),
    };
    let fix = "copy it again from where the bundle was made, and use that release of Quorate or a later one";
    parsed.map_err(|fault| Code::ArtifactDamaged.error(format!("cannot use {}:{fault}", path.display()), fix))
}

/// What the list says of a file below `directory`.
pub fn listed<'a>(checksums: &'a Checksums, directory: &Path, path: &Path) -> Option<&'a String> {
    checksums.0.get(path.strip_prefix(directory).ok()?.to_str()?)
}

const MAX_LIST_BYTES: usize = 1 << 20;
