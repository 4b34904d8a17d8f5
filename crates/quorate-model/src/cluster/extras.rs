//! What a host gets beside Kubernetes: files, kernel settings, hooks, and settings of its runtime and kubelet.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::tuning::combine;
use super::{Flags, Host, Settings};
use crate::base::{CONTAINERD_DIR, is_default};
use crate::spec::{FileSpec, Hook, HostSpec, Layer, RuntimeSpec, Spec};

/// With a runtime's name after it, the label of the nodes that have it.
pub const RUNTIME_LABEL: &str = "runtime.quorate/";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Extras {
    #[serde(skip_serializing_if = "is_default")]
    pub kubelet_args: Flags,
    #[serde(skip_serializing_if = "is_default")]
    pub containerd: Map<String, Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub runtimes: BTreeMap<String, RuntimeSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub containerd_root: Option<String>,
    /// Their written modes, by path. Their text is in [`Secrets`](super::Secrets).
    #[serde(skip_serializing_if = "is_default")]
    pub files: BTreeMap<String, Option<u32>>,
    #[serde(skip_serializing_if = "is_default")]
    pub sysctls: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub kernel_modules: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub hooks: BTreeMap<Hook, String>,
}

impl Extras {
    /// What the layer writes, with `kept` for each field that it omits.
    pub fn of(layer: Layer, kept: Self) -> Self {
        let modes =
            |files: &BTreeMap<String, FileSpec>| files.iter().map(|(path, file)| (path.clone(), file.mode())).collect();
        // The kernel gives a value back with single spaces.
        let words =
            |(key, value): (&String, &String)| (key.clone(), Vec::from_iter(value.split_whitespace()).join(" "));
        Self {
            kubelet_args: layer.kubelet.args.clone().unwrap_or(kept.kubelet_args),
            containerd: layer.containerd.config.clone().unwrap_or(kept.containerd),
            runtimes: layer.containerd.runtimes.clone().unwrap_or(kept.runtimes),
            containerd_root: layer
                .containerd
                .root
                .as_ref()
                .map(|root| root.trim_end_matches('/').to_owned())
                .or(kept.containerd_root),
            files: layer.files.as_ref().map_or(kept.files, modes),
            sysctls: layer.sysctls.as_ref().map_or(kept.sysctls, |all| all.iter().map(words).collect()),
            kernel_modules: layer.kernel_modules.clone().map_or(kept.kernel_modules, BTreeSet::from_iter),
            hooks: layer.hooks.clone().unwrap_or(kept.hooks),
        }
    }

    /// A host that names its groups has what those and it write, and keeps nothing but its folder.
    pub fn of_host(spec: &Spec, host: &HostSpec, kept: Self) -> Self {
        match host.groups {
            None => Self::of(host.layer(), kept),
            Some(_) => {
                spec.layers_of(host).fold(kept.only_root(), |all, layer| all.under(&Self::of(layer, Self::default())))
            }
        }
    }

    #[must_use]
    pub fn only_root(&self) -> Self {
        Self { containerd_root: self.containerd_root.clone(), ..Self::default() }
    }

    #[must_use]
    pub fn under(mut self, top: &Self) -> Self {
        combine(&mut self.containerd, &top.containerd);
        let top = top.clone();
        self.kubelet_args.extend(top.kubelet_args);
        if top.runtimes.values().any(|own| own.default == Some(true)) {
            self.runtimes.values_mut().for_each(|own| own.default = None);
        }
        for (name, own) in top.runtimes {
            let below = self.runtimes.remove(&name).unwrap_or_default();
            self.runtimes.insert(
                name,
                RuntimeSpec {
                    r#type: own.r#type.or(below.r#type),
                    binary: own.binary.or(below.binary),
                    options: own.options.or(below.options),
                    default: own.default.or(below.default),
                },
            );
        }
        self.containerd_root = top.containerd_root.or(self.containerd_root);
        self.files.extend(top.files);
        self.sysctls.extend(top.sysctls);
        self.kernel_modules.extend(top.kernel_modules);
        self.hooks.extend(top.hooks);
        self
    }

    pub fn containerd_root(&self) -> &str {
        self.containerd_root.as_deref().unwrap_or(CONTAINERD_DIR)
    }

    /// An empty one takes away the hook of a layer below.
    pub fn hook(&self, hook: Hook) -> Option<&String> {
        self.hooks.get(&hook).filter(|text| !text.trim().is_empty())
    }

    /// TOML has no null in a list, and no number above 63 bits.
    pub fn fits_toml(&self) -> bool {
        let mut all = Value::Null;
        crate::base::json::merge_patch(&mut all, &self.containerd);
        toml::Table::try_from(json!({"config": all, "runtimes": self.runtimes})).is_ok()
    }

    /// Writes it as the cluster's, with files' paths and no text.
    pub fn write_in(&self, spec: &mut Spec) {
        let own = self.clone();
        let file = |(path, mode): (String, Option<u32>)| {
            (path, FileSpec { mode: mode.map(|mode| format!("{mode:04o}")), ..FileSpec::default() })
        };
        (spec.containerd.config, spec.containerd.runtimes) = (Some(own.containerd), Some(own.runtimes));
        (spec.containerd.root, spec.kubelet.args) = (own.containerd_root, Some(own.kubelet_args));
        (spec.files, spec.sysctls) = (Some(own.files.into_iter().map(file).collect()), Some(own.sysctls));
        (spec.kernel_modules, spec.hooks) = (Some(Vec::from_iter(own.kernel_modules)), Some(own.hooks));
    }
}

impl Settings {
    /// The cluster's, with the host's own on top.
    pub fn extras_for(&self, host: &Host) -> Extras {
        self.tuning.extras.clone().under(&host.extras)
    }
}
