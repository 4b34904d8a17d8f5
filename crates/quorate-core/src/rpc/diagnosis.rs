//! Calls that look into a running host. They need no lock and change nothing, and no reply holds a secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calls;
use super::host::Component;
use crate::certificate::Certificates;
use crate::log::Line;

calls! {
    ListCertificates => Certificates,
    FollowLog => LogPart,
    ListComponents => Vec<ComponentState>,
    ReadConfiguration => BTreeMap<String, String>,
}

/// Those in the folders and kubeconfigs of Quorate, kubeadm and kubespray.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ListCertificates {
    /// Further certificate files, such as those that flags name.
    pub also: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FollowLog {
    pub component: Component,
    pub from: LogStart,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogStart {
    Last(usize),
    /// After this cursor; `None` if the journal was empty.
    Journal(Option<String>),
    /// After this many bytes of each file. A file is known by its inode and birth, which a rotation keeps.
    Files(BTreeMap<String, u64>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogPart {
    pub lines: Vec<Line>,
    /// Where the next part begins.
    pub next: LogStart,
}

/// The services that have a unit, and the containers of the cluster's own namespaces.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListComponents {
    /// How many lines to give of the log of each that does not run, has restarted, or is etcd or the kubelet.
    pub lines: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ComponentState {
    pub name: String,
    /// `None` for a service.
    pub pod: Option<String>,
    /// A service that systemd runs or keeps starting.
    pub active: bool,
    pub running: bool,
    pub restarts: u32,
    /// Seconds since its last start.
    pub age: Option<u64>,
    pub log: Vec<Line>,
}

/// The manifests, units and settings of the components, by path, with their secrets hidden. Never keys or kubeconfigs.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadConfiguration;
