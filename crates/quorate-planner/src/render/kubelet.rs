//! The kubelet's unit, configuration and kubeconfig, at kubeadm's paths.

use super::unit::argument;
use quorate_model::base::Role;
use quorate_model::base::json::merge_patch;
use quorate_model::base::{
    BALANCER_PORT, CLUSTER_CA, CONTAINERD_SOCKET, File, KUBELET_CLIENT, KUBELET_CONFIG, KUBELET_DIR, KUBELET_FLAGS,
    KUBELET_KUBECONFIG, KUBELET_SERVER, MANIFEST_DIR, Program, joined, yaml,
};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::Versions;
use quorate_model::cluster::hardening::{CIPHERS, PROCESSES_PER_POD};
use quorate_model::cluster::{Host, Settings};
use serde_json::{Value, json};

use super::unit::lasting_service;
use super::{dns_service_address, file, loopback_url, node_taints};

const POD_RESOLVER: &str = "/etc/quorate/resolv.conf";
const DEFAULT_MAX_OPEN_FILES: u64 = 1_000_000;

pub(super) fn files(settings: &Settings, host: &Host) -> Vec<File> {
    let order = "Wants=network-online.target containerd.service\nAfter=network-online.target containerd.service\n";
    let args: String = settings
        .extras_for(host)
        .kubelet_args
        .iter()
        .map(|(flag, value)| format!(" \\\n  {}", argument(&format!("--{flag}={value}"))))
        .collect();
    let service = format!(
        "Type=exec\nEnvironmentFile={KUBELET_FLAGS}\n\
         ExecStart={} --config={KUBELET_CONFIG} --kubeconfig={KUBELET_KUBECONFIG} $KUBELET_KUBEADM_ARGS{args}\n",
        Program::Kubelet.host_path()
    );
    let flags = format!("--hostname-override={} --node-ip={}", host.name, joined(host.addresses.node_ips()));
    let mut files = vec![
        lasting_service("kubelet.service", "The Kubernetes node agent", order, &service),
        file(KUBELET_CONFIG, 0o644, &yaml::to_string(&host_config(settings, host))),
        file(KUBELET_FLAGS, 0o644, &format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n")),
        file(KUBELET_KUBECONFIG, 0o600, &kubeconfig(host)),
        // The kubelet watches this folder only once it exists, and complains until then.
        file(format!("{MANIFEST_DIR}/.kubelet-keep"), 0o644, ""),
    ];
    // From this release on, kubeadm looks here for the runtime's socket, not at the Node.
    if settings.versions.kubernetes.minor >= 34 {
        let instance = json!({"containerRuntimeEndpoint": runtime_endpoint()});
        files.push(file(format!("{KUBELET_DIR}/instance-config.yaml"), 0o644, &yaml::to_string(&instance)));
    }
    files.iter_mut().filter(|_| settings.tuning.hardened).for_each(|file| file.mode = 0o600);
    files.extend(resolver(settings, host));
    files
}

/// The host's resolver file, with the cluster's search domains before its own.
fn resolver(settings: &Settings, host: &Host) -> Option<File> {
    let domains = Some(&settings.tuning.search_domains).filter(|domains| !domains.is_empty())?;
    let (searches, others): (Vec<_>, Vec<_>) =
        host.platform.resolver.iter().partition(|line| line.starts_with("search") || line.starts_with("domain"));
    let theirs = searches
        .last()
        .into_iter()
        .flat_map(|line| line.split_whitespace().skip(1))
        .filter(|own| !domains.iter().any(|domain| domain == own));
    let search = Vec::from_iter(domains.iter().map(String::as_str).chain(theirs)).join(" ");
    let others: String = others.into_iter().flat_map(|line| [line, "\n"]).collect();
    Some(file(POD_RESOLVER, 0o644, &format!("search {search}\n{others}")))
}

pub(super) fn runtime_endpoint() -> String {
    format!("unix://{CONTAINERD_SOCKET}")
}

/// The configuration with nothing of any one host in it.
pub(super) fn cluster_config(cluster: &Cluster) -> Value {
    let settings = &cluster.settings;
    let mut config = base_config(settings);
    // A host that kubeadm joins is most likely like these.
    if settings.versions.kubernetes.minor >= 35
        && cluster.with_role(Role::ControlPlane).any(|host| !host.platform.cgroup_v2)
    {
        config["failCgroupV1"] = json!(false);
    }
    merge_patch(&mut config, &settings.tuning.kubelet);
    config
}

/// From 1.38 on a kubelet refuses `cgroupDriver`, which it has asked containerd 2 for since 1.31.
pub(super) fn refuses_cgroup_driver(versions: &Versions) -> bool {
    versions.kubernetes.minor >= 38 && versions.containerd.major >= 2
}

fn base_config(settings: &Settings) -> Value {
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": CLUSTER_CA},
        },
        "authorization": {"mode": "Webhook"},
        // Behind a cache, CoreDNS itself answers while the cache starts or restarts.
        "clusterDNS": Vec::from_iter(super::local_dns_address(settings).into_iter().chain([dns_service_address(settings)])),
        "clusterDomain": settings.dns_domain,
        "healthzBindAddress": "127.0.0.1",
        "healthzPort": 10248,
        "rotateCertificates": true,
        "staticPodPath": MANIFEST_DIR,
    });
    if settings.tuning.hardened {
        (config["tlsCipherSuites"], config["podPidsLimit"]) = (json!(CIPHERS), json!(PROCESSES_PER_POD));
    }
    if !refuses_cgroup_driver(&settings.versions) {
        config["cgroupDriver"] = json!("systemd");
    }
    config
}

