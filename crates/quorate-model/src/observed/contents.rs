//! The second look: what the hosts and the API have of all that the resolved cluster would put there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Workload;
use crate::base::{Authority, File, Issued, NodeName};
use crate::cluster::ProxyVariables;
use crate::observed::Observed;

/// The second look, at what the resolved cluster would put in place.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub hosts: BTreeMap<NodeName, HostContents>,
    /// `None` when no API server answers.
    pub api: Option<ApiContents>,
    /// Empty when no API server answers.
    pub addons: Observed,
    /// The control planes' backups, if a host is to lose a role.
    pub shelves: crate::stored::backup::Shelves,
    /// Seconds since 1970.
    pub now: i64,
}

#[derive(Clone, Debug, Default)]
pub struct HostContents {
    pub inspection: Inspection,
    pub keys: KeyInspection,
    pub policy: PolicyState,
}

#[derive(Clone, Debug, Default)]
pub struct ApiContents {
    pub ca_pem: String,
    /// Those of the rendered objects that exist, by path.
    pub objects: BTreeMap<String, Value>,
    /// The NetworkPolicies that the daemons of the `direct` network may not read yet.
    pub unenforced: Vec<String>,
}

pub const DNS_DEPLOYMENT: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inspection {
    /// Those of `read` that exist.
    pub files: BTreeMap<String, File>,
    /// Those of `look_for` that exist. An empty folder, or one with only `lost+found`, does not count.
    pub present: BTreeSet<String>,
    /// The paths of what the folders of `list` hold.
    pub listed: BTreeSet<String>,
    /// Those of `sysctls` that the kernel has.
    pub sysctls: BTreeMap<String, String>,
    /// The installed daemon is the same program as this helper.
    pub daemon_current: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyInspection {
    /// The SHA-256 of each shared key file that the host has.
    pub shared: BTreeMap<String, String>,
    /// By the credential's name. A missing or unusable one is absent.
    pub issued: BTreeMap<String, Issued>,
    /// Why the host cannot sign as an authority whose certificate it has: the key is missing, or of no use.
    pub cannot_sign: BTreeMap<Authority, String>,
    /// The certificate that the installed member of etcd shows its peers, wherever it is kept.
    pub etcd_peer: Option<Issued>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyState {
    /// `None` unless it is enabled.
    pub ufw: Option<Ufw>,
    /// `None` unless it runs.
    pub firewalld: Option<Firewalld>,
    pub has_network_manager: bool,
    /// Now, or from the next boot on.
    pub selinux_enforces: bool,
    pub swap_is_on: bool,
    /// Those of [`crate::cluster::host_policy::SWAP_SERVICES`] that are enabled.
    pub swap_services: BTreeSet<String>,
    /// Those of [`crate::cluster::host_policy::paths`] that exist.
    pub files: BTreeMap<String, File>,
    /// What systemd gives every service.
    pub systemd_proxy: ProxyVariables,
    /// What `/etc/environment` gives every login.
    pub login_proxy: ProxyVariables,
    /// What containerd gets from systemd and from drop-ins.
    pub containerd_proxy: ProxyVariables,
    /// The paths of containerd's files for registries and the proxy, whoever wrote them.
    pub registry_files: BTreeSet<String>,
    /// The images that the runtime holds; `None` when it does not answer.
    pub images: Option<BTreeSet<String>>,
    /// Those of `images` that the kubelet may collect.
    pub unpinned: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ufw {
    /// Each rule as `ufw show added` spells it, and whether Quorate added it.
    pub rules: BTreeMap<String, bool>,
    pub has_ipv6: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Firewalld {
    /// Policies came with 0.9.
    pub has_policies: bool,
    /// A run was killed between writing Quorate's policies and reloading.
    pub is_stale: bool,
}

impl Contents {
    pub fn workload(&self, path: &str) -> Option<Workload> {
        super::objects::parse(self.api.as_ref()?.objects.get(path)?.clone()).ok()
    }
}
