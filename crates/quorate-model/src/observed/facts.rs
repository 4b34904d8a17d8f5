//! What one look at a host shows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::base::Service;
use crate::cluster::addons::metallb::Span;
use crate::cluster::{Platform, VirtualIp};
use crate::observed::{Installation, System};
use crate::stored::Record;
use crate::stored::record::RecordFault;

/// How far a host's clock may be from the others' before that is a warning.
pub const NOTABLE_SKEW_MS: i64 = 10_000;
/// And before it is an error: certificates are backdated by five minutes.
pub const FATAL_SKEW_MS: i64 = 240_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub hostname: String,
    pub machine_id: String,
    /// `PRETTY_NAME` of os-release.
    pub os: String,
    pub kernel: String,
    pub cpus: u32,
    pub memory_bytes: u64,
    /// Free space where `/var/lib` is.
    pub free_disk_bytes: u64,
    /// Milliseconds since 1970. The operator's side replaces it with the difference from its own clock.
    pub clock_ms: i64,
    pub platform: Platform,
    pub system: System,
    /// The addresses of interfaces that are up, without loopback and link-local ones.
    pub addresses: Vec<InterfaceAddress>,
    /// The virtual IPs that the host holds now, for the API or for Services. They are not among `addresses`.
    pub virtual_ips: BTreeSet<IpAddr>,
    /// The main table's routes.
    pub routes: Vec<Route>,
    /// The host's end of the SSH connection.
    pub ssh_address: Option<IpAddr>,
    /// The TCP ports that something listens on, with that program's name where it is known.
    pub listening: BTreeMap<u16, Option<String>>,
    /// Which of `nft`, `iptables`, `conntrack`, `ipset`, `modprobe` and `mount` are installed.
    pub tools: BTreeSet<String>,
    /// The servers in `platform.resolv_conf`; `None` when that file cannot be read.
    pub nameservers: Option<Vec<IpAddr>>,
    /// Only services that have a unit file, whoever wrote it.
    pub services: BTreeMap<Service, ServiceState>,
    pub installation: Installation,
    pub record: Option<Record>,
    pub record_fault: Option<RecordFault>,
    /// Likewise for the daemon's configuration.
    pub daemon_fault: Option<String>,
    /// Free space where a member has its data.
    pub etcd_free_bytes: Option<u64>,
    /// When the host first got the cluster's keys. Seconds since 1970.
    pub keyed_at: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub interface: String,
    /// The address with its prefix length.
    pub network: IpNet,
    pub mtu: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub interface: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceState {
    /// Started, which includes waiting to be restarted after a crash.
    pub active: bool,
    pub enabled: bool,
    pub unit_path: String,
}

impl Facts {
    pub fn interface_with(&self, address: IpAddr) -> Option<&InterfaceAddress> {
        self.addresses.iter().find(|own| own.network.addr() == address)
    }

    pub fn owns_file(&self, path: &str) -> bool {
        self.record.as_ref().is_some_and(|record| record.owned.files.contains(path))
    }
}

impl VirtualIp {
    /// The interface on which a host would hold it.
    pub fn interface<'a>(&self, facts: &'a Facts) -> Option<&'a str> {
        if self.is_routed() {
            return Some("lo");
        }
        // The wider networks on kube-proxy's and pod networks' interfaces lose to the host's own.
        let addresses = facts.addresses.iter().map(|own| (own.network, &own.interface));
        let routes = facts.routes.iter().filter(|route| route.gateway.is_none());
        let networks = addresses.chain(routes.map(|route| (route.destination, &route.interface)));
        let fitting = networks
            .filter(|(net, _)| net.contains(&self.address) && (1..net.max_prefix_len()).contains(&net.prefix_len()));
        fitting.min_by_key(|(net, _)| net.max_prefix_len() - net.prefix_len()).map(|(_, name)| name.as_str())
    }
}

pub fn is_on(facts: &Facts, span: Span) -> bool {
    let mut networks = facts.addresses.iter().map(|own| own.network);
    networks.any(|network| network.prefix_len() < network.max_prefix_len() && span.overlaps(network.into()))
}
