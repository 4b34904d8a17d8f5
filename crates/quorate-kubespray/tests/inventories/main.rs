//! Whole inventories, from files to a spec.

// The helpers below run only in tests.
#![allow(clippy::unwrap_used)]

mod addons;
mod ansible;
mod fuzz;
mod generate;
mod limits;
mod mapping;
mod mistakes;
mod pulling;
mod secrets;
mod templates;
mod untidy;
mod week;

use std::fs;
use std::path::{Path, PathBuf};

use quorate_kubespray::{AskPassword, Imported, InventoryError};
use quorate_model::base::{Finding, Secret};
use quorate_model::spec;
use serde_json::{Value, json};

/// Every inventory in the repository.
const FIXTURES: [&str; 7] = [
    "ini-forms",
    "yaml-forms",
    "old-names/inventory.cfg",
    "several-files",
    "vault",
    "../../../../examples/kubespray/two-addresses",
    "../../../../examples/kubespray/vip-metallb-cilium",
];

const ONE_HOST: &str = "[kube_control_plane]\nn1\n[etcd]\nn1\n[kube_node]\nn1\n";

/// Paths in a folder, with their content.
type Files = Vec<(PathBuf, Vec<u8>)>;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn password() -> AskPassword {
    Box::new(|| Ok(Some(Secret::new(include_str!("../fixtures/vault-password").trim()))))
}

fn import(path: &Path) -> Result<Imported, InventoryError> {
    quorate_kubespray::import(path, password())
}

fn write<P: AsRef<Path>, C: AsRef<[u8]>>(files: &[(P, C)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

/// A fixture's files, and the path to import within their folder.
fn files_of(name: &str) -> (Files, PathBuf) {
    let path = fixture(name);
    let root = if path.is_dir() { &path } else { path.parent().unwrap() };
    let (mut files, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if entry.is_dir() {
                folders.push(entry);
            } else {
                files.push((entry.strip_prefix(root).unwrap().to_owned(), fs::read(entry).unwrap()));
            }
        }
    }
    files.sort();
    (files, path.strip_prefix(root).unwrap().to_owned())
}

fn import_files(files: &[(&str, &str)]) -> Result<Imported, InventoryError> {
    import(write(files).path())
}

/// One host with every role, and these variables.
fn with_variables(variables: &str) -> Result<Imported, InventoryError> {
    import_files(&[("hosts.ini", ONE_HOST), ("group_vars/all.yml", variables)])
}

fn field(imported: &Imported, pointer: &str) -> Value {
    json!(imported.spec).pointer(pointer).cloned().unwrap_or_default()
}

fn codes(findings: &[Finding]) -> Vec<&'static str> {
    findings.iter().map(|finding| finding.code.as_str()).collect()
}

/// All that a user can get to see.
fn shown(imported: &Imported, folder: &Path) -> String {
    let mut text = spec::to_yaml(&imported.spec, false);
    text.extend(imported.report.iter().map(|row| format!("# {row}\n")));
    for Finding { code, severity, hosts, message, details, fix, .. } in &imported.findings {
        text += &format!("{severity:?}[{code}] on {} hosts: {message}\n", hosts.len());
        text.extend(details.iter().map(|detail| format!("  {detail}\n")));
        text += &format!("  fix: {fix}\n");
    }
    text.replace(&format!("{}/", folder.display().to_string().trim_end_matches('/')), "")
}
