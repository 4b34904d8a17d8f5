//! Ansible's inventory: hosts, groups and the variables written on them. Nothing here knows about Kubernetes.

mod ini;
mod pattern;
mod sources;
mod tree;
mod variables;

use std::collections::HashMap;
use std::sync::Arc;

use quorate_model::base::{Code, Finding};
pub use sources::read;
pub use variables::Variables;

use crate::error::{Place, Result, quoted};
use crate::limits;
use crate::value::{Entry, Layer, Raw, Source, Variable, scalar_text};

pub type GroupId = usize;
pub type HostId = usize;

pub const ALL: GroupId = 0;
pub const UNGROUPED: GroupId = 1;

pub struct Group {
    pub name: String,
    pub place: Place,
    /// Each with the line that makes this group its child.
    pub parents: Vec<(GroupId, Place)>,
    pub children: Vec<GroupId>,
    pub hosts: Vec<HostId>,
    pub priority: i64,
    pub layer: Layer,
}

pub struct Host {
    pub name: String,
    pub place: Place,
    /// The groups that list it, each with the line that does.
    pub groups: Vec<(GroupId, Place)>,
    pub layer: Layer,
}

/// Likely mistakes. Those of one kind make one finding, with a line of detail each.
#[derive(Default)]
pub struct Mistakes(pub Vec<Finding>);

impl Mistakes {
    const DETAILS: usize = 20;

    pub fn note(&mut self, code: Code, message: String, fix: &str) {
        match self.0.iter_mut().find(|finding| finding.code == code && finding.fix == fix) {
            None => self.0.push(code.warning(message, fix)),
            Some(finding) if finding.details.len() < Self::DETAILS => finding.details.push(format!("also: {message}")),
            Some(finding) if finding.details.len() == Self::DETAILS => finding.details.push("and more".to_owned()),
            Some(_) => {}
        }
    }

    pub fn repeated_keys(&mut self, document: &crate::yaml::Document, source: &Source) {
        for repeated in &document.repeated {
            let (key, again) = (&repeated.key, source.place.at(repeated.again));
            let message = format!("{key} at {again} replaces the one on line {}", repeated.first);
            self.note(Code::InventoryDuplicate, message, "keep one of the two");
        }
    }
}

#[derive(Default)]
pub struct Inventory {
    pub groups: Vec<Group>,
    pub hosts: Vec<Host>,
    pub mistakes: Mistakes,
    group_ids: HashMap<String, GroupId>,
    host_ids: HashMap<String, HostId>,
    assignments: usize,
}

impl Inventory {
    fn new(place: &Place) -> Result<Self> {
        let mut inventory = Self::default();
        inventory.add_group("all", place)?;
        inventory.add_group("ungrouped", place)?;
        Ok(inventory)
    }

    pub fn group_id(&self, name: &str) -> Option<GroupId> {
        self.group_ids.get(name).copied()
    }

    pub fn host_id(&self, name: &str) -> Option<HostId> {
        self.host_ids.get(name).copied()
    }

    pub fn add_group(&mut self, name: &str, place: &Place) -> Result<GroupId> {
        if let Some(id) = self.group_id(name) {
            return Ok(id);
        }
        if self.groups.len() == limits::GROUPS {
            return Err(place.error(format!("more groups than the limit of {}", limits::GROUPS), "use fewer groups"));
        }
        self.group_ids.insert(name.to_owned(), self.groups.len());
        self.groups.push(Group {
            name: name.to_owned(),
            place: place.clone(),
            parents: Vec::new(),
            children: Vec::new(),
            hosts: Vec::new(),
            priority: 1,
            layer: Layer::default(),
        });
        Ok(self.groups.len() - 1)
    }

    fn add_child(&mut self, parent: GroupId, child: GroupId, place: &Place) -> Result<()> {
        self.spend(self.groups[child].parents.len() / 16 + 1, place)?;
        if !self.groups[child].parents.iter().any(|(known, _)| *known == parent) {
            self.groups[child].parents.push((parent, place.clone()));
            self.groups[parent].children.push(child);
        }
        Ok(())
    }

    /// Returns the line that had listed the host in this group already, if one had.
    pub fn add_member(&mut self, group: GroupId, host: HostId, place: &Place) -> Option<Place> {
        let earlier = self.hosts[host].groups.iter().find(|(known, _)| *known == group).map(|(_, place)| place.clone());
        if earlier.is_none() {
            self.hosts[host].groups.push((group, place.clone()));
            self.groups[group].hosts.push(host);
        }
        earlier
    }

    fn add_hosts(&mut self, group: GroupId, pattern: &str, entries: Vec<Entry>, source: &Source) -> Result<()> {
        let place = &source.place;
        let (names, port) = pattern::expand(pattern, place)?;
        self.spend(names.len() * (entries.len() + 1), place)?;
        let variables: Vec<_> = entries.into_iter().map(|entry| source.variable(entry)).collect();
        let port =
            port.map(|port| Entry { key: "ansible_port".into(), line: place.line, value: Raw::Int(port.into()) });
        let port = port.map(|entry| source.variable(entry));
        for name in names {
            let id = match self.host_id(&name) {
                Some(id) => id,
                None => self.new_host(name, port.clone(), place)?,
            };
            self.spend(self.hosts[id].groups.len() / 16, place)?;
            let listed = self.add_member(group, id, place).filter(|earlier| earlier.file == place.file);
            if let Some(earlier) = listed.filter(|_| group != UNGROUPED) {
                let (host, group) = (quoted(&self.hosts[id].name), quoted(&self.groups[group].name));
                let message = format!("{host} is listed in {group} at {earlier} and again on line {}", place.line);
                self.mistakes.note(
                    Code::InventoryDuplicate,
                    message,
                    "if these are two machines, give each its own name",
                );
            }
            for variable in &variables {
                if let Some(earlier) = self.hosts[id].layer.set(variable.clone()) {
                    self.note_replaced(&earlier, variable);
                }
            }
        }
        Ok(())
    }

