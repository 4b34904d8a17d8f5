//! Values as they are written, before any template runs or anything is decrypted.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use quorate_model::spec::Origin;
use serde_json::{Value as Json, json};

use crate::error::{Place, quoted};

#[derive(Clone, PartialEq)]
pub enum Raw {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// May hold a template.
    Text(String),
    /// Tagged `!unsafe`: never a template.
    Verbatim(String),
    /// Tagged `!vault`.
    Encrypted(String),
    List(Vec<Raw>),
    Map(Vec<Entry>),
}

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Raw,
}

impl Raw {
    /// As `ansible-inventory --list` prints it.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Null => Json::Null,
            Self::Bool(value) => json!(value),
            Self::Int(value) => json!(value),
            Self::Float(value) => json!(value),
            Self::Text(text) | Self::Verbatim(text) => json!(text),
            Self::Encrypted(text) => json!({"__ansible_vault": text}),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(entries) => entries.iter().map(|entry| (entry.key.clone(), entry.value.to_json())).collect(),
        }
    }

    /// The text of a scalar that is used as a key.
    pub fn into_key(self) -> Option<String> {
        match self {
            Self::Text(text) | Self::Verbatim(text) => Some(text),
            Self::Null | Self::Bool(_) | Self::Int(_) | Self::Float(_) => Some(self.to_json().to_string()),
            Self::Encrypted(_) | Self::List(_) | Self::Map(_) => None,
        }
    }
}

/// What Ansible's `bool` filter takes for true and false.
pub fn truth(value: &Json) -> Option<bool> {
    match value {
        Json::Bool(value) => Some(*value),
        Json::Number(_) | Json::String(_) => match scalar_text(value)?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        },
        _ => None,
    }
}

pub fn scalar_text(value: &Json) -> Option<String> {
    match value {
        Json::String(text) => Some(text.clone()),
        Json::Bool(_) | Json::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

/// One definition of a variable. It has no `Debug`, since its value may come from an encrypted file.
pub struct Variable {
    pub name: String,
    pub value: Raw,
    pub place: Place,
    pub from_encrypted_file: bool,
}

impl Variable {
    /// Tells this definition from every other one.
    pub fn id(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }

    pub fn is_role_default(&self) -> bool {
        self.place.line == 0
    }

    pub fn origin(&self) -> Origin {
        Origin { file: self.place.file.to_string(), line: self.place.line, key: self.name.clone() }
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_role_default() {
            write!(f, "{} ({})", quoted(&self.name), self.place)
        } else {
            write!(f, "{} at {}", quoted(&self.name), self.place)
        }
    }
}

/// The variables of one level of precedence.
#[derive(Default)]
pub struct Layer {
    current: BTreeMap<String, Arc<Variable>>,
    replaced: Vec<Arc<Variable>>,
}

impl Layer {
    /// Returns the earlier definition, if it had another value.
    pub fn set(&mut self, variable: Arc<Variable>) -> Option<Arc<Variable>> {
        let earlier = self.current.insert(variable.name.clone(), variable.clone())?;
        (earlier.value.to_json() != variable.value.to_json()).then(|| {
            self.replaced.push(earlier.clone());
            earlier
        })
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Variable>> {
        self.current.get(name)
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_empty()
    }

    /// Every definition, the replaced ones first.
    pub fn definitions(&self) -> impl Iterator<Item = &Arc<Variable>> {
        self.replaced.iter().chain(self.current.values())
    }
}

/// A file that is being read.
#[derive(Clone)]
pub struct Source {
    pub place: Place,
    pub encrypted: bool,
}

impl Source {
    pub fn variable(&self, Entry { key, line, value }: Entry) -> Arc<Variable> {
        Arc::new(Variable { name: key, value, place: self.place.at(line), from_encrypted_file: self.encrypted })
    }
}
