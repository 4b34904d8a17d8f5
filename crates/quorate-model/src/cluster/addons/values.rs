//! The values that Quorate works out for each built-in chart.
//!
//! A changed value upgrades the release, so none depends on which hosts answer, and few on how many there are.

use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::hosts::FLANNEL_LABEL;
use super::{Builtin, metallb};
use crate::base::BALANCER_PORT;
use crate::base::json::lay_over;
use crate::cluster::{CONTROL_PLANE, Cluster, Settings};
use crate::spec::{AddonSpec, KubeProxy};

pub fn of(builtin: Builtin, cluster: &Cluster, addon: &AddonSpec) -> Map<String, Value> {
    let mut values = match builtin {
        Builtin::Cilium => cilium(cluster, addon),
        Builtin::Calico => calico(cluster),
        Builtin::Flannel => flannel(&cluster.settings),
        Builtin::MetalLb => load_balancer(cluster, addon),
        Builtin::MetricsServer => metrics_server(&cluster.settings),
    };
    if let Some(repository) = &cluster.settings.images.repository {
        for (path, image) in images(builtin) {
            set(&mut values, &format!("{path}.repository"), cluster.settings.image(image));
            if builtin == Builtin::Cilium {
                // An image that was copied through Docker has another digest than the one in the chart.
                set(&mut values, &format!("{path}.useDigest"), false);
            }
        }
        if builtin == Builtin::Calico {
            set(&mut values, "tigeraOperator.registry", repository.as_str());
            set(&mut values, "installation.registry", format!("{repository}/"));
        }
    }
    values.as_object().cloned().unwrap_or_default()
}

fn set(values: &mut Value, path: &str, value: impl Into<Value>) {
    lay_over(values, &path.rsplit('.').fold(value.into(), |value, key| json!({key: value})));
}

/// Where each chart names its images.
fn images(builtin: Builtin) -> &'static [(&'static str, &'static str)] {
    match builtin {
        Builtin::Cilium => &[
            ("image", "quay.io/cilium/cilium"),
            ("operator.image", "quay.io/cilium/operator"),
            ("envoy.image", "quay.io/cilium/cilium-envoy"),
            ("certgen.image", "quay.io/cilium/certgen"),
            ("hubble.relay.image", "quay.io/cilium/hubble-relay"),
            ("hubble.ui.backend.image", "quay.io/cilium/hubble-ui-backend"),
            ("hubble.ui.frontend.image", "quay.io/cilium/hubble-ui"),
            ("clustermesh.apiserver.image", "quay.io/cilium/clustermesh-apiserver"),
        ],
        Builtin::Calico => &[],
        Builtin::Flannel => &[
            ("flannel.image", "ghcr.io/flannel-io/flannel"),
            ("flannel.flannel_cni.image", "ghcr.io/flannel-io/flannel-cni-plugin"),
            ("netpol.image", "registry.k8s.io/networking/kube-network-policies"),
        ],
        Builtin::MetalLb => &[
            ("controller.image", "quay.io/metallb/controller"),
            ("speaker.image", "quay.io/metallb/speaker"),
            ("frr-k8s.frrk8s.image", "quay.io/metallb/frr-k8s"),
            ("frr-k8s.frrk8s.frr.image", "quay.io/frrouting/frr"),
        ],
        Builtin::MetricsServer => &[("image", "registry.k8s.io/metrics-server/metrics-server")],
    }
}

/// The pod ranges in IPv4 and in IPv6.
fn ranges(settings: &Settings) -> [Option<IpNet>; 2] {
    [false, true].map(|is_ipv6| settings.pod_ranges().into_iter().find(|range| range.addr().is_ipv6() == is_ipv6))
}

/// The second of two replicas that must be apart would never be scheduled on a single node.
fn replicas(cluster: &Cluster) -> usize {
    cluster.nodes().count().clamp(1, 2)
}

fn on_control_planes() -> Value {
    json!([{"key": CONTROL_PLANE, "operator": "Exists", "effect": "NoSchedule"}])
}

