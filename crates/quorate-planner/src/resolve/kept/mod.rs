//! Names what the file once gave and now leaves out. It runs on, which whoever deleted the lines may not expect.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, Secret, list};
use quorate_model::cluster::addons::Builtin;
use quorate_model::cluster::{Cluster, ETCD_LIMITS, Given, Package, Secrets, Settings, addons, settings, tuning};
use quorate_model::observed::Observed;
use quorate_model::spec::{Origins, Spec, inline, omitted};
use quorate_model::stored::Schedule;
use serde_json::{Value, json};

/// Chosen once, or moving only forwards: leaving one out is the usual way to write "as it is".
const LASTING: [&str; 11] = [
    "containerd.root",
    "dns.domain",
    "etcd.dataDir",
    "endpoint.host",
    "endpoint.port",
    "network.kubeProxy",
    "network.nodePrefix",
    "network.plugin",
    "network.pods",
    "network.secondary",
    "network.services",
];
/// These may differ from a new cluster's though no file gave them.
const UNWRITTEN: [&str; 6] = [
    "certificates.autoRenew",
    "network.strictArp",
    "security.encryptSecrets",
    "security.hardened",
    "security.kubeletCertificates",
    "security.podSecurity",
];

/// A field that runs on, and the value that ends it.
#[derive(Debug, PartialEq)]
pub struct Kept {
    pub path: Vec<String>,
    pub removal: Value,
}

impl Kept {
    fn new(path: &[&str], removal: Value) -> Self {
        Self { path: path.iter().map(|name| (*name).to_owned()).collect(), removal }
    }

    fn field(&self) -> String {
        self.path.join(".")
    }

    /// As in `scheduler: {args: {}}`.
    fn line(&self) -> String {
        let whole = inline(&self.path.iter().rev().fold(self.removal.clone(), |value, name| json!({name: value})));
        whole[1..whole.len() - 1].to_owned()
    }
}

/// What stands for "not set" in a field that a new cluster does not have. The others take `""`.
fn unset(field: &str) -> Value {
    if let Some((_, flag, usual)) = ETCD_LIMITS.iter().find(|(name, ..)| field.strip_prefix("etcd.") == Some(name)) {
        return tuning::written_limit(flag, *usual);
    }
    match field {
        "backups" | "backups.s3" | "security.audit" | "security.oidc" => json!({"enabled": false}),
        "dns.upstreams" | "proxy.noProxy" => json!([]),
        "endpoint.virtualIp" => json!({"provider": "none"}),
        "endpoint.virtualIp.kubeVip.bgp" => json!({"peers": []}),
        "hostPolicy.firewall" => json!("report"),
        "hostPolicy.forwarding" => json!("pods"),
        "hostPolicy.networkManager" | "hostPolicy.selinux" | "hostPolicy.swap" => json!("keep"),
        _ => json!(""),
    }
}

/// The omitted fields in which `settings` are not those of a cluster that is built from `written` alone.
pub fn differing(written: &Spec, settings: &Settings, secrets: &Secrets) -> Vec<Kept> {
    let (mut kept, mut fresh) = (settings.as_spec(), settings::resolve(written, None).as_spec());
    let schedule = secrets.schedule();
    kept.backups = schedule.as_ref().map(Schedule::as_spec);
    let anew = |backups| Schedule::new(backups, Some(Secret::new("")), Secret::new("")).as_spec();
    let usual = settings.tuning.hardened.then(Default::default);
    fresh.backups = written.backups.as_ref().or(usual.as_ref()).map(anew);
    let (written, kept) = (json!(written.only_settings()), json!(kept));
    let named = |(path, fresh): (Vec<String>, Value)| {
        let field = path.join(".");
        let removal = if fresh.is_null() { unset(&field) } else { fresh };
        // It goes with `provider`, which is named.
        let is_removed =
            field == "endpoint.virtualIp.kubeVip" || *path.iter().fold(&kept, |value, name| &value[name]) == removal;
        (!is_removed && !field.ends_with(".version") && !LASTING.contains(&field.as_str()))
            .then_some(Kept { path, removal })
    };
    omitted::differing(&written, &kept, &json!(fresh)).into_iter().filter_map(named).collect()
}

