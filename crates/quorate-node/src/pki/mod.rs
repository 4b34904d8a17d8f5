//! Makes, signs, stores and inspects keys and certificates.

pub(crate) mod credential;
pub(crate) mod encryption;
mod issue;
pub(crate) mod kubeconfig;
pub(crate) mod listing;
mod paths;
pub mod proof;
pub mod renewal;
pub(crate) mod rotation;
pub(crate) mod shared;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use quorate_model::base::{Authority, Issued, Secret};
use quorate_model::cluster::EtcdLayout;
use quorate_model::observed::{Certificates, KeyInspection, KeyPair};
use quorate_model::rpc::{InspectKeys, ReadSharedKeys, Sign};
use quorate_shared::x509;

use crate::sys::installed;
use crate::sys::state::HostState;

const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

/// All those that the host has.
pub fn shared_keys(state: &HostState) -> Result<BTreeMap<String, Secret>> {
    shared::read_keys(state, ReadSharedKeys { names: shared::hashes(state)?.into_keys().collect() })
}

pub fn certificates(state: &HostState) -> Certificates {
    listing::list(state, Default::default()).unwrap_or_default()
}

pub(crate) fn inspect(state: &HostState, call: InspectKeys) -> Result<KeyInspection> {
    let mut inspection = KeyInspection { shared: shared::hashes(state)?, ..KeyInspection::default() };
    for wanted in call.credentials {
        if let Some(issued) = credential::inspect(state, &wanted)? {
            inspection.issued.insert(wanted.name, issued);
        }
    }
    for authority in [Authority::Cluster, Authority::FrontProxy, Authority::Etcd] {
        let files = paths::authority(state, authority);
        if let Some(fault) = state.path(&files.certificate).exists().then(|| signing_key(state, &files).err()).flatten()
        {
            inspection.cannot_sign.insert(authority, format!("{fault:#}"));
        }
    }
    Ok(KeyInspection { etcd_peer: etcd_peer(state), ..inspection })
}

fn etcd_peer(state: &HostState) -> Option<Issued> {
    let member = installed::member(state).filter(|member| member.layout != EtcdLayout::Quorate)?;
    let (pair, text) = (member.peer?, |path: &str| read(state, path).ok());
    x509::verify(&text(&pair.certificate)?, &text(&pair.key)?, &text(&member.peer_ca?)?).ok()
}

/// The authority's certificates, and its key if that belongs to one of them.
fn signing_key(state: &HostState, files: &KeyPair) -> Result<(String, rcgen::KeyPair)> {
    let key = x509::private_key(&read(state, &files.key)?).with_context(|| format!("cannot use {}", files.key))?;
    let certificates = read(state, &files.certificate)?;
    issue::signing_chain(&certificates, &key).with_context(|| format!("cannot sign with {}", files.certificate))?;
    Ok((certificates, key))
}

pub(crate) fn sign(state: &HostState, call: Sign) -> Result<String> {
    let files = paths::authority(state, call.authority);
    let (certificates, key) = signing_key(state, &files)?;
    issue::leaf(&certificates, &key, &call.profile, &call.public_key, call.lifetime)
        .with_context(|| format!("cannot sign for {} with {}", call.profile.common_name, files.certificate))
}

fn read(state: &HostState, path: &str) -> Result<String> {
    read_if_present(state, path)?.with_context(|| format!("{path} is missing"))
}

/// A damaged file is still read, so that it counts as unusable and is replaced.
fn read_if_present(state: &HostState, path: &str) -> Result<Option<String>> {
    match fs::read(state.path(path)) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {path}")),
    }
}
