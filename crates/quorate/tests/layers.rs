//! Holds the layout of docs/architecture.md: in each crate, a module uses only those before it.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const MOST_MODULES: usize = 12;

const LAYERS: [(&str, &str); 6] = [
    ("quorate-model", "base spec cluster stored observed rpc testing"),
    ("quorate-planner", "render resolve plan diagnose check assess testing"),
    ("quorate-shared", "atomic bounded clock command digest bundle x509 backup endpoint helm http wire"),
    ("quorate-node", "sys runtime pki etcd network virtual_ip balancer host backup handlers helper daemon"),
    ("quorate-kubespray", "limits error text value python yaml vault defaults inventory jinja mapping"),
    ("quorate", "ssh remote output input artifacts observe execute workflow commands"),
];

fn sources(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src")
}

/// Each file's path within `src`, and its code without comments and tests. Tests may use anything.
fn code(root: &Path, folder: &Path) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        if path.is_dir() {
            return code(root, &path);
        }
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let text = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        Vec::from_iter(
            path.extension().filter(|end| *end == "rs").map(|_| (path.strip_prefix(root).unwrap().into(), text)),
        )
    };
    paths.filter(|path| !path.file_stem().unwrap().to_string_lossy().ends_with("tests")).flat_map(read).collect()
}

/// The first name of each path that starts with `prefix`.
fn named_after<'a>(text: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let first = |path: &'a str| path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next();
    let names = |rest: &'a str| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').filter_map(first).collect(),
        None => Vec::from_iter(first(rest)),
    };
    text.split(prefix).skip(1).flat_map(names).collect()
}

fn upward_imports(order: &[&str], path: &Path, text: &str) -> Vec<String> {
    let own = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
    let Some(place) = order.iter().position(|layer| *layer == own) else { return Vec::new() };
    let to_root = "super::".repeat(path.iter().count() - usize::from(path.ends_with("mod.rs")));
    let used = &named_after(text, "crate::") | &named_after(text, &to_root);
    let later = order[place + 1..].iter().filter(|layer| used.contains(*layer));
    later.map(|layer| format!("{} uses {layer}", path.display())).collect()
}

#[test]
fn a_module_uses_only_those_before_it() {
    let mut faults = Vec::new();
    for (name, order) in LAYERS {
        let (order, root) = (Vec::from_iter(order.split(' ')), sources(name));
        let stems = fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().path().file_stem().unwrap().to_owned());
        let modules = stems.map(|stem| stem.into_string().unwrap()).filter(|stem| stem != "lib" && stem != "main");
        assert_eq!(BTreeSet::from_iter(modules), order.iter().map(|layer| layer.to_string()).collect());
        assert!(order.len() <= MOST_MODULES, "{name}");
        faults.extend(code(&root, &root).iter().flat_map(|(path, text)| upward_imports(&order, path, text)));
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn an_upward_import_is_seen_however_it_is_written() {
    for text in ["use crate::high::Thing;", "use crate::{other, high};", "super::super::high::call()"] {
        assert_eq!(upward_imports(&["low", "high"], "low/part.rs".as_ref(), text), ["low/part.rs uses high"]);
    }
}

#[test]
fn hosts_need_no_planner_and_the_importer_only_the_spec() {
    let root = sources("quorate-kubespray");
    for (path, text) in code(&root, &root) {
        assert!(named_after(&text, "quorate_model::").is_subset(&["base", "spec"].into()), "{}", path.display());
    }
    for name in ["quorate-shared", "quorate-node", "quorate-kubespray"] {
        let manifest = fs::read_to_string(sources(name).join("../Cargo.toml")).unwrap();
        assert!(!manifest.split("[dev-dependencies]").next().unwrap().contains("quorate-planner"), "{name}");
    }
}
