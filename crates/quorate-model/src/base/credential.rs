//! Certificates and kubeconfigs: what a host should have, and what it has.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::base::KUBELET_SERVER;

/// `apply` renews a certificate that has less than this left.
pub const RENEWAL_SECONDS: i64 = 30 * 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Authority {
    Cluster,
    FrontProxy,
    Etcd,
}

impl Authority {
    /// Its path below the PKI folder, without `.crt` or `.key`.
    pub fn stem(self) -> &'static str {
        match self {
            Self::Cluster => "ca",
            Self::FrontProxy => "front-proxy-ca",
            Self::Etcd => "etcd/ca",
        }
    }
}

/// What a leaf certificate says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub common_name: String,
    pub organization: Option<String>,
    pub server: bool,
    pub client: bool,
    pub dns_names: BTreeSet<String>,
    pub addresses: BTreeSet<IpAddr>,
}

/// Where a certificate and its key are kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Storage {
    /// The files of [`KeyPair::at`](crate::observed::installation::KeyPair::at): as a rule `STEM.crt` and `STEM.key`.
    Pair { stem: String },
    /// Inside a kubeconfig.
    Kubeconfig { path: String, server: String },
    /// Behind `kubelet-client-current.pem`, which the kubelet rotates. Its kubeconfig is a rendered file.
    Kubelet,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// kubeadm's name where it has one: `apiserver`, `etcd-peer`, `admin.conf`.
    pub name: String,
    pub authority: Authority,
    pub profile: Profile,
    pub storage: Storage,
}

impl Credential {
    /// With the profile and the server that it was last issued for.
    pub fn as_issued(mut self, issued: &Issued) -> Self {
        if let (Storage::Kubeconfig { server, .. }, Some(named)) = (&mut self.storage, &issued.server) {
            server.clone_from(named);
        }
        Self { profile: issued.profile.clone(), ..self }
    }

    /// Whether the kubelet must restart to see a new one.
    pub fn is_kubelets(&self) -> bool {
        self.storage == Storage::Kubelet || matches!(&self.storage, Storage::Pair { stem } if stem == KUBELET_SERVER)
    }
}

/// A credential found on a host whose key matches and whose signature is the host's CA's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Issued {
    pub profile: Profile,
    /// Seconds since 1970.
    pub not_after: i64,
    /// The server that a kubeconfig names.
    pub server: Option<String>,
}

/// With the node's name after it.
pub const DAEMON_USER: &str = "quorate:daemon:";
