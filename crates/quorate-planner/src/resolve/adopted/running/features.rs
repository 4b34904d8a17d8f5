//! The settings that have fields of their own: the audit log, OIDC, etcd's limits, kube-proxy and DNS upstreams.

use std::collections::BTreeSet;

use quorate_model::base::{StaticPod, list};
use quorate_model::cluster::tuning::written_limit;
use quorate_model::cluster::{Audit, ENCRYPTION_FLAG, ETCD_LIMITS, Flags, Oidc, Settings, Theirs, Tuning};
use quorate_model::observed::{Setting, Verdict};
use serde_json::{Map, Value, json};

use super::Evidence;
use super::tuning::{agreed, etcd_flags, is_refused};
use crate::render;
use crate::render::adopted::objects;
use crate::render::adopted::objects::{COREFILE, KUBE_PROXY_CONFIG};
use crate::render::encryption::Phase;

/// kube-proxy's fields that other settings stand for, or that describe its pod.
const PROXYS_OWN: [&str; 7] =
    ["apiVersion", "bindAddress", "clusterCIDR", "hostnameOverride", "kind", "logging", "mode"];

pub fn carried(evidence: &Evidence, settings: &Settings, report: &mut Vec<Setting>) -> Tuning {
    let mut add = |verdict, name: &str, note: String| report.push(Setting { verdict, name: name.to_owned(), note });
    // In a manifest, `$` may stand for a variable.
    let is_plain = |flags: Vec<String>| flags.iter().all(|value| !value.contains('$'));
    let mut tuning = Tuning {
        audit: agreed(on_servers(evidence, Audit::read)).filter(|own| is_plain(own.flags().into_values().collect())),
        oidc: agreed(on_servers(evidence, Oidc::read)).filter(|own| is_plain(own.flags().into_values().collect())),
        kube_proxy: proxy_config(evidence).map(|config| without_defaults(&config)).unwrap_or_default(),
        dns_upstreams: upstreams(evidence).filter(|servers| !servers.is_empty()),
        ..Tuning::default()
    };
    tuning.kube_proxy.retain(|field, _| !PROXYS_OWN.contains(&field.as_str()));
    for (field, value) in &tuning.kube_proxy {
        add(Verdict::Carried, &format!("kubeProxy.config.{field}"), value.to_string());
    }
    if let Some(servers) = &tuning.dns_upstreams {
        add(Verdict::Carried, "dns.upstreams", list(servers));
    }
    if let Some(audit) = &tuning.audit {
        add(Verdict::Carried, "security.audit", format!("to {}", audit.log_path()));
        add(Verdict::LeftAlone, "security.audit.policy", format!("{}, until you write one", audit.policy_path()));
    }
    if let Some(oidc) = &tuning.oidc {
        add(Verdict::Carried, "security.oidc", oidc.issuer_url.clone());
        if let Some(path) = &oidc.their_ca {
            add(Verdict::LeftAlone, "security.oidc.ca", format!("{path}, until you write one"));
        }
    }
    if evidence.flag(StaticPod::ApiServer, ENCRYPTION_FLAG).is_none() {
        add(Verdict::Carried, "security.encryptSecrets", "false".to_owned());
    }
    add(Verdict::LeftAlone, "security.authorities", "the CAs on the hosts go on signing".to_owned());

    let members = etcd_flags(evidence);
    for (field, flag, _) in ETCD_LIMITS {
        let Some(value) = agreed(members.iter().map(|flags| flags.get(flag)?.parse::<u64>().ok())) else { continue };
        let written = written_limit(flag, value);
        if !is_refused(json!({"etcd": {field: written}})) {
            add(Verdict::Carried, &format!("etcd.{field}"), written.to_string().replace('"', ""));
            tuning.etcd_limits.insert(flag.to_owned(), value.to_string());
        }
    }
    if let Some(folder) = settings.etcd_data_dir.as_ref().filter(|it| !is_refused(json!({"etcd": {"dataDir": it}}))) {
        add(Verdict::Carried, "etcd.dataDir", folder.clone());
    }
    tuning
}

