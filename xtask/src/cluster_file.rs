//! `cluster.yaml` for the lab's hosts.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::lab::{Host, Lab, write_file};
use crate::prepare::{CONTAINERD_VERSION, COREDNS_VERSION, ETCD_VERSION};

pub const CLUSTER_NAME: &str = "lab";

pub type Roles = &'static [&'static str];
pub const ALL_ROLES: Roles = &["control-plane", "etcd", "worker"];
pub const PLANE: Roles = &["control-plane", "etcd"];
pub const WORKER: Roles = &["worker"];

#[derive(Clone)]
pub struct ClusterFile(Value);

impl From<Value> for ClusterFile {
    fn from(document: Value) -> Self {
        Self(document)
    }
}

impl ClusterFile {
    /// The lab's versions and artifacts, with no hosts yet.
    pub fn new(lab: &Lab, version: &str) -> Self {
        let has_nftables = !["1.29.", "1.30."].iter().any(|old| version.starts_with(old));
        let mut fields = json!({
            "apiVersion": "quorate/v1",
            "name": CLUSTER_NAME,
            "kubernetes": {"version": version},
            "etcd": {"version": ETCD_VERSION},
            "dns": {"version": COREDNS_VERSION},
            "containerd": {"version": CONTAINERD_VERSION},
            "artifacts": {"directory": lab.artifacts(version)},
            "network": {"plugin": "direct", "kubeProxy": if has_nftables { "nftables" } else { "iptables" }},
            "kubelet": Self::kubelet(),
        });
        if lab.other_artifacts.is_some() {
            // The directory says which it has.
            ["etcd", "dns", "containerd"].into_iter().for_each(|section| fields[section] = json!({}));
        }
        Self(fields)
    }

    /// The hosts share the machine's disk. However full that is, no pod is evicted and no image collected.
    pub fn kubelet() -> Value {
        json!({"config": {
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        }})
    }

    /// Lists hosts with these roles, in place of any earlier entry.
    pub fn with(mut self, hosts: &[Host], roles: Roles) -> Self {
        for &host in hosts {
            self = self.without(host);
            self.hosts().push(json!({"name": host.name(), "roles": roles}));
        }
        self
    }

    pub fn without(mut self, host: Host) -> Self {
        self.hosts().retain(|entry| entry["name"] != host.name());
        self
    }

    /// Sets a field, named as in `ssh.user`.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *field(&mut self.0, path) = value.into();
        self
    }

    /// Sets a field of a listed host.
    pub fn set_on(mut self, host: Host, path: &str, value: impl Into<Value>) -> Self {
        let entry = self.hosts().iter_mut().find(|entry| entry["name"] == host.name());
        *field(entry.expect("the scenario lists the host first"), path) = value.into();
        self
    }

    pub fn fields(&self) -> &Value {
        &self.0
    }

    fn hosts(&mut self) -> &mut Vec<Value> {
        if self.0["hosts"].is_null() {
            self.0["hosts"] = json!([]);
        }
        self.0["hosts"].as_array_mut().expect("hosts is a list")
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        write_file(path, serde_saphyr::to_string(&self.0)?)
    }
}

fn field<'a>(document: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('.').fold(document, |value, key| &mut value[key])
}
