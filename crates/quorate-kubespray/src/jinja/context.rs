//! What a template sees: a host's variables, Ansible's own, and the lookups that only read.

use std::path::Path;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::{Evaluator, Failure, Secrecy, names_a_password};
use crate::error::quoted;
use crate::inventory::{ALL, HostId};
use crate::{defaults, limits, text};

/// After `ansible_`, these start the names that an inventory may leave unset. Any other is a fact about a host.
const CONNECTION: [&str; 8] =
    ["become", "connection", "password", "port", "private_key", "python_interpreter", "ssh_", "sudo"];
/// What kubespray works out on the hosts.
const GATHERED: [&str; 6] = ["main_ip", "main_ips", "main_access_ip", "main_access_ips", "fallback_ip", "fallback_ips"];

#[derive(Clone, Debug)]
pub struct Context {
    pub evaluator: Arc<Evaluator>,
    pub host: HostId,
    /// `hostvars` does not show them.
    pub with_role_defaults: bool,
}

#[derive(Debug)]
struct HostVars(Arc<Evaluator>);

#[derive(Debug)]
struct Groups(Arc<Evaluator>);

pub fn is_lazy(value: &Value) -> bool {
    value.downcast_object_ref::<Context>().is_some()
        || value.downcast_object_ref::<HostVars>().is_some()
        || value.downcast_object_ref::<Groups>().is_some()
}

impl Object for Context {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        // Whichever host asks, `hostvars` gives the same for one name.
        let did_depend = self.evaluator.run().trace.depends_on_host;
        let value = self.settle(self.get(key.as_str()?));
        self.evaluator.run().trace.depends_on_host &= did_depend || self.with_role_defaults;
        value
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        // The engine panics where it has to compare a map that cannot be listed.
        let why = "it needs all of a host's variables at once, and only single ones can be read";
        self.evaluator.run().failure.get_or_insert(Failure::Unevaluable(why.to_owned()));
        Enumerator::Empty
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        None
    }
}

impl Context {
    fn settle(&self, result: Result<Option<Value>, Failure>) -> Option<Value> {
        result.unwrap_or_else(|failure| {
            let mut run = self.evaluator.run();
            if let Failure::Undefined(what) = failure {
                run.last_undefined = Some(what);
                return None;
            }
            run.failure.get_or_insert(failure);
            Some(Error::from(ErrorKind::InvalidOperation).into())
        })
    }

    fn get(&self, name: &str) -> Result<Option<Value>, Failure> {
        if let Some(value) = self.magic(name) {
            return Ok(Some(value));
        }
        let evaluator = &self.evaluator;
        evaluator.run().trace.depends_on_host |= evaluator.is_per_host(name);
        let written = evaluator.variables.find(self.host, name).map_err(Failure::Fatal)?;
        if let Some(variable) = written.or(defaults::ROLE_DEFAULTS.get(name).filter(|_| self.with_role_defaults)) {
            let value = from_json(&evaluator.referred(self.host, variable)?);
            // The meter keeps the failure, and the template that is running reports it.
            return Ok(Some(evaluator.meter.count(&value).map_or_else(Value::from, |()| value)));
        }
        // Calling these undefined would make `default` give a value that Ansible would not.
        let is_connection = |rest: &str| rest == "user" || CONNECTION.iter().any(|start| rest.starts_with(start));
        let shown = self.shown(name);
        if name == "ansible_host" {
            Ok(self.magic("inventory_hostname"))
        } else if name.strip_prefix("ansible_").is_some_and(|rest| !is_connection(rest)) || GATHERED.contains(&name) {
            Err(Failure::Unevaluable(format!("{shown} is a fact that Ansible gathers on the host")))
        } else if ["playbook_dir", "role_path"].contains(&name) {
            Err(Failure::Unevaluable(format!("{shown} exists only while a playbook runs")))
        } else if self.with_role_defaults && defaults::has_default(name) {
            let unknown =
                || Failure::Unevaluable(format!("{shown} is not set, and its default lies in kubespray's roles"));
            defaults::switch(name).map(|switch| Some(switch.into())).ok_or_else(unknown)
        } else if ["range", "dict", "namespace"].contains(&name) {
            Ok(None)
        } else {
            Err(Failure::Undefined(shown))
        }
    }

    /// A name may have been computed from something decrypted.
    fn shown(&self, name: &str) -> String {
        if self.evaluator.run().trace.secrecy == Secrecy::Plain {
            quoted(name)
        } else {
            "a name that it uses".to_owned()
        }
    }

    fn magic(&self, name: &str) -> Option<Value> {
        let variables = &self.evaluator.variables;
        let host = &variables.inventory.hosts[self.host];
        let absolute = |path: &Path| Some(std::path::absolute(Path::new(".").join(path)).ok()?.display().to_string());
        if name.starts_with("inventory_") {
            self.evaluator.run().trace.depends_on_host |= name != "inventory_dir";
        }
        Some(match name {
            "inventory_hostname" => host.name.as_str().into(),
            "inventory_hostname_short" => host.name.split('.').next()?.into(),
            "inventory_dir" => absolute(&variables.folder)?.into(),
            "inventory_file" => absolute(Path::new(&*host.place.file))?.into(),
            "group_names" => {
                let groups = variables.groups_of(self.host).iter().filter(|&&group| group != ALL);
                let mut names: Vec<_> = groups.map(|&group| variables.inventory.groups[group].name.as_str()).collect();
                names.sort_unstable();
                names.into_iter().map(Value::from).collect::<Vec<_>>().into()
            }
            "groups" => Value::from_object(Groups(self.evaluator.clone())),
            "hostvars" => Value::from_object(HostVars(self.evaluator.clone())),
            "lookup" | "query" | "q" => {
                let (context, as_list) = (self.clone(), name != "lookup");
                Value::from_function(move |plugin: &str, terms: Rest<ValueOrKwargs>| {
                    let found = context.settle(context.lookup(plugin, &terms.into_values())).unwrap_or_default();
                    if as_list { Value::from(vec![found]) } else { found }
                })
            }
            _ => return None,
        })
    }

