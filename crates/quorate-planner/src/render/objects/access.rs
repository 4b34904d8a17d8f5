//! Who may do what, and the ConfigMaps from which kubeadm and other tools learn about the cluster.

use quorate_model::spec::Plugin;
use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{ETCD_CA, PKI_DIR, Role, StaticPod, joined, names, yaml};
use quorate_model::cluster::{Cluster, Endpoint};
use serde_json::{Value, json};

use super::rbac::{bootstrappers, cluster_binding, cluster_grant, config_map_grant, group, rule, user};
use super::{Object, SYSTEM, config_map};
use crate::render::credentials::{ADMIN_GROUP, DAEMON_GROUP, KUBELET_CLIENT_USER, NODE_GROUP};
use crate::render::manifest::extra_volumes;
use crate::render::{kubelet, pki_path};

const PUBLIC: &str = "kube-public";

pub(super) fn objects(cluster: &Cluster, ca_pem: &str) -> Vec<Object> {
    let watch = ["list", "watch"];
    let mut daemon_rules = vec![rule("", &["nodes"], &watch), rule("discovery.k8s.io", &["endpointslices"], &watch)];
    if cluster.settings.plugin == Plugin::Direct {
        daemon_rules.extend([
            rule("", &["namespaces", "pods"], &watch),
            rule("networking.k8s.io", &["networkpolicies"], &watch),
        ]);
    }
    let renewal = rule("certificates.k8s.io", &["certificatesigningrequests"], &["create", "get"]);
    daemon_rules.extend(cluster.settings.maintenance.auto_renew.then_some(renewal));
    let approval = |kind: &str| format!("system:certificates.k8s.io:certificatesigningrequests:{kind}");

    // The pod network waits for the daemons' rights, so they come first.
    let mut all = Vec::from(cluster_grant(DAEMON_GROUP, &daemon_rules, group(DAEMON_GROUP)));
    all.extend([
        cluster_binding(ADMIN_GROUP, "cluster-admin", group(ADMIN_GROUP)),
        cluster_binding("kubeadm:apiserver-kubelet-client", "system:kubelet-api-admin", user(KUBELET_CLIENT_USER)),
        cluster_binding("kubeadm:kubelet-bootstrap", "system:node-bootstrapper", bootstrappers()),
        cluster_binding("kubeadm:node-autoapprove-bootstrap", &approval("nodeclient"), bootstrappers()),
        cluster_binding(
            "kubeadm:node-autoapprove-certificate-rotation",
            &approval("selfnodeclient"),
            group(NODE_GROUP),
        ),
    ]);
    all.extend(cluster_grant("kubeadm:get-nodes", &[rule("", &["nodes"], &["get"])], bootstrappers()));
    all.extend(cluster.settings.kube_vip().into_iter().flat_map(|own| super::kube_vip::objects(own.services)));

    let nodes = [bootstrappers(), group(NODE_GROUP)];
    all.push(config_map(SYSTEM, "kubeadm-config", "ClusterConfiguration", &yaml::as_kubeadm(&kubeadm_config(cluster))));
    all.extend(config_map_grant(SYSTEM, "kubeadm:nodes-kubeadm-config", "kubeadm-config", &nodes));
    let kubelet = yaml::to_string(&kubelet::cluster_config(cluster));
    all.push(config_map(SYSTEM, "kubelet-config", "kubelet", &kubelet));
    all.extend(config_map_grant(SYSTEM, "kubeadm:kubelet-config", "kubelet-config", &nodes));

    all.extend(cluster_info(cluster, ca_pem));
    let anyone = [user("system:anonymous")];
    all.extend(config_map_grant(PUBLIC, "kubeadm:bootstrap-signer-clusterinfo", "cluster-info", &anyone));
    all
}

/// The endpoint, unless it is loopback: a host that is about to join has no balancer there.
fn shared_endpoint(cluster: &Cluster) -> Option<String> {
    cluster.settings.endpoint.as_ref().filter(|endpoint| !names::is_loopback(&endpoint.host)).map(Endpoint::authority)
}

fn cluster_info(cluster: &Cluster, ca_pem: &str) -> Option<Object> {
    let first_server = || Some(cluster.with_role(Role::ControlPlane).next()?.addresses.api_server().to_string());
    let server = format!("https://{}", shared_endpoint(cluster).or_else(first_server)?);
    let entry = json!({"certificate-authority-data": BASE64_STANDARD.encode(ca_pem), "server": server});
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": entry}]});
    Some(config_map(PUBLIC, "cluster-info", "kubeconfig", &yaml::to_string(&kubeconfig)))
}

fn kubeadm_config(cluster: &Cluster) -> Value {
    let settings = &cluster.settings;
    let is_v1beta4 = settings.versions.kubernetes.minor >= 31;
    // kubeadm writes manifests from this, and a server without the encryption's flag would read no Secret.
    // Variables are left out: they often hold passwords, and every node can read this.
    let component = |pod: StaticPod| {
        let mut args = if pod == StaticPod::ApiServer { settings.security_flags() } else { BTreeMap::new() };
        args.extend(settings.overrides(pod).args.iter().map(|(name, value)| (name.as_str(), value.clone())));
        let listed: Value = args.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        let (mut component, volumes) = (json!({}), extra_volumes(settings, pod));
        if !args.is_empty() {
            component["extraArgs"] = if is_v1beta4 { listed } else { json!(args) };
        }
        if !volumes.is_empty() {
            component["extraVolumes"] = volumes.into();
        }
        component
    };
    let mut config = json!({
        "apiVersion": if is_v1beta4 { "kubeadm.k8s.io/v1beta4" } else { "kubeadm.k8s.io/v1beta3" },
        "kind": "ClusterConfiguration",
        "clusterName": "kubernetes",
        "kubernetesVersion": format!("v{}", settings.versions.kubernetes),
        "certificatesDir": PKI_DIR,
        "imageRepository": settings.images.repository.as_deref().unwrap_or("registry.k8s.io"),
        "networking": {
            "dnsDomain": settings.dns_domain,
            "podSubnet": joined(settings.pod_ranges()),
            "serviceSubnet": joined(settings.service_ranges()),
        },
        "dns": {"imageTag": format!("v{}", settings.versions.dns)},
        "etcd": {"external": {
            "endpoints": cluster.with_role(Role::Etcd).map(|host| host.addresses.etcd_client_url()).collect::<Value>(),
            "caFile": ETCD_CA,
            "certFile": pki_path("apiserver-etcd-client.crt"),
            "keyFile": pki_path("apiserver-etcd-client.key"),
        }},
        "apiServer": component(StaticPod::ApiServer),
        "controllerManager": component(StaticPod::ControllerManager),
        "scheduler": component(StaticPod::Scheduler),
    });
    if let Some(repository) = &settings.images.repository {
        // kubeadm would otherwise leave the folder out.
        config["dns"]["imageRepository"] = json!(format!("{repository}/coredns"));
    }
    let names = ["127.0.0.1", "localhost"].into_iter().chain(settings.extra_names.iter().map(String::as_str));
    let virtual_ip = settings.virtual_ip.as_ref().map(|own| own.address.to_string());
    config["apiServer"]["certSANs"] = names.chain(virtual_ip.as_deref()).collect();
    if let Some(endpoint) = shared_endpoint(cluster) {
        config["controlPlaneEndpoint"] = json!(endpoint);
    }
    config
}
