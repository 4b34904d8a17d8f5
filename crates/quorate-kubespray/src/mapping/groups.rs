//! The groups that kubespray gives a meaning, and the mistakes that people make in them.

use std::collections::BTreeSet;
use std::path::Path;

use quorate_model::base::{Code, Finding, list};

use crate::error::{Place, Result, quoted};
use crate::inventory::{HostId, Inventory, UNGROUPED};

pub const CONTROL_PLANE: &str = "kube_control_plane";
pub const NODE: &str = "kube_node";
pub const ETCD: &str = "etcd";
const CLUSTER: &str = "k8s_cluster";
const REFLECTOR: &str = "calico_rr";

/// kubespray adds the hosts of the groups on the right to the one on the left before it does anything else.
const DERIVED: [(&str, &[&str]); 4] = [
    (CONTROL_PLANE, &["kube-master"]),
    (NODE, &["kube-node"]),
    (REFLECTOR, &["calico-rr"]),
    (CLUSTER, &[NODE, CONTROL_PLANE, REFLECTOR]),
];

pub fn is_kubesprays(group: &str) -> bool {
    [CONTROL_PLANE, NODE, ETCD, CLUSTER, REFLECTOR, "bastion"].contains(&group)
}

/// The hosts on which kubespray reads a variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    ControlPlanes,
    Etcd,
    Nodes,
    All,
}

pub struct Members {
    pub control_planes: Vec<HostId>,
    pub etcd: Vec<HostId>,
    pub workers: Vec<HostId>,
    pub nodes: Vec<HostId>,
    pub all: Vec<HostId>,
    pub bastion: Option<HostId>,
}

impl Members {
    pub fn of(inventory: &Inventory) -> Self {
        let hosts = |group| {
            let hosts = inventory.members_of(group).into_iter();
            hosts.filter(|&host| !names_a_group(inventory, host)).collect::<Vec<_>>()
        };
        let union = |a: &[HostId], b: &[HostId]| Vec::from_iter(a.iter().chain(b).copied().collect::<BTreeSet<_>>());
        let (control_planes, etcd, workers) = (hosts(CONTROL_PLANE), hosts(ETCD), hosts(NODE));
        let nodes = union(&control_planes, &workers);
        let bastion = inventory.members_of("bastion").first().copied().or(inventory.host_id("bastion"));
        Self { all: union(&nodes, &etcd), control_planes, etcd, workers, nodes, bastion }
    }

    pub fn in_scope(&self, scope: Scope) -> &[HostId] {
        let hosts = match scope {
            Scope::ControlPlanes => &self.control_planes,
            Scope::Etcd if self.etcd.is_empty() => &self.control_planes,
            Scope::Etcd => &self.etcd,
            Scope::Nodes => &self.nodes,
            Scope::All => &self.all,
        };
        // An empty role is reported once, without every setting going missing too.
        if hosts.is_empty() { &self.all } else { hosts }
    }
}

/// A line without variables that repeats the name of a group to which it does not belong.
fn names_a_group(inventory: &Inventory, host: HostId) -> bool {
    let entry = &inventory.hosts[host];
    let is_member = |group| entry.groups.iter().any(|(known, _)| *known == group);
    entry.layer.is_empty() && inventory.group_id(&entry.name).is_some_and(|group| !is_member(group))
}

/// Adds the memberships that kubespray derives, and returns the errors in the groups.
pub fn derive(inventory: &mut Inventory, path: &Path) -> Result<Vec<Finding>> {
    let file = Place::file(path.display());
    if inventory.hosts.is_empty() {
        return Err(
            file.error("the inventory lists no hosts", "list them under kube_control_plane, etcd and kube_node")
        );
    }
    for (name, sources) in DERIVED {
        for source in sources.iter().filter_map(|source| inventory.group_id(source)).collect::<Vec<_>>() {
            let place = inventory.groups[source].place.clone();
            let group = inventory.add_group(name, &place)?;
            // Those that are members through a child group already keep their place in its order.
            let present: BTreeSet<HostId> = inventory.members(group).into_iter().collect();
            for host in inventory.members(source).into_iter().filter(|host| !present.contains(host)) {
                inventory.add_member(group, host, &place);
            }
        }
    }
    let members = Members::of(inventory);
    let mut errors = Vec::new();
    let mut outside = Vec::new();
    for (id, host) in inventory.hosts.iter().enumerate().filter(|(id, _)| members.all.binary_search(id).is_err()) {
        if names_a_group(inventory, id) && host.groups.iter().all(|(group, _)| *group != UNGROUPED) {
            let message = format!("{} at {} is a group, and is listed as a host", quoted(&host.name), host.place);
            let fix = "list it under [GROUP:children], or under `children:` in YAML";
            errors.push(Code::GroupAsHost.error(message, fix));
        } else if Some(id) != members.bastion && host.name != "localhost" {
            outside.push(format!("{} at {} has no role, and is left out", quoted(&host.name), host.place));
        }
    }
    note_lookalikes(inventory, &members);
    if members.all.is_empty() && errors.is_empty() {
        let names = list(inventory.groups.iter().skip(UNGROUPED + 1).take(10).map(|group| quoted(&group.name)));
        let fix = format!("put hosts in {CONTROL_PLANE}, {ETCD} and {NODE}; the groups here are {names}");
        return Err(file.error("no host is in any of kubespray's groups", fix));
    }
    for message in outside {
        let fix = format!("if it belongs to the cluster, add it to {CONTROL_PLANE}, {ETCD} or {NODE}");
        inventory.mistakes.note(Code::HostLeftOut, message, &fix);
    }
    Ok(errors)
}

/// Groups that look like one of kubespray's, and hold hosts that the real one lacks.
fn note_lookalikes(inventory: &mut Inventory, members: &Members) {
    let spellings: [(&str, &[HostId], &[&str]); 3] = [
        (CONTROL_PLANE, &members.control_planes, &[CONTROL_PLANE, "kube_master"]),
        (NODE, &members.workers, &[NODE, "kube_worker"]),
        (ETCD, &members.etcd, &[ETCD]),
    ];
    for id in 0..inventory.groups.len() {
        let name = inventory.groups[id].name.to_ascii_lowercase().replace('-', "_");
        let is_like = |known: &&str| name.len() < 32 && strsim::osa_distance(&name, known) <= 1 + known.len() / 10;
        let Some((real, hosts, _)) = spellings.iter().find(|(.., known)| known.iter().any(is_like)) else { continue };
        let hosts: BTreeSet<_> = hosts.iter().collect();
        if inventory.members(id).iter().any(|host| !hosts.contains(host) && !names_a_group(inventory, *host)) {
            let group = &inventory.groups[id];
            let message = format!("kubespray gives the group {} at {} no meaning", quoted(&group.name), group.place);
            inventory.mistakes.note(Code::GroupMisspelt, message, &format!("rename it to {real}"));
        }
    }
}
