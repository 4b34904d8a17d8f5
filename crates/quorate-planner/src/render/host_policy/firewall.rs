//! What a host's firewall must let through, and how to say that to ufw and to firewalld.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use quorate_model::base::{API_PORT, EPOCH_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, File, KUBELET_PORT, Role};
use quorate_model::cluster::addons::hosts;
use quorate_model::cluster::pod_network::{LINK_ANNOTATION, PodLink, TUNNEL_PORT};
use quorate_model::cluster::{Cluster, FIREWALLD_FILES, Host};
use quorate_model::observed::{Observation, PolicyState, Ufw};
use quorate_model::spec::FirewallPolicy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opening {
    Port {
        port: u16,
        protocol: &'static str,
        /// `None` is anyone.
        from: Option<IpNet>,
    },
    /// Pods may reach the host, and traffic from and to them is forwarded. That covers NodePorts too.
    Pods(IpNet),
}

/// The ports on which nodes talk to each other.
fn node_ports(cluster: &Cluster) -> Vec<(u16, &'static str)> {
    let of_addons = hosts::ports(cluster).into_iter();
    let of_addons = of_addons.map(|port| (port.number, if port.udp { "udp" } else { "tcp" }));
    let metrics = Some((cluster.settings.maintenance.metrics_port, "tcp")).filter(|(port, _)| *port != 0);
    [(KUBELET_PORT, "tcp"), (EPOCH_PORT, "tcp")].into_iter().chain(metrics).chain(of_addons).collect()
}

/// Members and Nodes that the file leaves out count too: closing a port on them would cut them off.
pub fn openings(cluster: &Cluster, host: &Host, observed: &Observation) -> BTreeSet<Opening> {
    let own = host.addresses.certified();
    let listed = |role| cluster.with_role(role).flat_map(|other| [other.addresses.address, other.addresses.advertise]);
    // A listed host's address comes from the file, whatever its Node says.
    let nodes =
        || observed.nodes.iter().flatten().filter(|(name, _)| !cluster.hosts.contains_key(*name)).map(|(_, node)| node);
    let mut all = BTreeSet::new();
    if host.has(Role::Etcd) {
        let urls = observed.etcd.members().iter().flat_map(|member| &member.peer_urls);
        let known =
            urls.filter_map(|url| Some(url.as_str().strip_prefix("https://")?.parse::<SocketAddr>().ok()?.ip()));
        let members: Vec<IpAddr> = listed(Role::Etcd).chain(known).collect();
        let planes = nodes().filter(|node| node.is_control_plane());
        let clients = listed(Role::ControlPlane).chain(planes.filter_map(|node| node.address()));
        let peer_ports = [ETCD_PEER_PORT].into_iter().chain((!host.is_node()).then_some(EPOCH_PORT));
        let wanted = peer_ports.flat_map(|port| members.iter().map(move |from| (port, *from)));
        let wanted = wanted.chain(clients.chain(members.iter().copied()).map(|from| (ETCD_CLIENT_PORT, from)));
        let opening = |(port, from): (u16, IpAddr)| Opening::Port { port, protocol: "tcp", from: Some(from.into()) };
        all.extend(wanted.filter(|(_, from)| !own.contains(from)).map(opening));
    }
    if host.has(Role::ControlPlane) {
        all.insert(Opening::Port { port: API_PORT, protocol: "tcp", from: None });
    }
    if host.is_node() {
        // The host's own network stands for the nodes on it, so that a new one changes no other's rules.
        let facts = observed.facts.get(&host.name);
        let network = |address| Some(facts?.interface_with(address)?.network.trunc());
        let near: Vec<IpNet> = host.addresses.node_ips().into_iter().filter_map(network).collect();
        let others =
            cluster.nodes().flat_map(|node| node.addresses.node_ips().into_iter().chain([node.addresses.advertise]));
        let others = others.chain(nodes().filter_map(|node| node.address()));
        let far = others.filter(|other| !own.contains(other) && !near.iter().any(|network| network.contains(other)));
        let mut ports = node_ports(cluster);
        let mut links = nodes().map(|node| node.metadata.annotation(LINK_ANNOTATION)?.parse().ok());
        ports.extend(links.any(|link| PodLink::needs_tunnel(host.pod_link, link)).then_some((TUNNEL_PORT, "udp")));
        for from in far.map(IpNet::from).chain(near.iter().copied()) {
            all.extend(ports.iter().map(|&(port, protocol)| Opening::Port { port, protocol, from: Some(from) }));
        }
        all.extend(cluster.settings.pod_ranges().into_iter().map(Opening::Pods));
    }
    all
}

/// What differs between a host's firewall and the openings.
#[derive(Debug, Default, PartialEq)]
pub struct Pending {
    pub ufw_add: Vec<String>,
    pub ufw_remove: Vec<String>,
    /// All of Quorate's policies, if firewalld does not run with them.
    pub firewalld: Vec<File>,
}

