//! Which definition of a variable a host sees: `group_vars`, `host_vars` and Ansible's precedence.
//!
//! Files are read when a host that they apply to is first asked about, so an encrypted file of some other group
//! needs no password.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use quorate_model::base::{Code, Finding};

use super::{ALL, GroupId, HostId, Inventory, Mistakes};
use crate::error::{Place, Result};
use crate::text::Walk;
use crate::value::{Layer, Raw, Variable};
use crate::vault::Vault;
use crate::{limits, yaml};

/// In the order that Ansible tries them. It reads the first that exists.
const ENDINGS: [&str; 4] = ["", ".yml", ".yaml", ".json"];

pub struct Variables {
    pub inventory: Inventory,
    pub folder: PathBuf,
    pub vault: Vault,
    group_files: Files,
    host_files: Files,
    /// Hosts with the same groups share a profile: those groups and their ancestors, weakest first.
    profiles: Vec<Vec<GroupId>>,
    profile_of: Vec<usize>,
    mistakes: Mutex<Mistakes>,
}

/// `group_vars` or `host_vars`.
struct Files {
    entries: BTreeMap<String, PathBuf>,
    layers: Vec<OnceLock<Result<Layer>>>,
}

impl Files {
    fn list(folder: &Path, owners: usize) -> Result<Self> {
        let entries = if folder.is_dir() { Walk::default().list(folder, 0)? } else { Vec::new() };
        Ok(Self { entries: entries.into_iter().collect(), layers: (0..owners).map(|_| OnceLock::new()).collect() })
    }

    fn of<'a>(&'a self, owner: &'a str) -> impl Iterator<Item = &'a PathBuf> {
        let endings = if self.entries.is_empty() { &[][..] } else { &ENDINGS };
        endings.iter().filter_map(move |ending| self.entries.get(&format!("{owner}{ending}")))
    }

    /// Each entry with the group or host that it is named after.
    fn owners(&self) -> impl Iterator<Item = (&str, &PathBuf)> {
        self.entries.iter().filter(|(name, _)| !is_leftover(name)).filter_map(|(name, path)| {
            let stem = ENDINGS[1..].iter().find_map(|ending| name.strip_suffix(ending));
            Some((stem.or((path.is_dir() || !name.contains('.')).then_some(name))?, path))
        })
    }
}

fn is_leftover(name: &str) -> bool {
    name.starts_with('.') || name.ends_with('~')
}

