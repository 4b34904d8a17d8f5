//! Reads variables for the mapping, and keeps account of what became of each definition.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::spec::{Origin, Origins};
use serde_json::{Value as Json, json};

use super::groups::{Members, Scope};
use super::kind::{self, Kind};
use super::report::Outcome;
use crate::defaults::ROLE_DEFAULTS;
use crate::error::{InventoryError, Result, quoted};
use crate::inventory::HostId;
use crate::jinja::{Evaluator, Failure, Secrecy, names_a_password};
use crate::value::{Layer, Variable};

/// A variable's value, of the kind that was asked for.
#[derive(Clone)]
pub struct Setting {
    pub value: Json,
    pub source: Arc<Variable>,
    pub secrecy: Secrecy,
    /// Every definition that went into it, on any host.
    definitions: Vec<Arc<Variable>>,
}

impl Setting {
    pub fn text(&self) -> &str {
        self.value.as_str().unwrap_or_default()
    }

    /// The value for a message.
    pub fn shown(&self) -> String {
        match crate::value::scalar_text(&self.value) {
            _ if self.secrecy != Secrecy::Plain => "an encrypted value".to_owned(),
            Some(text) => quoted(&text),
            None => quoted(&self.value.to_string()),
        }
    }
}

/// What to read, and the field that an overlay can set if that fails. `""` is no field.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub name: &'a str,
    pub kind: Kind,
    pub path: &'a str,
}

pub fn ask<'a>(name: &'a str, kind: Kind, path: &'a str) -> Ask<'a> {
    Ask { name, kind, path }
}

pub type Replaceable = Vec<(Finding, Vec<String>)>;

pub struct Reader {
    pub evaluator: Arc<Evaluator>,
    pub members: Arc<Members>,
    pub origins: Origins,
    /// The host whose own settings are being read.
    pub current: Option<NodeName>,
    verdicts: HashMap<usize, (Outcome, Arc<str>)>,
    written: HashSet<String>,
    fields: Json,
    findings: Replaceable,
    finding_of: HashMap<(Code, String), usize>,
    fatal: Option<InventoryError>,
}

impl Reader {
    pub fn new(evaluator: Arc<Evaluator>, members: Members) -> Result<Self> {
        let (mut written, mut profiles, mut layers) = (HashSet::new(), HashSet::new(), HashSet::new());
        let variables = &evaluator.variables;
        for &host in
            members.all.iter().chain(&members.bastion).filter(|&&host| profiles.insert(variables.profile(host)))
        {
            let new =
                variables.group_layers(host)?.into_iter().filter(|layer| layers.insert(std::ptr::from_ref(*layer)));
            written.extend(new.flat_map(Layer::definitions).map(|variable| variable.name.clone()));
        }
        Ok(Self {
            evaluator,
            members: Arc::new(members),
            origins: Origins::default(),
            current: None,
            verdicts: HashMap::new(),
            written,
            fields: json!({}),
            findings: Vec::new(),
            finding_of: HashMap::new(),
            fatal: None,
        })
    }

    pub fn finish(self) -> Result<(Json, Origins, Replaceable)> {
        self.fatal.map_or(Ok((self.fields, self.origins, self.findings)), Err)
    }

    pub fn is_written(&self, name: &str) -> bool {
        self.written.contains(name) || self.evaluator.is_per_host(name)
    }

    /// The definition that a host sees, unevaluated.
    pub fn definition(&mut self, host: HostId, name: &str) -> Option<Arc<Variable>> {
        if !self.is_written(name) {
            return None;
        }
        self.evaluator.variables.find(host, name).map(Option::<&_>::cloned).unwrap_or_else(|error| {
            self.fatal.get_or_insert(error);
            None
        })
    }

    /// A variable on one host. It is `None` if it is unset or empty, or if a finding now says what is wrong with it.
    pub fn on_host(&mut self, host: HostId, ask: Ask) -> Option<Setting> {
        self.read(host, ask).0.ok().flatten()
    }

    /// Also says whether hosts of the same groups could get something else.
    fn read(&mut self, host: HostId, ask: Ask) -> (Result<Option<Setting>, ()>, bool) {
        let mut depends_on_host = self.evaluator.is_per_host(ask.name);
        for source in self.definition(host, ask.name).into_iter().chain(ROLE_DEFAULTS.get(ask.name).cloned()) {
            if self.fatal.is_some() {
                return (Err(()), false);
            }
            let (value, trace) = self.evaluator.evaluate(host, &source);
            depends_on_host |= trace.depends_on_host;
            let mut setting =
                Setting { value: Json::Null, source, secrecy: trace.secrecy, definitions: trace.definitions };
            match value {
                // A range cannot be changed later, so an unset `lookup('env')` must not become the default.
                Ok(value) if kind::is_empty(&value) && !(ask.kind == Kind::Range && value.is_string()) => {
                    self.settle(&setting, Outcome::NotNeeded, "it is empty")
                }
                Ok(value) => {
                    setting.value = value;
                    return (self.convert(setting, ask).map(Some).ok_or(()), depends_on_host);
                }
                Err(failure) => {
                    self.fail(&setting, failure, ask.path);
                    return (Err(()), depends_on_host);
                }
            }
        }
        (Ok(None), depends_on_host)
    }

