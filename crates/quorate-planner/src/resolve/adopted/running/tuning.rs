//! Which flags and kubelet settings go into the cluster file: those that all hosts share, that Quorate would not set by
//! itself, and that the file can say.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Finding, Role, StaticPod};
use quorate_model::cluster::{Addresses, Cluster, Flags, Host, Overrides, Settings, Tuning};
use quorate_model::observed::redact::is_secret_flag;
use quorate_model::observed::{Manifest, Setting, Verdict};
use quorate_model::spec::{Loaded, Origins, Spec};
use serde_json::{Map, Value, json};

use super::{Evidence, features};
use crate::render;
use crate::render::adopted::inherit::OWN_FLAGS;
use crate::render::adopted::rendered_kubelet;
use crate::resolve::adopted::declared::PER_HOST;
use crate::resolve::validate;

const SECTIONS: [(StaticPod, &str); 3] = [
    (StaticPod::ApiServer, "apiServer"),
    (StaticPod::ControllerManager, "controllerManager"),
    (StaticPod::Scheduler, "scheduler"),
];
/// Other fields of the file stand for these.
const DERIVED_FLAGS: [&str; 3] = ["cluster-cidr", "service-cluster-ip-range", "node-cidr-mask-size"];
/// Parts of the names of etcd's flags that make up a member, and the flags that every tool sets for each release.
const MEMBERS_OWN: [&str; 10] =
    ["name", "url", "initial-", "-file", "-dir", "cert-auth", "proxy", "watch-progress", "feature-gates", "enable-v2"];
/// The variables that hold no secret, but for a password in a proxy's URL.
const PLAIN_VARIABLES: [&str; 7] =
    ["GODEBUG", "GOGC", "GOMAXPROCS", "GOMEMLIMIT", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];
/// The kubelet's fields that describe one host, or that kubeadm fills with empty values.
const KUBELETS_OWN: [&str; 14] = [
    "address",
    "apiVersion",
    "authentication",
    "authorization",
    "cgroupDriver",
    "clusterDomain",
    "containerRuntimeEndpoint",
    "healthzBindAddress",
    "kind",
    "logging",
    "providerID",
    "registerWithTaints",
    "resolvConf",
    "staticPodPath",
];

pub fn carried(evidence: &Evidence, settings: &Settings, report: &mut Vec<Setting>) -> Tuning {
    let mut tuning = features::carried(evidence, settings, report);
    let settings = Settings { tuning: tuning.clone(), ..settings.clone() };
    let Some((cluster, host)) = sample(evidence, &settings) else { return tuning };
    let mut judge = Judge { evidence, report };
    [tuning.api_server, tuning.controller_manager, tuning.scheduler] = SECTIONS.map(|(pod, section)| {
        let own = render::manifest(&cluster, &host, pod);
        let (own, mounts) =
            Manifest::parse(&own.path, &own.text).map(|own| (own.flags, own.volumes)).unwrap_or_default();
        let manifests: Vec<&Manifest> = evidence.manifests(pod).collect();
        let is_usual = |flag: &str, value: &str| {
            OWN_FLAGS.contains(&flag)
                || DERIVED_FLAGS.iter().any(|derived| flag.starts_with(derived))
                || own.get(flag).is_some_and(|own| own == value || own.starts_with('/'))
        };
        let is_repeated = |flag: &str| {
            let uses = |manifest: &Manifest| {
                manifest.command.iter().filter(|word| word.starts_with(&format!("--{flag}="))).count()
            };
            manifests.iter().any(|manifest| uses(manifest) > 1)
        };
        for volume in manifests.iter().flat_map(|manifest| &manifest.volumes) {
            if mounts.iter().all(|own| own.name != volume.name && own.host_path != volume.host_path) {
                judge.leave(format!("{section} volume {}", volume.name), &volume.host_path);
            }
        }
        let all: Vec<&Flags> = manifests.iter().map(|manifest| &manifest.flags).collect();
        Overrides { env: judge.variables(section, &manifests), ..judge.flags(section, &all, &is_usual, &is_repeated) }
    });

    let is_usual = |flag: &str, value: &str| {
        MEMBERS_OWN.iter().any(|part| flag.contains(part))
            || settings.tuning.etcd_limits.contains_key(flag)
            || (flag, value) == ("snapshot-count", "10000")
    };
    tuning.etcd = judge.flags("etcd", &etcd_flags(evidence), &is_usual, &|_| false);
    tuning.kubelet = judge.kubelet(&rendered_kubelet(&cluster, &host));
    tuning
}

