//! The cluster as it is wanted, with every default and address resolved. Everything is rendered from this.

pub mod addons;
pub mod endpoint;
pub mod etcd;
pub mod extras;
pub mod families;
pub mod hardening;
pub mod host;
pub mod host_policy;
pub mod images;
pub mod maintenance;
pub mod pod_network;
pub mod proxy;
pub mod releases;
mod secrets;
pub mod security;
pub mod settings;
pub mod tuning;
mod versions;

use std::collections::BTreeMap;

pub use self::endpoint::{Bgp, Endpoint, KUBE_VIP_VERSION, KubeVip, NAME, VirtualIp};
pub use self::etcd::*;
pub use self::extras::Extras;
pub use self::families::*;
pub use self::host::*;
pub use self::host_policy::*;
pub use self::images::*;
pub use self::maintenance::Maintenance;
pub use self::proxy::*;
pub use self::secrets::Secrets;
pub use self::security::*;
pub use self::settings::{Given, Maker, NFTABLES_SINCE, Settings};
pub use self::tuning::{ETCD_LIMITS, Flags, Overrides, QUOTA_FLAG, Theirs, Tuning, etcd_quota};
pub use self::versions::{Package, Versions};
use crate::base::{NodeName, Role};
use crate::spec::Addons;

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub name: String,

    pub settings: Settings,
    /// The versions of an upgrade's later stages, while `settings` has those of the one at hand.
    pub onward: Vec<Versions>,
    pub secrets: Secrets,
    /// As written. They may hold secrets, so no record has them.
    pub addons: Addons,
    /// Every listed host whose addresses are known, reachable or not.
    pub hosts: BTreeMap<NodeName, Host>,
}

impl Cluster {
    /// Without secrets or add-ons.
    pub fn plain(name: String, settings: Settings, hosts: BTreeMap<NodeName, Host>) -> Self {
        Self { name, settings, onward: Vec::new(), secrets: Secrets::default(), addons: Default::default(), hosts }
    }

    /// The versions that the file asks for.
    pub fn goal(&self) -> Versions {
        self.onward.last().copied().unwrap_or(self.settings.versions)
    }

    /// At each stage of an upgrade, from the one at hand to the goal.
    pub fn stages(&self) -> impl Iterator<Item = Self> {
        let stage = |(place, versions)| {
            let settings = Settings { versions, ..self.settings.clone() };
            Self { settings, onward: self.onward[place..].to_vec(), ..self.clone() }
        };
        [self.settings.versions].into_iter().chain(self.onward.iter().copied()).enumerate().map(stage)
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

    /// The nodes at their secondary addresses, for probing that network.
    pub fn in_secondary_family(&self) -> Option<Self> {
        self.settings.secondary?;
        let moved = |host: &Host| {
            let roles = host.roles.iter().copied().filter(|role| *role != Role::Etcd).collect();
            let addresses = Addresses::plain(host.addresses.secondary?);
            Some((host.name.clone(), Host { roles, addresses, ..host.clone() }))
        };
        let settings = Settings { endpoint: None, ..self.settings.clone() };
        Some(Self { hosts: self.nodes().filter_map(moved).collect(), settings, ..self.clone() })
    }
}
