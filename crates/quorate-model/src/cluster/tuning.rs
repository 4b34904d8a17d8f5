//! What the user lays over Quorate's own flags and configuration, for the cluster and for each host.

use super::Extras;
use crate::spec::PodSecurity;
use crate::spec::VolumeSpec;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::base::{ETCD_DATA_DIR, StaticPod};
use crate::cluster::{Audit, Declared, Oidc, variable_for};
use crate::spec::{Component, Etcd, HostSpec, SecuritySpec, Spec};

type Texts = BTreeMap<String, String>;

pub const QUOTA_FLAG: &str = "quota-backend-bytes";
const DEFAULT_QUOTA: u64 = 2 << 30;
/// Fields of the `etcd` section, each with the flag that it stands for and the value that etcd has without it.
pub const ETCD_LIMITS: [(&str, &str, u64); 3] = [
    ("quota", QUOTA_FLAG, DEFAULT_QUOTA),
    ("heartbeatInterval", "heartbeat-interval", 100),
    ("electionTimeout", "election-timeout", 1000),
];

/// In bytes, for this value of etcd's flag.
pub fn etcd_quota(flag: Option<impl AsRef<str>>) -> u64 {
    flag.and_then(|bytes| bytes.as_ref().parse().ok()).filter(|bytes| *bytes > 0).unwrap_or(DEFAULT_QUOTA)
}

/// What another tool has given the control plane, and no setting says. It is not stored, and makes no two settings differ.
#[derive(Clone, Debug, Default)]
pub struct Theirs {
    /// The API servers have an encryption configuration of their own.
    pub encrypts: bool,
    /// The paths that each pod has mounted on every host.
    pub mounts: BTreeMap<StaticPod, BTreeSet<String>>,
}