/// Those of the recorded settings that some host still has, with the value that all have now.
pub fn surviving(evidence: &Evidence, recorded: &Tuning) -> Tuning {
    fn update(recorded: &mut BTreeMap<String, String>, hosts: usize, values: impl Fn(&str) -> Vec<String>) {
        recorded.retain(|key, kept| {
            let values = values(key);
            if let Some(shared) = agreed(values.iter().map(Some)) {
                kept.clone_from(shared);
            }
            hosts == 0 || !values.is_empty()
        });
    }
    let of_pod = |pod: StaticPod| {
        let (manifests, mut kept) = (Vec::from_iter(evidence.manifests(pod)), recorded.of(pod).clone());
        let plain = |value: &str| value.replace("$$", "$");
        let flag = |flag: &str| manifests.iter().filter_map(|own| Some(plain(own.flags.get(flag)?))).collect();
        let variable =
            |name: &str| manifests.iter().filter_map(|own| Some(plain(own.env.get(name)?.expose()))).collect();
        update(&mut kept.args, manifests.len(), flag);
        update(&mut kept.env, manifests.len(), variable);
        kept
    };
    let mut tuning = recorded.clone();
    [tuning.api_server, tuning.controller_manager, tuning.scheduler] = StaticPod::ALL.map(of_pod);
    let members = etcd_flags(evidence);
    let flag = |flag: &str| members.iter().filter_map(|flags| flags.get(flag).cloned()).collect();
    update(&mut tuning.etcd.args, members.len(), flag);
    // A field is kept as it was written, since the hosts have it merged with Quorate's own.
    let configs = kubelet_configs(evidence);
    tuning.kubelet.retain(|field, value| value.is_null() || configs.iter().any(|config| config.contains_key(field)));
    for (field, value) in tuning.kubelet.iter_mut().filter(|(_, value)| !value.is_object()) {
        if let Some(shared) = agreed(configs.iter().map(|config| config.get(field))) {
            value.clone_from(shared);
        }
    }
    tuning
}

pub fn etcd_flags<'a>(evidence: &Evidence<'a>) -> Vec<&'a Flags> {
    evidence.with_role(Role::Etcd).filter_map(|(_, found)| Some(&found.installation.etcd.as_ref()?.flags)).collect()
}

fn kubelet_configs<'a>(evidence: &Evidence<'a>) -> Vec<&'a Map<String, Value>> {
    evidence.nodes().filter_map(|(_, found)| Some(&found.installation.kubelet.as_ref()?.config)).collect()
}

pub fn agreed<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = values.next()??;
    values.all(|other| other.as_ref() == Some(&first)).then_some(first)
}

/// One of the control planes, as Quorate would render it.
fn sample(evidence: &Evidence, settings: &Settings) -> Option<(Cluster, Host)> {
    let (name, found) = evidence.with_role(Role::ControlPlane).next()?;
    let host = Host {
        extras: Default::default(),
        name: name.clone(),
        roles: found.roles.clone(),
        addresses: Addresses::plain(found.addresses?.advertise),
        sources: BTreeSet::new(),
        platform: found.platform.clone(),
        labels: BTreeMap::new(),
        taints: Vec::new(),
        kubelet: Map::new(),
        omitted: Default::default(),
        pod_link: None,
    };
    let hosts = [(name.clone(), host.clone())].into();
    Some((Cluster::plain(String::new(), settings.clone(), hosts), host))
}

struct Judge<'a> {
    evidence: &'a Evidence<'a>,
    report: &'a mut Vec<Setting>,
}

