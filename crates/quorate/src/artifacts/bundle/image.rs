//! One image, from its registry into an OCI archive.
//!
//! Manifests are kept byte for byte, with the index that lists other architectures too, so that a pod which names the
//! image by its digest finds it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use quorate_model::base::{Arch, Code, Finding, image, repository_and_tag};
use quorate_model::cluster::Cluster;
use quorate_planner::render::bundle::names_of;
use quorate_shared::digest::sha256_of_stream;
use quorate_shared::http::registry::Registry;
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::{Value, json};

use super::folder::Folder;
use crate::artifacts::partial::{self, Fault, Partial, STALL, Wanted};
use crate::artifacts::{cache, directory};
use crate::input::options::cache_folder;
use crate::output::progress::Progress;

const MAX_MANIFEST_BYTES: usize = 4 << 20;
const FIX: &str = "check the image's name, this machine's network and HTTPS_PROXY, and any login in `images.registries`; \
                   or leave it out with `--skip`";

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    size: u64,
    #[serde(default)]
    platform: Value,
}

/// An index has the first field, and an image's manifest the others.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listing {
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

struct Manifest {
    media_type: String,
    sha256: String,
    bytes: Vec<u8>,
    listing: Listing,
}

enum Failure {
    /// Another source may do better.
    OfSource(String),
    Final(Finding),
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self::OfSource(why)
    }
}

pub async fn gather(
    folder: &mut Folder,
    reference: &str,
    arch: Arch,
    cluster: &Cluster,
    progress: &Progress,
) -> Result<(), Finding> {
    let title = format!("{reference} ({arch})");
    let failed = Code::DownloadFailed.error(format!("cannot download {title}"), FIX);
    let Some(names) = names_of(reference) else { return Err(failed.detail("that is not an image's name")) };
    let path = archive_path(&folder.root, reference, arch);
    progress.wait(format!("looking for {title}"));
    if folder.is_intact(&path) == Some(true) {
        return Ok(());
    }
    let mut refusals = Vec::new();
    for source in cluster.settings.images.sources(image::split(reference).0, &cluster.secrets) {
        let server = source.name.clone();
        let copy = async {
            let registry =
                Registry::new(Path::new("/"), source, super::proxy()).map_err(|error| format!("{error:#}"))?;
            Pull { registry, reference, title: &title, progress }.copy(folder, &path, &names, arch).await
        };
        match copy.await {
            Ok(()) => return Ok(()),
            Err(Failure::Final(finding)) => return Err(finding),
            Err(Failure::OfSource(why)) => refusals.push(format!("{server}: {why}")),
        }
    }
    Err(failed.details(refusals))
}

/// Readable, and with a digest so that no two images share it.
pub fn archive_path(root: &Path, reference: &str, arch: Arch) -> PathBuf {
    let short = reference.split('@').next().and_then(|named| named.rsplit('/').next()).unwrap_or_default();
    let short: String = short.chars().map(|c| if c == ':' { '-' } else { c }).take(100).collect();
    directory::images(root, arch).join(format!(
        "{}-{:.12}.tar",
        short.trim_start_matches('.'),
        sha256(reference.as_bytes())
    ))
}

fn sha256(bytes: &[u8]) -> String {
    sha256_of_stream(bytes).unwrap_or_default()
}

struct Pull<'a> {
    registry: Registry,
    reference: &'a str,
    title: &'a str,
    progress: &'a Progress,
}

