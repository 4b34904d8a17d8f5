//! Calls that pass the [epoch](crate::stored::epoch) on. They need no lock, since the daemons do the same at any time.

use serde::{Deserialize, Serialize};

use super::calls;
use crate::stored::{Epoch, Heard, Signed};

calls! {
    ReadEpoch => Option<Heard>,
    SignEpoch => Vec<String>,
    VerifyEpoch => bool,
    TellEpoch => (),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadEpoch;

/// Gives a proof from each CA whose key the host has.
#[derive(Debug, Serialize, Deserialize)]
pub struct SignEpoch(pub Epoch);

/// Whether it is of the host's cluster, with a proof from a CA that the host knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct VerifyEpoch(pub Signed);

/// A host that it drops stops its etcd.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TellEpoch {
    pub signed: Signed,
    /// The host's member has joined since the epoch was raised.
    pub is_member: bool,
}
