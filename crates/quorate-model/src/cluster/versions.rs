//! The upstream packages that make a cluster, and a version of each.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::{Program, Version};
use crate::spec::Spec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub kubernetes: Version,
    pub etcd: Version,
    pub dns: Version,
    pub containerd: Version,
    pub runc: Version,
    pub cni: Version,
}

/// Named as its section of the cluster file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Package {
    Kubernetes,
    Etcd,
    Containerd,
    Runc,
    Cni,
    Dns,
}

impl Versions {
    pub fn of(mut self, package: Package) -> Version {
        *self.of_mut(package)
    }

    pub fn of_mut(&mut self, package: Package) -> &mut Version {
        match package {
            Package::Kubernetes => &mut self.kubernetes,
            Package::Etcd => &mut self.etcd,
            Package::Containerd => &mut self.containerd,
            Package::Runc => &mut self.runc,
            Package::Cni => &mut self.cni,
            Package::Dns => &mut self.dns,
        }
    }

    /// `None` for Helm, whose version is not the cluster's.
    pub fn of_program(&self, program: Program) -> Option<Version> {
        Package::of(program).map(|package| self.of(package))
    }
}

impl Package {
    pub const ALL: [Self; 6] = [Self::Kubernetes, Self::Etcd, Self::Containerd, Self::Runc, Self::Cni, Self::Dns];

    pub fn of(program: Program) -> Option<Self> {
        Self::ALL.into_iter().find(|package| package.programs().contains(&program))
    }

    pub fn programs(self) -> &'static [Program] {
        match self {
            Self::Kubernetes => &[Program::Kubelet, Program::Kubectl],
            Self::Etcd => &Program::ETCD,
            Self::Containerd => &[Program::Containerd, Program::ContainerdShim, Program::Ctr],
            Self::Runc => &[Program::Runc],
            Self::Cni => &Program::CNI,
            Self::Dns => &[],
        }
    }

    pub fn in_spec(self, spec: &mut Spec) -> &mut Option<Version> {
        match self {
            Self::Kubernetes => &mut spec.kubernetes.version,
            Self::Etcd => &mut spec.etcd.version,
            Self::Containerd => &mut spec.containerd.version,
            Self::Runc => &mut spec.runc.version,
            Self::Cni => &mut spec.cni.version,
            Self::Dns => &mut spec.dns.version,
        }
    }

    pub fn field(self) -> &'static str {
        match self {
            Self::Kubernetes => "kubernetes.version",
            Self::Etcd => "etcd.version",
            Self::Containerd => "containerd.version",
            Self::Runc => "runc.version",
            Self::Cni => "cni.version",
            Self::Dns => "dns.version",
        }
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kubernetes => "Kubernetes",
            Self::Etcd => "etcd",
            Self::Containerd => "containerd",
            Self::Runc => "runc",
            Self::Cni => "CNI plugins",
            Self::Dns => "CoreDNS",
        })
    }
}
