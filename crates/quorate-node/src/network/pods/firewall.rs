//! Masquerades pod traffic that leaves the pod range, lets pod traffic be forwarded and no other, and guards the tunnel.
//!
//! In nftables a packet must pass every table, so accepting it in one's own achieves nothing. The accepting rules go
//! at the end of each forward chain that drops by default, where the operator's explicit rules still come first.

use crate::network::policy::nft::{self, family, set_of};
use crate::network::{BRIDGE, TUNNEL};
use anyhow::Result;
use ipnet::IpNet;
use quorate_model::cluster::pod_network::TUNNEL_PORT;
use quorate_shared::command;
use quorate_shared::command::{run, run_with_input};
use std::collections::BTreeSet;
use std::net::IpAddr;

const TABLE: &str = "quorate";
/// On each rule that lives in someone else's chain.
const COMMENT: &str = "quorate-pods";
const WAIT_FOR_LOCK: [&str; 2] = ["-w", "5"];

pub struct Firewall {
    pods: IpNet,
    /// Quorate's table as it was last written, and as nft listed it just after.
    written: Option<(String, String)>,
}

/// What the rules depend on, beside the pod range.
#[derive(Default)]
pub struct Surroundings {
    /// The indexes of the interfaces between which nothing is forwarded but for pods and Services.
    pub cards: BTreeSet<u32>,
    /// The nodes that this one has a tunnel to.
    pub tunnel_ends: BTreeSet<IpAddr>,
}

impl Firewall {
    pub fn new(pods: IpNet) -> Self {
        Self { pods: pods.trunc(), written: None }
    }

    /// Changes nothing when the rules are in place.
    pub async fn ensure(&mut self, surroundings: &Surroundings) -> Result<()> {
        let iptables = if self.pods.addr().is_ipv4() { "iptables" } else { "ip6tables" };
        let (has_iptables, pods) = (command::is_installed(iptables), self.pods.to_string());
        self.ensure_nft(self.table(surroundings), has_iptables).await?;
        if has_iptables && rules(iptables, "filter", "FORWARD").await?.lines().any(|line| line == "-P FORWARD DROP") {
            accept_once(iptables, ["-s", &pods]).await?;
            accept_once(iptables, ["-d", &pods]).await?;
        }
        Ok(())
    }

    fn table(&self, Surroundings { cards, tunnel_ends }: &Surroundings) -> String {
        let (pods, (ip, _)) = (self.pods, family(self.pods.addr()));
        let multicast = if ip == "ip" { "224.0.0.0/4" } else { "ff00::/8" };
        let (mut input, mut forward) = (String::new(), String::new());
        if !tunnel_ends.is_empty() {
            // Pods that started before the first tunnel have a larger MTU than it has.
            forward += &format!("oifname {TUNNEL} tcp flags syn tcp option maxseg size set rt mtu\n");
        }
        let ends = Vec::from_iter(tunnel_ends.iter().filter(|end| family(**end).0 == ip));
        if !ends.is_empty() {
            // Whoever may send to the tunnel's port may pose as any pod.
            input += &format!("udp dport {TUNNEL_PORT} {ip} saddr != {} drop\n", set_of(&ends));
            forward += &format!("iifname {BRIDGE} udp dport {TUNNEL_PORT} {ip} daddr {} drop\n", set_of(&ends));
        }
        if !cards.is_empty() {
            let between = format!("iif {0} oif {0}", set_of(cards));
            forward += &format!(
                "ct state established,related accept\nct status dnat accept\n{between} {ip} daddr != {pods} drop\n"
            );
        }
        format!(
            "table {ip} {TABLE} {{
                chain postrouting {{
                    type nat hook postrouting priority 100
                    {ip} daddr {multicast} return
                    {ip} saddr {pods} {ip} daddr != {pods} masquerade
                }}
                chain input {{\ntype filter hook input priority 0\n{input}}}
                chain forward {{\ntype filter hook forward priority 0\n{forward}}}
            }}\n"
        )
    }

    async fn ensure_nft(&mut self, table: String, has_iptables: bool) -> Result<()> {
        let (pods, (family, _)) = (self.pods, family(self.pods.addr()));
        let list = ["list", "table", family, TABLE];
        let listed = run("nft", &list).await.unwrap_or_default();
        if self.written != Some((table.clone(), listed)) {
            // One transaction, so no packet sees the table empty.
            let script = format!("add table {family} {TABLE}\ndelete table {family} {TABLE}\n{table}");
            run_with_input("nft", &["-f", "-"], &script).await?;
            self.written = Some((table, run("nft", &list).await?));
        }

        for chain in forward_chains().await? {
            // iptables may refuse to read its own table once nft has written to it.
            let left_to_iptables = has_iptables && chain.name == "FORWARD" && chain.family != "inet";
            let applies = chain.family == family || chain.family == "inet";
            // An `inet` chain may hold the other family's rules already.
            let own = format!("{family} saddr {pods} accept comment");
            if chain.drops && applies && !left_to_iptables && !chain.listed().await?.contains(&own) {
                let rule =
                    |end| format!("add rule {} {family} {end} {pods} accept comment \"{COMMENT}\"\n", chain.id());
                run_with_input("nft", &["-f", "-"], &(rule("saddr") + &rule("daddr"))).await?;
            }
        }
        Ok(())
    }
}

