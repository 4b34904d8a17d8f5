//! Which of the listed hosts are a cluster that another tool made, and as what.

pub mod callers;
pub mod declared;
pub mod describe;
pub mod running;
#[cfg(test)]
pub(crate) mod tests;

use quorate_model::observed::KUBEADM_CONFIG;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use quorate_model::base::{ADMIN_CONFIG, NodeName, Role, Service, StaticPod};
use quorate_model::cluster::{Addresses, CONTROL_PLANE, Maker, Settings};
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{AdoptedHost, Adoption, Facts, Node, Observation};
use quorate_model::spec::TaintEffect;
use quorate_model::stored::{Claim, Identity, Record};
use serde_json::Value;

/// What is read for an adopted cluster beside the observation.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// Those of [`super::OBJECTS`] that exist; `None` when no API server answers.
    pub objects: Option<BTreeMap<String, Value>>,
    /// As [`AdoptedHost::named`].
    pub named: BTreeMap<NodeName, BTreeMap<String, String>>,
}

/// Whether the hosts may be an adopted cluster, so that [`Seen`] is worth reading.
pub fn is_candidate(observed: &Observation) -> bool {
    match observed.running() {
        Some(claim) => claim.settings.adopted_from.is_some(),
        None => reference(observed).is_some(),
    }
}

/// The control plane whose CA says which cluster this is.
fn reference(observed: &Observation) -> Option<(&NodeName, &Facts)> {
    let recorded = observed.running().map(|claim| &claim.cluster.id);
    let counts = |facts: &Facts| match recorded {
        Some(id) => identity(facts).as_ref() == Some(id),
        // A first `kubeadm init` that failed early leaves manifests too.
        None => {
            let installation = &facts.installation;
            installation.maker != Some(Maker::Quorate)
                && installation.cluster_ca.is_some()
                && installation.etcd.as_ref().is_none_or(|member| member.has_data)
        }
    };
    let planes = observed.facts.iter().filter(|(_, facts)| facts.installation.api_server().is_some() && counts(facts));
    planes.min_by_key(|(name, _)| !observed.is_ready(name, StaticPod::ApiServer))
}

fn identity(facts: &Facts) -> Option<String> {
    Some(facts.installation.cluster_ca.as_ref()?.chars().take(16).collect())
}

/// The name by which the cluster knows the host.
fn own_name(facts: &Facts) -> Option<NodeName> {
    let recorded = facts.record.as_ref().map(|record| record.claim.name.clone());
    recorded.or_else(|| facts.installation.node_name.clone()).or_else(|| facts.hostname.parse().ok())
}

/// Sets [`Observation::adoption`], and the members' records in memory. It leaves any other observation as it is.
pub fn recognise(observed: &mut Observation, mut seen: Seen) {
    let recorded = observed.running().cloned();
    // Where the API answers without it, kubeadm never finished.
    let is_unfinished = seen.objects.as_ref().is_some_and(|objects| !objects.contains_key(KUBEADM_CONFIG));
    if !is_candidate(observed) || (recorded.is_none() && is_unfinished) {
        return;
    }
    let first = reference(observed).map(|(_, facts)| facts);
    let id = recorded.as_ref().map(|claim| claim.cluster.id.clone()).or_else(|| identity(first?));
    let maker = recorded.as_ref().and_then(|claim| claim.settings.adopted_from).or_else(|| first?.installation.maker);
    let (Some(id), Some(maker)) = (id, maker) else { return };

    let found = |(name, facts): (&NodeName, &Facts)| {
        let roles = roles(observed, name, facts, &id);
        let addresses = facts.record.as_ref().map(|record| record.claim.addresses);
        let addresses = addresses.or_else(|| addresses_of(facts, observed.node(name))).filter(|_| !roles.is_empty());
        let found = AdoptedHost {
            installation: facts.installation.clone(),
            platform: facts.platform.clone(),
            record: facts.record.clone(),
            kubelet: observed.node(name).map(|node| node.declared().kubelet).unwrap_or_default(),
            named: seen.named.remove(name).unwrap_or_default(),
            roles,
            addresses,
        };
        (name.clone(), found)
    };
    let hosts: BTreeMap<NodeName, AdoptedHost> = observed.facts.iter().map(found).collect();
    let (objects, settings) = (seen.objects, recorded.as_ref().map(|claim| claim.settings.clone()));
    let Some(read) = running::read(observed, &hosts, objects.as_ref(), maker, settings.as_ref()) else { return };

    let cluster = recorded.as_ref().map_or(Identity { name: read.name, id }, |claim| claim.cluster.clone());
    let revision = recorded.map_or(1, |claim| claim.revision);
    for (name, found) in &hosts {
        let declared = observed.node(name).map(Node::declared).unwrap_or_default();
        let Some(facts) = observed.facts.get_mut(name) else { continue };
        let unrecorded = |addresses: Addresses| {
            let name = own_name(facts).filter(|_| found.is_node()).unwrap_or_else(|| name.clone());
            let (cluster, roles, settings) = (cluster.clone(), found.roles.clone(), read.running.clone());
            Record::new(
                Claim { extras: Default::default(), cluster, name, roles, addresses, declared, settings, revision },
                None,
            )
        };
        let record = found.record.clone().or_else(|| found.addresses.map(unrecorded));
        facts.record = record.map(|record| as_it_runs(record, found, &read.running));
    }
    let (running, bare, report) = (read.running, read.bare, read.report);
    observed.adoption = Some(Arc::new(Adoption { maker, hosts, objects, running, bare, recorded: settings, report }));
}

