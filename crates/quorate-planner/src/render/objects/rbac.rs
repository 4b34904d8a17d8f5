//! Builds roles and their bindings.

use serde_json::{Value, json};

use super::{Object, SYSTEM, object};

const GROUP: &str = "rbac.authorization.k8s.io";
const VERSION: &str = "rbac.authorization.k8s.io/v1";

/// The group of the tokens that `kubeadm token create` makes.
pub(super) fn bootstrappers() -> Value {
    group("system:bootstrappers:kubeadm:default-node-token")
}

pub(super) fn group(name: &str) -> Value {
    json!({"apiGroup": GROUP, "kind": "Group", "name": name})
}

pub(super) fn user(name: &str) -> Value {
    json!({"apiGroup": GROUP, "kind": "User", "name": name})
}

pub(super) fn account(name: &str) -> Value {
    json!({"kind": "ServiceAccount", "name": name, "namespace": SYSTEM})
}

pub(super) fn rule(api_group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [api_group], "resources": resources, "verbs": verbs})
}

pub(super) fn cluster_binding(name: &str, role: &str, subject: Value) -> Object {
    let body = json!({"roleRef": {"apiGroup": GROUP, "kind": "ClusterRole", "name": role}, "subjects": [subject]});
    object(VERSION, "ClusterRoleBinding", None, name, body)
}

/// A ClusterRole, and a binding of the same name.
pub(super) fn cluster_grant(name: &str, rules: &[Value], subject: Value) -> [Object; 2] {
    [object(VERSION, "ClusterRole", None, name, json!({"rules": rules})), cluster_binding(name, name, subject)]
}

/// A Role that reads one ConfigMap, and a binding of the same name.
pub(super) fn config_map_grant(namespace: &str, name: &str, config_map: &str, subjects: &[Value]) -> [Object; 2] {
    let mut rule = rule("", &["configmaps"], &["get"]);
    rule["resourceNames"] = json!([config_map]);
    role_grant(namespace, name, &[rule], subjects)
}

/// A Role, and a binding of the same name.
pub(super) fn role_grant(namespace: &str, name: &str, rules: &[Value], subjects: &[Value]) -> [Object; 2] {
    let binding = json!({"roleRef": {"apiGroup": GROUP, "kind": "Role", "name": name}, "subjects": subjects});
    [
        object(VERSION, "Role", Some(namespace), name, json!({"rules": rules})),
        object(VERSION, "RoleBinding", Some(namespace), name, binding),
    ]
}