impl Pull<'_> {
    async fn copy(&self, folder: &mut Folder, path: &Path, names: &[String], arch: Arch) -> Result<(), Failure> {
        let top = self.manifest(&repository_and_tag(self.reference).1).await?;
        let own = match top.listing.manifests.iter().find(|entry| is_for(&entry.platform, arch)) {
            Some(entry) => Some(self.manifest(&format!("sha256:{}", hex_of(entry)?)).await?),
            None => None,
        };
        let Listing { config, layers, .. } = &own.as_ref().unwrap_or(&top).listing;
        let lacks_arch = || format!("it has no image for linux/{arch}");
        let config = config.as_ref().ok_or_else(lacks_arch)?;
        let (partial, mut file) = self.blob(config).await?;
        let platform = serde_json::from_reader(std::io::BufReader::new(&file)).unwrap_or_default();
        // An index has the last word: upstream has published arm64 images whose own configuration says amd64.
        if own.is_none() && !is_for(&platform, arch) || file.rewind().is_err() {
            partial.discard();
            return Err(lacks_arch().into());
        }
        let mut blobs = BTreeMap::from([(hex_of(config)?, (partial, file))]);
        for layer in layers {
            if !blobs.contains_key(hex_of(layer)?) {
                blobs.insert(hex_of(layer)?, self.blob(layer).await?);
            }
        }
        let files = blobs.iter().map(|(sha256, (_, file))| (*sha256, file));
        let written = folder.write(path, 0o644, |out| write_archive(out, names, &top, own.as_ref(), files));
        written.map_err(Failure::Final)?;
        blobs.into_values().for_each(|(partial, _)| partial.discard());
        Ok(())
    }

    async fn manifest(&self, tag: &str) -> Result<Manifest, Failure> {
        let response = self.registry.get(self.reference, &format!("manifests/{tag}"), 0).await.map_err(|it| it.1)?;
        let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
        let served_as = kind.unwrap_or_default().to_owned();
        let bytes = partial::small_body(response, MAX_MANIFEST_BYTES, STALL).await?;
        let sha256 = sha256(&bytes);
        if tag.strip_prefix("sha256:").is_some_and(|wanted| wanted != sha256) {
            return Err(Failure::Final(partial::mismatch(self.title).detail(format!("{tag} has SHA-256 {sha256}"))));
        }
        let unreadable = |_| "its answer is no manifest of at most 4 MiB".to_owned();
        let document: Value = serde_json::from_slice(&bytes).map_err(unreadable)?;
        let media_type = document["mediaType"].as_str().map_or(served_as, str::to_owned);
        Ok(Manifest { media_type, sha256, bytes, listing: serde_json::from_value(document).map_err(unreadable)? })
    }

    async fn blob(&self, blob: &Descriptor) -> Result<(Partial, File), Failure> {
        let sha256 = hex_of(blob)?;
        let root = cache_folder().ok_or_else(cache::no_home).map_err(Failure::Final)?;
        let partial = Partial::open(&root.join("layers"), sha256).map_err(Failure::Final)?;
        let wanted = Wanted { title: self.title, sha256, most_bytes: blob.size, stall: STALL, progress: self.progress };
        let path = format!("blobs/{}", blob.digest);
        let ask = async |offset| self.registry.get(self.reference, &path, offset).await;
        match partial.complete(&wanted, ask).await {
            Ok(file) => Ok((partial, file)),
            Err(Fault::Refused((_, why)) | Fault::BrokeOff(why)) => Err(why.into()),
            Err(Fault::TooLarge) => Err(format!("{} is larger than its manifest says", blob.digest).into()),
            Err(Fault::Unwritable(finding)) => Err(Failure::Final(finding)),
            Err(Fault::Mismatch(actual)) => Err(Failure::Final(
                partial::mismatch(self.title).detail(format!("{} has SHA-256 {actual}", blob.digest)),
            )),
        }
    }
}

/// The digest becomes part of paths.
fn hex_of(entry: &Descriptor) -> Result<&str, String> {
    let hex = entry.digest.strip_prefix("sha256:").filter(|hex| hex.len() == 64 && hex::decode(hex).is_ok());
    hex.ok_or_else(|| "its manifest has a digest that is no SHA-256".to_owned())
}

/// Only the variant that every processor of the architecture runs.
fn is_for(platform: &Value, arch: Arch) -> bool {
    let is_plain = matches!(platform["variant"].as_str(), None | Some("" | "v1" | "v8"));
    platform["os"] == "linux" && platform["architecture"] == arch.to_string() && is_plain
}

fn write_archive<'a>(
    out: &mut File,
    names: &[String],
    top: &Manifest,
    own: Option<&Manifest>,
    blobs: impl Iterator<Item = (&'a str, &'a File)>,
) -> anyhow::Result<()> {
    let mut archive = tar::Builder::new(out);
    let mut append = |path: &str, size: u64, contents: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        archive.append_data(&mut header, path, contents)
    };
    let entry = |name: &String| {
        let (digest, annotations) = (format!("sha256:{}", top.sha256), json!({"io.containerd.image.name": name}));
        json!({"mediaType": top.media_type, "digest": digest, "size": top.bytes.len(), "annotations": annotations})
    };
    let index = json!({"schemaVersion": 2, "manifests": Vec::from_iter(names.iter().map(entry))});
    for (path, document) in [("oci-layout", json!({"imageLayoutVersion": "1.0.0"})), ("index.json", index)] {
        let text = document.to_string();
        append(path, text.len() as u64, &mut text.as_bytes())?;
    }
    for Manifest { sha256, bytes, .. } in [top].into_iter().chain(own) {
        append(&format!("blobs/sha256/{sha256}"), bytes.len() as u64, &mut &bytes[..])?;
    }
    for (sha256, mut file) in blobs {
        append(&format!("blobs/sha256/{sha256}"), file.metadata()?.len(), &mut file)?;
    }
    Ok(archive.finish()?)
}
