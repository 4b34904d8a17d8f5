//! Whether a key opens the Secrets in etcd's data.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::layout::ENCRYPTION_KEY;
use quorate_model::cluster::{EncryptionKey, encryption_keys};
use quorate_model::rpc::Census;
use quorate_model::stored::Backup;
use quorate_model::stored::backup::{Proof, Sample};
use salsa20::XSalsa20;
use salsa20::cipher::{KeyIvInit, StreamCipher};

const ENCRYPTED: &[u8] = b"k8s:enc:";
const BY_QUORATE: &[u8] = b"secretbox:v1:quorate-";
/// How every object of the API's own kinds begins.
const PLAIN: &[u8] = b"k8s\0";
const NONCE: usize = 24;
const TAG: usize = 16;
/// So much of a Secret's start is enough, with the number in its key's name.
pub const SAMPLE: usize = ENCRYPTED.len() + BY_QUORATE.len() + 8 + NONCE + TAG + PLAIN.len();

#[derive(Default)]
pub struct Ciphertexts {
    /// Under the names of Quorate's keys: those that a key opens, and the rest.
    pub opened: usize,
    pub locked: usize,
    /// Under the user's own configuration.
    pub others: usize,
}

impl Ciphertexts {
    fn count(&mut self, bytes: &[u8], keys: &[EncryptionKey]) {
        for rest in bytes.windows(SAMPLE).filter_map(|window| window.strip_prefix(ENCRYPTED)) {
            match rest.strip_prefix(BY_QUORATE).and_then(|rest| rest.splitn(2, |byte| *byte == b':').nth(1)) {
                Some(sealed) if keys.iter().any(|key| opens(key, sealed).is_some()) => self.opened += 1,
                Some(_) => self.locked += 1,
                None => self.others += 1,
            }
        }
    }

    /// A plain snapshot of etcd does not say whose it is.
    pub fn in_snapshot(snapshot: &Path, keys: &[EncryptionKey]) -> io::Result<Self> {
        let (mut file, mut part, mut found) = (File::open(snapshot)?, Vec::new(), Self::default());
        while file.by_ref().take(1 << 20).read_to_end(&mut part)? > 0 {
            found.count(&part, keys);
            part.drain(..part.len().saturating_sub(SAMPLE - 1));
        }
        Ok(found)
    }
}

/// NaCl's secretbox spends the first 32 bytes of the stream on the key of its tag.
fn opens(key: &EncryptionKey, sealed: &[u8]) -> Option<()> {
    let mut stream =
        XSalsa20::new_from_slices(&BASE64_STANDARD.decode(key.secret.expose()).ok()?, sealed.get(..NONCE)?).ok()?;
    let mut start = [&[0; 32], sealed.get(NONCE + TAG..)?].concat();
    stream.apply_keystream(&mut start);
    start[32..].starts_with(PLAIN).then_some(())
}

/// What a throwaway etcd has shown of a backup.
pub fn judge(Census { objects, secrets, sample }: Census, backup: &Backup) -> Result<Proof> {
    ensure!(objects > 0, "its snapshot holds no object of Kubernetes");
    let (mut found, keys) =
        (Ciphertexts::default(), backup.keys.get(ENCRYPTION_KEY).map(encryption_keys).unwrap_or_default());
    found.count(&BASE64_STANDARD.decode(sample.as_ref().map_or("", |sample| sample.expose()))?, &keys);
    let secret = match found {
        _ if sample.is_none() => Sample::None,
        Ciphertexts { opened: 1.., .. } => Sample::Opened,
        Ciphertexts { locked: 1.., .. } => bail!("its key does not open its Secrets"),
        Ciphertexts { others: 1.., .. } => Sample::Foreign,
        _ => Sample::Plain,
    };
    Ok(Proof { objects, secrets, secret })
}
