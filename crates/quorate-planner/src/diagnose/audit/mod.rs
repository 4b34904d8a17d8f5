//! Judges a host by the CIS Kubernetes Benchmark's items on the control plane, etcd and nodes.

mod items;

use std::collections::BTreeSet;

use quorate_model::base::layout::{KUBERNETES_DIR, PKI_DIR};
use quorate_model::base::{NodeName, StaticPod};
use quorate_model::cluster::ENCRYPTION_FLAG;
use quorate_model::observed::installation::Installation;
use quorate_model::rpc::{Permissions, ReadPermissions};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

pub const BENCHMARK: &str = "CIS Kubernetes Benchmark 1.12";
const AUTHORISERS: &str = "authorization-mode";
const CNI_STATE: &str = "/var/lib/cni/networks";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Grade {
    Fail,
    Pass,
    NotApplicable,
}

/// One item on one host.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct Verdict {
    pub item: &'static str,
    pub title: &'static str,
    pub host: NodeName,
    pub result: Grade,
    pub evidence: String,
    pub fix: Option<String>,
    /// Why a hardened cluster fails it too.
    pub left: Option<&'static str>,
}

#[derive(Clone, Copy)]
enum Part {
    Pod(StaticPod),
    Etcd,
}

#[derive(Clone, Copy)]
enum Files {
    Manifest(Part),
    EtcdData,
    Kubeconfigs(&'static [&'static str]),
    Pki(&'static str),
    CniState,
    KubeletUnit,
    KubeletKubeconfig,
    KubeletCa,
    KubeletConfig,
    None,
}

