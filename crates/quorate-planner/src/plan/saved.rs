//! A saved plan: what was shown, and fingerprints of all that it was made from.
//!
//! It holds no step to run. `apply --plan` plans afresh under the lock, and goes on only if nothing has moved.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::observed::{Contents, Observation};
use quorate_model::spec::Spec;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Action, Plan, Step};

pub const KIND: &str = "quorate-plan";
/// Raised when a fingerprint changes its meaning.
pub const FORMAT: u32 = 1;

/// Fingerprints, by the words for what each one covers.
type Prints = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub kind: String,
    pub version: u32,
    /// The cluster's identifier; `None` before its founding.
    pub cluster: Option<String>,
    pub limit: Option<BTreeSet<NodeName>>,
    /// As `plan --output json` gives them, for the reviewer.
    pub steps: Value,
    pub input: Prints,
    pub observed: Prints,
    pub planned: Prints,
}

pub struct Basis<'a> {
    /// With the files that it names read into it.
    pub spec: &'a Spec,
    pub observed: &'a Observation,
    pub contents: &'a Contents,
    /// The certificates of the operator's CAs.
    pub authorities: Vec<&'a str>,
    /// The cluster file's folder, which may be another when the plan is applied.
    pub folder: &'a str,
}

impl Saved {
    pub fn of(plan: &Plan, basis: &Basis, limit: Option<BTreeSet<NodeName>>) -> Self {
        // Keyed with what only the hosts know, so that the file is of no use for guessing at a secret.
        let signing_key = basis.contents.hosts.values().find_map(|host| host.keys.shared.get("sa.key").cloned());
        let key =
            signing_key.unwrap_or_else(|| basis.observed.facts.values().map(|it| it.machine_id.as_str()).collect());
        let prints = |parts: Vec<(String, Value)>| -> Prints {
            let mut grouped: BTreeMap<String, Vec<Value>> = BTreeMap::new();
            parts.into_iter().for_each(|(name, value)| grouped.entry(name).or_default().push(value));
            let print = |(name, values): (String, Vec<Value>)| {
                let digest = Sha256::digest(json!([key, name, values]).to_string());
                (name, hex::encode(&digest[..16]))
            };
            grouped.into_iter().map(print).collect()
        };
        Self {
            kind: KIND.to_owned(),
            version: FORMAT,
            cluster: basis.observed.running().map(|claim| claim.cluster.id.clone()),
            limit,
            steps: plan.steps.iter().map(|step| json!(step.view(0))).collect(),
            input: prints(input(basis)),
            observed: prints(observed(basis.observed)),
            planned: prints(plan.steps.iter().map(planned).collect()),
        }
    }

    /// The error says what is wrong with the file.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let document: Value = serde_json::from_slice(bytes).unwrap_or_default();
        match document["version"].as_u64() {
            _ if document["kind"] != KIND => Err("it is not a plan that `quorate plan --out` wrote".to_owned()),
            Some(later) if later > FORMAT.into() => {
                Err(format!("it has format {later}, from a later release of Quorate"))
            }
            _ => serde_json::from_value(document).map_err(|_| "it is damaged".to_owned()),
        }
    }

    /// What has moved between this plan and the one that is made `now`.
    pub fn moved(&self, now: &Self) -> Option<Finding> {
        let lines: Vec<String> = if self.cluster == now.cluster {
            let input = differences(&self.input, &now.input, ["was added", "was changed", "was removed"]);
            let observed = differences(&self.observed, &now.observed, ["is new", "has changed", "is gone"]);
            let words = ["is a new step", "has other contents", "is no longer needed"];
            let planned = differences(&self.planned, &now.planned, words);
            input.chain(observed).chain(planned).collect()
        } else {
            vec!["the hosts are not the cluster that they were: one was created, reset or replaced".to_owned()]
        };
        let message = "the cluster or its file has moved since the plan was saved";
        let fix = "run `quorate plan --out` again, and review the new plan";
        (!lines.is_empty()).then(|| Code::PlanOutdated.error(message, fix).details(lines))
    }
}

fn differences<'a>(then: &'a Prints, now: &'a Prints, words: [&'a str; 3]) -> impl Iterator<Item = String> {
    let names: BTreeSet<&String> = then.keys().chain(now.keys()).collect();
    names.into_iter().filter_map(move |name| match (then.get(name), now.get(name)) {
        (None, _) => Some(format!("{name} {}", words[0])),
        (_, None) => Some(format!("{name} {}", words[2])),
        (then, now) => (then != now).then(|| format!("{name} {}", words[1])),
    })
}

/// How the hosts are reached, and in which order they are listed, is no part of it.
fn input(basis: &Basis) -> Vec<(String, Value)> {
    let mut spec = basis.spec.clone();
    spec.visit_settings_paths(|_, path| path.clear());
    spec.artifacts.directory = None;
    let hosts = std::mem::take(&mut spec.hosts);
    let mut parts = vec![("what `security.authorities` names".to_owned(), json!(basis.authorities))];
    for host in hosts {
        let mut fields = json!(host);
        fields["ssh"].take();
        parts.push((format!("the entry of {}", host.name), fields));
    }
    let mut add = |path: String, value: &Value| {
        let text = value.to_string().replace(&format!("\"{}/", basis.folder), "\"");
        parts.extend((!value.is_null()).then(|| (format!("`{path}`"), json!(text))));
    };
    for (section, value) in json!(spec).as_object().into_iter().flatten().filter(|(section, _)| *section != "ssh") {
        match value.as_object() {
            Some(fields) => fields.iter().for_each(|(field, value)| add(format!("{section}.{field}"), value)),
            None => add(section.clone(), value),
        }
    }
    parts
}

/// Nothing that moves by itself: no heartbeat, leader, index or time.
fn observed(observed: &Observation) -> Vec<(String, Value)> {
    let members = observed.etcd.members().iter().map(|it| json!([it.id.to_string(), it.peer_urls, it.learner]));
    let members: BTreeSet<String> = members.map(|member| member.to_string()).collect();
    let mut parts = vec![("etcd's membership".to_owned(), json!(members))];
    for (name, facts) in &observed.facts {
        let claim = facts.record.as_ref().map(|record| &record.claim);
        parts.push((format!("the host {name}, or its record,"), json!([facts.machine_id, claim])));
    }
    for (name, node) in observed.nodes.iter().flatten() {
        let state = json!([node.metadata.uid, node.is_ready(), node.is_cordoned(), node.kubelet_version()]);
        parts.push((format!("the Node {name}"), state));
    }
    parts
}

/// Without its place in the plan, which follows etcd's leader.
fn planned(step: &Step) -> (String, Value) {
    let summary = step.action.summary();
    let files = step.action.files().iter();
    let files: Value = files.map(|it| json!([it.before.as_ref().map(|file| &file.text), it.after])).collect();
    let objects = match &step.action {
        Action::ApplyObjects { paths, .. } => json!(paths),
        Action::InstallAddon { release, .. } => json!(release.digest()),
        _ => Value::Null,
    };
    let place = step.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    let losses = step.losses.iter().map(|loss| json!(loss.id()));
    let disruption = json!(step.disruption.as_ref().map(ToString::to_string));
    (format!("\"{summary}\"{place}"), [files, objects, disruption].into_iter().chain(losses).collect())
}
