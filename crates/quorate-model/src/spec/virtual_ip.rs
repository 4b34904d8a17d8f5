//! The fields of `endpoint.virtualIp`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::Scalar;
use crate::base::Version;
use crate::spec::model::{optional, parsed};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct VirtualIpSpec {
    /// A free address on the control planes' network.
    #[serde(deserialize_with = "optional")]
    pub address: Option<IpAddr>,
    /// What holds the address. `none` takes it away. Default: `builtin`.
    pub provider: Option<VirtualIpProvider>,
    /// The settings of the provider `kube-vip`.
    pub kube_vip: Option<KubeVipSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum VirtualIpProvider {
    Builtin,
    KubeVip,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct KubeVipSpec {
    /// The version of kube-vip's image, from 1.0.0.
    pub version: Option<Version>,
    /// Whether it holds the addresses of LoadBalancer Services too. Default: false.
    pub services: Option<bool>,
    /// Announces by BGP and not by ARP. `{peers: []}` goes back to ARP.
    pub bgp: Option<BgpSpec>,
    /// Laid over kube-vip's environment variables. `{}` removes them all.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub env: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct BgpSpec {
    /// The control planes' autonomous system. Default: 65000.
    #[serde(rename = "as")]
    pub system: Option<u32>,
    /// The routers that are told of the address.
    pub peers: Option<Vec<BgpPeer>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BgpPeer {
    /// The router's address.
    #[serde(deserialize_with = "parsed")]
    pub address: IpAddr,
    /// The router's autonomous system.
    #[serde(rename = "as")]
    pub system: u32,
    /// Whether the router is on another network. Default: false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub multihop: bool,
}
