//! The certificates and kubeconfigs that each role needs.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use quorate_model::base::{
    API_PORT, Authority, Credential, DAEMON_CLIENT, DAEMON_USER, KUBELET_SERVER, KUBERNETES_DIR, Profile, Role,
    SHARED_KEYS, Storage, Version,
};
use quorate_model::cluster::{Cluster, Host, Settings};
use quorate_model::observed::KeyInspection;

use super::{api_service_address, loopback_url, pki_path};

/// The group in every daemon's client certificate.
pub const DAEMON_GROUP: &str = "quorate:daemons";
pub const DAEMON_ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/quorate:daemons";
pub const DAEMON_BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/quorate:daemons";
pub(super) const ADMIN_GROUP: &str = "kubeadm:cluster-admins";
pub(super) const NODE_GROUP: &str = "system:nodes";
pub(super) const KUBELET_CLIENT_USER: &str = "kube-apiserver-kubelet-client";

pub fn credentials(cluster: &Cluster, host: &Host) -> Vec<Credential> {
    let mut all = Vec::new();
    if host.has(Role::Etcd) {
        all.extend(etcd(host));
    }
    if host.has(Role::ControlPlane) {
        all.extend(control_plane(cluster, host));
        all.extend(super::kube_vip::credential(&cluster.settings, host));
    }
    if host.is_node() {
        all.push(Credential {
            name: "kubelet.conf".into(),
            authority: Authority::Cluster,
            profile: client(&format!("system:node:{}", host.name), Some(NODE_GROUP)),
            storage: Storage::Kubelet,
        });
        all.push(Credential {
            name: "quorate-daemon".into(),
            authority: Authority::Cluster,
            profile: client(&format!("{DAEMON_USER}{}", host.name), Some(DAEMON_GROUP)),
            storage: Storage::Pair { stem: DAEMON_CLIENT.into() },
        });
        all.extend(cluster.settings.security.kubelet_certificates.then(|| kubelet_server(host)));
    }
    let in_layout = |credential| super::inherited_etcd::in_layout(credential, cluster.settings.etcd_layout, host);
    all.into_iter().filter_map(in_layout).collect()
}

/// It names no loopback address, under which the cluster's own programs reach their API servers.
fn kubelet_server(host: &Host) -> Credential {
    let own = &host.addresses;
    let profile = Profile {
        common_name: format!("system:node:{}", host.name),
        organization: Some(NODE_GROUP.into()),
        server: true,
        client: false,
        dns_names: [host.name.to_string()].into(),
        addresses: [own.address, own.advertise].into_iter().chain(own.secondary).collect(),
    };
    let storage = Storage::Pair { stem: KUBELET_SERVER.into() };
    Credential { name: "kubelet-server".into(), authority: Authority::Cluster, profile, storage }
}

/// Which of [`SHARED_KEYS`] a host needs. Only control planes get private keys.
pub fn shared_keys(host: &Host) -> BTreeSet<String> {
    let needs = |name: &&str| match *name {
        "ca.crt" => host.is_node(),
        "etcd/ca.crt" => host.has(Role::Etcd) || host.has(Role::ControlPlane),
        _ => host.has(Role::ControlPlane),
    };
    SHARED_KEYS.into_iter().filter(needs).map(str::to_owned).collect()
}

fn etcd(host: &Host) -> [Credential; 3] {
    let mut server = Profile { client: true, ..serving(host.name.as_str(), host) };
    server.addresses.insert(Ipv6Addr::LOCALHOST.into());
    // A member checks a peer's certificate against the address that its connection comes from.
    let mut peer = server.clone();
    peer.addresses.extend(&host.sources);
    [
        pair("etcd/server", Authority::Etcd, server),
        pair("etcd/peer", Authority::Etcd, peer),
        pair("etcd/healthcheck-client", Authority::Etcd, client("kube-etcd-healthcheck-client", None)),
    ]
}

