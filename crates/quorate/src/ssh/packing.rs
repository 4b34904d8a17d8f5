//! Compresses a file for the hosts, and remembers its digest: a run whose hosts all get it from each other need not
//! compress it again.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use quorate_model::rpc::Artifact;
use quorate_shared::digest::sha256_of_stream;

/// Higher ones cost more time than they save on a link of 100 Mbit/s.
const LEVEL: i32 = 1;

#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    name: String,
    /// The file in the cache that has its stamp, digest and size.
    note: Option<PathBuf>,
}

impl Source {
    pub fn new(path: &Path, name: &str, cache: Option<&Path>) -> io::Result<Self> {
        let key = sha256_of_stream(std::path::absolute(path)?.as_os_str().as_bytes())?;
        Ok(Self {
            path: path.to_owned(),
            name: name.to_owned(),
            note: cache.map(|cache| cache.join("packed").join(key)),
        })
    }

    /// What [`Self::compress`] gave for this very file in an earlier run.
    pub fn remembered(&self) -> Option<Artifact> {
        let (text, stamp) = (fs::read_to_string(self.note.as_ref()?).ok()?, stamp(&File::open(&self.path).ok()?).ok()?);
        let (sha256, bytes) = text.strip_prefix(&stamp)?.strip_suffix('\n')?.split_once(' ')?;
        let sha256 = hex::encode(hex::decode(sha256).ok().filter(|digest| digest.len() == 32)?);
        Some(Artifact { name: self.name.clone(), sha256, bytes: bytes.parse().ok()? })
    }

    /// Into a file with no name, so that nothing is left behind.
    pub fn compress(&self) -> io::Result<(Artifact, File)> {
        let (source, mut file) = (File::open(&self.path)?, tempfile::tempfile()?);
        let stamp = stamp(&source)?;
        zstd::stream::copy_encode(source, &file, LEVEL)?;
        let bytes = file.stream_position()?;
        file.rewind()?;
        let sha256 = sha256_of_stream(&file)?;
        // Without the note, the next run only takes longer.
        if let Some(note) = &self.note {
            note.parent().map(fs::create_dir_all);
            fs::write(note, format!("{stamp}{sha256} {bytes}\n")).ok();
        }
        Ok((Artifact { name: self.name.clone(), sha256, bytes }, file))
    }
}

/// Changes with the file or the compression. Unlike the time of the last write, `ctime` cannot be set back.
fn stamp(file: &File) -> io::Result<String> {
    let (own, zstd) = (file.metadata()?, zstd::zstd_safe::version_number());
    Ok(format!("{zstd} {LEVEL} {} {} {} {}.{}\n", own.dev(), own.ino(), own.len(), own.ctime(), own.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_remembered_until_the_file_or_the_note_changes() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("kubelet"), folder.path().join("other"));
        fs::write(&path, "one").unwrap();
        let source = Source::new(&path, "kubelet", Some(folder.path())).unwrap();
        let remembered = || source.remembered().map(|own| (own.sha256, own.bytes));
        assert_eq!(remembered(), None);

        let (artifact, _) = source.compress().unwrap();
        assert_eq!(remembered(), Some((artifact.sha256, artifact.bytes)));
        let note = source.note.as_ref().unwrap();
        let text = fs::read(note).unwrap();
        for length in 0..text.len() {
            fs::write(note, &text[..length]).unwrap();
            assert_eq!(remembered(), None, "cut at {length}");
        }

        source.compress().unwrap();
        fs::write(&other, "two").unwrap();
        fs::rename(other, path).unwrap();
        assert_eq!(remembered(), None);
    }
}
