//! The changes to an adopted cluster's own objects. Each touches one field, and none takes the object over.

use quorate_model::observed::KUBEADM_CONFIG;
use std::collections::BTreeMap;

use quorate_model::base::json::{items, merge_patch};
use quorate_model::base::{File, Role, is_loopback, yaml};
use quorate_model::cluster::Cluster;
use quorate_model::observed::installation::{etcd_tag, host_of};
use quorate_model::observed::redact::{HIDDEN, is_secret_flag};
use quorate_model::observed::{Adoption, DNS_DEPLOYMENT, balancer_url, parse_yaml, shared_endpoint};
use quorate_model::rpc::{KubeRequest, Verb};
use serde_json::{Value, json};

use super::merge::{merge, moved_image};
use crate::render;
use crate::render::change::FileChange;
use crate::render::{Group, Object};

pub const KUBELET_CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubelet-config";
pub const KUBE_PROXY_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/kube-proxy";
pub const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
pub const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
pub const COREFILE: &str = "/api/v1/namespaces/kube-system/configmaps/coredns";
pub const CILIUM: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/cilium";
/// What is read of an adopted cluster.
pub const OBJECTS: [&str; 8] =
    [KUBEADM_CONFIG, KUBELET_CONFIG_MAP, KUBE_PROXY_CONFIG, CLUSTER_INFO, KUBE_PROXY, DNS_DEPLOYMENT, COREFILE, CILIUM];
/// On kube-proxy's ConfigMap, it tells Quorate's last change from others; on its pods, the change that they have.
const CHANGE: &str = "quorate/change";

/// Where kubeadm's configuration has flags.
const COMPONENTS: [&str; 4] = ["apiServer", "controllerManager", "scheduler", "etcd/local"];

/// By path.
type Objects = BTreeMap<String, Value>;

/// A JSON merge patch.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub what: String,
    pub path: &'static str,
    pub body: Value,
    /// What changes in a ConfigMap, to show.
    pub shown: Vec<FileChange>,
    /// Whether the step lasts until kube-proxy's pods are replaced, if it replaces them.
    pub is_awaited: bool,
}