#[derive(Clone, Copy)]
enum Wanted {
    Set,
    Unset,
    Is(&'static str),
    /// Also by being unset.
    Usually(&'static str),
    IsNot(&'static str),
    Has(&'static str),
    Lacks(&'static str),
    AtLeast(i64),
    StrongCiphers,
}

#[derive(Clone, Copy)]
enum Test {
    Mode(Files, u32),
    Owner(Files, &'static str),
    Flags(Part, &'static [&'static str], Wanted),
    /// A flag, else the field that it overrides.
    Kubelet(&'static str, &'static str, Wanted),
    Provider,
    OwnEtcdCa,
    ProxyMetrics,
    /// No program can judge it.
    ByHand,
}

struct Item {
    number: &'static str,
    title: &'static str,
    test: Test,
    left: Option<&'static str>,
}

/// What is known of a host.
pub struct Audited<'a> {
    pub name: &'a NodeName,
    pub installation: &'a Installation,
    pub permissions: &'a Permissions,
    /// kube-proxy's configuration, if the API has one.
    pub kube_proxy: Option<&'a Value>,
}

impl Wanted {
    fn holds(self, value: Option<&str>) -> bool {
        let has = |name: &str| value.is_some_and(|list| list.split(',').any(|own| own.trim() == name));
        let is_strong = |name: &str| {
            name.starts_with("TLS_AES_")
                || name.contains("CHACHA20")
                || name.contains("_ECDHE_") && name.contains("_GCM_")
        };
        match self {
            Self::Set => value.is_some_and(|value| !value.is_empty()),
            Self::Unset => value.is_none(),
            Self::Is(wanted) => value == Some(wanted),
            Self::Usually(wanted) => value.is_none_or(|value| value == wanted),
            Self::IsNot(unwanted) => value != Some(unwanted),
            Self::Has(name) => has(name),
            Self::Lacks(name) => !has(name),
            Self::AtLeast(least) => value.and_then(|value| value.parse().ok()).is_some_and(|value: i64| value >= least),
            Self::StrongCiphers => value.is_some_and(|list| list.split(',').all(is_strong)),
        }
    }

    fn fix(self, setting: &str) -> String {
        match self {
            Self::Set => format!("set {setting}"),
            Self::Unset | Self::IsNot(_) => format!("remove {setting}"),
            Self::Is(wanted) | Self::Usually(wanted) => format!("set {setting} to {wanted}"),
            Self::Has(name) => format!("add {name} to {setting}"),
            Self::Lacks(name) => format!("take {name} out of {setting}"),
            Self::AtLeast(least) => format!("set {setting} to {least} or more"),
            Self::StrongCiphers => format!("list only ECDHE suites with GCM or ChaCha20 in {setting}"),
        }
    }
}

fn pki_dir(installation: &Installation) -> &str {
    installation.pki_dir.as_deref().unwrap_or(PKI_DIR)
}

impl Files {
    /// Those that are known by name. The others are all that lies in a folder.
    fn named(self, installation: &Installation) -> Vec<String> {
        let kubelet = installation.kubelet.as_ref();
        let one = match self {
            Self::Manifest(Part::Pod(pod)) => installation.control_plane.get(&pod).map(|own| own.path.clone()),
            Self::Manifest(Part::Etcd) => {
                installation.etcd.as_ref().and_then(|member| Some(member.manifest()?.path.clone()))
            }
            Self::EtcdData => installation.etcd.as_ref().map(|member| member.data_dir.clone()),
            Self::Kubeconfigs(names) => return names.iter().map(|name| format!("{KUBERNETES_DIR}/{name}")).collect(),
            Self::KubeletUnit => {
                return kubelet
                    .into_iter()
                    .flat_map(|own| own.drop_ins.iter().chain([&own.unit_path]))
                    .cloned()
                    .collect();
            }
            Self::KubeletKubeconfig => kubelet.and_then(|own| own.kubeconfig_path.clone()),
            Self::KubeletCa => kubelet
                .and_then(|own| own.setting("client-ca-file", "/authentication/x509/clientCAFile"))
                .map(str::to_owned),
            Self::KubeletConfig => kubelet.and_then(|own| own.config_path.clone()),
            Self::Pki(_) | Self::CniState | Self::None => None,
        };
        Vec::from_iter(one)
    }
}

/// What must be read on a host beside its installation.
pub fn request(installation: &Installation) -> ReadPermissions {
    let named = |item: &Item| match item.test {
        Test::Mode(files, _) | Test::Owner(files, _) => files.named(installation),
        _ => Vec::new(),
    };
    ReadPermissions {
        paths: items::ALL.iter().flat_map(named).collect(),
        trees: [pki_dir(installation), CNI_STATE].map(str::to_owned).into(),
        encryption_config: installation.api_server().and_then(|own| own.file(ENCRYPTION_FLAG)),
    }
}

/// Whether it holds, the evidence, and the fix.
type Judgement = (bool, String, String);

impl Audited<'_> {
    /// The items of the parts that the host runs.
    pub fn verdicts(&self) -> Vec<Verdict> {
        let own = self.installation;
        let applies = |item: &&Item| match (item.test, &item.number[..1]) {
            (
                Test::Mode(Files::EtcdData | Files::Manifest(Part::Etcd), _)
                | Test::Owner(Files::EtcdData | Files::Manifest(Part::Etcd), _),
                _,
            )
            | (_, "2") => own.etcd.is_some(),
            (_, "4") => own.kubelet.is_some(),
            _ => own.api_server().is_some(),
        };
        let verdict = |item: &Item| {
            let (result, evidence, fix) = match self.judge(item.test) {
                Some((true, evidence, _)) => (Grade::Pass, evidence, None),
                Some((false, evidence, fix)) => (Grade::Fail, evidence, Some(fix)),
                None if matches!(item.test, Test::ByHand | Test::Flags(_, [AUTHORISERS], _)) => {
                    (Grade::NotApplicable, "only a person can judge it".to_owned(), None)
                }
                None => (Grade::NotApplicable, "the host has no such file or part".to_owned(), None),
            };
            Verdict {
                item: item.number,
                title: item.title,
                host: self.name.clone(),
                result,
                evidence,
                left: item.left.filter(|_| fix.is_some()),
                fix,
            }
        };
        items::ALL.iter().filter(applies).map(verdict).collect()
    }

    fn files(&self, files: Files, is_good: impl Fn(&(u32, String)) -> bool, fix: String) -> Option<Judgement> {
        let named = BTreeSet::from_iter(files.named(self.installation));
        let is_meant = |path: &str, mode: u32| match files {
            Files::Pki(end) => path.starts_with(pki_dir(self.installation)) && path.ends_with(end),
            // Its folders are no files.
            Files::CniState => path.starts_with(CNI_STATE) && mode & 0o100 == 0,
            _ => named.contains(path),
        };
        let all = Vec::from_iter(self.permissions.files.iter().filter(|(path, (mode, _))| is_meant(path, *mode)));
        let (path, own) = all.iter().find(|(_, own)| !is_good(own)).or(all.first())?;
        Some((
            is_good(own),
            format!("{path} has mode {:o}, and belongs to {}", own.0, own.1),
            format!("run `{fix} {path}`"),
        ))
    }

    fn judge(&self, test: Test) -> Option<Judgement> {
        let installation = self.installation;
        let shown = |setting: &str, value: Option<&str>| {
            value.map_or(format!("{setting} is not set"), |value| format!("{setting} is {value}"))
        };
        match test {
            Test::Mode(files, widest) => {
                self.files(files, |(mode, _)| mode & !widest == 0, format!("chmod {widest:o}"))
            }
            Test::Owner(files, wanted) => self.files(files, |(_, owner)| owner == wanted, format!("chown {wanted}")),
            Test::Flags(part, names, wanted) => {
                let (flags, program) = match part {
                    Part::Pod(pod) => (&installation.control_plane.get(&pod)?.flags, pod.name()),
                    Part::Etcd => (&installation.etcd.as_ref()?.flags, "etcd"),
                };
                if names == [AUTHORISERS] && flags.contains_key("authorization-config") {
                    return None;
                }
                let unset = |name: &str| (name == AUTHORISERS).then_some("AlwaysAllow");
                let value = |name: &str| flags.get(name).map(String::as_str).or(unset(name));
                let name = names.iter().find(|name| !wanted.holds(value(name))).or(names.first())?;
                Some((
                    wanted.holds(value(name)),
                    shown(&format!("--{name}"), value(name)),
                    wanted.fix(&format!("--{name} of {program}")),
                ))
            }
            Test::Kubelet(flag, pointer, wanted) => {
                let kubelet = installation.kubelet.as_ref()?;
                let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                let field = Value::Object(kubelet.config.clone()).pointer(pointer).map(|field| match field {
                    Value::Array(items) => Vec::from_iter(items.iter().map(text)).join(","),
                    other => text(other),
                });
                let (setting, value) = match kubelet.flags.get(flag) {
                    None if !pointer.is_empty() => (pointer[1..].replace('/', "."), field),
                    value => (format!("--{flag}"), value.cloned()),
                };
                Some((
                    wanted.holds(value.as_deref()),
                    shown(&setting, value.as_deref()),
                    wanted.fix(&format!("the kubelet's {setting}")),
                ))
            }
            Test::Provider => {
                let provider = self.permissions.encryption_provider.as_deref();
                let is_good = matches!(provider, Some("aescbc" | "kms" | "secretbox"));
                Some((
                    is_good,
                    shown("the provider for Secrets", provider),
                    "put kms or secretbox first, and rewrite every Secret".to_owned(),
                ))
            }
            Test::OwnEtcdCa => {
                let ca = installation.etcd.as_ref()?.ca.as_deref();
                let is_own = ca.is_some_and(|ca| {
                    ![PKI_DIR, pki_dir(installation)].iter().any(|folder| ca == format!("{folder}/ca.crt"))
                });
                Some((is_own, shown("--trusted-ca-file", ca), "give etcd a CA of its own".to_owned()))
            }
            Test::ProxyMetrics => {
                let address = self.kube_proxy?["metricsBindAddress"].as_str().filter(|address| !address.is_empty());
                let is_local =
                    address.is_none_or(|address| address.starts_with("127.") || address.starts_with("[::1]"));
                Some((
                    is_local,
                    shown("metricsBindAddress", address),
                    "set kube-proxy's metricsBindAddress to 127.0.0.1:10249".to_owned(),
                ))
            }
            Test::ByHand => None,
        }
    }
}
