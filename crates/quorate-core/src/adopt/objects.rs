//! The changes to an adopted cluster's own objects. Each touches one field, and none takes the object over.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::merge::{lay_over, merge, moved_image};
use super::{Adoption, balancer_url, items, parse_yaml, shared_endpoint};
use crate::cluster::Cluster;
use crate::file::File;
use crate::installation::{host_of, is_loopback};
use crate::names::Role;
use crate::observed::DNS_DEPLOYMENT;
use crate::plan::FileChange;
use crate::render::{self, Group, Object, yaml};

pub const KUBEADM_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";
pub const KUBELET_CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubelet-config";
pub const KUBE_PROXY_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/kube-proxy";
pub const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
pub const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const COREFILE: &str = "/api/v1/namespaces/kube-system/configmaps/coredns";
/// What is read of an adopted cluster.
pub const OBJECTS: [&str; 7] =
    [KUBEADM_CONFIG, KUBELET_CONFIG_MAP, KUBE_PROXY_CONFIG, CLUSTER_INFO, KUBE_PROXY, DNS_DEPLOYMENT, COREFILE];
/// On kube-proxy's ConfigMap, it tells Quorate's last change from others; on its pods, the change that they have.
const CHANGE: &str = "quorate/change";

/// A JSON merge patch.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub what: String,
    pub path: &'static str,
    pub body: Value,
    /// What changes in a ConfigMap, to show.
    pub shown: Vec<FileChange>,
}

#[derive(Clone, Debug, Default)]
pub struct Patches {
    /// The server that kube-proxy is to call. Every node must reach it before `proxy` is applied.
    pub proxy_server: Option<String>,
    pub proxy: Vec<Patch>,
    /// In order. `kubeadm-config` comes last, since its endpoint counts as the one that runs.
    pub others: Vec<Patch>,
}

/// The YAML under one key of a ConfigMap; `null` without it.
pub fn document(objects: Option<&BTreeMap<String, Value>>, path: &str, key: &str) -> Value {
    objects.and_then(|objects| objects.get(path)?["data"][key].as_str()).map(parse_yaml).unwrap_or_default()
}

/// The image of a Deployment or DaemonSet.
pub fn image(workload: &Value) -> Option<&str> {
    workload["spec"]["template"]["spec"]["containers"][0]["image"].as_str()
}

struct Patcher<'a> {
    cluster: &'a Cluster,
    live: &'a BTreeMap<String, Value>,
    /// As Quorate would render them for the recorded settings, and for the wanted ones.
    old: BTreeMap<String, Value>,
    new: BTreeMap<String, Value>,
    is_balanced: bool,
}

pub fn patches(adoption: &Adoption, cluster: &Cluster) -> Patches {
    let Some(live) = &adoption.objects else { return Patches::default() };
    let rendered = |cluster: &Cluster, group| {
        render::objects(cluster, group, "").into_iter().map(|object| (object.path, object.body)).collect::<Vec<_>>()
    };
    let all = |cluster: &Cluster| Group::ALL.into_iter().flat_map(|group| rendered(cluster, group)).collect();
    let before = adoption.before(cluster, adoption.recorded.as_ref().unwrap_or(&adoption.running));
    let mut old: BTreeMap<String, Value> = all(&before);
    // It depends on every node's system, and a joiner is no reason to change it.
    old.extend(rendered(&Cluster { hosts: cluster.hosts.clone(), ..before }, Group::KubeProxy));
    let patcher = Patcher { cluster, live, old, new: all(cluster), is_balanced: adoption.is_balanced(cluster) };
    // Where kubeadm would point it, so that a node which kubeadm joins needs no daemon.
    let server = patcher.is_balanced.then(|| shared_endpoint(cluster).unwrap_or_else(balancer_url));
    let pointed =
        server.as_deref().and_then(|server| patcher.point(KUBE_PROXY_CONFIG, "kubeconfig.conf", "kube-proxy", server));
    let others = [
        patcher.image(KUBE_PROXY, "kube-proxy"),
        patcher.image(DNS_DEPLOYMENT, "CoreDNS"),
        patcher.corefile(),
        patcher.kubelet_config(),
        patcher.cluster_info(),
        patcher.kubeadm_config(),
    ];
    Patches {
        proxy_server: server.filter(|_| pointed.is_some()),
        proxy: patcher.kube_proxy(pointed),
        others: others.into_iter().flatten().collect(),
    }
}

