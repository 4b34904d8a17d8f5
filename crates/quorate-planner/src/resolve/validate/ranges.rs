//! The node, pod and service ranges: well formed, apart from each other and the hosts, and large enough.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use quorate_model::base::{Code, Finding, Role, Version};
use quorate_model::cluster::{Settings, default_node_prefix};
use quorate_model::spec::{Origins, Spec};

use super::hosts;

const RESERVED: [(Ipv4Net, &str); 5] = [
    (Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8), "an unspecified"),
    (Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8), "a loopback"),
    (Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16), "a link-local"),
    (Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4), "a multicast"),
    (Ipv4Net::new_assert(Ipv4Addr::BROADCAST, 32), "a broadcast"),
];
const RESERVED_V6: [(Ipv6Net, &str); 5] = [
    (Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 128), "an unspecified"),
    (Ipv6Net::new_assert(Ipv6Addr::LOCALHOST, 128), "a loopback"),
    (Ipv6Net::new_assert(Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0, 0), 96), "an IPv4-mapped"),
    (Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10), "a link-local"),
    (Ipv6Net::new_assert(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0), 8), "a multicast"),
];
/// The controller manager refuses to cut an IPv6 range into more than this many bits' worth of shares.
const MOST_SHARE_BITS: u8 = 16;

/// Before this release, the API server refuses a service range wider than /12, or /108.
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
    let mut families = vec![(pods, services, settings.node_prefix)];
    families.extend(settings.secondary.map(|family| {
        let range = |net, path| Range::new(net, path, spec.network.secondary.is_some(), origins);
        (
            range(family.pods, "network.secondary.pods"),
            range(family.services, "network.secondary.services"),
            family.node_prefix,
        )
    }));
    let secondary_nodes = spec.network.secondary.as_ref().and_then(|secondary| secondary.nodes);
    let secondary_nodes = secondary_nodes.map(|net| Range::new(net, "network.secondary.nodes", true, origins));
    let own = families.iter().flat_map(|(pods, services, _)| [pods, services]);
    let all: Vec<&Range> = nodes.iter().chain(&secondary_nodes).chain(own).collect();

    let mut findings: Vec<Finding> = all.iter().filter_map(|range| malformed(range)).collect();
    if !findings.is_empty() {
        return findings;
    }
    for (index, range) in all.iter().enumerate() {
        findings.extend(all[..index].iter().filter(|other| overlap(range.net, other.net)).map(|other| {
            let message = format!("{} overlaps {}", range.described, other.described);
            Code::RangeOverlap.error(message, format!("set `{}` to a range that nothing else uses", range.path))
        }));
    }
    for (pods, services, prefix) in &families {
        findings.extend([pods, services].into_iter().filter_map(|range| holds_hosts(range, spec, origins)));
        findings.extend(pod_room(pods, *prefix, spec, origins, settings));
        findings.extend(service_room(services, settings.versions.kubernetes));
    }
    findings
}

fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// The kind of address in `net` that cannot be routed between machines, with its article.
pub fn reserved(net: IpNet) -> Option<&'static str> {
    let v4 = RESERVED.into_iter().map(|(range, kind)| (IpNet::V4(range), kind));
    let mut all = v4.chain(RESERVED_V6.map(|(range, kind)| (IpNet::V6(range), kind)));
    all.find(|(reserved, _)| overlap(net, *reserved)).map(|(_, kind)| kind)
}

fn malformed(Range { net, described, path }: &Range) -> Option<Finding> {
    if *net != net.trunc() {
        let message = format!("{described} is an address within a range, not the range's start");
        return Some(Code::InvalidRange.error(message, format!("write {}", net.trunc())));
    }
    let message = format!("{described} overlaps {} range", reserved(*net)?);
    Some(Code::InvalidRange.error(
        message,
        format!(
            "set `{path}` to a private range, such as part of {}",
            if net.addr().is_ipv4() { "10.0.0.0/8" } else { "fd00::/8" }
        ),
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
        Code::RangeOverlap.error(message, fix).on_all(names).details(details)
    })
}

fn pod_room(pods: &Range, prefix: u8, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let Range { net, path, described } = pods;
    let prefix_path = path.replace("pods", "nodePrefix");
    let share = format!("/{prefix} ({})", origins.describe(&prefix_path));
    if prefix > net.max_prefix_len() - 2 {
        let message = format!("a node's share of {share} has no room for a pod");
        let fix = format!("set `{prefix_path}` to {}", default_node_prefix(*net));
        return Some(Code::RangeTooSmall.error(message, fix));
    }
    let nodes = spec.hosts.iter().filter(|host| host.roles.iter().any(|role| *role != Role::Etcd)).count();
    let bits = prefix.checked_sub(net.prefix_len());
    if net.addr().is_ipv6() && bits > Some(MOST_SHARE_BITS) {
        return Some(Code::InvalidRange.error(
            format!("{described} has more shares of {share} than the controller manager accepts"),
            format!("make `{path}` a /{} or narrower, or lower `{prefix_path}`", prefix - MOST_SHARE_BITS),
        ));
    }
    let shares = bits.map_or(0, |bits| 1usize << bits);
    if shares < nodes {
        let widest = u32::from(prefix).saturating_sub(nodes.next_power_of_two().ilog2());
        return Some(Code::RangeTooSmall.error(
            format!("{described} has room for {shares} of the {nodes} nodes, at {share} each"),
            format!("make `{path}` a /{widest} or wider, or raise `{prefix_path}`"),
        ));
    }
    // The first and last address and the node's own are not for pods.
    let room = (1u64 << (net.max_prefix_len() - prefix).min(32)) - 3;
    let max_pods = settings.tuning.kubelet.get("maxPods").and_then(|value| value.as_u64()).unwrap_or(DEFAULT_MAX_PODS);
    (room < max_pods).then(|| {
        Code::RangeTooSmall.warning(
            format!("a node's share of {share} has room for {room} pods, and the kubelet accepts {max_pods}"),
            format!("lower `{prefix_path}`, or set `kubelet.config.maxPods` to {room} or less"),
        )
    })
}

fn service_room(Range { net, described, path }: &Range, kubernetes: Version) -> Option<Finding> {
    let (widest, narrowest) = (net.max_prefix_len() - 20, net.max_prefix_len() - 4);
    let fix = format!("make `{path}` a range from /{widest} to /{narrowest}");
    if net.prefix_len() > narrowest {
        let message = format!("{described} is too small: cluster DNS takes its tenth address");
        return Some(Code::RangeTooSmall.error(message, fix));
    }
    let is_too_wide = if kubernetes < WIDE_SERVICES_SINCE {
        net.prefix_len() < widest
    } else {
        net.addr().is_ipv6() && net.prefix_len() < 64
    };
    is_too_wide
        .then(|| Code::InvalidRange.error(format!("{described} is wider than Kubernetes {kubernetes} accepts"), fix))
}
