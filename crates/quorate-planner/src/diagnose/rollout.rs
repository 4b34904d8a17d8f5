//! The named conditions on which a release counts as working.

use quorate_model::base::json::{condition, items, text};
use quorate_model::cluster::addons::{Builtin, Release};
use serde_json::Value;

/// The API and the resource of each kind that has a condition.
pub const AWAITED: [(&str, &str); 7] = [
    ("/apis/apiextensions.k8s.io/v1", "customresourcedefinitions"),
    ("/apis/apps/v1", "daemonsets"),
    ("/apis/apps/v1", "deployments"),
    ("/apis/apps/v1", "statefulsets"),
    ("/apis/apiregistration.k8s.io/v1", "apiservices"),
    ("/apis/admissionregistration.k8s.io/v1", "validatingwebhookconfigurations"),
    ("/apis/admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations"),
];

/// The paths of workloads that the release's operator makes.
pub fn made_later(release: &Release) -> &'static [&'static str] {
    match release.builtin {
        Some(Builtin::Calico) => &[
            "/apis/apps/v1/namespaces/calico-system/deployments/calico-typha",
            "/apis/apps/v1/namespaces/calico-system/daemonsets/calico-node",
        ],
        _ => &[],
    }
}

pub fn is_workload(object: &Value) -> bool {
    object["spec"]["template"].is_object()
}

/// Whether it can run before there is a pod network and DNS.
pub fn is_on_host_network(workload: &Value) -> bool {
    workload["spec"]["template"]["spec"]["hostNetwork"] == true
}

/// What the object still lacks. `lost` counts its pods on nodes that have stopped reporting.
pub fn lacks(object: &Value, lost: u64) -> Option<String> {
    let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
    let (spec, status) = (&object["spec"], &object["status"]);
    let count = |field: &str| status[field].as_u64().unwrap_or(0);
    let unmet = |wanted: &str| {
        let found = condition(object, wanted);
        let why = found["message"].as_str().map(|why| format!(": {why}")).unwrap_or_default();
        (found["status"] != "True").then(|| format!("{kind} {name} is not {wanted}{why}"))
    };
    let strategy = &spec["updateStrategy"];
    let is_by_hand = strategy["type"] == "OnDelete" || strategy["rollingUpdate"]["partition"].as_u64() > Some(0);
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let (wanted, updated, available) = match kind {
        "CustomResourceDefinition" => return unmet("Established"),
        "APIService" => return unmet("Available"),
        "Deployment" if spec["paused"] != true => {
            // The old pods that are left may be the available ones.
            let old = count("replicas").saturating_sub(count("updatedReplicas"));
            (replicas, count("updatedReplicas"), count("availableReplicas").saturating_sub(old))
        }
        "StatefulSet" => (replicas, count("updatedReplicas"), count("readyReplicas")),
        "DaemonSet" => (
            count("desiredNumberScheduled").saturating_sub(lost),
            count("updatedNumberScheduled"),
            count("numberAvailable"),
        ),
        _ => return None,
    };
    if !is_observed(object) {
        return Some(format!("{kind} {name} has not been taken up by its controller"));
    }
    let ready = if is_by_hand { available } else { available.min(updated) };
    (ready < wanted).then(|| format!("{kind} {name}: {ready} of {wanted} pods are ready"))
}

fn is_observed(workload: &Value) -> bool {
    workload["status"]["observedGeneration"].as_u64() >= workload["metadata"]["generation"].as_u64()
}

/// For a query. It may match more than the workload's own pods, which their owners tell apart.
pub fn selector(workload: &Value) -> String {
    let labels = workload["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
    labels.map(|(key, value)| format!("{key}%3D{}", text(value))).collect::<Vec<_>>().join(",")
}

pub fn is_owned_by(object: &Value, owner: &Value) -> bool {
    items(&object["metadata"]["ownerReferences"]).iter().any(|reference| reference["uid"] == owner["metadata"]["uid"])
}

/// What makes the pods of the workload's present revision, and those pods. An older one's faults are past.
pub fn present<'a>(workload: &'a Value, replica_sets: &'a [Value], pods: &[Value]) -> Option<(&'a Value, Vec<Value>)> {
    let revision = |object: &'a Value| &object["metadata"]["annotations"]["deployment.kubernetes.io/revision"];
    let is_present = |set: &&'a Value| is_owned_by(set, workload) && revision(set) == revision(workload);
    let (maker, label) = match text(&workload["kind"]) {
        _ if !is_observed(workload) => return None,
        "Deployment" => (replica_sets.iter().find(is_present)?, None),
        "DaemonSet" => {
            let generation = &workload["metadata"]["annotations"]["deprecated.daemonset.template.generation"];
            (workload, Some(("pod-template-generation", generation)))
        }
        _ => (workload, Some(("controller-revision-hash", &workload["status"]["updateRevision"]))),
    };
    let is_own = |pod: &&Value| {
        is_owned_by(pod, maker) && label.is_none_or(|(key, value)| pod["metadata"]["labels"][key] == *value)
    };
    Some((maker, pods.iter().filter(is_own).cloned().collect()))
}

/// A webhook without which the API server refuses requests.
#[derive(Debug, PartialEq, Eq)]
pub struct Webhook {
    pub name: String,
    /// Reaches its Service through the API server. `None` while nobody has given it a CA.
    pub proxy_path: Option<String>,
}

pub fn webhooks(configuration: &Value) -> Vec<Webhook> {
    let webhook = |entry: &Value| {
        let client = &entry["clientConfig"];
        let service = client.get("service").filter(|_| entry["failurePolicy"] != "Ignore")?;
        let (namespace, name, port) = (text(&service["namespace"]), text(&service["name"]), &service["port"]);
        let path = format!("/api/v1/namespaces/{namespace}/services/https:{name}:{port}/proxy/");
        let proxy_path = (!text(&client["caBundle"]).is_empty()).then_some(path);
        Some(Webhook { name: text(&entry["name"]).to_owned(), proxy_path })
    };
    let mut webhooks: Vec<Webhook> = items(&configuration["webhooks"]).iter().filter_map(webhook).collect();
    webhooks.dedup_by(|one, other| one.proxy_path == other.proxy_path);
    webhooks
}

/// Whether an error says that nothing answered. Any other, a refused handshake too, came from a server.
pub fn is_silence(error: &str) -> bool {
    const SIGNS: [&str; 7] = [
        "no endpoints",
        "dial tcp",
        "connection refused",
        "timeout",
        "deadline exceeded",
        "does not answer",
        "no answer",
    ];
    SIGNS.iter().any(|sign| error.contains(sign))
}

/// For how many seconds Helm may fail in these words before the cause is taken to last.
pub fn retry_for(helm_error: &str) -> Option<u64> {
    const CAUSES: [(&str, u64); 8] = [
        ("failed calling webhook", 120),
        ("conversion webhook", 120),
        // An operator may be about to define the kind.
        ("no matches for kind", 20),
        ("the server could not find the requested resource", 20),
        ("ubernetes cluster unreachable", 90),
        ("the server is currently unable", 90),
        ("etcdserver: ", 90),
        ("the object has been modified", 20),
    ];
    CAUSES.into_iter().find(|(words, _)| helm_error.contains(words)).map(|(_, seconds)| seconds)
}
