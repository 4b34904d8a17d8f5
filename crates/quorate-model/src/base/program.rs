//! The programs and images that hosts get.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::{Arch, BIN_DIR, CNI_BIN_DIR, HELM};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    Kubelet,
    Kubectl,
    Helm,
    Containerd,
    ContainerdShim,
    Ctr,
    Runc,
    Etcd,
    Etcdctl,
    Etcdutl,
    Bridge,
    HostLocal,
    Loopback,
    Portmap,
}

impl Program {
    pub const RUNTIME: [Self; 4] = [Self::Containerd, Self::ContainerdShim, Self::Ctr, Self::Runc];
    pub const CNI: [Self; 4] = [Self::Bridge, Self::HostLocal, Self::Loopback, Self::Portmap];
    pub const ETCD: [Self; 3] = [Self::Etcd, Self::Etcdctl, Self::Etcdutl];

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::Kubectl => "kubectl",
            Self::Helm => "helm",
            Self::Containerd => "containerd",
            Self::ContainerdShim => "containerd-shim-runc-v2",
            Self::Ctr => "ctr",
            Self::Runc => "runc",
            Self::Etcd => "etcd",
            Self::Etcdctl => "etcdctl",
            Self::Etcdutl => "etcdutl",
            Self::Bridge => "bridge",
            Self::HostLocal => "host-local",
            Self::Loopback => "loopback",
            Self::Portmap => "portmap",
        }
    }

    pub fn is_cni(self) -> bool {
        Self::CNI.contains(&self)
    }

    pub fn host_path(self) -> String {
        if self == Self::Helm {
            return HELM.to_owned();
        }
        format!("{}/{}", if self.is_cni() { CNI_BIN_DIR } else { BIN_DIR }, self.file_name())
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.file_name())
    }
}

/// A Docker or OCI archive in the artifacts directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ImageArchive {
    pub file_name: String,
    /// Full references, as containerd names them after the import.
    pub references: BTreeSet<String>,
}

/// The image archives at hand. Hosts pull any other image themselves.
pub type ImageArchives = BTreeMap<Arch, Vec<ImageArchive>>;
