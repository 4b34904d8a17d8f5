//! Accounts for every variable that differs from kubespray's default.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use quorate_model::base::Code;
use schemars::JsonSchema;
use serde::Serialize;

use super::groups::Scope;
use super::kind::Kind;
use super::reader::{Reader, ask, fix};
use super::rules::{self, ADVICE, FAMILIES, NOT_NEEDED, SWITCHES, VITAL, Vital};
use super::table::mapped_names;
use crate::defaults;
use crate::error::{Result, quoted};
use crate::inventory::HostId;
use crate::value::{Layer, Variable, truth};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    NotNeeded,
    Carried,
    Unsupported,
}

/// What became of a variable. It never holds the value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct VariableReport {
    pub variable: String,
    pub file: String,
    pub line: usize,
    /// How many more hosts set it for themselves, with the same outcome.
    pub more: usize,
    pub outcome: Outcome,
    /// The field that it went to, or why it went nowhere.
    pub note: String,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotNeeded => "not needed",
            Self::Carried => "carried",
            Self::Unsupported => "unsupported",
        })
    }
}

impl VariableReport {
    /// The variable, and where it is set.
    fn subject(&self) -> String {
        let more = if self.more > 0 { format!(" and {} more", self.more) } else { String::new() };
        format!("{} at {}:{}{more}", quoted(&self.variable), self.file, self.line)
    }
}

impl fmt::Display for VariableReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<11}  {}: {}", self.outcome, self.subject(), self.note)
    }
}

/// A level of precedence, and the cluster's hosts that it applies to.
struct Reach<'a> {
    layer: &'a Layer,
    hosts: Vec<HostId>,
    is_own: bool,
}

pub fn account(reader: &mut Reader) -> Result<Vec<VariableReport>> {
    VITAL.iter().for_each(|vital| refuse_vital(reader, vital));
    let evaluator = reader.evaluator.clone();
    let (mut report, mut lost, mut rows) = (Vec::<VariableReport>::new(), Vec::new(), HashMap::new());
    let (mut seen, mut unread) = (HashSet::new(), HashMap::new());
    for Reach { layer, hosts, is_own } in reaches(&evaluator.variables, &reader.members.all)? {
        for variable in layer.definitions().filter(|variable| !defaults::is_default(&variable.name, &variable.value)) {
            let (mut verdict, mut is_new) = (reader.verdict(variable), false);
            if verdict.is_none() {
                verdict = overridden(reader, variable, &hosts);
                is_new = verdict.is_none();
            }
            if unread.len() > crate::limits::OTHER_VARIABLES {
                let message = format!("more different variables than the limit of {}", crate::limits::OTHER_VARIABLES);
                return Err(variable
                    .place
                    .error(message, "move those that kubespray does not read out of the inventory"));
            }
            let (outcome, note) = verdict.unwrap_or_else(|| {
                let is_off = truth(&variable.value.to_json()) == Some(false);
                unread.entry((&variable.name, is_off)).or_insert_with(|| judge_unread(reader, variable, is_off)).clone()
            });
            if !seen.insert(variable.id()) {
                continue;
            }
            let row =
                if is_own { *rows.entry((&variable.name, outcome)).or_insert(report.len()) } else { report.len() };
            if let Some(earlier) = report.get_mut(row) {
                earlier.more += 1;
                continue;
            }
            let (file, line) = (variable.place.file.to_string(), variable.place.line);
            report.push(VariableReport {
                variable: variable.name.clone(),
                file,
                line,
                more: 0,
                outcome,
                note: note.to_string(),
            });
            lost.extend((is_new && outcome == Outcome::Unsupported).then_some(row));
        }
    }
    warn_of_lost(reader, lost.into_iter().map(|row| &report[row]));
    report.sort_by(|a, b| (&a.file, a.line, &a.variable).cmp(&(&b.file, b.line, &b.variable)));
    Ok(report)
}

