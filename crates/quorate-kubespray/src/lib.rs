//! Turns a kubespray inventory into a Quorate spec, without Python or Ansible.
//!
//! `inventory` reads hosts, groups and variables as Ansible does, `jinja` evaluates the variables that are asked for,
//! and `mapping` asks for those that kubespray gives a meaning.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

mod defaults;
mod error;
mod inventory;
mod jinja;
pub mod limits;
mod mapping;
mod python;
mod text;
mod value;
mod vault;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

pub use error::InventoryError;
use error::{Place, Result};
use inventory::Variables;
pub use mapping::{Imported, Outcome, VariableReport, variables_table};
use serde_json::{Map, Value as Json, json};
pub use vault::AskPassword;
use vault::Vault;

/// Room for the deepest templates that the limits allow, whatever the caller's thread has.
const STACK_BYTES: usize = 64 << 20;

/// Reads the inventory file or folder at `path`.
pub fn import(path: &Path, ask: AskPassword) -> Result<Imported> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let started = thread.spawn_scoped(scope, || mapping::import(path, Vault::new(ask)));
        let failed =
            |error| Place::file(path.display()).error(format!("cannot start a thread: {error}"), "free some memory");
        started.map_err(failed)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Each group's `hosts` and `children`, and each host's variables unevaluated: what `ansible-inventory --list` gives.
pub fn list(path: &Path, ask: AskPassword) -> Result<Json> {
    let vault = Vault::new(ask);
    let variables = Variables::new(inventory::read(path, &vault)?, path, vault)?;
    let inventory = &variables.inventory;
    let mut listing = Map::new();
    for group in &inventory.groups {
        let hosts: Vec<_> = group.hosts.iter().map(|&host| &inventory.hosts[host].name).collect();
        let children: Vec<_> = group.children.iter().map(|&child| &inventory.groups[child].name).collect();
        listing.insert(group.name.clone(), json!({"hosts": hosts, "children": children}));
    }
    let mut hostvars = BTreeMap::new();
    for (id, host) in inventory.hosts.iter().enumerate() {
        let layers = variables.own_layers(id)?.into_iter().chain(variables.group_layers(id)?);
        let values = layers.rev().flat_map(value::Layer::definitions).map(|found| (&found.name, found.value.to_json()));
        hostvars.insert(&host.name, values.collect::<BTreeMap<_, _>>());
    }
    listing.insert("_meta".to_owned(), json!({"hostvars": hostvars}));
    Ok(listing.into())
}

/// The names in a file of variables, each with the digest by which its value is recognised as a default.
pub fn digests(path: &Path) -> Result<Vec<(String, String)>> {
    let source = value::Source { place: Place::file(path.display()), encrypted: false };
    let value::Raw::Map(entries) = yaml::parse(&text::read(path)?, &source)?.root else { return Ok(Vec::new()) };
    Ok(entries.into_iter().map(|entry| (entry.key, defaults::digest(&entry.value.to_json()))).collect())
}
