//! Firewall rules that cut the survivor off from its real peers, and lead their addresses to stand-ins.
//!
//! A member that came back while its stand-in runs would vote and acknowledge under the same ID. The rules go by
//! port and not by source, since a peer's connections may come from any of its addresses.

use crate::sys::state::HostState;
use anyhow::Context;
use quorate_model::rpc::RedirectPeers;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use quorate_model::base::ETCD_PEER_PORT;
use quorate_shared::command::{run, run_with_input};

const TABLE: &str = "inet quorate_recovery";
/// For iptables: the table, the built-in chain, and the chain that it jumps to.
const CHAINS: [(&str, &str, &str); 4] = [
    ("filter", "INPUT", "QUORATE-RECOVERY-IN"),
    ("filter", "OUTPUT", "QUORATE-RECOVERY-OUT"),
    ("nat", "OUTPUT", "QUORATE-RECOVERY"),
    ("nat", "POSTROUTING", "QUORATE-RECOVERY-SOURCE"),
];

#[derive(Debug)]
pub struct Rules {
    /// Where the host's own member listens, if its peers are to be kept from it.
    pub port: Option<u16>,
    /// Refused and not dropped, since a starting stand-in asks each peer in turn.
    pub refused: Vec<SocketAddr>,
    /// From a peer's address to a stand-in's, or to the one that it has moved to. These come first.
    pub redirects: Vec<(SocketAddr, SocketAddr)>,
}

#[derive(Clone, Copy)]
pub enum Firewall {
    Nftables,
    Iptables { v6: bool },
}

impl Firewall {
    /// The first that can redirect connections in the family of `own`. Changes no rule.
    pub async fn find(own: IpAddr) -> Option<Self> {
        let peer = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), ETCD_PEER_PORT);
        let sample = Rules { port: Some(peer.port()), refused: vec![peer], redirects: vec![(peer, peer)] };
        if run_with_input("nft", &["--check", "--file", "-"], &sample.for_nftables()).await.is_ok() {
            return Some(Self::Nftables);
        }
        let v6 = own.is_ipv6();
        iptables(v6, "nat", &["-S", "OUTPUT"]).await.ok().map(|_| Self::Iptables { v6 })
    }

    /// Replaces any earlier rules, with no gap.
    pub async fn raise(self, rules: &Rules) -> Result<()> {
        let Self::Iptables { v6 } = self else {
            return run_with_input("nft", &["--file", "-"], &rules.for_nftables()).await.map(drop);
        };
        let restore = if v6 { "ip6tables-restore" } else { "iptables-restore" };
        run_with_input(restore, &["--wait", "--noflush"], &rules.for_iptables(v6)).await?;
        for (table, hook, chain) in CHAINS {
            if iptables(v6, table, &["-C", hook, "-j", chain]).await.is_err() {
                iptables(v6, table, &["-I", hook, "-j", chain]).await?;
            }
        }
        Ok(())
    }
}

pub async fn redirect(state: Arc<HostState>, RedirectPeers(redirects): RedirectPeers) -> Result<()> {
    state.require_lock()?;
    super::refuse_while_unfinished(&state)?;
    let Some((first, _)) = redirects.first() else { return lift().await };
    let firewall = Firewall::find(first.ip()).await.context("the host has neither nft nor iptables")?;
    firewall.raise(&Rules { port: None, refused: Vec::new(), redirects }).await
}

/// Removes the rules, whichever tool made them.
pub async fn lift() -> Result<()> {
    if run("nft", &[&format!("list table {TABLE}")]).await.is_ok() {
        run("nft", &[&format!("delete table {TABLE}")]).await?;
    }
    for v6 in [false, true] {
        for (table, hook, chain) in CHAINS {
            if iptables(v6, table, &["-S", chain]).await.is_ok() {
                while iptables(v6, table, &["-D", hook, "-j", chain]).await.is_ok() {}
                iptables(v6, table, &["-F", chain]).await?;
                iptables(v6, table, &["-X", chain]).await?;
            }
        }
    }
    Ok(())
}

async fn iptables(v6: bool, table: &str, args: &[&str]) -> Result<String> {
    run(if v6 { "ip6tables" } else { "iptables" }, &[&["--wait", "-t", table], args].concat()).await
}

impl Rules {
    fn ends(&self) -> impl Iterator<Item = (&str, u16)> {
        self.port.into_iter().flat_map(|port| [("dport", port), ("sport", port)])
    }

    /// A connection has its source from the route to the old address, and a peer refuses one that the certificate lacks.
    fn masqueraded(&self) -> impl Iterator<Item = &SocketAddr> {
        self.redirects.iter().map(|(_, to)| to).filter(|_| self.port.is_none())
    }

    fn for_nftables(&self) -> String {
        let family = |peer: &SocketAddr| if peer.is_ipv6() { "ip6" } else { "ip" };
        let to = |peer: &SocketAddr| format!("{} daddr {} tcp dport {}", family(peer), peer.ip(), peer.port());
        let mut lines =
            vec![format!("add table {TABLE}"), format!("delete table {TABLE}"), format!("add table {TABLE}")];
        let mut chain = |name: &str, hook: &str, rules: Vec<String>| {
            lines.push(format!("add chain {TABLE} {name} {{ type {hook}; }}"));
            lines.extend(rules.iter().map(|rule| format!("add rule {TABLE} {name} {rule}")));
        };
        let drops = self.ends().map(|(end, port)| format!("iifname != \"lo\" tcp {end} {port} drop"));
        chain("from_peers", "filter hook input priority -10", drops.collect());
        let redirect = |(from, local): &(_, SocketAddr)| format!("{} dnat {} to {local}", to(from), family(from));
        chain("to_stand_ins", "nat hook output priority -110", self.redirects.iter().map(redirect).collect());
        let masquerade = |peer| format!("{} ct status dnat masquerade", to(peer));
        chain("to_moved", "nat hook postrouting priority 90", self.masqueraded().map(masquerade).collect());
        // A redirected connection has its new address by now.
        let refuse = |peer| format!("{} reject with tcp reset", to(peer));
        chain("to_peers", "filter hook output priority -10", self.refused.iter().map(refuse).collect());
        lines.join("\n") + "\n"
    }

    fn for_iptables(&self, v6: bool) -> String {
        let [incoming, outgoing, nat, source] = CHAINS.map(|(_, _, chain)| chain);
        let to = |peer: &SocketAddr| format!("-d {} -p tcp --dport {}", peer.ip(), peer.port());
        let mut lines = vec![format!("*filter\n:{incoming} - [0:0]\n:{outgoing} - [0:0]")];
        lines.extend(self.ends().map(|(end, port)| format!("-A {incoming} ! -i lo -p tcp --{end} {port} -j DROP")));
        for peer in self.refused.iter().filter(|peer| peer.is_ipv6() == v6) {
            lines.push(format!("-A {outgoing} {} -j REJECT --reject-with tcp-reset", to(peer)));
        }
        lines.push(format!("COMMIT\n*nat\n:{nat} - [0:0]\n:{source} - [0:0]"));
        for (from, local) in self.redirects.iter().filter(|(from, _)| from.is_ipv6() == v6) {
            lines.push(format!("-A {nat} {} -j DNAT --to-destination {local}", to(from)));
        }
        for peer in self.masqueraded().filter(|peer| peer.is_ipv6() == v6) {
            lines.push(format!("-A {source} {} -m conntrack --ctstate DNAT -j MASQUERADE", to(peer)));
        }
        lines.join("\n") + "\nCOMMIT\n"
    }
}
