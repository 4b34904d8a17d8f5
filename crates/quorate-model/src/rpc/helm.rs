//! Calls that run Helm on a control plane, against its own API server. Those that change something need the lock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::Secret;
use crate::cluster::Source;
use crate::cluster::addons::release::{DIGEST_LABEL, REVISION_LABEL, Release, VALUES_LABEL};
use crate::spec::chart::Chart;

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
    pub server: Option<Source>,
    pub takes_over: bool,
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

impl Release {
    /// The call that makes `revision` of this release. `chart` is its own, or an archive of it.
    pub fn request(&self, chart: Chart, revision: u64) -> InstallRelease {
        let labels =
            [(DIGEST_LABEL, self.digest()), (VALUES_LABEL, self.own_digest()), (REVISION_LABEL, revision.to_string())];
        InstallRelease {
            name: self.name.clone(),
            namespace: self.namespace.clone(),
            chart,
            values: Secret::new(self.all_values().to_string()),
            labels: labels.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            env: BTreeMap::new(),
            server: None,
            takes_over: self.takes_over,
        }
    }
}