impl Pending {
    /// Nothing, unless the file asks for the firewall to be opened.
    pub fn of(cluster: &Cluster, host: &Host, observed: &Observation, seen: &PolicyState) -> Self {
        let mut pending = Self::default();
        let is_asked = cluster.settings.host_policy.firewall == Some(FirewallPolicy::Open);
        if !is_asked || (seen.ufw.is_none() && seen.firewalld.is_none()) {
            return pending;
        }
        let openings = openings(cluster, host, observed);
        if let Some(ufw) = &seen.ufw {
            let wanted = ufw_rules(&openings);
            let unwanted = ufw.rules.iter().filter(|(rule, is_own)| **is_own && !wanted.contains(rule));
            pending.ufw_remove = unwanted.map(|(rule, _)| rule.clone()).collect();
            pending.ufw_add = missing_from(ufw, &openings);
        }
        let files = firewalld_files(&openings);
        let differs = |file: &File| seen.files.get(&file.path).is_none_or(|there| there.text != file.text);
        if seen.firewalld.as_ref().is_some_and(|firewalld| firewalld.is_stale || files.iter().any(differs)) {
            pending.firewalld = files;
        }
        pending
    }

    /// Whether a probe could find a port closed that the plan is about to open.
    pub fn opens(&self) -> bool {
        !self.ufw_add.is_empty() || !self.firewalld.is_empty()
    }
}

/// As both firewalls print it: a single address has no prefix length.
fn spelt(range: IpNet) -> String {
    if range.prefix_len() == range.max_prefix_len() { range.addr().to_string() } else { range.to_string() }
}

fn ufw_rules(openings: &BTreeSet<Opening>) -> Vec<String> {
    let rules = |opening: &Opening| match *opening {
        Opening::Port { port, protocol, from: None } => vec![format!("allow {port}/{protocol}")],
        Opening::Port { port, protocol, from: Some(from) } => {
            vec![format!("allow from {} to any port {port} proto {protocol}", spelt(from))]
        }
        Opening::Pods(pods) => {
            vec![format!("allow from {pods}"), format!("route allow from {pods}"), format!("route allow to {pods}")]
        }
    };
    openings.iter().flat_map(rules).collect()
}

/// A rule that the operator has added serves as well, and stays theirs.
pub(crate) fn missing_from(ufw: &Ufw, openings: &BTreeSet<Opening>) -> Vec<String> {
    ufw_rules(openings).into_iter().filter(|rule| !ufw.rules.contains_key(rule)).collect()
}

/// A rule in firewalld's rich language.
struct Rich {
    /// `source` or `destination`, and its range.
    end: Option<(&'static str, IpNet)>,
    port: Option<(u16, &'static str)>,
}

impl Rich {
    /// The rule's attributes, and its elements with theirs.
    fn parts(&self) -> (&'static str, Vec<String>) {
        let family = self
            .end
            .map_or("", |(_, range)| if range.addr().is_ipv4() { r#" family="ipv4""# } else { r#" family="ipv6""# });
        let end = self.end.map(|(end, range)| format!(r#"{end} address="{}""#, spelt(range)));
        let port = self.port.map(|(port, protocol)| format!(r#"port port="{port}" protocol="{protocol}""#));
        (family, end.into_iter().chain(port).chain(["accept".to_owned()]).collect())
    }
}

/// Each policy's name, egress zone and rules. Policies apply whichever zones the host's interfaces are in.
fn policies(openings: &BTreeSet<Opening>) -> [(&'static str, &'static str, Vec<Rich>); 2] {
    let (mut incoming, mut forwarded) = (Vec::new(), Vec::new());
    for opening in openings {
        match *opening {
            Opening::Port { port, protocol, from } => {
                incoming.push(Rich { end: from.map(|from| ("source", from)), port: Some((port, protocol)) });
            }
            Opening::Pods(pods) => {
                incoming.push(Rich { end: Some(("source", pods)), port: None });
                forwarded.extend(["source", "destination"].map(|end| Rich { end: Some((end, pods)), port: None }));
            }
        }
    }
    [("quorate-host", "HOST", incoming), ("quorate-pods", "ANY", forwarded)]
}

fn firewalld_files(openings: &BTreeSet<Opening>) -> Vec<File> {
    let rule = |rule: &Rich| {
        let (family, elements) = rule.parts();
        format!("  <rule{family}><{}/></rule>\n", elements.join("/><"))
    };
    let file = |(path, (_, egress, rules)): (&str, (&str, &str, Vec<Rich>))| {
        let text = format!(
            "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n<policy target=\"CONTINUE\">\n  \
             <description>Written by Quorate: `quorate apply` replaces this file.</description>\n  \
             <ingress-zone name=\"ANY\"/>\n  <egress-zone name=\"{egress}\"/>\n{}</policy>\n",
            rules.iter().map(rule).collect::<String>()
        );
        File { path: path.to_owned(), mode: 0o644, text }
    };
    FIREWALLD_FILES.into_iter().zip(policies(openings)).map(file).collect()
}

/// The same by hand.
pub(crate) fn firewalld_commands(openings: &BTreeSet<Opening>) -> Vec<String> {
    let mut commands = Vec::new();
    for (name, egress, rules) in policies(openings).iter().filter(|(.., rules)| !rules.is_empty()) {
        let change = format!("firewall-cmd --permanent --policy={name}");
        commands.push(format!("firewall-cmd --permanent --new-policy={name}"));
        commands.push(format!("{change} --add-ingress-zone=ANY"));
        commands.push(format!("{change} --add-egress-zone={egress}"));
        let parts = rules.iter().map(Rich::parts);
        commands
            .extend(parts.map(|(family, rest)| format!("{change} --add-rich-rule='rule{family} {}'", rest.join(" "))));
    }
    commands.push("firewall-cmd --reload".to_owned());
    commands
}