    fn lookup(&self, plugin: &str, terms: &[Value]) -> Result<Option<Value>, Failure> {
        let plugin = plugin.strip_prefix("ansible.builtin.").unwrap_or(plugin);
        let refused = |why: &str| Failure::Unevaluable(format!("the lookup {} {why}", self.shown(plugin)));
        if !["env", "file", "vars"].contains(&plugin) {
            return Err(refused("is never run: only `env`, `file` and `vars` are"));
        }
        let (term, fallback) = match terms {
            [term] => (term, None),
            [term, options] if options.is_kwargs() => {
                (term, options.get_attr("default").ok().filter(|v| !v.is_undefined()))
            }
            _ => return Err(refused("takes one name here")),
        };
        let term = term.as_str().ok_or_else(|| refused("needs a name"))?;
        if plugin != "vars" && names_a_password(term.rsplit('/').next().unwrap_or(term)) {
            self.evaluator.taint(Secrecy::Password);
        }
        match plugin {
            "env" => Ok(Some(std::env::var(term).ok().map(Value::from).or(fallback).unwrap_or_else(|| "".into()))),
            "file" => {
                let path = self.evaluator.variables.folder.join(term);
                let text = text::read(&path).map_err(|_| refused(&format!("cannot read {}", self.shown(term))))?;
                if text.starts_with("$ANSIBLE_VAULT;") {
                    return Err(refused("names an encrypted file"));
                }
                Ok(Some(text.trim_end().into()))
            }
            _ => match self.get(term) {
                Err(Failure::Undefined(_)) if fallback.is_some() => Ok(fallback),
                found => found,
            },
        }
    }
}

impl Object for HostVars {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let host = self.0.variables.inventory.host_id(key.as_str()?)?;
        Some(Value::from_object(Context { evaluator: self.0.clone(), host, with_role_defaults: false }))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.variables.inventory.hosts.iter().map(|host| host.name.as_str().into()).collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.0.variables.inventory.hosts.len())
    }
}

impl Object for Groups {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let inventory = &self.0.variables.inventory;
        let group = inventory.group_id(key.as_str()?)?;
        let name = |host: HostId| Value::from(inventory.hosts[host].name.as_str());
        let members = || {
            let names = Vec::from_iter(inventory.members(group).into_iter().map(name));
            Value::from_object(HostList { places: Value::from_pairs(names.iter().cloned().zip(0..names.len())), names })
        };
        Some(self.0.members[group].get_or_init(members).clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.variables.inventory.groups.iter().map(|group| group.name.as_str().into()).collect())
    }
}

/// A group's hosts, among which one is found without a search.
#[derive(Debug)]
pub struct HostList {
    names: Vec<Value>,
    /// By name.
    pub places: Value,
}

impl HostList {
    pub fn of(value: &Value) -> Option<&Self> {
        value.downcast_object_ref()
    }
}

impl Object for HostList {
    fn repr(self: &Arc<Self>) -> minijinja::value::ObjectRepr {
        minijinja::value::ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.names.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.names.len())
    }
}

/// Stands for an undefined part of a variable that another refers to. No file can hold a NUL.
pub const UNDEFINED: &str = "\0undefined";

pub fn from_json(value: &Json) -> Value {
    match value {
        Json::String(text) if text == UNDEFINED => Value::UNDEFINED,
        Json::Null => Value::from(()),
        Json::Bool(value) => Value::from(*value),
        Json::Number(number) => number.as_i64().map_or_else(|| Value::from(number.as_f64()), Value::from),
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => Value::from(items.iter().map(from_json).collect::<Vec<_>>()),
        Json::Object(map) => Value::from_pairs(map.iter().map(|(key, value)| (key.as_str(), from_json(value)))),
    }
}

pub fn to_json(value: &Value, depth: usize) -> Result<Json, Error> {
    let unusable = |why: &'static str| Err(Error::new(ErrorKind::InvalidOperation, why));
    match value.kind() {
        _ if depth > limits::NESTING => unusable("the value is nested too deeply"),
        _ if is_lazy(value) => unusable("`hostvars` and `groups` can be used only a key at a time"),
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        ValueKind::None => Ok(Json::Null),
        ValueKind::Bool => Ok(value.is_true().into()),
        ValueKind::Number => match value.as_i64().filter(|_| value.is_integer()) {
            Some(whole) => Ok(whole.into()),
            None => Ok(f64::try_from(value.clone())?.into()),
        },
        ValueKind::String => Ok(value.to_string().into()),
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(|item| to_json(&item, depth + 1)).collect(),
        ValueKind::Map => {
            value.try_iter()?.map(|key| Ok((key.to_string(), to_json(&value.get_item(&key)?, depth + 1)?))).collect()
        }
        _ => unusable("the result is not data"),
    }
}
