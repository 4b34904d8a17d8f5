//! A backup's file: a gzipped tar archive that ends with the checksums of all else in it.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{self, SHA256, SHA256_OUTPUT_LEN};
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use quorate_model::base::Secret;
use quorate_model::stored::backup::FORMAT;
use quorate_model::stored::{Backup, Manifest};

const MANIFEST: &str = "manifest.json";
const SPEC: &str = "cluster.yaml";
const SNAPSHOT: &str = "etcd.db";
const SUMS: &str = "SHA256SUMS";
const KEYS: &str = "keys/";
const FILES: &str = "files";
/// Of all but the snapshot, which never sits in memory. Each entry counts as a kilobyte more.
const MAX_TEXT_BYTES: u64 = 64 << 20;

pub fn write(out: impl Write, backup: &Backup, snapshot: impl Read, snapshot_bytes: u64) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(out, Compression::fast()));
    let mut append = |name: &str, size: u64, data: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(backup.manifest.taken.try_into().unwrap_or(0));
        let mut data = Hashing::new(data);
        archive.append_data(&mut header, name, &mut data)?;
        ensure!(data.bytes == size, "{name} has {} bytes, where {size} were announced", data.bytes);
        Ok(data.line(name))
    };
    let manifest = serde_json::to_string_pretty(&backup.manifest)?;
    let texts = [(MANIFEST.to_owned(), manifest.as_str()), (SPEC.to_owned(), backup.spec.expose())];
    let keys = backup.keys.iter().map(|(name, key)| (format!("{KEYS}{name}"), key.expose()));
    let files = backup.files.iter().map(|(path, text)| (format!("{FILES}{path}"), text.expose()));
    let mut sums = String::new();
    for (name, text) in texts.into_iter().chain(keys).chain(files) {
        sums += &append(&name, text.len() as u64, &mut text.as_bytes())?;
    }
    sums += &append(SNAPSHOT, snapshot_bytes, &mut { snapshot })?;
    append(SUMS, sums.len() as u64, &mut sums.as_bytes())?;
    Ok(archive.into_inner()?.finish()?.flush()?)
}

/// Verifies a whole backup, and copies its snapshot to `snapshot` on the way. No error quotes the contents.
pub fn read(input: impl BufRead, snapshot: &mut dyn Write) -> Result<Backup> {
    let mut archive = tar::Archive::new(GzDecoder::new(input));
    let (mut texts, mut sums, mut room, mut has_snapshot) = (BTreeMap::new(), String::new(), MAX_TEXT_BYTES, false);
    for entry in archive.entries().map_err(damaged)? {
        let entry = entry.map_err(damaged)?;
        let (name, size) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.size());
        let mut data = Hashing::new(entry);
        if name == SNAPSHOT && !std::mem::replace(&mut has_snapshot, true) {
            copy_snapshot(&mut data, snapshot)?;
        } else {
            room = room.checked_sub(size.saturating_add(1024)).with_context(|| {
                format!("it holds over {} MiB beside the snapshot, which no backup does", MAX_TEXT_BYTES >> 20)
            })?;
            let text = io::read_to_string(&mut data).map_err(damaged)?;
            if name == MANIFEST {
                let version = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default()["version"].as_u64();
                ensure!(version <= Some(FORMAT.into()), "it comes from a later release of Quorate; use that release");
            }
            texts.insert(name.clone(), text);
        }
        if name != SUMS {
            sums += &data.line(&name);
        }
    }
    // Only at its very end does gzip compare its own checksum.
    let mut rest = archive.into_inner();
    io::copy(&mut rest.by_ref().take(MAX_TEXT_BYTES), &mut io::sink()).map_err(damaged)?;
    ensure!(rest.into_inner().fill_buf()?.is_empty(), "other data follows its end");

    let mut take = |name: &str| texts.remove(name).with_context(|| format!("it has no {name}"));
    let manifest = take(MANIFEST)?;
    ensure!(take(SUMS)? == sums && has_snapshot, "its contents differ from their checksums");
    let manifest: Manifest = serde_json::from_str(&manifest).ok().context("its manifest is unreadable")?;
    let spec = Secret::new(take(SPEC)?);
    let below = |folder: &str| {
        let entry = |(name, text): (&String, &String)| Some((name.strip_prefix(folder)?.to_owned(), Secret::new(text)));
        texts.iter().filter_map(entry).collect()
    };
    Ok(Backup { manifest, spec, keys: below(KEYS), files: below(FILES) })
}

fn damaged(_: io::Error) -> anyhow::Error {
    anyhow::anyhow!("it is cut short or damaged")
}

/// Copies an etcd snapshot, which ends with the hash of all before it.
pub fn copy_snapshot(from: &mut dyn Read, to: &mut dyn Write) -> Result<()> {
    let (mut hash, mut held, mut buffer) = (digest::Context::new(&SHA256), Vec::new(), vec![0; 256 << 10]);
    loop {
        let read = from.read(&mut buffer).map_err(damaged)?;
        if read == 0 {
            break;
        }
        to.write_all(&buffer[..read]).context("its snapshot cannot be unpacked")?;
        held.extend_from_slice(&buffer[..read]);
        hash.update(held.drain(..held.len().saturating_sub(SHA256_OUTPUT_LEN)).as_slice());
    }
    if hash.finish().as_ref() != held {
        bail!("the snapshot differs from its checksum: it is cut short, altered, or a bare copy of etcd's database");
    }
    Ok(())
}

struct Hashing<R> {
    inner: R,
    hash: digest::Context,
    bytes: u64,
}

impl<R> Hashing<R> {
    fn new(inner: R) -> Self {
        Self { inner, hash: digest::Context::new(&SHA256), bytes: 0 }
    }

    /// As `sha256sum` prints it.
    fn line(self, name: &str) -> String {
        format!("{}  {name}\n", hex::encode(self.hash.finish()))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.hash.update(&buffer[..read]);
        self.bytes += read as u64;
        Ok(read)
    }
}
