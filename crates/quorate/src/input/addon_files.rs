//! Reads the charts and manifests that a cluster file names by their paths.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use quorate_model::spec::chart::Chart;
use quorate_model::spec::{AddonSpec, Content, Manifest};
use quorate_shared::bounded;

/// Helm keeps a release, compressed, in a Secret of at most 1 MiB, which more than this would never fit.
const MAX_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 5000;
const MAX_DEPTH: usize = 16;

/// A fault is kept for the checks to report, so that it stops no command that leaves add-ons alone.
pub fn load(addon: &mut AddonSpec) {
    addon.content = match (&addon.manifest, addon.chart_path()) {
        (Some(path), _) => Some(manifest(Path::new(path)).map(Content::Manifest)),
        (None, Some(path)) => Some(chart(Path::new(path)).map(Content::Chart)),
        (None, None) => None,
    };
}

pub fn chart(path: &Path) -> Result<Chart, String> {
    let mut reader = Reader::default();
    if !path.is_dir() {
        let bytes = reader.read(path)?;
        let is_archive = bytes.starts_with(&[0x1F, 0x8B]);
        return is_archive
            .then(|| Chart::archive(&bytes))
            .ok_or_else(|| format!("{} is not a packaged chart", path.display()));
    }
    if !path.join("Chart.yaml").is_file() {
        return Err(format!("{} has no Chart.yaml", path.display()));
    }
    let mut files = BTreeMap::new();
    reader.walk(path, "", &mut files)?;
    Ok(Chart::files(files))
}

fn manifest(path: &Path) -> Result<Manifest, String> {
    let is_manifest =
        |path: &PathBuf| path.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end == *known));
    let paths =
        if path.is_dir() { entries(path)?.into_iter().filter(is_manifest).collect() } else { vec![path.to_owned()] };
    let (mut reader, mut manifest) = (Reader::default(), Manifest::default());
    for path in paths {
        manifest.add(&path.display().to_string(), &reader.read(&path)?)?;
    }
    // It would remove all that the add-on has made.
    if manifest.objects.is_empty() && manifest.definitions.is_empty() {
        return Err(format!("{} holds no objects", path.display()));
    }
    Ok(manifest)
}

/// In order, without what Git, editors and file managers hide there.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.take(MAX_FILES + 1).collect::<Result<Vec<_>, _>>());
    let listed = listed.map_err(|error| format!("{}: {error}", folder.display()))?;
    if listed.len() > MAX_FILES {
        return Err(format!("{} has more than {MAX_FILES} files", folder.display()));
    }
    let is_shown = |name: std::ffi::OsString| name == ".helmignore" || !name.as_encoded_bytes().starts_with(b".");
    let mut paths: Vec<PathBuf> =
        listed.iter().filter(|entry| is_shown(entry.file_name())).map(fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}

/// Counts what one add-on has taken.
#[derive(Default)]
struct Reader {
    bytes: u64,
    entries: usize,
}

impl Reader {
    fn read(&mut self, path: &Path) -> Result<Vec<u8>, String> {
        let failed = |error: std::io::Error| format!("{}: {error}", path.display());
        if !fs::metadata(path).map_err(failed)?.is_file() {
            return Err(format!("{} is not a file", path.display()));
        }
        let bytes = bounded::read(path, (MAX_BYTES - self.bytes) as usize).map_err(failed)?;
        self.bytes += bytes.len() as u64;
        if self.bytes > MAX_BYTES {
            return Err(format!("with {}, it is larger than {} MiB", path.display(), MAX_BYTES >> 20));
        }
        Ok(bytes)
    }

    fn walk(&mut self, folder: &Path, prefix: &str, files: &mut BTreeMap<String, Vec<u8>>) -> Result<(), String> {
        for path in entries(folder)? {
            let relative = format!("{prefix}{}", path.file_name().unwrap_or_default().to_string_lossy());
            self.entries += 1;
            if self.entries > MAX_FILES || prefix.matches('/').count() > MAX_DEPTH {
                return Err(format!("it has more than {MAX_FILES} files, or more than {MAX_DEPTH} levels of folders"));
            } else if path.is_dir() {
                self.walk(&path, &format!("{relative}/"), files)?;
            } else {
                files.insert(relative, self.read(&path)?);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_is_its_files_without_the_hidden_ones() {
        let folder = tempfile::tempdir().unwrap();
        assert!(chart(folder.path()).unwrap_err().ends_with("has no Chart.yaml"));
        fs::create_dir(folder.path().join("templates")).unwrap();
        for name in ["Chart.yaml", ".helmignore", "templates/a.yaml", "templates/.a.yaml.swp"] {
            fs::write(folder.path().join(name), "x").unwrap();
        }
        let wanted = Chart::files([".helmignore", "Chart.yaml", "templates/a.yaml"].map(|name| (name.to_owned(), "x")));
        assert_eq!(chart(folder.path()), Ok(wanted));
        assert!(chart(&folder.path().join("Chart.yaml")).unwrap_err().ends_with("is not a packaged chart"));

        std::os::unix::fs::symlink(".", folder.path().join("templates/again")).unwrap();
        assert!(chart(folder.path()).unwrap_err().contains("levels of folders"));
    }

    #[test]
    fn an_empty_or_oversized_manifest_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(manifest(file.path()).unwrap_err().ends_with("holds no objects"));
        file.as_file().set_len(MAX_BYTES + 1).unwrap();
        assert!(manifest(file.path()).unwrap_err().ends_with("larger than 16 MiB"));
    }
}
