//! Calls about keys. A leaf's key is made on its host and never leaves it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::{Authority, Credential, Profile, Secret, Service, Span};
use crate::observed::KeyInspection;
use crate::stored::{Claim, Founders};

calls! {
    FoundCluster => (),
    ReadSharedKeys => BTreeMap<String, Secret>,
    WriteSharedKeys => (),
    InspectKeys => KeyInspection,
    MakeKey => String,
    MakeNextKeys => (),
    Sign => String,
    InstallCredential => (),
    ReadAdminConfig => Secret,
}

/// The founding's commit point: makes the shared keys, stores them with the identity and first members in one atomic
/// write of the record, then writes them out. With a record already there, it only finishes writing them out.
#[derive(Debug, Serialize, Deserialize)]
pub struct FoundCluster {
    pub claim: Claim,
    pub founders: Founders,
}

/// Takes names from [`crate::base::layout::SHARED_KEYS`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadSharedKeys {
    pub names: BTreeSet<String>,
}

/// Refuses to replace a file that differs.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteSharedKeys {
    pub keys: BTreeMap<String, Secret>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InspectKeys {
    pub credentials: Vec<Credential>,
}

/// Gives the public key, as PEM, for a credential. A pair that has a key keeps it, so that one rename renews it.
#[derive(Debug, Serialize, Deserialize)]
pub struct MakeKey {
    pub credential: Credential,
}

/// Gives each pair a new key, which waits beside the old one for its certificate.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MakeNextKeys(pub Vec<Credential>);

/// Signs a leaf on a host that has the authority's key. Gives PEM.
#[derive(Debug, Serialize, Deserialize)]
pub struct Sign {
    pub authority: Authority,
    pub profile: Profile,
    pub public_key: String,
    pub lifetime: Span,
}

/// Stores a certificate with the key from [`MakeKey`].
#[derive(Debug, Serialize, Deserialize)]
pub struct InstallCredential {
    pub credential: Credential,
    pub certificate: String,
    /// The service that must restart to see it.
    pub stale: Option<Service>,
}

/// The host's `admin.conf`, with the given server, and its cluster, user and context named after the cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadAdminConfig {
    pub server: String,
    pub cluster_name: String,
}
