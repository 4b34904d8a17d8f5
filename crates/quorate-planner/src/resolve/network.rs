//! Picks an address for a host that the file gives none. The default route is the last resort, never the first:
//! it is often a NAT card, or the wrong side of a mesh.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use quorate_model::base::{Code, Finding, NodeName, list};
use quorate_model::cluster::{Family, Settings, default_node_prefix};
use quorate_model::observed::{Facts, InterfaceAddress, Observation};
use quorate_model::spec::Origins;

/// An address, and why it was taken.
pub type Pick = (IpAddr, String);

/// Bridges and tunnels that container and VM software makes, with addresses that only the host itself reaches.
const PRIVATE_INTERFACES: [&str; 8] = ["cni", "docker", "virbr", "lxcbr", "lxdbr", "podman", "flannel", "kube-ipvs"];
const CONNECT: &str = "connect the host to that network, or give it an `address`";

pub struct Candidates<'a> {
    name: &'a NodeName,
    facts: &'a Facts,
    addresses: Vec<&'a InterfaceAddress>,
}

impl<'a> Candidates<'a> {
    pub fn of(name: &'a NodeName, facts: &'a Facts, settings: &Settings) -> Self {
        let endpoint = settings.endpoint.as_ref().and_then(|endpoint| endpoint.host.parse::<IpAddr>().ok());
        let usable = |own: &&InterfaceAddress| {
            own.network.addr().is_ipv4() == settings.pods.addr().is_ipv4()
                && !PRIVATE_INTERFACES.iter().any(|prefix| own.interface.starts_with(prefix))
        };
        let mut addresses: Vec<_> = facts.addresses.iter().filter(usable).collect();
        // The endpoint may be a floating address that this host only holds for now.
        addresses.sort_by_key(|own| Some(own.network.addr()) == endpoint);
        Self { name, facts, addresses }
    }

    fn find(&self, wanted: impl Fn(&InterfaceAddress) -> bool) -> Option<IpAddr> {
        self.addresses.iter().find(|own| wanted(own)).map(|own| own.network.addr())
    }

    fn on_network(&self, network: IpNet) -> Option<IpAddr> {
        self.find(|own| own.network.trunc() == network)
    }

    fn reached_on(&self) -> Option<IpAddr> {
        self.find(|own| Some(own.network.addr()) == self.facts.ssh_address)
    }

    /// The address on the interface of the most specific route to `target`.
    fn routed(&self, target: IpAddr, by_default: bool) -> Option<IpAddr> {
        let routes = self.facts.routes.iter().filter(|route| route.destination.contains(&target));
        let route = routes.min_by_key(|route| std::cmp::Reverse(route.destination.prefix_len()))?;
        let beside_gateway = || self.find(|own| route.gateway.is_some_and(|gateway| own.network.contains(&gateway)));
        let address = beside_gateway().or_else(|| self.find(|own| own.interface == route.interface));
        address.filter(|_| by_default == (route.destination.prefix_len() == 0))
    }

    fn refuse(&self, code: Code, message: String, fix: &str) -> Box<Finding> {
        code.error(message, fix).on(self.name).detail(has(self.name, self.facts)).into()
    }
}

/// A line that lists the host's addresses.
pub fn has(name: &NodeName, facts: &Facts) -> String {
    let addresses = facts.addresses.iter().map(|own| format!("{} on {}", own.network, own.interface));
    format!("{name} has {}", list(addresses))
}

pub fn within(host: &Candidates, nodes: IpNet, origins: &Origins) -> Result<Pick, Box<Finding>> {
    let source = origins.describe("network.nodes");
    let address = host.find(|own| nodes.contains(&own.network.addr())).ok_or_else(|| {
        let message = format!("{} has no address in {nodes} ({source})", host.name);
        host.refuse(Code::AddressNotLocal, message, CONNECT)
    })?;
    Ok((address, format!("in {nodes}, from {source}")))
}

/// The address from which the host would talk to one whose address is settled.
pub fn towards(host: &Candidates, peer: &NodeName, theirs: &InterfaceAddress) -> Result<Pick, Box<Finding>> {
    let target = theirs.network.addr();
    let same_network = host.find(|own| own.network.contains(&target) || theirs.network.contains(&own.network.addr()));
    // Some meshes give each host a /32 and keep their routes outside the main table.
    let is_mesh = theirs.network.prefix_len() == theirs.network.max_prefix_len();
    let ways = [
        (same_network, "on the network that"),
        (host.routed(target, false), "on the route to the address that"),
        (host.find(|own| is_mesh && own.interface == theirs.interface), "on the interface that"),
        (host.routed(target, true), "on the default route, to the address that"),
    ];
    let pick = ways.into_iter().find_map(|(address, how)| Some((address?, format!("{how} {peer} uses"))));
    pick.ok_or_else(|| {
        let message = format!("{} has no route to {target}, which {peer} uses", host.name);
        host.refuse(Code::AddressUnreachable, message, CONNECT)
    })
}

