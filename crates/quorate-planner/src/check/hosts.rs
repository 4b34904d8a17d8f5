//! Whether each host's system can run its roles.

use std::net::IpAddr;

use quorate_model::base::{Code, Finding, list};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::addons::hosts;
use quorate_model::observed::{Observation, Route};
use quorate_model::spec::Origins;

use super::subject::Subject;
use super::{interfaces, peers, system};
use crate::check::addons;

pub fn findings(cluster: &Cluster, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let subjects = Subject::all(cluster, origins, observed);
    let mut findings = peers::findings(&subjects, observed);
    findings.extend(addons::findings(cluster, origins, observed));
    let census = interfaces::Census::of(&subjects);
    for subject in &subjects {
        findings.extend(system::findings(subject));
        findings.extend(interfaces::findings(subject, &census));
    }
    let nodes: Vec<&Subject> = subjects.iter().filter(|subject| subject.host.is_node()).collect();
    for subject in &nodes {
        findings.extend(resolver(subject).map(|finding| finding.on(subject.name)));
        findings.extend(overlaps(subject));
    }
    findings.extend(hosts::needs_one_network(cluster).and_then(|name| one_network(name, &nodes)));
    findings
}

/// The host's own resolver file. One that the cluster file names is examined with the other named files.
fn resolver(subject: &Subject) -> Option<Finding> {
    let (name, path) = (subject.name, &subject.facts.platform.resolv_conf);
    match &subject.facts.nameservers {
        _ if subject.kubelet_setting("resolvConf").is_some() => None,
        Some(servers) => resolver_loop(subject, path, servers).or_else(|| {
            let message = format!("{path} on {name} names only servers of a family that pods do not have");
            let fix = "add a server of the pods' family there; until then, pods resolve only the cluster's own names";
            let is_usable = servers.iter().any(|server| subject.cluster.settings.has_family_of(*server));
            (!is_usable).then(|| Code::ResolverFamily.warning(message, fix))
        }),
        None => {
            let message = format!("{name} has no readable {path}, and the kubelet starts no pod without it");
            Some(Code::ResolverMissing.error(message, "restore the file, with a `nameserver` line"))
        }
    }
}

pub(super) fn resolver_loop(subject: &Subject, path: &str, servers: &[IpAddr]) -> Option<Finding> {
    let is_service =
        |server: &IpAddr| subject.cluster.settings.service_ranges().iter().any(|range| range.contains(server));
    let loops = |server: &IpAddr| server.is_loopback() || (subject.becomes_node() && is_service(server));
    let fault = if servers.is_empty() { "no server" } else { "a server that leads pods back to CoreDNS" };
    let message = format!("{path} on {} names {fault}, so CoreDNS would not run there", subject.name);
    let fix = "name only servers outside loopback and the service range there, or point `kubelet.config.resolvConf` at a file that does";
    (servers.is_empty() || servers.iter().any(loops))
        .then(|| Code::ResolverLoop.error(message, fix).detail(format!("servers: {}", list(servers))))
}

/// Only before a node joins: afterwards it has routes into these ranges of its own.
fn overlaps(Subject { name, facts, cluster, origins, .. }: &Subject) -> Vec<Finding> {
    let pods = ["network.pods", "network.secondary.pods"].into_iter().zip(cluster.settings.pod_ranges());
    let services =
        ["network.services", "network.secondary.services"].into_iter().zip(cluster.settings.service_ranges());
    let ranges = pods.chain(services);
    let overlap = |(path, range): (&str, ipnet::IpNet)| {
        // An adopted cluster's pod network is the operator's, and may be made of routes to the other nodes.
        let mut routes =
            facts.routes.iter().filter(|route| cluster.settings.adopted_from.is_none() || route.gateway.is_none());
        // A wider route through a gateway loses to the cluster's own, and harms nothing.
        let route = routes.find(|route| {
            range.contains(&route.destination)
                || (route.gateway.is_none() && route.destination.prefix_len() > 0 && route.destination.contains(&range))
        })?;
        let (place, Route { destination, interface, .. }) = (origins.describe(path), route);
        let message = format!("{range} ({place}) overlaps {destination}, which {name} reaches on {interface}");
        Some(Code::RangeOverlap.error(message, format!("set `{path}` to a range that no host uses")).on(name))
    };
    ranges.filter(|_| facts.record.is_none()).filter_map(overlap).collect()
}

fn one_network(pod_network: &str, nodes: &[&Subject]) -> Option<Finding> {
    let first = nodes.iter().min_by_key(|node| node.facts.record.is_none())?;
    let network = first.interface()?.network.trunc();
    let outside: Vec<_> = nodes.iter().filter(|node| !network.contains(&node.host.addresses.node_ip())).collect();
    let names = || outside.iter().map(|node| node.name);
    let message =
        format!("{} is on {network}, unlike {}; {pod_network} needs one layer-2 network", first.name, list(names()));
    let fix = "pods on different networks will not reach each other: put the nodes on one, or let the pod network use its tunnels";
    (!outside.is_empty()).then(|| Code::NotOneNetwork.warning(message, fix).on_all(names()))
}