fn cilium(cluster: &Cluster, addon: &AddonSpec) -> Value {
    let settings = &cluster.settings;
    let [ipv4, ipv6] = ranges(settings).map(|range| range.is_some());
    let replaces_kube_proxy = settings.kube_proxy == KubeProxy::None;
    let mut values = json!({
        // Each Node's own range. The chart would allocate from 10.0.0.0/8.
        "ipam": {"mode": "kubernetes"},
        "k8s": {"requireIPv4PodCIDR": ipv4, "requireIPv6PodCIDR": ipv6},
        "ipv4": {"enabled": ipv4},
        "ipv6": {"enabled": ipv6},
        "kubeProxyReplacement": replaces_kube_proxy,
        // The host's own balancer needs neither a Service nor the virtual IP.
        "k8sServiceHost": "127.0.0.1",
        "k8sServicePort": BALANCER_PORT,
        "hubble": {"peerService": {"clusterDomain": settings.dns_domain}},
        // Otherwise a changed value would wait for each pod's next restart.
        "rollOutCiliumPods": true,
        "envoy": {"rollOutPods": true},
        "operator": {"replicas": replicas(cluster), "rollOutPods": true},
    });
    if !replaces_kube_proxy {
        // Only in kube-proxy's place does Cilium serve `hostPort` itself.
        set(&mut values, "cni.chainingMode", "portmap");
    }
    let asks = |pointer, word| addon.value(pointer).is_some_and(|value| value == word);
    for family in settings.families() {
        let version = if family.pods.addr().is_ipv6() { 6 } else { 4 };
        if asks("/routingMode", "native") {
            set(&mut values, &format!("ipv{version}NativeRoutingCIDR"), json!(family.pods));
        }
        if asks("/ipam/mode", "cluster-pool") {
            set(&mut values, &format!("ipam.operator.clusterPoolIPv{version}PodCIDRList"), json!([family.pods]));
            set(&mut values, &format!("ipam.operator.clusterPoolIPv{version}MaskSize"), family.node_prefix);
        }
    }
    if settings.pods.addr().is_ipv6() {
        set(&mut values, "underlayProtocol", "ipv6");
    }
    if let Some(mtu) = settings.addons.mtu {
        set(&mut values, "MTU", mtu);
    }
    values
}

fn calico(cluster: &Cluster) -> Value {
    let settings = &cluster.settings;
    let pool = |range: IpNet| {
        let block_size = (range.max_prefix_len() - 6).max(range.prefix_len());
        json!({"cidr": range, "blockSize": block_size, "encapsulation": "VXLAN", "natOutgoing": "Enabled"})
    };
    let mut network = json!({
        "bgp": "Disabled",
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
    json!({
        // The FlexVolume driver goes below /usr, which may be read-only.
        "installation": {"calicoNetwork": network, "controlPlaneReplicas": replicas(cluster), "flexVolumePath": "None"},
        "goldmane": {"enabled": false},
        "whisker": {"enabled": false},
    })
}

fn flannel(settings: &Settings) -> Value {
    let [ipv4, ipv6] = ranges(settings).map(|range| range.map(|range| range.to_string()).unwrap_or_default());
    let mut values = json!({
        "podCidr": ipv4,
        "podCidrv6": ipv6,
        // Before its Node names its address, flannel would take the default route's interface.
        "flannel": {"nodeSelector": {FLANNEL_LABEL: "true"}},
    });
    if let Some(mtu) = settings.addons.mtu {
        set(&mut values, "flannel.mtu", mtu);
    }
    values
}

fn load_balancer(cluster: &Cluster, addon: &AddonSpec) -> Value {
    json!({
        // MetalLB's own BGP needs no further pods, but has no IPv6.
        "frrk8s": {"enabled": metallb::has_ipv6_bgp(addon)},
        "controller": {"tolerations": on_control_planes()},
        "speaker": {
            "frr": {"enabled": false},
            // A control plane that is no worker is labelled to be left out, and then nobody would announce.
            "ignoreExcludeLB": metallb::lacks_workers(cluster),
        },
    })
}

fn metrics_server(settings: &Settings) -> Value {
    let mut args = vec![
        "--cert-dir=/tmp",
        "--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
        "--kubelet-use-node-status-port",
        "--metric-resolution=15s",
    ];
    if !settings.security.kubelet_certificates
        && settings.tuning.kubelet.get("serverTLSBootstrap") != Some(&json!(true))
    {
        // The kubelets' certificates are self-signed.
        args.push("--kubelet-insecure-tls");
    }
    // Not in `args`, which the user's own list would replace.
    json!({"defaultArgs": args, "tolerations": on_control_planes()})
}
