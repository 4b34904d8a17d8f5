//! Where CoreDNS forwards to. The Corefile is the operator's, but for the servers that `dns.upstreams` names.

use quorate_model::cluster::Settings;
use serde_json::{Value, json};

/// On the ConfigMap and the pods, once `dns.upstreams` has been written.
const ANNOTATION: &str = "quorate/upstreams";

const HOSTS_OWN: &str = "/etc/resolv.conf";

/// What `dns.upstreams` would be for this Corefile; `None` if its root zone does not forward.
pub fn upstreams_in(corefile: &str) -> Option<Vec<String>> {
    let (_, servers) = root_forward(corefile)?;
    Some(if servers == [HOSTS_OWN] { Vec::new() } else { servers.into_iter().map(str::to_owned).collect() })
}

pub(super) fn targets(settings: &Settings) -> String {
    let servers = settings.tuning.dns_upstreams.as_ref().filter(|servers| !servers.is_empty());
    servers.map_or_else(|| HOSTS_OWN.to_owned(), |servers| servers.join(" "))
}

pub(super) fn marked(settings: &Settings, mut object: Value) -> Value {
    if settings.tuning.dns_upstreams.is_some() {
        object["metadata"]["annotations"][ANNOTATION] = json!(targets(settings));
    }
    object
}

/// Puts the servers that a ConfigMap is marked with into its Corefile.
pub(super) fn enforce(config_map: &mut Value) {
    let targets = config_map["metadata"]["annotations"][ANNOTATION].as_str();
    if let (Some(targets), Some(corefile)) = (targets, config_map["data"]["Corefile"].as_str()) {
        config_map["data"]["Corefile"] = json!(forwarding_to(corefile, targets));
    }
}

/// The line by which the root zone forwards, and its servers. Other zones keep their own.
fn root_forward(corefile: &str) -> Option<(usize, Vec<&str>)> {
    let (mut depth, mut is_root) = (0_usize, false);
    for (index, line) in corefile.lines().enumerate() {
        let words: Vec<&str> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        if depth == 0 && !words.is_empty() {
            is_root = words.iter().any(|word| *word == "." || word.starts_with(".:"));
        }
        if let (1, true, ["forward", ".", servers @ ..]) = (depth, is_root, &words[..]) {
            return Some((index, servers.iter().copied().filter(|word| *word != "{").collect()));
        }
        let count = |brace: &str| words.iter().filter(|word| **word == brace).count();
        depth = (depth + count("{")).saturating_sub(count("}"));
    }
    None
}

fn forwarding_to(corefile: &str, targets: &str) -> String {
    let Some((place, _)) = root_forward(corefile).filter(|(_, servers)| servers.join(" ") != targets) else {
        return corefile.to_owned();
    };
    let line = |(index, line): (usize, &str)| {
        if index != place {
            return line.to_owned();
        }
        let indent = &line[..line.len() - line.trim_start().len()];
        let opens = line.split_whitespace().take_while(|word| !word.starts_with('#')).any(|word| word == "{");
        format!("{indent}forward . {targets}{}\n", if opens { " {" } else { "" })
    };
    corefile.split_inclusive('\n').enumerate().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_root_zones_servers_are_replaced() {
        let corefile = |servers: &str| {
            format!(
                "corp:53 {{\n  forward . 192.0.2.9\n}}\n.:53 {{\n  health {{\n    lameduck 5s\n  }}\n  \
                 # forward . 192.0.2.8\n  forward . {servers} {{\n    prefer_udp\n  }}\n}}\n"
            )
        };
        assert_eq!(forwarding_to(&corefile("/etc/resolv.conf"), "192.0.2.1 ::1"), corefile("192.0.2.1 ::1"));
        assert_eq!(forwarding_to("mine", "192.0.2.1"), "mine");
    }
}
