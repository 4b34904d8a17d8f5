//! A backup on a disk: it gets its name only once it has been read back whole.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use age::armor::ArmoredReader;
use age::cli_common::{StdinGuard, read_identities, read_recipients};
use age::{Decryptor, Encryptor, Identity, Recipient};
use anyhow::{Context, Result, anyhow, ensure};
use quorate_model::stored::Backup;

use super::archive;
use crate::atomic;

const GZIP: &[u8] = &[0x1f, 0x8b];
const AGE: [&[u8]; 2] = [b"age-encryption.org/", b"-----BEGIN AGE"];

/// Stores what `produce` writes, with mode 0600, and copies its snapshot as it reads that back. After a failure,
/// `path` is as it was and nothing else is left.
pub fn store(
    path: &Path,
    recipients: &[String],
    snapshot: &mut dyn Write,
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<Backup> {
    let staged = atomic::staging_path(path);
    let attempt = || {
        let mut file = atomic::create_staged(path)?;
        let own_key = match recipients {
            [] => produce(&mut file).map(|()| None)?,
            _ => Some(encrypt(&file, recipients, produce)?),
        };
        file.sync_all()?;
        let stored = BufReader::new(File::open(&staged)?);
        let read_back = match own_key {
            None => archive::read(stored, snapshot),
            Some(key) => decrypt(stored, &[key], snapshot),
        };
        let backup = read_back.context("it does not read back")?;
        atomic::commit(file, path, 0o600).map(|()| backup)
    };
    attempt()
        .inspect_err(|_| drop(fs::remove_file(&staged)))
        .with_context(|| format!("{} was not written", path.display()))
}

/// Verifies a backup and copies its snapshot to `snapshot`. Gives `None` for a plain snapshot of etcd.
pub fn open(path: &Path, identity: Option<&Path>, snapshot: &mut dyn Write) -> Result<Option<Backup>> {
    let mut file = BufReader::new(File::open(path)?);
    let start = file.fill_buf()?;
    ensure!(!start.is_empty(), "it is empty");
    if AGE.iter().any(|mark| start.starts_with(mark)) {
        let named = identity.context("it is encrypted: name the key's file with --identity")?.display().to_string();
        let keys =
            read_identities(vec![named], None, &mut StdinGuard::new(false)).map_err(|error| anyhow!("{error}"))?;
        decrypt(file, &keys, snapshot).map(Some)
    } else if start.starts_with(GZIP) {
        archive::read(file, snapshot).map(Some)
    } else {
        archive::copy_snapshot(&mut file, snapshot).map(|()| None)
    }
}

/// Whether it is whole. A plugin's program need only be where the backup is made.
pub fn is_public_key(text: &str) -> bool {
    text.parse::<age::plugin::Recipient>().is_ok() || parse_recipients(&[text.to_owned()]).is_ok()
}

fn parse_recipients(keys: &[String]) -> Result<Vec<Box<dyn Recipient + Send>>> {
    read_recipients(keys.to_vec(), Vec::new(), Vec::new(), None, &mut StdinGuard::new(true))
        .map_err(|error| anyhow!("{error}"))
}

/// Gives a throwaway key, with which the writer can check a file that only others' keys open afterwards.
fn encrypt(
    to: &File,
    recipients: &[String],
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<Box<dyn Identity>> {
    let mut all = parse_recipients(recipients)?;
    // age refuses to mix post-quantum keys with others.
    let own: Box<dyn Identity> =
        if recipients.iter().any(|key| key.starts_with("age1pq1") || key.starts_with("age1tagpq1")) {
            let own = age::pq::Identity::generate();
            all.push(Box::new(own.to_public()));
            Box::new(own)
        } else {
            #[expect(deprecated, reason = "it goes with the user's own keys of that kind")]
            let own = age::x25519::Identity::generate();
            all.push(Box::new(own.to_public()));
            Box::new(own)
        };
    let mut sealed =
        Encryptor::with_recipients(all.iter().map(|one| &**one as &dyn Recipient))?.wrap_output(BufWriter::new(to))?;
    produce(&mut sealed)?;
    sealed.finish()?.flush()?;
    Ok(own)
}

fn decrypt(file: impl BufRead, keys: &[Box<dyn Identity>], snapshot: &mut dyn Write) -> Result<Backup> {
    let plain = Decryptor::new_buffered(ArmoredReader::new(file))?.decrypt(keys.iter().map(|key| &**key))?;
    archive::read(BufReader::new(plain), snapshot)
}
