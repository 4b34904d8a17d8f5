//! The daemon's configuration file.
//!
//! During an upgrade a daemon reads the file of another release, so unknown fields are ignored, and [`FORMAT`]
//! rises only when a field changes its meaning.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::base::{Credential, DAEMON_CONFIG, File, NodeName, Span};

/// How often the daemon looks for a change in its files.
pub const REREAD_EVERY: std::time::Duration = std::time::Duration::from_millis(500);

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub version: u32,
    pub node: NodeName,
    /// The control planes' advertised addresses. A host with only etcd has none.
    pub api_servers: BTreeSet<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_server: Option<OwnServer>,
    /// Where the balancer listens too, in place of kubespray's nginx.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub second_port: Option<u16>,
    /// Whom a host with etcd asks for a newer [epoch](crate::stored::epoch), beside the control planes.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub witnesses: BTreeSet<IpAddr>,
    /// Present when the daemon stands for the virtual IP. The planner fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub virtual_ip: Option<Candidacy>,
    /// Present when the daemon keeps the pod network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct: Option<Direct>,
    #[serde(default, skip_serializing_if = "Duties::is_default")]
    pub duties: Duties,
}

/// The API server on the daemon's own host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnServer {
    pub advertised: SocketAddr,
    /// Dialled in its place, so that a host behind NAT reaches itself without the hairpin.
    pub local: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Direct {
    pub pods: IpNet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_pods: Option<IpNet>,
    /// Pods get the MTU of the interface that has it.
    pub node_ip: IpAddr,
    /// Present once the cluster has a tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel_mtu: Option<u32>,
    /// The service ranges, if kube-proxy is in ipvs mode.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ipvs_services: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forwards_all: bool,
}

impl Direct {
    pub fn ranges(&self) -> Vec<IpNet> {
        std::iter::once(self.pods).chain(self.secondary_pods).collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("it is damaged ({0}); `quorate apply` writes it again")]
    Damaged(serde_json::Error),
    #[error("it has format {0}, from a later release of Quorate; run `quorate apply` with that release")]
    Later(u32),
}

impl Config {
    /// The hosts that are asked for a newer epoch.
    pub fn peers(&self) -> BTreeSet<IpAddr> {
        self.api_servers.iter().map(SocketAddr::ip).chain(self.witnesses.iter().copied()).collect()
    }

    /// The daemon rereads this file, so a change needs no restart.
    pub fn to_file(&self) -> File {
        File { path: DAEMON_CONFIG.to_owned(), mode: 0o644, text: format!("{:#}\n", serde_json::json!(self)) }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_slice::<Versioned>(bytes).map_err(ConfigError::Damaged)?.version {
            later if later > FORMAT => Err(ConfigError::Later(later)),
            _ => serde_json::from_slice(bytes).map_err(ConfigError::Damaged),
        }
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

/// What a daemon does beside balancing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Duties {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal: Option<Renewal>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub defragments: bool,
}

impl Duties {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub lifetime: Span,
    /// Only where they lie. A renewed certificate says what the old one said.
    pub credentials: Vec<Credential>,
}

impl Renewal {
    /// How often a host looks. A worker needs two looks, and the API forgets a signed request after an hour.
    pub fn period(&self) -> Span {
        Span { seconds: (self.lifetime.seconds / 30).clamp(2, 600) }
    }

    pub fn is_due(&self, not_after: i64, now: i64) -> bool {
        not_after - now < (self.lifetime.seconds / 3).cast_signed()
    }
}

/// The signer that a node names when it asks the control planes to renew a certificate.
pub const RENEWAL_SIGNER: &str = "quorate.io/renewal";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_release_may_add_fields_but_not_raise_the_format() {
        let config = Config::parse(br#"{"version": 1, "node": "n1", "apiServers": ["192.0.2.1:6443"], "new": 1}"#);
        assert_eq!(config.unwrap().api_servers.len(), 1);
        assert!(matches!(Config::parse(br#"{"version": 2, "node": {}}"#), Err(ConfigError::Later(2))));
        assert!(matches!(Config::parse(b"{"), Err(ConfigError::Damaged(_))));
    }
}
