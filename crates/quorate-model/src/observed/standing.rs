//! How the releases that Quorate installed stand, for those who have no cluster file to compare them with.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objects::{Metadata, Object};
use crate::cluster::addons::release::{DIGEST_LABEL, READY_LABEL, REVISION_LABEL};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Standing {
    pub name: String,
    pub namespace: String,
    /// Helm's word for its last revision, such as `deployed`, `failed` or `pending-upgrade`.
    pub status: String,
    /// That revision is deployed and, if Quorate made it, was seen to work.
    pub finished: bool,
}

impl Standing {
    /// Where the API lists their revisions.
    pub fn query() -> String {
        format!("/api/v1/secrets?labelSelector=owner%3Dhelm,{DIGEST_LABEL}")
    }

    pub fn of(revisions: &[Object]) -> Vec<Self> {
        let mut sorted = Vec::from_iter(revisions.iter().map(|secret| &secret.metadata));
        sorted.sort_by_key(|own| own.label("version").and_then(|number| number.parse::<u64>().ok()));
        let latest = BTreeMap::from_iter(sorted.into_iter().map(|own| ((own.label("name"), &own.namespace), own)));
        let standing = |own: &Metadata| {
            let is_marked = |label| own.label(label) == own.label("version");
            let [name, status] = ["name", "status"].map(|label| own.label(label).unwrap_or_default().to_owned());
            let finished = status == "deployed" && (is_marked(READY_LABEL) || !is_marked(REVISION_LABEL));
            Self { name, namespace: own.namespace.clone(), status, finished }
        };
        latest.into_values().map(standing).filter(|one| one.status != "uninstalled").collect()
    }

    /// What is the matter with one that is not finished.
    pub fn trouble(&self) -> &str {
        if self.status == "deployed" { "not seen to work" } else { &self.status }
    }
}
