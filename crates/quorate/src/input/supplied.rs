//! Reads the files that settings name: on this machine, or from the hosts where a field is left out.

use std::collections::BTreeMap;

use quorate_model::base::{Code, Finding, NodeName, PKI_DIR, Role, Secret, Service, Severity, StaticPod};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::rpc::Inspect;
use quorate_model::spec::{Loaded, Origins, Spec};
use quorate_model::stored::Record;
use quorate_planner::resolve::validate;
use quorate_planner::resolve::validate::MAX_FILE_BYTES;
use quorate_shared::bounded;
use quorate_shared::x509::authority;

use crate::remote::fleet::Fleet;

/// The error goes on after "which".
fn read(path: &str) -> Result<String, String> {
    let bytes = bounded::read(path, MAX_FILE_BYTES).map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(format!("is over the limit of {} KiB", MAX_FILE_BYTES >> 10));
    }
    let text = String::from_utf8(bytes).map_err(|_| "is not UTF-8 text".to_owned())?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The spec with the text of `filesFrom`, `policyFrom` and `caFrom` in the fields that they stand for.
pub fn read_into(spec: &Spec, origins: &Origins) -> (Spec, Vec<Finding>) {
    let (mut spec, mut findings) = (spec.clone(), Vec::new());
    let mut text_of = |field: &str, path: &str| {
        let refuse = |fault| {
            let message = format!("{} names {path:?}, which {fault}", origins.describe(field));
            let fix = "name a text file, relative to the cluster file";
            findings.push(Code::FileUnreadable.error(message, fix));
        };
        read(path).map_err(refuse).ok()
    };
    for (section, files, sources) in spec.component_files() {
        for (path, source) in sources.iter().flatten() {
            let text = text_of(&format!("{section}.filesFrom.{path}"), source);
            files.get_or_insert_default().extend(text.map(|text| (path.clone(), text)));
        }
    }
    for (field, file) in spec.host_files() {
        if let Some(source) = &file.from {
            file.text = text_of(&field, source);
        }
    }
    if let Some(audit) = &mut spec.security.audit
        && let Some(source) = &audit.policy_from
    {
        // An empty text would mean Quorate's own policy.
        audit.policy =
            text_of("security.audit.policyFrom", source).map(|text| if text.is_empty() { "\n".into() } else { text });
    }
    if let Some(oidc) = &mut spec.security.oidc
        && let Some(source) = &oidc.ca_from
    {
        oidc.ca = text_of("security.oidc.caFrom", source).map(|text| if text.is_empty() { "\n".into() } else { text });
    }
    (spec, findings)
}

/// What the files that the spec names show by themselves.
pub fn offline(loaded: &Loaded) -> Vec<Finding> {
    let Loaded { spec, origins } = loaded;
    let (complete, mut findings) = read_into(spec, origins);
    let settings = quorate_model::cluster::settings::resolve(&complete, None);
    findings.extend(validate::settings_findings(&complete, origins, &settings));
    findings.extend(authorities(spec, origins, Severity::Warning).1);
    findings
}

/// Gives the settings the secrets that they lack: the operator's CAs for a founding, and the text of kept files.
pub async fn complete(cluster: &mut Cluster, loaded: &Loaded, fleet: &Fleet, observed: &Observation) -> Vec<Finding> {
    let Cluster { settings, secrets, hosts, .. } = cluster;
    if observed.running().is_none() {
        let (keys, findings) = authorities(&loaded.spec, &loaded.origins, Severity::Error);
        secrets.authorities = keys;
        return findings;
    }
    let mut findings = changed_authorities(loaded, fleet, observed).await;
    for path in settings.tuning.extras.files.keys() {
        let std::collections::btree_map::Entry::Vacant(entry) = secrets.host_files.entry((None, path.clone())) else {
            continue;
        };
        let holders = observed.records().filter(|(name, record)| {
            let own = hosts.get(*name).map(|host| &host.extras);
            !own.into_iter().chain([&record.claim.extras]).any(|own| own.files.contains_key(path))
        });
        match first_copy(fleet, holders.map(|(name, _)| name), path).await {
            Some(text) => drop(entry.insert(Secret::new(text))),
            None => findings.push(Code::FileLost.error(
                format!("the hosts get {path}, and no control plane that answers has it"),
                "write it in `files` again",
            )),
        }
    }
    let pods = StaticPod::ALL
        .into_iter()
        .flat_map(|pod| settings.overrides(pod).files.iter().map(move |path| (Some(pod), path)));
    let all = pods.chain(settings.tuning.etcd.files.iter().map(|path| (None, path)));
    let kept: Vec<(Option<StaticPod>, String)> =
        all.filter(|(_, path)| !secrets.files.contains_key(*path)).map(|(pod, path)| (pod, path.clone())).collect();
    for (pod, path) in kept {
        // A killed run may have left a copy that nothing has come up with.
        let mut holders: Vec<_> = observed.records().filter(|(_, record)| may_hold(record, &path)).collect();
        holders.sort_by_key(|(name, record)| match pod {
            Some(pod) => record.stale_pods.contains(&pod) || !observed.is_ready(name, pod),
            None => {
                record.stale.contains(&Service::Etcd) || !observed.etcd.hosts.get(*name).is_some_and(|it| it.has_quorum)
            }
        });
        match first_copy(fleet, holders.into_iter().map(|(name, _)| name), &path).await {
            Some(text) => drop(secrets.files.insert(path, Secret::new(text))),
            None => {
                let message = format!("the cluster runs with {path}, and no host that answers has it");
                findings.push(Code::FileLost.error(message, "write it in `files` or `filesFrom` again"));
            }
        }
    }
    findings
}

