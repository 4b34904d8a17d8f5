//! Calico, a pod network that its own operator runs.

use crate::base::Role;
use crate::spec::Router;
use ipnet::IpNet;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

use super::builtin::*;
use crate::cluster::{Cluster, Settings};
use crate::spec::{AddonSpec, KubeProxy, Plugin};

/// Calico's operator starts these, so no chart names them.
const CALICO_IMAGES: [&str; 7] =
    ["node", "cni", "typha", "kube-controllers", "csi", "node-driver-registrar", "apiserver"];

pub const PEERS_RELEASE: &str = "calico-peers";

fn has_peers(addon: &AddonSpec) -> bool {
    addon.peers.as_ref().is_some_and(|peers| !peers.is_empty())
}

/// Every node peers with every router.
pub(super) fn peer_objects(peers: &BTreeMap<String, Router>) -> Vec<Value> {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let object = |kind: &str, name: &str, spec: Value| json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let mut objects = Vec::from_iter(
        peers.values().next().map(|peer| object("BGPConfiguration", "default", json!({"asNumber": peer.local_asn}))),
    );
    let passwords = BTreeMap::from_iter(peers.iter().filter_map(|(name, peer)| Some((name, peer.password.as_ref()?))));
    for (name, peer) in peers {
        let address = peer
            .port
            .map_or(peer.address.to_string(), |port| std::net::SocketAddr::new(peer.address, port).to_string());
        let mut spec = json!({"peerIP": address, "asNumber": peer.asn});
        if peer.password.is_some() {
            spec["password"] = json!({"secretKeyRef": {"name": PEERS_RELEASE, "key": name}});
        }
        objects.push(object("BGPPeer", name, spec));
    }
    if !passwords.is_empty() {
        let (metadata, version) = (json!({"name": PEERS_RELEASE}), format!("{RBAC}/v1"));
        let rule = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": [PEERS_RELEASE], "verbs": ["get", "list", "watch"]});
        let (role, account) = (
            json!({"apiGroup": RBAC, "kind": "Role", "name": PEERS_RELEASE}),
            json!({"kind": "ServiceAccount", "name": "calico-node"}),
        );
        objects.extend([
   json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": passwords}),
   json!({"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": [rule]}),
   json!({"apiVersion": version, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": [account]}), ]);
    }
    objects
}

/// Upstream's operator and Typha tolerate everything, so they stay on a dead node for good, and no node gets policy.
fn tolerations(cluster: &Cluster) -> Vec<Value> {
    let usual = [
        "node-role.kubernetes.io/control-plane",
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/network-unavailable",
        "node.cloudprovider.kubernetes.io/uninitialized",
    ];
    let own = cluster.with_role(Role::ControlPlane).flat_map(|host| &host.taints).map(|taint| taint.key.as_str());
    let lasting =
        BTreeSet::from_iter(own.chain(usual)).into_iter().map(|key| json!({"key": key, "operator": "Exists"}));
    let lost = json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 20});
    lasting.chain([lost]).collect()
}

pub struct Calico;

impl Addon for Calico {
    fn about(&self) -> About {
        About {
            name: "calico",
            chart: "tigera-operator",
            repository: "https://docs.tigera.io/calico/charts",
            version: "3.31.7",
            namespace: "tigera-operator",
            signs: &[
                "/apis/apps/v1/namespaces/kube-system/daemonsets/calico-node",
                "/apis/apps/v1/namespaces/tigera-operator/deployments/tigera-operator",
            ],
            plugin: Some(Plugin::Calico),
            main_image: Some("quay.io/calico/node"),
            is_privileged: true,
            needs_recent_kernel: true,
            made_later: &[
                "/apis/apps/v1/namespaces/calico-system/deployments/calico-typha",
                "/apis/apps/v1/namespaces/calico-system/daemonsets/calico-node",
            ],
            definitions_from: Some(((3, 32), "crd.projectcalico.org.v1")),
            paths: &[
                "/etc/cni/net.d/10-calico.conflist",
                "/etc/cni/net.d/calico-kubeconfig",
                "/opt/cni/bin/calico",
                "/opt/cni/bin/calico-ipam",
                "/var/lib/calico/nodename",
                "/var/lib/calico/mtu",
            ],
            interfaces: &["vxlan.calico", "vxlan-v6.calico", "wireguard.cali"],
            host_ports: &[9099],
            ..About::default()
        }
    }

    fn values(&self, cluster: &Cluster, addon: &AddonSpec) -> Value {
        let settings = &cluster.settings;
        let pool = |range: IpNet| {
            let block_size = (range.max_prefix_len() - 6).max(range.prefix_len());
            json!({"cidr": range, "blockSize": block_size, "encapsulation": "VXLAN", "natOutgoing": "Enabled"})
        };
        let mut network = json!({
            "bgp": if has_peers(addon) { "Enabled" } else { "Disabled" },
            "ipPools": Vec::from_iter(settings.pod_ranges().into_iter().map(pool)),
            "linuxDataplane": match settings.kube_proxy {
                KubeProxy::Nftables => "Nftables",
                KubeProxy::Iptables | KubeProxy::Ipvs => "Iptables",
                KubeProxy::None => "BPF",
            },
        });
        let [ipv4, ipv6] = ranges(settings);
        // Calico would take the first interface that it finds.
        for (field, range) in [("nodeAddressAutodetectionV4", ipv4), ("nodeAddressAutodetectionV6", ipv6)] {
            if range.is_some() {
                network[field] = json!({"kubernetes": "NodeInternalIP"});
            }
        }
        if let Some(mtu) = settings.addons.mtu {
            // Unlike the others, Calico wants the pods' MTU: the interface's, less VXLAN's headers.
            network["mtu"] = json!(mtu.saturating_sub(if ipv6.is_some() { 70 } else { 50 }));
        }
        let mut values = json!({
            // The FlexVolume driver goes below /usr, which may be read-only.
            "installation": {"calicoNetwork": network, "controlPlaneReplicas": replicas(cluster), "flexVolumePath": "None"},
            "goldmane": {"enabled": false},
            "whisker": {"enabled": false},
            "tolerations": tolerations(cluster),
        });
        set(&mut values, "installation.typhaDeployment.spec.template.spec.tolerations", tolerations(cluster));
        if let Some(repository) = &settings.images.repository {
            set(&mut values, "tigeraOperator.registry", repository.as_str());
            set(&mut values, "installation.registry", format!("{repository}/"));
        }
        values
    }

    fn operators_images(&self, version: &str) -> Vec<String> {
        CALICO_IMAGES.map(|name| format!("quay.io/calico/{name}:v{version}")).into()
    }

    fn ports(&self, settings: &Settings, addon: &AddonSpec) -> Vec<Port> {
        let encapsulation = addon.text("/installation/calicoNetwork/ipPools/0/encapsulation");
        let tunnels = Port::udp(addon.port("/defaultFelixConfiguration/vxlanPort", 4789), "Calico's tunnels");
        let wireguard = [("", 51820), ("V6", 51821)].into_iter().filter_map(|(family, usual)| {
            let field = |name: &str| format!("/defaultFelixConfiguration/wireguard{name}{family}");
            addon
                .is_on(&field("Enabled"))
                .then(|| Port::udp(addon.port(&field("ListeningPort"), usual), "Calico's WireGuard"))
        });
        let has_bgp = settings.network_chart().is_none()
            || has_peers(addon)
            || addon.text("/installation/calicoNetwork/bgp") == Some("Enabled");
        let tunnels = encapsulation.is_none_or(|kind| kind.starts_with("VXLAN")).then_some(tunnels);
        tunnels
            .into_iter()
            .chain(has_bgp.then_some(Port::tcp(179, "Calico's BGP")))
            .chain([Port::tcp(5473, "Calico's Typha")])
            .chain(wireguard)
            .collect()
    }

    fn needs_kube_proxy(&self, addon: &AddonSpec) -> Option<Fault> {
        addon.value("/kubernetesServiceEndpoint/host").is_none().then_some((
            "Calico's eBPF mode needs an address of the API that its pods can reach, which loopback is not",
            "keep kube-proxy, or name your balancer in `addons.calico.values.kubernetesServiceEndpoint`",
        ))
    }

    fn conflict(&self, settings: &Settings, addon: &AddonSpec) -> Option<Fault> {
        let pool = addon.text("/installation/calicoNetwork/ipPools/0/cidr")?.parse::<IpNet>();
        let is_inside = pool.is_ok_and(|pool| settings.pod_ranges().iter().any(|pods| pods.contains(&pool)));
        let fault = "give Calico a pool outside `network.pods`, which its operator refuses";
        (!is_inside).then_some((fault, "keep the pool within `network.pods`"))
    }
}
