//! Components' files, the `security` section, groups of hosts, etcd's limits, kube-proxy and DNS upstreams.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use quorate_model::base::layout::*;
use quorate_model::base::{Code, Finding, list};
use quorate_model::cluster::{ENCRYPTION_FLAG, Settings, tuning};
use quorate_model::spec::{Origins, Spec};
use serde_json::{Value, json};

use super::flags::sections;
use super::is_plain;

/// The most that one of `files`, a policy or a CA may hold.
pub const MAX_FILE_BYTES: usize = 512 << 10;

/// Where a file would do harm, be lost at a reboot, or meet one of Quorate's own.
const SYSTEM_FOLDERS: [&str; 14] = [
    "/dev",
    "/proc",
    "/run",
    "/sys",
    "/etc/cni",
    "/etc/containerd",
    "/etc/quorate",
    "/etc/systemd",
    "/var/lib/containerd",
    BIN_DIR,
    KUBELET_DIR,
    MANIFEST_DIR,
    STATE_DIR,
    AUDIT_DIR,
];

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = files(spec, origins);
    findings.extend(groups(spec, origins));
    let mut refuse = |path: &str, fault: &str, fix: &str| {
        findings.push(Code::InvalidSetting.error(format!("{} {fault}", origins.describe(path)), fix));
    };
    if let Some(fault) = spec.etcd.data_dir.as_deref().and_then(data_dir_fault) {
        refuse("etcd.dataDir", fault, "name a folder that holds nothing else, such as /data/etcd");
    }
    if spec.etcd.quota.as_deref().is_some_and(|quota| tuning::bytes(quota).is_none_or(|bytes| bytes < 16 << 20)) {
        refuse("etcd.quota", "is not a size of at least 16Mi", "write a whole number with its unit, such as 8Gi");
    }
    for server in spec.dns.upstreams.iter().flatten() {
        if server.parse::<IpAddr>().is_err() && server.parse::<SocketAddr>().is_err() {
            refuse("dns.upstreams", &format!("has {server:?}"), "list addresses, each with a port if it is not 53");
        } else if server.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || address.is_unspecified()) {
            refuse(
                "dns.upstreams",
                &format!("has {server}, where CoreDNS would ask itself"),
                "list servers that pods reach",
            );
        }
    }
    if spec.dns.upstreams.as_ref().is_some_and(|servers| servers.len() > 15) {
        refuse("dns.upstreams", "has more than the 15 servers that CoreDNS takes", "list fewer");
    }
    for (field, instead) in [("mode", "network.kubeProxy"), ("clusterCIDR", "network.pods")] {
        if spec.kube_proxy.config.as_ref().is_some_and(|config| config.contains_key(field)) {
            refuse(&format!("kubeProxy.config.{field}"), "is Quorate's to derive", &format!("set `{instead}`"));
        }
    }
    if spec.security.audit.as_ref().is_some_and(|audit| audit.policy.is_some() && audit.policy_from.is_some()) {
        refuse("security.audit.policyFrom", "is written beside `policy`", "keep only one");
    }
    if spec.security.oidc.as_ref().is_some_and(|oidc| oidc.ca.is_some() && oidc.ca_from.is_some()) {
        refuse("security.oidc.caFrom", "is written beside `ca`", "keep only one");
    }
    findings
}

