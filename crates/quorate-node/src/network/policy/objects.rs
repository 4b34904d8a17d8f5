//! What is read of Pods, Namespaces and NetworkPolicies.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;

use crate::sys::api::Resource;

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub uid: String,
    pub labels: Labels,
    annotations: Annotations,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
struct Annotations {
    /// The UID by which the kubelet knows a static pod.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "WholePod")]
pub struct Pod {
    pub uid: String,
    pub labels: Labels,
    /// None for a pod on its host's network, which no selector means.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<(PortName, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName(pub Protocol, pub String);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WholePod {
    metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    protocol: Protocol,
    container_port: u16,
}

#[derive(Default, Deserialize)]
struct PodStatus {
    #[serde(default, rename = "podIPs")]
    addresses: Vec<PodAddress>,
}

#[derive(Deserialize)]
struct PodAddress {
    ip: String,
}

impl From<WholePod> for Pod {
    fn from(WholePod { metadata, spec, status }: WholePod) -> Self {
        let sidecars = spec.init_containers.into_iter().filter(|own| own.restart_policy.as_deref() == Some("Always"));
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports);
        let addresses = status.addresses.iter().filter(|_| !spec.host_network);
        Self {
            uid: metadata.annotations.mirror.unwrap_or(metadata.uid),
            labels: metadata.labels,
            addresses: addresses.filter_map(|address| address.ip.parse().ok()).collect(),
            ports: ports.filter_map(|port| Some((PortName(port.protocol, port.name?), port.container_port))).collect(),
        }
    }
}

impl Pod {
    pub fn ports_named(&self, name: &PortName) -> impl Iterator<Item = u16> {
        self.ports.iter().filter(move |(own, _)| own == name).map(|(_, number)| *number)
    }
}

impl Resource for Pod {
    const KIND: &str = "Pods";
    const PATH: &str = "/api/v1/pods";
    // One that has ended still names its address, which another may have by now.
    const FIELD_SELECTOR: &str = "status.phase!=Succeeded,status.phase!=Failed";
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Namespace {
    pub metadata: Metadata,
}

impl Resource for Namespace {
    const KIND: &str = "Namespaces";
    const PATH: &str = "/api/v1/namespaces";
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Policy {
    pub spec: PolicySpec,
}

impl Resource for Policy {
    const KIND: &str = "NetworkPolicies";
    const PATH: &str = "/apis/networking.k8s.io/v1/networkpolicies";
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicySpec {
    pub pod_selector: Selector,
    /// The API server fills it in.
    pub policy_types: Vec<Direction>,
    pub ingress: Vec<Allowance>,
    pub egress: Vec<Allowance>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Direction {
    Ingress,
    Egress,
}

/// An empty list allows all.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Allowance {
    #[serde(alias = "from", alias = "to")]
    pub peers: Vec<PolicyPeer>,
    pub ports: Vec<PolicyPort>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyPeer {
    pub pod_selector: Option<Selector>,
    pub namespace_selector: Option<Selector>,
    pub ip_block: Option<IpBlock>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct IpBlock {
    pub cidr: String,
    #[serde(default)]
    pub except: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyPort {
    #[serde(default)]
    pub protocol: Protocol,
    pub port: Option<NumberOrName>,
    pub end_port: Option<u16>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum NumberOrName {
    Number(u16),
    Name(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Expression>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Expression {
    key: String,
    operator: String,
    #[serde(default)]
    values: Vec<String>,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let holds = |Expression { key, operator, values }: &Expression| {
            let is_among = labels.get(key).is_some_and(|value| values.contains(value));
            match operator.as_str() {
                "In" => is_among,
                "NotIn" => !is_among,
                "Exists" => labels.contains_key(key),
                "DoesNotExist" => !labels.contains_key(key),
                _ => false,
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}
