//! Whether a backup fits the hosts and the file that it is to be restored with.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use quorate_model::base::{API_PORT, Code, ENCRYPTION_KEY, Finding, NodeName, Role, SHARED_KEYS, list};
use quorate_model::cluster::addons::{Builtin, metallb};
use quorate_model::cluster::{Cluster, ENCRYPTION_FLAG, Settings, settings};
use quorate_model::observed::Observation;
use quorate_model::spec::{BackupsSpec, Spec, omitted};
use quorate_model::stored::Backup;
use sha2::{Digest, Sha256};

/// An old member that is left out is fenced only once it hears of the restore.
pub fn members_answer(spec: &Spec, observed: &Observation) -> Option<Finding> {
    let members = spec.hosts.iter().filter(|host| host.roles.contains(&Role::Etcd)).map(|host| &host.name);
    let silent: Vec<&NodeName> = members.filter(|name| !observed.facts.contains_key(*name)).collect();
    let message = format!("a restore needs every listed etcd member, and lacks {}", list(&silent));
    let fix = "let it answer; or see that it stays off, and pass --waive restore-needs-all";
    (!silent.is_empty()).then(|| Code::RestoreNeedsAll.error(message, fix).on_all(silent))
}

/// For blank hosts: gives the settings those of the backup's files that the cluster file lacks, and judges the rest.
pub fn take_up(backup: &Backup, name: &str, Cluster { settings: wanted, secrets, .. }: &mut Cluster) -> Vec<Finding> {
    for (path, text) in &backup.files {
        secrets.files.entry(path.clone()).or_insert_with(|| text.clone());
    }
    let (taken, mut findings) = (&backup.manifest.settings, Vec::new());
    let mut same = |field: &str, old: &dyn Display, new: &dyn Display| {
        if old.to_string() != new.to_string() {
            let message = format!("`{field}` is {new}, but the backup was taken with {old}");
            findings.push(
                Code::BackupMismatch
                    .error(message, format!("write {old}; what can change, `apply` changes afterwards")),
            );
        }
    };
    same("name", &backup.manifest.cluster.name, &name);
    if taken.versions.kubernetes.minor != wanted.versions.kubernetes.minor {
        same("kubernetes.version", &taken.versions.kubernetes, &wanted.versions.kubernetes);
    }
    if taken.versions.etcd.minor > wanted.versions.etcd.minor {
        same("etcd.version", &taken.versions.etcd, &wanted.versions.etcd);
    }
    same("network.pods", &list(taken.pod_ranges()), &list(wanted.pod_ranges()));
    same("network.nodePrefix", &taken.node_prefix, &wanted.node_prefix);
    same("network.services", &list(taken.service_ranges()), &list(wanted.service_ranges()));
    let lower = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    same("network.plugin", &lower(&taken.plugin), &lower(&wanted.plugin));
    same("dns.domain", &taken.dns_domain, &wanted.dns_domain);
    if backup.manifest.encrypted && !reads_encrypted(backup, wanted) {
        let message = "the backup holds encrypted Secrets, and the file gives the API servers no key for them";
        let fix = match backup.keys.contains_key(ENCRYPTION_KEY) {
            true => "set `security.encryptSecrets: true`".to_owned(),
            false => format!(
                "take that configuration from `files/` in the backup, and name it in `apiServer.filesFrom` and --{ENCRYPTION_FLAG}"
            ),
        };
        findings.push(Code::BackupMismatch.error(message, fix));
    }
    let lacking: Vec<&str> = SHARED_KEYS.into_iter().filter(|name| !backup.keys.contains_key(*name)).collect();
    if !lacking.is_empty() {
        let message = format!("the backup lacks {}, as its cluster did", list(lacking));
        findings.push(Code::BackupMismatch.error(message, "restore it on that cluster's own hosts"));
    }
    findings
}

fn reads_encrypted(backup: &Backup, wanted: &Settings) -> bool {
    let own = wanted.tuning.api_server.args.get(ENCRYPTION_FLAG);
    own.is_some_and(|path| wanted.tuning.api_server.files.contains(path))
        || wanted.security.encrypt_secrets && backup.keys.contains_key(ENCRYPTION_KEY)
}

/// For a cluster's own hosts, which keep their keys: these are their hashes. The CAs may have been rotated since.
pub fn fits_hosts(backup: &Backup, running: &Settings, keys: &BTreeMap<String, String>) -> Option<Finding> {
    let differs = |name: &str| {
        backup.keys.get(name).map(|key| hex::encode(Sha256::digest(key.expose()))).as_ref() != keys.get(name)
    };
    // Quorate's key stays on the hosts of a cluster that has moved on to the operator's own.
    let can_decrypt = match backup.manifest.settings.has_other_key() || !backup.keys.contains_key(ENCRYPTION_KEY) {
        true => running.has_other_key(),
        false => !differs(ENCRYPTION_KEY) && running.security.encrypt_secrets,
    };
    let (then, now) = (backup.manifest.settings.versions, running.versions);
    let why = if differs("sa.key") {
        "is of another cluster than these hosts, or from before their keys were replaced".to_owned()
    } else if backup.manifest.encrypted && !can_decrypt {
        "holds encrypted Secrets, which these API servers would not read".to_owned()
    } else if then.kubernetes.minor > now.kubernetes.minor || then.kubernetes.minor + 1 < now.kubernetes.minor {
        format!("is of Kubernetes {}, whose data {} may not read", then.kubernetes, now.kubernetes)
    } else {
        return None;
    };
    let fix = "`quorate reset` the hosts, and restore on them blank: they then take the backup's keys and settings";
    Some(Code::BackupMismatch.error(format!("the backup {why}"), fix))
}