    fn convert(&mut self, setting: Setting, ask: Ask) -> Option<Setting> {
        if setting.secrecy == Secrecy::Password
            || setting.secrecy == Secrecy::Decrypted && holds_password(&setting.value)
        {
            let message = format!("{} holds a password, which would end up in cluster.yaml", setting.source);
            self.refuse(
                &setting,
                Code::SecretNotCarried.error(message, fix("remove the password from it", ask.path)),
                ask.path,
            );
            return None;
        }
        if has_typographic_quotes(&setting.value) {
            let message = format!("{} is in typographic quotes, which would be part of its value", setting.source);
            self.refuse(&setting, Code::InvalidValue.error(message, "write straight quotes, or none"), ask.path);
            return None;
        }
        match ask.kind.convert(&setting.value) {
            Some(value) => Some(Setting { value, ..setting }),
            None => {
                self.invalid(&setting, ask.kind.wanted(), ask.path);
                None
            }
        }
    }

    pub fn invalid(&mut self, setting: &Setting, wanted: &str, path: &str) {
        let shown = if setting.value.is_object() || setting.value.is_array() {
            "something else".to_owned()
        } else {
            setting.shown()
        };
        let message = format!("{} should be {wanted}, and is {shown}", setting.source);
        self.refuse(setting, Code::InvalidValue.error(message, fix("correct it", path)), path);
    }

    fn fail(&mut self, setting: &Setting, failure: Failure, path: &str) {
        let why = match failure {
            Failure::Fatal(error) => {
                self.fatal.get_or_insert(error);
                return;
            }
            Failure::Undefined(what) => format!("{what} is undefined"),
            Failure::Unevaluable(why) => why,
        };
        let message = format!("{} cannot be evaluated: {why}", setting.source);
        let instead = if setting.source.name == "ip" { "network.nodes" } else { path };
        self.refuse(setting, Code::CannotEvaluate.error(message, fix("write the value out", instead)), path);
    }

    /// A variable on each host of a scope, leaving out hosts that are sure to repeat an earlier one.
    pub fn each(&mut self, scope: Scope, ask: Ask) -> Vec<(HostId, Option<Setting>)> {
        let (members, mut settled, mut found) = (self.members.clone(), HashSet::new(), Vec::new());
        let hosts = members.in_scope(scope);
        let can_differ = self.is_written(ask.name) || ROLE_DEFAULTS.get(ask.name).is_some();
        let mut previous = None;
        for &host in hosts.iter().filter(|_| can_differ) {
            let profile = self.evaluator.variables.profile(host);
            if previous == Some(profile) || settled.contains(&profile) {
                continue;
            }
            let (setting, depends_on_host) = self.read(host, ask);
            found.extend(setting.map(|setting| (host, setting)));
            if !depends_on_host {
                settled.insert(profile);
                previous = Some(profile);
            }
        }
        found
    }

    /// A variable of which Quorate has one value for the whole cluster.
    pub fn shared(&mut self, scope: Scope, ask: Ask) -> Option<Setting> {
        let found = self.each(scope, ask);
        let mut merged = found.iter().filter_map(|(_, setting)| setting.clone()).reduce(|mut merged, other| {
            merged.secrecy = merged.secrecy.max(other.secrecy);
            merged.definitions.extend(other.definitions);
            if merged.source.is_role_default() {
                merged.source = other.source;
            }
            merged
        })?;
        merged.definitions.sort_by_key(|variable| variable.id());
        merged.definitions.dedup_by_key(|variable| variable.id());
        let value = |(_, setting): &(HostId, Option<Setting>)| setting.as_ref().map(|setting| setting.value.clone());
        let Some(other) = found.iter().find(|other| value(other) != value(&found[0])) else { return Some(merged) };
        let detail = |(host, setting): &(HostId, Option<Setting>)| {
            let source = setting.as_ref().map_or("not set".to_owned(), |setting| setting.source.to_string());
            format!("{}: {source}", quoted(&self.evaluator.variables.inventory.hosts[*host].name))
        };
        let message = format!("{} differs between hosts, and Quorate has one value for all", merged.source);
        let finding = Code::SettingDiffers.error(message, fix("give them the same value", ask.path));
        let finding = finding.details([&found[0], other].map(detail));
        self.refuse(&merged, finding, ask.path);
        None
    }

    /// A value on the first control plane, for a hint that is not worth a finding or a verdict.
    pub fn peek(&mut self, name: &str) -> Option<Json> {
        let host = *self.members.in_scope(Scope::ControlPlanes).first()?;
        let variable = self.definition(host, name).or_else(|| ROLE_DEFAULTS.get(name).cloned())?;
        self.evaluator.evaluate(host, &variable).0.ok()
    }

