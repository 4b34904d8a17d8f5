//! The host's etcd member, however it is run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::unit::Unit;
use super::{Disk, Manifest, list, parse_flags, parse_yaml, scalar};
use crate::base::{PKI_DIR, Secret, Version, version_in};
use crate::cluster::{EtcdLayout, Flags};

/// Where the manifest of a static pod waits while its member must not run.
pub const STOPPED_ETCD_MANIFEST: &str = "/etc/kubernetes/etcd.yaml.stopped";
pub const KUBESPRAY_ETCD_ENV: &str = "/etc/etcd.env";
pub const KUBESPRAY_ETCD_SSL: &str = "/etc/ssl/etcd/ssl";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EtcdMember {
    pub layout: EtcdLayout,
    pub runner: Runner,
    /// `None` also for a program that Quorate installed.
    pub version: Option<Version>,
    pub name: String,
    /// On the host, like all paths here but those in `flags`.
    pub data_dir: String,
    pub has_data: bool,
    /// Its settings under their flags' names, whether a flag, a variable or a configuration file gives them.
    pub flags: Flags,
    pub env: BTreeMap<String, Secret>,
    /// The whole of [`KUBESPRAY_ETCD_ENV`], in that layout.
    pub env_text: Option<Secret>,
    pub ca: Option<String>,
    pub peer_ca: Option<String>,
    pub server: Option<KeyPair>,
    pub peer: Option<KeyPair>,
    /// A certificate on this host with which to call it.
    pub client: Option<KeyPair>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Runner {
    /// `etcd.service`. Its `user` is `None` for root.
    Unit { path: String, program: String, env_files: Vec<String>, user: Option<String> },
    /// Its manifest is at [`STOPPED_ETCD_MANIFEST`] while it is stopped.
    Pod(Box<Manifest>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyPair {
    pub certificate: String,
    pub key: String,
}

impl KeyPair {
    /// `STEM.crt` and `STEM.key`; or kubespray's `NAME.pem` and `NAME-key.pem` for a stem that ends in `.pem`.
    pub fn at(stem: &str) -> Self {
        match stem.strip_suffix(".pem") {
            Some(name) => Self { certificate: stem.to_owned(), key: format!("{name}-key.pem") },
            None => Self { certificate: format!("{stem}.crt"), key: format!("{stem}.key") },
        }
    }
}

pub fn flag_for(variable: &str) -> Option<String> {
    Some(variable.strip_prefix("ETCD_")?.to_ascii_lowercase().replace('_', "-"))
}

impl EtcdMember {
    pub fn peer_urls(&self) -> Vec<&str> {
        self.urls("initial-advertise-peer-urls")
    }

    pub fn client_urls(&self) -> Vec<&str> {
        self.urls("advertise-client-urls")
    }

    pub fn urls(&self, flag: &str) -> Vec<&str> {
        list(self.flags.get(flag))
    }

    /// The names and peer URLs of the members at the time when this one first started.
    pub fn initial_cluster(&self) -> Vec<(&str, &str)> {
        self.urls("initial-cluster").into_iter().filter_map(|entry| entry.split_once('=')).collect()
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        match &self.runner {
            Runner::Pod(manifest) => Some(manifest),
            Runner::Unit { .. } => None,
        }
    }

    /// Of a member that is no pod.
    pub fn program(&self) -> Option<&String> {
        match &self.runner {
            Runner::Unit { program, .. } => Some(program),
            Runner::Pod(_) => None,
        }
    }

    pub(super) fn of_pod(disk: &dyn Disk, manifest: Manifest) -> Self {
        let (flags, env, version) = (manifest.flags.clone(), manifest.env.clone(), manifest.version);
        Self::new(disk, EtcdLayout::Kubeadm, Runner::Pod(Box::new(manifest)), version, flags, env)
    }

    pub(super) fn of_unit(disk: &dyn Disk, unit: Unit) -> Self {
        let env_files: Vec<String> = unit.env_files.iter().map(|(path, _)| path.clone()).collect();
        let layout = if env_files.iter().any(|path| path == KUBESPRAY_ETCD_ENV) {
            EtcdLayout::Kubespray
        } else if unit.by_quorate {
            EtcdLayout::Quorate
        } else {
            EtcdLayout::Other
        };
        let program = unit.program(disk);
        // kubespray may put a script here that starts a container, whatever its arguments.
        let is_program = program.ends_with("/etcd") && disk.read(&program).is_none_or(|text| !text.starts_with("#!"));
        let version = is_program.then(|| version_in(&disk.version_text(&program)?)).flatten();
        let env = unit.env.into_iter().map(|(name, value)| (name, Secret::new(value))).collect();
        let runner = Runner::Unit { path: unit.path, program, env_files, user: unit.user };
        Self::new(disk, layout, runner, version, parse_flags(&unit.command), env)
    }

    fn new(
        disk: &dyn Disk,
        layout: EtcdLayout,
        runner: Runner,
        version: Option<Version>,
        arguments: Flags,
        env: BTreeMap<String, Secret>,
    ) -> Self {
        let on_host = |path: &String| match &runner {
            Runner::Pod(manifest) => manifest.host_path(path).unwrap_or_else(|| path.clone()),
            Runner::Unit { .. } => path.clone(),
        };
        let public = env.iter().filter(|(name, value)| !name.contains("PASSWORD") && !value.expose().is_empty());
        let mut flags: Flags =
            public.filter_map(|(name, value)| Some((flag_for(name)?, value.expose().into()))).collect();
        flags.extend(arguments);
        // With a configuration file, etcd ignores all else.
        if let Some(text) = flags.get("config-file").and_then(|path| disk.read(&on_host(path))) {
            flags = configured(&text);
        }
        let path = |flag: &str| flags.get(flag).map(on_host);
        let pair = |side: &str| {
            Some(KeyPair { certificate: path(&format!("{side}cert-file"))?, key: path(&format!("{side}key-file"))? })
        };
        let name = flags.get("name").cloned().unwrap_or_else(|| "default".to_owned());
        let data_dir = path("data-dir").unwrap_or_else(|| format!("/{name}.etcd")).trim_end_matches('/').to_owned();
        let (ca, server, peer) = (path("trusted-ca-file"), pair(""), pair("peer-"));
        let folder = ca.as_deref().and_then(|ca| ca.rsplit_once('/')).map_or(PKI_DIR, |(folder, _)| folder);
        let variable = |name: &str| env.get(name).map(|value| value.expose().to_owned());
        let for_etcdctl = variable("ETCDCTL_CERT").zip(variable("ETCDCTL_KEY"));
        let clients = [
            for_etcdctl.map(|(certificate, key)| KeyPair { certificate, key }),
            Some(KeyPair::at(&format!("{folder}/healthcheck-client"))),
            peer.clone(),
            server.clone(),
        ];
        Self {
            has_data: disk.exists(&format!("{data_dir}/member/wal")),
            client: clients.into_iter().flatten().find(|pair| disk.exists(&pair.certificate) && disk.exists(&pair.key)),
            env_text: disk.read(KUBESPRAY_ETCD_ENV).filter(|_| layout == EtcdLayout::Kubespray).map(Secret::new),
            peer_ca: path("peer-trusted-ca-file"),
            layout,
            runner,
            version,
            name,
            data_dir,
            flags,
            env,
            ca,
            server,
            peer,
        }
    }
}

/// The flags that a `--config-file` stands for.
fn configured(text: &str) -> Flags {
    let mut flags = Flags::new();
    for (key, value) in parse_yaml(text).iter().filter_map(|file| file.as_object()).flatten() {
        let side = if key == "peer-transport-security" { "peer-" } else { "" };
        let settings = value.as_object().map_or_else(|| vec![(key, value)], |inner| inner.iter().collect());
        let given = settings.into_iter().filter(|(_, value)| !value.is_null());
        flags.extend(given.map(|(key, value)| (format!("{side}{key}"), scalar(value))));
    }
    flags
}

/// Where the layout keeps etcd's CA.
pub fn etcd_authority(layout: EtcdLayout) -> KeyPair {
    KeyPair::at(&if layout == EtcdLayout::Kubespray {
        format!("{KUBESPRAY_ETCD_SSL}/ca.pem")
    } else {
        format!("{PKI_DIR}/etcd/ca")
    })
}
