//! The flags and variables that the user lays over Quorate's own. Their values may be secret, and are never shown.

use std::collections::BTreeMap;

use crate::finding::Finding;
use crate::spec::{Component, Origins, Spec};

type Texts = BTreeMap<String, String>;

pub struct Section<'a> {
    pub name: &'static str,
    pub args: Option<&'a Texts>,
    pub env: Option<&'a Texts>,
    pub files: Option<&'a Texts>,
}

pub fn sections(spec: &Spec) -> [Section<'_>; 4] {
    fn section<'a>(name: &'static str, Component { args, env, files }: &'a Component) -> Section<'a> {
        Section { name, args: args.as_ref(), env: env.as_ref(), files: files.as_ref() }
    }
    let etcd = &spec.etcd;
    [
        section("apiServer", &spec.api_server),
        section("controllerManager", &spec.controller_manager),
        section("scheduler", &spec.scheduler),
        Section { name: "etcd", args: etcd.args.as_ref(), env: etcd.env.as_ref(), files: etcd.files.as_ref() },
    ]
}

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for section in sections(spec) {
        for (flag, value) in section.args.into_iter().flatten() {
            let place = origins.describe(&format!("{}.args.{flag}", section.name));
            findings.extend(invalid_flag(flag, &place).or_else(|| reserved(section.name, flag, value, &place)));
            findings.extend(unmounted(section.name, flag, value, &place));
        }
        for (variable, value) in section.env.into_iter().flatten() {
            let place = origins.describe(&format!("{}.env.{variable}", section.name));
            findings.extend(
                invalid_variable(variable, &place).or_else(|| etcd_variable(&section, variable, value, &place)),
            );
        }
    }
    findings.extend(etcd_timeouts(spec, origins));
    for field in spec.kubelet.config.iter().flat_map(|config| config.keys()) {
        findings.extend(reserved("kubelet", field, "", &origins.describe(&format!("kubelet.config.{field}"))));
    }
    findings
}

fn etcd_timeouts(spec: &Spec, origins: &Origins) -> Option<Finding> {
    let milliseconds = |flag: &str, default: u64| {
        let variable = format!("ETCD_{}", flag.to_ascii_uppercase().replace('-', "_"));
        let written =
            spec.etcd.args.as_ref().and_then(|args| args.get(flag)).or_else(|| spec.etcd.env.as_ref()?.get(&variable));
        written.map_or(Some(default), |text| text.parse().ok())
    };
    let (least, election) =
        (milliseconds("heartbeat-interval", 100)?.saturating_mul(5), milliseconds("election-timeout", 1000)?);
    let [timeout, heartbeat] =
        ["election-timeout", "heartbeat-interval"].map(|flag| origins.describe(&format!("etcd.args.{flag}")));
    let message = format!("etcd does not start unless {timeout} is five times {heartbeat}");
    (election < least)
        .then(|| Finding::error("invalid-flag", message, format!("set the election timeout to at least {least}")))
}

fn invalid_flag(flag: &str, place: &str) -> Option<Finding> {
    let is_valid = flag.starts_with(|first: char| first.is_ascii_alphabetic())
        && flag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let fix = "write `name: value`, as in `event-ttl: 2h`, without `=`";
    (!is_valid).then(|| Finding::error("invalid-flag", format!("{place} is not the name of a flag"), fix))
}

/// A pod sees only the host's certificate folders. Anything else is missing, or is written into the container and lost.
fn unmounted(section: &str, flag: &str, value: &str, place: &str) -> Option<Finding> {
    const MOUNTED: [&str; 3] = ["/etc/kubernetes/pki/", "/etc/ssl/certs/", "/dev/"];
    let names_file = ["file", "path", "config", "dir", "key", "certificate"].iter().any(|end| flag.ends_with(end));
    let is_seen =
        section == "etcd" || (section != "scheduler" && MOUNTED.iter().any(|folder| value.starts_with(folder)));
    let fix = "the API server and controller manager can read files that you put in /etc/kubernetes/pki on every control plane; \
               for the audit log, use `-`";
    (names_file && value.starts_with('/') && !is_seen)
        .then(|| Finding::error("path-not-mounted", format!("{place} names a path that the pod cannot see"), fix))
}

fn invalid_variable(variable: &str, place: &str) -> Option<Finding> {
    let is_valid = variable.starts_with(|first: char| !first.is_ascii_digit())
        && variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let fix = "use letters, digits and '_', and start with no digit";
    (!is_valid).then(|| Finding::error("invalid-env", format!("{place} is not the name of a variable"), fix))
}

/// etcd reads each of its flags from a variable too.
fn etcd_variable(section: &Section, variable: &str, value: &str, place: &str) -> Option<Finding> {
    let flag =
        variable.strip_prefix("ETCD_").filter(|_| section.name == "etcd")?.to_ascii_lowercase().replace('_', "-");
    reserved(section.name, &flag, value, place).or_else(|| {
        section.args?.contains_key(&flag).then(|| {
            Finding::error("invalid-env", format!("{place} sets the same as `etcd.args.{flag}`"), "keep only one")
        })
    })
}

/// Flags that Quorate must set itself, because other hosts, certificates or the safety of etcd depend on them.
fn reserved(section: &str, flag: &str, value: &str, place: &str) -> Option<Finding> {
    const MEMBERSHIP: (&str, &str) = ("could split etcd or lose its data", "Quorate adds and starts the members");
    const ADDRESSES: (&str, &str) =
        ("would give every host the same address", "set each host's `address` or `advertise`");
    const DERIVED: &str = "would override what Quorate derives from the rest of the file";
    let flag = flag.replace('_', "-");
    let (harm, instead) = match (section, flag.as_str()) {
        ("etcd", "force-new-cluster" | "name" | "data-dir" | "wal-dir" | "config-file") => MEMBERSHIP,
        ("etcd", flag) if flag.starts_with("initial-cluster") || flag.starts_with("discovery") => MEMBERSHIP,
        ("etcd", "listen-peer-urls" | "listen-client-urls" | "listen-client-http-urls")
        | ("etcd", "initial-advertise-peer-urls" | "advertise-client-urls")
        | ("apiServer", "advertise-address") => ADDRESSES,
        ("apiServer", "bind-address") if !["0.0.0.0", "::"].contains(&value) => ADDRESSES,
        ("apiServer", "etcd-servers") => (DERIVED, "the API servers use the hosts with the etcd role"),
        ("apiServer", "secure-port") => {
            (DERIVED, "API servers listen on 6443, and `endpoint.port` is a balancer's port")
        }
        ("apiServer" | "controllerManager", "service-cluster-ip-range") => (DERIVED, "set `network.services`"),
        ("controllerManager", "cluster-cidr") | ("kubelet", "podCIDR") => (DERIVED, "set `network.pods`"),
        ("controllerManager", "node-cidr-mask-size" | "node-cidr-mask-size-ipv4" | "node-cidr-mask-size-ipv6") => {
            (DERIVED, "set `network.nodePrefix`")
        }
        ("controllerManager" | "scheduler", "master" | "kubeconfig") => (DERIVED, "each talks to its own API server"),
        ("kubelet", "staticPodPath") => {
            ("would stop the control plane", "put static pods in /etc/kubernetes/manifests")
        }
        _ => return None,
    };
    Some(Finding::error("reserved-flag", format!("{place} {harm}"), format!("remove it; {instead}")))
}
