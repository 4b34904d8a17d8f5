//! The fields of `cluster.yaml`. An omitted field takes its default at creation, and keeps what runs afterwards.

use super::{ContainerdSpec, FileSpecs, Hook, VolumeSpec};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::host_model::{HostPolicy, ImagesSpec, ProxySpec, SecondarySpec};
use super::schema::Scalar;
use super::settings_model::{GroupSpec, KubeProxySpec, SecuritySpec};
use super::virtual_ip::VirtualIpSpec;
use crate::base::{NodeName, Role, Version};
use crate::spec::waiver::Waiver;
use crate::spec::{Addons, BackupsSpec, CertificatesSpec, MetricsSpec, UpgradeSpec};

pub const API_VERSION: &str = "quorate/v1";

/// A cluster. An omitted field takes its default at creation, and keeps what runs afterwards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Spec {
    /// The format of this file: `quorate/v1`.
    pub api_version: String,
    /// The cluster's name, in kubeconfigs and for `--confirm`.
    pub name: String,
    /// The cluster's ID, as `quorate status` shows it. With it, no command takes another cluster of that name for this one.
    pub id: Option<String>,
    /// The control plane, the kubelets, kubectl and kube-proxy.
    pub kubernetes: Pinned,
    /// The cluster's database, on the hosts with the `etcd` role.
    pub etcd: Etcd,
    /// Cluster DNS (CoreDNS).
    pub dns: Dns,
    /// The container runtime.
    pub containerd: ContainerdSpec,
    /// The runtime that containerd starts containers with.
    pub runc: Pinned,
    /// The standard CNI plugins: bridge, host-local, loopback and portmap.
    pub cni: Pinned,
    /// Where programs and images come from. Default: the upstream releases, verified by checksum.
    pub artifacts: Artifacts,
    /// The registries that hosts pull images from.
    pub images: ImagesSpec,
    /// The HTTP proxy through which hosts pull images.
    pub proxy: ProxySpec,
    /// What Quorate may change in the hosts' own systems.
    pub host_policy: HostPolicy,
    /// How to log in to every host, on top of OpenSSH's own configuration.
    pub ssh: Ssh,
    /// Where people and programs outside the cluster reach the API.
    pub endpoint: Option<EndpointSpec>,
    /// Address ranges, the pod network and Service routing.
    pub network: Network,
    /// Laid over the settings of kube-apiserver.
    pub api_server: Component,
    /// Laid over the settings of kube-controller-manager.
    pub controller_manager: Component,
    /// Laid over the settings of kube-scheduler.
    pub scheduler: Component,
    /// Laid over the settings of every kubelet.
    pub kubelet: Kubelet,
    /// Laid over the settings of kube-proxy, whose mode is `network.kubeProxy`.
    pub kube_proxy: KubeProxySpec,
    /// Encryption at rest, the audit log, OIDC and certificates.
    pub security: SecuritySpec,
    /// Backups that the control planes take on a schedule. Default: on, if `security.hardened`.
    pub backups: Option<BackupsSpec>,
    /// How long certificates last, and whether hosts renew them.
    pub certificates: CertificatesSpec,
    /// How a change of version goes through the workers.
    pub upgrade: UpgradeSpec,
    /// Whether the control planes have `helm` on their PATH. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub helm: Option<bool>,
    /// Prometheus metrics from Quorate's daemon.
    pub metrics: MetricsSpec,
    /// Files for each host, by their paths. One that is no longer listed is deleted, if Quorate made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: FileSpecs,
    /// Kernel settings for each host, now and at each boot. `{}` removes them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub sysctls: Option<BTreeMap<String, String>>,
    /// Kernel modules for each host, now and at each boot.
    #[serde(default, rename = "kernelModules", skip_serializing_if = "Option::is_none")]
    pub kernel_modules: Option<Vec<String>>,
    /// Shell scripts that run as root on each host, before and after it is installed, drained or upgraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hooks: Option<BTreeMap<Hook, String>>,
    /// Settings that hosts share, by a name that their `groups` list.
    pub groups: BTreeMap<String, GroupSpec>,
    /// Helm charts and manifests by name, installed in this order. Built in: argo-cd, cert-manager, local-path,
    /// metallb, metrics-server, traefik, and the pod network.
    #[schemars(with = "BTreeMap<String, Option<super::AddonSpec>>")]
    pub addons: Addons,
    /// The codes of findings to accept on every host. They are still shown, and stop nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<String>>")]
    pub waive: Option<Vec<Waiver>>,
    /// The machines. Their order means nothing.
    pub hosts: Vec<HostSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Pinned {
    /// All three numbers, as in 1.34.3.
    pub version: Option<Version>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Etcd {
    /// All three numbers, from 3.5 to 3.7.
    pub version: Option<Version>,
    /// The folder for its data, chosen when the cluster is built. Default: /var/lib/etcd.
    #[serde(rename = "dataDir")]
    pub data_dir: Option<String>,
    /// The largest that the database may grow, as in 8Gi. Default: 2Gi.
    #[schemars(with = "Option<Scalar>")]
    pub quota: Option<String>,
    /// Milliseconds between the leader's heartbeats. Default: 100.
    #[serde(rename = "heartbeatInterval")]
    pub heartbeat_interval: Option<u32>,
    /// Milliseconds without a heartbeat before an election. Default: 1000.
    #[serde(rename = "electionTimeout")]
    pub election_timeout: Option<u32>,
    /// Flags by name, with or without their dashes. `{}` removes them all.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub args: Option<BTreeMap<String, String>>,
    /// Environment variables. `{}` removes them all.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub env: Option<BTreeMap<String, String>>,
    /// Files that the flags name: their text, by their path on the hosts. `{}` removes them all.
    pub files: Option<BTreeMap<String, String>>,
    /// The same, each read from a file that is named relative to this one.
    #[serde(rename = "filesFrom")]
    pub files_from: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Component {
    /// Paths of the host that the pod gets, such as a KMS plugin's socket. `[]` removes them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volumes: Option<Vec<VolumeSpec>>,
    /// Flags by name, with or without their dashes. `{}` removes them all.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub args: Option<BTreeMap<String, String>>,
    /// Environment variables. `{}` removes them all.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub env: Option<BTreeMap<String, String>>,
    /// Files that the flags name: their text, by their path on the hosts. `{}` removes them all.
    pub files: Option<BTreeMap<String, String>>,
    /// The same, each read from a file that is named relative to this one.
    #[serde(rename = "filesFrom")]
    pub files_from: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Dns {
    /// The version of CoreDNS's image.
    pub version: Option<Version>,
    /// The domain under which Services are named. Default: `cluster.local`.
    pub domain: Option<String>,
    /// The servers that CoreDNS asks for all other names. Default, or with `[]`: those of its host.
    pub upstreams: Option<Vec<String>>,
    /// Domains that pods search after the cluster's own, and before their host's. `[]` removes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search_domains: Option<Vec<String>>,
    /// A DNS cache on each node (NodeLocal DNS). Default: false.
    pub local_cache: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Artifacts {
    /// A folder with ARCH/bin, ARCH/cni, ARCH/images and charts, relative to this file.
    pub directory: Option<String>,
    /// The URL of a server that has the upstream downloads at MIRROR/UPSTREAM-HOST/PATH.
    pub mirror: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Ssh {
    /// What to connect to; only on a host. Default: its `address`, else its `name`.
    pub host: Option<String>,
    /// Root, or a user who may use sudo.
    pub user: Option<String>,
    /// The SSH server's port.
    pub port: Option<u16>,
    /// A private key, relative to this file.
    pub identity_file: Option<String>,
    /// As OpenSSH's `ProxyJump`.
    pub jump: Option<String>,
    /// Further `ssh_config` options.
    #[schemars(with = "BTreeMap<String, Scalar>")]
    pub options: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct EndpointSpec {
    /// A DNS name or an address, such as a load balancer's. Default: the virtual IP.
    pub host: Option<String>,
    /// Default: 6443.
    pub port: Option<u16>,
    /// Further names and addresses for the API servers' certificates. `[]` removes them.
    pub extra_names: Option<Vec<String>>,
    /// An address that moves between the control planes.
    pub virtual_ip: Option<VirtualIpSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Network {
    /// The network over which the hosts talk, where they have several.
    #[schemars(with = "Option<String>")]
    #[serde(deserialize_with = "optional")]
    pub nodes: Option<IpNet>,
    /// The range of pods' addresses. Default: 10.244.0.0/16.
    #[schemars(with = "Option<String>")]
    #[serde(deserialize_with = "optional")]
    pub pods: Option<IpNet>,
    /// The prefix length of each node's share of `pods`. Default: 24, and 64 for IPv6.
    pub node_prefix: Option<u8>,
    /// The range of Services' addresses. Default: 10.96.0.0/12.
    #[schemars(with = "Option<String>")]
    #[serde(deserialize_with = "optional")]
    pub services: Option<IpNet>,
    /// The ranges of the other address family, which make the cluster dual-stack.
    pub secondary: Option<SecondarySpec>,
    /// The pod network: `direct` (the default) is built in, `cilium`, `calico` and `flannel`
    /// are their Helm charts, and `none` leaves it to you.
    pub plugin: Option<Plugin>,
    /// kube-proxy's mode. Default: `nftables` from Kubernetes 1.31, and `iptables` before.
    pub kube_proxy: Option<KubeProxy>,
    /// In ipvs mode, keeps nodes from answering ARP for Services. Default: true with MetalLB or a virtual IP.
    pub strict_arp: Option<bool>,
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
    /// Fields of the KubeletConfiguration. `{}` removes them all.
    pub config: Option<Map<String, Value>>,
    /// Flags by name, with or without their dashes. `{}` removes them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub args: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostSpec {
    /// The name of its Node and etcd member, in lower case.
    pub name: NodeName,
    /// What it runs. Ordinary pods run only on workers.
    pub roles: BTreeSet<Role>,
    /// Laid over the cluster's `ssh`.
    #[serde(default)]
    pub ssh: Ssh,
    /// The address on one of its interfaces that the cluster uses. Default: found from the hosts' networks.
    #[serde(default, deserialize_with = "optional")]
    pub address: Option<IpAddr>,
    /// What other hosts dial, when that is not `address`: a second card, or NAT.
    #[serde(default, deserialize_with = "optional")]
    pub advertise: Option<IpAddr>,
    /// Its address in the family of `network.secondary`. Default: the one on the same interface as `address`.
    #[serde(default, rename = "secondaryAddress", deserialize_with = "optional")]
    pub secondary_address: Option<IpAddr>,
    /// The groups whose settings it gets. Later ones win, and its own over all.
    #[serde(default)]
    pub groups: Option<Vec<String>>,
    /// Laid over the cluster's `kubelet`.
    #[serde(default)]
    pub kubelet: Kubelet,
    /// Laid over the cluster's `containerd`.
    #[serde(default, skip_serializing_if = "crate::base::is_default")]
    pub containerd: ContainerdSpec,
    /// Files for this host, by their paths. One that is no longer listed is deleted, if Quorate made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: FileSpecs,
    /// Kernel settings for this host, now and at each boot. `{}` removes them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub sysctls: Option<BTreeMap<String, String>>,
    /// Kernel modules for this host, now and at each boot.
    #[serde(default, rename = "kernelModules", skip_serializing_if = "Option::is_none")]
    pub kernel_modules: Option<Vec<String>>,
    /// Shell scripts that run as root on this host, before and after it is installed, drained or upgraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hooks: Option<BTreeMap<Hook, String>>,
    /// Labels for its Node.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub labels: Option<BTreeMap<String, String>>,
    /// Taints for its Node.
    #[serde(default)]
    pub taints: Option<Vec<Taint>>,
    /// The codes of findings to accept where this host is at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<String>>")]
    pub waive: Option<Vec<Waiver>>,
}

impl HostSpec {
    /// With every other field omitted.
    pub fn new(name: NodeName, roles: BTreeSet<Role>, ssh: Ssh) -> Self {
        Self {
            name,
            roles,
            ssh,
            address: None,
            advertise: None,
            secondary_address: None,
            groups: None,
            kubelet: Kubelet::default(),
            containerd: ContainerdSpec::default(),
            files: None,
            sysctls: None,
            kernel_modules: None,
            hooks: None,
            labels: None,
            taints: None,
            waive: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    /// As a label's name.
    pub key: String,
    /// As a label's value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// What happens to pods that do not tolerate the taint.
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

/// Text that must parse as a `T`. Its error says "what is wrong: what to do".
struct Parsed<T>(T);

pub(super) trait Wanted: FromStr {
    const WANTED: &str;
}

impl Wanted for IpAddr {
    const WANTED: &str = "an IP address: write four numbers without leading zeros or a prefix length, as in 10.0.0.11, or an IPv6 address without brackets";
}

impl Wanted for IpNet {
    const WANTED: &str = "an address range: write one network and its prefix length, as in 10.244.0.0/16";
}

impl<'de, T: Wanted> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.trim().parse().map(Self).map_err(|_| D::Error::custom(format!("{text:?} is not {}", T::WANTED)))
    }
}

pub(super) fn parsed<'de, D: Deserializer<'de>, T: Wanted>(deserializer: D) -> Result<T, D::Error> {
    Ok(Parsed::deserialize(deserializer)?.0)
}

pub(super) fn optional<'de, D: Deserializer<'de>, T: Wanted>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<Parsed<T>>::deserialize(deserializer)?.map(|parsed| parsed.0))
}
