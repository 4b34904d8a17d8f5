//! Chooses the copy of Quorate that runs on a host.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzEncoder;
use quorate_model::base::Arch;
use quorate_shared::bundle;
use quorate_shared::digest::sha256_of;
use tokio::sync::OnceCell;

use super::note::Note;

/// Where a release keeps its programs for other machines, from the folder of its own.
const SHIPPED: &str = "../lib/quorate";
/// Still this program after its file has been replaced. Absent on other systems, whose programs would not fit anyway.
const RUNNING: &str = "/proc/self/exe";

#[derive(Debug)]
pub struct HelperProgram {
    pub path: PathBuf,
    pub bytes: u64,
    pub sha256: String,
    packed: OnceCell<Vec<u8>>,
}

impl HelperProgram {
    /// With gzip, which every host can undo.
    pub async fn packed(&self) -> std::io::Result<&[u8]> {
        let path = self.path.clone();
        let pack = move || {
            let mut packed = Vec::new();
            std::io::copy(&mut GzEncoder::new(std::fs::File::open(path)?, Compression::fast()), &mut packed)
                .map(|_| packed)
        };
        self.packed.get_or_try_init(|| async { tokio::task::spawn_blocking(pack).await? }).await.map(Vec::as_slice)
    }

    /// Fails with the reason against each candidate. `cache` keeps this program's own digest; the others are read, since
    /// they may be damaged.
    pub fn find(arch: Arch, artifacts: Option<&Path>, cache: Option<&Path>) -> Result<Self, Vec<String>> {
        let mut reasons = match Self::open(Path::new(RUNNING), arch, cache) {
            Ok(running) => return Ok(running),
            Err(unfit) => vec![format!("this program: {unfit}")],
        };
        let own = std::env::current_exe().and_then(std::fs::canonicalize).ok();
        let shipped = own.and_then(|own| Some(own.parent()?.join(SHIPPED))).filter(|folder| folder.is_dir());
        // The release's own comes first, since a bundle may be of an earlier one.
        for folder in shipped.as_deref().into_iter().chain(artifacts) {
            let path = bundle::helper(folder, arch);
            match Self::open(&path, arch, None).and_then(|found| found.unless_damaged(folder)) {
                Ok(found) => return Ok(found),
                Err(unfit) => reasons.push(format!("{}: {unfit}", path.display())),
            }
        }
        reasons.extend(artifacts.is_none().then(|| "artifacts.directory is not set".to_owned()));
        Err(reasons)
    }

    fn unless_damaged(self, folder: &Path) -> io::Result<Self> {
        let list = bundle::read(folder).map_err(|finding| io::Error::other(finding.message))?;
        match bundle::listed(&list, folder, &self.path) {
            Some(listed) if *listed != self.sha256 => {
                Err(io::Error::other("damaged, or else its line in SHA256SUMS must go"))
            }
            _ => Ok(self),
        }
    }

