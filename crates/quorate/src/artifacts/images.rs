//! Which images the archives hold, from their manifests alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use quorate_model::base::{Arch, Code, Finding, ImageArchive};
use serde::Deserialize;

const MAX_MANIFEST_BYTES: u64 = 4 << 20;

#[derive(Deserialize)]
struct DockerImage {
    #[serde(rename = "RepoTags")]
    tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct OciIndex {
    manifests: Vec<OciImage>,
}

#[derive(Deserialize)]
struct OciImage {
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

pub fn archives(directory: &Path, arch: Arch) -> Result<Vec<ImageArchive>, Finding> {
    let folder = super::directory::images(directory, arch);
    let unusable = |path: &Path, error: anyhow::Error| {
        let fix = "write it again with `docker save NAME:TAG` or `ctr images export`, uncompressed, or remove it";
        Code::ArtifactUnusable.error(format!("cannot use the images in {}: {error:#}", path.display()), fix)
    };
    let listed = fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: BTreeSet<_> = match listed {
        Ok(paths) => paths,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(unusable(&folder, error.into())),
    };
    let mut archives = Vec::new();
    for path in &paths {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // A Mac leaves a hidden `._NAME.tar` beside each file that it copies.
        if file_name.ends_with(".tar") && !file_name.starts_with('.') {
            let references = references(path).map_err(|error| unusable(path, error))?;
            archives.push(ImageArchive { file_name, references });
        }
    }
    Ok(archives)
}

fn references(path: &Path) -> Result<BTreeSet<String>> {
    let mut manifests = manifests(path)?;
    // Newer Docker writes both kinds, and containerd then follows the OCI index.
    let references: BTreeSet<String> = if let Some(index) = manifests.remove("index.json") {
        let index: OciIndex = serde_json::from_slice(&index).context("index.json is damaged")?;
        index.manifests.into_iter().filter_map(oci_name).collect()
    } else if let Some(manifest) = manifests.remove("manifest.json") {
        let images: Vec<DockerImage> = serde_json::from_slice(&manifest).context("manifest.json is damaged")?;
        images.iter().flat_map(|image| image.tags.iter().flatten()).map(|tag| normalise(tag)).collect()
    } else {
        bail!("it has neither Docker's manifest.json nor OCI's index.json");
    };
    ensure!(!references.is_empty(), "no image in it has a name");
    Ok(references)
}

fn manifests(path: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a file");
    let (mut file, mut magic) = (File::open(path)?, [0; 2]);
    let length = file.metadata()?.len();
    file.read_exact(&mut magic).context("it is empty")?;
    ensure!(magic != [0x1F, 0x8B], "it is compressed with gzip");
    file.rewind()?;

    let mut manifests = BTreeMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        // The library's error would quote bytes of the file.
        let mut entry = entry.ok().context("it is not a tar archive, or is damaged")?;
        ensure!(entry.raw_file_position().saturating_add(entry.size()) <= length, "it is cut short");
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        if name == "index.json" || name == "manifest.json" {
            ensure!(entry.size() <= MAX_MANIFEST_BYTES, "{name} is larger than {} MiB", MAX_MANIFEST_BYTES >> 20);
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            manifests.insert(name, bytes);
        }
    }
    Ok(manifests)
}

/// containerd takes these names as they are. OCI's own may be only a tag, which names nothing.
fn oci_name(OciImage { mut annotations }: OciImage) -> Option<String> {
    let standard =
        annotations.remove("org.opencontainers.image.ref.name").filter(|name| name.contains(['/', ':', '@']));
    annotations.remove("io.containerd.image.name").or(standard)
}

/// Spells out what Docker leaves implied: the registry, its `library` and the tag.
fn normalise(reference: &str) -> String {
    let (registry, path) = match reference.split_once('/') {
        Some(("index.docker.io", path)) => ("docker.io", path),
        Some((first, path)) if first.contains(['.', ':']) || first == "localhost" => (first, path),
        _ => ("docker.io", reference),
    };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    let tag = if path.contains(':') { "" } else { ":latest" };
    format!("{registry}/{library}{path}{tag}")
}