    /// A switch, if it is on.
    pub fn on(&mut self, scope: Scope, name: &str, path: &str) -> Option<Setting> {
        let setting = self.shared(scope, ask(name, Kind::Switch, path))?;
        self.settle(
            &setting,
            Outcome::NotNeeded,
            if setting.value == true { "it has no effect here" } else { "it is off" },
        );
        (setting.value == true).then_some(setting)
    }

    pub fn field(&self, path: &str) -> &Json {
        path.split('.').fold(&self.fields, |value, key| &value[key])
    }

    /// Mappings merge with what the field holds.
    pub fn write(&mut self, path: &str, value: Json) {
        match (field_in(&mut self.fields, path), value) {
            (Json::Object(old), Json::Object(new)) => old.extend(new),
            (field, value) => *field = value,
        }
    }

    /// Writes a field of the cluster.
    pub fn carry(&mut self, setting: &Setting, path: &str, value: Json) {
        for key in value.as_object().into_iter().flat_map(|map| map.keys()) {
            self.origins.0.insert(format!("{path}.{key}"), setting.source.origin());
        }
        self.write(path, value);
        self.origins.0.insert(path.to_owned(), setting.source.origin());
        self.settle(setting, Outcome::Carried, path);
    }

    /// Records where a field of the current host came from.
    pub fn carry_on_host(&mut self, setting: &Setting, field: &str) {
        self.host_origin(field, setting.source.origin());
        self.settle(setting, Outcome::Carried, &format!("hosts[].{field}"));
    }

    pub fn host_path(&self, field: &str) -> String {
        self.current.as_ref().map(|host| ["hosts.", host.as_str(), ".", field].concat()).unwrap_or_default()
    }

    pub fn host_origin(&mut self, field: &str, origin: Origin) {
        self.origins.0.insert(self.host_path(field), origin);
    }

    pub fn settle(&mut self, setting: &Setting, outcome: Outcome, note: &str) {
        for variable in &setting.definitions {
            if variable.name == setting.source.name {
                self.judge(variable, outcome, note);
            } else if outcome == Outcome::Carried {
                self.judge(variable, outcome, &format!("{note}, through {}", setting.source.name));
            }
        }
    }

    /// Where a definition meets several fates, the gravest stands.
    pub fn judge(&mut self, variable: &Arc<Variable>, outcome: Outcome, note: &str) {
        let is_indirect = |note: &str| note.contains(", through ");
        let improves = |(known, old): &(Outcome, Arc<str>)| {
            outcome > *known
                || outcome == *known && (outcome == Outcome::NotNeeded || is_indirect(old) && !is_indirect(note))
        };
        if self.verdicts.get(&variable.id()).is_none_or(improves) {
            self.verdicts.insert(variable.id(), (outcome, note.into()));
        }
    }

    pub fn verdict(&self, variable: &Arc<Variable>) -> Option<(Outcome, Arc<str>)> {
        self.verdicts.get(&variable.id()).cloned()
    }

    pub fn refuse(&mut self, setting: &Setting, finding: Finding, path: &str) {
        let unless = if path.is_empty() { "" } else { ", unless an overlay settles it" };
        self.settle(setting, Outcome::Unsupported, &format!("see the finding {}{unless}", finding.code));
        self.report(finding, path);
    }

    pub fn has_refused(&self, path: &str) -> bool {
        self.findings.iter().any(|(_, paths)| paths.iter().any(|own| own == path))
    }

    /// The same finding on several hosts is made once.
    pub fn report(&mut self, finding: Finding, path: &str) {
        let index = *self.finding_of.entry((finding.code, finding.message.clone())).or_insert(self.findings.len());
        if index == self.findings.len() {
            self.findings.push((finding, Vec::new()));
        }
        let (finding, paths) = &mut self.findings[index];
        finding.hosts.extend(self.current.clone().filter(|host| finding.hosts.last() != Some(host)));
        paths.extend((!path.is_empty()).then(|| path.to_owned()));
    }
}

/// The place at a dotted path, with the mappings that lead to it made.
pub fn field_in<'a>(fields: &'a mut Json, path: &str) -> &'a mut Json {
    path.split('.').fold(fields, |field, key| {
        if !field.is_object() {
            *field = json!({});
        }
        &mut field[key]
    })
}

pub fn fix(first: &str, path: &str) -> String {
    match path {
        "" => first.to_owned(),
        _ if path.starts_with("hosts.") => {
            format!("{first}, or set it on the host in a file laid over the inventory with -f")
        }
        _ => format!("{first}, or set `{path}` in a file laid over the inventory with -f"),
    }
}

fn has_typographic_quotes(value: &Json) -> bool {
    match value {
        Json::String(text) => text.starts_with(['“', '”', '„', '‘', '’']),
        Json::Array(items) => items.iter().any(has_typographic_quotes),
        Json::Object(fields) => fields.values().any(has_typographic_quotes),
        _ => false,
    }
}

fn holds_password(value: &Json) -> bool {
    value.as_object().is_some_and(|map| map.iter().any(|(key, value)| names_a_password(key) || holds_password(value)))
}
