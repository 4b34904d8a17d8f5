//! Finds the firewall chains that drop something. This does not evaluate a ruleset: it only points to where to look
//! once a probe has failed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    Incoming,
    Outgoing,
}

/// What a rule picks out for dropping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Drops {
    /// From the first to the second, inclusive.
    Ports(u16, u16),
    BySize,
    /// A policy, or a rule that names no port.
    Anything,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Filter {
    pub direction: Direction,
    pub drops: Drops,
    /// Such as "nftables table inet filter, chain input".
    pub place: String,
}

impl Filter {
    pub fn names(&self, port: u16) -> bool {
        matches!(self.drops, Drops::Ports(first, last) if (first..=last).contains(&port))
    }
}

#[derive(Default)]
struct Chain<'a> {
    direction: Option<Direction>,
    drops: BTreeSet<Drops>,
    jumps: Vec<&'a str>,
}

type Chains<'a> = BTreeMap<&'a str, Chain<'a>>;

/// Reads what `nft list table` prints for `table`, such as "inet filter".
pub fn from_nft(table: &str, listed: &str) -> Vec<Filter> {
    let mut chains = Chains::new();
    let mut current = None;
    for line in listed.lines() {
        let rule = line.split(" comment \"").next().unwrap_or(line);
        let words: Vec<&str> = rule.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty()).collect();
        match (&words[..], current) {
            (["chain", name, ..], _) => current = Some(*name),
            (["}"], _) => current = None,
            (_, Some(name)) => {
                let chain = chains.entry(name).or_default();
                chain.direction = chain.direction.or(after(&words, &["hook"]).next().and_then(direction_of));
                chain.jumps.extend(after(&words, &["jump", "goto"]));
                if words.contains(&"drop") || words.contains(&"reject") {
                    chain.drops.extend(dropped_by(&words));
                }
            }
            (_, None) => {}
        }
    }
    reachable(&chains, &format!("nftables table {table}"))
}

/// Reads what `iptables -S` prints.
pub fn from_iptables(program: &str, listed: &str) -> Vec<Filter> {
    let mut chains = Chains::new();
    for line in listed.lines() {
        let words: Vec<&str> = line.split([' ', ',']).collect();
        let ["-P" | "-A", name, rule @ ..] = &words[..] else { continue };
        let chain = chains.entry(name).or_default();
        chain.direction = direction_of(&name.to_ascii_lowercase());
        chain.jumps.extend(after(rule, &["-j", "-g"]));
        if rule.contains(&"DROP") || rule.contains(&"REJECT") {
            chain.drops.extend(dropped_by(rule));
        }
    }
    reachable(&chains, program)
}

fn after<'a>(words: &[&'a str], keys: &[&str]) -> impl Iterator<Item = &'a str> {
    words.windows(2).filter(|pair| keys.contains(&pair[0])).map(|pair| pair[1])
}

fn direction_of(hook: &str) -> Option<Direction> {
    match hook {
        "ingress" | "prerouting" | "input" => Some(Direction::Incoming),
        "output" | "postrouting" | "egress" => Some(Direction::Outgoing),
        _ => None,
    }
}

fn dropped_by(words: &[&str]) -> Vec<Drops> {
    // After `reject with` comes the answer, which is often ICMP.
    let matches: Vec<&str> = words.iter().copied().take_while(|word| !matches!(*word, "reject" | "-j")).collect();
    let harmless = ["udp", "icmp", "icmpv6", "invalid", "INVALID", "fib", "127.0.0.0/8", "127.0.0.1", "::1"];
    if matches.iter().any(|word| harmless.contains(word)) {
        return Vec::new();
    }
    if matches.contains(&"length") {
        return vec![Drops::BySize];
    }
    let range = |word: &&str| {
        let (first, last) = word.split_once(['-', ':']).unwrap_or((word, word));
        Some(Drops::Ports(first.parse().ok()?, last.parse().ok()?))
    };
    let is_port_key = |word: &&&str| matches!(word.trim_matches('-'), "dport" | "sport" | "dports" | "sports");
    let listed = matches.iter().skip_while(|word| !is_port_key(word)).skip(1).skip_while(|word| **word == "{");
    let ports: Vec<Drops> = listed.map_while(range).collect();
    if ports.is_empty() || matches.contains(&"!") { vec![Drops::Anything] } else { ports }
}

/// The dropping chains that traffic to or from the host itself can reach.
fn reachable(chains: &Chains, owner: &str) -> Vec<Filter> {
    let mut open: Vec<_> = chains.iter().filter_map(|(&name, chain)| Some((name, chain.direction?))).collect();
    let (mut seen, mut filters) = (BTreeSet::new(), Vec::new());
    while let Some((name, direction)) = open.pop() {
        // Kubernetes' own chains reject traffic to Services, never to the hosts.
        if let Some(chain) = chains.get(name).filter(|_| !name.starts_with("KUBE-") && seen.insert((name, direction))) {
            let place = format!("{owner}, chain {}", name.escape_debug());
            filters.extend(chain.drops.iter().map(|&drops| Filter { direction, drops, place: place.clone() }));
            open.extend(chain.jumps.iter().map(|&next| (next, direction)));
        }
    }
    filters.sort();
    filters
}

#[cfg(test)]
mod tests {
    use super::*;

    fn brief(filters: &[Filter]) -> Vec<String> {
        filters.iter().map(|filter| format!("{:?} {:?} {}", filter.direction, filter.drops, filter.place)).collect()
    }

    #[test]
    fn nft_chains_are_followed_from_their_hooks() {
        let listed = r#"table inet site {
            chain input {
                type filter hook input priority filter; policy accept;
                ct state invalid drop
                tcp dport 22 accept comment "never drop this"
                iifname vmap { "eth0" : goto zone, "eth1" : jump input }
            }
            chain zone {
                tcp dport { 2379-2380, 6443 } counter packets 3 bytes 180 reject with icmp port-unreachable
            }
            chain forward {
                type filter hook forward priority filter; policy drop;
            }
            chain output {
                type filter hook output priority filter; policy drop;
                meta length > 1200 drop
            }
        }"#;
        let expected = [
            "Incoming Ports(2379, 2380) nftables table inet site, chain zone",
            "Incoming Ports(6443, 6443) nftables table inet site, chain zone",
            "Outgoing BySize nftables table inet site, chain output",
            "Outgoing Anything nftables table inet site, chain output",
        ];
        assert_eq!(brief(&from_nft("inet site", listed)), expected);
    }

    #[test]
    fn iptables_chains_are_read_without_those_of_kubernetes() {
        let listed = "-P INPUT DROP\n-P FORWARD DROP\n-P OUTPUT ACCEPT\n-N site\n-A OUTPUT -j site\n\
            -A OUTPUT -j KUBE-SERVICES\n-A KUBE-SERVICES -d 10.96.0.10/32 -p tcp -m tcp --dport 53 -j REJECT\n\
            -A site -p tcp -m multiport --dports 2379:2380,10250 -j DROP\n-A site -p udp -j DROP";
        let expected = [
            "Incoming Anything iptables, chain INPUT",
            "Outgoing Ports(2379, 2380) iptables, chain site",
            "Outgoing Ports(10250, 10250) iptables, chain site",
        ];
        assert_eq!(brief(&from_iptables("iptables", listed)), expected);
    }
}
