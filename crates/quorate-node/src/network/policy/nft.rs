//! Rules and sets in the language of nftables. Only addresses and numbers reach it, and no text of a user's.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::compile::{Element, Group, Peer, Port, Rule, Rules};
use super::objects::Protocol;
use crate::network::BRIDGE;

pub const TABLE: &str = "inet quorate-policy";
/// On a pod's packet that IPVS is about to send on. kube-proxy uses lower bits.
const FROM_POD: &str = "0x10000";
/// Each with the suffix of its sets, and the type of their addresses.
const FAMILIES: [(&str, u8); 2] = [("ip", 4), ("ip6", 6)];

/// The number in the names of each group's two sets.
pub type SetNumbers = BTreeMap<Group, u64>;

pub fn family(address: IpAddr) -> (&'static str, u8) {
    FAMILIES[usize::from(address.is_ipv6())]
}

pub fn set_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("{{ {} }}", Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", "))
}

/// Replaces the table by one with its hooks and no rules. After a Service's address is translated, a packet passes
/// `forward`, also on its way between two ports of the bridge. IPVS takes it in and sends it out instead.
pub fn fresh_table(ipvs_services: &[IpNet]) -> String {
    let known = "ct state established,related accept; icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept";
    let hook =
        |name: &str, rules: String| format!("chain {name} {{ type filter hook {name} priority -1; {rules}; }}\n");
    let marked = |range: &IpNet| {
        format!("{} daddr {range} meta mark set meta mark | {FROM_POD} accept; ", family(range.addr()).0)
    };
    let to_ipvs: String = ipvs_services.iter().map(marked).collect();
    let mut hooks = hook("forward", format!("{known}; iifname {BRIDGE} jump egress; oifname {BRIDGE} jump ingress"))
        + &hook("input", format!("iifname != {BRIDGE} accept; {known}; {to_ipvs}jump egress"));
    if !ipvs_services.is_empty() {
        let rules =
            format!("meta mark & {FROM_POD} != 0 jump egress; oifname {BRIDGE} fib saddr type != local jump ingress");
        hooks += &hook("output", format!("{known}; {rules}"));
    }
    format!(
        "add table {TABLE}\ndelete table {TABLE}\ntable {TABLE} {{\nchain ingress {{\n}}\nchain egress {{\n}}\n{hooks}}}\n"
    )
}

pub fn add_sets(number: u64, group: &Group) -> String {
    let port = if group.port.is_some() { " . inet_service" } else { "" };
    FAMILIES.map(|(_, ip)| format!("add set {TABLE} s{number}v{ip} {{ type ipv{ip}_addr{port}; }}\n")).concat()
}

pub fn delete_sets(number: u64) -> String {
    FAMILIES.map(|(_, ip)| format!("delete set {TABLE} s{number}v{ip}\n")).concat()
}

/// `verb` is `add` or `delete`.
pub fn elements(verb: &str, number: u64, all: impl IntoIterator<Item = Element>) -> String {
    let mut by_family: BTreeMap<u8, Vec<String>> = BTreeMap::new();
    for (address, port) in all {
        let text = port.map_or(address.to_string(), |port| format!("{address} . {port}"));
        by_family.entry(family(address).1).or_default().push(text);
    }
    by_family.iter().map(|(ip, texts)| format!("{verb} element {TABLE} s{number}v{ip} {}\n", set_of(texts))).collect()
}

pub fn chains(rules: &Rules, numbers: &SetNumbers) -> String {
    let chain = |name: &str, own: &[Rule], ends: [&str; 2]| {
        let lines = own.iter().flat_map(|rule| FAMILIES.map(|family| line(rule, family, ends, numbers))).flatten();
        let lines = lines.chain((!rules.is_open).then(|| "counter drop".to_owned()));
        format!("flush chain {TABLE} {name}\n")
            + &String::from_iter(lines.map(|line| format!("add rule {TABLE} {name} {line}\n")))
    };
    chain("ingress", &rules.ingress, ["daddr", "saddr"]) + &chain("egress", &rules.egress, ["saddr", "daddr"])
}

/// `None` if the rule means no packet of this family.
fn line(rule: &Rule, own @ (ip, version): (&str, u8), [near, far]: [&str; 2], numbers: &SetNumbers) -> Option<String> {
    let pods =
        Some(Vec::from_iter(rule.pods.iter().filter(|pod| family(**pod) == own))).filter(|pods| !pods.is_empty())?;
    let set = |group| Some(format!("@s{}v{version}", numbers.get(group)?));
    let peer = match &rule.peer {
        Peer::Any => String::new(),
        Peer::In(group) => format!("{ip} {far} {}", set(group)?),
        Peer::Block { range, .. } if family(range.addr()) != own => return None,
        Peer::Block { range, except } if except.is_empty() => format!("{ip} {far} {range}"),
        Peer::Block { range, except } => format!("{ip} {far} {range} {ip} {far} != {}", set_of(except)),
    };
    // The numbers need no /etc/protocols.
    let words = |protocol: &Protocol| [("tcp", 6), ("udp", 17), ("sctp", 132)][*protocol as usize];
    let port = match &rule.port {
        Port::Any => String::new(),
        Port::All(protocol) => format!("meta l4proto {}", words(protocol).1),
        Port::Range(protocol, first, last) if first == last => format!("{} dport {first}", words(protocol).0),
        Port::Range(protocol, first, last) => format!("{} dport {first}-{last}", words(protocol).0),
        Port::Named(protocol, group) => format!("{ip} daddr . {} dport {}", words(protocol).0, set(group)?),
    };
    Some(format!("{ip} {near} {} {peer} {port} return", set_of(pods)))
}