fn host_config(settings: &Settings, host: &Host) -> Value {
    let platform = &host.platform;
    let mut config = base_config(settings);
    config["containerRuntimeEndpoint"] = json!(runtime_endpoint());
    config["resolvConf"] =
        json!(if settings.tuning.search_domains.is_empty() { &platform.resolv_conf } else { POD_RESOLVER });
    // The default is below /usr, which may be read-only, and where a reset would not find it.
    config["volumePluginDir"] = json!(format!("{KUBELET_DIR}/volume-plugins"));
    let taints = node_taints(host);
    if !taints.is_empty() {
        config["registerWithTaints"] = json!(taints);
    }
    // Swap that is off now may be back after a reboot. Pods use none either way.
    config["failSwapOn"] = json!(false);
    if !platform.cgroup_v2 && settings.versions.kubernetes.minor >= 35 {
        config["failCgroupV1"] = json!(false);
    }
    if !platform.can_raise_limits {
        config["oomScoreAdj"] = json!(0);
        config["maxOpenFiles"] = json!(platform.open_files_limit.min(DEFAULT_MAX_OPEN_FILES));
    }
    if !platform.owns_kernel {
        // In an unprivileged container, this lets it go on without the kernel's log and global sysctls.
        config["featureGates"] = json!({"KubeletInUserNamespace": true});
    }
    // The kubelet's managers refuse reserves that do not add up to the user's own.
    let is_written = |field: &&str| settings.tuning.kubelet.contains_key(*field) || host.kubelet.contains_key(*field);
    if settings.tuning.hardened
        && !["systemReserved", "kubeReserved", "reservedSystemCPUs", "reservedMemory"].iter().any(is_written)
    {
        let (cpu, memory) = host.reserved();
        config["systemReserved"] = json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")});
    }
    if settings.security.kubelet_certificates {
        config["tlsCertFile"] = json!(format!("{KUBELET_SERVER}.crt"));
        config["tlsPrivateKeyFile"] = json!(format!("{KUBELET_SERVER}.key"));
    }
    merge_patch(&mut config, &settings.tuning.kubelet);
    merge_patch(&mut config, &host.kubelet);
    config
}

fn kubeconfig(host: &Host) -> String {
    let user = format!("system:node:{}", host.name);
    let cluster = json!({"certificate-authority": CLUSTER_CA, "server": loopback_url(BALANCER_PORT)});
    let login = json!({"client-certificate": KUBELET_CLIENT, "client-key": KUBELET_CLIENT});
    super::kubeconfig(cluster, &user, login, &format!("{user}@kubernetes"))
}
