//! Text that ends up in certificates, labels, URLs and command lines.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{Code, Finding, NodeName, Role, is_dns_name};
use quorate_model::cluster::settings::canonical_name;
use quorate_model::spec::{EndpointSpec, HostSpec, Origins, Spec, Ssh, Taint};
use serde_json::{Value, json};

use super::hosts::unusable_address;
use super::is_plain;

const WORD: &str = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// The fields of the cluster or of one host, and what was found in them.
struct Scope<'a> {
    origins: &'a Origins,
    host: Option<&'a NodeName>,
    findings: Vec<Finding>,
}

/// These are only ever written as whole files, JSON or TOML, or have rules of their own.
const FREE_TEXT: [&str; 11] = [
    "addons",
    "containerd.config",
    "containerd.runtimes",
    "files",
    "groups",
    "hooks",
    "kubeProxy",
    "kubelet",
    "security.audit.policy",
    "security.oidc.ca",
    "sysctls",
];

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut scope = Scope { origins, host: None, findings: Vec::new() };
    scope.cluster(spec);
    scope.ssh(&spec.ssh);
    if let Some(endpoint) = &spec.endpoint {
        scope.endpoint(endpoint);
    }
    scope.control_characters("", &json!(Spec { hosts: Vec::new(), ..spec.clone() }));
    for (name, group) in &spec.groups {
        scope.marks(&format!("groups.{name}."), &group.labels, &group.taints);
    }
    for host in &spec.hosts {
        scope.host = Some(&host.name);
        scope.ssh(&host.ssh);
        scope.node(host);
        scope.control_characters("ssh", &json!(host.ssh));
    }
    scope.findings
}

