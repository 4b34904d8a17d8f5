//! A CA's word for a statement: a certificate that has the statement's digest for its subject, and a key that nobody keeps.

use anyhow::Result;
use quorate_model::base::{Authority, Profile, Span};
use quorate_model::rpc::Sign;
use quorate_shared::x509;

use super::{paths, read};
use crate::sys::state::HostState;

pub fn make(state: &HostState, authority: Authority, profile: &Profile) -> Result<String> {
    let public_key = rcgen::KeyPair::generate()?.public_key_pem();
    super::sign(state, Sign { authority, profile: profile.clone(), public_key, lifetime: Span::minutes(1) })
}

/// The dates do not count: a host may have been off for any time.
pub fn subject(state: &HostState, authority: Authority, proof: &str) -> Result<String> {
    Ok(x509::signed_by(proof, &read(state, &paths::authority(state, authority).certificate)?)?.0.profile.common_name)
}
