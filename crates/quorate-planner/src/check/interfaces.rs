//! Whether each host's address is its own to keep, and its interface like the others'.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use quorate_model::base::{Code, Finding, list};
use quorate_model::spec::KubeProxy;

use super::subject::Subject;

/// kube-proxy puts the addresses of Services here, on every node.
const IPVS_INTERFACE: &str = "kube-ipvs0";

/// What all hosts have, gathered once, since each host is held against it.
#[derive(Default)]
pub struct Census<'a> {
    holders: BTreeMap<IpAddr, Vec<&'a Subject<'a>>>,
    /// For each network, how many hosts have each MTU.
    sizes: BTreeMap<IpNet, BTreeMap<u32, usize>>,
}

impl<'a> Census<'a> {
    pub fn of(subjects: &'a [Subject<'a>]) -> Self {
        let mut census = Self::default();
        for subject in subjects {
            for own in subject.facts.addresses.iter().filter(|own| own.interface != IPVS_INTERFACE) {
                let holders = census.holders.entry(own.network.addr()).or_default();
                holders.extend(holders.last().is_none_or(|last| last.name != subject.name).then_some(subject));
            }
            if let Some(own) = subject.interface() {
                *census.sizes.entry(own.network.trunc()).or_default().entry(own.mtu).or_default() += 1;
            }
        }
        census
    }
}

pub fn findings(subject: &Subject, all: &Census) -> Vec<Finding> {
    [lease(subject), shared_address(subject, all), mtu(subject, all), service_route(subject)]
        .into_iter()
        .flatten()
        .collect()
}

/// Only before the host joins. Clouds lease addresses that never change, and from then on drift is a finding.
fn lease(subject: &Subject) -> Option<Finding> {
    let (name, own) = (subject.name, subject.interface()?);
    let address = own.network.addr();
    let message = format!(
        "{name} has {address} on {} by a DHCP lease, and cannot change its address once it has joined",
        own.interface
    );
    let fix = "make the address static, or reserve it on the DHCP server; in a cloud that keeps addresses, waive this";
    (subject.is_new() && subject.facts.system.leased.contains(&address))
        .then(|| Code::AddressDynamic.warning(message, fix).on(name))
}

/// A host that has another's address, beside the one that it uses, dials itself in that one's place.
fn shared_address(subject: &Subject, all: &Census) -> Option<Finding> {
    let (name, address) = (subject.name, subject.host.addresses.advertise);
    let holders = all.holders.get(&address)?.iter().copied();
    let others: Vec<&Subject> = holders.filter(|other| other.host.addresses.advertise != address).collect();
    let names = others.iter().map(|other| other.name);
    let is_ahead = subject.is_new() || others.iter().any(|other| other.is_new());
    match others[..] {
        [] => None,
        [other] if !subject.is_new() => {
            let message = format!("{} also has {address}, the address of {name}", other.name);
            let finding = Code::AddressDuplicate.error(message, format!("take {address} off {}", other.name));
            Some(other.blame(finding, is_ahead).seen_from([name]))
        }
        _ => {
            let message =
                format!("{address}, the address of {name}, is also on {}, as a NAT card's is", list(names.clone()));
            let fix = format!("give {name} an `address` that no other host has, or take {address} off the others");
            Some(subject.blame(Code::AddressDuplicate.error(message, fix), is_ahead).seen_from(names))
        }
    }
}

/// TCP agrees on the smaller size by itself, so no probe shows this. Tunnels and UDP do not.
fn mtu(subject: &Subject, all: &Census) -> Option<Finding> {
    const ETHERNET: u32 = 1500;
    let (name, own) = (subject.name, subject.interface()?);
    let counts = all.sizes.get(&own.network.trunc())?;
    let (&usual, _) = counts.iter().max_by_key(|&(&size, count)| (count, size == ETHERNET, size))?;
    let message = format!(
        "{} of {name} has an MTU of {}, and the other hosts on {} have {usual}",
        own.interface,
        own.mtu,
        own.network.trunc()
    );
    let fix = format!("set the MTU to {usual}; the smaller side drops larger packets in silence");
    (own.mtu != usual).then(|| Code::MtuDiffers.warning(message, fix).on(name))
}

/// The kernel looks for a route before kube-proxy's rules rewrite the address.
fn service_route(subject: &Subject) -> Option<Finding> {
    let (name, settings) = (subject.name, &subject.cluster.settings);
    if !subject.becomes_node() || !matches!(settings.kube_proxy, KubeProxy::Nftables | KubeProxy::Iptables) {
        return None;
    }
    let is_routed = |range: &IpNet| subject.facts.routes.iter().any(|route| route.destination.contains(range));
    let range = settings.service_ranges().into_iter().find(|range| !is_routed(range))?;
    let message = format!("{name} has no route that covers {range}, so it and its pods may not reach Services");
    let fix = "give it a default route; the gateway need not lead anywhere";
    Some(Code::ServiceRouteMissing.warning(message, fix).on(name))
}
