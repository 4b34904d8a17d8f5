//! The control plane's static pods.

use quorate_model::cluster::hardening::CIPHERS;
use quorate_model::spec::VolumeSpec;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{
    API_PORT, AUDIT_DIR, CLUSTER_CA, ETCD_CLIENT_PORT, File, KUBERNETES_DIR, PKI_DIR, Role, StaticPod, joined, yaml,
};
use quorate_model::cluster::releases::kube_image;
use quorate_model::cluster::{Cluster, Family, Host, Settings};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{file, loopback_url, pki_path, pod_paths};

/// How long the kubelet waits for a pod to end, unless its manifest says otherwise.
const GRACE_SECONDS: u64 = 30;

/// What sets one static pod apart from the others.
struct Parts {
    flags: Vec<(&'static str, String)>,
    cpu: &'static str,
    port: u16,
    live_path: &'static str,
    ready_path: Option<&'static str>,
    mounts: Vec<Mount>,
}

#[derive(Default)]
struct Mount {
    name: String,
    path: String,
    kind: &'static str,
    /// Where the pod sees it, if not at the same path.
    at: Option<String>,
    is_writable: bool,
}

impl Mount {
    fn at(&self) -> &str {
        self.at.as_deref().unwrap_or(&self.path)
    }
}

pub fn manifest(cluster: &Cluster, host: &Host, pod: StaticPod) -> File {
    let mut parts = match pod {
        StaticPod::ApiServer => api_server(cluster, host),
        StaticPod::ControllerManager => controller_manager(&cluster.settings, host),
        StaticPod::Scheduler => scheduler(&cluster.settings),
    };
    if cluster.settings.tuning.hardened {
        parts.flags.extend([("profiling", "false".into()), ("tls-cipher-suites", CIPHERS.join(","))]);
    }
    let folders: Vec<&str> = parts.mounts.iter().map(|mount| mount.path.as_str()).collect();
    let extra = extra_mounts(&cluster.settings, pod, &folders);
    parts.mounts.extend(extra);
    let volume = |mount: &Mount| json!({"name": mount.name, "hostPath": {"path": mount.path, "type": mount.kind}});
    let mut body = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": pod.name(),
            "namespace": "kube-system",
            "labels": {"component": pod.name(), "tier": "control-plane"},
        },
        "spec": {
            "containers": [container(&cluster.settings, pod, &parts)],
            "hostNetwork": true,
            "priority": 2_000_001_000,
            "priorityClassName": "system-node-critical",
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": parts.mounts.iter().map(volume).collect::<Value>(),
        },
    });
    if cluster.settings.tuning.hardened {
        body["spec"]["containers"][0]["resources"]["requests"]["memory"] = json!(format!("{}Mi", host.memory_for(pod)));
    }
    if pod == StaticPod::ApiServer {
        body["metadata"]["annotations"] =
            json!({"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": host.addresses.api_server()});
        // A longer delay, for a slow balancer outside, must not end in a kill.
        let delay =
            cluster.settings.overrides(pod).args.get("shutdown-delay-duration").and_then(|delay| seconds(delay));
        if let Some(delay) = delay.filter(|delay| *delay > GRACE_SECONDS / 2) {
            body["spec"]["terminationGracePeriodSeconds"] = json!(delay.saturating_add(GRACE_SECONDS));
        }
    }
    file(pod.manifest_path(), 0o600, &yaml::to_string(&body))
}

/// A duration in whole minutes and seconds, as in `1m10s`.
fn seconds(duration: &str) -> Option<u64> {
    let (minutes, rest) = duration.split_once('m').unwrap_or(("0", duration));
    let seconds = if rest.is_empty() { 0 } else { rest.strip_suffix('s')?.parse().ok()? };
    minutes.parse::<u64>().ok()?.checked_mul(60)?.checked_add(seconds)
}

/// Whether a volume is there for one of the settings.
pub fn is_own_volume(name: &str) -> bool {
    name.starts_with("quorate-")
}

