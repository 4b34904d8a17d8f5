//! Makes, signs, stores and inspects keys and certificates.

mod credential;
mod encryption;
mod issue;
mod kubeconfig;
mod listing;
mod paths;
pub mod proof;
pub mod renewal;
mod rotation;
mod shared;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use quorate_core::certificate::Certificates;
use quorate_core::credential::{Authority, Issued};
use quorate_core::installation::{EtcdLayout, KeyPair};
use quorate_core::rpc::pki::{InspectKeys, KeyInspection, ReadSharedKeys, Sign};
use quorate_core::secret::Secret;
use quorate_shared::x509;

use crate::router::Router;
use crate::state::HostState;

const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

pub fn routes(router: &mut Router) {
    router.add_blocking(shared::found);
    router.add_blocking(shared::found_with);
    router.add_blocking(encryption::make_key);
    router.add_blocking(encryption::begin_change);
    router.add_blocking(shared::read_keys);
    router.add_blocking(shared::write_keys);
    router.add_blocking(inspect);
    router.add_blocking(listing::list);
    router.add_blocking(credential::make_key);
    router.add_blocking(sign);
    router.add_blocking(credential::install);
    router.add_blocking(kubeconfig::read_admin);
    router.add_blocking(kubeconfig::issue_for_user);
    router.add_blocking(rotation::make);
    router.add_blocking(rotation::read_journal);
    router.add_blocking(rotation::write_journal);
    router.add_blocking(rotation::write_authorities);
}

/// All those that the host has.
pub fn shared_keys(state: &HostState) -> Result<BTreeMap<String, Secret>> {
    shared::read_keys(state, ReadSharedKeys { names: shared::hashes(state)?.into_keys().collect() })
}

pub fn certificates(state: &HostState) -> Certificates {
    listing::list(state, Default::default()).unwrap_or_default()
}

fn inspect(state: &HostState, call: InspectKeys) -> Result<KeyInspection> {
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
    let member = crate::etcd::local::member(state).filter(|member| member.layout != EtcdLayout::Quorate)?;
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

fn sign(state: &HostState, call: Sign) -> Result<String> {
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
