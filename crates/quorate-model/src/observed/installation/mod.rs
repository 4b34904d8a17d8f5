//! What is on a host's disk, whoever put it there. It is read with no API and no record, and holds no private key.

pub mod edit;
pub mod etcd;
mod kubelet;
mod manifest;
mod pulling;
mod read;
mod runtime;
#[cfg(test)]
pub(crate) mod tests;
pub mod unit;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use self::etcd::{
    EtcdMember, KUBESPRAY_ETCD_ENV, KUBESPRAY_ETCD_SSL, KeyPair, Runner, STOPPED_ETCD_MANIFEST, flag_for,
};
pub use self::kubelet::{Kubelet, NamedFile};
pub use self::manifest::{Manifest, Volume};
pub use self::pulling::Pulling;
pub use self::runtime::{Installed, Runtime};
use crate::base::{NodeName, StaticPod, Version, is_loopback};
use crate::cluster::{Flags, Maker};

/// A host's file system, as far as reading an installation needs it. Paths are absolute.
pub trait Disk {
    fn read(&self, path: &str) -> Option<String>;
    /// Follows links, so one that leads nowhere does not exist.
    fn exists(&self, path: &str) -> bool;
    /// The names in a folder, sorted.
    fn list(&self, folder: &str) -> Vec<String>;
    /// The path with its links followed.
    fn resolve(&self, path: &str) -> String;
    /// What `PROGRAM --version` prints. `None` also where the caller has no need of it.
    fn version_text(&self, program: &str) -> Option<String>;
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Installation {
    /// `None` where nothing of a cluster is configured, though a runtime and a kubelet may be installed.
    pub maker: Option<Maker>,
    /// Quorate has entered the host in a cluster.
    pub has_record: bool,
    /// The name under which the kubelet registers, where a flag or a certificate's user gives one.
    pub node_name: Option<NodeName>,
    /// The folder with the cluster's `ca.crt`, with links followed.
    pub pki_dir: Option<String>,
    /// The SHA-256 of that `ca.crt`, which tells one cluster from another.
    pub cluster_ca: Option<String>,
    pub control_plane: BTreeMap<StaticPod, Manifest>,
    /// The static pods other than the control plane's and etcd, such as kube-vip and nginx-proxy.
    pub other_pods: Vec<Manifest>,
    /// `None` without a unit.
    pub kubelet: Option<Kubelet>,
    pub runtime: Option<Runtime>,
    pub nginx_proxy: Option<NginxProxy>,
    pub etcd: Option<EtcdMember>,
    /// Where the `kubeadm` program is.
    pub kubeadm: Option<String>,
    /// Those of [`TRACES`] that exist.
    pub traces: BTreeSet<String>,
    /// Why a file that is there cannot be understood, by its path. It never quotes the file.
    pub unreadable: BTreeMap<String, String>,
}

/// What kubeadm and kubespray leave on a host, from their first steps on.
pub const TRACES: [&str; 12] = [
    "/etc/etcd.env",
    "/etc/kubernetes/admin.conf",
    "/etc/kubernetes/bootstrap-kubelet.conf",
    "/etc/kubernetes/kubeadm-client.conf",
    "/etc/kubernetes/kubeadm-config.yaml",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/kubelet.env",
    "/etc/kubernetes/pki/ca.crt",
    "/etc/ssl/etcd/ssl/ca.pem",
    "/var/lib/etcd/member",
    "/var/lib/kubelet/kubeadm-flags.env",
    "/var/lib/kubelet/pki/kubelet-client-current.pem",
];

/// kubespray's balancer on a worker's loopback.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NginxProxy {
    pub config_path: String,
    pub servers: Vec<String>,
}

impl Installation {
    pub fn api_server(&self) -> Option<&Manifest> {
        self.control_plane.get(&StaticPod::ApiServer)
    }

    /// The client URLs that the API server has for etcd.
    pub fn etcd_servers(&self) -> Vec<&str> {
        list(self.api_server().and_then(|manifest| manifest.flags.get("etcd-servers")))
    }

    /// The names and addresses of the etcd members and API servers that this host's files know, itself among them.
    pub fn known_hosts(&self) -> BTreeSet<String> {
        let members = self.etcd.iter().flat_map(EtcdMember::initial_cluster).map(|(_, url)| url);
        let balanced = self.nginx_proxy.iter().flat_map(|proxy| &proxy.servers).map(String::as_str);
        let server = self.kubelet.iter().filter_map(|kubelet| kubelet.server.as_deref());
        let hosts = members.chain(self.etcd_servers()).chain(balanced).chain(server).map(host_of);
        hosts.filter(|host| !is_loopback(host)).map(str::to_owned).collect()
    }
}

/// The name or address in a URL or in `HOST:PORT`, without brackets.
pub fn host_of(url: &str) -> &str {
    let authority = url.split_once("://").map_or(url, |(_, rest)| rest).split('/').next().unwrap_or_default();
    match authority.strip_prefix('[') {
        Some(rest) => rest.split(']').next(),
        None => authority.split(':').next(),
    }
    .unwrap_or_default()
}

/// The port in a URL or in `HOST:PORT`.
pub fn port_of(url: &str) -> Option<u16> {
    url.trim_end_matches('/').rsplit_once(':')?.1.parse().ok()
}

/// The flags among a command's words, written as `--flag=value`, `--flag value` or `--flag`.
pub fn parse_flags(words: &[String]) -> Flags {
    let mut flags = Flags::new();
    let mut words = words.iter().peekable();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-').map(|rest| rest.trim_start_matches('-')) else { continue };
        let (name, value) = flag
            .split_once('=')
            .unwrap_or_else(|| (flag, words.next_if(|next| !next.starts_with('-')).map_or("true", String::as_str)));
        flags.insert(name.to_owned(), value.to_owned());
    }
    flags
}

fn list(value: Option<&String>) -> Vec<&str> {
    value.into_iter().flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty()).collect()
}

fn parse_yaml(text: &str) -> Option<serde_json::Value> {
    serde_saphyr::from_str(text.trim_start_matches('\u{feff}')).ok().filter(serde_json::Value::is_object)
}

fn scalar(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// etcd's image for `version`, from the same repository as `like`.
pub fn etcd_image(version: Version, like: &str) -> String {
    let (name, tag) = crate::base::split_image(like);
    format!("{name}:{}", etcd_tag(version, tag))
}

/// The tag of etcd's image for `version`, in the form of `like`: the etcd project's own, or else Kubernetes'.
pub fn etcd_tag(version: Version, like: &str) -> String {
    if like.starts_with('v') { format!("v{version}") } else { format!("{version}-0") }
}
