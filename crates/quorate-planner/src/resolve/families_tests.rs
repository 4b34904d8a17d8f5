//! Dual-stack and IPv6-only clusters.

use quorate_model::observed::Observation;
use quorate_model::spec::Origins;
use serde_json::json;

use crate::render::desired::DesiredState;
use crate::resolve::{Resolved, resolve};
use crate::testing::{self, name};

fn resolved(network: serde_json::Value, interfaces: &[(&str, &str)]) -> Resolved {
    let hosts = [json!({"name": "n1", "roles": ["control-plane", "etcd"]})];
    let spec = serde_json::from_value(json!({"network": network, "hosts": hosts})).unwrap();
    let mut facts = testing::facts(interfaces);
    facts.platform.advertised_interfaces = vec!["eth0.7".into()];
    resolve(&spec, &Origins::default(), &Observation { facts: [(name("n1"), facts)].into(), ..Observation::default() })
}

fn has_all(Resolved { cluster, findings, .. }: Resolved, parts: &[&str]) {
    assert_eq!(findings, []);
    let text: String =
        DesiredState::of(&cluster, None, &cluster.hosts[&name("n1")]).files().map(|file| &*file.text).collect();
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part} in {text}"));
}

const INTERFACES: [(&str, &str); 4] =
    [("eth0", "198.18.1.11/24"), ("eth1", "fd00:2::11/64"), ("eth0", "fd00:1::99/128"), ("eth0", "fd00:1::11/64")];

#[test]
fn a_dual_stack_node_takes_the_address_beside_its_own() {
    let network = json!({"secondary": {"pods": "fd01::/112", "services": "fd02::/112"}});
    let parts = [
        "--node-ip=198.18.1.11,fd00:1::11",
        "--cluster-cidr=10.244.0.0/16,fd01::/112",
        "--service-cluster-ip-range=10.96.0.0/12,fd02::/112",
        "--node-cidr-mask-size-ipv6=120",
        "replaces this file.\nnet.ipv6.conf.eth0/7.accept_ra = 2\n",
    ];
    has_all(resolved(network.clone(), &INTERFACES), &parts);
    assert_eq!(resolved(network, &INTERFACES[..2]).findings[0].code.as_str(), "address-not-local");
}

#[test]
fn with_ipv6_alone_every_url_has_brackets() {
    let network = json!({"nodes": "fd00:2::/64", "pods": "fd01::/56", "services": "fd02::/112"});
    let parts = ["https://[fd00:2::11]:2380", "--advertise-address=fd00:2::11", "fd02::a", "[fd00:2::11]:6443"];
    let resolved = resolved(network, &INTERFACES);
    assert_eq!(resolved.cluster.settings.node_prefix, 64);
    has_all(resolved, &parts);
}
