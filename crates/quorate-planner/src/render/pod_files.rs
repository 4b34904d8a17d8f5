//! The files that the control plane and etcd read beside their certificates.

use quorate_model::base::{AUDIT_POLICY, File, OIDC_CA, StaticPod, yaml};
use quorate_model::cluster::hardening::ADMISSION_CONFIG;
use quorate_model::cluster::{Cluster, Overrides, Secrets, Settings};
use quorate_model::spec::PodSecurity;
use serde_json::{Value, json};

use super::file;

/// Those of a pod's files whose text is known.
pub fn pod_files(Cluster { settings, secrets, .. }: &Cluster, pod: StaticPod) -> Vec<File> {
    own_files(settings, pod).into_iter().chain(users_files(secrets, settings.overrides(pod))).collect()
}

/// The paths of all of a pod's files.
pub fn pod_paths(settings: &Settings, pod: StaticPod) -> Vec<String> {
    let own = own_files(settings, pod).into_iter().map(|file| file.path);
    own.chain(settings.overrides(pod).files.iter().cloned()).collect()
}

pub(super) fn users_files(secrets: &Secrets, user: &Overrides) -> Vec<File> {
    user.files.iter().filter_map(|path| Some(File::private(path, secrets.files.get(path)?))).collect()
}

fn own_files(settings: &Settings, pod: StaticPod) -> Vec<File> {
    if pod != StaticPod::ApiServer {
        return Vec::new();
    }
    let as_it_is = |path: &str, text: &str| File { path: path.to_owned(), mode: 0o600, text: text.to_owned() };
    let audit = settings.tuning.audit.as_ref().filter(|audit| audit.their_policy.is_none());
    let policy = audit.map(|audit| match audit.policy.as_str() {
        "" => file(AUDIT_POLICY, 0o600, &yaml::to_string(&default_audit_policy())),
        text => as_it_is(AUDIT_POLICY, text),
    });
    let ca = settings.tuning.oidc.as_ref().filter(|oidc| !oidc.ca.is_empty()).map(|oidc| as_it_is(OIDC_CA, &oidc.ca));
    let admission =
        admission(settings.tuning.pod_security).map(|config| file(ADMISSION_CONFIG, 0o600, &yaml::to_string(&config)));
    policy.into_iter().chain(ca).chain(admission).collect()
}

/// A namespace's own labels win over this.
fn admission(level: PodSecurity) -> Option<Value> {
    let enforced = match level {
        PodSecurity::None => return None,
        PodSecurity::Warn => "privileged",
        PodSecurity::Enforce => "baseline",
    };
    let configuration = json!({
        "apiVersion": "pod-security.admission.config.k8s.io/v1",
        "kind": "PodSecurityConfiguration",
        "defaults": {"enforce": enforced, "audit": "baseline", "warn": "baseline"},
        "exemptions": {"namespaces": ["kube-system"]},
    });
    let plugins = [json!({"name": "PodSecurity", "configuration": configuration})];
    Some(json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins}))
}

/// Who did what, without the cluster's own heartbeats. Only changes of access rules are logged with their bodies.
fn default_audit_policy() -> Value {
    let (reads, writes) = (["get", "list", "watch"], ["create", "update", "patch", "delete", "deletecollection"]);
    let machinery = ["system:apiserver", "system:kube-controller-manager", "system:kube-scheduler"];
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "Metadata", "resources": [{"group": "", "resources": ["secrets", "serviceaccounts/token"]}]},
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version"]},
            {"level": "None", "resources": [
                {"group": "", "resources": ["events"]},
                {"group": "events.k8s.io"},
                {"group": "coordination.k8s.io", "resources": ["leases"]},
            ]},
            {"level": "None", "verbs": reads, "users": machinery},
            {"level": "None", "verbs": reads, "userGroups": ["system:nodes", super::DAEMON_GROUP]},
            {"level": "Request", "verbs": writes, "resources": [{"group": "rbac.authorization.k8s.io"}]},
            {"level": "Metadata"},
        ],
    })
}
