//! Pod networks and add-ons, from the variables to the plan.

use std::collections::BTreeSet;

use quorate_model::base::{Storage, finding};
use quorate_model::cluster::addons::releases;
use quorate_model::observed::{Contents, Observation};
use quorate_model::spec::Loaded;
use quorate_model::testing;
use quorate_planner::plan::{Inputs, Step};
use quorate_planner::resolve::validate;
use quorate_planner::{plan, render, resolve};
use serde_json::json;

use crate::{codes, field, fixture, import, with_variables};

#[test]
fn variables_become_values() {
    let cilium = "kube_network_plugin: cilium\n";
    let bgp = "metallb_enabled: true\nmetallb_config:\n  address_pools: {a: {ip_range: [10.9.0.0/28], auto_assign: false}}\n  \
        layer3:\n    defaults: {hold_time: 120s}\n    \
        metallb_peers: {r: {peer_address: 10.0.0.254, peer_asn: 64512, my_asn: 4200000000, address_pool: [a]}}\n";
    let cases = [
        ("calico_pool_blocksize: 26\ncalico_vxlan_mode: Always", "/addons", json!({})),
        (
            "calico_ipip_mode: CrossSubnet\ncalico_vxlan_mode: Never\ncalico_mtu: 1400",
            "/addons/calico/values/installation/calicoNetwork",
            json!({"bgp": "Enabled", "mtu": 1400, "ipPools": [
                {"cidr": "10.233.64.0/18", "blockSize": 26, "encapsulation": "IPIPCrossSubnet", "natOutgoing": "Enabled"},
            ]}),
        ),
        (
            &format!("{cilium}cilium_tunnel_mode: disabled\ncilium_mtu: '0'"),
            "/addons/cilium/values",
            json!({"routingMode": "native"}),
        ),
        (
            &format!("{cilium}cilium_operator_replicas: 1\ncilium_extra_values: {{operator: {{a.b: c}}}}"),
            "/addons/cilium/values/operator",
            json!({"replicas": 1, "a.b": "c"}),
        ),
        (
            "kube_network_plugin: flannel\nflannel_backend_type: host-gw",
            "/addons/flannel/values/flannel/backend",
            json!("host-gw"),
        ),
        (
            "metrics_server_enabled: true\nmetrics_server_replicas: 2",
            "/addons/metrics-server",
            json!({"values": {"replicas": 2}}),
        ),
        ("kube_proxy_strict_arp: true", "/network/strictArp", json!(true)),
        (bgp, "/addons/metallb/pools/a", json!({"addresses": ["10.9.0.0/28"], "announce": "bgp", "autoAssign": false})),
        (
            bgp,
            "/addons/metallb/peers/r",
            json!({"address": "10.0.0.254", "asn": 64512, "localAsn": 4_200_000_000u32, "holdTime": "120s"}),
        ),
    ];
    for (variables, pointer, expected) in cases {
        let imported = with_variables(variables).unwrap();
        assert_eq!(field(&imported, pointer), expected, "{variables}");
        assert!(codes(&imported.findings).iter().all(|code| code.starts_with("kubespray-")), "{:?}", imported.findings);
        let loaded = Loaded { spec: imported.spec, origins: imported.origins };
        assert!(!finding::any_error(&validate::findings(&loaded)), "{variables}");
    }
}

#[test]
fn a_bgp_password_is_asked_for_and_not_written() {
    let peer = "{peer_address: 10.0.0.254, peer_asn: 1, my_asn: 2, password: hunter22, address_pool: [a]}";
    let config =
        format!("{{address_pools: {{a: {{ip_range: [10.9.0.0/28]}}}}, layer3: {{metallb_peers: {{r: {peer}}}}}}}");
    let imported = with_variables(&format!("metallb_enabled: true\nmetallb_config: {config}")).unwrap();
    assert!(codes(&imported.findings).contains(&"secret-not-carried"), "{:?}", imported.findings);
    assert_eq!(field(&imported, "/addons/metallb/peers/r"), json!({"address": "10.0.0.254", "asn": 1, "localAsn": 2}));
    assert!(!format!("{:?}", imported.findings).contains("hunter22"));
}

#[test]
fn the_virtual_ip_metallb_and_cilium_plan_with_nothing_waiting_for_the_address() {
    const EXAMPLE: &str = "../../../../examples/kubespray/vip-metallb-cilium";
    const VIRTUAL_IP: &str = "198.18.1.100";
    let imported = import(&fixture(EXAMPLE)).unwrap();
    let (mut observed, mut contents) = (Observation::default(), Contents::default());
    for host in &imported.spec.hosts {
        observed.facts.insert(host.name.clone(), testing::facts(&[("eth0", &format!("{}/24", host.address.unwrap()))]));
        observed.etcd.hosts.insert(host.name.clone(), Default::default());
        contents.hosts.insert(host.name.clone(), Default::default());
    }
    let cluster = resolve::resolve(&imported.spec, &imported.origins, &observed).cluster;
    assert_eq!(cluster.settings.endpoint.as_ref().unwrap().host, VIRTUAL_IP);
    let inputs =
        Inputs { cluster: &cluster, observed: &observed, contents: &contents, archives: &[].into(), fresh_id: "a" };
    let plan = plan::converge(&inputs);
    assert_eq!(plan.findings, []);

    let cilium = releases(&cluster)[0].all_values();
    assert_eq!(
        json!([cilium["k8sServiceHost"], cilium["k8sServicePort"], cilium["kubeProxyReplacement"]]),
        json!(["127.0.0.1", 6445, true])
    );
    assert!(render::objects(&cluster, render::Group::KubeProxy, "").is_empty());
    assert!(releases(&cluster).iter().all(|release| !release.all_values().to_string().contains(VIRTUAL_IP)));
    for host in cluster.hosts.values() {
        let dials_it =
            |storage: &Storage| matches!(storage, Storage::Kubeconfig { server, .. } if server.contains(VIRTUAL_IP));
        let mut credentials =
            render::credentials(&cluster, host).into_iter().filter(|credential| dials_it(&credential.storage));
        assert!(credentials.all(|credential| credential.name == "admin.conf"));
    }
    // Only the daemon, which holds the address, is told of it.
    let mut files = plan.steps.iter().flat_map(|step| step.action.files()).map(|change| &change.after);
    assert!(files.all(|file| !file.text.contains(VIRTUAL_IP) || file.path.ends_with("daemon.json")));

    let step =
        |summary: &str| plan.steps.iter().find(|step| step.action.summary().starts_with(summary)).expect(summary);
    let before = |later: &Step| {
        let mut ids = BTreeSet::from([later.id]);
        for step in plan.steps.iter().rev() {
            if ids.contains(&step.id) {
                ids.extend(step.needs.iter().chain(&step.after));
            }
        }
        ids
    };
    let order = [
        "Install cilium",
        "Wait for cilium",
        "Wait for the node",
        "Wait for cluster DNS",
        "Install metallb 0",
        "Wait for metallb",
        "Install metallb-pools",
    ]
    .map(step);
    assert!(order.windows(2).all(|pair| before(pair[1]).contains(&pair[0].id)));
    let earlier: Vec<String> = before(order[6]).into_iter().map(|id| plan.steps[id].action.summary()).collect();
    assert!(
        !earlier.iter().any(|summary| summary.contains("virtual IP") || summary.contains(VIRTUAL_IP)),
        "{earlier:?}"
    );
}