impl Patch {
    fn new(what: String, path: &'static str, body: Value) -> Self {
        Self { what, path, body, shown: Vec::new(), is_awaited: true }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Patches {
    /// The server that kube-proxy is to call. Every node must reach it before `proxy` is applied.
    pub proxy_server: Option<String>,
    pub proxy: Vec<Patch>,
    /// What puts kube-proxy's configuration back, if `proxy` changes it.
    pub proxy_undo: Vec<KubeRequest>,
    /// In order. `kubeadm-config` comes last, since its endpoint counts as the one that runs.
    pub others: Vec<Patch>,
}

/// The YAML under one key of a ConfigMap; `null` without it.
pub fn document(objects: Option<&Objects>, path: &str, key: &str) -> Value {
    objects.and_then(|objects| objects.get(path)?["data"][key].as_str()).map(parse_yaml).unwrap_or_default()
}

/// The image of a Deployment or DaemonSet.
pub fn image(workload: &Value) -> Option<&str> {
    workload["spec"]["template"]["spec"]["containers"][0]["image"].as_str()
}

struct Patcher<'a> {
    cluster: &'a Cluster,
    live: &'a Objects,
    /// As Quorate would render them for the recorded settings, and for the wanted ones.
    old: Objects,
    new: Objects,
    is_balanced: bool,
}

pub fn patches(adoption: &Adoption, cluster: &Cluster) -> Patches {
    let Some(live) = &adoption.objects else { return Patches::default() };
    let rendered = |cluster: &Cluster, group| {
        render::objects(cluster, group, "").into_iter().map(|object| (object.path, object.body)).collect::<Vec<_>>()
    };
    let all = |cluster: &Cluster| Group::ALL.into_iter().flat_map(|group| rendered(cluster, group)).collect();
    let before = adoption.before(cluster, adoption.recorded.as_ref().unwrap_or(&adoption.running));
    let moves_etcd = before.settings.versions.etcd != cluster.settings.versions.etcd;
    let mut old: Objects = all(&before);
    // It depends on every node's system, and a joiner is no reason to change it.
    old.extend(rendered(&Cluster { hosts: cluster.hosts.clone(), ..before }, Group::KubeProxy));
    let patcher = Patcher { cluster, live, old, new: all(cluster), is_balanced: adoption.is_balanced(cluster) };
    // Where kubeadm would point it, so that a node which kubeadm joins needs no daemon. From the balancer it moves
    // only with the endpoint: the one that runs may be the address of a host that has been removed since.
    let stays =
        cluster.settings.endpoint == adoption.running.endpoint && proxy_server(adoption) == Some(balancer_url());
    let server = (patcher.is_balanced && !stays).then(|| shared_endpoint(cluster).unwrap_or_else(balancer_url));
    let pointed = server.as_deref().and_then(|server| point_kube_proxy(live, server));
    let others = [
        patcher.image(KUBE_PROXY, "kube-proxy"),
        patcher.image(DNS_DEPLOYMENT, "CoreDNS"),
        patcher.corefile(),
        patcher.kubelet_config(),
        patcher.cluster_info(),
        patcher.kubeadm_config(moves_etcd),
    ];
    Patches {
        proxy_server: server.filter(|_| pointed.is_some()),
        proxy: patcher.paced(with_restart(live, pointed.into_iter().chain(patcher.kube_proxy()).collect())),
        proxy_undo: patcher.proxy_undo().into_iter().flatten().collect(),
        others: others.into_iter().flatten().collect(),
    }
}

/// Before a reset takes the balancers and the virtual IP away, kube-proxy moves to a control plane that stays.
pub fn released(adoption: &Adoption) -> Vec<Patch> {
    let virtual_ip = adoption.running.virtual_ip.as_ref().map(|own| format!("https://{}", own.endpoint().authority()));
    let is_quorates = proxy_server(adoption).is_some_and(|own| own == balancer_url() || Some(own) == virtual_ip);
    let staying = adoption.control_planes().find_map(|(_, found)| found.addresses.filter(|_| found.is_theirs()));
    let Some((live, staying)) = adoption.objects.as_ref().zip(staying.filter(|_| is_quorates)) else {
        return Vec::new();
    };
    with_restart(live, Vec::from_iter(point_kube_proxy(live, &format!("https://{}", staying.api_server()))))
}

/// The API server that kube-proxy calls now.
pub fn proxy_server(adoption: &Adoption) -> Option<String> {
    let kubeconfig = document(adoption.objects.as_ref(), KUBE_PROXY_CONFIG, "kubeconfig.conf");
    Some(kubeconfig["clusters"][0]["cluster"]["server"].as_str()?.to_owned())
}

fn edit(live: &Objects, path: &'static str, key: &str, what: String, change: impl FnOnce(&mut Value)) -> Option<Patch> {
    let before = Some(document(Some(live), path, key)).filter(Value::is_object)?;
    let mut after = before.clone();
    change(&mut after);
    let name = path.rsplit('/').next().unwrap_or_default();
    let file = |value: &Value| File {
        path: format!("configmap/{name}/{key}"),
        mode: 0,
        text: yaml::to_string(&without_secret_flags(value)),
    };
    let shown = vec![FileChange { before: Some(file(&before)), after: file(&after) }];
    (after != before)
        .then(|| Patch { shown, ..Patch::new(what, path, json!({"data": {key: yaml::as_kubeadm(&after)}})) })
}

/// kubeadm's older format has flags as a map, in which a diff would not know them.
fn without_secret_flags(document: &Value) -> Value {
    let mut document = document.clone();
    for part in COMPONENTS {
        let flags = document.pointer_mut(&format!("/{part}/extraArgs")).and_then(Value::as_object_mut);
        for (flag, value) in flags.into_iter().flatten() {
            if is_secret_flag(flag, value.as_str().unwrap_or_default()) {
                *value = json!(HIDDEN);
            }
        }
    }
    document
}

fn point(live: &Objects, path: &'static str, key: &str, name: &str, server: &str) -> Option<Patch> {
    edit(live, path, key, format!("Point {name} at {server}"), |kubeconfig| {
        if let Some(own) = kubeconfig.pointer_mut("/clusters/0/cluster/server") {
            *own = json!(server);
        }
    })
}

fn point_kube_proxy(live: &Objects, server: &str) -> Option<Patch> {
    point(live, KUBE_PROXY_CONFIG, "kubeconfig.conf", "kube-proxy", server)
}

/// The changes to kube-proxy's ConfigMap, then the restart of pods that lack them or an earlier one.
fn with_restart(live: &Objects, mut patches: Vec<Patch>) -> Vec<Patch> {
    let Some((config, pods)) = live.get(KUBE_PROXY_CONFIG).zip(live.get(KUBE_PROXY)) else { return Vec::new() };
    let last = &config["metadata"]["annotations"][CHANGE];
    let change = if patches.is_empty() { last } else { &config["metadata"]["resourceVersion"] };
    let mark = json!({"annotations": {CHANGE: change}});
    patches.iter_mut().for_each(|patch| patch.body["metadata"] = mark.clone());
    if !patches.is_empty() || (!last.is_null() && *last != pods["spec"]["template"]["metadata"]["annotations"][CHANGE])
    {
        let body = json!({"spec": {"template": {"metadata": mark}}});
        patches.push(Patch::new("Restart kube-proxy".to_owned(), KUBE_PROXY, body));
    }
    patches
}

/// kubeadm's formats hold flags differently, and the stored one changes only when kubeadm itself writes it.
fn in_format_of(stored: &Value, rendered: &mut Value) {
    let Some(fields) = rendered.as_object_mut() else { return };
    fields.remove("apiVersion");
    let is_map = stored["apiVersion"] == "kubeadm.k8s.io/v1beta3";
    for args in fields.values_mut().filter_map(|component| component.get_mut("extraArgs")) {
        let listed =
            items(args).iter().filter_map(|arg| Some((arg["name"].as_str()?.to_owned(), arg["value"].clone())));
        let flags = args.as_object().cloned().unwrap_or_else(|| listed.collect());
        let entry = |(name, value)| json!({"name": name, "value": value});
        *args = if is_map { flags.into() } else { flags.into_iter().map(entry).collect() };
    }
}

/// As `kubeadm upgrade` does from 1.31 on. kubeadm 1.37 no longer reads the older format.
fn to_v1beta4(stored: &mut Value) {
    stored["apiVersion"] = json!("kubeadm.k8s.io/v1beta4");
    stored.get_mut("apiServer").and_then(Value::as_object_mut).map(|own| own.remove("timeoutForControlPlane"));
    for part in COMPONENTS {
        let Some(args) = stored.pointer_mut(&format!("/{part}/extraArgs")) else { continue };
        let flags = args.as_object().into_iter().flatten();
        *args = flags.map(|(name, value)| json!({"name": name, "value": value})).collect();
    }
}

impl Patcher<'_> {
    fn kube_proxy(&self) -> Option<Patch> {
        let [old, new] = self.renderings(KUBE_PROXY_CONFIG, "config.conf");
        let what = "Update kube-proxy's configuration".to_owned();
        edit(self.live, KUBE_PROXY_CONFIG, "config.conf", what, |config| {
            merge(config, &old, &new);
            merge_patch(config, &self.cluster.settings.tuning.kube_proxy);
        })
    }