/// What depends on fields that are kept from an earlier run too.
pub fn resolved_findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let (mut findings, tuning) = (Vec::new(), &settings.tuning);
    let place = |inline: &str| {
        let from = format!("{inline}From");
        origins.describe(if origins.0.contains_key(&from) { &from } else { inline })
    };
    let mut refuse = |path: &str, fault: &str, fix: &str| {
        findings.push(Code::InvalidSetting.error(format!("{} {fault}", place(path)), fix));
    };
    if tuning.api_server.args.get(ENCRYPTION_FLAG) == Some(&format!("{PKI_DIR}/{ENCRYPTION_KEY}")) {
        let fix = "remove it, and set `security.encryptSecrets: true`";
        refuse(&format!("apiServer.args.{ENCRYPTION_FLAG}"), "names Quorate's own key", fix);
    }
    if let Some(audit) = tuning.audit.as_ref().filter(|audit| !audit.policy.is_empty()) {
        let policy: Value = serde_saphyr::from_str(&audit.policy).unwrap_or_default();
        if policy["kind"] != "Policy" || policy["rules"].as_array().is_none_or(Vec::is_empty) {
            let fix =
                "give YAML with `apiVersion: audit.k8s.io/v1`, `kind: Policy` and `rules`; a file goes in `policyFrom`";
            refuse("security.audit.policy", "is not an audit policy with rules", fix);
        }
    }
    if let Some(oidc) = &tuning.oidc {
        let has_flag = |flag: &str| tuning.api_server.args.contains_key(flag);
        let is_url = oidc
            .issuer_url
            .strip_prefix("https://")
            .is_some_and(|rest| !rest.is_empty() && !rest.contains([' ', '?', '#']));
        if !is_url && !has_flag("oidc-issuer-url") {
            refuse(
                "security.oidc.issuerUrl",
                "is not an https URL without a query",
                "write it as the tokens' `iss` has it",
            );
        }
        if oidc.client_id.is_empty() && !has_flag("oidc-client-id") {
            refuse("security.oidc", "has no `clientId`", "write the audience that the tokens are issued for");
        }
        if !oidc.ca.is_empty() && (!oidc.ca.contains("-----BEGIN CERTIFICATE-----") || oidc.ca.contains("PRIVATE KEY"))
        {
            refuse(
                "security.oidc.ca",
                "must hold PEM certificates, and no key",
                "give the CA's certificate; a file goes in `caFrom`",
            );
        }
        if has_flag("authentication-config") {
            refuse("security.oidc", "cannot go with the flag `authentication-config`", "keep only one");
        }
    }
    let mut readers: BTreeMap<&String, Vec<&str>> = BTreeMap::new();
    for section in sections(spec) {
        section.resolved(settings).files.iter().for_each(|path| readers.entry(path).or_default().push(section.name));
    }
    for (path, sections) in &readers {
        let clash = readers.keys().find(|other| other != &path && is_within(other, path));
        let fault = match clash {
            _ if sections.len() > 1 => format!("is among the files of {}", list(sections)),
            _ if is_within(path, settings.etcd_data_dir()) => "is in etcd's data folder".to_owned(),
            Some(other) => format!("is both a file and the folder of {other}"),
            None => continue,
        };
        let message = format!("{path} ({}) {fault}", place(&format!("{}.files", sections[0])));
        findings.push(Code::InvalidFile.error(message, "give each file a path of its own"));
    }
    findings.extend(beside_another_key(spec, origins, settings));
    findings.extend(overridden(spec, origins, settings));
    findings
}

fn beside_another_key(spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let is_on = spec.security.encrypt_secrets.filter(|_| settings.has_other_key())?;
    let place = origins.describe("security.encryptSecrets");
    Some(if is_on || !settings.theirs.encrypts {
        let message = format!("{place} has no effect beside your own `{ENCRYPTION_FLAG}`");
        Code::EncryptionReplaced.warning(message, "leave the field out")
    } else {
        let message = format!("{place} is false, but Quorate cannot undo the API servers' own `{ENCRYPTION_FLAG}`");
        Code::EncryptionForeign.error(message, "leave the field out")
    })
}

/// Written fields that lose to a flag or variable with another value.
fn overridden(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    const OF_SECURITY: [(&str, &str); 11] = [
        ("audit.maxAge", "audit-log-maxage"),
        ("audit.maxBackups", "audit-log-maxbackup"),
        ("audit.maxSize", "audit-log-maxsize"),
        ("audit.policy", "audit-policy-file"),
        ("oidc.ca", "oidc-ca-file"),
        ("oidc.clientId", "oidc-client-id"),
        ("oidc.groupsClaim", "oidc-groups-claim"),
        ("oidc.groupsPrefix", "oidc-groups-prefix"),
        ("oidc.issuerUrl", "oidc-issuer-url"),
        ("oidc.usernameClaim", "oidc-username-claim"),
        ("oidc.usernamePrefix", "oidc-username-prefix"),
    ];
    let (tuning, own) = (&settings.tuning, settings.security_flags());
    let of_etcd = tuning::ETCD_LIMITS.map(|(field, flag, _)| {
        (format!("etcd.{field}"), "etcd", flag, tuning.etcd_limits.get(flag), tuning.etcd_flag(flag))
    });
    let of_security = OF_SECURITY.map(|(field, flag)| {
        (format!("security.{field}"), "apiServer", flag, own.get(flag), tuning.api_server.args.get(flag))
    });
    let written = json!({"etcd": spec.etcd, "security": spec.security});
    let is_written = |field: &str| !field.split('.').fold(&written, |outer, key| &outer[key]).is_null();
    let finding = |(field, section, flag, meant, used): (String, &str, &str, Option<&String>, Option<&String>)| {
        (is_written(&field) && meant? != used?).then(|| {
            let message = format!("{} has no effect, as `{section}` sets the flag `{flag}`", origins.describe(&field));
            Code::FieldOverridden.warning(message, "keep only one")
        })
    };
    of_etcd.into_iter().chain(of_security).filter_map(finding).collect()
}

