//! The key that encrypts Secrets in etcd.

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quorate_model::base::{ENCRYPTION_CHANGE, ENCRYPTION_KEY, PKI_DIR, Secret};
use quorate_model::cluster::{EncryptionKey, encryption_config, encryption_keys};
use quorate_model::rpc::{BeginEncryptionChange, MakeEncryptionKey};

use super::{PRIVATE, read, read_if_present};
use crate::sys::state::HostState;

pub(crate) fn make_key(state: &HostState, _: MakeEncryptionKey) -> Result<()> {
    let path = format!("{PKI_DIR}/{ENCRYPTION_KEY}");
    if read_if_present(state, &path)?.is_some() {
        return Ok(());
    }
    state.write_owned(&path, next_config(&[])?.expose().as_bytes(), PRIVATE, None)
}

/// A configuration with only a new key.
pub(super) fn next_config(earlier: &[EncryptionKey]) -> Result<Secret> {
    let mut key = [0; 32];
    aws_lc_rs::rand::fill(&mut key).ok().context("the system gives no random numbers")?;
    Ok(encryption_config(&[EncryptionKey::after(earlier, Secret::new(STANDARD.encode(key)))], true))
}

/// With a provider that was added by hand, a file that is derived from these would not read every Secret.
pub(super) fn keys(state: &HostState) -> Result<Vec<EncryptionKey>> {
    let path = format!("{PKI_DIR}/{ENCRYPTION_KEY}");
    let config = Secret::new(read(state, &path)?);
    Some(encryption_keys(&config))
        .filter(|keys| encryption_config(keys, true) == config)
        .with_context(|| format!("{path} is not as Quorate wrote it"))
}

pub(crate) fn begin_change(state: &HostState, _: BeginEncryptionChange) -> Result<()> {
    state.write_owned(ENCRYPTION_CHANGE, encryption_config(&keys(state)?, false).expose().as_bytes(), PRIVATE, None)
}
