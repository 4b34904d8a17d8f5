use quorate_model::base::Role;
use quorate_model::observed::{Facts, Route};
use quorate_model::spec;

use super::*;
use crate::testing::{facts, host, name, record};

fn resolved(top: &str, hosts: Vec<(&str, Facts)>) -> Resolved {
    let mut text = format!("apiVersion: quorate/v1\nname: prod\n{top}\nhosts:\n");
    let mut observed = Observation::default();
    for (number, (fields, facts)) in (1..).zip(hosts) {
        text += &format!("  - {{name: n{number}, roles: [control-plane, etcd]{fields}}}\n");
        observed.facts.insert(name(&format!("n{number}")), facts);
    }
    let loaded = spec::parse("cluster.yaml", text.as_bytes()).unwrap();
    resolve(&loaded.spec, &loaded.origins, &observed)
}

fn dialled(resolved: &Resolved) -> Vec<String> {
    assert_eq!(resolved.findings, []);
    resolved.cluster.hosts.values().map(|host| host.addresses.advertise.to_string()).collect()
}

fn codes(resolved: &Resolved) -> Vec<&str> {
    resolved.findings.iter().map(|finding| finding.code.as_str()).collect()
}

fn two_cards(number: u8) -> Facts {
    facts(&[("eth0", &format!("198.18.1.1{number}/24")), ("eth1", &format!("198.18.2.1{number}/24"))])
}

fn member(mut facts: Facts, address: &str) -> Facts {
    let joined =
        Host { addresses: Addresses::plain(address.parse().unwrap()), ..host(1, &[Role::ControlPlane, Role::Etcd]) };
    facts.record = Some(record(&joined));
    facts
}

#[test]
fn of_two_shared_networks_the_one_that_ssh_uses_is_taken() {
    assert_eq!(dialled(&resolved("", vec![("", two_cards(1)), ("", two_cards(2))])), ["198.18.1.11", "198.18.1.12"]);
}

#[test]
fn the_file_can_name_the_network() {
    let chosen = resolved("network: {nodes: 198.18.2.0/24}", vec![("", two_cards(1)), ("", two_cards(2))]);
    assert_eq!(dialled(&chosen), ["198.18.2.11", "198.18.2.12"]);
    assert_eq!(codes(&resolved("network: {nodes: 198.18.3.0/24}", vec![("", two_cards(1))])), ["address-not-local"]);
}

#[test]
fn a_nat_card_with_one_address_on_every_host_is_passed_over() {
    let vm = |own| ("", facts(&[("eth0", "10.0.2.15/24"), ("eth1", own)]));
    assert_eq!(
        dialled(&resolved("", vec![vm("198.18.1.11/24"), vm("198.18.1.12/24")])),
        ["198.18.1.11", "198.18.1.12"]
    );
}

#[test]
fn an_unclear_choice_is_put_to_the_user() {
    let elsewhere = |number| ("", Facts { ssh_address: None, ..two_cards(number) });
    assert_eq!(codes(&resolved("", vec![elsewhere(1), elsewhere(2)])), ["network-unclear"]);
}

#[test]
fn a_joiner_follows_the_members_onto_their_mesh() {
    for prefix in [24, 32] {
        let pi = |number| {
            facts(&[("eth0", &format!("198.18.1.1{number}/24")), ("wg0", &format!("198.18.9.{number}/{prefix}"))])
        };
        let mut joiner = pi(2);
        joiner.routes.push(Route {
            destination: "0.0.0.0/0".parse().unwrap(),
            gateway: "198.18.1.1".parse().ok(),
            interface: "eth0".into(),
        });
        let chosen = resolved("", vec![("", member(pi(1), "198.18.9.1")), ("", joiner)]);
        assert_eq!(dialled(&chosen), ["198.18.9.1", "198.18.9.2"]);
    }
}

#[test]
fn advertise_is_a_second_card_or_nat_by_what_the_host_has() {
    let hosts = vec![
        (", address: 198.18.1.11, advertise: 198.18.2.11", two_cards(1)),
        (", advertise: 198.18.7.12", two_cards(2)),
    ];
    let chosen = resolved("", hosts);
    let own: Vec<_> =
        chosen.cluster.hosts.values().map(|host| (host.addresses.nat, host.addresses.node_ip().to_string())).collect();
    assert_eq!(own, [(false, "198.18.2.11".to_owned()), (true, "198.18.2.12".to_owned())]);
}

#[test]
fn a_wrong_address_is_named_with_its_line() {
    let chosen = resolved("", vec![(", address: 198.18.1.99", two_cards(1))]);
    assert_eq!(chosen.findings[0].message, "198.18.1.99 is not an address of n1 (`address` at cluster.yaml:5)");
    assert!(chosen.cluster.hosts.is_empty());
}

#[test]
fn a_member_moves_only_when_the_file_says_so() {
    let moved = resolved("", vec![(", address: 198.18.2.11", member(two_cards(1), "198.18.1.11"))]);
    assert_eq!(
        (codes(&moved), moved.cluster.hosts[&name("n1")].addresses.address.to_string()),
        (vec![], "198.18.2.11".to_owned())
    );
    assert_eq!(codes(&resolved("", vec![("", member(two_cards(1), "198.18.1.50"))])), ["address-drift"]);
}

#[test]
fn one_machine_listed_twice_is_refused() {
    let twice = resolved("network: {nodes: 198.18.1.0/24}", vec![("", two_cards(1)), ("", two_cards(1))]);
    assert_eq!(codes(&twice), ["address-duplicate"]);
}

#[test]
fn a_private_network_is_preferred_to_public_addresses_also_with_one_address_a_host() {
    let at_hetzner = |number: u8, has_route: bool| {
        let mut facts =
            facts(&[("eth0", &format!("198.18.{number}.7/32")), ("enp7s0", &format!("10.0.0.{number}/32"))]);
        let route = Route {
            destination: "10.0.0.0/16".parse().unwrap(),
            gateway: "10.0.0.1".parse().ok(),
            interface: "enp7s0".into(),
        };
        facts.routes = Vec::from_iter(has_route.then_some(route));
        ("", facts)
    };
    assert_eq!(dialled(&resolved("", vec![at_hetzner(2, true), at_hetzner(3, true)])), ["10.0.0.2", "10.0.0.3"]);
    assert_eq!(dialled(&resolved("", vec![at_hetzner(2, true), at_hetzner(3, false)])), ["198.18.2.7", "198.18.3.7"]);
}