    fn new_host(&mut self, name: String, port: Option<Arc<Variable>>, place: &Place) -> Result<HostId> {
        if self.hosts.len() == limits::HOSTS {
            return Err(pattern::too_many_hosts(place));
        }
        let mut layer = Layer::default();
        port.and_then(|port| layer.set(port));
        self.host_ids.insert(name.clone(), self.hosts.len());
        self.hosts.push(Host { name, place: place.clone(), groups: Vec::new(), layer });
        Ok(self.hosts.len() - 1)
    }

    fn set_on_group(&mut self, group: GroupId, variable: Arc<Variable>) -> Result<()> {
        if variable.name == "ansible_group_priority" {
            let priority = scalar_text(&variable.value.to_json()).and_then(|text| text.parse().ok());
            self.groups[group].priority = priority
                .ok_or_else(|| variable.place.error("`ansible_group_priority` is no number", "write a whole number"))?;
        } else if let Some(earlier) = self.groups[group].layer.set(variable.clone()) {
            self.note_replaced(&earlier, &variable);
        }
        Ok(())
    }

    fn note_replaced(&mut self, earlier: &Variable, later: &Variable) {
        let message = format!("{later} replaces another value at {}", earlier.place);
        self.mistakes.note(Code::InventoryDuplicate, message, "keep one of the two");
    }

    fn spend(&mut self, assignments: usize, place: &Place) -> Result<()> {
        self.assignments += assignments;
        if self.assignments > limits::ASSIGNMENTS {
            let message = format!("more memberships and host variables than the limit of {}", limits::ASSIGNMENTS);
            return Err(place.error(message, "put shared variables on a group, and nest groups with `children`"));
        }
        Ok(())
    }

    /// Puts every group under `all`, and exactly the hosts that have no other group in `ungrouped`.
    fn reconcile(&mut self) -> Result<()> {
        for id in UNGROUPED..self.groups.len() {
            if self.groups[id].parents.is_empty() {
                self.add_child(ALL, id, &self.groups[id].place.clone())?;
            }
        }
        let is_ungrouped = |host: &Host| host.groups.iter().all(|(group, _)| [ALL, UNGROUPED].contains(group));
        self.groups[UNGROUPED].hosts.retain(|&id| is_ungrouped(&self.hosts[id]));
        for id in 0..self.hosts.len() {
            if is_ungrouped(&self.hosts[id]) {
                self.add_member(UNGROUPED, id, &self.hosts[id].place.clone());
            } else {
                self.hosts[id].groups.retain(|(group, _)| *group != UNGROUPED);
            }
        }
        Ok(())
    }

    /// Each group's longest distance from `all`, which decides whose variables win.
    fn depths(&self) -> Result<Vec<usize>> {
        let mut depths = vec![None; self.groups.len()];
        (0..self.groups.len()).map(|id| self.depth(id, &mut Vec::new(), &mut depths)).collect()
    }

    fn depth(&self, id: GroupId, below: &mut Vec<GroupId>, known: &mut [Option<usize>]) -> Result<usize> {
        if let Some(depth) = known[id] {
            return Ok(depth);
        }
        below.push(id);
        let mut depth = 0;
        for (parent, place) in &self.groups[id].parents {
            if let Some(start) = below.iter().position(|group| group == parent) {
                let circle = [parent].into_iter().chain(below[start..].iter().rev());
                let names: Vec<_> = circle.map(|&group| quoted(&self.groups[group].name)).collect();
                let message = format!("groups contain each other: {}", names.join(" > "));
                return Err(place.error(message, "remove one of these from the other's children"));
            }
            let too_deep = below.len() > limits::GROUP_DEPTH;
            depth = if too_deep { below.len() } else { depth.max(self.depth(*parent, below, known)? + 1) };
            if depth > limits::GROUP_DEPTH {
                let message = format!("groups nest deeper than the limit of {}", limits::GROUP_DEPTH);
                return Err(place.error(message, "flatten the groups, and check that none contains itself"));
            }
        }
        below.pop();
        known[id] = Some(depth);
        Ok(depth)
    }

    /// The hosts of a group and of those below it, in Ansible's order: nearer groups first.
    pub fn members(&self, group: GroupId) -> Vec<HostId> {
        let (mut seen_groups, mut seen_hosts) = (vec![false; self.groups.len()], vec![false; self.hosts.len()]);
        let (mut queue, mut hosts, mut next) = (vec![group], Vec::new(), 0);
        while let Some(group) = queue.get(next).map(|&id| &self.groups[id]) {
            hosts.extend(group.hosts.iter().filter(|&&host| !std::mem::replace(&mut seen_hosts[host], true)));
            queue.extend(group.children.iter().filter(|&&child| !std::mem::replace(&mut seen_groups[child], true)));
            next += 1;
        }
        hosts
    }

    pub fn members_of(&self, name: &str) -> Vec<HostId> {
        self.group_id(name).map(|group| self.members(group)).unwrap_or_default()
    }
}