fn control_plane(cluster: &Cluster, host: &Host) -> [Credential; 8] {
    let own = loopback_url(API_PORT);
    // Later releases of kubeadm rely on the binding kubeadm:apiserver-kubelet-client alone.
    let kubelet_group = (cluster.settings.versions.kubernetes < Version::new(1, 36, 1)).then_some(ADMIN_GROUP);
    [
        pair("apiserver", Authority::Cluster, api_server(&cluster.settings, host)),
        pair("apiserver-kubelet-client", Authority::Cluster, client(KUBELET_CLIENT_USER, kubelet_group)),
        pair("apiserver-etcd-client", Authority::Etcd, client("kube-apiserver-etcd-client", None)),
        pair("front-proxy-client", Authority::FrontProxy, client("front-proxy-client", None)),
        kubeconfig("admin.conf", &cluster.outside_url(host), client("kubernetes-admin", Some(ADMIN_GROUP))),
        kubeconfig("super-admin.conf", &own, client("kubernetes-super-admin", Some("system:masters"))),
        kubeconfig("controller-manager.conf", &own, client("system:kube-controller-manager", None)),
        kubeconfig("scheduler.conf", &own, client("system:kube-scheduler", None)),
    ]
}

fn api_server(settings: &Settings, host: &Host) -> Profile {
    let mut profile = serving("kube-apiserver", host);
    profile.addresses.insert(api_service_address(settings));
    profile.addresses.extend(host.addresses.secondary);
    profile.addresses.extend(settings.virtual_ip.as_ref().map(|own| own.address));
    let full_name = format!("kubernetes.default.svc.{}", settings.dns_domain);
    let service_names = ["kubernetes", "kubernetes.default", "kubernetes.default.svc", &full_name];
    let outside_names = settings.endpoint.iter().map(|endpoint| &endpoint.host).chain(&settings.extra_names);
    for name in service_names.into_iter().chain(outside_names.map(String::as_str)) {
        match name.parse() {
            Ok(address) => profile.addresses.insert(address),
            Err(_) => profile.dns_names.insert(name.to_ascii_lowercase()),
        };
    }
    profile
}

fn serving(common_name: &str, host: &Host) -> Profile {
    Profile {
        common_name: common_name.into(),
        server: true,
        dns_names: [host.name.to_string(), "localhost".into()].into(),
        addresses: host.addresses.certified(),
        ..Profile::default()
    }
}

pub(super) fn client(user: &str, group: Option<&str>) -> Profile {
    Profile { common_name: user.into(), organization: group.map(str::to_owned), client: true, ..Profile::default() }
}

fn pair(stem: &str, authority: Authority, profile: Profile) -> Credential {
    Credential { name: stem.replace('/', "-"), authority, profile, storage: Storage::Pair { stem: pki_path(stem) } }
}

fn kubeconfig(name: &str, server: &str, profile: Profile) -> Credential {
    let storage = Storage::Kubeconfig { path: format!("{KUBERNETES_DIR}/{name}"), server: server.into() };
    Credential { name: name.into(), authority: Authority::Cluster, profile, storage }
}

/// Whether a certificate has the wanted subject, and at least the wanted names.
pub(crate) fn covers(has: &Profile, wants: &Profile) -> bool {
    (&has.common_name, &has.organization) == (&wants.common_name, &wants.organization)
        && has.dns_names.is_superset(&wants.dns_names)
        && has.addresses.is_superset(&wants.addresses)
}

/// Leaves a worker neither a key to sign with, nor a name for its next certificate that the file does not give it.
pub fn believed(mut keys: KeyInspection, cluster: &Cluster, host: &Host) -> KeyInspection {
    if host.is_trusted() {
        return keys;
    }
    let (shared, wanted) = (shared_keys(host), credentials(cluster, host));
    keys.shared.retain(|name, _| shared.contains(name));
    keys.issued.retain(|name, issued| {
        let Some(wanted) = wanted.iter().find(|credential| credential.name == *name) else { return false };
        let is_as_wanted = covers(&issued.profile, &wanted.profile);
        issued.profile = wanted.profile.clone();
        is_as_wanted
    });
    KeyInspection { etcd_peer: None, ..keys }
}
