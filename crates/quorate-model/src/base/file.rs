//! Files and services that Quorate puts on a host.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::{MANIFEST_DIR, Secret};

/// A rendered file. Unless it is private, it can be shown in a diff.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub mode: u32,
    pub text: String,
}

impl File {
    /// Another spelling of the same TOML is no reason to restart containerd. The order of mirrors has a meaning.
    pub fn says_the_same(&self, other: &Self) -> bool {
        let meaning = |file: &Self| {
            let table: toml::Table = file.text.parse().ok()?;
            let mirrors: Vec<String> = table
                .get("host")
                .and_then(toml::Value::as_table)
                .into_iter()
                .flatten()
                .map(|(url, _)| url.clone())
                .collect();
            Some((table, mirrors))
        };
        // Nobody but root is to read a file of that mode.
        let is_too_open = other.mode == 0o600 && self.mode & 0o077 != 0 && other.text.starts_with(NOTICE);
        !is_too_open
            && (self.text == other.text
                || self.path.ends_with(".toml") && meaning(self).is_some_and(|own| Some(own) == meaning(other)))
    }

    /// The mode that marks a file whose text may be secret.
    const PRIVATE: u32 = 0o400;

    pub fn private(path: &str, text: &Secret) -> Self {
        Self { path: path.to_owned(), mode: Self::PRIVATE, text: text.expose().to_owned() }
    }

    pub fn is_private(&self) -> bool {
        self.mode == Self::PRIVATE
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if self.is_private() { "<secret>" } else { &self.text };
        f.debug_struct("File").field("path", &self.path).field("mode", &self.mode).field("text", &text).finish()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    Containerd,
    /// Quorate's own daemon.
    Quorate,
    Etcd,
    Kubelet,
}

impl Service {
    pub const ALL: [Self; 4] = [Self::Containerd, Self::Quorate, Self::Etcd, Self::Kubelet];

    pub fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::Quorate => "quorate",
            Self::Etcd => "etcd",
            Self::Kubelet => "kubelet",
        }
    }

    /// Its systemd units, in starting order.
    pub fn units(self) -> &'static [&'static str] {
        match self {
            Self::Containerd => &["containerd.service"],
            Self::Quorate => &["quorate.socket", "quorate.service"],
            Self::Etcd => &["etcd.service"],
            Self::Kubelet => &["kubelet.service"],
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A static pod of the control plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StaticPod {
    ApiServer,
    ControllerManager,
    Scheduler,
}

impl StaticPod {
    pub const ALL: [Self; 3] = [Self::ApiServer, Self::ControllerManager, Self::Scheduler];

    /// Where it serves, unless a flag says otherwise.
    pub const fn port(self) -> u16 {
        match self {
            Self::ApiServer => crate::base::API_PORT,
            Self::ControllerManager => 10257,
            Self::Scheduler => 10259,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        }
    }

    /// The credential that it reads only as it starts. Certificates in files of their own are picked up as they change.
    pub fn kubeconfig(self) -> Option<&'static str> {
        match self {
            Self::ApiServer => None,
            Self::ControllerManager => Some("controller-manager.conf"),
            Self::Scheduler => Some("scheduler.conf"),
        }
    }

    pub fn manifest_path(self) -> String {
        format!("{}/{}.yaml", MANIFEST_DIR, self.name())
    }
}

impl fmt::Display for StaticPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The first line of each rendered file whose format has comments.
pub const NOTICE: &str = "# Written by Quorate. Change cluster.yaml instead: `quorate apply` replaces this file.\n";