impl Judge<'_> {
    fn leave(&mut self, name: String, why: &str) {
        self.report.push(Setting { verdict: Verdict::LeftAlone, name, note: why.to_owned() });
    }

    fn carry(&mut self, name: String, note: String) {
        self.report.push(Setting { verdict: Verdict::Carried, name, note });
    }

    fn flags(
        &mut self,
        section: &str,
        all: &[&Flags],
        is_usual: &dyn Fn(&str, &str) -> bool,
        is_repeated: &dyn Fn(&str) -> bool,
    ) -> Overrides {
        let mut kept = Overrides::default();
        let unusual = all.iter().copied().flatten().filter(|(flag, value)| !is_usual(flag, value));
        for flag in unusual.map(|(flag, _)| flag).collect::<BTreeSet<_>>() {
            let name = format!("{section}.args.{flag}");
            let Some(value) = agreed(all.iter().map(|flags| flags.get(flag))) else {
                self.leave(name, "the hosts differ");
                continue;
            };
            let is_reserved = is_refused(json!({section: {"args": {flag: value}}}));
            if is_secret_flag(flag, value) {
                self.leave(name, "its value may be secret");
            } else if value.starts_with('/') {
                self.leave(name, "it names a path on the hosts");
            } else if is_repeated(flag) || value.contains('$') || self.evidence.is_a_host(value) || is_reserved {
                self.leave(name, "a cluster file cannot say it");
            } else {
                self.carry(name, value.clone());
                kept.args.insert(flag.clone(), value.clone());
            }
        }
        kept
    }

    fn variables(&mut self, section: &str, manifests: &[&Manifest]) -> BTreeMap<String, String> {
        let mut kept = BTreeMap::new();
        for variable in manifests.iter().flat_map(|manifest| manifest.env.keys()).collect::<BTreeSet<_>>() {
            let (name, is_plain) =
                (format!("{section}.env.{variable}"), PLAIN_VARIABLES.contains(&variable.to_uppercase().as_str()));
            match agreed(manifests.iter().map(|manifest| Some(manifest.env.get(variable)?.expose()))) {
                None => self.leave(name, "the hosts differ"),
                Some(value) if is_plain && !value.contains(['@', '$']) => {
                    self.carry(name, value.to_owned());
                    kept.insert(variable.clone(), value.to_owned());
                }
                Some(_) => self.leave(name, "its value may be secret"),
            }
        }
        kept
    }

    fn kubelet(&mut self, own: &Value) -> Map<String, Value> {
        let (configs, mut kept) = (kubelet_configs(self.evidence), Map::new());
        let unusual = configs.iter().copied().flatten();
        let unusual = unusual.filter(|(field, value)| {
            !KUBELETS_OWN.contains(&field.as_str()) && !is_unset(value) && own[field.as_str()] != **value
        });
        for field in unusual.map(|(field, _)| field).collect::<BTreeSet<_>>() {
            let name = format!("kubelet.config.{field}");
            let values = || configs.iter().filter_map(|config| config.get(field));
            match agreed(configs.iter().map(|config| config.get(field))) {
                _ if values().any(|value| value.as_str().is_some_and(|text| text.starts_with('/'))) => {
                    self.leave(name, "it names a path on the hosts");
                }
                _ if values().any(|value| is_refused(json!({"kubelet": {"config": {field: value}}}))) => {
                    self.leave(name, "a cluster file cannot say it by itself");
                }
                None => self.carry(format!("{PER_HOST}{field}"), "each host's own".to_owned()),
                Some(value) => {
                    self.carry(name, value.to_string());
                    kept.insert(field.clone(), value.clone());
                }
            }
        }
        kept
    }
}

pub fn is_unset(value: &Value) -> bool {
    value.is_null() || [json!("0s"), json!(""), json!({}), json!([])].contains(value)
}

/// Whether a file with only these fields has an error that one without them has not.
pub fn is_refused(fields: Value) -> bool {
    let errors = |spec: Spec| {
        let findings = validate::spec_findings(&Loaded { spec, origins: Origins::default() });
        findings.into_iter().filter(Finding::is_error).count()
    };
    serde_json::from_value(fields).map_or(true, |spec| errors(spec) > errors(Spec::default()))
}
