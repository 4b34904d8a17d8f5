//! The fields of `cluster.yaml`. An omitted field takes its default at creation, and keeps what runs afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::names::{NodeName, Role};
use crate::version::Version;

pub const API_VERSION: &str = "quorate/v1";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Spec {
    pub api_version: String,
    pub name: String,
    pub kubernetes: Pinned,
    pub etcd: Etcd,
    pub dns: Dns,
    pub containerd: Pinned,
    pub runc: Pinned,
    pub cni: Pinned,
    pub artifacts: Artifacts,
    pub ssh: Ssh,
    pub endpoint: Option<EndpointSpec>,
    pub network: Network,
    pub api_server: Component,
    pub controller_manager: Component,
    pub scheduler: Component,
    pub kubelet: Kubelet,
    pub addons: Map<String, Value>,
    pub hosts: Vec<HostSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Pinned {
    pub version: Option<Version>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Etcd {
    pub version: Option<Version>,
    pub args: Option<BTreeMap<String, String>>,
    pub env: Option<BTreeMap<String, String>>,
    pub files: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Component {
    pub args: Option<BTreeMap<String, String>>,
    pub env: Option<BTreeMap<String, String>>,
    pub files: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Dns {
    pub version: Option<Version>,
    pub domain: Option<String>,
    pub local_cache: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Artifacts {
    pub directory: Option<String>,
    pub mirror: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Ssh {
    pub host: Option<String>,
    pub user: Option<String>,
    pub port: Option<u16>,
    pub identity_file: Option<String>,
    /// As OpenSSH's `ProxyJump`.
    pub jump: Option<String>,
    /// Further `ssh_config` options.
    pub options: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct EndpointSpec {
    pub host: Option<String>,
    pub port: Option<u16>,
    pub extra_names: Option<Vec<String>>,
    pub virtual_ip: Option<VirtualIp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VirtualIp {
    pub address: IpAddr,
    #[serde(default)]
    pub provider: Option<VirtualIpProvider>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum VirtualIpProvider {
    Builtin,
    KubeVip,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Network {
    #[schemars(with = "Option<String>")]
    pub nodes: Option<IpNet>,
    #[schemars(with = "Option<String>")]
    pub pods: Option<IpNet>,
    pub node_prefix: Option<u8>,
    #[schemars(with = "Option<String>")]
    pub services: Option<IpNet>,
    pub plugin: Option<Plugin>,
    pub kube_proxy: Option<KubeProxy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Plugin {
    Direct,
    Cilium,
    Calico,
    Flannel,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KubeProxy {
    Nftables,
    Iptables,
    Ipvs,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Kubelet {
    pub config: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostSpec {
    pub name: NodeName,
    pub roles: BTreeSet<Role>,
    #[serde(default)]
    pub ssh: Ssh,
    #[serde(default)]
    pub address: Option<IpAddr>,
    #[serde(default)]
    pub advertise: Option<IpAddr>,
    #[serde(default)]
    pub labels: Option<BTreeMap<String, String>>,
    #[serde(default)]
    pub taints: Option<Vec<Taint>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    pub effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl Spec {
    /// How to log in to a host: its own fields over the cluster's. `host` is always set, by default to
    /// its `address`, else its name.
    pub fn ssh_for(&self, host: &HostSpec) -> Ssh {
        let (own, shared) = (host.ssh.clone(), self.ssh.clone());
        let fallback = || host.address.map_or_else(|| host.name.to_string(), |address| address.to_string());
        Ssh {
            host: Some(own.host.unwrap_or_else(fallback)),
            user: own.user.or(shared.user),
            port: own.port.or(shared.port),
            identity_file: own.identity_file.or(shared.identity_file),
            jump: own.jump.or(shared.jump),
            options: shared.options.into_iter().chain(own.options).collect(),
        }
    }
}
