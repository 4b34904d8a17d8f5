//! kube-proxy, which reaches the API through its host's balancer.

use quorate_model::base::{BALANCER_PORT, joined, yaml};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::releases::kube_image;
use quorate_model::spec::KubeProxy;
use serde_json::{Value, json};

use super::rbac::{account, bootstrappers, cluster_binding, config_map_grant};
use super::{Object, SYSTEM, hash, object, service_account};
use crate::render::loopback_url;

const NAME: &str = "kube-proxy";
const CONFIG_DIR: &str = "/var/lib/kube-proxy";

pub(super) fn objects(cluster: &Cluster) -> Vec<Object> {
    if cluster.settings.kube_proxy == KubeProxy::None {
        return Vec::new();
    }
    let data =
        json!({"config.conf": yaml::to_string(&config(cluster)), "kubeconfig.conf": yaml::to_string(&kubeconfig())});
    let mut all = vec![
        service_account(NAME),
        cluster_binding("kubeadm:node-proxier", "system:node-proxier", account(NAME)),
        object("v1", "ConfigMap", Some(SYSTEM), NAME, json!({"metadata": {"labels": {"app": NAME}}, "data": data})),
    ];
    all.extend(config_map_grant(SYSTEM, NAME, NAME, &[bootstrappers()]));
    all.push(object("apps/v1", "DaemonSet", Some(SYSTEM), NAME, daemon_set(cluster, &hash(&data))));
    all
}

fn config(cluster: &Cluster) -> Value {
    let settings = &cluster.settings;
    let mut config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": format!("{CONFIG_DIR}/kubeconfig.conf")},
        "clusterCIDR": joined(settings.pod_ranges()),
        "mode": settings.kube_proxy,
    });
    if settings.pods.addr().is_ipv6() {
        config["bindAddress"] = json!("::");
    }
    if settings.kube_proxy == KubeProxy::Nftables && settings.versions.kubernetes.minor < 31 {
        config["featureGates"] = json!({"NFTablesProxyMode": true});
    }
    if settings.addons.strict_arp {
        config["ipvs"] = json!({"strictARP": true});
    }
    // One configuration serves every node, so it asks only for what the most confined one may do.
    if cluster.nodes().any(|node| !node.platform.owns_kernel) {
        config["conntrack"] = json!({"maxPerCore": 0});
    }
    if cluster.nodes().any(|node| !node.platform.can_raise_limits) {
        config["oomScoreAdj"] = json!(0);
    }
    quorate_model::base::json::merge_patch(&mut config, &settings.tuning.kube_proxy);
    config
}

fn kubeconfig() -> Value {
    let secrets = "/var/run/secrets/kubernetes.io/serviceaccount";
    let cluster = json!({"certificate-authority": format!("{secrets}/ca.crt"), "server": loopback_url(BALANCER_PORT)});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default", "cluster": cluster}],
        "users": [{"name": "default", "user": {"tokenFile": format!("{secrets}/token")}}],
        "contexts": [{"name": "default", "context": {"cluster": "default", "namespace": "default", "user": "default"}}],
        "current-context": "default",
    })
}

fn daemon_set(cluster: &Cluster, config_hash: &str) -> Value {
    let container = json!({
        "name": NAME,
        "image": cluster.settings.image(&kube_image(NAME, &cluster.settings.versions)),
        "imagePullPolicy": "IfNotPresent",
        "command": [
            "/usr/local/bin/kube-proxy",
            format!("--config={CONFIG_DIR}/config.conf"),
            "--hostname-override=$(NODE_NAME)",
        ],
        "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "spec.nodeName"}}}],
        "securityContext": {"privileged": true},
        "volumeMounts": [
            {"name": NAME, "mountPath": CONFIG_DIR},
            {"name": "xtables-lock", "mountPath": "/run/xtables.lock"},
            {"name": "lib-modules", "mountPath": "/lib/modules", "readOnly": true},
        ],
    });
    let volumes = json!([
        {"name": NAME, "configMap": {"name": NAME}},
        {"name": "xtables-lock", "hostPath": {"path": "/run/xtables.lock", "type": "FileOrCreate"}},
        {"name": "lib-modules", "hostPath": {"path": "/lib/modules"}},
    ]);
    let mut daemon_set = super::daemon_set(NAME, config_hash, container, volumes);
    // It has no readiness probe, so a pod that refuses the user's settings would pass, and the next be replaced.
    if !cluster.settings.tuning.kube_proxy.is_empty() {
        daemon_set["spec"]["minReadySeconds"] = json!(5);
    }
    daemon_set
}