/// Those of the differing settings that a file once gave. Notes in `settings` which fields have been given.
pub fn of_settings(written: &Spec, origins: &Origins, Cluster { settings, secrets, .. }: &mut Cluster) -> Vec<Kept> {
    let mut kept = differing(written, settings, secrets);
    // `adopt` prints all that it carries, while an inventory says only a part of it.
    let is_whole = settings.adopted_from.is_none() || origins.0.get("name").is_some_and(|origin| origin.key == "name");
    kept.retain(|kept| match &settings.given.0 {
        // The schedule changes without the record, and only ever by a file.
        _ if kept.path[0] == "backups" => true,
        Some(given) => given.contains(&kept.field()),
        None => is_whole && !UNWRITTEN.contains(&kept.field().as_str()),
    });
    let mut given: BTreeSet<String> = kept.iter().map(Kept::field).collect();
    omitted::written_paths(&json!(written.only_settings()), "", &mut given);
    // An artifacts directory or an upgrade may have filled a version in.
    given.retain(|field| !Package::ALL.map(Package::field).contains(&field.as_str()) || origins.0.contains_key(field));
    settings.given = Given(Some(given));
    kept
}

/// The settings that a host has from an earlier file.
fn of_hosts(written: &Spec, cluster: &Cluster) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for listed in written.hosts.iter().filter(|listed| listed.groups.is_none()) {
        let Some(host) = cluster.hosts.get(&listed.name) else { continue };
        let own = &host.extras;
        let fields = [
            ("labels", listed.labels.is_none() && !host.labels.is_empty(), "labels: {}"),
            ("taints", listed.taints.is_none() && !host.taints.is_empty(), "taints: []"),
            ("kubelet", listed.kubelet.config.is_none() && !host.kubelet.is_empty(), "kubelet: {config: {}}"),
            ("kubelet.args", listed.kubelet.args.is_none() && !own.kubelet_args.is_empty(), "kubelet: {args: {}}"),
            (
                "containerd.config",
                listed.containerd.config.is_none() && !own.containerd.is_empty(),
                "containerd: {config: {}}",
            ),
            (
                "containerd.runtimes",
                listed.containerd.runtimes.is_none() && !own.runtimes.is_empty(),
                "containerd: {runtimes: {}}",
            ),
            ("files", listed.files.is_none() && !own.files.is_empty(), "files: {}"),
            ("sysctls", listed.sysctls.is_none() && !own.sysctls.is_empty(), "sysctls: {}"),
            ("kernelModules", listed.kernel_modules.is_none() && !own.kernel_modules.is_empty(), "kernelModules: []"),
            ("hooks", listed.hooks.is_none() && !own.hooks.is_empty(), "hooks: {}"),
        ];
        let name = &host.name;
        let kept = fields.into_iter().filter(|(_, is_kept, _)| *is_kept);
        found.extend(kept.map(|(field, _, line)| (format!("hosts.{name}.{field}"), format!("`{line}` on {name}"))));
    }
    found
}

/// The releases that Quorate installed and the file no longer has, and the values of those that it has.
fn of_addons(cluster: &Cluster, observed: &Observed) -> Vec<Kept> {
    let (wanted, metallb) = (addons::releases(cluster), Builtin::METALLB.name());
    let of_release =
        |(name, namespace, has_values): (&str, &str, bool)| match wanted.iter().find(|own| own.name == name) {
            Some(release) => {
                (has_values && release.omits_values()).then(|| Kept::new(&["addons", name, "values"], json!({})))
            }
            None if name == addons::metallb::POOLS_RELEASE => {
                cluster.addons.get(metallb).map(|_| Kept::new(&["addons", metallb, "pools"], json!({})))
            }
            None if name == addons::calico::PEERS_RELEASE => Some(Kept::new(&["addons", "calico", "peers"], json!({}))),
            // Definitions are never uninstalled.
            None if name.ends_with("-crds") || cluster.addons.get(name).is_some() => None,
            None => Some(Kept::new(&["addons", name], json!({"enabled": false, "namespace": namespace}))),
        };
    observed.deployed().filter_map(of_release).collect()
}

pub fn finding(of_settings: Vec<Kept>, written: &Spec, cluster: &Cluster, observed: &Observed) -> Option<Finding> {
    let kept = of_settings.into_iter().chain(of_addons(cluster, observed));
    let lines: Vec<_> =
        kept.map(|kept| (kept.field(), format!("`{}`", kept.line()))).chain(of_hosts(written, cluster)).collect();
    let fields = list(lines.iter().map(|(field, _)| field).take(8));
    let message = format!(
        "what the file leaves out is kept as it runs: {fields}{}",
        if lines.len() > 8 { ", and more" } else { "" }
    );
    let details = lines.iter().map(|(field, line)| format!("{field} is removed by {line}"));
    (!lines.is_empty())
        .then(|| Code::SettingKept.warning(message, "write each again, or write what removes it").details(details))
}