pub(super) fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(super) fn plain_path_fault(path: &str) -> Option<&'static str> {
    let parts: Vec<&str> = path.split('/').collect();
    if parts.len() < 3 || !parts[0].is_empty() || parts[1..].iter().any(|part| ["", ".", ".."].contains(part)) {
        Some("is not a plain absolute path below a top-level folder")
    } else if path.len() > 255 || path.contains(|letter: char| letter.is_control() || letter == ':') {
        Some("is over 255 bytes long, or has a colon or a control character")
    } else {
        None
    }
}

fn path_fault(path: &str) -> Option<&'static str> {
    let is_taken = SYSTEM_FOLDERS.iter().any(|folder| is_within(path, folder) || is_within(folder, path));
    plain_path_fault(path).or(is_taken.then_some("belongs to the system or to Quorate"))
}

pub(super) fn data_dir_fault(folder: &str) -> Option<&'static str> {
    let folder = folder.trim_end_matches('/');
    let is_shared = ["/etc", "/usr", "/tmp"].iter().any(|other| is_within(folder, other));
    path_fault(folder)
        .or((!is_plain(folder, "/-_.")).then_some("has other characters than letters, digits, '-', '_' and '.'"))
        .or(is_shared.then_some("is no place for data"))
}

/// The names that kubeadm's layout gives to keys and kubeconfigs.
pub(super) fn is_credential(path: &str) -> bool {
    const STEMS: [&str; 11] = [
        "ca",
        "sa",
        "front-proxy-ca",
        "front-proxy-client",
        "apiserver",
        "apiserver-etcd-client",
        "apiserver-kubelet-client",
        "etcd/ca",
        "etcd/server",
        "etcd/peer",
        "etcd/healthcheck-client",
    ];
    const KUBECONFIGS: [&str; 5] = ["admin", "super-admin", "kubelet", "controller-manager", "scheduler"];
    let stem = path.rsplit_once('.').map_or(path, |(stem, _)| stem);
    [PKI_DIR, "/etc/kubernetes/pki/etcd"].contains(&path)
        || path.starts_with(&format!("{PKI_DIR}/quorate-"))
        || STEMS.iter().any(|name| stem == format!("{PKI_DIR}/{name}"))
        || KUBECONFIGS.iter().any(|name| path == format!("{KUBERNETES_DIR}/{name}.conf"))
}

fn files(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for section in sections(spec) {
        let inline = section.files.into_iter().flatten().map(|(path, text)| ("files", path, text));
        let copied = section.files_from.into_iter().flatten().map(|(path, source)| ("filesFrom", path, source));
        for (field, path, text) in inline.chain(copied) {
            let elsewhere = "choose a path such as /etc/kubernetes/extra/NAME";
            let (fault, fix) = match path_fault(path) {
                Some(fault) => (fault.to_owned(), elsewhere),
                None if is_credential(path) => ("is one of the cluster's own keys".to_owned(), elsewhere),
                None if text.len() > MAX_FILE_BYTES => {
                    (format!("is over the limit of {} KiB", MAX_FILE_BYTES >> 10), "make it smaller")
                }
                None if field == "filesFrom" && section.files.is_some_and(|files| files.contains_key(path)) => {
                    ("is in `files` too".to_owned(), "keep only one")
                }
                None => continue,
            };
            let place = origins.describe(&format!("{}.{field}.{path}", section.name));
            findings.push(Code::InvalidFile.error(format!("{place} {fault}"), fix));
        }
    }
    findings
}

fn groups(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for host in &spec.hosts {
        for name in host.groups.iter().flatten().filter(|name| !spec.groups.contains_key(*name)) {
            let message = format!("{} names {name:?}, which is no group", origins.describe_host(&host.name, "groups"));
            let fix = format!("add it under `groups`, which has {}", list(spec.groups.keys().take(20)));
            findings.push(Code::InvalidGroup.error(message, fix).on(&host.name));
        }
    }
    for name in spec.groups.keys() {
        let is_word = !name.is_empty() && is_plain(name, "-_.");
        let is_taken = ["control-plane", "etcd", "worker"].contains(&name.as_str())
            || spec.hosts.iter().any(|host| host.name.as_str().eq_ignore_ascii_case(name));
        if !is_word || is_taken {
            let message = format!("{} cannot name a group", origins.describe(&format!("groups.{name}")));
            let fix = "use letters, digits, '-', '_' and '.', and not the name of a host or a role";
            findings.push(Code::InvalidGroup.error(message, fix));
        }
    }
    findings
}
