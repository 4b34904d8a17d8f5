//! The fields of Kubernetes' objects that Quorate reads. One that is absent reads as empty.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::NodeName;
use crate::spec::{Taint, TaintEffect};

pub type Labels = BTreeMap<String, String>;

/// The API writes `null` for some fields that are absent.
pub fn parse<T: DeserializeOwned>(mut object: Value) -> serde_json::Result<T> {
    fn drop_nulls(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(drop_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(drop_nulls),
            _ => {}
        }
    }
    drop_nulls(&mut object);
    serde_json::from_value(object)
}

macro_rules! objects {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$attribute])* pub $field: $type),* }
    )*};
}

objects! {
    /// Of any kind.
    Object { metadata: Metadata }
    Metadata {
        name: String,
        namespace: String,
        uid: String,
        resource_version: Option<String>,
        generation: Option<u64>,
        labels: Labels,
        annotations: Labels,
        owner_references: Vec<Reference>,
        creation_timestamp: Option<String>,
        deletion_timestamp: Option<String>,
    }
    Reference { api_version: String, kind: String, name: String, uid: String, controller: bool }
    Condition {
        r#type: String,
        status: String,
        reason: Option<String>,
        message: Option<String>,
        last_heartbeat_time: Option<String>,
    }
    Selector { match_labels: Labels, match_expressions: Vec<Requirement> }
    Requirement { key: String, operator: String, values: Vec<String> }

    Node { metadata: Metadata, spec: NodeSpec, status: NodeStatus }
    NodeSpec { unschedulable: bool, taints: Vec<NodeTaint> }
    NodeStatus { conditions: Vec<Condition>, addresses: Vec<NodeAddress>, node_info: NodeInfo, images: Vec<Image> }
    NodeAddress { r#type: String, address: String }
    NodeInfo { kubelet_version: Option<String>, container_runtime_version: Option<String> }
    Image { names: Vec<String> }

    Pod { metadata: Metadata, spec: PodSpec, status: PodStatus }
    PodSpec {
        automount_service_account_token: Option<bool>,
        node_name: Option<String>, host_network: bool, termination_grace_period_seconds: u64, volumes: Vec<Volume> }
    Volume { empty_dir: Option<Value>, config_map: Value, projected: Value }
    PodStatus {
        phase: String,
        message: Option<String>,
        conditions: Vec<Condition>,
        #[serde(rename = "podIPs")]
        pod_ips: Vec<PodIp>,
        init_container_statuses: Vec<Container>,
        container_statuses: Vec<Container>,
    }
    PodIp { ip: String }
    Container { name: String, image: String, ready: bool, restart_count: u64, state: State, last_state: State }
    State { waiting: Option<Why>, running: Option<Value>, terminated: Option<Why> }
    Why { reason: Option<String>, message: Option<String>, exit_code: i64 }
    Event {
        metadata: Metadata,
        r#type: String,
        reason: String,
        message: String,
        involved_object: Reference,
        last_timestamp: String,
    }

    /// A PodDisruptionBudget.
    Budget { metadata: Metadata, spec: BudgetSpec, status: BudgetStatus }
    BudgetSpec { selector: Option<Selector> }
    BudgetStatus { current_healthy: u64, desired_healthy: u64, disruptions_allowed: u64 }

    /// A Deployment, DaemonSet, StatefulSet or ReplicaSet, or something else of an add-on that is waited for.
    Workload { kind: String, metadata: Metadata, spec: WorkloadSpec, status: WorkloadStatus, webhooks: Vec<Webhook> }
    WorkloadSpec { replicas: Option<u64>, paused: bool, selector: Selector, template: Option<Pod>, update_strategy: Strategy }
    Strategy { r#type: String, rolling_update: RollingUpdate }
    RollingUpdate { partition: u64 }
    WorkloadStatus {
        observed_generation: Option<u64>,
        conditions: Vec<Condition>,
        update_revision: Option<String>,
        replicas: u64,
        updated_replicas: u64,
        available_replicas: u64,
        ready_replicas: u64,
        desired_number_scheduled: u64,
        updated_number_scheduled: u64,
        number_available: u64,
    }
    Webhook { name: String, failure_policy: String, client_config: WebhookClient }
    WebhookClient { ca_bundle: String, service: Option<ServicePort> }

    Service { spec: ServiceSpec }
    ServiceSpec {
        #[serde(rename = "clusterIPs")]
        cluster_ips: Vec<String>,
        ports: Vec<ServicePort>,
    }
    ServicePort { namespace: String, name: String, port: u16 }
    Lease { metadata: Metadata, spec: LeaseSpec }
    LeaseSpec { renew_time: Option<String>, holder_identity: String, lease_duration_seconds: i64 }
    SigningRequest { metadata: Metadata, spec: SigningSpec, status: SigningStatus }
    SigningSpec { username: String }
    SigningStatus { certificate: Option<String>, conditions: Vec<Condition> }
}

/// A Node's taints are replaced whole, so this has every field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeTaint {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    pub effect: TaintEffect,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

impl NodeTaint {
    pub fn as_written(&self) -> Taint {
        Taint { key: self.key.clone(), value: self.value.clone(), effect: self.effect }
    }
}

impl Metadata {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        self.owner_references.iter().any(|reference| reference.uid == owner.uid)
    }
}

pub fn condition<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == kind)
}

pub fn holds(conditions: &[Condition], kind: &str) -> bool {
    condition(conditions, kind).is_some_and(|condition| condition.status == "True")
}

/// As in `CrashLoopBackOff: back-off 10s`.
pub fn words(reason: &Option<String>, message: &Option<String>) -> String {
    Vec::from_iter([reason, message].into_iter().flatten().map(String::as_str)).join(": ")
}

impl Workload {
    /// Whether its controller has taken up its present revision.
    pub fn is_observed(&self) -> bool {
        self.status.observed_generation >= self.metadata.generation
    }

    /// Whether a Deployment's present revision has a pod that serves.
    pub fn is_available(&self) -> bool {
        self.is_observed() && self.status.available_replicas > 0
    }
}

impl Lease {
    pub fn path(node: &NodeName) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}")
    }
}