/// On an adopted cluster, Quorate also writes to files that were there before, and does not own those.
fn may_hold(record: &Record, path: &str) -> bool {
    record.owned.files.contains(path) || record.is_adopted() && record.claim.roles.contains(&Role::ControlPlane)
}

pub async fn first_copy(fleet: &Fleet, hosts: impl Iterator<Item = &NodeName>, path: &str) -> Option<String> {
    let sessions: Vec<_> = hosts.filter_map(|host| fleet.get(host).ok()).collect();
    for session in sessions {
        let seen = session.call(Inspect { read: vec![path.to_owned()], ..Inspect::default() }).await;
        if let Some(file) = seen.ok().and_then(|mut seen| seen.files.remove(path)) {
            return Some(file.text);
        }
    }
    None
}

/// The operator's CAs as shared keys.
pub fn authorities(spec: &Spec, origins: &Origins, without_key: Severity) -> (BTreeMap<String, Secret>, Vec<Finding>) {
    let (mut keys, mut findings, mut taken) = (BTreeMap::new(), Vec::new(), Vec::<(&str, String)>::new());
    for (authority, field, files) in spec.security.authorities.written() {
        let unreadable = |path: &str, fault: String| format!("it names {path:?}, which {fault}");
        let prepared = match (read(&files.certificate), read(&files.key)) {
            (Err(fault), _) => Err((Severity::Error, unreadable(&files.certificate, fault))),
            (_, Err(fault)) => Err((without_key, unreadable(&files.key, fault))),
            (Ok(certificate), Ok(key)) => authority::prepare(&certificate, &Secret::new(key))
                .map_err(|error| (Severity::Error, format!("{error:#}"))),
        };
        let distinct =
            |(certificate, key): (String, Secret)| match taken.iter().find(|(_, other)| *other == certificate) {
                Some((other, _)) => Err((Severity::Error, format!("it is the same CA as `{other}`"))),
                None => Ok((certificate, key)),
            };
        match prepared.and_then(distinct) {
            Ok((certificate, key)) => {
                keys.insert(format!("{}.crt", authority.stem()), Secret::new(&certificate));
                keys.insert(format!("{}.key", authority.stem()), key);
                taken.push((field, certificate));
            }
            Err((severity, fault)) => {
                let message = format!("no cluster can be created with {}: {fault}", origins.describe(field));
                let fix = "give each purpose a CA of its own, as a PEM certificate and an unencrypted PEM key";
                findings.push(Finding { severity, ..Code::InvalidAuthority.error(message, fix) });
            }
        }
    }
    (keys, findings)
}

async fn changed_authorities(loaded: &Loaded, fleet: &Fleet, observed: &Observation) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (authority, field, files) in loaded.spec.security.authorities.written() {
        let (place, path) = (loaded.origins.describe(field), format!("{PKI_DIR}/{}.crt", authority.stem()));
        let Some(running) = first_copy(fleet, observed.records().map(|(name, _)| name), &path).await else { continue };
        let fix = "name the cluster's own certificate, or leave the field out";
        findings.extend(match read(&files.certificate) {
            Ok(certificate) if authority::overlap(&certificate, &running) => None,
            Ok(_) => {
                let message = format!("{place} is not the cluster's {path}, which has signed every certificate in use");
                Some(Code::SettingFixed.error(message, fix))
            }
            Err(fault) => {
                Some(Code::FileUnreadable.error(format!("{place} names {:?}, which {fault}", files.certificate), fix))
            }
        });
    }
    findings
}

#[cfg(test)]
mod tests {
    use quorate_model::spec::Faults;

    use super::*;
    use crate::input::spec_file;

    #[test]
    fn named_files_are_read_and_their_faults_have_a_line() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
        write("tokens", "\u{feff}a,b\r\n".as_bytes());
        write("binary", &[0xff, 0xfe, 0]);
        write(
            "cluster.yaml",
            b"apiVersion: quorate/v1\nname: a\nhosts: [{name: a, roles: [etcd]}]\napiServer:\n  filesFrom:\n    \
              /etc/a: tokens\n    /etc/b: binary\n    /etc/c: /dev/zero\nsecurity: {audit: {policyFrom: absent}}\n",
        );
        let Loaded { spec, origins } =
            spec_file::load(None, &folder.path().join("cluster.yaml"), Faults::Refuse).unwrap();
        let (spec, findings) = read_into(&spec, &origins);
        assert_eq!(spec.api_server.files, Some([("/etc/a".to_owned(), "a,b\r\n".to_owned())].into()));
        let expected = [(":7", "UTF-8"), (":8", "512 KiB"), (":9", "cannot be read")];
        assert_eq!(findings.len(), expected.len());
        for (finding, (line, words)) in findings.iter().zip(expected) {
            assert!(finding.message.contains(line) && finding.message.contains(words), "{}", finding.message);
        }
    }
}