/// The file for a restore on blank hosts: where the cluster now is, and nothing else that was edited since the backup.
pub fn where_it_goes(written: &Spec, backup: &Backup, is_copy: bool) -> Spec {
    let own = written.clone();
    let mut spec = Spec {
        api_version: own.api_version,
        name: own.name,
        id: own.id,
        kubernetes: own.kubernetes,
        containerd: own.containerd,
        runc: own.runc,
        cni: own.cni,
        artifacts: own.artifacts,
        images: own.images,
        proxy: own.proxy,
        host_policy: own.host_policy,
        ssh: own.ssh,
        endpoint: own.endpoint,
        network: own.network,
        backups: own.backups,
        groups: own.groups,
        hooks: own.hooks,
        sysctls: own.sysctls,
        kernel_modules: own.kernel_modules,
        // A backup does not hold their text.
        files: Some(own.files.unwrap_or_default()),
        waive: own.waive,
        hosts: own.hosts,
        ..Spec::default()
    };
    (spec.etcd.version, spec.etcd.data_dir, spec.dns.domain) =
        (written.etcd.version, written.etcd.data_dir.clone(), written.dns.domain.clone());
    // Another tool's key for Secrets is in no setting of the backup.
    if backup.manifest.settings.adopted_from.is_some() {
        (spec.api_server, spec.security) = (written.api_server.clone(), written.security.clone());
    }
    let is_needed =
        |name: &str| Builtin::named(name).is_some_and(|own| own.is_network() || own == Builtin::METALLB && is_copy);
    spec.addons.0 = written.addons.0.iter().filter(|(name, _)| is_needed(name)).cloned().collect();
    spec
}

/// Where the cluster of a backup would answer, if it still ran.
pub fn old_endpoints(backup: &Backup) -> BTreeSet<(String, u16)> {
    let (settings, file) = (&backup.manifest.settings, backup.file().unwrap_or_default());
    let planes =
        file.hosts.iter().filter(|host| host.roles.contains(&Role::ControlPlane) && backup.manifest.servers.is_empty());
    let written = planes
        .filter_map(|host| host.advertise.or(host.address).map(|own| own.to_string()).or(file.ssh_for(host).host));
    let servers = backup
        .manifest
        .servers
        .iter()
        .chain(settings.virtual_ip.as_ref().map(|own| &own.address))
        .map(ToString::to_string);
    let endpoint = settings.endpoint.iter().map(|own| (own.host.clone(), own.port));
    servers.chain(written).map(|host| (host, API_PORT)).chain(endpoint).collect()
}

/// What a copy would take from its original, which answers `at` there. Without the backup's CA, that is not proven.
pub fn beside_original(
    backup: &Backup,
    written: &Spec,
    observed: &Observation,
    at: &str,
    is_proven: bool,
) -> Option<Finding> {
    let (old, file) = (&backup.manifest.settings, backup.file().unwrap_or_default());
    let new = settings::resolve(written, Some(old));
    let metallb = Builtin::METALLB.name();
    let spans = |spec: &Spec| {
        let addon = spec.addons.get(metallb)?;
        let all = metallb::pools(addon)
            .flat_map(|(_, pool)| Vec::from_iter(metallb::spans(&pool)))
            .filter(|_| addon.is_enabled());
        (addon.pools.is_some() || !addon.is_enabled()).then(|| Vec::from_iter(all))
    };
    let has_own_pools = spans(written)
        .is_some_and(|own| !own.iter().any(|one| spans(&file).iter().flatten().any(|other| one.overlaps(*other))));
    let place = |backups: Option<BackupsSpec>| {
        let s3 = backups.filter(|own| own.enabled != Some(false))?.bucket()?.clone();
        Some((s3.url, s3.bucket, s3.prefix.unwrap_or_default()))
    };
    let (kept, address) = (backup.schedule(), |own: &Settings| own.virtual_ip.as_ref().map(|own| own.address));
    let taken = [
        (old.endpoint.is_some() && new.endpoint == old.endpoint, "its endpoint: write another `endpoint.host`"),
        (address(old).is_some() && address(&new) == address(old), "its virtual IP: write another, or `provider: none`"),
        (
            old.addons.charts.contains_key(metallb) && !has_own_pools,
            "its MetalLB pools: write other `addons.metallb.pools`",
        ),
        (
            place(kept.clone()).is_some() && place(omitted::filled(&written.backups, &kept)) == place(kept),
            "its place for backups: write another `backups.s3.prefix`, or `backups: {enabled: false}`",
        ),
        (written.id.is_some(), "its ID: delete `id`"),
        (observed.joined().next().is_some(), "its workers: list only blank hosts"),
    ];
    let taken: Vec<String> = taken
        .into_iter()
        .filter(|(is_taken, _)| *is_taken)
        .map(|(_, what)| format!("the copy would take {what}"))
        .collect();
    let (code, message) = match is_proven {
        true => (Code::OriginalRunning, format!("the cluster of this backup still answers at {at}")),
        false => {
            (Code::OriginalInDoubt, format!("a server answers at {at}, and may be this backup's cluster with new CAs"))
        }
    };
    let fix = "to replace it, restore on its own hosts, or switch those off; for a copy, change the file";
    (!taken.is_empty()).then(|| code.error(message, fix).details(taken))
}
