//! etcd's unit. It names no other member, so that a change of membership restarts nobody.

use quorate_model::cluster::Flags;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use quorate_model::base::{
    ETCD_CA, ETCD_CLIENT_PORT, ETCD_ENV, ETCD_MEMBERSHIP_ENV, ETCD_METRICS_PORT, ETCD_PEER_PORT, File, Program,
    Version, joined,
};
use quorate_model::cluster::{Cluster, Host, Settings, variable_for};
use quorate_model::observed::installation::unit::environment_entry;

use super::pod_files::users_files;
use super::unit::{argument, lasting_service, limits};
use super::{file, pki_path};

/// The member's flags and variables.
pub(crate) fn settings(settings: &Settings, host: &Host) -> (Flags, Flags) {
    // etcd refuses to start when a setting is both a flag and a variable. The user's flag wins over the user's
    // variable, and that over Quorate's flag. The membership file alone sets the initial cluster.
    let user = &settings.tuning.etcd;
    let is_membership = |variable: &str| variable.starts_with("ETCD_INITIAL_CLUSTER");
    let mut flags = own_flags(settings, host);
    flags.extend(settings.tuning.etcd_limits.clone());
    flags.retain(|flag, _| !user.env.contains_key(&variable_for(flag)));
    flags.extend(user.args.clone());
    flags.retain(|flag, _| !is_membership(&variable_for(flag)));
    let mut env = user.env.clone();
    env.retain(|name, _| !is_membership(name) && flags.keys().all(|flag| variable_for(flag) != *name));
    (flags, env)
}

pub(super) fn files(cluster: &Cluster, host: &Host) -> Vec<File> {
    let (flags, env) = settings(&cluster.settings, host);
    // With Type=notify, starting would wait for a quorum, and time out during a long snapshot.
    let mut service = format!("Type=exec\nEnvironmentFile={ETCD_ENV}\nEnvironmentFile={ETCD_MEMBERSHIP_ENV}\n");
    let variables: String = env.iter().map(|(name, value)| environment_entry(name, value)).collect();
    service += &format!("ExecStart={}", Program::Etcd.host_path());
    for (flag, value) in &flags {
        service += &format!(" \\\n  {}", argument(&format!("--{flag}={value}")));
    }
    service += &format!("\n{}", limits(&host.platform));
    // Units stop in reverse order, and an API server needs its etcd to withdraw its own address.
    let order = "Wants=network-online.target\nAfter=network-online.target\nBefore=containerd.service kubelet.service\n";
    let own = [lasting_service("etcd.service", "etcd", order, &service), file(ETCD_ENV, 0o600, &variables)];
    own.into_iter().chain(users_files(&cluster.secrets, &cluster.settings.tuning.etcd)).collect()
}

pub(super) fn listen_urls(addresses: &BTreeSet<IpAddr>, port: u16) -> String {
    joined(addresses.iter().map(|&address| format!("https://{}", SocketAddr::new(address, port))))
}

fn own_flags(settings: &Settings, host: &Host) -> BTreeMap<String, String> {
    let version = settings.versions.etcd;
    let mut addresses = host.addresses.local();
    addresses.insert(Ipv4Addr::LOCALHOST.into());
    let mut flags = vec![
        ("name", host.name.to_string()),
        ("data-dir", settings.etcd_data_dir().into()),
        ("advertise-client-urls", host.addresses.etcd_client_url()),
        ("initial-advertise-peer-urls", host.addresses.peer_url().to_string()),
        ("listen-client-urls", listen_urls(&addresses, ETCD_CLIENT_PORT)),
        ("listen-peer-urls", listen_urls(&addresses, ETCD_PEER_PORT)),
        ("listen-metrics-urls", format!("http://127.0.0.1:{ETCD_METRICS_PORT}")),
        ("cert-file", pki_path("etcd/server.crt")),
        ("key-file", pki_path("etcd/server.key")),
        ("client-cert-auth", "true".into()),
        ("trusted-ca-file", ETCD_CA.into()),
        ("peer-cert-file", pki_path("etcd/peer.crt")),
        ("peer-key-file", pki_path("etcd/peer.key")),
        ("peer-client-cert-auth", "true".into()),
        ("peer-trusted-ca-file", ETCD_CA.into()),
    ];
    if version < Version::new(3, 6, 0) {
        flags.push(("experimental-initial-corrupt-check", "true".into()));
        flags.push(("experimental-watch-progress-notify-interval", "5s".into()));
    } else {
        flags.push(("feature-gates", "InitialCorruptCheck=true".into()));
        flags.push(("watch-progress-notify-interval", "5s".into()));
    }
    // The default from 3.6 on.
    if version < Version::new(3, 7, 0) {
        flags.push(("snapshot-count", "10000".into()));
    }
    flags.into_iter().map(|(flag, value)| (flag.to_owned(), value)).collect()
}
