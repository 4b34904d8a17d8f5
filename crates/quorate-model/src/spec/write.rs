//! Writes a spec as a person would: fields in their usual order, and nothing empty.

use serde_json::{Map, Value, json};

use super::fields::is_free_map;
use super::model::{API_VERSION, Spec, Ssh};
use super::typed::boolean;

/// Quorate's fields, in the order in which they are written within any section.
const ORDER: &str = "apiVersion name id roles kubernetes etcd dns containerd runc cni artifacts images proxy hostPolicy host key value effect \
    address advertise secondaryAddress provider ssh endpoint network apiServer controllerManager scheduler kubelet security certificates backups upgrade metrics addons groups \
    version domain user port identityFile jump nodes pods nodePrefix services plugin kubeProxy hosts";

const HEADER: &str = "# A Quorate cluster. `quorate plan` shows what would change, and `quorate apply` does it.\n\
    # A field that is left out takes its default when the cluster is built, and afterwards keeps what runs.\n";

/// What `init` says above a section, and the example that stands in for the section when it is not set.
const NOTES: [(&str, &str, &str); 8] = [
    ("kubernetes", "Versions change only when you change them here.", ""),
    ("artifacts", "Programs come from their upstream releases, or from a folder.", "artifacts: {directory: ./bundle}"),
    ("ssh", "How to log in, on top of ~/.ssh/config. Each host can have its own.", "ssh: {user: ops}"),
    (
        "endpoint",
        "Where people and programs outside reach the API: a free address as `virtualIp`, or your balancer as `host`.",
        "endpoint: {virtualIp: {address: 10.0.0.10}}",
    ),
    (
        "network",
        "Pod and service ranges must overlap no network that the hosts use. Choose them before the first apply.",
        "network: {pods: 10.244.0.0/16, services: 10.96.0.0/12}",
    ),
    (
        "apiServer",
        "Extra `args` and `env`. controllerManager, scheduler and etcd take them too.",
        "apiServer: {args: {event-ttl: 2h}}",
    ),
    ("kubelet", "`config` is laid over the KubeletConfiguration.", "kubelet: {config: {maxPods: 200}}"),
    ("hosts", "Roles are control-plane, etcd and worker. It takes three etcd hosts to survive the loss of one.", ""),
];

/// The structure of `cluster.yaml`, with each host's `ssh` written out in full on that host.
pub fn to_json(spec: &Spec) -> Value {
    let mut spread = Spec { ssh: Ssh::default(), ..spec.clone() };
    spread.hosts.iter_mut().for_each(|host| host.ssh = spec.ssh_for(host));
    tidy(&spread)
}

pub fn to_yaml(spec: &Spec, comments: bool) -> String {
    let Value::Object(mut sections) = tidy(spec) else { return String::new() };
    let mut out = String::new();
    if comments {
        out.push_str(HEADER);
        for (name, ..) in NOTES {
            sections.entry(name).or_insert(Value::Null);
        }
    }
    for (name, value) in ordered(&sections, false) {
        if name == "addons" {
            // Their order has a meaning, and a JSON map has lost it.
            let entries: String = spec.addons.0.iter().map(|(name, addon)| block(name, &json!(addon), true)).collect();
            out.push_str(&format!("addons:\n{}", indent(&entries)));
            continue;
        }
        match NOTES.iter().find(|(section, ..)| comments && section == name) {
            Some((_, _, "")) if value.is_null() => {}
            Some((_, note, example)) if value.is_null() => out.push_str(&format!("\n# {note}\n# {example}\n")),
            Some((_, note, _)) => out.push_str(&format!("\n# {note}\n{}", block(name, value, false))),
            None => out.push_str(&block(name, value, false)),
        }
    }
    out
}

pub(super) fn tidy(spec: &Spec) -> Value {
    let mut value = json!(spec);
    value["apiVersion"] = json!(API_VERSION);
    prune(&mut value);
    value
}

fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(fields) => fields.retain(|name, value| {
            if !is_free_map(name) {
                prune(value);
            }
            // `args: {}` clears the flags that run, which leaving it out does not.
            let says_something = name == "registries"
                || [
                    "args",
                    "env",
                    "files",
                    "filesFrom",
                    "labels",
                    "config",
                    "endpoint",
                    "sysctls",
                    "hooks",
                    "runtimes",
                ]
                .contains(&name.as_str());
            !value.is_null() && (says_something || *value != json!({}))
        }),
        _ => {}
    }
}

/// `free` is set below maps with the user's own keys, which stay in alphabetical order.
fn ordered(fields: &Map<String, Value>, free: bool) -> Vec<(&String, &Value)> {
    let mut fields: Vec<_> = fields.iter().collect();
    if !free {
        fields.sort_by_key(|(name, _)| ORDER.split(' ').position(|known| known == *name).unwrap_or(usize::MAX));
    }
    fields
}

/// `name: value`, ending in a newline.
fn block(name: &str, value: &Value, free: bool) -> String {
    let (key, free) = (scalar(name), free || is_free_map(name));
    let fields = |fields| ordered(fields, free).into_iter().map(|(name, value)| block(name, value, free)).collect();
    let body: String = match value {
        Value::Object(map) if !map.is_empty() => fields(map),
        Value::Array(items) if items.iter().any(Value::is_object) => items
            .iter()
            .map(|item| match item {
                Value::Object(map) if !map.is_empty() => format!("- {}", indent(&fields(map)).trim_start()),
                _ => format!("- {}\n", inline(item)),
            })
            .collect(),
        _ => return format!("{key}: {}\n", inline(value)),
    };
    format!("{key}:\n{}", indent(&body))
}

fn indent(lines: &str) -> String {
    lines.lines().flat_map(|line| ["  ", line, "\n"]).collect()
}

pub fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Array(items) => format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let pairs: Vec<_> = fields.iter().map(|(name, value)| [scalar(name), inline(value)].join(": ")).collect();
            format!("{{{}}}", pairs.join(", "))
        }
        other => other.to_string(),
    }
}

/// Quotes everything that some YAML reader could take for anything but this text.
fn scalar(text: &str) -> String {
    let is_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._/@-~".contains(&byte));
    let is_word = text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '/')
        && boolean(text).is_none()
        && !["null", "y", "n"].contains(&text.to_ascii_lowercase().as_str());
    let is_dotted = text.starts_with(|first: char| first.is_ascii_digit()) && text.matches('.').count() >= 2;
    if is_safe && (is_word || is_dotted || text.starts_with("./") || text.starts_with("~/")) {
        return text.to_owned();
    }
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        '\n' => "\\n".to_owned(),
        _ if character.is_alphanumeric() || (' '..='~').contains(&character) => character.to_string(),
        _ => format!("\\U{:08X}", u32::from(character)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
