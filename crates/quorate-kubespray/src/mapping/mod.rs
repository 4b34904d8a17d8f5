//! From kubespray's groups and variables to a spec.

mod addons;
mod cluster;
mod extras;
mod families;
mod groups;
mod hosts;
mod kind;
mod kube_vip;
mod manual;
mod metallb;
mod pulling;
mod reader;
mod report;
mod rules;
mod settings;
mod ssh;
mod table;
mod traps;

use std::collections::HashSet;
use std::path::Path;

pub use manual::variables_table;
use quorate_model::base::{Code, Finding};
use quorate_model::spec::{API_VERSION, Origins, Spec};
pub use report::{Outcome, VariableReport};
use serde_json::{Value as Json, json};

use self::groups::Members;
use self::reader::Reader;
use crate::error::{Place, Result};
use crate::inventory::{self, Variables};
use crate::jinja::Evaluator;
use crate::value::Layer;
use crate::vault::Vault;

#[derive(Debug)]
pub struct Imported {
    pub spec: Spec,
    /// The variable and line behind each field of `spec`.
    pub origins: Origins,
    /// Errors first. With an error among them, `spec` lacks something that the inventory asks for.
    pub findings: Vec<Finding>,
    /// Each variable that differs from kubespray's default.
    pub report: Vec<VariableReport>,
    /// Findings, each with the fields that settle it once an overlay has set them all.
    replaceable: Vec<(Finding, Vec<String>)>,
}

impl Imported {
    /// The findings about what an adopted cluster goes on running, though the file does not name it.
    pub fn about_hosts(&self) -> impl Iterator<Item = &Finding> {
        let theirs = ["containerd.version", "network.plugin", "addons.multus", "apiServer.args.token-auth-file"];
        let is_theirs = move |path: &String| theirs.contains(&path.as_str());
        let unsupported = self.replaceable.iter().filter(|(finding, _)| finding.code == Code::SettingUnsupported);
        unsupported.filter(move |(_, paths)| paths.iter().any(is_theirs)).map(|(finding, _)| finding)
    }

    /// The findings, without those about values that an overlay has replaced in `merged`.
    pub fn findings_after_overlay(&self, merged: &Spec) -> Vec<Finding> {
        if self.replaceable.is_empty() {
            return self.findings.clone();
        }
        let (before, after) = (by_host_name(&self.spec), by_host_name(merged));
        let differs = |path: &str| field(&after, path).is_some_and(|new| Some(new) != field(&before, path));
        // With a network to choose from, Quorate finds a host's address by itself.
        let is_replaced = |path: &String| {
            differs(path) || path.ends_with(".address") && path.starts_with("hosts.") && differs("network.nodes")
        };
        let is_settled = |finding: &Finding| {
            self.replaceable.iter().any(|(known, paths)| known == finding && paths.iter().all(is_replaced))
        };
        self.findings.iter().filter(|finding| !is_settled(finding)).cloned().collect()
    }
}

fn by_host_name(spec: &Spec) -> Json {
    let hosts = spec.hosts.iter().map(|host| {
        let mut fields = json!(host);
        fields["ssh"] = json!(spec.ssh_for(host));
        (host.name.to_string(), fields)
    });
    let mut fields = json!(Spec { hosts: Vec::new(), ..spec.clone() });
    fields["hosts"] = hosts.collect();
    fields
}

/// The value at a dotted path, in which a host's name may hold dots too.
fn field<'a>(value: &'a Json, path: &str) -> Option<&'a Json> {
    let nested = || path.match_indices('.').find_map(|(dot, _)| field(value.get(&path[..dot])?, &path[dot + 1..]));
    value.get(path).or_else(nested).filter(|found| !found.is_null())
}

pub fn import(path: &Path, vault: Vault) -> Result<Imported> {
    let mut inventory = inventory::read(path, &vault)?;
    let mut findings = groups::derive(&mut inventory, path)?;
    let members = Members::of(&inventory);
    let variables = Variables::new(inventory, path, vault)?;
    let mut per_host = HashSet::new();
    for &host in members.all.iter().chain(&members.bastion) {
        for variable in variables.own_layers(host)?.into_iter().flat_map(Layer::definitions) {
            if !per_host.contains(&variable.name) {
                per_host.insert(variable.name.clone());
            }
        }
    }
    let mut reader = Reader::new(Evaluator::new(variables, per_host), members)?;
    reader.write("apiVersion", API_VERSION.into());
    cluster::map(&mut reader);
    settings::map(&mut reader);
    families::map(&mut reader);
    pulling::map(&mut reader);
    addons::map(&mut reader);
    let mut hosts = hosts::map(&mut reader)?;
    extras::map(&mut reader, &mut hosts);
    traps::warn(&mut reader);
    let report = report::account(&mut reader)?;
    findings.extend(reader.evaluator.variables.take_mistakes(groups::is_kubesprays));
    let (fields, mut origins, replaceable) = reader.finish()?;
    let mut spec: Spec = serde_json::from_value(fields).map_err(|_| {
        Place::file(path.display()).error("a value does not fit its field of cluster.yaml", "report this as a bug")
    })?;
    spec.hosts = hosts;
    ssh::share(&mut spec, &mut origins);
    findings.extend(replaceable.iter().map(|(finding, _)| finding.clone()));
    findings.sort_by_key(|finding| finding.severity);
    let replaceable = replaceable.into_iter().filter(|(_, paths)| !paths.is_empty()).collect();
    Ok(Imported { spec, origins, findings, report, replaceable })
}
