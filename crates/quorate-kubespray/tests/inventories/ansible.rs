//! Agreement with `ansible-inventory --list`, which reads files and contacts no host.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{FIXTURES, fixture, generate, password, write};

fn ansibles(path: &Path) -> Value {
    let home = write(&[("ansible.cfg", "")]);
    let output = Command::new("ansible-inventory")
        .args(["--list", "--vault-password-file"])
        .arg(fixture("vault-password"))
        .arg("-i")
        .arg(path)
        .env("ANSIBLE_CONFIG", home.path().join("ansible.cfg"))
        .env("ANSIBLE_HOME", home.path())
        .env("ANSIBLE_INVENTORY_ENABLED", "yaml,ini")
        .env("ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "true")
        .env("LC_ALL", "C.UTF-8")
        .stdin(Stdio::null())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}: {}", path.display(), String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Ansible marks text that is not a template.
fn unmarked(value: &Value) -> Value {
    match value {
        Value::Object(map) if map.contains_key("__ansible_unsafe") => map["__ansible_unsafe"].clone(),
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), unmarked(value))).collect(),
        Value::Array(items) => items.iter().map(unmarked).collect(),
        other => other.clone(),
    }
}

/// One fact for each key, leaving out what is empty, as Ansible mostly does. The order of a group's hosts counts.
fn facts(listing: &Value) -> BTreeMap<String, Value> {
    let mut facts = BTreeMap::new();
    for (group, content) in listing.as_object().unwrap().iter().filter(|(name, _)| *name != "_meta") {
        for child in content["children"].as_array().into_iter().flatten() {
            facts.insert(format!("{child} is a child of {group}"), json!(true));
        }
        if group != "all" && content["hosts"].as_array().is_some_and(|hosts| !hosts.is_empty()) {
            facts.insert(format!("the hosts of {group}"), content["hosts"].clone());
        }
    }
    for (host, variables) in listing["_meta"]["hostvars"].as_object().unwrap() {
        for (name, value) in variables.as_object().unwrap() {
            facts.insert(format!("{name} of {host}"), unmarked(value));
        }
    }
    facts
}

fn assert_agreement(path: &Path, label: &str) {
    let (ours, theirs) = (facts(&quorate_kubespray::list(path, password()).unwrap()), facts(&ansibles(path)));
    assert!(theirs.len() > 3, "{label}: Ansible found next to nothing");
    for key in ours.keys().chain(theirs.keys()) {
        assert_eq!(ours.get(key), theirs.get(key), "{label}: {key}, ours and Ansible's");
    }
}

#[test]
#[ignore = "needs ansible-inventory, from ansible-core 2.19 or later"]
fn the_fixtures_agree() {
    FIXTURES.iter().for_each(|name| assert_agreement(&fixture(name), name));
}

#[test]
#[ignore = "needs ansible-inventory, from ansible-core 2.19 or later"]
fn generated_inventories_agree() {
    for seed in 0..crate::fuzz::runs("QUORATE_ANSIBLE_RUNS", 6) {
        assert_agreement(write(&generate::inventory(seed)).path(), &format!("seed {seed}"));
    }
}
