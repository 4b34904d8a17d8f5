//! Calls about the parts of a host's own system that bear on the cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::calls;
use crate::file::File;
use crate::registry::proxy::ProxyVariables;

calls! {
    InspectPolicy => PolicyState,
    SetPolicy => (),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InspectPolicy;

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
    /// Those of [`crate::policy::SWAP_SERVICES`] that are enabled.
    pub swap_services: BTreeSet<String>,
    /// Those of [`crate::policy::paths`] that exist.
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

/// Each can be repeated, and is undone by a reset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetPolicy {
    Ufw { add: Vec<String>, remove: Vec<String> },
    Firewalld(Vec<File>),
    NetworkManager(Vec<File>),
    DisableSwap(Vec<File>),
    PermissiveSelinux,
}