impl PartialEq for Theirs {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// `None` for the usual folder, so that naming it changes no record.
pub fn etcd_data_dir(spec: &Etcd) -> Option<String> {
    spec.data_dir
        .as_deref()
        .map(|folder| folder.trim_end_matches('/').to_owned())
        .filter(|folder| folder != ETCD_DATA_DIR)
}

/// `whole` is `written` with what it omits filled in.
pub fn resolve(written: &Spec, whole: &Spec, running: Option<&Tuning>) -> Tuning {
    let Etcd { args, env, files, files_from, .. } = whole.etcd.clone();
    let SecuritySpec { audit, oidc, .. } = &whole.security;
    let mut tuning = Tuning {
        api_server: overrides(&whole.api_server),
        controller_manager: overrides(&whole.controller_manager),
        scheduler: overrides(&whole.scheduler),
        etcd: overrides(&Component { args, env, files, files_from, volumes: None }),
        etcd_limits: etcd_limits(&whole.etcd).map(|(flag, value)| (flag.to_owned(), value)).collect(),
        kubelet: whole.kubelet.config.clone().unwrap_or_default(),
        kube_proxy: whole.kube_proxy.config.clone().unwrap_or_default(),
        dns_upstreams: whole.dns.upstreams.clone(),
        search_domains: whole
            .dns
            .search_domains
            .iter()
            .flatten()
            .map(|domain| super::settings::canonical_name(domain))
            .collect(),
        extras: Extras::of(whole.layer(), Extras::default()),
        hardened: whole.security.hardened.unwrap_or_default(),
        pod_security: whole.security.pod_security.unwrap_or_default(),
        audit: audit.as_ref().and_then(|audit| Audit::of(audit, running.and_then(|own| own.audit.as_ref()))),
        oidc: oidc.as_ref().and_then(|oidc| Oidc::of(oidc, running.and_then(|own| own.oidc.as_ref()))),
    };
    // A flag wins over a field; but one that is only kept from an earlier run gives way to a field that is written.
    for (flag, _) in etcd_limits(&written.etcd) {
        if written.etcd.args.is_none() {
            tuning.etcd.args.remove(flag);
        }
        if written.etcd.env.is_none() {
            tuning.etcd.env.remove(&variable_for(flag));
        }
    }
    if written.api_server.args.is_none() {
        let audit = tuning.audit.iter().filter(|_| written.security.audit.is_some()).flat_map(Audit::flags);
        let oidc = tuning.oidc.iter().filter(|_| written.security.oidc.is_some()).flat_map(Oidc::flags);
        for (flag, _) in audit.chain(oidc) {
            tuning.api_server.args.remove(flag);
        }
    }
    tuning
}

fn overrides(spec: &Component) -> Overrides {
    let files = [&spec.files, &spec.files_from].into_iter().flatten().flat_map(Texts::keys).cloned().collect();
    Overrides {
        args: spec.args.clone().unwrap_or_default(),
        env: spec.env.clone().unwrap_or_default(),
        files,
        volumes: spec.volumes.clone().unwrap_or_default(),
    }
}

/// The flags that etcd's written fields stand for.
fn etcd_limits(written: &Etcd) -> impl Iterator<Item = (&'static str, String)> {
    let fields = serde_json::json!(written);
    ETCD_LIMITS.into_iter().filter_map(move |(field, flag, _)| {
        let value = fields[field].as_u64().or_else(|| bytes(fields[field].as_str()?))?;
        Some((flag, value.to_string()))
    })
}

/// The value of one of [`ETCD_LIMITS`], as the file has it.
pub fn written_limit(flag: &str, value: u64) -> Value {
    if flag == QUOTA_FLAG { size(value).into() } else { value.into() }
}

/// The shortest text of which [`bytes`] makes this number.
pub fn size(bytes: u64) -> String {
    let unit = [("Gi", 1 << 30), ("Mi", 1 << 20)].into_iter().find(|(_, unit)| bytes.is_multiple_of(*unit));
    unit.map_or_else(|| bytes.to_string(), |(name, unit)| format!("{}{name}", bytes / unit))
}

/// A size as Kubernetes writes it, such as `8Gi`, or a number of bytes.
pub fn bytes(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let unit: u64 = match unit.trim_start().trim_end_matches('B') {
        "" => 1,
        "M" => 1_000_000,
        "Mi" => 1 << 20,
        "G" => 1_000_000_000,
        "Gi" => 1 << 30,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(unit)
}

/// A host's labels, taints and kubelet settings: its groups' in their order, then its own.
pub fn declared(spec: &Spec, host: &HostSpec, kept: Declared) -> Declared {
    let own = (&host.labels, &host.taints, &host.kubelet.config);
    let Some(groups) = &host.groups else {
        return Declared {
            labels: own.0.clone().unwrap_or(kept.labels),
            taints: own.1.clone().unwrap_or(kept.taints),
            kubelet: own.2.clone().unwrap_or(kept.kubelet),
        };
    };
    let groups = groups.iter().filter_map(|name| spec.groups.get(name));
    let mut all = Declared::default();
    for (labels, taints, kubelet) in groups.map(|it| (&it.labels, &it.taints, &it.kubelet.config)).chain([own]) {
        all.labels.extend(labels.clone().unwrap_or_default());
        for taint in taints.iter().flatten() {
            all.taints.retain(|earlier| (&earlier.key, earlier.effect) != (&taint.key, taint.effect));
            all.taints.push(taint.clone());
        }
        kubelet.iter().for_each(|patch| combine(&mut all.kubelet, patch));
    }
    all
}

/// Makes one patch of two. A `null` stays, to remove what lies below both.
pub fn combine(patch: &mut Map<String, Value>, later: &Map<String, Value>) {
    for (key, value) in later {
        match (patch.get_mut(key), value) {
            (Some(Value::Object(earlier)), Value::Object(inner)) => combine(earlier, inner),
            _ => drop(patch.insert(key.clone(), value.clone())),
        }
    }
}

/// Flags without their dashes. Of a repeated flag, the last counts.
pub type Flags = BTreeMap<String, String>;

/// What the user lays over Quorate's own flags and configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tuning {
    pub api_server: Overrides,
    pub controller_manager: Overrides,
    pub scheduler: Overrides,
    pub etcd: Overrides,
    pub kubelet: serde_json::Map<String, serde_json::Value>,
    /// The flags that etcd's quota and timeouts stand for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub etcd_limits: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
    pub kube_proxy: serde_json::Map<String, serde_json::Value>,
    /// `None` leaves them to whoever edits the Corefile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_upstreams: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<Audit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oidc: Option<Oidc>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hardened: bool,
    #[serde(default, skip_serializing_if = "crate::base::is_default")]
    pub pod_security: PodSecurity,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub search_domains: Vec<String>,
    #[serde(default, skip_serializing_if = "crate::base::is_default")]
    pub extras: Extras,
}

impl Tuning {
    /// The `etcd` section with only its limits.
    pub fn etcd_fields(&self) -> Value {
        let written = |flag| Some(written_limit(flag, self.etcd_limits.get(flag)?.parse().ok()?));
        Value::from_iter(ETCD_LIMITS.map(|(field, flag, _)| (field, written(flag))))
    }

    /// What the file gives one of etcd's flags: as a flag, else as a variable, else as a field.
    pub fn etcd_flag(&self, flag: &str) -> Option<&String> {
        self.etcd.args.get(flag).or_else(|| self.etcd.env.get(&variable_for(flag))).or(self.etcd_limits.get(flag))
    }

    /// What no component can fail with, and a founding that is resumed must not lose.
    pub fn at_founding(&self) -> Self {
        let audit = self.audit.as_ref().filter(|_| self.hardened).map(|_| Audit::default());
        Self {
            hardened: self.hardened,
            pod_security: self.pod_security,
            audit,
            extras: self.extras.only_root(),
            ..Self::default()
        }
    }

    pub fn of(&self, pod: StaticPod) -> &Overrides {
        match pod {
            StaticPod::ApiServer => &self.api_server,
            StaticPod::ControllerManager => &self.controller_manager,
            StaticPod::Scheduler => &self.scheduler,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    /// Flags without their dashes.
    pub args: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// The paths of its files. Their text is in [`Secrets`](super::Secrets).
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub files: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeSpec>,
}
