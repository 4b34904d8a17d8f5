//! Which nodes of the `direct` network use plain routes, and which a tunnel. A Node keeps what its first probe showed.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::NodeName;
use quorate_model::cluster::pod_network::{LINK_ANNOTATION, PodLink};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::Observation;
use quorate_model::spec::Plugin;

/// Two, so that one which loses all does not condemn the rest.
const PARTNERS: usize = 2;

/// From one node to another.
pub type Trip = (NodeName, NodeName);

/// The link that an earlier run has noted. A blank host's Node is left over from another.
pub fn proven(host: &Host, observed: &Observation) -> Option<PodLink> {
    let name = &host.name;
    let is_blank = observed.facts.get(name).is_some_and(|facts| facts.record.is_none());
    observed
        .node(name)
        .filter(|_| !is_blank && observed.moving_from(host).is_none())?
        .metadata
        .annotation(LINK_ANNOTATION)?
        .parse()
        .ok()
}

/// Gives each other node the network of its address, which a probe has yet to bear out.
pub(super) fn assume(cluster: &mut Cluster, observed: &Observation) {
    for host in cluster.hosts.values_mut().filter(|host| host.is_node() && cluster.settings.plugin == Plugin::Direct) {
        let network = observed
            .facts
            .get(&host.name)
            .and_then(|facts| Some(facts.interface_with(host.addresses.node_ip())?.network));
        let own = network
            .map(|own| if own.prefix_len() < own.max_prefix_len() { PodLink::On(own.trunc()) } else { PodLink::None });
        host.pod_link = proven(host, observed).or(own);
    }
}

/// Each node that is not proven, with those of its network that it is tried against.
fn partners<'a>(cluster: &'a Cluster, observed: &Observation) -> Vec<(&'a NodeName, Vec<&'a NodeName>)> {
    let mut by_link: BTreeMap<_, Vec<&Host>> = BTreeMap::new();
    for host in cluster.nodes().filter(|host| observed.facts.contains_key(&host.name)) {
        if let Some(PodLink::On(network)) = host.pod_link {
            by_link.entry(network).or_default().push(host);
        }
    }
    let mut all = Vec::new();
    for hosts in by_link.values_mut() {
        hosts.sort_by_cached_key(|host| (proven(host, observed).is_none(), !host.is_trusted()));
        let others = |own: &Host| {
            hosts.iter().map(|other| &other.name).filter(|other| **other != own.name).take(PARTNERS).collect()
        };
        all.extend(hosts.iter().filter(|host| proven(host, observed).is_none()).map(|host| (&host.name, others(host))));
    }
    all
}

pub fn trips(cluster: &Cluster, observed: &Observation) -> BTreeSet<Trip> {
    let pairs = partners(cluster, observed)
        .into_iter()
        .flat_map(|(own, others)| others.into_iter().map(move |other| (own, other)));
    pairs.flat_map(|(one, other)| [(one.clone(), other.clone()), (other.clone(), one.clone())]).collect()
}

/// A node stays on its link if packets pass both ways between it and any partner that stays.
pub fn settle(cluster: &mut Cluster, observed: &Observation, lost: &BTreeSet<Trip>) {
    let fails = |one: &NodeName, other: &NodeName| {
        lost.contains(&(one.clone(), other.clone())) || lost.contains(&(other.clone(), one.clone()))
    };
    let (tried, mut off) = (partners(cluster, observed), BTreeSet::<NodeName>::new());
    while let Some((name, _)) = tried.iter().find(|(own, others)| {
        !off.contains(*own)
            && !others.is_empty()
            && others.iter().all(|other| fails(own, other) || off.contains(*other))
    }) {
        off.insert((*name).clone());
    }
    for name in off {
        cluster.hosts.entry(name).and_modify(|host| host.pod_link = Some(PodLink::None));
    }
    super::addons::measure_mtu(cluster, observed);
}

#[cfg(test)]
mod tests {
    use quorate_model::testing::name;

    use super::*;

    fn links(lost: fn(u8, u8) -> bool) -> (Vec<String>, Option<u32>) {
        let mut cluster = quorate_model::testing::cluster();
        let observed = crate::testing::World::blank(&cluster).observed;
        assume(&mut cluster, &observed);
        let mut gone = BTreeSet::new();
        for (from, to) in (1..5).flat_map(|from| (1..5).map(move |to| (from, to))).filter(|(from, to)| lost(*from, *to))
        {
            gone.insert((name(&format!("n{from}")), name(&format!("n{to}"))));
        }
        let gone = &gone & &trips(&cluster, &observed);
        settle(&mut cluster, &observed, &gone);
        (cluster.nodes().map(|host| host.pod_link.unwrap().to_string()).collect(), cluster.settings.addons.mtu)
    }

    #[test]
    fn only_the_nodes_that_lose_pod_addresses_get_a_tunnel() {
        let [lan, none] = ["198.18.1.0/24", "none"];
        for (lost, wanted, mtu) in [
            ((|_, _| false) as fn(u8, u8) -> bool, [lan; 4], None),
            (|_, _| true, [none; 4], Some(1500)),
            (|from, _| from == 1, [none, lan, lan, lan], Some(1500)),
            (|from, to| from % 2 != to % 2, [lan, none, lan, none], Some(1500)),
            (|_, to| to == 4, [lan, lan, lan, none], Some(1500)),
        ] {
            assert_eq!(links(lost), (wanted.map(String::from).into(), mtu));
        }
    }
}
