//! The cluster as it is wanted, with every default and address resolved. Everything is rendered from this.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::addons::AddonSettings;
use crate::endpoint::VirtualIp;
use crate::etcd::PeerUrl;
use crate::families::Family;
use crate::file::StaticPod;
use crate::installation::EtcdLayout;
use crate::layout::{API_PORT, ETCD_CLIENT_PORT};
use crate::names::{Arch, NodeName, Role};
use crate::node::Declared;
use crate::registry::Images;
use crate::registry::proxy::Proxy;
use crate::security::{Audit, Oidc, Security};
use crate::settings::kept::Given;
use crate::spec::{HostPolicy, KubeProxy, Plugin, Taint};
use crate::tuning::Supplied;
use crate::upkeep::Upkeep;
use crate::version::Version;

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub name: String,

    pub settings: Settings,
    /// As written. They may hold secrets, so no record has them.
    pub addons: crate::spec::Addons,
    /// Every listed host whose addresses are known, reachable or not.
    pub hosts: BTreeMap<NodeName, Host>,
}

/// The cluster-wide settings. Host records keep them, so that an omitted field means "keep what runs".
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// The tool that made the cluster, unless Quorate did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted_from: Option<crate::installation::Maker>,
    pub versions: Versions,
    pub pods: IpNet,
    /// The prefix length of each node's share of `pods`.
    pub node_prefix: u8,
    pub services: IpNet,
    /// The other family of a dual-stack cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary: Option<Family>,
    #[serde(default, skip_serializing_if = "Images::is_default")]
    pub images: Images,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    #[serde(default, skip_serializing_if = "HostPolicy::is_default")]
    pub host_policy: HostPolicy,
    pub plugin: Plugin,
    pub kube_proxy: KubeProxy,
    #[serde(default, skip_serializing_if = "EtcdLayout::is_default")]
    pub etcd_layout: EtcdLayout,
    #[serde(default, skip_serializing_if = "AddonSettings::is_default")]
    pub addons: AddonSettings,
    pub dns_domain: String,
    pub endpoint: Option<Endpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub virtual_ip: Option<VirtualIp>,
    /// Further names and addresses in the API servers' certificates.
    pub extra_names: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Security::is_default")]
    pub security: Security,
    /// Read it through [`Self::etcd_data_dir()`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd_data_dir: Option<String>,
    #[serde(default, skip_serializing_if = "Upkeep::is_default")]
    pub upkeep: Upkeep,
    /// New with each restore on blank hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore_id: Option<String>,
    #[serde(default, skip_serializing_if = "Given::is_unknown")]
    pub given: Given,
    #[serde(skip)]
    pub supplied: Supplied,
    pub tuning: Tuning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub kubernetes: Version,
    pub etcd: Version,
    pub dns: Version,
    pub containerd: Version,
    pub runc: Version,
    pub cni: Version,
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

/// What the user lays over Quorate's own flags and configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tuning {
    pub api_server: Overrides,
    pub controller_manager: Overrides,
    pub scheduler: Overrides,
    pub etcd: Overrides,
    pub kubelet: serde_json::Map<String, serde_json::Value>,
    /// The flags that etcd's quota and timeouts stand for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub etcd_limits: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
    pub kube_proxy: serde_json::Map<String, serde_json::Value>,
    /// `None` leaves them to whoever edits the Corefile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_upstreams: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<Audit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oidc: Option<Oidc>,
}

impl Tuning {
    pub fn of(&self, pod: StaticPod) -> &Overrides {
        match pod {
            StaticPod::ApiServer => &self.api_server,
            StaticPod::ControllerManager => &self.controller_manager,
            StaticPod::Scheduler => &self.scheduler,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    /// Flags without their dashes.
    pub args: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// The paths of its files. Their text is in [`Supplied`].
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub files: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: NodeName,
    pub roles: BTreeSet<Role>,
    pub addresses: Addresses,
    /// The source addresses that other hosts saw on this host's connections. Its peer certificate names them.
    pub sources: BTreeSet<IpAddr>,
    pub platform: Platform,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Laid over the cluster's kubelet settings.
    pub kubelet: serde_json::Map<String, serde_json::Value>,
    pub omitted: crate::node::Omitted,
}

impl Host {
    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub fn declared(&self) -> Declared {
        Declared { labels: self.labels.clone(), taints: self.taints.clone(), kubelet: self.kubelet.clone() }
    }

    /// Whether it runs a kubelet. A host with only the etcd role does not.
    pub fn is_node(&self) -> bool {
        self.has(Role::ControlPlane) || self.has(Role::Worker)
    }
}

/// The one source of a host's URLs, flags and certificate names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// Always on one of the host's interfaces.
    pub address: IpAddr,
    /// What other hosts dial. Usually the same.
    pub advertise: IpAddr,
    /// `advertise` is translated to `address`, and is on no interface of the host.
    pub nat: bool,
    /// The Node's address in the other family of a dual-stack cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary: Option<IpAddr>,
}

impl Addresses {
    pub fn plain(address: IpAddr) -> Self {
        Self { address, advertise: address, nat: false, secondary: None }
    }

    /// The Node's address, and the next hop to its pods.
    pub fn node_ip(&self) -> IpAddr {
        if self.nat { self.address } else { self.advertise }
    }

    /// The host's own addresses that servers bind, without loopback.
    pub fn local(&self) -> BTreeSet<IpAddr> {
        [self.address, self.node_ip()].into()
    }

    /// Every address under which the host's servers are dialled.
    pub fn certified(&self) -> BTreeSet<IpAddr> {
        [self.address, self.advertise, Ipv4Addr::LOCALHOST.into()].into()
    }

    pub fn peer_url(&self) -> PeerUrl {
        PeerUrl::of(self)
    }

    pub fn etcd_client_url(&self) -> String {
        format!("https://{}", SocketAddr::new(self.advertise, ETCD_CLIENT_PORT))
    }

    pub fn api_server(&self) -> SocketAddr {
        SocketAddr::new(self.advertise, API_PORT)
    }
}

/// What a host's system allows. It comes from facts, never from a setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub arch: Arch,
    pub cgroup_v2: bool,
    /// False without `CAP_SYS_RESOURCE`: no limit can be raised and no OOM score lowered.
    pub can_raise_limits: bool,
    /// The hard limit on open files that systemd passes on.
    pub open_files_limit: u64,
    /// False in a system container, where only the network namespace's own settings can be written.
    pub owns_kernel: bool,
    /// The resolver file for pods: systemd-resolved's real one where `/etc/resolv.conf` names its stub.
    pub resolv_conf: String,
    /// The interfaces that heed IPv6 router advertisements, which forwarding would otherwise end.
    #[serde(default)]
    pub advertised_interfaces: Vec<String>,
    /// Those of the usual CA folders that exist, for the control plane to mount.
    pub ca_dirs: Vec<String>,
}

impl Cluster {
    /// Without add-ons.
    pub fn plain(name: String, settings: Settings, hosts: BTreeMap<NodeName, Host>) -> Self {
        Self { name, settings, addons: Default::default(), hosts }
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Host> {
        self.hosts.values().filter(move |host| host.has(role))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Host> {
        self.hosts.values().filter(|host| host.is_node())
    }

    /// Where people and programs outside reach the API: the endpoint, else `fallback`'s own API server.
    pub fn outside_url(&self, fallback: &Host) -> String {
        match &self.settings.endpoint {
            Some(endpoint) => format!("https://{}", endpoint.authority()),
            None => format!("https://{}", fallback.addresses.api_server()),
        }
    }
}
