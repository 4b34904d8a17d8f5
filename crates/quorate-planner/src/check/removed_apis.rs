//! Requests to APIs that a new release of Kubernetes no longer serves.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, Finding, NodeName, Version};

const METRIC: &str = "apiserver_requested_deprecated_apis{";

/// `metrics` are each API server's own. A warning, since a server remembers a request until it restarts.
pub fn findings(metrics: &BTreeMap<NodeName, String>, wanted: Version) -> Vec<Finding> {
    let mut asked: BTreeMap<(String, u32), BTreeSet<&NodeName>> = BTreeMap::new();
    for (host, text) in metrics {
        for api in text.lines().filter_map(requested).filter(|(_, removed)| *removed <= wanted.minor) {
            asked.entry(api).or_default().insert(host);
        }
    }
    let finding = |((api, removed), hosts): ((String, u32), BTreeSet<&NodeName>)| {
        let message = format!("some client has asked for {api}, which Kubernetes 1.{removed} no longer serves");
        let fix =
            "move that client to the API's newer version first; the audit log marks its requests `k8s.io/deprecated`";
        Code::ApiRemoved.warning(message, fix).on_all(hosts)
    };
    asked.into_iter().map(finding).collect()
}

fn requested(line: &str) -> Option<(String, u32)> {
    let labels = line.strip_prefix(METRIC)?.split('}').next()?;
    let label = |name: &str| {
        labels.split(',').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.trim_matches('"')))
    };
    let removed = label("removed_release")?.strip_prefix("1.")?.parse().ok()?;
    let parts = [label("group")?, label("version")?, label("resource")?];
    Some((parts.join("/").trim_start_matches('/').to_owned(), removed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_wanted_release_has_dropped_is_named() {
        let line = |group: &str, removed: &str| {
            format!(
                r#"{METRIC}group="{group}",removed_release="{removed}",resource="flowschemas",subresource="",version="v1beta3"}} 1"#
            )
        };
        let text = [line("flowcontrol.apiserver.k8s.io", "1.32"), line("later", "1.33"), line("", "")].join("\n");
        let found = findings(&[("n1".parse().unwrap(), text)].into(), Version::new(1, 32, 3));
        let messages: Vec<&str> = found.iter().map(|finding| finding.message.as_str()).collect();
        let named = "flowcontrol.apiserver.k8s.io/v1beta3/flowschemas";
        assert_eq!(messages, [format!("some client has asked for {named}, which Kubernetes 1.32 no longer serves")]);
    }
}
