//! The node, pod and service ranges: well formed, apart from each other and the hosts, and large enough.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

use super::{hosts, ipv6};
use crate::cluster::Settings;
use crate::finding::Finding;
use crate::names::Role;
use crate::spec::{Origins, Spec};
use crate::version::Version;

const RESERVED: [(Ipv4Net, &str); 5] = [
    (Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8), "an unspecified"),
    (Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8), "a loopback"),
    (Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16), "a link-local"),
    (Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4), "a multicast"),
    (Ipv4Net::new_assert(Ipv4Addr::BROADCAST, 32), "a broadcast"),
];

/// Before this release, the API server refuses a service range wider than /12.
const WIDE_SERVICES_SINCE: Version = Version::new(1, 33, 0);
const DEFAULT_MAX_PODS: u64 = 110;

struct Range {
    net: IpNet,
    path: &'static str,
    /// The range and where it comes from.
    described: String,
}

impl Range {
    fn new(net: IpNet, path: &'static str, written: bool, origins: &Origins) -> Self {
        let described = format!("{net} ({}{})", origins.describe(path), if written { "" } else { ", not set" });
        Self { net, path, described }
    }
}

pub fn findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let pods = Range::new(settings.pods, "network.pods", spec.network.pods.is_some(), origins);
    let services = Range::new(settings.services, "network.services", spec.network.services.is_some(), origins);
    let nodes = spec.network.nodes.map(|net| Range::new(net, "network.nodes", true, origins));
    let all: Vec<&Range> = nodes.iter().chain([&pods, &services]).collect();

    let mut findings: Vec<Finding> = all.iter().filter_map(|range| malformed(range, origins)).collect();
    if !findings.is_empty() {
        return findings;
    }
    for (index, range) in all.iter().enumerate() {
        findings.extend(all[..index].iter().filter(|other| overlap(range.net, other.net)).map(|other| {
            let message = format!("{} overlaps {}", range.described, other.described);
            Finding::error("range-overlap", message, format!("set `{}` to a range that nothing else uses", range.path))
        }));
    }
    findings.extend([&pods, &services].into_iter().filter_map(|range| holds_hosts(range, spec, origins)));
    findings.extend(pod_room(&pods, spec, origins, settings));
    findings.extend(service_room(&services, settings.versions.kubernetes));
    findings
}

fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// The kind of address in `net` that cannot be routed between machines, with its article.
pub fn reserved(net: IpNet) -> Option<&'static str> {
    RESERVED.into_iter().find(|(reserved, _)| overlap(net, (*reserved).into())).map(|(_, kind)| kind)
}

fn malformed(Range { net, described, path }: &Range, origins: &Origins) -> Option<Finding> {
    if net.addr().is_ipv6() {
        return Some(ipv6(net, &origins.describe(path)));
    }
    if *net != net.trunc() {
        let message = format!("{described} is an address within a range, not the range's start");
        return Some(Finding::error("invalid-range", message, format!("write {}", net.trunc())));
    }
    let message = format!("{described} overlaps {} range", reserved(*net)?);
    Some(Finding::error(
        "invalid-range",
        message,
        format!("set `{path}` to a private range, such as part of 10.0.0.0/8"),
    ))
}

fn holds_hosts(range: &Range, spec: &Spec, origins: &Origins) -> Option<Finding> {
    let (mut names, mut details) = (Vec::new(), Vec::new());
    for host in &spec.hosts {
        // With an `address`, the login may go to a machine that only forwards it.
        let login = host.ssh.host.as_ref().filter(|_| host.address.is_none()).and_then(|target| target.parse().ok());
        let mut addresses = hosts::addresses(host).chain(login.map(|address| ("ssh.host", address)));
        if let Some((field, address)) = addresses.find(|(_, address)| range.net.contains(address)) {
            names.push(&host.name);
            details.push(format!("{}: {address} ({})", host.name, origins.describe_host(&host.name, field)));
        }
    }
    let endpoint = spec.endpoint.as_ref().and_then(|endpoint| endpoint.host.as_ref()?.parse::<IpAddr>().ok());
    if let Some(address) = endpoint.filter(|address| range.net.contains(address)) {
        details.push(format!("the endpoint: {address} ({})", origins.describe("endpoint.host")));
    }
    (!details.is_empty()).then(|| {
        let message = format!("{} overlaps the hosts' addresses", range.described);
        let fix = format!("set `{}` to a range outside the hosts' networks", range.path);
        Finding::error("range-overlap", message, fix).on_all(names).details(details)
    })
}

fn pod_room(pods: &Range, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (prefix, described) = (settings.node_prefix, &pods.described);
    let share = format!("/{prefix} ({})", origins.describe("network.nodePrefix"));
    if prefix > 30 {
        let message = format!("a node's share of {share} has no room for a pod");
        return Some(Finding::error("range-too-small", message, "set `network.nodePrefix` to 24"));
    }
    let nodes = spec.hosts.iter().filter(|host| host.roles.iter().any(|role| *role != Role::Etcd)).count();
    let shares = prefix.checked_sub(pods.net.prefix_len()).map_or(0, |bits| 1usize << bits);
    if shares < nodes {
        let widest = u32::from(prefix).saturating_sub(nodes.next_power_of_two().ilog2());
        return Some(Finding::error(
            "range-too-small",
            format!("{described} has room for {shares} of the {nodes} nodes, at {share} each"),
            format!("make `network.pods` a /{widest} or wider, or raise `network.nodePrefix`"),
        ));
    }
    // The first and last address and the node's own are not for pods.
    let room = (1u64 << (32 - prefix)) - 3;
    let max_pods = settings.tuning.kubelet.get("maxPods").and_then(|value| value.as_u64()).unwrap_or(DEFAULT_MAX_PODS);
    (room < max_pods).then(|| {
        Finding::warning(
            "range-too-small",
            format!("a node's share of {share} has room for {room} pods, and the kubelet accepts {max_pods}"),
            format!("lower `network.nodePrefix`, or set `kubelet.config.maxPods` to {room} or less"),
        )
    })
}

fn service_room(Range { net, described, .. }: &Range, kubernetes: Version) -> Option<Finding> {
    let fix = "make `network.services` a range from /12 to /28";
    if net.prefix_len() > 28 {
        let message = format!("{described} is too small: cluster DNS takes its tenth address");
        return Some(Finding::error("range-too-small", message, fix));
    }
    (net.prefix_len() < 12 && kubernetes < WIDE_SERVICES_SINCE).then(|| {
        Finding::error("invalid-range", format!("{described} is wider than Kubernetes {kubernetes} accepts"), fix)
    })
}
