//! Calls that run Helm on a control plane, against its own API server. Those that change something need the lock.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::calls;
use crate::secret::Secret;

calls! {
    InstallRelease => HelmOutcome,
    UninstallRelease => HelmOutcome,
    RenderRelease => Result<Secret, Secret>,
}

/// Installs or upgrades a release, and waits for nothing but the chart's own hooks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstallRelease {
    pub name: String,
    pub namespace: String,
    pub chart: Chart,
    /// As JSON. Helm reads them from its standard input.
    pub values: Secret,
    pub labels: BTreeMap<String, String>,
    /// For reaching a repository through a proxy.
    pub env: BTreeMap<String, Secret>,
    /// The chart's server, if the cluster's registries list it.
    pub server: Option<crate::registry::Source>,
}

/// The manifest that this would install, or Helm's error. It changes nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RenderRelease(pub InstallRelease);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UninstallRelease {
    pub name: String,
    pub namespace: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HelmOutcome {
    Done,
    /// Helm's own words, which may quote values.
    Failed(Secret),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Chart {
    Published(Published),
    /// A packaged chart, in base64.
    Archive(Secret),
    /// A chart's files by their relative paths, each in base64.
    Files(BTreeMap<String, Secret>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Published {
    /// The chart's name, or its `oci://` reference.
    pub reference: String,
    /// `None` for an OCI reference, and for a chart that only the artifacts directory has.
    pub repository: Option<String>,
    pub version: String,
}

impl Chart {
    pub fn archive(bytes: &[u8]) -> Self {
        Self::Archive(Secret::new(STANDARD.encode(bytes)))
    }

    pub fn files<B: AsRef<[u8]>>(files: impl IntoIterator<Item = (String, B)>) -> Self {
        Self::Files(files.into_iter().map(|(path, bytes)| (path, Secret::new(STANDARD.encode(bytes)))).collect())
    }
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
