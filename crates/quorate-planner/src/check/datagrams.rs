//! The ports of pod networks and add-ons. A datagram counts only if its receiver says that it came.

use crate::resolve::pod_links::{self, Trip};
use quorate_model::cluster::Host;
use quorate_model::cluster::pod_network::{PodLink, TUNNEL_PORT};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use quorate_model::base::{Code, Finding, MOST_SHOWN, NodeName, Role};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::addons::Port;
use quorate_model::cluster::addons::hosts::ports;
use quorate_model::observed::Observation;
use quorate_model::spec::Plugin;

use crate::check::subject::becomes_node;
use quorate_model::base::names::some;

/// One direction between two nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub port: Port,
    pub from: NodeName,
    pub to: NodeName,
    pub target: SocketAddr,
    /// The same, unless the receiver is behind NAT.
    pub bound: SocketAddr,
}

/// Only to hosts that have yet to join, since on the others the kernel has a tunnel's port. As with TCP, most have a
/// control plane at one end.
pub fn flows(cluster: &Cluster, observed: &Observation) -> Vec<Flow> {
    let settings = &cluster.settings;
    // Which ports another tool's pod network uses is only a guess.
    if settings.network_chart().is_none() && !matches!(settings.plugin, Plugin::Direct | Plugin::None) {
        return Vec::new();
    }
    let mut flows = Vec::new();
    let is_new = |host: &Host| {
        host.pod_link.map_or(becomes_node(host, observed), |_| pod_links::proven(host, observed).is_none())
    };
    let planes = Vec::from_iter(cluster.with_role(Role::ControlPlane));
    let joiners = Vec::from_iter(cluster.nodes().filter(|host| is_new(host) && !host.has(Role::ControlPlane)));
    for port in ports(cluster) {
        let is_own = settings.plugin == Plugin::Direct && port.number == TUNNEL_PORT;
        for to in cluster.nodes().filter(|host| is_own || becomes_node(host, observed) && !host.addresses.nat) {
            let [target, bound] =
                [to.addresses.advertise, to.addresses.node_ip()].map(|own| SocketAddr::new(own, port.number));
            let mut senders = if to.has(Role::ControlPlane) { cluster.nodes().collect() } else { planes.clone() };
            // A node that has had no tunnel so far has the port free.
            let is_tunnel =
                |from: &Host| PodLink::needs_tunnel(from.pod_link, to.pod_link) && (is_new(from) || is_new(to));
            // One new node shows whether an old worker's firewall lets the tunnel in.
            let is_old_worker = is_own && !is_new(to) && !to.has(Role::ControlPlane);
            senders.extend(joiners.iter().filter(|_| is_old_worker).find(|from| is_tunnel(from)));
            senders.retain(|from| from.name != to.name && (!is_own || is_tunnel(from)));
            flows.extend(senders.iter().map(|from| Flow {
                port,
                from: from.name.clone(),
                to: to.name.clone(),
                target,
                bound,
            }));
        }
    }
    flows
}

/// The trips that show whether packets with pod addresses pass, in the family of the nodes' addresses.
pub fn with_pod_addresses(cluster: &Cluster, trips: &BTreeSet<Trip>) -> Vec<Flow> {
    let port = Port { number: TUNNEL_PORT, udp: true, used_by: "pods" };
    let flow = |(from, to): &Trip| {
        let target = SocketAddr::new(cluster.hosts.get(to)?.addresses.node_ip(), port.number);
        Some(Flow { port, from: from.clone(), to: to.clone(), target, bound: target })
    };
    trips.iter().filter_map(flow).collect()
}

/// Blames the end with more lost flows, else the receiver.
pub fn findings(lost: &[Flow]) -> Vec<Finding> {
    let mut losses: BTreeMap<(Port, &NodeName), usize> = BTreeMap::new();
    for end in lost.iter().flat_map(|flow| [(flow.port, &flow.from), (flow.port, &flow.to)]) {
        *losses.entry(end).or_default() += 1;
    }
    let mut blamed: BTreeMap<(Port, &NodeName), Vec<&Flow>> = BTreeMap::new();
    for flow in lost {
        let (sender, receiver) = ((flow.port, &flow.from), (flow.port, &flow.to));
        blamed.entry(if losses[&sender] > losses[&receiver] { sender } else { receiver }).or_default().push(flow);
    }
    blamed.into_iter().map(|((port, host), flows)| blocked(port, host, &flows)).collect()
}

fn blocked(Port { number, used_by, udp }: Port, host: &NodeName, flows: &[&Flow]) -> Finding {
    let protocol = if udp { "udp" } else { "tcp" };
    let ends = flows.iter().flat_map(|flow| [&flow.from, &flow.to]);
    let others: BTreeSet<&NodeName> = ends.filter(|end| *end != host).collect();
    let way = match (flows.iter().any(|flow| flow.to == *host), flows.iter().any(|flow| flow.from == *host)) {
        (true, true) => "from and to",
        (true, false) => "from",
        (false, _) => "to",
    };
    let message = format!("{host} loses {number}/{protocol} ({used_by}) {way} {}", some(others.clone()));
    let fix =
        format!("allow {number}/{protocol} {way} the other nodes on {host}, or in the firewall between the hosts");
    let line = |flow: &&Flow| format!("{} -> {} {}  nothing arrived", flow.from, flow.to, flow.target);
    let finding = Code::PortBlocked.error(message, fix).on(host).seen_from(others);
    finding.details(flows.iter().take(MOST_SHOWN).map(line))
}
