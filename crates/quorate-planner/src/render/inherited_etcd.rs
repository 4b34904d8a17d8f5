//! A new member of an etcd that kubeadm or kubespray laid out. It has a peer's settings, with its own name,
//! addresses and certificates. The member list is filled in when it starts.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use quorate_model::base::{
    Authority, Credential, ETCD_CLIENT_PORT, ETCD_PEER_PORT, File, Profile, Program, Storage, is_loopback, yaml,
};
use quorate_model::cluster::{EtcdLayout, Flags, Host, Settings, variable_for};
use quorate_model::observed::installation::edit::{Changes, allow_slow_start, edit_pod, variable};
use quorate_model::observed::installation::etcd::etcd_authority;
use quorate_model::observed::installation::{host_of, port_of};
use quorate_model::observed::{
    EtcdMember, KUBESPRAY_ETCD_ENV, KUBESPRAY_ETCD_SSL, KeyPair, Manifest, STOPPED_ETCD_MANIFEST,
};
use serde_json::{Value, json};

use super::etcd::listen_urls;
use super::pki_path;
use super::unit::{lasting_service, limits};

const CLIENT_URLS_ANNOTATION: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";
/// They belong to the peer alone. The last would make the new member drop all others.
const NOT_INHERITED: [&str; 6] = [
    "initial-cluster",
    "client-cert-file",
    "client-key-file",
    "peer-client-cert-file",
    "peer-client-key-file",
    "force-new-cluster",
];

/// The flags that give this host's API server its certificates for etcd. None where Quorate does not make those.
pub fn etcd_client_flags(settings: &Settings, host: &Host) -> Vec<(&'static str, String)> {
    let client = KeyPair::at(&match settings.etcd_layout {
        EtcdLayout::Other => return Vec::new(),
        EtcdLayout::Kubespray => kubespray_stem("node", host),
        EtcdLayout::Quorate | EtcdLayout::Kubeadm => pki_path("apiserver-etcd-client"),
    });
    let authority = etcd_authority(settings.etcd_layout).certificate;
    vec![("etcd-cafile", authority), ("etcd-certfile", client.certificate), ("etcd-keyfile", client.key)]
}

fn kubespray_stem(kind: &str, host: &Host) -> String {
    format!("{KUBESPRAY_ETCD_SSL}/{kind}-{}.pem", host.name)
}

/// What takes the place of one of kubeadm's credentials in this layout.
pub(super) fn in_layout(credential: Credential, layout: EtcdLayout, host: &Host) -> Option<Credential> {
    let kind = match (credential.authority, layout, credential.name.as_str()) {
        (Authority::Etcd, EtcdLayout::Other, _) | (_, EtcdLayout::Kubespray, "etcd-server") => return None,
        (_, EtcdLayout::Kubespray, "etcd-peer") => "member",
        (_, EtcdLayout::Kubespray, "etcd-healthcheck-client") => "admin",
        (_, EtcdLayout::Kubespray, "apiserver-etcd-client") => "node",
        _ => return Some(credential),
    };
    let short_name = host.name.as_str().split('.').next().unwrap_or_default();
    let mut profile = Profile { common_name: format!("etcd-{kind}-{short_name}"), ..credential.profile };
    // Older releases of kubespray leave out `::1`, and nothing dials it.
    profile.addresses.retain(|address| address.is_ipv4() || !address.is_loopback());
    Some(Credential { profile, storage: Storage::Pair { stem: kubespray_stem(kind, host) }, ..credential })
}

/// The peer's settings that a new member can neither share nor do without.
pub fn etcd_obstacles(peer: &EtcdMember) -> Vec<String> {
    let is_replaced = |flag: &str| {
        let plain = flag.trim_start_matches("peer-");
        NOT_INHERITED.contains(&flag) || ["cert-file", "key-file", "trusted-ca-file"].contains(&plain)
    };
    let is_obstacle = |flag: &&String| {
        (flag.ends_with("-file") && !is_replaced(flag)) || flag.contains("cert-allowed-") || *flag == "wal-dir"
    };
    let mut obstacles: Vec<String> = peer.flags.keys().filter(is_obstacle).map(|flag| format!("--{flag}")).collect();
    if peer.peer_ca != peer.ca || peer.peer.is_none() {
        obstacles.push("peer certificates that are not from the CA of its clients".to_owned());
    }
    obstacles
}

/// `tuning` is what the cluster file changes: flags, then variables.
pub fn inherited_etcd(host: &Host, peer: &EtcdMember, tuning: &(Changes, Changes)) -> Vec<File> {
    let mut flags = tuning.0.clone();
    flags.extend(NOT_INHERITED.map(|flag| (flag.to_owned(), None)));
    flags.extend(own_flags(host, peer).into_iter().map(|(flag, value)| (flag, Some(value))));
    match peer.manifest() {
        Some(manifest) => vec![pod(host, manifest, &flags, &tuning.1)],
        None => unit(host, peer, &flags, &tuning.1),
    }
}

