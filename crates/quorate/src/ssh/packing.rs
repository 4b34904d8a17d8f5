//! Compresses a file for the hosts, and remembers its digest: a run whose hosts all get it from each other need not
//! compress it again.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use quorate_model::rpc::Artifact;
use quorate_shared::digest::sha256_of_stream;

use super::note::Note;

/// Higher ones cost more time than they save on a link of 100 Mbit/s.
const LEVEL: i32 = 1;

#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    name: String,
    cache: Option<PathBuf>,
}

impl Source {
    pub fn new(path: &Path, name: &str, cache: Option<&Path>) -> Self {
        Self { path: path.to_owned(), name: name.to_owned(), cache: cache.map(Path::to_owned) }
    }

    /// What [`Self::compress`] gave for this very file in an earlier run.
    pub fn remembered(&self) -> Option<Artifact> {
        let (sha256, bytes) = self.note(&File::open(&self.path).ok()?)?.read()?;
        Some(Artifact { name: self.name.clone(), sha256, bytes })
    }

    /// Into a file with no name, so that nothing is left behind.
    pub fn compress(&self) -> io::Result<(Artifact, File)> {
        let (source, mut file) = (File::open(&self.path)?, tempfile::tempfile()?);
        let note = self.note(&source);
        zstd::stream::copy_encode(source, &file, LEVEL)?;
        let bytes = file.stream_position()?;
        file.rewind()?;
        let sha256 = sha256_of_stream(&file)?;
        note.inspect(|note| note.write(&sha256, bytes));
        Ok((Artifact { name: self.name.clone(), sha256, bytes }, file))
    }

    fn note(&self, file: &File) -> Option<Note> {
        let method = format!("{} {LEVEL}", zstd::zstd_safe::version_number());
        Note::about(file, &self.path, &method, &self.cache.as_ref()?.join("packed")).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_digest_is_remembered_until_the_file_or_the_note_changes() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (folder.path().join("kubelet"), folder.path().join("other"));
        fs::write(&path, "one").unwrap();
        let source = Source::new(&path, "kubelet", Some(folder.path()));
        let remembered = || source.remembered().map(|own| (own.sha256, own.bytes));
        assert_eq!(remembered(), None);

        let (artifact, _) = source.compress().unwrap();
        assert_eq!(remembered(), Some((artifact.sha256, artifact.bytes)));
        let note = &source.note(&File::open(&path).unwrap()).unwrap().path;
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
