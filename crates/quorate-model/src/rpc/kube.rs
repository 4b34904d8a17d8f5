//! Calls to the API server on the helper's own host, with its admin kubeconfig.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::calls;
use crate::base::StaticPod;

calls! {
    KubeRequest => KubeResponse [256 << 20],
    ProbeControlPlane => bool,
}

/// Fails only when no HTTP answer came.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KubeRequest {
    pub verb: Verb,
    /// With any query.
    pub path: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verb {
    Get,
    /// A list with only the objects' metadata.
    ListNames,
    /// Answers, with no body, at the first event of the watch that the path asks for, or at its end.
    AwaitEvent,
    /// Stores an object again as it is, and gives only its metadata.
    Rewrite,
    Create(Value),
    /// Server-side apply, forced, as the field manager `quorate`.
    Apply(Value),
    MergePatch(Value),
    Delete,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KubeResponse {
    pub status: u16,
    /// The seconds in its `Retry-After`.
    pub retry_after: Option<u64>,
    /// JSON without `managedFields`; a string if the answer was not JSON.
    pub body: Value,
}

/// Whether this host's own instance is ready: the API server's `/readyz`, the others' `/healthz`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProbeControlPlane {
    pub pod: StaticPod,
}