fn own_flags(host: &Host, peer: &EtcdMember) -> Flags {
    let with_loopback = host.addresses.local().into_iter().chain([Ipv4Addr::LOCALHOST.into()]).collect();
    let mut flags = Flags::from([
        ("name".into(), host.name.to_string()),
        ("advertise-client-urls".into(), host.addresses.etcd_client_url()),
        ("initial-advertise-peer-urls".into(), host.addresses.peer_url().to_string()),
        ("initial-cluster-state".into(), "existing".into()),
        ("listen-client-urls".into(), listen_urls(&with_loopback, ETCD_CLIENT_PORT)),
        ("listen-peer-urls".into(), listen_urls(&host.addresses.local(), ETCD_PEER_PORT)),
    ]);
    for flag in
        ["listen-metrics-urls", "listen-client-http-urls"].into_iter().filter(|flag| peer.flags.contains_key(*flag))
    {
        let moved = |url: &str| match (url.split_once("://"), port_of(url)) {
            (Some((scheme, _)), Some(port)) if is_peers_own(host_of(url)) => {
                format!("{scheme}://{}", SocketAddr::new(host.addresses.address, port))
            }
            _ => url.to_owned(),
        };
        let urls: BTreeSet<String> = peer.urls(flag).into_iter().map(moved).collect();
        flags.insert(flag.into(), Vec::from_iter(urls).join(","));
    }
    for (side, name) in [("", "etcd/server"), ("peer-", "etcd/peer")] {
        let stem = if peer.layout == EtcdLayout::Kubespray { kubespray_stem("member", host) } else { pki_path(name) };
        let KeyPair { certificate, key } = KeyPair::at(&stem);
        flags.insert(format!("{side}cert-file"), certificate);
        flags.insert(format!("{side}key-file"), key);
        flags.insert(format!("{side}trusted-ca-file"), etcd_authority(peer.layout).certificate);
    }
    flags
}

fn is_peers_own(address: &str) -> bool {
    !is_loopback(address) && !["", "0.0.0.0", "::"].contains(&address)
}

/// It waits outside the kubelet's folder until the member has been added.
fn pod(host: &Host, peer: &Manifest, flags: &Changes, env: &Changes) -> File {
    let mut pod = peer.pod();
    edit_pod(&mut pod, flags, env);
    // kubeadm finds the members by this.
    pod["metadata"]["annotations"][CLIENT_URLS_ANNOTATION] = json!(host.addresses.etcd_client_url());
    let certificates = pki_path("etcd");
    if peer.host_path(&certificates).as_ref() != Some(&certificates) {
        let source = json!({"path": certificates, "type": "DirectoryOrCreate"});
        push(&mut pod["spec"]["volumes"], json!({"name": "etcd-own-certs", "hostPath": source}));
        let mounts = &mut pod["spec"]["containers"][0]["volumeMounts"];
        mounts.as_array_mut().into_iter().for_each(|list| list.retain(|mount| mount["mountPath"] != certificates));
        push(mounts, json!({"name": "etcd-own-certs", "mountPath": certificates}));
    }
    allow_slow_start(&mut pod);
    let container = &mut pod["spec"]["containers"][0];
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let address = container.pointer_mut(&format!("/{probe}/httpGet/host"));
        if let Some(address) = address.filter(|address| address.as_str().is_some_and(is_peers_own)) {
            *address = json!(host.addresses.address);
        }
    }
    File { path: STOPPED_ETCD_MANIFEST.into(), mode: 0o600, text: yaml::to_string(&pod) }
}

fn push(list: &mut Value, item: Value) {
    *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
}

fn unit(host: &Host, peer: &EtcdMember, flags: &Changes, env: &Changes) -> Vec<File> {
    let mut all: Changes = peer.env.iter().map(|(name, value)| (name.clone(), Some(value.expose().into()))).collect();
    all.extend(peer.flags.iter().map(|(flag, value)| (variable_for(flag), Some(value.clone()))));
    all.extend(env.clone());
    all.extend(flags.iter().map(|(flag, value)| (variable_for(flag), value.clone())));
    let admin = KeyPair::at(&kubespray_stem("admin", host));
    let for_etcdctl = [
        ("ENDPOINTS", super::loopback_url(ETCD_CLIENT_PORT)),
        ("CACERT", etcd_authority(peer.layout).certificate),
        ("CERT", admin.certificate),
        ("KEY", admin.key),
    ];
    all.extend(for_etcdctl.map(|(name, value)| (format!("ETCDCTL_{name}"), Some(value))));
    let text = all.iter().filter_map(|(name, value)| Some(variable(name, value.as_ref()?))).collect();
    // With kubespray's Type=notify, systemd would end the start in the middle of a long snapshot.
    let (program, limits) = (Program::Etcd.host_path(), limits(&host.platform));
    let service = format!("Type=exec\nEnvironmentFile={KUBESPRAY_ETCD_ENV}\nExecStart={program}\n{limits}");
    let order = "Wants=network-online.target\nAfter=network-online.target\n";
    vec![
        lasting_service("etcd.service", "etcd", order, &service),
        File { path: KUBESPRAY_ETCD_ENV.into(), mode: 0o640, text },
    ]
}
