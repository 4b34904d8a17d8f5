//! Where people and programs outside reach the API: the endpoint, and the virtual IP behind it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::base::{API_PORT, Version};
use crate::cluster::settings::canonical_name;
use crate::spec::{BgpPeer, EndpointSpec, KubeVipSpec, VirtualIpProvider, VirtualIpSpec};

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
}

pub fn virtual_ip(spec: Option<&EndpointSpec>) -> Option<VirtualIp> {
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
pub fn endpoint(spec: Option<&EndpointSpec>) -> Option<Endpoint> {
    let host = spec?.host.as_deref().map(canonical_name).or(virtual_ip(spec).map(|own| own.address.to_string()))?;
    Some(Endpoint { host, port: spec?.port.unwrap_or(API_PORT) })
}

impl Endpoint {
    pub fn is(&self, address: IpAddr) -> bool {
        self.host.parse() == Ok(address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// A DNS name or an address.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn authority(&self) -> String {
        match self.host.parse::<IpAddr>() {
            Ok(address) => SocketAddr::new(address, self.port).to_string(),
            Err(_) => format!("{}:{}", self.host, self.port),
        }
    }
}

pub const NAME: &str = "kube-vip";
