//! CoreDNS.

use quorate_model::base::Version;
use quorate_model::cluster::releases::dns_image;
use quorate_model::cluster::{CONTROL_PLANE, Settings};
use serde_json::{Value, json};

use super::rbac::{account, cluster_grant, rule};
use super::{Object, SYSTEM, object, service_account, upstreams};
use crate::render::dns_service_address;

pub(super) const NAME: &str = "coredns";
/// The Service's name and the pods' label, which other programs look for.
const APP: &str = "kube-dns";
const PORTS: [(&str, u16, &str); 3] = [("dns", 53, "UDP"), ("dns-tcp", 53, "TCP"), ("metrics", 9153, "TCP")];

pub(super) fn objects(settings: &Settings) -> Vec<Object> {
    let watch = ["list", "watch"];
    let rules = [
        rule("", &["endpoints", "services", "pods", "namespaces"], &watch),
        rule("discovery.k8s.io", &["endpointslices"], &watch),
    ];
    let mut all = vec![service_account(NAME)];
    all.extend(cluster_grant("system:coredns", &rules, account(NAME)));
    let config = upstreams::marked(settings, json!({"data": {"Corefile": corefile(settings)}}));
    all.push(object("v1", "ConfigMap", Some(SYSTEM), NAME, config));
    all.push(object("v1", "Service", Some(SYSTEM), APP, service(settings)));
    all.push(object("apps/v1", "Deployment", Some(SYSTEM), NAME, deployment(settings)));
    all
}

fn corefile(settings: &Settings) -> String {
    let (domain, upstreams) = (&settings.dns_domain, upstreams::targets(settings));
    // The cluster's own names are answered from memory anyway, and a cache would only hide changes.
    let uncached = if settings.versions.dns >= Version::new(1, 10, 0) {
        format!(" {{\n        disable success {domain}\n        disable denial {domain}\n    }}")
    } else {
        String::new()
    };
    format!(
        ".:53 {{
    errors
    health {{
        lameduck 5s
    }}
    ready
    kubernetes {domain} in-addr.arpa ip6.arpa {{
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
        ttl 30
    }}
    prometheus :9153
    forward . {upstreams} {{
        max_concurrent 1000
    }}
    cache 30{uncached}
    loop
    reload
    loadbalance
}}
"
    )
}

fn service(settings: &Settings) -> Value {
    let ports = PORTS
        .map(|(name, port, protocol)| json!({"name": name, "port": port, "targetPort": port, "protocol": protocol}));
    json!({
        "metadata": {
            "labels": {"k8s-app": APP, "kubernetes.io/cluster-service": "true", "kubernetes.io/name": "CoreDNS"},
            "annotations": {"prometheus.io/port": "9153", "prometheus.io/scrape": "true"},
        },
        "spec": {"clusterIP": dns_service_address(settings), "ports": ports, "selector": {"k8s-app": APP}},
    })
}

fn container(settings: &Settings) -> Value {
    let ports = PORTS.map(|(name, port, protocol)| json!({"name": name, "containerPort": port, "protocol": protocol}));
    json!({
        "name": NAME,
        "image": settings.image(&dns_image(&settings.versions)),
        "imagePullPolicy": "IfNotPresent",
        "args": ["-conf", "/etc/coredns/Corefile"],
        "ports": ports,
        "livenessProbe": {
            "httpGet": {"path": "/health", "port": 8080, "scheme": "HTTP"},
            "initialDelaySeconds": 60,
            "timeoutSeconds": 5,
            "failureThreshold": 5,
        },
        // Ready within a second of being so, yet not dropped for a short stall.
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": 8181, "scheme": "HTTP"},
            "periodSeconds": 1,
            "failureThreshold": 15,
        },
        "resources": {"limits": {"memory": "170Mi"}, "requests": {"cpu": "100m", "memory": "70Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"add": ["NET_BIND_SERVICE"], "drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
        },
        "volumeMounts": [{"name": "config-volume", "mountPath": "/etc/coredns", "readOnly": true}],
    })
}

fn deployment(settings: &Settings) -> Value {
    let labels = json!({"k8s-app": APP});
    let apart = json!({
        "weight": 100,
        "podAffinityTerm": {
            "labelSelector": {"matchExpressions": [{"key": "k8s-app", "operator": "In", "values": [APP]}]},
            "topologyKey": "kubernetes.io/hostname",
        },
    });
    let pod = json!({
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "containers": [container(settings)],
        "dnsPolicy": "Default",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "priorityClassName": "system-cluster-critical",
        "serviceAccountName": NAME,
        "tolerations": [
            {"key": "CriticalAddonsOnly", "operator": "Exists"},
            {"key": CONTROL_PLANE, "effect": "NoSchedule"},
        ],
        "volumes": [{
            "name": "config-volume",
            "configMap": {"name": NAME, "items": [{"key": "Corefile", "path": "Corefile"}]},
        }],
    });
    json!({
        "metadata": {"labels": labels},
        "spec": {
            "replicas": 2,
            "selector": {"matchLabels": labels},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1}},
            "template": upstreams::marked(settings, json!({"metadata": {"labels": labels}, "spec": pod})),
        },
    })
}
