//! Masquerades pod traffic that leaves the pod range, and lets pod traffic be forwarded.
//!
//! In nftables a packet must pass every table, so accepting it in one's own achieves nothing. The accepting rules go
//! at the end of each forward chain that drops by default, where the operator's explicit rules still come first.

use anyhow::{Result, ensure};
use ipnet::IpNet;
use quorate_shared::command;
use quorate_shared::command::{run, run_with_input};

const TABLE: &str = "quorate";
/// On each rule that lives in someone else's chain.
const COMMENT: &str = "quorate-pods";
const WAIT_FOR_LOCK: [&str; 2] = ["-w", "5"];

pub struct Firewall {
    pods: IpNet,
    /// Quorate's table as nft listed it just after it was written.
    written: Option<String>,
}

impl Firewall {
    pub fn new(pods: IpNet) -> Self {
        Self { pods: pods.trunc(), written: None }
    }

    /// Changes nothing when the rules are in place.
    pub async fn ensure(&mut self) -> Result<()> {
        let (family, iptables, multicast) = match self.pods {
            IpNet::V4(_) => ("ip", "iptables", "224.0.0.0/4"),
            IpNet::V6(_) => ("ip6", "ip6tables", "ff00::/8"),
        };
        let has_iptables = command::is_installed(iptables);
        let with_nft = self.ensure_nft(family, multicast, has_iptables).await;
        if !has_iptables {
            ensure!(command::is_installed("nft"), "pods cannot reach the outside: install nftables or iptables");
            return with_nft;
        }
        let pods = self.pods.to_string();
        if with_nft.is_err() {
            let rule = ["-s", &pods, "!", "-d", &pods, "-m", "addrtype", "!", "--dst-type", "MULTICAST"];
            append_once(iptables, "nat", "POSTROUTING", &rule, "MASQUERADE").await?;
        }
        if rules(iptables, "filter", "FORWARD").await?.lines().any(|line| line == "-P FORWARD DROP") {
            append_once(iptables, "filter", "FORWARD", &["-s", &pods], "ACCEPT").await?;
            append_once(iptables, "filter", "FORWARD", &["-d", &pods], "ACCEPT").await?;
        }
        Ok(())
    }

    async fn ensure_nft(&mut self, family: &str, multicast: &str, has_iptables: bool) -> Result<()> {
        let pods = self.pods;
        let list = ["list", "table", family, TABLE];
        if self.written.is_none() || run("nft", &list).await.ok() != self.written {
            // One transaction, so no packet sees the table empty.
            let script = format!(
                "add table {family} {TABLE}
                 delete table {family} {TABLE}
                 add table {family} {TABLE}
                 add chain {family} {TABLE} postrouting {{ type nat hook postrouting priority 100; }}
                 add rule {family} {TABLE} postrouting {family} daddr {multicast} return
                 add rule {family} {TABLE} postrouting {family} saddr {pods} {family} daddr != {pods} masquerade\n"
            );
            run_with_input("nft", &["-f", "-"], &script).await?;
            self.written = Some(run("nft", &list).await?);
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
    let own = [format!("table ip {TABLE}"), format!("table ip6 {TABLE}")];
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

async fn append_once(iptables: &str, table: &str, chain: &str, matches: &[&str], target: &str) -> Result<()> {
    let end = ["-m", "comment", "--comment", COMMENT, "-j", target];
    let arguments = |verb| [&WAIT_FOR_LOCK[..], &["-t", table, verb, chain], matches, &end].concat();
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
