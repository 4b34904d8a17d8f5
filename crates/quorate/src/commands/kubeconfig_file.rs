//! Merges a kubeconfig into the user's file, where other clusters' keys may be the only copies.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use quorate_model::base::json::items;
use quorate_model::base::{text, yaml};
use quorate_shared::{atomic, bounded};
use serde_json::{Value, json};

use crate::output::outcome::Stop;

const MAX_BYTES: usize = 16 << 20;

/// Gives the name of the new context, which becomes the current one.
pub fn merge_into(path: &Path, new: Value, may_replace: bool) -> Result<String, Stop> {
    let refuse =
        |fault: String| Stop::Input(format!("--out names {}, which {fault}. It was not changed", path.display()));
    // A link stays a link.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let merged = merge(read(&target).map_err(refuse)?, new, may_replace).map_err(refuse)?;
    let write = || {
        target.parent().map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
        atomic::write(&target, yaml::to_string(&merged).as_bytes(), 0o600)
    };
    write().map_err(Stop::failed)?;
    Ok(merged["current-context"].as_str().unwrap_or_default().to_owned())
}

/// The error goes on after "which". It never has the parser's words, which could quote a key.
fn read(path: &Path) -> Result<Value, String> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Value::Null),
        Ok(found) if !found.is_file() => return Err("is not a regular file".to_owned()),
        _ => {}
    }
    let bytes = bounded::read(path, MAX_BYTES).map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() > MAX_BYTES {
        return Err(format!("is over the limit of {} MiB", MAX_BYTES >> 20));
    }
    let decoded = text::decode(&bytes);
    if let Some(line) = decoded.bad_line {
        return Err(format!("is not UTF-8 at line {line}"));
    }
    serde_saphyr::from_str(&decoded.text).map_err(|error| match error.location() {
        Some(place) => format!("is not valid YAML at line {}", place.line()),
        None => "is not valid YAML".to_owned(),
    })
}

fn merge(old: Value, mut new: Value, may_replace: bool) -> Result<Value, String> {
    const LISTS: [&str; 3] = ["clusters", "contexts", "users"];
    // Every cluster's administrator has the same name, and a context's is the cluster's own.
    let context = new["current-context"].clone();
    for pointer in ["/users/0/name", "/contexts/0/context/user"] {
        new.pointer_mut(pointer).into_iter().for_each(|name| name.clone_from(&context));
    }
    if old.is_null() {
        return Ok(new);
    } else if old["kind"] != "Config" || LISTS.iter().any(|list| !old[list].is_null() && !old[list].is_array()) {
        return Err("is not a kubeconfig".to_owned());
    }
    let own = &new["clusters"][0];
    let has_other_ca = |other: &Value| {
        other["name"] == own["name"]
            && other["cluster"]["certificate-authority-data"] != own["cluster"]["certificate-authority-data"]
    };
    let is_anothers = |other: &Value| {
        other["context"]["cluster"] != own["name"] && (other["name"] == context || other["context"]["user"] == context)
    };
    if !may_replace
        && (items(&old["clusters"]).iter().any(has_other_ca) || items(&old["contexts"]).iter().any(is_anothers))
    {
        return Err(format!(
            "has {} with another CA, or its names for another cluster: name another file, or replace them with --yes",
            own["name"]
        ));
    }
    let mut merged = old;
    for list in LISTS {
        let (mut own, others) = (new[list][0].take(), items(&merged[list]).to_vec());
        let (same, others): (Vec<Value>, Vec<Value>) =
            others.into_iter().partition(|other| other["name"] == own["name"]);
        if let Some(namespace) = same.first().and_then(|earlier| earlier.pointer("/context/namespace")) {
            own["context"]["namespace"] = namespace.clone();
        }
        merged[list] = json!([vec![own], others].concat());
    }
    merged["current-context"] = context;
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(name: &str, site: &str) -> Value {
        let context = format!("admin@{name}");
        json!({
            "kind": "Config",
            "clusters": [{"name": name, "cluster": {"server": site, "certificate-authority-data": site}}],
            "users": [{"name": "admin", "user": {"client-key-data": site}}],
            "contexts": [{"name": context, "context": {"cluster": name, "user": "admin"}}],
            "current-context": context,
        })
    }

    #[test]
    fn no_other_clusters_key_is_overwritten() {
        let merged = merge(config("test", "a"), config("prod", "b"), false).unwrap();
        let keys: Vec<&Value> = items(&merged["users"]).iter().map(|user| &user["user"]["client-key-data"]).collect();
        assert_eq!(keys, ["b", "a"]);
        assert_eq!(merge(merged.clone(), config("prod", "b"), false).as_ref(), Ok(&merged));
        assert!(merge(merged.clone(), config("prod", "c"), false).unwrap_err().contains("--yes"));
        assert_eq!(merge(merged, config("prod", "c"), true).unwrap()["clusters"][0]["cluster"]["server"], "c");
        assert!(merge(json!({"name": "prod", "hosts": []}), config("prod", "b"), true).is_err());
    }
}