impl Scope<'_> {
    fn place(&self, path: &str) -> String {
        self.host.map_or_else(|| self.origins.describe(path), |host| self.origins.describe_host(host, path))
    }

    fn refuse(&mut self, code: Code, path: &str, fault: impl AsRef<str>, fix: impl Into<String>) {
        let message = format!("{} {}", self.place(path), fault.as_ref());
        self.findings.push(code.error(message, fix).on_all(self.host));
    }

    fn cluster(&mut self, spec: &Spec) {
        if !is_word(&spec.name) {
            let fault = format!("is {:?}, which cannot name a cluster", spec.name);
            self.refuse(Code::InvalidName, "name", fault, format!("use {WORD}"));
        }
        if let Some(domain) = spec.dns.domain.as_ref().filter(|domain| !is_domain(&canonical_name(domain))) {
            let fault = format!("is {domain:?}, which is not a DNS name");
            self.refuse(Code::InvalidName, "dns.domain", fault, "use a name such as cluster.local");
        }
        if spec.artifacts.directory.as_ref().is_some_and(|directory| directory.trim().is_empty()) {
            self.refuse(
                Code::InvalidArtifacts,
                "artifacts.directory",
                "is empty",
                "name a folder, or remove the field",
            );
        }
        if spec.artifacts.mirror.as_ref().is_some_and(|mirror| !is_base_url(mirror)) {
            let fix = "write it as https://HOST/PATH, without spaces, `?` or `#`";
            self.refuse(Code::InvalidArtifacts, "artifacts.mirror", "is not the URL of a folder", fix);
        }
        if spec.ssh.host.is_some() {
            self.refuse(
                Code::InvalidSsh,
                "ssh.host",
                "cannot be the same for all hosts",
                "move it to a host's own `ssh`",
            );
        }
    }

    fn endpoint(&mut self, endpoint: &EndpointSpec) {
        if let Some(written) = &endpoint.host {
            let host = canonical_name(written);
            if let Ok(address) = host.parse() {
                self.findings.extend(unusable_address(address, &self.place("endpoint.host")));
            } else if !is_domain(&host) {
                let fault = format!("is {written:?}, which is neither a DNS name nor an address");
                let fix = "write only the name or address, without https://; the port goes in `endpoint.port`";
                self.refuse(Code::InvalidEndpoint, "endpoint.host", fault, fix);
            }
        }
        if endpoint.port == Some(0) {
            self.refuse(Code::InvalidEndpoint, "endpoint.port", "is 0", "use a port from 1 to 65535, usually 6443");
        }
        for written in endpoint.extra_names.iter().flatten() {
            let name = canonical_name(written);
            if name.parse::<IpAddr>().is_err() && !is_domain(name.strip_prefix("*.").unwrap_or(&name)) {
                let fault = format!("has {written:?}, which is neither a DNS name nor an address");
                self.refuse(
                    Code::InvalidEndpoint,
                    "endpoint.extraNames",
                    fault,
                    "list names and addresses without ports",
                );
            }
        }
    }

    fn ssh(&mut self, ssh: &Ssh) {
        let values =
            [("host", &ssh.host), ("user", &ssh.user), ("jump", &ssh.jump), ("identityFile", &ssh.identity_file)];
        for (field, value) in values.into_iter().filter_map(|(field, value)| Some((field, value.as_ref()?))) {
            let (fault, fix) = if value.is_empty() {
                ("is empty", "give it a value, or remove it")
            } else if value.starts_with('-') {
                ("starts with '-', so ssh would take it for an option", "put ssh's options in `ssh.options`")
            } else if value.trim() != value || (matches!(field, "host" | "jump") && value.contains(' ')) {
                ("has a stray space", "remove the space")
            } else if field == "host" && value.matches(':').count() == 1 {
                ("has a port in it", "put the port in `ssh.port`")
            } else {
                continue;
            };
            self.refuse(Code::InvalidSsh, &format!("ssh.{field}"), fault, fix);
        }
        if ssh.port == Some(0) {
            self.refuse(Code::InvalidSsh, "ssh.port", "is 0", "use a port from 1 to 65535, usually 22");
        }
        for (name, value) in &ssh.options {
            let is_keyword = !name.is_empty() && is_plain(name, "");
            if !is_keyword || value.trim().is_empty() {
                let fix = "write a keyword of ssh_config and its value, as in `ConnectTimeout: 10`";
                self.refuse(Code::InvalidSsh, &format!("ssh.options.{name}"), "is not an option with a value", fix);
            }
        }
    }

    /// Origins reach a host's single labels, but only a group's `labels` as a whole.
    fn marks(&mut self, group: &str, labels: &Option<BTreeMap<String, String>>, taints: &Option<Vec<Taint>>) {
        let fix = format!("use {WORD}; a key may start with a lower-case DNS name and '/'");
        for (key, value) in labels.iter().flatten() {
            if let Some(fault) = pair_fault(key, value) {
                let path = if group.is_empty() { format!("labels.{key}") } else { format!("{group}labels") };
                self.refuse(Code::InvalidLabel, &path, fault, &fix);
            }
        }
        let mut seen = BTreeSet::new();
        for taint in taints.iter().flatten() {
            if let Some(fault) = pair_fault(&taint.key, taint.value.as_deref().unwrap_or_default()) {
                self.refuse(Code::InvalidTaint, &format!("{group}taints"), fault, &fix);
            } else if !seen.insert((&taint.key, taint.effect)) {
                let fault = format!("has {}:{:?} twice", taint.key, taint.effect);
                self.refuse(
                    Code::InvalidTaint,
                    &format!("{group}taints"),
                    fault,
                    "keep one taint for each key and effect",
                );
            }
        }
    }

    fn node(&mut self, host: &HostSpec) {
        self.marks("", &host.labels, &host.taints);
        let labelled = host.labels.as_ref().is_some_and(|labels| !labels.is_empty());
        if host.roles == [Role::Etcd].into()
            && (labelled || host.taints.as_ref().is_some_and(|taints| !taints.is_empty()))
        {
            let place = self.place(if labelled { "labels" } else { "taints" });
            let message = format!("{place} has no effect: {} runs only etcd, and is not a Node", host.name);
            self.findings.push(Code::NotANode.warning(message, "remove it, or add a role").on(&host.name));
        }
    }

    /// A line break in a value could start a new line in a unit, an environment file or ssh's configuration.
    fn control_characters(&mut self, path: &str, value: &Value) {
        // Flags and variables are quoted wherever they are written.
        let is_quoted = matches!(path.split('.').nth(1), Some("args" | "env"));
        let is_refused = |letter: char| letter.is_control() && !(is_quoted && matches!(letter, '\n' | '\t'));
        let has_control = |value: &Value| value.as_str().is_some_and(|text| text.contains(is_refused));
        match value {
            _ if FREE_TEXT.contains(&path) || path.matches('.').count() == 1 && path.ends_with(".files") => {}
            Value::Object(fields) => {
                for (name, value) in fields {
                    self.control_characters(format!("{path}.{name}").trim_start_matches('.'), value);
                }
            }
            _ if has_control(value) => {
                let fix = "write the value on one line; after `|` or `>`, add `-` to drop the last line break";
                self.refuse(Code::ControlCharacter, path, "has a line break, tab or other control character", fix);
            }
            _ => {}
        }
    }
}

fn pair_fault(key: &str, value: &str) -> Option<String> {
    let is_key = match key.split_once('/') {
        Some((prefix, name)) => is_dns_name(prefix) && prefix == prefix.to_ascii_lowercase() && is_word(name),
        None => is_word(key),
    };
    if !is_key {
        return Some(format!("has the key {key:?}, which Kubernetes refuses"));
    }
    (!value.is_empty() && !is_word(value)).then(|| format!("has the value {value:?}, which Kubernetes refuses"))
}

fn is_word(text: &str) -> bool {
    let is_end = |character: char| character.is_ascii_alphanumeric();
    text.len() <= 63 && text.starts_with(is_end) && text.ends_with(is_end) && is_plain(text, "-_.")
}

/// A name of digits and dots is a mistyped address.
fn is_domain(text: &str) -> bool {
    is_dns_name(text) && !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

fn is_base_url(text: &str) -> bool {
    let rest = text.strip_prefix("https://").or(text.strip_prefix("http://"));
    rest.is_some_and(|rest| !rest.is_empty() && !rest.starts_with('/') && !rest.contains([' ', '?', '#']))
}