/// The same as kubeadm's `extraVolumes`.
pub(super) fn extra_volumes(settings: &Settings, pod: StaticPod) -> Vec<Value> {
    let folders: &[&str] = if pod == StaticPod::Scheduler { &[] } else { &[PKI_DIR] };
    let volume = |own: Mount| json!({"name": own.name, "hostPath": own.path, "mountPath": own.at(), "pathType": own.kind, "readOnly": !own.is_writable});
    extra_mounts(settings, pod, folders).into_iter().map(volume).collect()
}

/// The audit log's folder, the user's volumes, and each of the pod's files that none of `folders` holds.
fn extra_mounts(settings: &Settings, pod: StaticPod, folders: &[&str]) -> Vec<Mount> {
    let audit = settings.tuning.audit.as_ref().filter(|audit| pod == StaticPod::ApiServer && audit.their_log.is_none());
    let log = audit.map(|_| Mount {
        name: "quorate-audit".into(),
        path: AUDIT_DIR.into(),
        kind: "DirectoryOrCreate",
        at: None,
        is_writable: true,
    });
    let is_seen = |path: &String| folders.iter().any(|folder| path.starts_with(&format!("{folder}/")));
    // Named after the path, so that one file's coming or going renames no other.
    let mount = |path: String| {
        let name: String = hex::encode(&Sha256::digest(&path)[..6]);
        Mount { name: format!("quorate-{name}"), path, kind: "File", ..Mount::default() }
    };
    let volume = |own: &VolumeSpec| {
        let at = own.mount_path.clone().unwrap_or_else(|| own.path.clone());
        Mount {
            path: own.path.clone(),
            kind: "",
            at: Some(at.clone()),
            is_writable: own.writable == Some(true),
            ..mount(at)
        }
    };
    let volumes = settings.overrides(pod).volumes.iter().map(volume);
    log.into_iter()
        .chain(pod_paths(settings, pod).into_iter().filter(|path| !is_seen(path)).map(mount))
        .chain(volumes)
        .collect()
}

const ADMISSION_FLAG: &str = "enable-admission-plugins";
const NODE_RESTRICTION: &str = "NodeRestriction";

