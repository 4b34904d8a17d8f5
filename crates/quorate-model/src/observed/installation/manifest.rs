//! A static pod's manifest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{parse_flags, parse_yaml, scalar};
use crate::base::json::items;
use crate::base::{Secret, Version, version_in};
use crate::cluster::Flags;
use crate::stored::EtcdAccess;

/// All but `path`, `name` and `text` are of the first container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub path: String,
    /// The pod's name.
    pub name: String,
    pub container: String,
    pub image: String,
    /// From the image's tag.
    pub version: Option<Version>,
    /// `command`, then `args`.
    pub command: Vec<String>,
    pub flags: Flags,
    /// The variables that have a plain value.
    pub env: BTreeMap<String, Secret>,
    /// The mounts of the host's own files and folders.
    pub volumes: Vec<Volume>,
    /// The whole file, whose variables may be secret.
    pub text: Secret,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub name: String,
    pub host_path: String,
    pub mount_path: String,
    /// `File`, `DirectoryOrCreate` and so on; empty if not given.
    pub kind: String,
    pub read_only: bool,
}

impl Manifest {
    /// `None` unless it is a pod with a container.
    pub fn parse(path: &str, text: &str) -> Option<Self> {
        let pod = parse_yaml(text)?;
        let container = pod["spec"]["containers"].get(0)?;
        let string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let command: Vec<String> =
            items(&container["command"]).iter().chain(items(&container["args"])).map(scalar).collect();
        let variable = |entry: &Value| Some((string(&entry["name"]), Secret::new(scalar(entry.get("value")?))));
        let volume = |mount: &Value| {
            let source =
                &items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?["hostPath"];
            let folder = source["path"].as_str()?;
            Some(Volume {
                name: string(&mount["name"]),
                host_path: mount["subPath"].as_str().map_or(folder.to_owned(), |below| format!("{folder}/{below}")),
                mount_path: string(&mount["mountPath"]),
                kind: string(&source["type"]),
                read_only: mount["readOnly"] == true,
            })
        };
        let image = string(&container["image"]);
        let last_part = image.split('@').next().and_then(|name| name.rsplit('/').next());
        Some(Self {
            path: path.to_owned(),
            name: string(&pod["metadata"]["name"]),
            container: string(&container["name"]),
            version: last_part.and_then(|part| version_in(part.split_once(':')?.1)),
            image,
            flags: parse_flags(&command),
            command,
            env: items(&container["env"]).iter().filter_map(variable).collect(),
            volumes: items(&container["volumeMounts"]).iter().filter_map(volume).collect(),
            text: Secret::new(text),
        })
    }

    /// The whole pod.
    pub fn pod(&self) -> Value {
        parse_yaml(self.text.expose()).unwrap_or_default()
    }

    /// Where a path in the container is on the host. `None` if it is part of the image.
    pub fn host_path(&self, inside: &str) -> Option<String> {
        let through = |volume: &Volume| {
            let rest = inside.strip_prefix(volume.mount_path.trim_end_matches('/'))?;
            let path = format!("{}{rest}", volume.host_path.trim_end_matches('/'));
            (rest.is_empty() || rest.starts_with('/')).then_some((rest.len(), path))
        };
        self.volumes.iter().filter_map(through).min().map(|(_, path)| path)
    }

    /// The host's file that a flag names.
    pub fn file(&self, flag: &str) -> Option<String> {
        self.host_path(self.flags.get(flag)?)
    }
}

impl EtcdAccess {
    pub fn of(api_server: &Manifest) -> Option<Self> {
        Some(Self {
            servers: api_server.flags.get("etcd-servers")?.split(',').map(|url| url.trim().to_owned()).collect(),
            ca: api_server.file("etcd-cafile"),
            certificate: api_server.file("etcd-certfile"),
            key: api_server.file("etcd-keyfile"),
        })
    }
}
