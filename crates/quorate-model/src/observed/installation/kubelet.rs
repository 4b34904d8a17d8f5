//! The kubelet as it would start now.

use crate::base::KUBELET_FLAGS;
use crate::base::Secret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::unit::Unit;
use super::{Disk, parse_flags, parse_yaml};
use crate::base::{Version, version_in};
use crate::cluster::Flags;

/// The flags that name a file which must exist, each with the field of the configuration that it overrides.
const FILES: [(&str, &str); 7] = [
    ("config", ""),
    ("image-credential-provider-config", ""),
    ("image-credential-provider-bin-dir", ""),
    ("resolv-conf", "/resolvConf"),
    ("client-ca-file", "/authentication/x509/clientCAFile"),
    ("tls-cert-file", "/tlsCertFile"),
    ("tls-private-key-file", "/tlsPrivateKeyFile"),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kubelet {
    pub program: String,
    /// `None` if the program is missing, or is one that Quorate installed.
    pub version: Option<Version>,
    pub unit_path: String,
    pub drop_ins: Vec<String>,
    /// Whether they exist or not.
    pub env_files: Vec<String>,
    pub flags: Flags,
    /// The text of kubeadm's file of flags.
    pub flags_text: Option<Secret>,
    pub config_path: Option<String>,
    /// Empty if the file is missing.
    pub config: Map<String, Value>,
    pub kubeconfig_path: Option<String>,
    /// From the kubeconfig, else from the one for bootstrapping.
    pub server: Option<String>,
    /// The kubeconfig exists, so the node has been admitted once.
    pub has_kubeconfig: bool,
    /// The files without which it, or its pods, cannot start.
    pub files: Vec<NamedFile>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedFile {
    pub path: String,
    /// A flag with its dashes, or a field.
    pub setting: String,
    /// The file in which that setting is written.
    pub source: String,
    pub exists: bool,
}

impl Kubelet {
    /// A flag, else a field of the configuration given as a JSON pointer.
    pub fn setting(&self, flag: &str, pointer: &str) -> Option<&str> {
        self.flags.get(flag).map(String::as_str).or_else(|| self.field(pointer))
    }

    fn field(&self, pointer: &str) -> Option<&str> {
        let mut keys = pointer.split('/').skip(1);
        let top = self.config.get(keys.next()?)?;
        keys.try_fold(top, |value, key| value.get(key))?.as_str()
    }

    /// The name server that it gives pods, and the cluster's domain.
    pub fn cluster_dns(&self) -> Option<(std::net::IpAddr, String)> {
        let flagged = self.flags.get("cluster-dns").and_then(|list| list.split(',').next());
        let server = flagged.or_else(|| self.config.get("clusterDNS")?[0].as_str())?.parse().ok()?;
        Some((server, self.setting("cluster-domain", "/clusterDomain")?.to_owned()))
    }

    pub fn missing_files(&self) -> impl Iterator<Item = &NamedFile> {
        self.files.iter().filter(|file| !file.exists)
    }

    /// Also gives the node's name, if a flag or the kubeconfig has it.
    pub(super) fn read(disk: &dyn Disk, unit: &Unit) -> (Self, Option<String>) {
        let flags = parse_flags(&unit.command);
        let yaml = |flag: &str| parse_yaml(&disk.read(flags.get(flag)?)?);
        let (config, kubeconfig) = (yaml("config").unwrap_or_default(), yaml("kubeconfig"));
        let server = |file: &Value| Some(file["clusters"][0]["cluster"]["server"].as_str()?.to_owned());
        let program = unit.program(disk);
        let mut kubelet = Self {
            version: disk.version_text(&program).and_then(|text| version_in(&text)),
            program,
            unit_path: unit.path.clone(),
            drop_ins: unit.drop_ins.clone(),
            env_files: unit.env_files.iter().map(|(path, _)| path.clone()).collect(),
            config_path: flags.get("config").cloned(),
            config: config.as_object().cloned().unwrap_or_default(),
            kubeconfig_path: flags.get("kubeconfig").cloned(),
            server: kubeconfig.clone().or_else(|| yaml("bootstrap-kubeconfig")).as_ref().and_then(server),
            has_kubeconfig: kubeconfig.is_some(),
            files: Vec::new(),
            flags_text: disk.read(KUBELET_FLAGS).map(Secret::new),
            flags,
        };
        let kubeconfig = kubeconfig.unwrap_or_default();
        kubelet.files = kubelet.named_files(disk, unit, &kubeconfig);
        let user = kubeconfig["users"][0]["name"].as_str().and_then(|user| user.strip_prefix("system:node:"));
        let name = kubelet.flags.get("hostname-override").map(String::as_str).filter(|name| !name.is_empty()).or(user);
        let name = name.map(str::to_owned);
        (kubelet, name)
    }

    fn named_files(&self, disk: &dyn Disk, unit: &Unit, kubeconfig: &Value) -> Vec<NamedFile> {
        let mut named = vec![(self.program.as_str(), "ExecStart".to_owned(), unit.command_source.as_str())];
        let required = unit.env_files.iter().filter(|(_, optional)| !optional);
        named.extend(required.map(|(path, _)| (path.as_str(), "EnvironmentFile".to_owned(), unit.path.as_str())));
        for (flag, pointer) in FILES {
            named.extend(match self.flags.get(flag) {
                Some(path) => Some((path.as_str(), format!("--{flag}"), unit.source_of(flag))),
                None => (self.field(pointer).zip(self.config_path.as_deref()))
                    .map(|(path, source)| (path, pointer[1..].replace('/', "."), source)),
            });
        }
        let (cluster, user) = (&kubeconfig["clusters"][0]["cluster"], &kubeconfig["users"][0]["user"]);
        for (part, key) in [(cluster, "certificate-authority"), (user, "client-certificate")] {
            let found = part[key].as_str().zip(self.kubeconfig_path.as_deref());
            named.extend(found.map(|(path, source)| (path, key.to_owned(), source)));
        }
        let file = |(path, setting, source): (&str, String, &str)| NamedFile {
            path: path.to_owned(),
            setting,
            source: source.to_owned(),
            exists: disk.exists(path),
        };
        named.into_iter().filter(|(path, ..)| path.starts_with('/')).map(file).collect()
    }
}
