//! Whether a backup fits the hosts and the file that it is to be restored with.

use std::collections::BTreeMap;
use std::fmt::Display;

use sha2::{Digest, Sha256};

use crate::backup::Backup;
use crate::cluster::Settings;
use crate::finding::Finding;
use crate::layout::{ENCRYPTION_KEY, SHARED_KEYS};
use crate::names::{NodeName, Role, list};
use crate::observed::Survey;
use crate::security::ENCRYPTION_FLAG;
use crate::spec::Spec;

/// An old member that is left out could go on with a majority of its own.
pub fn members_answer(spec: &Spec, survey: &Survey) -> Option<Finding> {
    let members = spec.hosts.iter().filter(|host| host.roles.contains(&Role::Etcd)).map(|host| &host.name);
    let silent: Vec<&NodeName> = members.filter(|name| !survey.facts.contains_key(*name)).collect();
    let message = format!("a restore needs every listed etcd member, and lacks {}", list(&silent));
    let fix = "let it answer; or see that it stays off, and take it out of the file";
    (!silent.is_empty()).then(|| Finding::error("restore-needs-all", message, fix).on_all(silent))
}

/// For blank hosts: gives the settings those of the backup's files that the cluster file lacks, and judges the rest.
pub fn take_up(backup: &Backup, name: &str, wanted: &mut Settings) -> Vec<Finding> {
    for (path, text) in &backup.files {
        wanted.supplied.files.entry(path.clone()).or_insert_with(|| text.clone());
    }
    let (taken, mut findings) = (&backup.manifest.settings, Vec::new());
    let mut same = |field: &str, old: &dyn Display, new: &dyn Display| {
        if old.to_string() != new.to_string() {
            let message = format!("`{field}` is {new}, but the backup was taken with {old}");
            findings.push(Finding::error(
                "backup-mismatch",
                message,
                format!("write {old}; what can change, `apply` changes afterwards"),
            ));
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
        findings.push(Finding::error("backup-mismatch", message, fix));
    }
    let lacking: Vec<&str> = SHARED_KEYS.into_iter().filter(|name| !backup.keys.contains_key(*name)).collect();
    if !lacking.is_empty() {
        let message = format!("the backup lacks {}, as its cluster did", list(lacking));
        findings.push(Finding::error("backup-mismatch", message, "restore it on that cluster's own hosts"));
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
        "is of another cluster than these hosts, or of an earlier one of that name".to_owned()
    } else if backup.manifest.encrypted && !can_decrypt {
        "holds encrypted Secrets, which these API servers would not read".to_owned()
    } else if then.kubernetes.minor > now.kubernetes.minor || then.kubernetes.minor + 1 < now.kubernetes.minor {
        format!("is of Kubernetes {}, whose data {} may not read", then.kubernetes, now.kubernetes)
    } else {
        return None;
    };
    let fix = "`quorate reset` the hosts, and restore on them blank: they then take the backup's keys and settings";
    Some(Finding::error("backup-mismatch", format!("the backup {why}"), fix))
}
