//! The certificates that a host has, whoever made them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Certificates {
    /// In the order of their paths.
    pub found: Vec<Certificate>,
    /// Files that should hold a certificate, and hold none that can be read.
    pub damaged: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Certificate {
    /// Its own file, or the kubeconfig that holds it.
    pub path: String,
    pub in_kubeconfig: bool,
    /// As in `O=system:nodes, CN=system:node:n1`.
    pub subject: String,
    pub issuer: String,
    pub is_authority: bool,
    /// The DNS names and addresses that it is valid for.
    pub names: BTreeSet<String>,
    /// Seconds since 1970.
    pub not_before: i64,
    pub not_after: i64,
    /// The SHA-256 of its public key, which a renewed authority keeps.
    pub public_key: String,
    /// Whether the key that is kept with it is its own; `None` without a key.
    pub key_matches: Option<bool>,
    /// The path of the authority on this host whose signature it bears.
    pub signed_by: Option<String>,
}

impl Certificate {
    /// Whether a client that dials this name or address accepts it.
    pub fn is_valid_for(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        let wildcard = name.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        self.names.contains(&name) || wildcard.is_some_and(|wildcard| self.names.contains(&wildcard))
    }
}
