//! From the objects to one node's rules and sets. The rules depend only on its own pods and their namespaces' policies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::leases::Lease;
use super::objects::{
    Direction, Namespace, NumberOrName, Pod, Policy, PolicyPeer, PolicyPort, PortName, Protocol, Selector,
};
use crate::sys::api::Objects;

#[derive(Default)]
pub struct World {
    pub pods: Objects<Pod>,
    pub namespaces: Objects<Namespace>,
    pub policies: Objects<Policy>,
    pub leases: BTreeSet<Lease>,
}

/// The default one lets nothing through.
#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    /// The cluster has no policy, so even a pod that is not known yet is open.
    pub is_open: bool,
    /// Each allows something. What none allows is dropped.
    pub ingress: Vec<Rule>,
    pub egress: Vec<Rule>,
}

#[derive(Debug, PartialEq)]
pub struct Rule {
    /// Of this node.
    pub pods: Vec<IpAddr>,
    pub peer: Peer,
    pub port: Port,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Peer {
    Any,
    In(Group),
    Block { range: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Port {
    Any,
    All(Protocol),
    Range(Protocol, u16, u16),
    /// Whichever the destination has under a name.
    Named(Protocol, Group),
}

/// Some pods of the cluster, which become a set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    scope: Scope,
    pods: Selector,
    /// With one, the set holds each address with that port's number.
    pub port: Option<PortName>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Only(String),
    Labelled(Selector),
}

pub type Element = (IpAddr, Option<u16>);

pub fn namespace_of(key: &str) -> &str {
    key.split('/').next().unwrap_or_default()
}

pub fn within<'a, T>(
    objects: &'a Objects<T>,
    namespace: &str,
) -> impl Iterator<Item = (&'a String, &'a T)> + use<'a, T> {
    // `0` follows `/`.
    objects.range(format!("{namespace}/")..format!("{namespace}0"))
}

impl World {
    pub fn rules(&self) -> Rules {
        if self.policies.is_empty() {
            return Rules { is_open: true, ..Rules::default() };
        }
        // An address whose pod is not known gets no rule, so a new pod is closed until it is.
        let mut local: BTreeMap<&str, Vec<(IpAddr, &Pod)>> = BTreeMap::new();
        for Lease { address, pod: key, uid } in &self.leases {
            let pod = self.pods.get(key).filter(|pod| pod.uid == *uid);
            local.entry(namespace_of(key)).or_default().extend(pod.map(|pod| (*address, pod)));
        }
        let [ingress, egress] = [Direction::Ingress, Direction::Egress].map(|direction| {
            local.iter().flat_map(|(namespace, pods)| self.rules_in(namespace, pods, direction)).collect()
        });
        Rules { is_open: false, ingress, egress }
    }

    fn rules_in(&self, namespace: &str, pods: &[(IpAddr, &Pod)], direction: Direction) -> Vec<Rule> {
        let (mut rules, mut open) = (Vec::new(), BTreeSet::from_iter(pods.iter().map(|(address, _)| *address)));
        for (_, Policy { spec }) in
            within(&self.policies, namespace).filter(|(_, own)| own.spec.policy_types.contains(&direction))
        {
            let selected =
                Vec::from_iter(pods.iter().copied().filter(|(_, pod)| spec.pod_selector.matches(&pod.labels)));
            selected.iter().for_each(|(address, _)| _ = open.remove(address));
            for allowance in if direction == Direction::Ingress { &spec.ingress } else { &spec.egress } {
                let mut peers = Vec::from_iter(allowance.peers.iter().filter_map(|own| peer(own, namespace)));
                peers.extend(allowance.peers.is_empty().then_some(Peer::Any));
                for (pods, port) in ports(&allowance.ports, &selected, direction) {
                    rules.extend(peers.iter().map(|peer| Rule {
                        pods: pods.clone(),
                        peer: peer.clone(),
                        port: port.clone(),
                    }));
                }
            }
        }
        rules.insert(0, Rule { pods: open.into_iter().collect(), peer: Peer::Any, port: Port::Any });
        rules.retain(|rule| !rule.pods.is_empty());
        rules
    }

