//! Evaluates a variable when it is asked for, with the variables that it refers to and no others.

mod addresses;
mod context;
mod filters;
mod guard;
mod meter;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use minijinja::{Environment, ErrorKind, Value};
use serde_json::Value as Json;

use self::context::Context;
use self::guard::{Guarded, Refusal};
use self::meter::{Meter, Output};
use crate::error::{InventoryError, quoted};
use crate::inventory::{HostId, Variables};
use crate::limits;
use crate::value::{Raw, Variable};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Secrecy {
    #[default]
    Plain,
    /// Made from something decrypted: it may be carried, and is never quoted.
    Decrypted,
    /// Made from a password: it is never carried either.
    Password,
}

#[derive(Clone)]
pub enum Failure {
    /// Which `default` can make up for.
    Undefined(String),
    Unevaluable(String),
    Fatal(InventoryError),
}

/// What went into a value.
#[derive(Default)]
pub struct Trace {
    pub secrecy: Secrecy,
    /// Whether another host of the same groups could get another value.
    pub depends_on_host: bool,
    pub definitions: Vec<Arc<Variable>>,
}

#[derive(Default)]
struct Run {
    trace: Trace,
    stack: Vec<(HostId, Arc<Variable>)>,
    /// The engine's callbacks cannot return our errors, so they leave them here.
    failure: Option<Failure>,
    last_undefined: Option<String>,
}

pub struct Evaluator {
    pub variables: Variables,
    /// The names that some host defines for itself.
    per_host: HashSet<String>,
    environment: OnceLock<Environment<'static>>,
    meter: Arc<Meter>,
    run: Mutex<Run>,
    decrypted: Mutex<HashMap<String, String>>,
    members: Vec<OnceLock<Value>>,
    /// By definition and profile, the values that are the same for all its hosts.
    shared: Mutex<HashMap<(usize, usize), Json>>,
    /// The size of all values that were asked for.
    bytes: std::sync::atomic::AtomicUsize,
}

impl std::fmt::Debug for Evaluator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("inventory")
    }
}

/// Whether a variable or key is named like something that opens a door.
pub fn names_a_password(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let last = name.rsplit(['_', '-']).next().unwrap_or_default();
    let is_path = ["file", "path", "dir"].contains(&last);
    !is_path
        && (["pass", "pwd", "pw", "key"].contains(&last)
            || ["passw", "secret", "token"].iter().any(|w| name.contains(w)))
}

impl Evaluator {
    pub fn new(variables: Variables, per_host: HashSet<String>) -> Arc<Self> {
        Arc::new(Self {
            members: variables.inventory.groups.iter().map(|_| OnceLock::new()).collect(),
            variables,
            per_host,
            environment: OnceLock::new(),
            meter: Arc::default(),
            run: Mutex::default(),
            decrypted: Mutex::default(),
            shared: Mutex::default(),
            bytes: 0.into(),
        })
    }

    pub fn is_per_host(&self, name: &str) -> bool {
        self.per_host.contains(name)
    }