impl Patcher<'_> {
    fn edit(&self, path: &'static str, key: &str, what: String, change: impl FnOnce(&mut Value)) -> Option<Patch> {
        let before = Some(document(Some(self.live), path, key)).filter(Value::is_object)?;
        let mut after = before.clone();
        change(&mut after);
        let name = path.rsplit('/').next().unwrap_or_default();
        let file =
            |value: &Value| File { path: format!("configmap/{name}/{key}"), mode: 0, text: yaml::to_string(value) };
        let shown = FileChange { before: Some(file(&before)), after: file(&after) };
        (after != before).then(|| Patch {
            what,
            path,
            body: json!({"data": {key: shown.after.text}}),
            shown: vec![shown],
        })
    }

    fn point(&self, path: &'static str, key: &str, name: &str, server: &str) -> Option<Patch> {
        self.edit(path, key, format!("Point {name} at {server}"), |kubeconfig| {
            if let Some(own) = kubeconfig.pointer_mut("/clusters/0/cluster/server") {
                *own = json!(server);
            }
        })
    }

    /// The changes to its ConfigMap, then the restart of pods that lack them.
    fn kube_proxy(&self, pointed: Option<Patch>) -> Vec<Patch> {
        let Some((config, pods)) = self.live.get(KUBE_PROXY_CONFIG).zip(self.live.get(KUBE_PROXY)) else {
            return Vec::new();
        };
        let [old, new] = self.renderings(KUBE_PROXY_CONFIG, "config.conf");
        let what = "Update kube-proxy's configuration".to_owned();
        let configured = self.edit(KUBE_PROXY_CONFIG, "config.conf", what, |config| merge(config, &old, &new));
        let mut patches: Vec<Patch> = pointed.into_iter().chain(configured).collect();
        let last = &config["metadata"]["annotations"][CHANGE];
        let change = if patches.is_empty() { last } else { &config["metadata"]["resourceVersion"] };
        let mark = json!({"annotations": {CHANGE: change}});
        patches.iter_mut().for_each(|patch| patch.body["metadata"] = mark.clone());
        if !patches.is_empty()
            || (!last.is_null() && *last != pods["spec"]["template"]["metadata"]["annotations"][CHANGE])
        {
            let body = json!({"spec": {"template": {"metadata": mark}}});
            patches.push(Patch { what: "Restart kube-proxy".to_owned(), path: KUBE_PROXY, body, shown: Vec::new() });
        }
        patches
    }

    /// Only the upstream servers, where the file names them.
    fn corefile(&self) -> Option<Patch> {
        self.cluster.settings.tuning.dns_upstreams.as_ref()?;
        let (live, body) = (self.live.get(COREFILE)?, self.new.get(COREFILE)?.clone());
        let data = Object { path: COREFILE.to_owned(), body }.body_over(Some(live))["data"].take();
        let what = "Set CoreDNS's upstream servers".to_owned();
        (data != live["data"]).then(|| Patch { what, path: COREFILE, body: json!({"data": data}), shown: Vec::new() })
    }

    fn image(&self, path: &'static str, name: &str) -> Option<Patch> {
        let (live, own) = (self.live.get(path)?, image(self.live.get(path)?)?);
        let wanted = moved_image(own, image(self.old.get(path)?)?, image(self.new.get(path)?)?);
        let mut containers = live["spec"]["template"]["spec"]["containers"].clone();
        containers[0]["image"] = json!(wanted);
        let body = json!({"spec": {"template": {"spec": {"containers": containers}}}});
        (wanted != own).then(|| Patch { what: format!("Move {name} to {wanted}"), path, body, shown: Vec::new() })
    }

    fn renderings(&self, path: &str, key: &str) -> [Value; 2] {
        [&self.old, &self.new].map(|objects| document(Some(objects), path, key))
    }

    fn kubelet_config(&self) -> Option<Patch> {
        let [old, new] = self.renderings(KUBELET_CONFIG_MAP, "kubelet");
        let what = "Update the kubelet's configuration for kubeadm".to_owned();
        self.edit(KUBELET_CONFIG_MAP, "kubelet", what, |config| merge(config, &old, &new))
    }

    /// Without an endpoint, it moves only when the control plane that it names is gone.
    fn cluster_info(&self) -> Option<Patch> {
        let kubeconfig = document(Some(self.live), CLUSTER_INFO, "kubeconfig");
        let own = kubeconfig["clusters"][0]["cluster"]["server"].as_str().filter(|_| self.is_balanced)?;
        let planes =
            self.cluster.with_role(Role::ControlPlane).map(|host| format!("https://{}", host.addresses.api_server()));
        let server = match &self.cluster.settings.endpoint {
            Some(endpoint) if !is_loopback(&endpoint.host) => format!("https://{}", endpoint.authority()),
            _ if is_loopback(host_of(own)) => return None,
            _ => planes.min_by_key(|server| server != own)?,
        };
        self.point(CLUSTER_INFO, "kubeconfig", "cluster-info", &server)
    }

    fn kubeadm_config(&self) -> Option<Patch> {
        let [mut old, mut new] = self.renderings(KUBEADM_CONFIG, "ClusterConfiguration");
        self.edit(KUBEADM_CONFIG, "ClusterConfiguration", "Update kubeadm-config".to_owned(), |config| {
            let other = if config["etcd"].get("external").is_some() { "local" } else { "external" };
            for etcd in [&mut old, &mut new].into_iter().filter_map(|own| own.get_mut("etcd")?.as_object_mut()) {
                etcd.remove(other);
            }
            merge(config, &old, &new);
            if !self.is_balanced {
                return;
            }
            // A control plane that kubeadm joins is behind the balancers too.
            let mut names: Vec<Value> = items(&config["apiServer"]["certSANs"]).cloned().collect();
            let missing: Vec<Value> =
                ["127.0.0.1", "localhost"].map(Value::from).into_iter().filter(|name| !names.contains(name)).collect();
            names.extend(missing);
            lay_over(config, &[("apiServer".to_owned(), json!({"certSANs": names}))].into_iter().collect());
        })
    }
}
