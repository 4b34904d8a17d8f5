//! The variables of pod networks and add-ons, as the values of their charts.

use super::groups::Scope::Nodes;
use serde_json::{Value as Json, json};

use super::groups::Scope::ControlPlanes;
use super::kind::Kind::{self, Flags, Number, Range, Switch, Text, Version};
use super::reader::{Reader, Setting, ask};
use super::report::Outcome;
use super::table::{Row, row};

/// Each counts only while its add-on is in use.
#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row("cilium_version", Version, "addons.cilium.version"),
    row("cilium_auto_direct_node_routes", Switch, "addons.cilium.values.autoDirectNodeRoutes"),
    row("cilium_cluster_id", Number, "addons.cilium.values.cluster.id"),
    row("cilium_cluster_name", Text, "addons.cilium.values.cluster.name"),
    row("cilium_cni_exclusive", Switch, "addons.cilium.values.cni.exclusive"),
    row("cilium_debug", Switch, "addons.cilium.values.debug.enabled"),
    row("cilium_enable_bandwidth_manager", Switch, "addons.cilium.values.bandwidthManager.enabled"),
    row("cilium_enable_bgp_control_plane", Switch, "addons.cilium.values.bgpControlPlane.enabled"),
    row("cilium_enable_bpf_masquerade", Switch, "addons.cilium.values.bpf.masquerade"),
    row("cilium_enable_host_firewall", Switch, "addons.cilium.values.hostFirewall.enabled"),
    row("cilium_enable_host_legacy_routing", Switch, "addons.cilium.values.bpf.hostLegacyRouting"),
    row("cilium_enable_hubble", Switch, "addons.cilium.values.hubble.enabled"),
    row("cilium_enable_hubble", Switch, "addons.cilium.values.hubble.relay.enabled"),
    row("cilium_enable_hubble_ui", Switch, "addons.cilium.values.hubble.ui.enabled"),
    row("cilium_enable_prometheus", Switch, "addons.cilium.values.prometheus.enabled"),
    row("cilium_gateway_api_enabled", Switch, "addons.cilium.values.gatewayAPI.enabled"),
    row("cilium_l2announcements", Switch, "addons.cilium.values.l2announcements.enabled"),
    row("cilium_loadbalancer_mode", Text, "addons.cilium.values.loadBalancer.mode"),
    row("cilium_mtu", Number, "addons.cilium.values.MTU"),
    row("cilium_native_routing_cidr", Text, "addons.cilium.values.ipv4NativeRoutingCIDR"),
    row("cilium_native_routing_cidr_ipv6", Text, "addons.cilium.values.ipv6NativeRoutingCIDR"),
    row("cilium_operator_replicas", Number, "addons.cilium.values.operator.replicas"),
    row("cilium_policy_audit_mode", Switch, "addons.cilium.values.policyAuditMode"),

    row("calico_version", Version, "addons.calico.version"),
    row("calico_apiserver_enabled", Switch, "addons.calico.values.apiServer.enabled"),
    row("calico_wireguard_enabled", Switch, "addons.calico.values.defaultFelixConfiguration.enabled"),
    row("calico_wireguard_enabled", Switch, "addons.calico.values.defaultFelixConfiguration.wireguardEnabled"),
    row("calico_mtu", Number, "addons.calico.values.installation.calicoNetwork.mtu"),
    row("calico_veth_mtu", Number, "addons.calico.values.installation.calicoNetwork.mtu"),

    row("flannel_version", Version, "addons.flannel.version"),
    row("flannel_backend_type", Text, "addons.flannel.values.flannel.backend").neutral("vxlan"),
    row("flannel_vxlan_direct_routing", Switch, "addons.flannel.values.flannel.directRouting"),
    row("flannel_vxlan_port", Number, "addons.flannel.values.flannel.backendPort"),
    row("flannel_vxlan_vni", Number, "addons.flannel.values.flannel.vni"),

    row("metallb_version", Version, "addons.metallb.version"),
    row("metallb_namespace", Text, "addons.metallb.namespace").neutral("metallb-system"),
    row("metallb_loadbalancer_class", Text, "addons.metallb.values.loadBalancerClass"),
    row("metallb_log_level", Text, "addons.metallb.values.controller.logLevel"),
    row("metallb_log_level", Text, "addons.metallb.values.speaker.logLevel"),
    row("metallb_memberlist_port", Number, "addons.metallb.values.speaker.memberlist.mlBindPort"),

    row("local_path_provisioner_namespace", Text, "addons.local-path.namespace").neutral("local-path-storage"),
    row("local_path_provisioner_storage_class", Text, "addons.local-path.values.storageClass.name").neutral("local-path"),
    row("local_path_provisioner_reclaim_policy", Text, "addons.local-path.values.storageClass.reclaimPolicy").neutral("Delete"),
    row("local_path_provisioner_is_default_storageclass", Switch, "addons.local-path.values.storageClass.defaultClass"),
    row("cert_manager_namespace", Text, "addons.cert-manager.namespace").neutral("cert-manager"),
    row("cert_manager_controller_extra_args", Kind::Texts, "addons.cert-manager.values.extraArgs"),
    row("cert_manager_leader_election_namespace", Text, "addons.cert-manager.values.global.leaderElection.namespace"),
    row("argocd_namespace", Text, "addons.argo-cd.namespace").neutral("argocd"),
    row("metrics_server_container_port", Number, "addons.metrics-server.values.containerPort"),
    row("metrics_server_host_network", Switch, "addons.metrics-server.values.hostNetwork.enabled"),
    row("metrics_server_nodeselector", Flags, "addons.metrics-server.values.nodeSelector"),
    row("metrics_server_replicas", Number, "addons.metrics-server.values.replicas"),
];

