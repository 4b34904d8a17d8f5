//! Other layouts of the network than two cards a host, with IPv4.

use std::fs;

use anyhow::Result;

use super::network::{self, SWITCH};
use super::{Host, Lab, write_file};

const BACK_GATEWAY: &str = "198.18.2.1";
const GATEWAY6: &str = "fd00:1::1";

impl Lab {
    /// Leaves `remote` with only their second address and the others with only their first. The operator routes
    /// between the two subnets.
    pub fn split(&self, remote: &[Host]) -> Result<()> {
        network::sysctl(SWITCH, &["net.ipv4.ip_forward=1"])?;
        let mut ssh_config = fs::read_to_string(self.ssh_config())?;
        for host in self.hosts() {
            if !remote.contains(&host) {
                self.rewire(host, "address flush dev eth1\nlink set eth1 down\n")?;
                continue;
            }
            self.rewire(
                host,
                &format!("address flush dev eth0\nlink set eth0 down\nroute add default via {BACK_GATEWAY}\n"),
            )?;
            self.sh(host, &format!("printf '127.0.0.1 localhost\\n{} {host}\\n' >/etc/hosts", host.back()))?;
            ssh_config =
                ssh_config.replace(&format!("HostName {}\n", host.lan()), &format!("HostName {}\n", host.back()));
        }
        write_file(&self.ssh_config(), ssh_config)
    }

    /// Gives every first card an IPv6 address too, and a default route by the operator.
    pub fn add_ipv6(&self) -> Result<()> {
        network::ip(SWITCH, &format!("address add {GATEWAY6}/64 dev lan nodad\n"))?;
        self.hosts().into_iter().try_for_each(|host| {
            self.rewire(
                host,
                &format!("address add {}/64 dev eth0 nodad\nroute add ::/0 via {GATEWAY6}\n", host.lan6()),
            )
        })
    }

    /// Gives a host's first card its address as a /32, with the operator as its only neighbour.
    pub fn without_neighbours(&self, host: Host) -> Result<()> {
        network::sysctl(SWITCH, &["net.ipv4.ip_forward=1", "net.ipv4.conf.lan.send_redirects=0"])?;
        let (own, gateway) = (host.lan(), super::OPERATOR);
        self.rewire(host, &format!("address flush dev eth0\naddress add {own}/32 dev eth0\nroute add default via {gateway} dev eth0 onlink\n"))
    }

    /// The switch drops the host's packets whose source is no host's address, as clouds do.
    pub fn check_sources(&self, host: Host) -> Result<()> {
        super::faults::drop_on_switch(host, "ip saddr != 198.18.0.0/16")
    }

    /// Runs `ip` commands in a host's network, now and whenever it is powered on.
    fn rewire(&self, host: Host, commands: &str) -> Result<()> {
        network::ip(&host.namespace(), commands)?;
        write_file(&self.host_dir(host).join("wiring"), self.wiring(host) + commands)
    }

    pub(super) fn wiring(&self, host: Host) -> String {
        fs::read_to_string(self.host_dir(host).join("wiring")).unwrap_or_default()
    }
}
