//! Prints `data/defaults.txt` from checkouts of kubespray, given oldest first.
//!
//! A name keeps the value of every release's sample, since people copy it and keep it for years, and the roles'
//! default of the last release that has one.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

type Table = BTreeMap<String, BTreeSet<String>>;

fn files(folder: &Path) -> Result<Vec<PathBuf>, Box<dyn Error>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            found.extend(files(&entry.path())?);
        } else if entry.file_type()?.is_file() {
            found.push(entry.path());
        }
    }
    Ok(found)
}

fn add_values(table: &mut Table, path: &Path) -> Result<(), Box<dyn Error>> {
    for (name, digest) in quorate_kubespray::digests(path)? {
        table.entry(name).or_default().insert(digest);
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let commented = Regex::new(r"(?m)^# ?([a-z][a-zA-Z0-9]*_\w+):")?;
    let optional = Regex::new(r"(?:^|[^.\w])([a-z][a-z0-9]*_\w+) *(?:is (?:not |un)?defined|\| *d(?:efault)?\()")?;
    let (mut table, mut roles) = (Table::new(), Table::new());
    for checkout in std::env::args_os().skip(1).map(PathBuf::from) {
        let mut release = Table::new();
        for (folder, is_sample) in [("inventory/sample/group_vars", true), ("roles", false)] {
            for path in files(&checkout.join(folder))? {
                let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
                let is_defaults = path.strip_prefix(&checkout)?.iter().any(|part| part == "defaults");
                if is_sample || is_defaults {
                    add_values(if is_sample { &mut table } else { &mut release }, &path)?;
                }
                for found in if is_sample || is_defaults { &commented } else { &optional }.captures_iter(&text) {
                    table.entry(found[1].to_owned()).or_default();
                }
            }
        }
        roles.extend(release);
    }
    for (name, digests) in roles {
        table.entry(name).or_default().extend(digests);
    }
    println!("# Written by examples/defaults.rs. See \"Keeping the mapping complete\" in docs/kubespray.md.");
    for (name, digests) in table.into_iter().filter(|(name, _)| !name.starts_with("ansible_")) {
        println!("{}", [name].into_iter().chain(digests).collect::<Vec<_>>().join(" "));
    }
    Ok(())
}