/// As if Quorate had put there what the host runs.
fn as_it_runs(mut record: Record, found: &AdoptedHost, running: &Settings) -> Record {
    record.claim.settings = running.clone();
    let (installation, owned) = (&found.installation, &mut record.owned);
    if found.has(Role::ControlPlane) {
        owned.files.extend(installation.control_plane.values().map(|manifest| manifest.path.clone()));
        owned.files.extend(installation.traces.get(ADMIN_CONFIG).cloned());
    }
    if found.is_node() {
        owned.services.extend([Service::Kubelet, Service::Containerd]);
    }
    if found.has(Role::Etcd) {
        owned.services.insert(Service::Etcd);
    }
    record
}

fn roles(observed: &Observation, name: &NodeName, facts: &Facts, id: &str) -> BTreeSet<Role> {
    let installation = &facts.installation;
    let node = own_name(facts).and_then(|own| observed.node(&own));
    // A join that failed leaves the CA and a kubeconfig, and no Node.
    let has_joined = facts.record.is_some()
        || observed.nodes.is_none()
        || node.is_some()
        || observed.is_ready(name, StaticPod::ApiServer);
    let is_node = identity(facts).as_deref() == Some(id)
        && installation.kubelet.as_ref().is_some_and(|kubelet| kubelet.has_kubeconfig)
        && has_joined;
    let is_plane = is_node && installation.api_server().is_some();
    let takes_pods = match (node, &facts.record) {
        (Some(node), _) => !is_dedicated(node),
        (None, Some(record)) => record.claim.roles.contains(&Role::Worker),
        (None, None) => false,
    };
    let is_member = installation.etcd.as_ref().is_some_and(|member| member.has_data)
        && (is_plane || facts.record.is_some() || serves_the_cluster(observed, name, facts, id));
    let held =
        [(Role::ControlPlane, is_plane), (Role::Etcd, is_member), (Role::Worker, is_node && (takes_pods || !is_plane))];
    held.into_iter().filter(|(_, held)| *held).map(|(role, _)| role).collect()
}

pub(super) fn is_dedicated(node: &Node) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == CONTROL_PLANE && taint.effect == TaintEffect::NoSchedule)
}

/// Whether an API server of the cluster calls this host's member, or another member of the same etcd.
fn serves_the_cluster(observed: &Observation, name: &NodeName, facts: &Facts, id: &str) -> bool {
    let planes = || observed.facts.values().filter(|other| identity(other).as_deref() == Some(id));
    let called: BTreeSet<&str> = planes().flat_map(|plane| plane.installation.etcd_servers()).map(host_of).collect();
    let is_called = |facts: &Facts| {
        let mut urls = facts.installation.etcd.iter().flat_map(|member| member.client_urls());
        urls.any(|url| called.contains(host_of(url)))
    };
    let etcd_of = |name: &NodeName| Some(observed.etcd.hosts.get(name)?.data?.cluster_id);
    let vouches = |(other, facts): (&NodeName, &Facts)| {
        etcd_of(name).is_some() && etcd_of(other) == etcd_of(name) && is_called(facts)
    };
    is_called(facts) || observed.facts.iter().any(vouches)
}

/// What etcd's peers dial says most about the network in use. The kubelet may have taken the default route's address.
fn addresses_of(facts: &Facts, node: Option<&Node>) -> Option<Addresses> {
    let installation = &facts.installation;
    let address =
        |text: &str| text.parse::<IpAddr>().ok().filter(|address| !address.is_unspecified() && !address.is_loopback());
    let member = installation.etcd.as_ref().filter(|member| member.has_data);
    let in_urls = |flag: &str| member?.urls(flag).into_iter().find_map(|url| address(host_of(url)));
    let node_ip = installation.kubelet.as_ref().and_then(|kubelet| kubelet.flags.get("node-ip"));
    let stated = [
        in_urls("initial-advertise-peer-urls"),
        installation.api_server().and_then(|manifest| address(manifest.flags.get("advertise-address")?)),
        node.and_then(Node::address),
        node_ip.and_then(|list| list.split(',').find_map(address)),
        in_urls("listen-peer-urls"),
        facts.ssh_address,
    ];
    let advertise = stated.into_iter().flatten().next()?;
    let own =
        stated.into_iter().flatten().find(|address| facts.interface_with(*address).is_some()).unwrap_or(advertise);
    let is_other_family = |other: &IpAddr| other.is_ipv4() != own.is_ipv4();
    let reported = node.into_iter().flat_map(|node| &node.status.addresses);
    let secondary = reported.filter_map(|entry| address(&entry.address)).find(is_other_family);
    Some(Addresses { address: own, advertise, nat: own != advertise, secondary })
}
