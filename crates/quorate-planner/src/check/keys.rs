//! Whether the hosts agree on the shared keys.

use quorate_model::base::{Code, Finding, NodeName, PKI_DIR, list, shared_key_names};
use quorate_model::observed::Contents;

use crate::resolve::group::grouped;

pub fn findings(contents: &Contents) -> Vec<Finding> {
    if let Some(unfinished) = super::rotation::unfinished(contents) {
        return vec![unfinished];
    }
    let disagreement = |key: &str| {
        let digests = contents.hosts.iter().filter_map(|(name, host)| Some((host.keys.shared.get(key)?, name)));
        let mut groups: Vec<Vec<&NodeName>> = grouped(digests).into_values().collect();
        groups.sort_by_key(Vec::len);
        let message = format!("{PKI_DIR}/{key} is not the same on all hosts");
        let finding =
            Code::KeysDiffer.error(message, "delete the wrong copy; `quorate apply` puts the right one there");
        let lines = groups.iter().map(|hosts| format!("one version on {}", list(hosts)));
        (groups.len() > 1).then(|| finding.on_all(groups.iter().flatten().copied()).details(lines))
    };
    shared_key_names().filter_map(disagreement).collect()
}
