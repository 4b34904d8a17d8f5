//! A node's address in the second family of a dual-stack cluster.

use std::net::IpAddr;

use quorate_model::base::{Code, Finding, Service};
use quorate_model::cluster::{Cluster, family_name};
use quorate_model::observed::{InterfaceAddress, Observation};
use quorate_model::spec::{Origins, Spec};

use super::network;

pub fn assign(cluster: &mut Cluster, spec: &Spec, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let Some(family) = cluster.settings.secondary else { return Vec::new() };
    let mut findings = Vec::new();
    for listed in &spec.hosts {
        let Some(host) = cluster.hosts.get_mut(&listed.name).filter(|host| host.is_node()) else { continue };
        let is_of_family = |address: &IpAddr| address.is_ipv4() == family.pods.addr().is_ipv4();
        let registered = observed.node(&host.name).and_then(|node| node.addresses().find(is_of_family));
        let Some(facts) = observed.facts.get(&host.name) else {
            host.addresses.secondary = registered;
            continue;
        };
        let record = facts.record.as_ref().filter(|record| record.owned.services.contains(&Service::Kubelet));
        let joined = record.and_then(|record| record.claim.addresses.secondary).or(registered);
        let found = || {
            let nodes = spec.network.secondary.as_ref().and_then(|secondary| secondary.nodes);
            let beside = facts.interface_with(host.addresses.node_ip()).map(|own| &own.interface);
            let suits = |own: &&InterfaceAddress| match nodes {
                Some(nodes) => nodes.contains(&own.network.addr()),
                None => Some(&own.interface) == beside && is_of_family(&own.network.addr()),
            };
            // A virtual or a Service's address is a whole one, and is not the host's to keep.
            let best = facts.addresses.iter().filter(suits).min_by_key(|own| own.network.prefix_len());
            best.map(|own| own.network.addr())
        };
        host.addresses.secondary = joined.or(listed.secondary_address).or_else(found);
        let family = family_name(family.pods.addr());
        let (name, place) = (&host.name, origins.describe_host(&host.name, "secondaryAddress"));
        let rejoin = format!("run `quorate remove {name}`, then `quorate apply`");
        let finding = match (host.addresses.secondary, listed.secondary_address) {
            (None, _) => Code::AddressNotLocal.error(
                format!("{name} has no {family} address to go with {}", host.addresses.node_ip()),
                "give that interface one, or set `network.secondary.nodes` or the host's `secondaryAddress`",
            ),
            (Some(kept), Some(written)) if kept != written => Code::AddressChanged.error(
                format!("{name} joined with {kept}, but {place} says {written}"),
                format!("write {kept}; or {rejoin}"),
            ),
            (Some(address), _) if facts.interface_with(address).is_some() => continue,
            (Some(lost), _) if joined.is_some() => Code::AddressDrift.error(
                format!("{name} joined with {lost}, and no longer has that address"),
                format!("give it {lost} back, as a fixed address; or {rejoin}"),
            ),
            (Some(address), _) => Code::AddressNotLocal.error(
                format!("{address} is not an address of {name} ({place})"),
                "write one of the host's own addresses there",
            ),
        };
        findings.push(finding.on(name).detail(network::has(name, facts)));
    }
    findings
}
