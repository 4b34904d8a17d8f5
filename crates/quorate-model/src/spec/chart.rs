//! A Helm chart, published or at hand.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use crate::base::Secret;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Chart {
    Published(Published),
    /// A packaged chart, in base64.
    Archive(Secret),
    /// A chart's files by their relative paths, each in base64.
    Files(BTreeMap<String, Secret>),
}

impl Chart {
    pub fn archive(bytes: &[u8]) -> Self {
        Self::Archive(Secret::new(STANDARD.encode(bytes)))
    }

    pub fn files<B: AsRef<[u8]>>(files: impl IntoIterator<Item = (String, B)>) -> Self {
        Self::Files(files.into_iter().map(|(path, bytes)| (path, Secret::new(STANDARD.encode(bytes)))).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Published {
    /// The chart's name, or its `oci://` reference.
    pub reference: String,
    /// `None` for an OCI reference, and for a chart that only the artifacts directory has.
    pub repository: Option<String>,
    pub version: String,
}

impl Published {
    pub fn name(&self) -> &str {
        self.reference.rsplit('/').next().unwrap_or_default()
    }

    /// What `helm pull` may call it, in `charts/` of an artifacts directory. Some charts' versions have a `v`.
    pub fn file_names(&self) -> [String; 2] {
        ["", "v"].map(|mark| format!("{}-{mark}{}.tgz", self.name(), self.version.trim_start_matches('v')))
    }

    pub fn can_be_downloaded(&self) -> bool {
        self.repository.is_some() || self.reference.starts_with("oci://")
    }
}
