//! Whether the hosts' key opens the Secrets in a plain snapshot of etcd, which does not say whose it is.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::Secret;
use salsa20::XSalsa20;
use salsa20::cipher::{KeyIvInit, StreamCipher};

const ENCRYPTED: &[u8] = b"k8s:enc:";
const BY_QUORATE: &[u8] = b"secretbox:v1:quorate-1:";
/// How every object of the API's own kinds begins.
const PLAIN: &[u8] = b"k8s\0";
const NONCE: usize = 24;
const TAG: usize = 16;
const SAMPLE: usize = ENCRYPTED.len() + BY_QUORATE.len() + NONCE + TAG + PLAIN.len();

#[derive(Debug, Default, PartialEq)]
pub struct Ciphertexts {
    /// Under Quorate's key's name: those that the key opens, and the rest.
    pub opened: usize,
    pub locked: usize,
    /// Under the user's own configuration.
    pub others: usize,
}

/// `key` is in base64.
pub fn ciphertexts(snapshot: &Path, key: Option<&Secret>) -> io::Result<Ciphertexts> {
    let key = key.and_then(|key| BASE64_STANDARD.decode(key.expose()).ok()).unwrap_or_default();
    let (mut file, mut part, mut found) = (File::open(snapshot)?, Vec::new(), Ciphertexts::default());
    while file.by_ref().take(1 << 20).read_to_end(&mut part)? > 0 {
        for rest in part.windows(SAMPLE).filter_map(|window| window.strip_prefix(ENCRYPTED)) {
            match rest.strip_prefix(BY_QUORATE) {
                Some(sealed) if opens(&key, sealed) => found.opened += 1,
                Some(_) => found.locked += 1,
                None => found.others += 1,
            }
        }
        part.drain(..part.len().saturating_sub(SAMPLE - 1));
    }
    Ok(found)
}

/// NaCl's secretbox spends the first 32 bytes of the stream on the key of its tag.
fn opens(key: &[u8], sealed: &[u8]) -> bool {
    let Ok(mut stream) = XSalsa20::new_from_slices(key, &sealed[..NONCE]) else { return false };
    let mut start = [&[0; 32], &sealed[NONCE + TAG..]].concat();
    stream.apply_keystream(&mut start);
    start.ends_with(PLAIN)
}
