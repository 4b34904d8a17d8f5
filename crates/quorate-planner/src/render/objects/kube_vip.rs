//! What kube-vip may do: hold its own leases, and look after Services where it is asked to.

use serde_json::json;

use super::rbac::{cluster_grant, group, role_grant, rule};
use super::{Object, SYSTEM};
use crate::render::kube_vip::{GROUP, LEASE, SERVICES_LEASE};

/// The same objects with Services and without, so that turning them off takes the rights away.
pub fn objects(services: bool) -> Vec<Object> {
    let leases = |verbs: &[&str]| rule("coordination.k8s.io", &["leases"], verbs);
    let mut own = leases(&["get", "update"]);
    own["resourceNames"] = if services { json!([LEASE, SERVICES_LEASE]) } else { json!([LEASE]) };
    // The right to create cannot be tied to a name.
    let in_namespace = role_grant(SYSTEM, GROUP, &[own, leases(&["create"])], &[group(GROUP)]);
    let read = ["get", "list", "watch"];
    let everywhere = if services {
        vec![
            rule("", &["services"], &["get", "list", "watch", "update"]),
            rule("", &["services/status"], &["update"]),
            rule("", &["endpoints", "nodes"], &read),
            rule("discovery.k8s.io", &["endpointslices"], &read),
        ]
    } else {
        vec![rule("", &["nodes"], &["get"])]
    };
    in_namespace.into_iter().chain(cluster_grant(GROUP, &everywhere, group(GROUP))).collect()
}
