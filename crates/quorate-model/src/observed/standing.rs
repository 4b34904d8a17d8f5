//! How the releases that Quorate installed stand, for those who have no cluster file to compare them with.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::addons::release::{DIGEST_LABEL, READY_LABEL, REVISION_LABEL};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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

    pub fn of(revisions: &[Value]) -> Vec<Self> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut sorted: Vec<&Value> = revisions.iter().map(|secret| &secret["metadata"]).collect();
        sorted.sort_by_key(|metadata| text(&metadata["labels"]["version"]).parse::<u64>().ok());
        let latest: BTreeMap<_, _> = (sorted.into_iter())
            .map(|metadata| ((text(&metadata["labels"]["name"]), text(&metadata["namespace"])), &metadata["labels"]))
            .collect();
        let standing = |((name, namespace), labels): ((String, String), &Value)| {
            let is_marked = |label: &str| labels[label] == labels["version"];
            let is_proved = is_marked(READY_LABEL) || !is_marked(REVISION_LABEL);
            let status = text(&labels["status"]);
            Self { name, namespace, finished: status == "deployed" && is_proved, status }
        };
        latest.into_iter().map(standing).filter(|one| one.status != "uninstalled").collect()
    }

    /// What is the matter with one that is not finished.
    pub fn trouble(&self) -> &str {
        if self.status == "deployed" { "not seen to work" } else { &self.status }
    }
}
