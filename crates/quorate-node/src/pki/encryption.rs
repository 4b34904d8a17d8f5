//! The key that encrypts Secrets in etcd.

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quorate_model::base::{ENCRYPTION_CHANGE, ENCRYPTION_KEY, PKI_DIR, Secret};
use quorate_model::cluster::{encryption_config, encryption_key};
use quorate_model::rpc::{BeginEncryptionChange, MakeEncryptionKey};

use super::{PRIVATE, read, read_if_present};
use crate::sys::state::HostState;

pub(crate) fn make_key(state: &HostState, _: MakeEncryptionKey) -> Result<()> {
    let path = format!("{PKI_DIR}/{ENCRYPTION_KEY}");
    if read_if_present(state, &path)?.is_some() {
        return Ok(());
    }
    let mut key = [0; 32];
    aws_lc_rs::rand::fill(&mut key).ok().context("the system gives no random numbers")?;
    let config = encryption_config(&Secret::new(STANDARD.encode(key)), true);
    state.write_owned(&path, config.expose().as_bytes(), PRIVATE, None)
}

pub(crate) fn begin_change(state: &HostState, _: BeginEncryptionChange) -> Result<()> {
    let path = format!("{PKI_DIR}/{ENCRYPTION_KEY}");
    let config = Secret::new(read(state, &path)?);
    let key = encryption_key(&config).filter(|key| encryption_config(key, true) == config);
    // With a key that was added by hand, the derived file would not read every Secret.
    let key = key.with_context(|| format!("{path} is not as Quorate wrote it"))?;
    state.write_owned(ENCRYPTION_CHANGE, encryption_config(&key, false).expose().as_bytes(), PRIVATE, None)
}
