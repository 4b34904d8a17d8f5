//! Cilium, a pod network that can take kube-proxy's place.

use serde_json::{Value, json};

use super::builtin::*;
use crate::base::BALANCER_PORT;
use crate::cluster::{Cluster, Settings};
use crate::spec::{AddonSpec, KubeProxy, Plugin};

pub struct Cilium;

impl Addon for Cilium {
    fn about(&self) -> About {
        About {
            name: "cilium",
            chart: "cilium",
            repository: "https://helm.cilium.io",
            version: "1.19.6",
            namespace: "kube-system",
            images: &[
                ("image", "quay.io/cilium/cilium"),
                ("operator.image", "quay.io/cilium/operator"),
                ("envoy.image", "quay.io/cilium/cilium-envoy"),
                ("certgen.image", "quay.io/cilium/certgen"),
                ("hubble.relay.image", "quay.io/cilium/hubble-relay"),
                ("hubble.ui.backend.image", "quay.io/cilium/hubble-ui-backend"),
                ("hubble.ui.frontend.image", "quay.io/cilium/hubble-ui"),
                ("clustermesh.apiserver.image", "quay.io/cilium/clustermesh-apiserver"),
            ],
            signs: &["/apis/apps/v1/namespaces/kube-system/daemonsets/cilium"],
            plugin: Some(Plugin::Cilium),
            main_image: Some("quay.io/cilium/cilium"),
            is_privileged: true,
            needs_recent_kernel: true,
            goes_minor_by_minor: true,
            needs_roots_cni_folder: true,
            paths: &[
                "/etc/cni/net.d/05-cilium.conflist",
                "/opt/cni/bin/cilium-cni",
                "/etc/sysctl.d/99-zzz-override_cilium.conf",
            ],
            interfaces: &["cilium_host", "cilium_vxlan", "cilium_geneve", "cilium_wg0"],
            host_ports: &[9879, 9234],
            ..About::default()
        }
    }

    fn values(&self, cluster: &Cluster, addon: &AddonSpec) -> Value {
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
        for (path, _) in self.about().images.iter().filter(|_| settings.images.repository.is_some()) {
            // An image that was copied through Docker has another digest than the one in the chart.
            set(&mut values, &format!("{path}.useDigest"), false);
        }
        values
    }

    fn ports(&self, _: &Settings, addon: &AddonSpec) -> Vec<Port> {
        let usual = if addon.text("/tunnelProtocol") == Some("geneve") { 6081 } else { 8472 };
        let tunnels = Port::udp(addon.port("/tunnelPort", usual), "Cilium's tunnels");
        let has_tunnels = addon.text("/routingMode") != Some("native");
        let has_wireguard = addon.is_on("/encryption/enabled") && addon.text("/encryption/type") == Some("wireguard");
        let ports = [
            (has_tunnels, tunnels),
            (true, Port::tcp(4240, "Cilium's health checks")),
            (has_wireguard, Port::udp(51871, "Cilium's WireGuard")),
            (addon.is_on("/hubble/relay/enabled"), Port::tcp(4244, "Hubble")),
        ];
        ports.into_iter().filter_map(|(is_used, port)| is_used.then_some(port)).collect()
    }

    fn needs_one_network(&self, addon: &AddonSpec) -> Option<&'static str> {
        (addon.value("/autoDirectNodeRoutes")? == true).then_some("Cilium with `autoDirectNodeRoutes`")
    }

    fn needs_kube_proxy(&self, addon: &AddonSpec) -> Option<Fault> {
        addon.value("/kubeProxyReplacement").filter(|on| **on == false || **on == "false")?;
        Some((
            "`addons.cilium.values` turn `kubeProxyReplacement` off",
            "remove that value, or choose a mode for kube-proxy",
        ))
    }

    fn conflict(&self, settings: &Settings, addon: &AddonSpec) -> Option<Fault> {
        if addon.text("/kubeProxyReplacement").is_some_and(|mode| !["true", "false"].contains(&mode)) {
            let fix = "remove it, and set `network.kubeProxy: none`";
            return Some(("give `kubeProxyReplacement` a mode that Cilium no longer has", fix));
        }
        let host = addon.text("/k8sServiceHost").filter(|_| settings.kube_proxy == KubeProxy::None)?;
        let is_service =
            |address: std::net::IpAddr| settings.service_ranges().iter().any(|range| range.contains(&address));
        let fault = "have Cilium reach the API through a Service, which only Cilium itself would route";
        (host.is_empty() || host.starts_with("kubernetes.default") || host.parse().is_ok_and(is_service))
            .then_some((fault, "remove `k8sServiceHost` and `k8sServicePort`"))
    }
}
