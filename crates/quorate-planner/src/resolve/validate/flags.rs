//! The flags and variables that the user lays over Quorate's own. Their values may be secret, and are never shown.

use std::collections::BTreeMap;

use quorate_model::base::{AUDIT_DIR, AUDIT_POLICY, Code, Finding, PKI_DIR, StaticPod};
use quorate_model::cluster::{Overrides, Settings};
use quorate_model::observed::installation::flag_for;
use quorate_model::spec::{Component, Origins, Spec};

use super::is_plain;
use super::settings_fields::is_within;

type Texts = BTreeMap<String, String>;

pub struct Section<'a> {
    pub name: &'static str,
    /// `None` for etcd.
    pod: Option<StaticPod>,
    pub args: Option<&'a Texts>,
    pub env: Option<&'a Texts>,
    pub files: Option<&'a Texts>,
    pub files_from: Option<&'a Texts>,
}

impl Section<'_> {
    /// The same, with what is kept from an earlier run.
    pub fn resolved<'s>(&self, settings: &'s Settings) -> &'s Overrides {
        self.pod.map_or(&settings.tuning.etcd, |pod| settings.overrides(pod))
    }
}

pub fn sections(spec: &Spec) -> [Section<'_>; 4] {
    fn section<'a>(name: &'static str, pod: Option<StaticPod>, fields: [&'a Option<Texts>; 4]) -> Section<'a> {
        let [args, env, files, files_from] = fields.map(Option::as_ref);
        Section { name, pod, args, env, files, files_from }
    }
    fn of_pod<'a>(name: &'static str, pod: StaticPod, own: &'a Component) -> Section<'a> {
        section(name, Some(pod), [&own.args, &own.env, &own.files, &own.files_from])
    }
    let etcd = &spec.etcd;
    [
        of_pod("apiServer", StaticPod::ApiServer, &spec.api_server),
        of_pod("controllerManager", StaticPod::ControllerManager, &spec.controller_manager),
        of_pod("scheduler", StaticPod::Scheduler, &spec.scheduler),
        section("etcd", None, [&etcd.args, &etcd.env, &etcd.files, &etcd.files_from]),
    ]
}

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for section in sections(spec) {
        for (flag, value) in section.args.into_iter().flatten() {
            let place = origins.describe(&format!("{}.args.{flag}", section.name));
            findings.extend(invalid_flag(flag, &place).or_else(|| reserved(section.name, flag, value, &place)));
        }
        for (variable, value) in section.env.into_iter().flatten() {
            let place = origins.describe(&format!("{}.env.{variable}", section.name));
            findings.extend(
                invalid_variable(variable, &place).or_else(|| etcd_variable(&section, variable, value, &place)),
            );
        }
    }
    for (start, layer) in spec.layers() {
        for (flag, value) in layer.kubelet.args.iter().flatten() {
            let place = origins.describe(&format!("{start}kubelet.args.{flag}"));
            findings.extend(invalid_flag(flag, &place).or_else(|| reserved("kubelet", flag, value, &place)));
        }
    }
    for layer in super::kubelet::layers(spec, origins) {
        findings.extend(layer.config.keys().filter_map(|field| reserved("kubelet", field, "", &layer.place(field))));
    }
    findings
}

/// What depends on fields that are kept from an earlier run too.
pub fn resolved_findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::from_iter(etcd_timeouts(origins, settings));
    for section in sections(spec) {
        let is_written = section.args.is_some() || section.files.is_some() || section.files_from.is_some();
        for (flag, value) in section.resolved(settings).args.iter().filter(|_| is_written) {
            let place = origins.describe(&format!("{}.args.{flag}", section.name));
            findings.extend(unmounted(&section, settings, flag, value, &place));
        }
    }
    findings
}

fn etcd_timeouts(origins: &Origins, settings: &Settings) -> Option<Finding> {
    let user = &settings.tuning.etcd;
    let milliseconds =
        |flag: &str, default: u64| settings.tuning.etcd_flag(flag).map_or(Some(default), |text| text.parse().ok());
    let (heartbeat, election) = (milliseconds("heartbeat-interval", 100)?, milliseconds("election-timeout", 1000)?);
    let least = heartbeat.saturating_mul(5);
    let [timeout, interval] = [("election-timeout", "electionTimeout"), ("heartbeat-interval", "heartbeatInterval")]
        .map(|(flag, field)| match user.args.contains_key(flag) {
            true => origins.describe(&format!("etcd.args.{flag}")),
            false => origins.describe(&format!("etcd.{field}")),
        });
    let (message, fix) = if heartbeat == 0 || election > 50_000 {
        let message = format!("etcd does not start unless {interval} is above 0 and {timeout} at most 50000");
        (message, "both are in milliseconds".to_owned())
    } else if election < least {
        let message = format!("etcd does not start unless {timeout} is five times {interval}");
        (message, format!("set the election timeout to at least {least}"))
    } else {
        return None;
    };
    Some(Code::InvalidFlag.error(message, fix))
}