fn reaches<'a>(variables: &'a crate::inventory::Variables, hosts: &[HostId]) -> Result<Vec<Reach<'a>>> {
    let (mut own, mut shared, mut index) = (Vec::new(), Vec::new(), HashMap::new());
    let mut profiles = BTreeMap::<usize, Vec<HostId>>::new();
    for &host in hosts {
        let layers = variables.own_layers(host)?.into_iter().filter(|layer| !layer.is_empty());
        own.extend(layers.map(|layer| Reach { layer, hosts: vec![host], is_own: true }));
        profiles.entry(variables.profile(host)).or_default().push(host);
    }
    for hosts in profiles.into_values() {
        for layer in variables.group_layers(hosts[0])? {
            let at = *index.entry(std::ptr::from_ref(layer)).or_insert(shared.len());
            if at == shared.len() {
                shared.push(Reach { layer, hosts: Vec::new(), is_own: false });
            }
            shared[at].hosts.extend(&hosts);
        }
    }
    shared.extend(own);
    Ok(shared)
}

fn refuse_vital(reader: &mut Reader, vital: &Vital) {
    for name in vital.variables {
        if family_note(reader, name).is_some() {
            continue;
        }
        for setting in
            reader.each(Scope::All, ask(name, Kind::Any, vital.path)).into_iter().filter_map(|(_, found)| found)
        {
            let text = Kind::Flag
                .convert(&setting.value)
                .and_then(|text| text.as_str().map(str::to_owned))
                .unwrap_or_default();
            let is_off = truth(&setting.value) == Some(false) || truth(&setting.value["enabled"]) == Some(false);
            if reader.verdict(&setting.source).is_some_and(|(outcome, _)| outcome == Outcome::Carried) {
                continue;
            }
            if is_off || vital.harmless.contains(&text.trim()) {
                reader.settle(&setting, Outcome::NotNeeded, "Quorate does the same");
            } else {
                let message = format!("{} asks for {}, which Quorate does not set up", setting.source, vital.what);
                let finding = Code::SettingUnsupported.error(message, fix("remove it to do without", vital.path));
                reader.refuse(&setting, finding, vital.path);
            }
        }
    }
}

/// The verdict on a definition that no host sees.
fn overridden(reader: &mut Reader, variable: &Arc<Variable>, hosts: &[HostId]) -> Option<(Outcome, Arc<str>)> {
    let mut winner = None;
    for &host in hosts {
        winner = Some(reader.definition(host, &variable.name).filter(|found| found.id() != variable.id())?);
    }
    let winner = winner?;
    // The usual case is a change in `all` that an untouched copy of the sample undoes.
    if defaults::is_default(&winner.name, &winner.value) && winner.place.file != variable.place.file {
        let message = format!("{variable} has no effect: {} sets it back to kubespray's default", winner.place);
        reader.report(Code::SettingOverridden.warning(message, format!("change it at {}", winner.place)), "");
    }
    Some((Outcome::NotNeeded, format!("{} overrides it", winner.place).into()))
}

fn family_note(reader: &Reader, name: &str) -> Option<&'static str> {
    let (_, path, values) = FAMILIES.iter().find(|(pattern, ..)| rules::matches(pattern, name))?;
    let in_use = reader.field(path).as_str().is_some_and(|value| values.contains(&value));
    // Another runtime's registries are still needed once containerd has taken its place.
    let in_use =
        in_use || *path == "containerd" && name.contains("registr") && reader.has_refused("containerd.version");
    (!in_use).then_some("it is for a component or mode that is not in use")
}

/// Unless it is off on every host. One that cannot be evaluated may be on.
fn is_on(reader: &mut Reader, switch: &str) -> bool {
    let members = reader.members.clone();
    let default = defaults::switch(switch).unwrap_or(defaults::has_default(switch));
    let hosts = if reader.is_written(switch) { &members.all[..] } else { &[] };
    let mut set = hosts.iter().filter_map(|&host| Some((host, reader.definition(host, switch)?))).peekable();
    if set.peek().is_none() {
        return default;
    }
    let set: Vec<_> = set.collect();
    set.iter().any(|(host, variable)| {
        reader.evaluator.evaluate(*host, variable).0.ok().as_ref().and_then(truth) != Some(false)
    })
}