pub async fn remove() -> Result<()> {
    for iptables in ["iptables", "ip6tables"].into_iter().filter(|program| command::is_installed(program)) {
        for (table, chain) in [("nat", "POSTROUTING"), ("filter", "FORWARD")] {
            // A table that cannot be listed, as on a kernel without IPv6, holds nothing of Quorate's.
            let listed = rules(iptables, table, chain).await.unwrap_or_default();
            for rule in listed.lines().filter(|rule| rule.contains(&format!("--comment {COMMENT} "))) {
                let delete = WAIT_FOR_LOCK.into_iter().chain(["-t", table, "-D"]).chain(rule.split(' ').skip(1));
                run(iptables, &delete.collect::<Vec<_>>()).await?;
            }
        }
    }
    if !command::is_installed("nft") {
        return Ok(());
    }
    let Ok(tables) = run("nft", &["list", "tables"]).await else { return Ok(()) };
    let own = [format!("table ip {TABLE}"), format!("table ip6 {TABLE}"), format!("table {}", nft::TABLE)];
    let mut script: Vec<_> = own.iter().filter(|own| tables.lines().any(|line| line == *own)).cloned().collect();
    for chain in forward_chains().await? {
        script.extend(chain.own_handles().await?.iter().map(|handle| format!("rule {} handle {handle}", chain.id())));
    }
    let script: String = script.iter().map(|object| format!("delete {object}\n")).collect();
    run_with_input("nft", &["-f", "-"], &script).await.map(drop)
}

async fn rules(iptables: &str, table: &str, chain: &str) -> Result<String> {
    run(iptables, &[&WAIT_FOR_LOCK[..], &["-t", table, "-S", chain]].concat()).await
}

async fn accept_once(iptables: &str, matches: [&str; 2]) -> Result<()> {
    let end = ["-m", "comment", "--comment", COMMENT, "-j", "ACCEPT"];
    let arguments = |verb| [&WAIT_FOR_LOCK[..], &[verb, "FORWARD"], &matches, &end].concat();
    if run(iptables, &arguments("-C")).await.is_err() {
        run(iptables, &arguments("-A")).await?;
    }
    Ok(())
}

struct ForwardChain {
    family: String,
    table: String,
    name: String,
    drops: bool,
}

impl ForwardChain {
    fn id(&self) -> String {
        format!("{} {} {}", self.family, self.table, self.name)
    }

    async fn listed(&self) -> Result<String> {
        run("nft", &["-a", "list", "chain", &self.family, &self.table, &self.name]).await
    }

    async fn own_handles(&self) -> Result<Vec<u64>> {
        let listed = self.listed().await?;
        let marker = format!("comment \"{COMMENT}\" # handle ");
        Ok(listed.lines().filter_map(|line| line.split_once(&marker)?.1.trim().parse().ok()).collect())
    }
}

async fn forward_chains() -> Result<Vec<ForwardChain>> {
    // A name goes back into nft's own language, so one that would need quoting is left alone.
    let plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let (mut table, mut chain, mut found) = (None, None, Vec::new());
    let listed = run("nft", &["list", "chains"]).await?;
    for line in listed.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["table", family, name, "{", ..] => table = plain(name).then_some((family, name)),
            ["table", ..] => table = None,
            ["chain", name, "{", ..] => chain = plain(name).then_some(name),
            ["chain", ..] => chain = None,
            ["type", "filter", "hook", "forward", ..] => {
                found.extend(table.zip(chain).map(|((family, table), name)| ForwardChain {
                    family: family.to_owned(),
                    table: table.to_owned(),
                    name: name.to_owned(),
                    drops: line.contains("policy drop"),
                }));
            }
            _ => {}
        }
    }
    Ok(found)
}
