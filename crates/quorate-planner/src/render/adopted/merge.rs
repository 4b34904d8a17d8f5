//! The three-way merge: what differs between two renderings is laid on a document that someone else wrote.
//!
//! All else in that document stays, and merging twice changes nothing more.

use std::collections::BTreeMap;

use quorate_model::base::json::items;
use quorate_model::base::split_image;
use quorate_model::cluster::Overrides;
use serde_json::{Map, Value, json};

/// Lists of text whose order means nothing, and to which others add.
const SETS: [&str; 2] = ["certSANs", "endpoints"];

pub fn merge(theirs: &mut Value, old: &Value, new: &Value) {
    merge_field("", theirs, old, new);
}

/// An absent field is `null`.
fn merge_field(key: &str, theirs: &mut Value, old: &Value, new: &Value) {
    if old == new {
        return;
    }
    let all = |is: &dyn Fn(&Value) -> bool| [&*theirs, old, new].into_iter().all(|value| value.is_null() || is(value));
    if all(&Value::is_object) {
        merge_maps(theirs, old, new);
    } else if key == "command" {
        let (old, new) = (flags(old), flags(new));
        for flag in old.keys().chain(new.keys()).filter(|flag| old.get(*flag) != new.get(*flag)) {
            set_flag(theirs, flag, new.get(flag).map(String::as_str));
        }
    } else if let ("image", Some(own), Some(old), Some(new)) = (key, theirs.as_str(), old.as_str(), new.as_str()) {
        *theirs = json!(moved_image(own, old, new));
    } else if all(&|list| list.is_array() && items(list).iter().all(|item| item["name"].is_string())) {
        merge_named(theirs, old, new);
    } else if SETS.contains(&key) && all(&Value::is_array) {
        let has = |list: &Value, item: &Value| items(list).iter().any(|other| other == item);
        let kept = items(theirs).iter().filter(|item| has(new, item) || !has(old, item));
        let added = items(new).iter().filter(|item| !has(old, item) && !has(theirs, item));
        *theirs = kept.chain(added).cloned().collect();
    } else {
        *theirs = new.clone();
    }
}

fn merge_maps(theirs: &mut Value, old: &Value, new: &Value) {
    let mut fields = theirs.as_object().cloned().unwrap_or_default();
    let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    for key in keys.filter(|key| old[*key] != new[*key]) {
        let mut field = fields.remove(key).unwrap_or_default();
        merge_field(key, &mut field, &old[key], &new[key]);
        if !field.is_null() {
            fields.insert(key.clone(), field);
        }
    }
    let is_gone = fields.is_empty() && (new.is_null() || theirs.is_null());
    *theirs = if is_gone { Value::Null } else { fields.into() };
}

fn merge_named(theirs: &mut Value, old: &Value, new: &Value) {
    let named = |list: &Value, name: &Value| items(list).iter().find(|item| item["name"] == *name).cloned();
    let mut list: Vec<Value> = items(theirs).to_vec();
    list.retain(|item| named(old, &item["name"]).is_none() || named(new, &item["name"]).is_some());
    for wanted in items(new) {
        let before = named(old, &wanted["name"]).unwrap_or_default();
        let is_mounted = |item: &Value| item["mountPath"].is_string() && item["mountPath"] == wanted["mountPath"];
        match list.iter().position(|item| item["name"] == wanted["name"]) {
            Some(index) => merge(&mut list[index], &before, wanted),
            // A pod with two mounts at one path is refused.
            None if before != *wanted && !list.iter().any(is_mounted) => list.push(wanted.clone()),
            None => {}
        }
    }
    *theirs = if list.is_empty() && (new.is_null() || theirs.is_null()) { Value::Null } else { list.into() };
}

/// The repository and the tag move apart, so that a mirror outlasts an upgrade.
pub fn moved_image(own: &str, old: &str, new: &str) -> String {
    let [own_parts, old, new] = [own, old, new].map(split_image);
    let name = if old.0 == new.0 { own_parts.0 } else { new.0 };
    let tag = if old.1 == new.1 { own_parts.1 } else { new.1 };
    if (name, tag) == own_parts { own.to_owned() } else { format!("{name}:{tag}") }
}

fn flag_in(word: &Value) -> Option<(&str, &str)> {
    let flag = word.as_str()?.strip_prefix("--")?;
    Some(flag.split_once('=').unwrap_or((flag, "true")))
}

pub fn flags(command: &Value) -> BTreeMap<String, String> {
    items(command).iter().filter_map(flag_in).map(|(flag, value)| (flag.to_owned(), value.to_owned())).collect()
}

/// Takes the place of every use of the flag, also as `--flag value`. `None` removes it.
pub fn set_flag(command: &mut Value, flag: &str, value: Option<&str>) {
    let is_it = |word: &Value| flag_in(word).is_some_and(|(name, _)| name == flag);
    let bare = json!(format!("--{flag}"));
    let (mut words, mut place, mut follows) = (Vec::new(), None, false);
    for word in items(command) {
        let is_its_value = follows && word.as_str().is_some_and(|word| !word.starts_with('-'));
        follows = *word == bare;
        if is_it(word) {
            place.get_or_insert(words.len());
        } else if !is_its_value {
            words.push(word.clone());
        }
    }
    if let Some(value) = value {
        words.insert(place.unwrap_or(words.len()), json!(format!("--{flag}={value}")));
    }
    *command = words.into();
}

pub fn container(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]
}

pub fn container_mut(pod: &mut Value) -> Option<&mut Map<String, Value>> {
    pod.pointer_mut("/spec/containers/0")?.as_object_mut()
}

/// The merge of a static pod. The user's flags and variables are set even where the renderings agree on them: a host may
/// have missed one, and the other tool's default may not be Quorate's.
pub fn merge_pod(theirs: &Value, old: &Value, new: &Value, user: &Overrides) -> Value {
    let mut old = old.clone();
    let before = with_one_command(theirs);
    let present = flags(&container(&before)["command"]);
    let wanted = flags(&container(new)["command"]);
    if let Some(container) = container_mut(&mut old) {
        for flag in user.args.keys().filter(|flag| present.get(*flag) != wanted.get(*flag)) {
            set_flag(container.entry("command").or_insert(Value::Null), flag, None);
        }
        if let Some(variables) = container.get_mut("env").and_then(Value::as_array_mut) {
            variables.retain(|variable| !variable["name"].as_str().is_some_and(|name| user.env.contains_key(name)));
        }
    }
    let mut merged = before.clone();
    merge(&mut merged, &old, new);
    if merged == before { theirs.clone() } else { merged }
}

/// Flags in `args` would win over those in `command`.
pub fn with_one_command(pod: &Value) -> Value {
    let mut pod = pod.clone();
    if let Some(container) = container_mut(&mut pod) {
        let [command, arguments] = ["command", "args"].map(|field| container.remove(field).unwrap_or_default());
        container.insert("command".to_owned(), items(&command).iter().chain(items(&arguments)).cloned().collect());
    }
    pod
}
