//! The fields of `cluster.yaml` for what a host gets beside Kubernetes. The cluster, a group and a host each have them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{GroupSpec, HostSpec, Kubelet, Spec};
use crate::base::Version;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ContainerdSpec {
    /// All three numbers, as in 2.3.4. Only for the whole cluster.
    pub version: Option<Version>,
    /// Laid over config.toml, with the same structure. `{}` removes it all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<Map<String, Value>>,
    /// Further runtimes by name. Each gets a RuntimeClass of that name. `{}` removes them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtimes: Option<BTreeMap<String, RuntimeSpec>>,
    /// The folder for images and containers, chosen when a host joins. Default: /var/lib/containerd.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RuntimeSpec {
    /// Its shim. Default: io.containerd.runc.v2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#type: Option<String>,
    /// The program that the shim runs in place of runc, as in /usr/bin/nvidia-container-runtime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub binary: Option<String>,
    /// The shim's options.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub options: Option<Map<String, Value>>,
    /// Pods that name no RuntimeClass get this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct FileSpec {
    /// Its text. Plans never show it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// A text file that holds `text`, relative to this file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// In octal, as in 0644. Default: that of the file which is there, else 0600.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

impl FileSpec {
    /// `None` if it is omitted, or is not a mode.
    pub fn mode(&self) -> Option<u32> {
        u32::from_str_radix(self.mode.as_ref()?.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o777)
    }
}

/// When a hook runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Hook {
    BeforeInstall,
    AfterInstall,
    BeforeDrain,
    AfterDrain,
    BeforeUpgrade,
    AfterUpgrade,
}

impl std::fmt::Display for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeSpec {
    /// A folder, file or socket on the host.
    pub path: String,
    /// Where the pod sees it. Default: at the same path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
    /// Default: false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writable: Option<bool>,
}

pub type FileSpecs = Option<BTreeMap<String, FileSpec>>;

/// Those fields of the cluster, of one group or of one host.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub kubelet: &'a Kubelet,
    pub containerd: &'a ContainerdSpec,
    pub files: &'a FileSpecs,
    pub sysctls: &'a Option<BTreeMap<String, String>>,
    pub kernel_modules: &'a Option<Vec<String>>,
    pub hooks: &'a Option<BTreeMap<Hook, String>>,
}

macro_rules! has_layer {
    ($($section:ty),+) => {$(
        impl $section {
            pub fn layer(&self) -> Layer<'_> {
                let Self { kubelet, containerd, files, sysctls, kernel_modules, hooks, .. } = self;
                Layer { kubelet, containerd, files, sysctls, kernel_modules, hooks }
            }
        }
    )+};
}
has_layer!(Spec, GroupSpec, HostSpec);

impl Spec {
    /// Each with the start of its fields' paths.
    pub fn layers(&self) -> impl Iterator<Item = (String, Layer<'_>)> {
        let groups = self.groups.iter().map(|(name, group)| (format!("groups.{name}."), group.layer()));
        let hosts = self.hosts.iter().map(|host| (format!("hosts.{}.", host.name), host.layer()));
        [(String::new(), self.layer())].into_iter().chain(groups).chain(hosts)
    }

    /// Its groups' in their order, then its own.
    pub fn layers_of<'a>(&'a self, host: &'a HostSpec) -> impl Iterator<Item = Layer<'a>> {
        host.groups
            .iter()
            .flatten()
            .filter_map(|name| self.groups.get(name))
            .map(GroupSpec::layer)
            .chain([host.layer()])
    }

    /// Every file for hosts, with the path of its field.
    pub fn host_files(&mut self) -> impl Iterator<Item = (String, &mut FileSpec)> {
        let groups = self.groups.iter_mut().map(|(name, group)| (format!("groups.{name}."), &mut group.files));
        let hosts = self.hosts.iter_mut().map(|host| (format!("hosts.{}.", host.name), &mut host.files));
        [(String::new(), &mut self.files)].into_iter().chain(groups).chain(hosts).flat_map(|(start, files)| {
            files.iter_mut().flatten().map(move |(path, file)| (format!("{start}files.{path}"), file))
        })
    }
}