fn container(settings: &Settings, pod: StaticPod, parts: &Parts) -> Value {
    let user = settings.overrides(pod);
    let mut flags: BTreeMap<&str, &String> = parts.flags.iter().map(|(flag, value)| (*flag, value)).collect();
    flags.extend(user.args.iter().map(|(flag, value)| (flag.as_str(), value)));
    // Without it a kubelet could change any Node, so the user's plugins add to it.
    let plugins =
        flags.get(ADMISSION_FLAG).filter(|own| !own.split(',').any(|plugin| plugin.trim() == NODE_RESTRICTION));
    let plugins = plugins
        .filter(|_| settings.adopted_from.is_none())
        .map(|own| format!("{NODE_RESTRICTION},{own}").trim_end_matches(',').to_owned());
    flags.extend(plugins.iter().map(|plugins| (ADMISSION_FLAG, plugins)));
    let arguments = flags.iter().map(|(flag, value)| literal(&format!("--{flag}={value}")));

    let port = flags.get("secure-port").and_then(|port| port.parse().ok()).unwrap_or(parts.port);
    let bound = flags.get("bind-address").map(|address| address.as_str());
    let address = bound.filter(|address| !["0.0.0.0", "::"].contains(address)).unwrap_or("127.0.0.1");
    let probe = |path: &str, period: u32, failures: u32| {
        let mut probe = json!({"periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 15});
        // The kubelet's probes have no credentials, and would get 401 for good.
        if flags.get("anonymous-auth").is_some_and(|allowed| allowed.eq_ignore_ascii_case("false")) {
            probe["tcpSocket"] = json!({"host": address, "port": port});
        } else {
            probe["httpGet"] = json!({"host": address, "port": port, "path": path, "scheme": "HTTPS"});
        }
        probe
    };
    let mount = |mount: &Mount| json!({"name": mount.name, "mountPath": mount.at(), "readOnly": !mount.is_writable});
    let mut container = json!({
        "name": pod.name(),
        "image": settings.image(&kube_image(pod.name(), &settings.versions)),
        "imagePullPolicy": "IfNotPresent",
        "command": std::iter::once(pod.name().to_owned()).chain(arguments).collect::<Value>(),
        "resources": {"requests": {"cpu": parts.cpu}},
        // A pod is not Ready before this has passed, so it asks every second, for five minutes.
        "startupProbe": probe(parts.live_path, 1, 300),
        "livenessProbe": probe(parts.live_path, 10, 8),
        "volumeMounts": parts.mounts.iter().map(mount).collect::<Value>(),
    });
    if let Some(path) = parts.ready_path {
        container["readinessProbe"] = probe(path, 1, 3);
    }
    if !user.env.is_empty() {
        let variables = user.env.iter().map(|(name, value)| json!({"name": name, "value": literal(value)}));
        container["env"] = variables.collect();
    }
    container
}

/// The kubelet expands `$(NAME)` in commands and variables, and makes `$` of `$$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn api_server(cluster: &Cluster, host: &Host) -> Parts {
    let settings = &cluster.settings;
    let etcd_servers = if host.has(Role::Etcd) {
        vec![loopback_url(ETCD_CLIENT_PORT)]
    } else {
        cluster.with_role(Role::Etcd).map(|member| member.addresses.etcd_client_url()).collect()
    };
    let mut flags = vec![
        ("advertise-address", host.addresses.advertise.to_string()),
        ("allow-privileged", "true".into()),
        ("authorization-mode", "Node,RBAC".into()),
        ("client-ca-file", CLUSTER_CA.into()),
        (ADMISSION_FLAG, NODE_RESTRICTION.into()),
        ("enable-bootstrap-token-auth", "true".into()),
        ("etcd-servers", etcd_servers.join(",")),
        ("kubelet-client-certificate", pki_path("apiserver-kubelet-client.crt")),
        ("kubelet-client-key", pki_path("apiserver-kubelet-client.key")),
        ("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname".into()),
        ("proxy-client-cert-file", pki_path("front-proxy-client.crt")),
        ("proxy-client-key-file", pki_path("front-proxy-client.key")),
        ("requestheader-allowed-names", "front-proxy-client".into()),
        ("requestheader-client-ca-file", pki_path("front-proxy-ca.crt")),
        ("requestheader-extra-headers-prefix", "X-Remote-Extra-".into()),
        ("requestheader-group-headers", "X-Remote-Group".into()),
        ("requestheader-username-headers", "X-Remote-User".into()),
        ("secure-port", API_PORT.to_string()),
        ("service-account-issuer", format!("https://kubernetes.default.svc.{}", settings.dns_domain)),
        ("service-account-key-file", pki_path("sa.pub")),
        ("service-account-signing-key-file", pki_path("sa.key")),
        ("service-cluster-ip-range", joined(settings.service_ranges())),
        // Balancers get time to see /readyz fail, and open watches do not keep the old process for 30 s.
        ("shutdown-delay-duration", "3s".into()),
        ("shutdown-watch-termination-grace-period", "2s".into()),
        ("tls-cert-file", pki_path("apiserver.crt")),
        ("tls-private-key-file", pki_path("apiserver.key")),
    ];
    flags.extend(super::etcd_client_flags(settings, host));
    flags.extend(settings.security_flags());
    Parts {
        flags,
        cpu: "250m",
        port: API_PORT,
        live_path: "/livez",
        ready_path: Some("/readyz"),
        mounts: certificate_mounts(host),
    }
}

fn controller_manager(settings: &Settings, host: &Host) -> Parts {
    let kubeconfig = kubeconfig_mount("controller-manager.conf");
    let mut flags = elected_flags(&kubeconfig.path);
    flags.extend([
        ("allocate-node-cidrs", "true".into()),
        ("client-ca-file", CLUSTER_CA.into()),
        ("cluster-cidr", joined(settings.pod_ranges())),
        ("cluster-name", "kubernetes".into()),
        ("cluster-signing-cert-file", CLUSTER_CA.into()),
        ("cluster-signing-key-file", pki_path("ca.key")),
        ("controllers", "*,bootstrapsigner,tokencleaner".into()),
        ("requestheader-client-ca-file", pki_path("front-proxy-ca.crt")),
        ("root-ca-file", CLUSTER_CA.into()),
        ("service-account-private-key-file", pki_path("sa.key")),
        ("service-cluster-ip-range", joined(settings.service_ranges())),
        ("use-service-account-credentials", "true".into()),
    ]);
    flags.extend(mask_flags(settings));
    // A new leader starts some 40 controllers in turn, with up to three requests each. Past its burst, it makes 20 a second.
    if settings.tuning.hardened && settings.adopted_from.is_none() {
        flags.push(("kube-api-burst", "150".into()));
    }
    Parts {
        flags,
        cpu: "200m",
        port: StaticPod::ControllerManager.port(),
        live_path: "/healthz",
        ready_path: None,
        mounts: certificate_mounts(host).into_iter().chain([kubeconfig]).collect(),
    }
}

fn scheduler(settings: &Settings) -> Parts {
    let kubeconfig = kubeconfig_mount("scheduler.conf");
    let has_readyz = settings.versions.kubernetes.minor >= 31;
    Parts {
        flags: elected_flags(&kubeconfig.path),
        cpu: "100m",
        port: StaticPod::Scheduler.port(),
        live_path: if has_readyz { "/livez" } else { "/healthz" },
        ready_path: has_readyz.then_some("/readyz"),
        mounts: vec![kubeconfig],
    }
}

/// The flags that the controller manager and the scheduler have in common.
fn elected_flags(kubeconfig: &str) -> Vec<(&'static str, String)> {
    vec![
        ("authentication-kubeconfig", kubeconfig.into()),
        ("authorization-kubeconfig", kubeconfig.into()),
        ("bind-address", "127.0.0.1".into()),
        ("kubeconfig", kubeconfig.into()),
        ("leader-elect", "true".into()),
    ]
}

fn kubeconfig_mount(name: &str) -> Mount {
    Mount { name: "kubeconfig".into(), path: format!("{KUBERNETES_DIR}/{name}"), kind: "File", ..Mount::default() }
}

fn certificate_mounts(host: &Host) -> Vec<Mount> {
    let mount = |path: &str| {
        let name = match path {
            PKI_DIR => "k8s-certs".into(),
            "/etc/ssl/certs" => "ca-certs".into(),
            _ => path.trim_matches('/').replace(|c: char| !c.is_ascii_alphanumeric(), "-"),
        };
        Mount { name, path: path.into(), kind: "DirectoryOrCreate", ..Mount::default() }
    };
    let folders: BTreeSet<&str> = host.platform.ca_dirs.iter().map(String::as_str).chain([PKI_DIR]).collect();
    folders.into_iter().map(mount).collect()
}

/// The controller manager's flags for each node's share of the pod ranges, where its defaults will not do.
pub(crate) fn mask_flags(settings: &Settings) -> Vec<(&'static str, String)> {
    let flag = |family: Family| {
        let (default, of_dual_stack) = if family.pods.addr().is_ipv4() {
            (24, "node-cidr-mask-size-ipv4")
        } else {
            (64, "node-cidr-mask-size-ipv6")
        };
        let name = if settings.secondary.is_some() { of_dual_stack } else { "node-cidr-mask-size" };
        (family.node_prefix != default).then(|| (name, family.node_prefix.to_string()))
    };
    settings.families().into_iter().filter_map(flag).collect()
}