/// Brings the recorded settings in line with what all hosts have now, as another tool may have changed them.
pub fn follow(evidence: &Evidence, tuning: &mut Tuning) {
    fn now<T: PartialEq>(recorded: Option<T>, seen: Vec<Option<T>>, is_same: impl Fn(&T, &T) -> bool) -> Option<T> {
        let recorded = recorded?;
        match agreed(seen.into_iter().map(Some)) {
            Some(shared) if shared.as_ref().is_none_or(|shared| !is_same(shared, &recorded)) => shared,
            _ => Some(recorded),
        }
    }
    // The user's flags lie over these, and would hide what the fields say.
    let is_covered = |prefix: &str| tuning.api_server.args.keys().any(|flag| flag.starts_with(prefix));
    if !is_covered("audit-") {
        let seen = on_servers(evidence, Audit::read).collect();
        tuning.audit = now(tuning.audit.take(), seen, |one, other| one.flags() == other.flags());
    }
    if !is_covered("oidc-") {
        let seen = on_servers(evidence, Oidc::read).collect();
        tuning.oidc = now(tuning.oidc.take(), seen, |one, other| one.flags() == other.flags());
    }
    let members = etcd_flags(evidence);
    for (flag, value) in std::mem::take(&mut tuning.etcd_limits) {
        let is_covered = tuning.etcd_flag(&flag).is_some();
        let seen = members.iter().filter(|_| !is_covered).map(|flags| flags.get(&flag).cloned()).collect();
        tuning.etcd_limits.extend(now(Some(value), seen, String::eq).map(|value| (flag, value)));
    }
    if let Some(live) = proxy_config(evidence) {
        follow_fields(&mut tuning.kube_proxy, &live);
    }
    if tuning.dns_upstreams.is_some() && evidence.object(COREFILE).is_some() {
        tuning.dns_upstreams = upstreams(evidence);
    }
}

fn follow_fields(recorded: &mut Map<String, Value>, live: &Map<String, Value>) {
    recorded.retain(|field, value| value.is_null() || live.contains_key(field));
    for (field, value) in recorded {
        match (value, live.get(field)) {
            (Value::Object(inner), Some(Value::Object(live))) => follow_fields(inner, live),
            (value, Some(live)) => value.clone_from(live),
            _ => {}
        }
    }
}

/// What the control planes have beside `settings`.
pub fn theirs(evidence: &Evidence, settings: &Settings) -> Theirs {
    let is_ours = settings.security.encrypt_secrets || settings.tuning.api_server.args.contains_key(ENCRYPTION_FLAG);
    let configs = on_servers(evidence, |flags| flags.get(ENCRYPTION_FLAG).cloned());
    let mounts = |pod: StaticPod| {
        let of_host = evidence.manifests(pod).map(|manifest| {
            let theirs = manifest.volumes.iter().filter(|volume| !render::is_own_volume(&volume.name));
            theirs.map(|volume| volume.mount_path.trim_end_matches('/').to_owned()).collect::<BTreeSet<String>>()
        });
        (pod, of_host.reduce(|one, other| &one & &other).unwrap_or_default())
    };
    Theirs {
        encrypts: !is_ours && configs.map(Phase::with).any(|phase| phase == Phase::Theirs),
        mounts: StaticPod::ALL.map(mounts).into(),
    }
}

fn on_servers<T>(evidence: &Evidence, read: impl Fn(&Flags) -> Option<T>) -> impl Iterator<Item = Option<T>> {
    let plain = |flags: &Flags| flags.iter().map(|(flag, value)| (flag.clone(), value.replace("$$", "$"))).collect();
    evidence.manifests(StaticPod::ApiServer).map(move |manifest| read(&plain(&manifest.flags)))
}

fn proxy_config(evidence: &Evidence) -> Option<Map<String, Value>> {
    objects::document(evidence.objects, KUBE_PROXY_CONFIG, "config.conf").as_object().cloned()
}

/// kubeadm writes out every field, and the zero value in those that nobody has set.
fn without_defaults(config: &Map<String, Value>) -> Map<String, Value> {
    let zeros = [Value::Null, json!(""), json!("0s"), json!(0), json!(false), json!([]), json!({})];
    let set = |(field, value): (&String, &Value)| {
        let value = value.as_object().map_or_else(|| value.clone(), |inner| without_defaults(inner).into());
        (field != "kubeconfig" && !zeros.contains(&value)).then(|| (field.clone(), value))
    };
    config.iter().filter_map(set).collect()
}

/// `None` if `dns.upstreams` cannot say them.
fn upstreams(evidence: &Evidence) -> Option<Vec<String>> {
    let servers = render::upstreams_in(evidence.object(COREFILE)?["data"]["Corefile"].as_str()?)?;
    (!is_refused(json!({"dns": {"upstreams": servers}}))).then_some(servers)
}