/// The switch that turns off the feature that a variable tunes.
fn switched_off(reader: &mut Reader, name: &str) -> Option<String> {
    let named =
        SWITCHES.iter().filter(|(pattern, _)| rules::matches(pattern, name)).map(|(_, switch)| switch.to_string());
    let by_prefix = name.match_indices('_').take(4).map(|(end, _)| format!("{}_enabled", &name[..end]));
    let switches = named.chain(by_prefix.filter(|switch| defaults::switch(switch).is_some()));
    // runc is containerd's runtime whatever `runc_enabled` says.
    switches.filter(|switch| switch != name && switch != "runc_enabled").find(|switch| !is_on(reader, switch))
}

/// The verdict on a variable that the mapping did not read.
fn judge_unread(reader: &mut Reader, variable: &Variable, is_off: bool) -> (Outcome, Arc<str>) {
    let name = variable.name.as_str();
    let not_needed = |note: &str| (Outcome::NotNeeded, note.into());
    if let Some(note) = rules::lookup(NOT_NEEDED, name).or_else(|| family_note(reader, name)) {
        return not_needed(note);
    }
    if let Some(switch) = switched_off(reader, name) {
        return not_needed(&format!("{switch} is off"));
    }
    if mapped_names().any(|mapped| mapped == name) {
        return not_needed("kubespray does not read it on the hosts that it is set for");
    }
    if is_off && name.ends_with("_enabled") && defaults::switch(name) != Some(true) {
        return not_needed("it is off");
    }
    if reader.field("endpoint.virtualIp.provider") == "builtin"
        && name.starts_with("kube_vip_")
        && name != "kube_vip_lb_enable"
    {
        return not_needed("Quorate's own virtual IP takes kube-vip's place");
    }
    if defaults::is_known(name) || ["ipip", "crio_", "docker_"].iter().any(|start| name.starts_with(start)) && !is_off {
        return (Outcome::Unsupported, rules::lookup(ADVICE, name).unwrap_or("Quorate has no setting for it").into());
    }
    let known = mapped_names().chain(VITAL.iter().flat_map(|vital| vital.variables.iter().copied()));
    let lower = name.to_ascii_lowercase();
    let slips = |known: &str| if known.len() > 8 { 1 + known.len() / 16 } else { 0 };
    let mut near = known.filter(|known| known.len().abs_diff(name.len()) < 3);
    match near.find(|known| strsim::osa_distance(known, &lower) <= slips(known)) {
        Some(known) => {
            let message = format!("{variable} is not one of kubespray's variables");
            reader.report(Code::VariableMisspelt.warning(message, format!("rename it to {known}")), "");
            not_needed(&format!("kubespray does not read it; it reads {known}"))
        }
        None if rules::PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => {
            (Outcome::Unsupported, "Quorate does not know it".into())
        }
        None => not_needed("kubespray does not read it, and no carried value uses it"),
    }
}

fn warn_of_lost<'a>(reader: &mut Reader, lost: impl Iterator<Item = &'a VariableReport>) {
    for row in lost {
        let family = FAMILIES.iter().find(|(pattern, ..)| rules::matches(pattern, &row.variable));
        // An overlay that replaces the pod network or kube-proxy's mode makes their tuning moot.
        let path = family.map_or("", |(_, path, _)| path);
        let message = format!("{} is not carried", row.subject());
        let fix =
            rules::lookup(ADVICE, &row.variable).unwrap_or("Quorate has no setting for it: remove it to accept that");
        reader.report(Code::SettingUnsupported.warning(message, fix), path);
    }
}
