//! Calls about the files of a cluster that another tool made.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::Secret;
use crate::observed::Volume;

calls! {
    Fingerprint => BTreeMap<String, String>,
    ReadInherited => BTreeMap<String, Inherited>,
    WriteInherited => (),
    PointKubelet => String,
    TryServer => Option<String>,
}

/// In place of a digest.
pub const SOCKET: &str = "socket";

/// The SHA-256 of those of `paths` that are files, and of the files that these name in turn through `mounts`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub paths: BTreeSet<String>,
    pub mounts: Vec<Volume>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadInherited {
    pub paths: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    pub mode: u32,
    pub base64: Secret,
}

/// Leaves a file that exists.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteInherited {
    pub files: BTreeMap<String, Inherited>,
}

/// Changes the server in the kubelet's kubeconfig, which may hold a key, and marks the kubelet stale. Gives the old one.
#[derive(Debug, Serialize, Deserialize)]
pub struct PointKubelet {
    pub path: String,
    pub server: String,
}

/// Says why this is not a ready API server of the host's own cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct TryServer {
    pub server: String,
}
