//! Which files make up an inventory, and which form each has.

use std::path::Path;

use quorate_model::base::Code;

use super::{Inventory, ini, tree};
use crate::error::{InventoryError, Place, Result};
use crate::text::Walk;
use crate::value::{Raw, Source};
use crate::vault::Vault;
use crate::yaml;

/// Ansible's own folders, and those that kubespray keeps beside an inventory.
const SKIPPED_NAMES: [&str; 6] = ["group_vars", "host_vars", "vars_plugins", "artifacts", "credentials", "patches"];
const SKIPPED_ENDINGS: [&str; 15] = [
    "~", "#", ".bak", ".cfg", ".creds", ".gpg", ".md", ".orig", ".pyc", ".pyo", ".retry", ".rpm", ".rst", ".swp",
    ".txt",
];

const SIGNS: [&str; 8] = ["hosts", "inventory", "all", "children", "vars", "etcd", "kube_", "ansible_"];

pub fn read(path: &Path, vault: &Vault) -> Result<Inventory> {
    let mut inventory = Inventory::new(&Place::file(path.display()))?;
    if path.is_dir() {
        folder(&mut inventory, path, vault, &mut Walk::default(), 0)?;
    } else {
        let (text, source) = vault.read(path)?;
        file(&mut inventory, &text, &source, false)?;
    }
    inventory.reconcile()?;
    inventory.depths()?;
    Ok(inventory)
}

fn folder(inventory: &mut Inventory, path: &Path, vault: &Vault, walk: &mut Walk, depth: usize) -> Result<()> {
    for (name, path) in walk.list(path, depth)? {
        let has_skipped_ending = SKIPPED_ENDINGS.iter().any(|ending| name.ends_with(ending));
        if name.starts_with('.') || SKIPPED_NAMES.contains(&name.as_str()) || has_skipped_ending {
            continue;
        }
        if path.is_dir() {
            folder(inventory, &path, vault, walk, depth + 1)?;
            continue;
        }
        let usual = path.extension().is_none_or(|ending| ["ini", "yml", "yaml", "json"].iter().any(|e| ending == *e));
        let read = vault.read(&path);
        // A file with a foreign ending counts only if the whole of it is an inventory.
        let parses = |(text, source): &(String, Source)| {
            Inventory::new(&source.place).and_then(|mut scratch| file(&mut scratch, text, source, true)).is_ok()
        };
        // Ansible skips whatever it cannot read. What was meant for an inventory must not go unnoticed.
        let is_meant = |(text, _): &(String, Source)| {
            let is_manifest = text.lines().any(|line| line.starts_with("apiVersion:"));
            text.starts_with("#!")
                || !is_manifest
                    && SIGNS.iter().any(|sign| {
                        name.contains(sign)
                            || text.contains(&format!("{sign}:"))
                            || text.contains(&format!("[{sign}"))
                            || sign.ends_with('_') && text.contains(sign)
                    })
        };
        if usual && read.as_ref().map_or(name.contains('.') || SIGNS.iter().any(|sign| name.contains(sign)), is_meant)
            || read.as_ref().is_ok_and(parses)
        {
            let (text, source) = read?;
            file(inventory, &text, &source, true)?;
        } else {
            let message = format!("{} is not a static inventory, and is ignored", path.display());
            inventory.mistakes.note(Code::InventoryIgnored, message, "move it out, or name the inventory file itself");
        }
    }
    Ok(())
}

fn file(inventory: &mut Inventory, text: &str, source: &Source, in_folder: bool) -> Result<()> {
    if text.starts_with("#!") {
        return Err(dynamic(&source.place));
    }
    yaml::refuse_fence(text, source)?;
    if !looks_like_yaml(text) {
        return ini::parse(inventory, text, source);
    }
    let document = yaml::parse(text, source)?;
    let has_api_version =
        |entry: &crate::value::Entry| entry.key == "apiVersion" && matches!(entry.value, Raw::Text(_));
    if matches!(&document.root, Raw::Map(entries) if entries.iter().any(has_api_version)) {
        // An overlay, a kubeconfig or a manifest may lie beside the inventory.
        let error = source.place.error("is not an Ansible inventory", "pass a cluster.yaml with -f, not with -i");
        return if in_folder { Ok(()) } else { Err(error) };
    }
    inventory.mistakes.repeated_keys(&document, source);
    tree::parse(inventory, document.root, source)
}

pub(super) fn dynamic(place: &Place) -> InventoryError {
    let fix = "save it as a static one with `ansible-inventory -i SOURCE --list --yaml`, and pass that file";
    place.error("this is a dynamic inventory, and Quorate runs no scripts or plugins", fix)
}

/// By content, since endings are often wrong.
fn looks_like_yaml(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', ';']));
    let mut words = lines.next().unwrap_or_default().split_whitespace();
    let first = words.next().unwrap_or_default();
    let is_key =
        !first.starts_with('[') && (first.ends_with(':') && !first.ends_with("::") || words.next() == Some(":"));
    is_key || first.starts_with(['-', '{', '%'])
}