    /// kube-proxy has no readiness probe, so each pod that refuses a new configuration would pass, and the next be
    /// replaced.
    fn paced(&self, mut patches: Vec<Patch>) -> Vec<Patch> {
        let pause = self.live.get(KUBE_PROXY).and_then(|pods| pods["spec"]["minReadySeconds"].as_u64());
        let is_hasty = self.kube_proxy().is_some() && pause.unwrap_or_default() == 0;
        for restart in patches.iter_mut().filter(|patch| is_hasty && patch.path == KUBE_PROXY) {
            restart.body["spec"]["minReadySeconds"] = json!(5);
        }
        patches
    }

    fn proxy_undo(&self) -> Option<[KubeRequest; 2]> {
        let config = self.kube_proxy().and(self.live.get(KUBE_PROXY_CONFIG))?;
        let change = format!("{}-undone", config["metadata"]["resourceVersion"].as_str().unwrap_or_default());
        let mark = json!({"annotations": {CHANGE: change}});
        let patch = |path: &str, body| KubeRequest { verb: Verb::MergePatch(body), path: path.to_owned() };
        Some([
            patch(KUBE_PROXY_CONFIG, json!({"metadata": mark, "data": {"config.conf": config["data"]["config.conf"]}})),
            patch(KUBE_PROXY, json!({"spec": {"template": {"metadata": mark}}})),
        ])
    }

