//! Turns the wanted cluster into files, certificate profiles and API objects.
//!
//! A changed byte restarts whatever reads it, so a host's files name other hosts only where they must.

pub mod adopted;
pub mod bundle;
pub mod change;
mod containerd;
mod credentials;
mod daemon;
pub mod desired;
pub mod edit;
pub mod encryption;
pub(crate) mod etcd;
pub mod etcd_flags;
pub mod host_policy;
mod inherited_etcd;
mod kernel;
pub mod kube_vip;
mod kubelet;
mod manifest;
pub(crate) mod node;
mod objects;
mod pod_files;
mod registries;
#[cfg(test)]
mod tests;
pub(crate) mod unit;

use quorate_model::base::CONTAINERD_DIR;
use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::{IpAdd, IpNet};
use quorate_model::base::{File, NODE_TREES, NOTICE, PKI_DIR, Role, Service, StaticPod, yaml};
use quorate_model::cluster::releases::{dns_image, kube_image, pause_image};
use quorate_model::cluster::{Cluster, EtcdLayout, Host, Settings, releases};
use quorate_model::spec::KubeProxy;
use serde_json::{Value, json};

pub use self::containerd::merges_drop_ins;
pub(crate) use self::credentials::covers;
pub use self::credentials::{DAEMON_BINDING, DAEMON_GROUP, DAEMON_ROLE, believed, credentials, shared_keys};
pub use self::inherited_etcd::{etcd_client_flags, etcd_obstacles, inherited_etcd};
pub use self::kernel::{KERNEL_FILES, kernel};
pub use self::manifest::{is_own_volume, manifest};
pub use self::node::{node_annotations, node_labels, node_taints};
pub use self::objects::kube_vip::objects as kube_vip_rights;
pub use self::objects::upstreams::upstreams_in;
pub use self::objects::{Group, HASH_ANNOTATION, LOCAL_DNS_DAEMON_SET, Object, local_dns_address, objects};
pub use self::pod_files::{pod_files, pod_paths};
pub use self::registries::{files_for_registry, is_for_registry, registry_files};

/// A service's units and configuration.
pub fn service_files(cluster: &Cluster, host: &Host, service: Service) -> Vec<File> {
    match service {
        Service::Containerd => containerd::files(cluster, host),
        Service::Quorate => daemon::files(host),
        // Those of another tool's layout come from a peer: see `inherited_etcd`.
        Service::Etcd if cluster.settings.etcd_layout != EtcdLayout::Quorate => Vec::new(),
        Service::Etcd => etcd::files(cluster, host),
        Service::Kubelet => kubelet::files(&cluster.settings, host),
    }
}

/// The images that a host runs, or may be given by the scheduler, before any add-on.
pub fn images(cluster: &Cluster, host: &Host) -> Vec<String> {
    if !host.is_node() {
        return Vec::new();
    }
    let settings = &cluster.settings;
    let images = match host.has(Role::ControlPlane) {
        true => control_plane_images(settings),
        false => vec![settings.image(&pause_image(&settings.versions))],
    };
    [images, node_images(settings)].concat()
}

/// Those of the pods that any node may be given.
pub fn node_images(settings: &Settings) -> Vec<String> {
    let (versions, mut images) = (&settings.versions, Vec::new());
    if settings.kube_proxy != KubeProxy::None {
        images.push(kube_image("kube-proxy", versions));
    }
    images.push(dns_image(versions));
    images.extend(settings.addons.local_dns.map(releases::local_dns_image));
    images.iter().map(|image| settings.image(image)).collect()
}

/// Those that a control plane's static pods need.
pub fn control_plane_images(settings: &Settings) -> Vec<String> {
    let pods = StaticPod::ALL.map(|pod| kube_image(pod.name(), &settings.versions));
    let all = [pause_image(&settings.versions)].into_iter().chain(pods).chain(kube_vip::image(settings));
    all.map(|image| settings.image(&image)).collect()
}

/// The folders that a host's services fill with their own data.
pub fn trees(settings: &Settings, host: &Host) -> BTreeSet<String> {
    let (mut trees, extras) = (Vec::new(), settings.extras_for(host));
    if host.has(Role::Etcd) {
        trees.push(settings.etcd_data_dir());
    }
    if host.is_node() {
        trees.extend(NODE_TREES.map(|tree| if tree == CONTAINERD_DIR { extras.containerd_root() } else { tree }));
    }
    trees.into_iter().map(str::to_owned).collect()
}

/// The address of the `kubernetes` Service.
pub fn api_service_address(settings: &Settings) -> IpAddr {
    nth_address(settings.services, 1)
}

/// The address of the `kube-dns` Service.
pub fn dns_service_address(settings: &Settings) -> IpAddr {
    nth_address(settings.services, 10)
}

fn nth_address(network: IpNet, offset: u32) -> IpAddr {
    match network.network() {
        IpAddr::V4(base) => base.saturating_add(offset).into(),
        IpAddr::V6(base) => base.saturating_add(u128::from(offset)).into(),
    }
}

fn loopback_url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

/// A kubeconfig with one server, one user and one context.
fn kubeconfig(cluster: Value, user: &str, login: Value, context: &str) -> String {
    yaml::to_string(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kubernetes", "cluster": cluster}],
        "users": [{"name": user, "user": login}],
        "contexts": [{"name": context, "context": {"cluster": "kubernetes", "user": user}}],
        "current-context": context,
    }))
}

fn pki_path(name: &str) -> String {
    format!("{}/{name}", PKI_DIR)
}

fn toml_file(path: impl Into<String>, mode: u32, table: &impl serde::Serialize) -> File {
    file(path, mode, &toml::to_string(table).expect("a table without nulls is TOML"))
}

fn file(path: impl Into<String>, mode: u32, body: &str) -> File {
    File { path: path.into(), mode, text: format!("{NOTICE}{body}") }
}
