//! What takes a second question to a host: the files that settings name, and its disks.

use std::collections::BTreeMap;

use quorate_model::base::{Code, Finding, NodeName, PKI_DIR, Role, SHARED_KEYS, Storage};
use quorate_model::cluster::{Cluster, Overrides, Tuning};
use quorate_model::observed::Observation;
use quorate_model::rpc::{Examination, Examine};
use quorate_model::spec::Origins;
use serde_json::{Map, Value};

use super::subject::Subject;
use super::{disks, hosts};
use crate::render::desired::DesiredState;

const KUBELET_FILES: [&str; 4] = ["resolvConf", "tlsCertFile", "tlsPrivateKeyFile", "authentication/x509/clientCAFile"];
/// How the names of flags end that take a file to read.
const INPUT_ENDINGS: [&str; 5] = ["file", "config", "client-key", "client-certificate", "certificate-authority"];

/// What to ask of each host that has something to be asked. A disk is timed if its host joins etcd, or with `all_disks`.
pub fn questions(
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    all_disks: bool,
) -> BTreeMap<NodeName, Examine> {
    let question = |subject: &Subject| {
        let named = named_files(subject);
        let is_timed = subject.becomes_member() || (all_disks && subject.host.has(Role::Etcd));
        let question = Examine {
            resolver: named.get("kubelet.config.resolvConf").cloned(),
            files: named.into_values().collect(),
            folders: disks::folders(subject),
            time_syncs_in: is_timed.then(|| cluster.settings.etcd_data_dir().to_owned()),
        };
        (question != Examine::default()).then(|| (subject.name.clone(), question))
    };
    Subject::all(cluster, origins, observed).iter().filter_map(question).collect()
}

pub fn findings(
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    answers: &BTreeMap<NodeName, Examination>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for subject in &Subject::all(cluster, origins, observed) {
        let Some(answer) = answers.get(subject.name) else { continue };
        let own = observed.node(subject.name).map(|node| node.declared().kubelet).unwrap_or_default();
        let running =
            observed.running().map(|claim| paths_in(subject, &claim.settings.tuning, &own)).unwrap_or_default();
        for (field, path) in named_files(subject) {
            let starts_here =
                if field.starts_with("etcd.") { subject.becomes_member() } else { subject.becomes_node() };
            let is_ahead = starts_here || running.get(&field) != Some(&path);
            // On an adopted cluster a joiner inherits such files, and a member's may be mounted from another path.
            if cluster.settings.adopted_from.is_some()
                && !field.starts_with("kubelet.")
                && running.get(&field) == Some(&path)
            {
                continue;
            }
            if answer.missing.contains(&path) {
                let message = format!("{} has no {path}, which {} names", subject.name, origins.describe(&field));
                let fix = format!("put {path} on the host, or correct `{field}`");
                findings.push(subject.blame(Code::FileMissing.error(message, fix), is_ahead));
            } else if let Some(servers) = answer.nameservers.as_ref().filter(|_| field == "kubelet.config.resolvConf") {
                findings.extend(
                    hosts::resolver_loop(subject, &path, servers).map(|finding| subject.blame(finding, is_ahead)),
                );
            }
        }
        findings.extend(disks::findings(subject, answer));
    }
    findings
}

/// By field, the files that the host's programs would read and that Quorate does not put there.
fn named_files(subject: &Subject) -> BTreeMap<String, String> {
    let mut named = paths_in(subject, &subject.cluster.settings.tuning, &subject.host.kubelet);
    if !named.is_empty() {
        let needs = DesiredState::of(subject.cluster, subject.observed.adoption.as_deref(), subject.host);
        let stored = needs.credentials.iter().flat_map(|credential| match &credential.storage {
            Storage::Pair { stem } => vec![format!("{stem}.crt"), format!("{stem}.key")],
            Storage::Kubeconfig { path, .. } => vec![path.clone()],
            Storage::Kubelet => Vec::new(),
        });
        let shared = SHARED_KEYS.map(|key| format!("{PKI_DIR}/{key}"));
        let own: Vec<String> = needs.files().map(|file| file.path.clone()).chain(stored).chain(shared).collect();
        named.retain(|_, path| !own.contains(path));
    }
    named
}

/// `own` are the host's own kubelet settings.
fn paths_in(Subject { host, .. }: &Subject, tuning: &Tuning, own: &Map<String, Value>) -> BTreeMap<String, String> {
    let sections: [(&str, Role, &Overrides); 4] = [
        ("apiServer", Role::ControlPlane, &tuning.api_server),
        ("controllerManager", Role::ControlPlane, &tuning.controller_manager),
        ("scheduler", Role::ControlPlane, &tuning.scheduler),
        ("etcd", Role::Etcd, &tuning.etcd),
    ];
    let is_input = |flag: &str| flag != "log-file" && INPUT_ENDINGS.iter().any(|ending| flag.ends_with(ending));
    let mut paths = BTreeMap::new();
    for (section, _, overrides) in sections.into_iter().filter(|(_, role, _)| host.has(*role)) {
        let inputs = overrides.args.iter().filter(|(flag, _)| is_input(flag));
        paths.extend(inputs.map(|(flag, path)| (format!("{section}.args.{flag}"), path.clone())));
    }
    let layers = [own, &tuning.kubelet].map(|layer| Value::Object(layer.clone()));
    for field in KUBELET_FILES.into_iter().filter(|_| host.is_node()) {
        let path = layers.iter().find_map(|layer| layer.pointer(&format!("/{field}"))).and_then(Value::as_str);
        paths.extend(path.map(|path| (format!("kubelet.config.{}", field.replace('/', ".")), path.to_owned())));
    }
    paths.retain(|_, path| path.starts_with('/') && !path.contains(','));
    paths
}
