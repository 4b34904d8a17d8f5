//! Makes, signs, stores and inspects keys and certificates.

pub mod authority;
mod credential;
mod encryption;
mod issue;
mod kubeconfig;
mod listing;
mod shared;
#[cfg(test)]
mod tests;
mod x509;

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use quorate_core::credential::Authority;
use quorate_core::layout::PKI_DIR;
use quorate_core::rpc::pki::{InspectKeys, KeyInspection, Sign};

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
}

fn inspect(state: &HostState, call: InspectKeys) -> Result<KeyInspection> {
    let mut inspection = KeyInspection { shared: shared::hashes(state)?, ..KeyInspection::default() };
    for wanted in call.credentials {
        if let Some(issued) = credential::inspect(state, &wanted)? {
            inspection.issued.insert(wanted.name, issued);
        }
    }
    Ok(inspection)
}

fn sign(state: &HostState, call: Sign) -> Result<String> {
    let (certificate_path, key_path) = (authority_path(call.authority, "crt"), authority_path(call.authority, "key"));
    let key = x509::private_key(&read(state, &key_path)?).with_context(|| format!("cannot use {key_path}"))?;
    issue::leaf(&read(state, &certificate_path)?, &key, &call.profile, &call.public_key)
        .with_context(|| format!("cannot sign for {} with {certificate_path}", call.profile.common_name))
}

fn authority_path(authority: Authority, extension: &str) -> String {
    format!("{PKI_DIR}/{}.{extension}", authority.stem())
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