    /// Only the upstream servers, where the file names them.
    fn corefile(&self) -> Option<Patch> {
        self.cluster.settings.tuning.dns_upstreams.as_ref()?;
        let (live, body) = (self.live.get(COREFILE)?, self.new.get(COREFILE)?.clone());
        let data = Object { path: COREFILE.to_owned(), body }.body_over(Some(live))["data"].take();
        let what = "Set CoreDNS's upstream servers".to_owned();
        (data != live["data"]).then(|| Patch::new(what, COREFILE, json!({"data": data})))
    }

    fn image(&self, path: &'static str, name: &str) -> Option<Patch> {
        let (live, own) = (self.live.get(path)?, image(self.live.get(path)?)?);
        let wanted = moved_image(own, image(self.old.get(path)?)?, image(self.new.get(path)?)?);
        let mut containers = live["spec"]["template"]["spec"]["containers"].clone();
        containers[0]["image"] = json!(wanted);
        let body = json!({"spec": {"template": {"spec": {"containers": containers}}}});
        (wanted != own).then(|| Patch::new(format!("Move {name} to {wanted}"), path, body))
    }

    fn renderings(&self, path: &str, key: &str) -> [Value; 2] {
        [&self.old, &self.new].map(|objects| document(Some(objects), path, key))
    }

    fn kubelet_config(&self) -> Option<Patch> {
        let [old, new] = self.renderings(KUBELET_CONFIG_MAP, "kubelet");
        let what = "Update the kubelet's configuration for kubeadm".to_owned();
        edit(self.live, KUBELET_CONFIG_MAP, "kubelet", what, |config| merge(config, &old, &new))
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
        point(self.live, CLUSTER_INFO, "kubeconfig", "cluster-info", &server)
    }

    fn kubeadm_config(&self, moves_etcd: bool) -> Option<Patch> {
        let [mut old, mut new] = self.renderings(KUBEADM_CONFIG, "ClusterConfiguration");
        edit(self.live, KUBEADM_CONFIG, "ClusterConfiguration", "Update kubeadm-config".to_owned(), |config| {
            let other = if config["etcd"].get("external").is_some() { "local" } else { "external" };
            for etcd in [&mut old, &mut new].into_iter().filter_map(|own| own.get_mut("etcd")?.as_object_mut()) {
                etcd.remove(other);
            }
            let is_upgraded = old["kubernetesVersion"] != new["kubernetesVersion"];
            if is_upgraded
                && config["apiVersion"] == "kubeadm.k8s.io/v1beta3"
                && new["apiVersion"] != config["apiVersion"]
            {
                to_v1beta4(config);
            }
            in_format_of(config, &mut old);
            in_format_of(config, &mut new);
            merge(config, &old, &new);
            // Or a member that kubeadm joins would get the old one.
            if let Some(local) = config.pointer_mut("/etcd/local").filter(|local| moves_etcd && local.is_object()) {
                let tag = local["imageTag"].as_str().unwrap_or_default();
                local["imageTag"] = json!(etcd_tag(self.cluster.settings.versions.etcd, tag));
            }
            if !self.is_balanced {
                return;
            }
            // A control plane that kubeadm joins is behind the balancers too.
            let mut names: Vec<Value> = items(&config["apiServer"]["certSANs"]).to_vec();
            let missing: Vec<Value> =
                ["127.0.0.1", "localhost"].map(Value::from).into_iter().filter(|name| !names.contains(name)).collect();
            names.extend(missing);
            merge_patch(config, &[("apiServer".to_owned(), json!({"certSANs": names}))].into_iter().collect());
        })
    }
}