pub fn map(reader: &mut Reader) {
    strict_arp(reader);
    super::metallb::map(reader);
    metrics_server(reader);
    for (switch, path) in [
        ("local_path_provisioner_enabled", "addons.local-path"),
        ("cert_manager_enabled", "addons.cert-manager"),
        ("argocd_enabled", "addons.argo-cd"),
    ] {
        if let Some(enabled) = reader.on(ControlPlanes, switch, path) {
            reader.carry(&enabled, path, json!({}));
        }
    }
    const FOLDER: &str = "addons.local-path.values.nodePathMap";
    if !reader.field("addons.local-path").is_null()
        && let Some(root) = reader.shared(ControlPlanes, ask("local_path_provisioner_claim_root", Text, FOLDER))
    {
        carry(
            reader,
            &root,
            FOLDER,
            json!([{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": [root.text().trim_end_matches('/')]}]),
        );
    }
    for row in ROWS {
        let addon = row.path.split('.').nth(1).unwrap_or_default();
        if reader.field("network.plugin") != addon && reader.field("addons")[addon].is_null() {
            continue;
        }
        let Some(setting) = reader.shared(ControlPlanes, ask(row.variable, row.kind, row.path)) else { continue };
        // kubespray writes 0 for an MTU that is to be found out.
        if row.neutral == Some(setting.text()) || setting.value == 0 {
            reader.settle(&setting, Outcome::NotNeeded, "Quorate's default is the same");
        } else {
            carry(reader, &setting, row.path, setting.value.clone());
        }
    }
    match reader.field("network.plugin").as_str() {
        Some("cilium") => cilium(reader),
        Some("calico") => calico(reader),
        _ => {}
    }
}

/// Findings about an add-on point at its entry or at its `values`, so those get an origin too.
pub(super) fn carry(reader: &mut Reader, setting: &Setting, path: &str, value: Json) {
    reader.carry(setting, path, value);
    for (end, _) in path.match_indices('.').skip(1).take(2) {
        reader.origins.0.entry(path[..end].to_owned()).or_insert_with(|| setting.source.origin());
    }
}

/// Off is kubespray's default, and so does not keep Quorate from turning it on where it is needed.
fn strict_arp(reader: &mut Reader) {
    const PATH: &str = "network.strictArp";
    if reader.field("network.kubeProxy") == "ipvs"
        && let Some(setting) = reader.on(ControlPlanes, "kube_proxy_strict_arp", PATH)
    {
        reader.carry(&setting, PATH, true.into());
    }
}

fn metrics_server(reader: &mut Reader) {
    const ARGS: &str = "addons.metrics-server.values.args";
    let Some(enabled) = reader.on(ControlPlanes, "metrics_server_enabled", "addons.metrics-server") else { return };
    reader.carry(&enabled, "addons.metrics-server", json!({}));
    if let Some(every) = reader.shared(ControlPlanes, ask("metrics_server_metric_resolution", Text, ARGS)) {
        carry(reader, &every, ARGS, json!([format!("--metric-resolution={}", every.text())]));
    }
}

fn cilium(reader: &mut Reader) {
    const VALUES: &str = "addons.cilium.values";
    let path = |field: &str| format!("{VALUES}.{field}");
    if let Some(mode) = reader.shared(ControlPlanes, ask("cilium_tunnel_mode", Text, &path("tunnelProtocol"))) {
        match mode.text() {
            "disabled" => carry(reader, &mode, &path("routingMode"), "native".into()),
            _ => carry(reader, &mode, &path("tunnelProtocol"), mode.value.clone()),
        }
    }
    if let Some(mode) = reader.shared(ControlPlanes, ask("cilium_ipam_mode", Text, &path("ipam.mode"))) {
        match mode.text() {
            "cluster-pool" | "kubernetes" => reader.settle(&mode, Outcome::NotNeeded, "pods get their Node's range"),
            _ => carry(reader, &mode, &path("ipam.mode"), mode.value.clone()),
        }
    }
    if let Some(enabled) = reader.on(ControlPlanes, "cilium_encryption_enabled", &path("encryption"))
        && let Some(kind) = reader.shared(ControlPlanes, ask("cilium_encryption_type", Text, &path("encryption")))
        && kind.text() == "wireguard"
    {
        [&enabled, &kind].into_iter().for_each(|setting| {
            carry(reader, setting, &path("encryption"), json!({"enabled": true, "type": "wireguard"}))
        });
    }
    if let Some(extra) = reader.shared(ControlPlanes, ask("cilium_extra_values", Kind::Mapping, VALUES)) {
        let mut values = reader.field(VALUES).clone();
        quorate_model::base::json::lay_over(&mut values, &extra.value);
        carry(reader, &extra, VALUES, values);
    }
}

/// A list in values is replaced whole, so a pool that differs at all is written out in full.
fn calico(reader: &mut Reader) {
    const NETWORK: &str = "addons.calico.values.installation.calicoNetwork";
    let variables = [
        ("calico_ipip_mode", Text),
        ("calico_vxlan_mode", Text),
        ("calico_network_backend", Text),
        ("calico_pool_cidr", Range),
        ("calico_pool_blocksize", Kind::Prefix),
        ("nat_outgoing", Switch),
        ("nat_outgoing_ipv6", Switch),
    ];
    let has_peers = calico_peers(reader);
    let settings = variables.map(|(name, kind)| reader.shared(ControlPlanes, ask(name, kind, NETWORK)));
    let [ipip, vxlan, backend, cidr, block_size, nat, nat6] =
        settings.each_ref().map(|found| found.as_ref().map(|found| &found.value));
    let encapsulation = match (ipip.and_then(Json::as_str), vxlan.and_then(Json::as_str)) {
        (Some("Always"), _) => "IPIP",
        (Some("CrossSubnet"), _) => "IPIPCrossSubnet",
        (_, Some("CrossSubnet")) => "VXLANCrossSubnet",
        (_, Some("Never")) => "None",
        _ => "VXLAN",
    };
    let [nat, nat6] =
        [nat, nat6].map(|switch| if switch.is_some_and(|on| on == false) { "Disabled" } else { "Enabled" });
    let has_bgp = has_peers || !encapsulation.starts_with("VXLAN") || backend.is_some_and(|backend| backend == "bird");
    let is_usual = encapsulation == "VXLAN"
        && [nat, nat6] == ["Enabled"; 2]
        && !has_bgp
        && cidr.is_none()
        && block_size.is_none_or(|size| size == 26);
    let pool = |range: &Json| match range.as_str().is_some_and(|range| range.contains(':')) {
        // IP in IP carries only IPv4.
        true => json!({"cidr": range, "encapsulation": "VXLAN", "natOutgoing": nat6}),
        false => json!({
            "cidr": cidr.unwrap_or(range),
            "blockSize": block_size.unwrap_or(&json!(26)),
            "encapsulation": encapsulation, "natOutgoing": nat,
        }),
    };
    let ranges = ["network.pods", "network.secondary.pods"].map(|path| reader.field(path));
    let pools: Vec<Json> = ranges.into_iter().filter(|range| !range.is_null()).map(pool).collect();
    let network = json!({"bgp": if has_bgp { "Enabled" } else { "Disabled" }, "ipPools": pools});
    for setting in settings.iter().flatten() {
        match is_usual {
            true => reader.settle(setting, Outcome::NotNeeded, "Quorate's default is the same"),
            false => carry(reader, setting, NETWORK, network.clone()),
        }
    }
}

/// Whether the nodes peer with routers.
fn calico_peers(reader: &mut Reader) -> bool {
    const PEERS: &str = "addons.calico.peers";
    let Some(enabled) = reader.on(Nodes, "peer_with_router", PEERS) else { return false };
    let Some(peers) = reader.shared(Nodes, ask("peers", Kind::Any, PEERS)) else { return false };
    let own = reader.shared(Nodes, ask("global_as_num", Kind::Count, PEERS));
    let local = own.as_ref().map_or(json!(64512), |own| own.value.clone());
    let router = |(index, peer): (usize, &Json)| {
        let is_plain = peer.as_object()?.keys().all(|key| ["as", "router_id", "name", "scope"].contains(&key.as_str()));
        let fields = json!({"address": Kind::Address.convert(&peer["router_id"])?, "asn": Kind::Count.convert(&peer["as"])?, "localAsn": local});
        is_plain.then(|| (format!("router-{}", index + 1), fields))
    };
    match peers.value.as_array().and_then(|all| all.iter().enumerate().map(router).collect::<Option<Json>>()) {
        Some(routers) => [&enabled, &peers]
            .into_iter()
            .chain(&own)
            .for_each(|setting| carry(reader, setting, PEERS, routers.clone())),
        None => reader.invalid(&peers, "a list with only `as`, `router_id`, `name` and `scope` in each item", PEERS),
    }
    for name in [
        "local_as",
        "calico_advertise_cluster_ips",
        "calico_advertise_service_external_ips",
        "calico_advertise_service_loadbalancer_ips",
    ] {
        let written = reader.each(Nodes, ask(name, Kind::Any, PEERS)).into_iter().filter_map(|(_, setting)| setting);
        for setting in written.filter(|setting| crate::value::truth(&setting.value) != Some(false)) {
            super::cluster::unsupported(
                reader,
                &setting,
                "more of Calico's BGP than peers",
                "write Calico's objects as a `manifest`, with `peers: {}`",
                PEERS,
            );
        }
    }
    true
}
