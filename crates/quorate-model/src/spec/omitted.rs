//! The one rule for a field that is left out: it keeps the value that runs, at every depth.
//!
//! A list, and a map with the user's own keys, is one value. So is the set of registries, but each has fields.

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::fields::is_free_map;
use crate::spec::Spec;

/// A spec or a section of one, with each field that it omits taken from `kept`.
pub fn filled<T: Serialize + DeserializeOwned>(written: &T, kept: &T) -> T {
    let mut whole = json!(written);
    fill("", &mut whole, &json!(kept));
    serde_json::from_value(whole).expect("each field is that of a valid spec")
}

fn fill(field: &str, written: &mut Value, kept: &Value) {
    match written {
        Value::Null => written.clone_from(kept),
        Value::Object(fields) if !is_free_map(field) => {
            // Where a section leaves its unset fields out, `kept` may have more.
            for name in kept.as_object().into_iter().flatten().map(|(name, _)| name).filter(|_| field != "registries") {
                fields.entry(name).or_insert(Value::Null);
            }
            fields.iter_mut().for_each(|(name, value)| fill(name, value, &kept[name]));
        }
        _ => {}
    }
}

/// The paths of the fields that `written` omits and in which `kept` differs from `fresh`, each with its value in
/// `fresh`. A section that `fresh` lacks counts as one field.
pub fn differing(written: &Value, kept: &Value, fresh: &Value) -> Vec<(Vec<String>, Value)> {
    let mut found = Vec::new();
    for (name, kept) in kept.as_object().into_iter().flatten().filter(|(name, kept)| **kept != fresh[name]) {
        let (written, fresh) = (&written[name], &fresh[name]);
        let is_one_value = is_free_map(name) || written.is_null() && (fresh.is_null() || name == "registries");
        if kept.is_object() && !is_one_value {
            let within = differing(written, kept, fresh).into_iter();
            found.extend(within.map(|(path, fresh)| ([name.clone()].into_iter().chain(path).collect(), fresh)));
        } else if written.is_null() && !kept.is_null() {
            found.push((vec![name.clone()], fresh.clone()));
        }
    }
    found
}

/// Adds the dotted path of each section and field that is written.
pub fn written_paths(written: &Value, prefix: &str, paths: &mut BTreeSet<String>) {
    for (name, value) in written.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        paths.insert(format!("{prefix}{name}"));
        if !is_free_map(name) {
            written_paths(value, &format!("{prefix}{name}."), paths);
        }
    }
}

impl Spec {
    /// Without what is no setting of the cluster's, or cannot be copied.
    pub fn only_settings(&self) -> Self {
        let (hosts, groups, addons, ssh, artifacts) = Default::default();
        Self { hosts, groups, addons, ssh, artifacts, waive: None, ..self.clone() }
    }
}
