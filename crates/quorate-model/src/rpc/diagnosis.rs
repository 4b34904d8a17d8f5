//! Calls that look into a running host. They need no lock and change nothing, and no reply holds a secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calls;
use super::host::Component;
use super::probe::{Dialled, Listeners, OpenListeners, Target};
use crate::base::is_loopback;
use crate::base::log::Line;
use crate::cluster::Member;
use crate::observed::installation::host_of;
use crate::observed::{Certificates, EtcdMember, EtcdMetrics, KeyPair};

calls! {
    ListCertificates => Certificates,
    FollowLog => LogPart [64 << 20],
    ListComponents => Vec<ComponentState>,
    ReadConfiguration => BTreeMap<String, String>,
    ReadEtcdMetrics => EtcdMetrics,
    ReadStoredMembers => Vec<Member>,
    ListenInPod => Listeners,
    DialFromPod => Vec<Dialled>,
    DialServices => ServiceFaults,
    ResolveInPod => Option<String>,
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

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadEtcdMetrics {
    pub url: String,
    pub ca: Option<String>,
    pub client: Option<KeyPair>,
}

impl ReadEtcdMetrics {
    /// The port for metrics if there is one, since that answers without a quorum too.
    pub fn of(member: &EtcdMember) -> Option<Self> {
        let mut urls = [member.urls("listen-metrics-urls"), member.urls("listen-client-urls")];
        urls.iter_mut().for_each(|urls| urls.sort_by_key(|url| !is_loopback(host_of(url))));
        let url = urls.concat().first()?.replace("0.0.0.0", "127.0.0.1");
        Some(Self { url, ca: member.ca.clone(), client: member.client.clone() })
    }
}

/// etcd's members as this host's database has them, which needs no member to run.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadStoredMembers;

/// Opens listeners in the network of the pod with this identifier. They end with the session.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListenInPod {
    pub uid: String,
    pub listeners: OpenListeners,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DialFromPod {
    pub uid: String,
    pub targets: Vec<Target>,
}

/// Gives the reason if the pod cannot resolve the name of the `kubernetes` Service.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResolveInPod {
    pub uid: String,
}

/// Connects to the `kubernetes` Service, and asks the kubelet's cluster DNS for it.
#[derive(Debug, Serialize, Deserialize)]
pub struct DialServices {
    pub api: std::net::SocketAddr,
}

/// Why each failed, if it did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceFaults {
    pub api: Option<String>,
    pub dns: Option<String>,
}
