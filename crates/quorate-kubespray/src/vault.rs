//! Ansible Vault, formats 1.1 and 1.2: PBKDF2-SHA256, AES-256-CTR and HMAC-SHA256.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::OnceLock;

use aws_lc_rs::cipher::{AES_256, DecryptingKey, DecryptionContext, UnboundCipherKey};
use aws_lc_rs::{hmac, pbkdf2};
use quorate_model::base::Secret;

use crate::error::{Place, Result};
use crate::text;
use crate::value::Source;

const HEADER: &str = "$ANSIBLE_VAULT;";
const ROUNDS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();

/// Gives the vault password, or `None` if there is no way to get one. It is called at most once, and only when
/// something has to be decrypted.
pub type AskPassword = Box<dyn Fn() -> Result<Option<Secret>> + Send + Sync>;

pub struct Vault {
    ask: AskPassword,
    password: OnceLock<Result<Option<Secret>>>,
}

impl Vault {
    pub fn new(ask: AskPassword) -> Self {
        Self { ask, password: OnceLock::new() }
    }

    /// A file's text, decrypted if it is encrypted as a whole.
    pub fn read(&self, path: &Path) -> Result<(String, Source)> {
        let (text, place) = (text::read(path)?, Place::file(path.display()));
        let encrypted = text.trim_start().starts_with(HEADER);
        let text = if encrypted { text::decode(&self.decrypt(&text, &place)?, &place)? } else { text };
        Ok((text, Source { place, encrypted }))
    }

    pub fn decrypt(&self, envelope: &str, place: &Place) -> Result<Vec<u8>> {
        let damaged = || {
            place.error(
                "the encrypted text is damaged, or is not Vault 1.1 or 1.2",
                "encrypt it again with ansible-vault",
            )
        };
        let [salt, tag, mut data] = open(envelope).ok_or_else(damaged)?;
        let password = self.password.get_or_init(&self.ask).clone()?.ok_or_else(|| {
            let fix = "pass --vault-password-file FILE, set ANSIBLE_VAULT_PASSWORD_FILE, or run on a terminal";
            place.error("this is encrypted with Ansible Vault, and there is no password", fix)
        })?;
        let mut derived = [0; 80];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, &salt, password.expose().as_bytes(), &mut derived);
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, &derived[32..64]), &data, &tag).map_err(|_| {
            place.error("the vault password does not open this", "give the password that it was encrypted with")
        })?;
        let key =
            UnboundCipherKey::new(&AES_256, &derived[..32]).and_then(DecryptingKey::ctr).map_err(|_| damaged())?;
        let counter = DecryptionContext::Iv128(derived[64..].try_into().map_err(|_| damaged())?);
        key.decrypt(&mut data, counter).map_err(|_| damaged())?;
        let padding = data.last().map(|&count| usize::from(count)).filter(|count| (1..=16).contains(count));
        data.truncate(padding.and_then(|count| data.len().checked_sub(count)).ok_or_else(damaged)?);
        Ok(data)
    }
}

/// The salt, the authentication tag and the ciphertext.
fn open(envelope: &str) -> Option<[Vec<u8>; 3]> {
    let mut words = envelope.split_whitespace();
    let header: Vec<&str> = words.next()?.strip_prefix(HEADER)?.split(';').collect();
    let ["1.1" | "1.2", "AES256", ..] = header[..] else { return None };
    let body = hex::decode(words.collect::<String>()).ok()?;
    let parts: Option<Vec<_>> = body.split(|&byte| byte == b'\n').map(|part| hex::decode(part).ok()).collect();
    parts?.try_into().ok()
}
