//! One host of the resolved cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::base::{API_PORT, Arch, ETCD_CLIENT_PORT, NodeName, Role};
use crate::cluster::PeerUrl;
use crate::spec::{HostSpec, Spec, Taint};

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
    /// Laid over the cluster's.
    pub extras: super::Extras,
    pub omitted: Omitted,
    /// Only for a node of the `direct` network.
    pub pod_link: Option<super::pod_network::PodLink>,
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
    #[serde(default)]
    pub cpus: u32,
    /// Rounded, since each kernel keeps a little more or less.
    #[serde(default)]
    pub memory_gib: u32,
    pub cgroup_v2: bool,
    /// False without `CAP_SYS_RESOURCE`: no limit can be raised and no OOM score lowered.
    pub can_raise_limits: bool,
    /// The hard limit on open files that systemd passes on.
    pub open_files_limit: u64,
    /// False in a system container, where only the network namespace's own settings can be written.
    pub owns_kernel: bool,
    /// The resolver file for pods: systemd-resolved's real one where `/etc/resolv.conf` names its stub.
    pub resolv_conf: String,
    /// Its lines, without comments.
    #[serde(default)]
    pub resolver: Vec<String>,
    /// containerd runs with no imports, and there is no drop-in for which to restart it.
    #[serde(default)]
    pub needs_no_imports: bool,
    /// The interfaces that heed IPv6 router advertisements, which forwarding would otherwise end.
    #[serde(default)]
    pub advertised_interfaces: Vec<String>,
    /// Those of the usual CA folders that exist, for the control plane to mount.
    pub ca_dirs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Declared {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The host's own kubelet settings. The Node gets them only once its kubelet runs with them.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub kubelet: Map<String, Value>,
}

/// Which of a host's fields the file leaves out, so that they stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Omitted {
    pub labels: bool,
    pub taints: bool,
    pub runtimes: bool,
    /// Some of its extras are only in its record.
    pub extras: bool,
}

impl From<&HostSpec> for Omitted {
    fn from(host: &HostSpec) -> Self {
        let has_no_groups = host.groups.is_none();
        Self {
            labels: has_no_groups && host.labels.is_none(),
            taints: has_no_groups && host.taints.is_none(),
            runtimes: has_no_groups && host.containerd.runtimes.is_none(),
            extras: false,
        }
    }
}

/// A label and a taint.
pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

impl Addresses {
    /// The Node's address in each family, the primary first.
    pub fn node_ips(&self) -> Vec<IpAddr> {
        std::iter::once(self.node_ip()).chain(self.secondary).collect()
    }
}

/// Whether root on a host with these roles is root on the cluster anyway.
pub fn is_trusted(roles: &BTreeSet<Role>) -> bool {
    roles.contains(&Role::ControlPlane) || roles.contains(&Role::Etcd)
}

impl Host {
    pub fn is_trusted(&self) -> bool {
        is_trusted(&self.roles)
    }
}

impl Spec {
    pub fn trusted_hosts(&self) -> BTreeSet<NodeName> {
        self.hosts.iter().filter(|host| is_trusted(&host.roles)).map(|host| host.name.clone()).collect()
    }
}