fn invalid_flag(flag: &str, place: &str) -> Option<Finding> {
    let is_valid = flag.starts_with(|first: char| first.is_ascii_alphabetic()) && is_plain(flag, "-_.");
    let fix = "write `name: value`, as in `event-ttl: 2h`, without `=`";
    (!is_valid).then(|| Code::InvalidFlag.error(format!("{place} is not the name of a flag"), fix))
}

/// A pod sees only its own files and the host's certificate folders. Anything else is missing, or is written into the
/// container and lost.
fn unmounted(section: &Section, settings: &Settings, flag: &str, value: &str, place: &str) -> Option<Finding> {
    let names_file = ["file", "path", "config", "dir", "key", "certificate"].iter().any(|end| flag.ends_with(end));
    let mut mounted = if section.name == "scheduler" { vec![] } else { vec![PKI_DIR, "/etc/ssl/certs", "/dev"] };
    let pod = section.pod?;
    if let Some(audit) = settings.tuning.audit.as_ref().filter(|_| pod == StaticPod::ApiServer) {
        mounted.extend(audit.their_log.is_none().then_some(AUDIT_DIR));
        mounted.extend(audit.their_policy.is_none().then_some(AUDIT_POLICY));
    }
    mounted.extend(settings.theirs.mounts.get(&pod).into_iter().flatten().map(String::as_str));
    mounted.extend(
        section
            .resolved(settings)
            .volumes
            .iter()
            .map(|own| own.mount_path.as_ref().unwrap_or(&own.path).trim_end_matches('/')),
    );
    let is_seen = mounted.iter().any(|folder| is_within(value, folder))
        || section.resolved(settings).files.iter().any(|file| is_within(file, value.trim_end_matches('/')));
    let fix = format!(
        "put the file in `{}.files`, or its folder in `volumes`; for an audit log, use `security.audit`",
        section.name
    );
    (names_file && value.starts_with('/') && !is_seen)
        .then(|| Code::PathNotMounted.error(format!("{place} names a path that the pod cannot see"), fix))
}

fn invalid_variable(variable: &str, place: &str) -> Option<Finding> {
    let is_valid = variable.starts_with(|first: char| !first.is_ascii_digit()) && is_plain(variable, "_");
    let fix = "use letters, digits and '_', and start with no digit";
    (!is_valid).then(|| Code::InvalidEnv.error(format!("{place} is not the name of a variable"), fix))
}

/// etcd reads each of its flags from a variable too.
fn etcd_variable(section: &Section, variable: &str, value: &str, place: &str) -> Option<Finding> {
    let flag = flag_for(variable).filter(|_| section.name == "etcd")?;
    reserved(section.name, &flag, value, place).or_else(|| {
        section
            .args?
            .contains_key(&flag)
            .then(|| Code::InvalidEnv.error(format!("{place} sets the same as `etcd.args.{flag}`"), "keep only one"))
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
        ("etcd", "data-dir") => (MEMBERSHIP.0, "set `etcd.dataDir` before the cluster is built"),
        ("etcd", "force-new-cluster" | "name" | "wal-dir" | "config-file") => MEMBERSHIP,
        ("etcd", flag) if flag.starts_with("initial-cluster") || flag.starts_with("discovery") => MEMBERSHIP,
        ("etcd", "listen-peer-urls" | "listen-client-urls" | "listen-client-http-urls")
        | ("etcd", "initial-advertise-peer-urls" | "advertise-client-urls")
        | ("apiServer", "advertise-address") => ADDRESSES,
        ("apiServer", "bind-address") if !["0.0.0.0", "::"].contains(&value) => ADDRESSES,
        ("apiServer", "disable-admission-plugins") if value.contains("NodeRestriction") => {
            ("would let every kubelet change other Nodes", "`NodeRestriction` stays on")
        }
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
        ("kubelet", "node-ip" | "hostname-override") => (DERIVED, "set the host's `address` or `name`"),
        (
            "kubelet",
            "config" | "kubeconfig" | "bootstrap-kubeconfig" | "root-dir" | "cert-dir" | "container-runtime-endpoint",
        ) => ("would move what Quorate looks after", "the kubelet's files stay at kubeadm's paths"),
        ("kubelet", "staticPodPath" | "pod-manifest-path") => {
            ("would stop the control plane", "put static pods in /etc/kubernetes/manifests")
        }
        _ => return None,
    };
    Some(Code::ReservedFlag.error(format!("{place} {harm}"), format!("remove it; {instead}")))
}
