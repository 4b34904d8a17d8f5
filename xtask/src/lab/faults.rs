//! What can go wrong with a host and its network.

use anyhow::{Result, ensure};

use super::network::{self, NETWORKS, SWITCH};
use super::{Host, Lab, OPERATOR, disk, write_file};
use crate::process::Run;

/// The operator's address on each network. Faults between hosts leave it alone.
const OPERATOR_ADDRESSES: [&str; 2] = [OPERATOR, "198.18.2.1"];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Direction {
    In,
    Out,
    Both,
}

impl Lab {
    /// Drops TCP connections to `port` in the host's own firewall, until it is healed or powered off.
    pub fn block_port(&self, host: Host, port: u16, direction: Direction) -> Result<()> {
        let chain = |hook: &str, card: &str| {
            format!("chain {hook} {{ type filter hook {hook} priority 0; {card} \"eth*\" tcp dport {port} drop; }}\n")
        };
        let input = if direction == Direction::Out { String::new() } else { chain("input", "iifname") };
        let output = if direction == Direction::In { String::new() } else { chain("output", "oifname") };
        nft(&host.namespace(), &format!("table inet firewall {{\n{input}{output}}}\n"))
    }

    /// Loses packets of over `bytes` between this host and the others, in silence, as a tunnel with a low MTU does.
    pub fn black_hole(&self, host: Host, bytes: u16) -> Result<()> {
        drop_on_switch(host, &format!("meta length > {bytes}"))
    }

    /// Loses all traffic between this host and the others. The operator still reaches it.
    pub fn partition(&self, host: Host) -> Result<()> {
        drop_on_switch(host, "")
    }

    /// Pulls the host's cables while it keeps running. The operator loses it too.
    pub fn cut(&self, host: Host) -> Result<()> {
        self.set_links(host, "down")
    }

    /// Limits traffic between this host and the others, each way. The operator's stays fast.
    pub fn slow(&self, host: Host, kilobits: u32) -> Result<()> {
        for ((bridge, card), operator) in self.networks().iter().zip(OPERATOR_ADDRESSES) {
            shape(SWITCH, &format!("{host}-{bridge}"), kilobits, &format!("src {operator}"))?;
            shape(&host.namespace(), card, kilobits, &format!("dst {operator}"))?;
        }
        Ok(())
    }

    /// Ends the host's network faults.
    pub fn heal(&self, host: Host) -> Result<()> {
        nft(SWITCH, &without_table(&format!("bridge {host}")))?;
        if !self.is_on(host) {
            return Ok(());
        }
        nft(&host.namespace(), &without_table("inet firewall"))?;
        for (bridge, card) in self.networks() {
            for (namespace, device) in [(SWITCH, format!("{host}-{bridge}").as_str()), (&host.namespace(), card)] {
                // This fails where the link was never slowed.
                network::enter(namespace).args(["tc", "qdisc", "delete", "dev", device, "root"]).run().ok();
            }
        }
        self.set_links(host, "up")
    }

    /// Takes every host's second card away, and makes its address there a 1:1 NAT address of the first.
    pub fn nat(&self) -> Result<()> {
        let hosts = self.hosts();
        ensure!(!hosts.is_empty(), "no lab is up; start one with `cargo xtask lab up N`");
        if self.is_behind_nat() {
            return Ok(());
        }
        for host in hosts.iter().filter(|&&host| self.is_on(host)) {
            network::ip(SWITCH, &format!("link delete {host}-back\n"))?;
        }
        let map = |pair: fn(Host) -> [String; 2]| {
            hosts.iter().map(|&host| pair(host).join(" : ")).collect::<Vec<_>>().join(", ")
        };
        let (inward, outward) = (map(|host| [host.back(), host.lan()]), map(|host| [host.lan(), host.back()]));
        let rules = format!(
            "table ip nat {{
                chain prerouting {{ type nat hook prerouting priority -100; dnat to ip daddr map {{ {inward} }}; }}
                chain output {{ type nat hook output priority -100; dnat to ip daddr map {{ {inward} }}; }}
                chain postrouting {{
                    type nat hook postrouting priority 100; ct status dnat snat to ip saddr map {{ {outward} }};
                }}
            }}\n"
        );
        nft(SWITCH, &rules)?;
        network::sysctl(SWITCH, &["net.ipv4.ip_forward=1"])?;
        write_file(&self.path("hosts/nat"), "")
    }

    pub(super) fn is_behind_nat(&self) -> bool {
        self.path("hosts/nat").exists()
    }

    /// Reinstalls the host: it comes back with a blank disk under the same name, addresses and SSH key.
    pub fn wipe(&self, host: Host) -> Result<()> {
        self.off(host)?;
        disk::create(self, host)?;
        self.on(host)
    }

    fn networks(&self) -> &'static [(&'static str, &'static str)] {
        if self.is_behind_nat() { &NETWORKS[..1] } else { &NETWORKS }
    }

    fn set_links(&self, host: Host, state: &str) -> Result<()> {
        let lines = self.networks().iter().map(|(bridge, _)| format!("link set {host}-{bridge} {state}\n"));
        network::ip(SWITCH, &lines.collect::<String>())
    }
}

/// The operator's traffic ends at the bridge, so it never passes the forward hook.
pub(super) fn drop_on_switch(host: Host, condition: &str) -> Result<()> {
    let rules = format!(
        "table bridge {host} {{
            chain forward {{
                type filter hook forward priority 0;
                iifname \"{host}-*\" {condition} drop
                oifname \"{host}-*\" {condition} drop
            }}
        }}\n"
    );
    nft(SWITCH, &rules)
}

/// Sends what leaves `device` through a token bucket, except packets that match `exempt`.
fn shape(namespace: &str, device: &str, kilobits: u32, exempt: &str) -> Result<()> {
    network::enter(namespace).args(["tc", "qdisc", "delete", "dev", device, "root"]).run().ok();
    // htb only sorts here: class 1:0 is its unshaped path.
    let commands = format!(
        "qdisc add dev {device} root handle 1: htb default 1\n\
         class add dev {device} parent 1: classid 1:1 htb rate 10gbit quantum 60000\n\
         qdisc add dev {device} parent 1:1 tbf rate {kilobits}kbit burst 32kb latency 50ms\n\
         filter add dev {device} parent 1: protocol ip u32 match ip {exempt} flowid 1:0\n"
    );
    network::enter(namespace).args(["tc", "-batch", "-"]).feed(commands.as_bytes()).map(drop)
}

/// Declaring the table first makes deleting it work whether or not it was there.
fn without_table(table: &str) -> String {
    format!("table {table}\ndelete table {table}\n")
}

fn nft(namespace: &str, rules: &str) -> Result<()> {
    network::enter(namespace).args(["nft", "--file", "-"]).feed(rules.as_bytes()).map(drop)
}