/// An address for each host, on the network that all of them share.
pub fn shared(hosts: &[Candidates]) -> Result<Vec<Pick>, Box<Finding>> {
    if let Some(host) = hosts.iter().find(|host| host.addresses.is_empty()) {
        let message = format!("{} has no address of the family of the pods' range", host.name);
        let fix = "give it one, or set `network.pods` and `network.services` to ranges of the family that it has";
        return Err(host.refuse(Code::AddressNotLocal, message, fix));
    }
    let mut members: BTreeMap<IpNet, BTreeSet<IpAddr>> = BTreeMap::new();
    for host in hosts {
        for network in host.addresses.iter().map(|own| own.network.trunc()) {
            members.entry(network).or_default().extend(host.on_network(network));
        }
    }
    // Counting distinct addresses leaves out a NAT card that has the same address on every host.
    let common: Vec<IpNet> =
        members.into_iter().filter(|(_, all)| all.len() == hosts.len()).map(|(net, _)| net).collect();
    let reached = common
        .iter()
        .find(|network| hosts.iter().all(|host| host.reached_on().is_some_and(|address| network.contains(&address))));
    let pick_all = |address: &dyn Fn(&Candidates) -> Option<IpAddr>, why: String| {
        hosts.iter().map(|host| Some((address(host)?, why.clone()))).collect::<Option<Vec<Pick>>>()
    };
    if let Some(private) = private_network(hosts) {
        return Ok(private.into_iter().map(|address| (address, "on the hosts' private network".to_owned())).collect());
    }
    let picks = match (reached, common.as_slice()) {
        (Some(&network), _) => {
            pick_all(&|host| host.reached_on(), format!("on {network}, which all hosts share and SSH arrives on"))
        }
        (None, &[network]) => {
            pick_all(&|host| host.on_network(network), format!("on {network}, the only network that all hosts share"))
        }
        (None, []) => {
            pick_all(&|host| host.reached_on(), "where SSH arrives, as the hosts share no network".to_owned())
        }
        (None, _) => None,
    };
    picks.ok_or_else(|| {
        let message = match common.as_slice() {
            [] => "the hosts share no network, so it is unclear which addresses they should use".to_owned(),
            _ => format!("the hosts share {}, and it is unclear which of those they should use", list(&common)),
        };
        Code::NetworkUnclear
            .error(message, "set `network.nodes`, or give each host an `address`")
            .on_all(hosts.iter().map(|host| host.name))
            .details(hosts.iter().take(10).map(|host| has(host.name, host.facts)))
            .into()
    })
}

/// Where SSH arrives at public addresses, each host's private one, if they have routes of their own to each other.
fn private_network(hosts: &[Candidates]) -> Option<Vec<IpAddr>> {
    let is_private = |address: IpAddr| match address {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local(),
    };
    if hosts.iter().any(|host| host.reached_on().is_none_or(is_private)) {
        return None;
    }
    let beside = |anchor: &InterfaceAddress| {
        let target = anchor.network.addr();
        let own =
            |host: &Candidates| host.find(|own| own.network.contains(&target)).or_else(|| host.routed(target, false));
        let all: Vec<IpAddr> =
            hosts.iter().map(|host| own(host).filter(|own| is_private(*own))).collect::<Option<_>>()?;
        // A NAT card has the same address on every host.
        (BTreeSet::from_iter(&all).len() == all.len()).then_some(all)
    };
    hosts.first()?.addresses.iter().filter(|own| is_private(own.network.addr())).find_map(|anchor| beside(anchor))
}

/// Ranges for a new cluster of which some host has only IPv6.
pub fn without_ipv4(observed: &Observation) -> Option<Family> {
    const PODS: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0x10, 0x244, 0, 0, 0, 0, 0), 56);
    const SERVICES: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0), 112);
    let lacks_ipv4 = |facts: &Facts| facts.addresses.iter().all(|own| own.network.addr().is_ipv6());
    (observed.running().is_none() && observed.facts.values().any(lacks_ipv4)).then(|| Family {
        pods: PODS.into(),
        node_prefix: default_node_prefix(PODS.into()),
        services: SERVICES.into(),
    })
}
