//! Where people and programs outside reach the API: the endpoint, and the virtual IP behind it.

pub mod check;
pub mod election;
pub mod probed;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::cluster::{Endpoint, Settings};
use crate::facts::Facts;
use crate::installation::Manifest;
use crate::layout::API_PORT;
use crate::names::NodeName;
use crate::observed::Survey;
use crate::settings::canonical_name;
use crate::spec::{BgpPeer, EndpointSpec, KubeVipSpec, VirtualIpProvider, VirtualIpSpec};
use crate::version::Version;

pub const KUBE_VIP_VERSION: Version = Version::new(1, 2, 3);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VirtualIp {
    pub address: IpAddr,
    /// Absent where Quorate's own daemon holds the address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kube_vip: Option<KubeVip>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubeVip {
    pub version: Version,
    pub services: bool,
    pub bgp: Option<Bgp>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bgp {
    #[serde(rename = "as")]
    pub system: u32,
    pub peers: Vec<BgpPeer>,
}

impl VirtualIp {
    /// As `endpoint.virtualIp.provider` spells it.
    pub fn provider(&self) -> &'static str {
        if self.kube_vip.is_some() { "kube-vip" } else { "builtin" }
    }

    /// Whether routers are told of it, so that it needs no network of its own.
    pub fn is_routed(&self) -> bool {
        self.kube_vip.as_ref().is_some_and(|kube_vip| kube_vip.bgp.is_some())
    }

    /// The API server of whichever host holds it.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint { host: self.address.to_string(), port: API_PORT }
    }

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

impl Settings {
    pub fn kube_vip(&self) -> Option<&KubeVip> {
        self.virtual_ip.as_ref()?.kube_vip.as_ref()
    }
}

impl Survey {
    /// The hosts that had the address when they were looked at. They are not looked at in one instant, so two can show
    /// during a handover.
    pub fn holders_of(&self, address: IpAddr) -> Vec<&NodeName> {
        self.facts.iter().filter(|(_, facts)| facts.virtual_ips.contains(&address)).map(|(name, _)| name).collect()
    }
}

/// The new endpoint of a cluster that runs with another, or with none.
pub fn moving_to<'a>(wanted: &'a Settings, survey: &Survey) -> Option<&'a Endpoint> {
    let running = &survey.running()?.settings;
    wanted.endpoint.as_ref().filter(|_| wanted.endpoint != running.endpoint)
}

pub(crate) fn virtual_ip(spec: Option<&EndpointSpec>) -> Option<VirtualIp> {
    let VirtualIpSpec { address, provider, kube_vip } = spec?.virtual_ip.clone()?;
    let kube_vip = (provider == Some(VirtualIpProvider::KubeVip)).then(|| KubeVip::of(kube_vip.unwrap_or_default()));
    Some(VirtualIp { address: address.filter(|_| provider != Some(VirtualIpProvider::None))?, kube_vip })
}

impl KubeVip {
    fn of(spec: KubeVipSpec) -> Self {
        let bgp = spec.bgp.map(|bgp| Bgp { system: bgp.system.unwrap_or(65000), peers: bgp.peers.unwrap_or_default() });
        Self {
            version: spec.version.unwrap_or(KUBE_VIP_VERSION),
            services: spec.services.unwrap_or_default(),
            bgp: bgp.filter(|bgp| !bgp.peers.is_empty()),
            env: spec.env.unwrap_or_default(),
        }
    }
}

/// Without a host of its own, the endpoint follows the virtual IP, and goes with it.
pub(crate) fn endpoint(spec: Option<&EndpointSpec>) -> Option<Endpoint> {
    let host = spec?.host.as_deref().map(canonical_name).or(virtual_ip(spec).map(|own| own.address.to_string()))?;
    Some(Endpoint { host, port: spec?.port.unwrap_or(API_PORT) })
}

impl Endpoint {
    pub fn is(&self, address: IpAddr) -> bool {
        self.host.parse() == Ok(address)
    }
}

/// The part of the daemon's configuration with which it stands for the virtual IP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidacy {
    pub address: IpAddr,
    pub interface: String,
    pub etcd: EtcdAccess,
}

/// How the host's API server reaches etcd. The files are absent for an etcd without TLS.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdAccess {
    pub servers: Vec<String>,
    pub ca: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl EtcdAccess {
    pub fn of(api_server: &Manifest) -> Option<Self> {
        Some(Self {
            servers: api_server.flags.get("etcd-servers")?.split(',').map(|url| url.trim().to_owned()).collect(),
            ca: api_server.file("etcd-cafile"),
            certificate: api_server.file("etcd-certfile"),
            key: api_server.file("etcd-keyfile"),
        })
    }
}