    fn open(path: &Path, arch: Arch, cache: Option<&Path>) -> io::Result<Self> {
        let mut head = Vec::new();
        let file = File::open(path)?;
        (&file).take(16 << 10).read_to_end(&mut head)?;
        match linkage(&head) {
            None => Err(io::Error::other("not a Linux program for amd64 or arm64")),
            Some((built_for, _)) if built_for != arch => Err(io::Error::other(format!("built for {built_for}"))),
            Some((_, Linkage::Dynamic)) => Err(io::Error::other("not linked statically")),
            Some(_) => {
                // Made by a mere look under sudo, the cache would be closed to the user's own downloads.
                let cache = cache.filter(|cache| cache.is_dir());
                let note = cache.and_then(|cache| Note::about(&file, path, "plain", &cache.join("helper")).ok());
                let (sha256, bytes) = match note.as_ref().and_then(Note::read) {
                    Some(known) => known,
                    None => {
                        let (sha256, bytes) = (sha256_of(path)?, file.metadata()?.len());
                        note.inspect(|note| note.write(&sha256, bytes));
                        (sha256, bytes)
                    }
                };
                Ok(Self { path: path.to_owned(), bytes, sha256, packed: OnceCell::new() })
            }
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Linkage {
    Static,
    Dynamic,
}

/// Reads the start of a 64-bit little-endian ELF file.
fn linkage(head: &[u8]) -> Option<(Arch, Linkage)> {
    const INTERPRETER: usize = 3;
    let number = |at: usize, bytes: usize| {
        let field = head.get(at..)?.get(..bytes)?;
        Some(field.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    head.strip_prefix(b"\x7fELF\x02\x01")?;
    let arch = match number(18, 2)? {
        62 => Arch::Amd64,
        183 => Arch::Arm64,
        _ => return None,
    };
    let (table, entry_bytes, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let kinds: Option<Vec<_>> = (0..entries).map(|entry| number(table.checked_add(entry * entry_bytes)?, 4)).collect();
    Some((arch, if kinds?.contains(&INTERPRETER) { Linkage::Dynamic } else { Linkage::Static }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elf(machine: u8, segments: &[u8]) -> Vec<u8> {
        let mut file = vec![0; 64];
        file[..6].copy_from_slice(b"\x7fELF\x02\x01");
        (file[18], file[32], file[54], file[56]) = (machine, 64, 56, segments.len() as u8);
        file.extend(segments.iter().flat_map(|&kind| [&[kind][..], &[0; 55]].concat()));
        file
    }

    #[test]
    fn an_interpreter_makes_a_program_dynamic() {
        assert_eq!(linkage(&elf(62, &[6, 1, 2])), Some((Arch::Amd64, Linkage::Static)));
        assert_eq!(linkage(&elf(183, &[6, 3, 1])), Some((Arch::Arm64, Linkage::Dynamic)));
        assert_eq!(linkage(&elf(243, &[1])), None);
        assert_eq!(linkage(&elf(62, &[1, 3])[..100]), None);
        assert_eq!(linkage(b"#!/bin/sh\n"), None);
    }

    #[test]
    fn a_program_that_was_replaced_gets_its_own_digest() {
        let folder = tempfile::tempdir().unwrap();
        let (path, next) = (folder.path().join("quorate"), folder.path().join("next"));
        for segment in [1, 2] {
            std::fs::write(&next, elf(62, &[segment])).unwrap();
            std::fs::rename(&next, &path).unwrap();
            for _ in 0..2 {
                let found = HelperProgram::open(&path, Arch::Amd64, Some(folder.path())).unwrap();
                assert_eq!((found.sha256, found.bytes), (sha256_of(&path).unwrap(), 120));
            }
        }
        let absent = folder.path().join("cache");
        HelperProgram::open(&path, Arch::Amd64, Some(&absent)).unwrap();
        assert!(!absent.exists() && folder.path().join("helper").exists());
    }

    #[test]
    fn another_architecture_needs_the_artifacts() {
        let (other, machine) = if cfg!(target_arch = "x86_64") { (Arch::Arm64, 183) } else { (Arch::Amd64, 62) };
        assert_eq!(HelperProgram::find(other, None, None).unwrap_err()[1], "artifacts.directory is not set");

        let artifacts = tempfile::tempdir().unwrap();
        let path = artifacts.path().join(format!("{other}/bin/quorate"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, elf(machine, &[3])).unwrap();
        assert!(
            HelperProgram::find(other, Some(artifacts.path()), None).unwrap_err()[1].ends_with("not linked statically")
        );
        std::fs::write(&path, elf(machine, &[1])).unwrap();
        assert_eq!(HelperProgram::find(other, Some(artifacts.path()), None).unwrap().path, path);
        let list = format!("{}  {other}/bin/quorate\n", "0".repeat(64));
        std::fs::write(artifacts.path().join("SHA256SUMS"), list).unwrap();
        assert!(HelperProgram::find(other, Some(artifacts.path()), None).unwrap_err()[1].contains("damaged"));
    }
}