    pub fn evaluate(self: &Arc<Self>, host: HostId, variable: &Arc<Variable>) -> (Result<Json, Failure>, Trace) {
        self.meter.start_variable();
        let value = self.variable(host, variable).and_then(|value| {
            let bytes = size(&value);
            if self.bytes.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed) + bytes <= limits::SETTINGS_BYTES {
                return Ok(value);
            }
            let message = format!(
                "{} brings all hosts' settings together past the limit of {} MiB",
                quoted(&variable.name),
                limits::SETTINGS_BYTES >> 20
            );
            Err(Failure::Fatal(variable.place.error(message, "make it smaller, or give it to fewer hosts")))
        });
        (value, std::mem::take(&mut *self.run()).trace)
    }

    fn run(&self) -> MutexGuard<'_, Run> {
        self.run.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn taint(&self, secrecy: Secrecy) {
        let trace = &mut self.run().trace;
        trace.secrecy = trace.secrecy.max(secrecy);
    }

    fn taint_decrypted(&self, variable: &Variable) {
        // `db_password: "{{ vault_a }}"` is a password too.
        let by_name =
            names_a_password(&variable.name) || self.run().stack.iter().any(|(_, v)| names_a_password(&v.name));
        self.taint(if by_name { Secrecy::Password } else { Secrecy::Decrypted });
    }

    /// A variable that a template uses. Each host may use one that goes through all hosts.
    fn referred(self: &Arc<Self>, host: HostId, variable: &Arc<Variable>) -> Result<Json, Failure> {
        let (key, shared) = ((variable.id(), self.variables.profile(host)), || {
            self.shared.lock().unwrap_or_else(PoisonError::into_inner)
        });
        if let Some(value) = shared().get(&key).cloned() {
            self.run().trace.definitions.push(variable.clone());
            return Ok(value);
        }
        let before = {
            let trace = &mut self.run().trace;
            (std::mem::take(&mut trace.depends_on_host), std::mem::take(&mut trace.secrecy), trace.definitions.len())
        };
        let value = self.variable(host, variable);
        let trace = &mut self.run().trace;
        // Only what is dear is kept, since a second use is not traced to its sources.
        if let Ok(value) = &value
            && !trace.depends_on_host
            && trace.definitions.len() - before.2 > 100
            && trace.secrecy == Secrecy::Plain
        {
            shared().insert(key, value.clone());
        }
        (trace.depends_on_host, trace.secrecy) = (trace.depends_on_host || before.0, trace.secrecy.max(before.1));
        value
    }

    /// As in Ansible, an undefined part matters only to a template that uses that part.
    fn part(self: &Arc<Self>, host: HostId, variable: &Variable, raw: &Raw) -> Result<Json, Failure> {
        let (value, mut run) = (self.value(host, variable, raw), self.run());
        match value {
            Err(Failure::Undefined(what)) if run.stack.len() > 1 => {
                run.last_undefined = Some(what);
                Ok(context::UNDEFINED.into())
            }
            value => value,
        }
    }

    fn variable(self: &Arc<Self>, host: HostId, variable: &Arc<Variable>) -> Result<Json, Failure> {
        {
            let mut run = self.run();
            if run.stack.iter().any(|(other, open)| *other == host && open.id() == variable.id()) {
                return Err(Failure::Unevaluable(format!("{variable} refers to itself")));
            }
            if run.stack.len() > limits::REFERENCE_DEPTH {
                let limit = limits::REFERENCE_DEPTH;
                return Err(over_limit(
                    variable,
                    &format!("is reached through more than the limit of {limit} variables"),
                ));
            }
            run.stack.push((host, variable.clone()));
            run.trace.depends_on_host |= self.is_per_host(&variable.name);
            run.trace.definitions.push(variable.clone());
        }
        if variable.name.starts_with("ansible_") && variable.name.contains("_pass") {
            self.taint(Secrecy::Password);
        } else if variable.from_encrypted_file {
            self.taint_decrypted(variable);
        }
        let value = self.value(host, variable, &variable.value);
        self.run().stack.pop();
        value
    }

    fn value(self: &Arc<Self>, host: HostId, variable: &Variable, raw: &Raw) -> Result<Json, Failure> {
        match raw {
            Raw::Text(text) if guard::is_template(text) => self.render(host, variable, text),
            Raw::Encrypted(envelope) => self.decrypt(variable, envelope).map(Json::String),
            Raw::List(items) => items.iter().map(|item| self.part(host, variable, item)).collect(),
            Raw::Map(entries) => {
                entries.iter().map(|entry| Ok((entry.key.clone(), self.part(host, variable, &entry.value)?))).collect()
            }
            plain => Ok(plain.to_json()),
        }
    }

    fn decrypt(&self, variable: &Variable, envelope: &str) -> Result<String, Failure> {
        self.taint_decrypted(variable);
        // Deriving the key is slow on purpose, and every host may ask for the same value.
        let mut decrypted = self.decrypted.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(text) = decrypted.get(envelope) {
            return Ok(text.clone());
        }
        let bytes = self.variables.vault.decrypt(envelope, &variable.place).map_err(Failure::Fatal)?;
        let not_text = |_| variable.place.error("the encrypted value is not UTF-8", "encrypt it again as UTF-8");
        let text = String::from_utf8(bytes).map_err(not_text).map_err(Failure::Fatal)?;
        decrypted.insert(envelope.to_owned(), text.clone());
        Ok(text)
    }

    fn render(self: &Arc<Self>, host: HostId, variable: &Variable, source: &str) -> Result<Json, Failure> {
        let guarded = guard::guard(source).map_err(|refusal| match refusal {
            Refusal::Unsupported(why) => Failure::Unevaluable(why.to_owned()),
            Refusal::Limit(limit) => over_limit(variable, &limit),
        })?;
        let environment = self.environment.get_or_init(|| filters::environment(&self.meter));
        let context = Value::from_object(Context { evaluator: self.clone(), host, with_role_defaults: true });
        let result = self.meter.spend(50 + source.len()).and_then(|()| match &guarded {
            Guarded::Expression(expression) => {
                let value = environment.compile_expression(expression)?.eval(context)?;
                // Only an `if` without `else` gets an undefined value past the guard.
                if value.is_undefined() { Ok(Json::from("")) } else { context::to_json(&value, 0) }
            }
            Guarded::Template(template) => {
                let mut output = Output::default();
                environment.template_from_str(template)?.render_captured_to(context, &mut output)?;
                Ok(Json::from(String::from_utf8_lossy(&output.0)))
            }
        });
        let mut run = self.run();
        if let Some(failure) = run.failure.take() {
            return Err(failure);
        }
        if let Some(limit) = self.meter.passed() {
            return Err(over_limit(variable, &limit));
        }
        result.map_err(|error| match (error.kind(), error.detail()) {
            (ErrorKind::UndefinedError, _) => {
                Failure::Undefined(run.last_undefined.take().unwrap_or_else(|| "a value that it uses".to_owned()))
            }
            (ErrorKind::WriteFailure, _) => over_limit(
                variable,
                &format!("prints more than the limit of {} MiB", limits::TEMPLATE_OUTPUT_BYTES >> 20),
            ),
            (kind, Some(detail)) if run.trace.secrecy == Secrecy::Plain => {
                Failure::Unevaluable(format!("{kind}: {}", detail.chars().take(200).collect::<String>().escape_debug()))
            }
            (kind, _) => Failure::Unevaluable(kind.to_string()),
        })
    }
}

fn size(value: &Json) -> usize {
    16 + match value {
        Json::String(text) => text.len(),
        Json::Array(items) => items.iter().map(size).sum(),
        Json::Object(fields) => fields.iter().map(|(key, value)| key.len() + size(value)).sum(),
        _ => 0,
    }
}

fn over_limit(variable: &Variable, limit: &str) -> Failure {
    let message = format!("the template of {} {limit}", quoted(&variable.name));
    Failure::Fatal(variable.place.error(message, "simplify it, or write the value out"))
}