    pub fn members(&self, group: &Group) -> BTreeSet<Element> {
        let of_pod = |(key, pod): (&String, &Pod)| self.elements(group, key, pod);
        match &group.scope {
            Scope::Only(namespace) => within(&self.pods, namespace).flat_map(of_pod).collect(),
            Scope::Labelled(selector) => {
                let namespaces = self.namespaces.iter().filter(|(_, own)| selector.matches(&own.metadata.labels));
                namespaces.flat_map(|(name, _)| within(&self.pods, name)).flat_map(of_pod).collect()
            }
        }
    }

    /// What one pod adds to a group's set.
    pub fn elements(&self, group: &Group, key: &str, pod: &Pod) -> Vec<Element> {
        let is_in_scope = match (&group.scope, namespace_of(key)) {
            (Scope::Only(only), namespace) => only == namespace,
            (Scope::Labelled(selector), namespace) => {
                self.namespaces.get(namespace).is_some_and(|own| selector.matches(&own.metadata.labels))
            }
        };
        if !is_in_scope || !group.pods.matches(&pod.labels) {
            return Vec::new();
        }
        let ports = group.port.as_ref().map_or(vec![None], |name| pod.ports_named(name).map(Some).collect());
        pod.addresses.iter().flat_map(|address| ports.iter().map(|port| (*address, *port))).collect()
    }
}

/// `None` for a block that cannot be read, which then allows nothing.
fn peer(peer: &PolicyPeer, namespace: &str) -> Option<Peer> {
    let Some(block) = &peer.ip_block else {
        let scope = peer.namespace_selector.clone().map_or(Scope::Only(namespace.to_owned()), Scope::Labelled);
        return Some(Peer::In(Group { scope, pods: peer.pod_selector.clone().unwrap_or_default(), port: None }));
    };
    let read = |text: &String| text.parse().ok().map(|range: IpNet| range.trunc());
    let (range, mut except) = (read(&block.cidr)?, block.except.iter().map(read).collect::<Option<Vec<_>>>()?);
    except.retain(|other| other.addr().is_ipv4() == range.addr().is_ipv4());
    // nftables refuses ranges that overlap.
    Some(Peer::Block { range, except: IpNet::aggregate(&except) })
}

/// Each port, with those of the selected pods for which it holds.
fn ports(written: &[PolicyPort], selected: &[(IpAddr, &Pod)], direction: Direction) -> Vec<(Vec<IpAddr>, Port)> {
    let for_all = |port| vec![(Vec::from_iter(selected.iter().map(|(address, _)| *address)), port)];
    let one = |&PolicyPort { protocol, ref port, end_port }: &PolicyPort| match port {
        None => for_all(Port::All(protocol)),
        Some(NumberOrName::Number(first)) => for_all(Port::Range(protocol, *first, end_port.unwrap_or(*first))),
        Some(NumberOrName::Name(name)) => {
            let name = PortName(protocol, name.clone());
            if direction == Direction::Egress {
                let everywhere =
                    Group { scope: Scope::Labelled(Selector::default()), pods: Selector::default(), port: Some(name) };
                return for_all(Port::Named(protocol, everywhere));
            }
            let numbers =
                selected.iter().flat_map(|(address, pod)| pod.ports_named(&name).map(|number| (*address, number)));
            numbers.map(|(address, number)| (vec![address], Port::Range(protocol, number, number))).collect()
        }
    };
    if written.is_empty() { for_all(Port::Any) } else { written.iter().flat_map(one).collect() }
}

impl Rules {
    pub fn groups(&self) -> BTreeSet<&Group> {
        let mut groups = BTreeSet::new();
        for rule in self.ingress.iter().chain(&self.egress) {
            if let Peer::In(group) = &rule.peer {
                groups.insert(group);
            }
            if let Port::Named(_, group) = &rule.port {
                groups.insert(group);
            }
        }
        groups
    }
}
