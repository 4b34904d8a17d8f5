//! kube-vip's static pod. It has a certificate of its own and dials its host's API server, so that it never waits for
//! the address that it is to hold.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use quorate_model::base::{
    ADMIN_CONFIG, API_PORT, Authority, CLUSTER_CA, Credential, File, KUBE_VIP_CONFIG, KUBE_VIP_DIR, KUBE_VIP_MANIFEST,
    Storage, joined, yaml,
};
use quorate_model::cluster::{Bgp, Host, KubeVip, NAME, Settings};
use quorate_model::spec::BgpPeer;
use serde_json::{Value, json};

use super::{file, loopback_url};

/// The group in its client certificates, and the name of its roles.
pub const GROUP: &str = "quorate:kube-vip";
/// kube-vip's usual names.
pub(super) const LEASE: &str = "plndr-cp-lock";
pub(super) const SERVICES_LEASE: &str = "plndr-svcs-lock";

pub(super) fn image(settings: &Settings) -> Option<String> {
    Some(settings.image(&format!("ghcr.io/kube-vip/kube-vip:v{}", settings.kube_vip()?.version)))
}

/// In files of their own, which kube-vip reads again after a renewal.
pub(super) fn credential(settings: &Settings, host: &Host) -> Option<Credential> {
    settings.kube_vip().map(|_| Credential {
        name: NAME.into(),
        authority: Authority::Cluster,
        profile: super::credentials::client(&format!("{GROUP}:{}", host.name), Some(GROUP)),
        storage: Storage::Pair { stem: format!("{KUBE_VIP_DIR}/client") },
    })
}

/// Its kubeconfig, then its manifest; none where the cluster has no kube-vip.
pub fn files(settings: &Settings, host: &Host, interface: &str) -> Vec<File> {
    let (Some(virtual_ip), Some(kube_vip), Some(image)) = (&settings.virtual_ip, settings.kube_vip(), image(settings))
    else {
        return Vec::new();
    };
    let mut variables = variables(virtual_ip.address, kube_vip, host, interface);
    variables.extend(kube_vip.env.clone());
    // The kubelet expands `$(NAME)`, and makes `$` of `$$`.
    let env = variables.iter().map(|(name, value)| json!({"name": name, "value": value.replace('$', "$$")}));
    // kube-vip looks for its kubeconfig under the administrator's name.
    let mounts = [
        ("kubeconfig", KUBE_VIP_CONFIG, ADMIN_CONFIG, "File"),
        ("client", KUBE_VIP_DIR, KUBE_VIP_DIR, "Directory"),
        ("ca", CLUSTER_CA, CLUSTER_CA, "File"),
    ];
    let mut capabilities = vec!["NET_ADMIN", "NET_RAW"];
    capabilities.extend(kube_vip.bgp.is_some().then_some("NET_BIND_SERVICE"));
    let container = json!({
        "name": NAME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        // Its metrics would take a port on every address of the host.
        "args": ["manager", "--prometheusHTTPServer="],
        "env": env.collect::<Value>(),
        "resources": {"requests": {"cpu": "25m"}},
        "securityContext": {"capabilities": {"add": capabilities, "drop": ["ALL"]}},
        "volumeMounts": mounts.map(|(name, _, path, _)| json!({"name": name, "mountPath": path, "readOnly": true})),
    });
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": NAME, "namespace": "kube-system", "labels": {"component": NAME}},
        "spec": {
            "containers": [container],
            "hostNetwork": true,
            "priority": 2_000_001_000,
            "priorityClassName": "system-node-critical",
            "volumes": mounts.map(|(name, path, _, kind)| json!({"name": name, "hostPath": {"path": path, "type": kind}})),
        },
    });
    vec![file(KUBE_VIP_CONFIG, 0o600, &kubeconfig()), file(KUBE_VIP_MANIFEST, 0o600, &yaml::to_string(&pod))]
}

fn variables(address: IpAddr, kube_vip: &KubeVip, host: &Host, interface: &str) -> BTreeMap<String, String> {
    let mut all = vec![
        ("address", address.to_string()),
        ("cp_enable", "true".into()),
        ("cp_namespace", "kube-system".into()),
        ("kubernetes_addr", loopback_url(API_PORT)),
        ("port", API_PORT.to_string()),
        ("vip_arp", kube_vip.bgp.is_none().to_string()),
        ("vip_interface", interface.into()),
        // With BGP too: a host whose API server fails then loses the lease, and withdraws its route.
        ("vip_leaderelection", "true".into()),
        ("vip_leaseduration", "5".into()),
        ("vip_leasename", LEASE.into()),
        ("vip_nodename", host.name.to_string()),
        ("vip_renewdeadline", "3".into()),
        ("vip_retryperiod", "1".into()),
        ("vip_subnet", if address.is_ipv4() { "32" } else { "128" }.into()),
    ];
    if kube_vip.services {
        all.extend([("svc_enable", "true".into()), ("svc_leasename", SERVICES_LEASE.into())]);
    }
    if let Some(Bgp { system, peers }) = &kube_vip.bgp {
        all.extend([
            ("bgp_as", system.to_string()),
            ("bgp_enable", "true".into()),
            ("bgp_peers", joined(peers.iter().map(peer))),
            ("bgp_routerid", router_id(host).to_string()),
        ]);
    }
    all.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// `ADDRESS:AS:PASSWORD:MULTIHOP`, with an IPv6 address in brackets.
fn peer(peer: &BgpPeer) -> String {
    let with_port = SocketAddr::new(peer.address, 0).to_string();
    format!("{}{}::{}", with_port.strip_suffix('0').unwrap_or_default(), peer.system, peer.multihop)
}

/// Any 32 bits that differ between the hosts serve.
fn router_id(host: &Host) -> Ipv4Addr {
    match host.addresses.node_ip() {
        IpAddr::V4(address) => address,
        IpAddr::V6(address) => {
            let [.., a, b, c, d] = address.octets();
            Ipv4Addr::new(a, b, c, d)
        }
    }
}

fn kubeconfig() -> String {
    // An adopted API server's certificate need not name loopback.
    let cluster =
        json!({"certificate-authority": CLUSTER_CA, "server": loopback_url(API_PORT), "tls-server-name": "kubernetes"});
    let client = |suffix: &str| format!("{KUBE_VIP_DIR}/client.{suffix}");
    super::kubeconfig(cluster, NAME, json!({"client-certificate": client("crt"), "client-key": client("key")}), NAME)
}
