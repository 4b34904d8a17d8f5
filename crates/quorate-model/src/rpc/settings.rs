//! Calls that a change of settings needs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calls;
use super::pki::FoundCluster;
use crate::base::{Secret, StaticPod};
use crate::stored::Restoring;

calls! {
    FoundWithAuthorities => (),
    MakeEncryptionKey => (),
    BeginEncryptionChange => (),
    MarkPod => (),
}

/// As [`AdoptedHost`], with these of the shared keys in place of new ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct FoundWithAuthorities {
    pub found: FoundCluster,
    pub keys: BTreeMap<String, Secret>,
    /// Recorded with the identity, so that no other command takes the founding for its own.
    pub restoring: Option<Restoring>,
}

/// Makes [`crate::base::layout::ENCRYPTION_KEY`], unless the host has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct MakeEncryptionKey;

/// Writes [`crate::base::layout::ENCRYPTION_CHANGE`] with the host's key.
#[derive(Debug, Serialize, Deserialize)]
pub struct BeginEncryptionChange;

/// Records whether the pod may be running with other files than the host has.
#[derive(Debug, Serialize, Deserialize)]
pub struct MarkPod {
    pub pod: StaticPod,
    pub stale: bool,
}
