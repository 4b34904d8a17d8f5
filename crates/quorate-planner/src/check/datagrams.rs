//! The UDP ports of pod networks and add-ons. A datagram counts only if its receiver says that it came.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use quorate_model::base::{Code, Finding, MOST_SHOWN, NodeName, Role};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::addons::Port;
use quorate_model::cluster::addons::hosts::ports;
use quorate_model::observed::Observation;
use quorate_model::spec::Plugin;

use crate::check::subject::becomes_node;
use crate::diagnose::probe::report::some;

/// One direction between two nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub port: Port,
    pub from: NodeName,
    pub to: NodeName,
    pub target: SocketAddr,
}

/// Only to hosts that have yet to join, since on the others the kernel has a tunnel's port. As with TCP, each has a
/// control plane at one end.
pub fn flows(cluster: &Cluster, observed: &Observation) -> Vec<Flow> {
    let settings = &cluster.settings;
    // Which ports another tool's pod network uses is only a guess.
    if settings.network_chart().is_none() && !matches!(settings.plugin, Plugin::Direct | Plugin::None) {
        return Vec::new();
    }
    let mut flows = Vec::new();
    for port in ports(cluster).into_iter().filter(|port| port.udp) {
        for to in cluster.nodes().filter(|host| becomes_node(host, observed) && !host.addresses.nat) {
            let target = SocketAddr::new(to.addresses.node_ip(), port.number);
            let others = cluster.nodes().filter(|from| from.name != to.name);
            let senders = others.filter(|from| from.has(Role::ControlPlane) || to.has(Role::ControlPlane));
            flows.extend(senders.map(|from| Flow { port, from: from.name.clone(), to: to.name.clone(), target }));
        }
    }
    flows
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

fn blocked(Port { number, used_by, .. }: Port, host: &NodeName, flows: &[&Flow]) -> Finding {
    let ends = flows.iter().flat_map(|flow| [&flow.from, &flow.to]);
    let others: BTreeSet<&NodeName> = ends.filter(|end| *end != host).collect();
    let way = match (flows.iter().any(|flow| flow.to == *host), flows.iter().any(|flow| flow.from == *host)) {
        (true, true) => "from and to",
        (true, false) => "from",
        (false, _) => "to",
    };
    let message = format!("{host} loses {number}/udp ({used_by}) {way} {}", some(others.clone()));
    let fix = format!("allow {number}/udp {way} the other nodes on {host}, or in the firewall between the hosts");
    let line = |flow: &&Flow| format!("{} -> {} {}  nothing arrived", flow.from, flow.to, flow.target);
    let finding = Code::PortBlocked.error(message, fix).on(host).seen_from(others);
    finding.details(flows.iter().take(MOST_SHOWN).map(line))
}