impl Variables {
    pub fn new(mut inventory: Inventory, path: &Path, vault: Vault) -> Result<Self> {
        inventory.reconcile()?;
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) }.to_owned();
        let depths = inventory.depths()?;
        let (mut profiles, mut profile_of, mut known, mut size) = (Vec::new(), Vec::new(), HashMap::new(), 0);
        for host in &inventory.hosts {
            let direct: Vec<GroupId> = host.groups.iter().map(|(group, _)| *group).collect();
            profile_of.push(*known.entry(direct).or_insert_with_key(|direct| {
                let (mut groups, mut queue) = (BTreeSet::from([ALL]), direct.clone());
                while let Some(group) = queue.pop() {
                    size += 1;
                    if groups.insert(group) {
                        queue.extend(inventory.groups[group].parents.iter().map(|(parent, _)| *parent));
                    }
                }
                let mut groups = Vec::from_iter(groups);
                groups.sort_by_key(|&id| (depths[id], inventory.groups[id].priority, &inventory.groups[id].name));
                profiles.push(groups);
                profiles.len() - 1
            }));
            if size > limits::ASSIGNMENTS {
                let message = format!("more inherited memberships than the limit of {}", limits::ASSIGNMENTS);
                return Err(host.place.error(message, "use fewer groups"));
            }
        }
        Ok(Self {
            group_files: Files::list(&folder.join("group_vars"), inventory.groups.len())?,
            host_files: Files::list(&folder.join("host_vars"), inventory.hosts.len())?,
            mistakes: Mutex::new(std::mem::take(&mut inventory.mistakes)),
            inventory,
            folder,
            vault,
            profiles,
            profile_of,
        })
    }

    pub fn profile(&self, host: HostId) -> usize {
        self.profile_of[host]
    }

    pub fn groups_of(&self, host: HostId) -> &[GroupId] {
        &self.profiles[self.profile(host)]
    }

    /// What is written on the host itself, strongest first.
    pub fn own_layers(&self, host: HostId) -> Result<[&Layer; 2]> {
        let entry = &self.inventory.hosts[host];
        Ok([self.layer(&self.host_files, host, &entry.name)?, &entry.layer])
    }

    /// What the host inherits, strongest first: any group's file beats any group's variable in the inventory.
    pub fn group_layers(&self, host: HostId) -> Result<Vec<&Layer>> {
        let groups = self.groups_of(host).iter().rev().map(|&id| (id, &self.inventory.groups[id]));
        let files = groups.clone().map(|(id, group)| self.layer(&self.group_files, id, &group.name));
        let mut layers = files.chain(groups.map(|(_, group)| Ok(&group.layer))).collect::<Result<Vec<_>>>()?;
        layers.retain(|layer| !layer.is_empty());
        Ok(layers)
    }

    pub fn find(&self, host: HostId, name: &str) -> Result<Option<&Arc<Variable>>> {
        match self.own_layers(host)?.into_iter().find_map(|layer| layer.get(name)) {
            Some(own) => Ok(Some(own)),
            None => Ok(self.group_layers(host)?.into_iter().find_map(|layer| layer.get(name))),
        }
    }

    fn note(&self, note: impl FnOnce(&mut Mistakes)) {
        note(&mut self.mistakes.lock().unwrap_or_else(PoisonError::into_inner));
    }

    fn layer<'a>(&self, files: &'a Files, id: usize, owner: &str) -> Result<&'a Layer> {
        let layer = files.layers[id].get_or_init(|| {
            let (mut layer, mut paths) = (Layer::default(), files.of(owner));
            let Some(path) = paths.next() else { return Ok(layer) };
            for hidden in paths {
                let message = format!("{} is not read, because {} exists", hidden.display(), path.display());
                self.note(|mistakes| mistakes.note(Code::InventoryIgnored, message, "merge the two"));
            }
            self.load(&mut layer, path, &mut Walk::default(), 0).map(|()| layer)
        });
        layer.as_ref().map_err(Clone::clone)
    }

    fn load(&self, layer: &mut Layer, path: &Path, walk: &mut Walk, depth: usize) -> Result<()> {
        if path.is_dir() {
            for (name, path) in walk.list(path, depth)? {
                let is_read = !name.contains('.') || path.is_file() && ENDINGS[1..].iter().any(|e| name.ends_with(e));
                if is_read && !is_leftover(&name) {
                    self.load(layer, &path, walk, depth + 1)?;
                }
            }
            return Ok(());
        }
        let (text, source) = self.vault.read(path)?;
        let document = yaml::parse(&text, &source)?;
        self.note(|mistakes| mistakes.repeated_keys(&document, &source));
        match document.root {
            Raw::Null => {}
            Raw::Map(entries) => entries.into_iter().for_each(|entry| drop(layer.set(source.variable(entry)))),
            _ => {
                let fix = "write one `name: value` on each line; `name=value` works only in an INI inventory";
                return Err(Place::file(path.display()).at(1).error("is not a mapping of variables", fix));
            }
        }
        Ok(())
    }

    /// The mistakes in the files that were read, and the files that belong to no group or host.
    pub fn take_mistakes(&self, is_optional_group: impl Fn(&str) -> bool) -> Vec<Finding> {
        let mut mistakes = std::mem::take(&mut *self.mistakes.lock().unwrap_or_else(PoisonError::into_inner));
        let is_group = |name: &str| self.inventory.group_id(name).is_some() || is_optional_group(name);
        let groups = self.group_files.owners().filter(|(name, _)| !is_group(name)).map(|(_, path)| (path, "group"));
        let hosts = self.host_files.owners().filter(|(name, _)| self.inventory.host_id(name).is_none());
        for (path, kind) in groups.chain(hosts.map(|(_, path)| (path, "host"))) {
            let message = format!("{} is not read, because no {kind} has that name", path.display());
            mistakes.note(
                Code::InventoryIgnored,
                message,
                "rename it after the group or host that it is for, or remove it",
            );
        }
        mistakes.0
    }
}
