//! A record for a host whose own is damaged, from the cluster file, what is installed, and its peers' records.

use quorate_model::base::{Code, NodeName, PKI_DIR, Role};
use quorate_model::observed::Observation;
use quorate_model::spec::waiver::Waivers;
use quorate_model::spec::{HostSpec, Origins, Spec};
use quorate_model::stored::{Claim, Record};

use crate::render;
use crate::render::adopted;
use crate::render::desired::DesiredState;
use crate::resolve::{remembered, resolve};

/// With every file that the host may own. Those that it lacks are to be taken out.
pub fn most(spec: &Spec, origins: &Origins, observed: &Observation, name: &NodeName) -> Option<Record> {
    let (running, facts) = (observed.running()?, observed.facts.get(name)?);
    let mut listed = spec.hosts.iter().find(|host| host.name == *name)?.clone();
    listed.roles.retain(|role| match role {
        Role::ControlPlane => facts.installation.api_server().is_some(),
        Role::Etcd => facts.installation.etcd.is_some(),
        Role::Worker => facts.installation.kubelet.is_some(),
    });
    if let Some((known, _)) = remembered(name, observed) {
        (listed.address, listed.advertise) = (Some(known.address), Some(known.advertise));
    }
    let others = spec.hosts.iter().filter(|host| host.name != *name).cloned();
    let hosts: Vec<HostSpec> = others.chain([listed]).collect();
    let bare = Spec { name: spec.name.clone(), hosts, groups: spec.groups.clone(), ..Spec::default() };
    let cluster = resolve(&bare, origins, observed).cluster;
    let host = cluster.hosts.get(name).filter(|host| !host.roles.is_empty())?;
    let mut record = Record::new(super::founding::claim_of(host, running), None);
    // Nothing shows which files another tool's host had before, so none counts as Quorate's.
    if record.is_adopted() {
        return Some(record);
    }
    let (desired, owned) = (DesiredState::of(&cluster, None, host), &mut record.owned);
    owned.files.extend(desired.files().map(|file| file.path.clone()));
    owned.files.extend(desired.programs.iter().map(|program| program.host_path()));
    owned.files.extend(desired.credentials.iter().flat_map(adopted::paths_of));
    owned.files.extend(render::shared_keys(host).iter().map(|key| format!("{PKI_DIR}/{key}")));
    // Paths are the same on every host, and a peer also knows those that no setting gives.
    let is_node = |claim: &Claim| claim.roles.iter().any(|role| *role != Role::Etcd);
    for (_, peer) in observed.records().filter(|(_, peer)| is_node(&peer.claim) == host.is_node()) {
        owned.files.extend(peer.owned.files.difference(&peer.owned.placed).cloned());
        owned.folders.extend(peer.owned.folders.iter().cloned());
    }
    owned.services = desired.services.keys().copied().filter(|service| facts.services.contains_key(service)).collect();
    // Only with this waiver can other software have filled these before the host joined.
    let mut waivers = Waivers::default();
    waivers.add_from(spec);
    let may_share = waivers.cover(&Code::ForeignState.error("", "").on(name));
    let is_shared = |tree: &String| may_share && (tree.ends_with("/containerd") || tree.ends_with("/cni"));
    owned.trees = desired.trees.into_iter().filter(|tree| !is_shared(tree)).collect();
    Some(record)
}
