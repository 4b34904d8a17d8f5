//! The named conditions on which a release counts as working.

use quorate_model::observed::objects::{self, Pod, Workload, condition, holds};

use crate::plan::addon_losses::ObjectName;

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

/// Whether this is the object's path, if its kind is among [`AWAITED`].
pub fn is_at(ObjectName { kind, group, namespace, name }: &ObjectName, path: &str) -> bool {
    let (api, own) = (format!("/apis/{group}/v1"), format!("{}s/{name}", kind.to_lowercase()));
    path == format!("{api}/{own}") || path == format!("{api}/namespaces/{namespace}/{own}")
}

/// Whether it can run before there is a pod network and DNS.
pub fn is_on_host_network(workload: &Workload) -> bool {
    workload.spec.template.as_ref().is_some_and(|pod| pod.spec.host_network)
}

/// What the object still lacks. `lost` counts its pods on nodes that have stopped reporting.
pub fn lacks(object @ Workload { kind, spec, status, .. }: &Workload, lost: u64) -> Option<String> {
    let name = &object.metadata.name;
    let unmet = |wanted: &str| {
        let why = condition(&status.conditions, wanted).and_then(|own| Some(format!(": {}", own.message.as_ref()?)));
        (!holds(&status.conditions, wanted))
            .then(|| format!("{kind} {name} is not {wanted}{}", why.unwrap_or_default()))
    };
    let replicas = spec.replicas.unwrap_or(1).saturating_sub(lost);
    let (wanted, updated, available) = match kind.as_str() {
        "CustomResourceDefinition" => return unmet("Established"),
        "APIService" => return unmet("Available"),
        "Deployment" if !spec.paused => {
            // The old pods that are left may be the available ones.
            let old = status.replicas.saturating_sub(status.updated_replicas);
            (replicas, status.updated_replicas, status.available_replicas.saturating_sub(old))
        }
        "StatefulSet" => (replicas, status.updated_replicas, status.ready_replicas),
        "DaemonSet" => (
            status.desired_number_scheduled.saturating_sub(lost),
            status.updated_number_scheduled,
            status.number_available,
        ),
        _ => return None,
    };
    if !object.is_observed() {
        return Some(format!("{kind} {name} has not been taken up by its controller"));
    }
    let is_by_hand = spec.update_strategy.r#type == "OnDelete" || spec.update_strategy.rolling_update.partition > 0;
    let ready = if is_by_hand { available } else { available.min(updated) };
    (ready < wanted).then(|| format!("{kind} {name}: {ready} of {wanted} pods are ready"))
}

/// For a query. It may match more than the workload's own pods, which their owners tell apart.
pub fn selector(workload: &Workload) -> String {
    Vec::from_iter(workload.spec.selector.match_labels.iter().map(|(key, value)| format!("{key}%3D{value}"))).join(",")
}

/// What makes the pods of the workload's present revision, and those pods. An older one's faults are past.
pub fn present<'a>(
    workload: &'a Workload,
    replica_sets: &'a [Workload],
    pods: &[Pod],
) -> Option<(&'a Workload, Vec<Pod>)> {
    let revision = |own: &'a Workload| own.metadata.annotation("deployment.kubernetes.io/revision");
    let is_present =
        |set: &&'a Workload| set.metadata.is_owned_by(&workload.metadata) && revision(set) == revision(workload);
    let generation = workload.metadata.annotation("deprecated.daemonset.template.generation");
    let (maker, label) = match workload.kind.as_str() {
        _ if !workload.is_observed() => return None,
        "Deployment" => (replica_sets.iter().find(is_present)?, None),
        "DaemonSet" => (workload, Some(("pod-template-generation", generation))),
        _ => (workload, Some(("controller-revision-hash", workload.status.update_revision.as_deref()))),
    };
    let is_own = |pod: &&Pod| {
        pod.metadata.is_owned_by(&maker.metadata) && label.is_none_or(|(key, value)| pod.metadata.label(key) == value)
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

pub fn webhooks(configuration: &Workload) -> Vec<Webhook> {
    let webhook = |entry: &objects::Webhook| {
        let objects::ServicePort { namespace, name, port } =
            entry.client_config.service.as_ref().filter(|_| entry.failure_policy != "Ignore")?;
        let path = format!("/api/v1/namespaces/{namespace}/services/https:{name}:{port}/proxy/");
        Some(Webhook {
            name: entry.name.clone(),
            proxy_path: (!entry.client_config.ca_bundle.is_empty()).then_some(path),
        })
    };
    let mut webhooks: Vec<Webhook> = configuration.webhooks.iter().filter_map(webhook).collect();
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
