//! The objects that Quorate applies to the API.
//!
//! Bodies are written as the API server returns them, with canonical quantities and without the empty values that it
//! drops. A live object that contains its body therefore needs no change.

mod access;
mod dns;
mod kube_proxy;
pub(super) mod kube_vip;
mod local_dns;
mod rbac;
pub(super) mod upstreams;

use quorate_model::base::yaml;
use quorate_model::cluster::Cluster;
use quorate_model::cluster::extras::RUNTIME_LABEL;
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub use self::local_dns::{LOCAL_DNS_DAEMON_SET, local_dns_address};

/// Holds a hash of the rest of the body, so that a field which is no longer wanted is seen as a change too.
pub const HASH_ANNOTATION: &str = "quorate/hash";
const SYSTEM: &str = "kube-system";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Group {
    /// RBAC, and the ConfigMaps that kubeadm reads.
    Access,
    KubeProxy,
    Dns,
    LocalDns,
}

impl Group {
    pub const ALL: [Self; 4] = [Self::Access, Self::KubeProxy, Self::Dns, Self::LocalDns];
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Object {
    /// The object's own path in the API.
    pub path: String,
    pub body: Value,
}

impl Object {
    /// The field, as a JSON pointer, that is written once and is the operator's to change after that.
    pub fn operators_field(&self) -> Option<&'static str> {
        match (self.body["kind"].as_str(), self.body["metadata"]["name"] == dns::NAME) {
            (Some("ConfigMap"), true) => Some("/data"),
            (Some("Deployment"), true) => Some("/spec/replicas"),
            _ => None,
        }
    }

    /// The body to apply over `live`.
    pub fn body_over(&self, live: Option<&Value>) -> Value {
        let mut body = self.body.clone();
        if let Some(field) = self.operators_field()
            && let (Some(own), Some(theirs)) = (body.pointer_mut(field), live.and_then(|live| live.pointer(field)))
        {
            *own = theirs.clone();
            upstreams::enforce(&mut body);
        }
        body
    }
}

/// In applying order.
pub fn objects(cluster: &Cluster, group: Group, cluster_ca_pem: &str) -> Vec<Object> {
    match group {
        Group::Access => [access::objects(cluster, cluster_ca_pem), runtime_classes(cluster)].concat(),
        Group::KubeProxy => kube_proxy::objects(cluster),
        Group::LocalDns => local_dns::objects(&cluster.settings),
        Group::Dns => dns::objects(&cluster.settings),
    }
}

/// Only what the file gives counts, since a worker's record could name any runtime.
fn runtime_classes(cluster: &Cluster) -> Vec<Object> {
    let own = cluster.nodes().filter(|host| !host.omitted.runtimes).flat_map(|host| host.extras.runtimes.keys());
    let class = |name: &String| {
        let body = json!({"handler": name, "scheduling": {"nodeSelector": {format!("{RUNTIME_LABEL}{name}"): "true"}}});
        object("node.k8s.io/v1", "RuntimeClass", None, name, body)
    };
    std::collections::BTreeSet::from_iter(own.chain(cluster.settings.tuning.extras.runtimes.keys()))
        .into_iter()
        .map(class)
        .collect()
}

/// Completes `body` with its type, name and hash.
fn object(api_version: &str, kind: &str, namespace: Option<&str>, name: &str, mut body: Value) -> Object {
    body["apiVersion"] = json!(api_version);
    body["kind"] = json!(kind);
    body["metadata"]["name"] = json!(name);
    let mut path = format!("/{}/{api_version}", if api_version == "v1" { "api" } else { "apis" });
    if let Some(namespace) = namespace {
        body["metadata"]["namespace"] = json!(namespace);
        path += &format!("/namespaces/{namespace}");
    }
    body["metadata"]["annotations"][HASH_ANNOTATION] = json!(hash(&body));
    let plural = if kind.ends_with('s') { "es" } else { "s" };
    Object { path: format!("{path}/{}{plural}/{name}", kind.to_ascii_lowercase()), body }
}

fn hash(value: &Value) -> String {
    hex::encode(&Sha256::digest(yaml::to_string(value))[..8])
}

fn config_map(namespace: &str, name: &str, key: &str, text: &str) -> Object {
    object("v1", "ConfigMap", Some(namespace), name, json!({"data": {key: text}}))
}

/// One pod on every node. The hash replaces the pods when their configuration changes.
fn daemon_set(name: &str, config_hash: &str, container: Value, volumes: Value) -> Value {
    let labels = json!({"k8s-app": name});
    json!({
        "metadata": {"labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "updateStrategy": {"type": "RollingUpdate"},
            "template": {
                "metadata": {"labels": labels, "annotations": {"quorate/config-hash": config_hash}},
                "spec": {
                    "containers": [container],
                    "hostNetwork": true,
                    "nodeSelector": {"kubernetes.io/os": "linux"},
                    "priorityClassName": "system-node-critical",
                    "serviceAccountName": name,
                    "tolerations": [{"operator": "Exists"}],
                    "volumes": volumes,
                },
            },
        },
    })
}

fn service_account(name: &str) -> Object {
    object("v1", "ServiceAccount", Some(SYSTEM), name, json!({}))
}
