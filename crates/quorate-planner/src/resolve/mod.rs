//! Turns the user's spec and an observation of the hosts into the cluster that is wanted.

pub mod addons;
mod addresses;
pub mod adopted;
#[cfg(test)]
mod families_tests;
pub(crate) mod group;
pub mod kept;
pub mod network;
pub mod pod_links;
pub mod route;
mod secondary;
#[cfg(test)]
mod trust_tests;
#[cfg(test)]
mod tuning_tests;
#[cfg(test)]
mod unfinished_tests;
pub mod validate;

use quorate_model::cluster::Extras;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use quorate_model::base::{Finding, NodeName};
use quorate_model::cluster::{Addresses, Cluster, Host, Omitted, Secrets, settings, tuning};
use quorate_model::observed::Observation;
use quorate_model::spec::{Origins, Spec};

#[derive(Clone, Debug)]
pub struct Resolved {
    pub cluster: Cluster,
    /// Why each host has the address that it has.
    pub reasons: BTreeMap<NodeName, String>,
    /// A host with an error here is left out of `cluster`.
    pub findings: Vec<Finding>,
}

pub fn resolve(spec: &Spec, origins: &Origins, observed: &Observation) -> Resolved {
    let settings =
        settings::resolve(spec, observed.running().map(|claim| &claim.settings).or(observed.restored.as_ref()));
    let (mut chosen, mut findings) = addresses::choose(spec, origins, observed, &settings);
    let (mut hosts, mut reasons) = (BTreeMap::new(), BTreeMap::new());
    for listed in &spec.hosts {
        let name = &listed.name;
        let choice = if observed.facts.contains_key(name) { chosen.remove(name) } else { remembered(name, observed) };
        // Nothing is written to a host that does not answer, so another's platform serves for it.
        let facts = observed.facts.get(name).or_else(|| observed.facts.values().next());
        let (Some((addresses, reason)), Some(facts)) = (choice, facts) else { continue };
        // A worker's record could name any label, and the operator may set any.
        let recorded = observed.record(name).filter(|_| !observed.workers.contains_key(name));
        let recorded = recorded.map(|record| record.claim.declared.clone());
        let mut declared = recorded.or_else(|| observed.node(name).map(|node| node.declared())).unwrap_or_default();
        // The record has what was tried, and the Node what the kubelet came up with.
        if let Some(node) = observed.node(name) {
            declared.kubelet = node.declared().kubelet;
        } else if let Some(record) = observed.record(name) {
            declared.kubelet.clone_from(&record.claim.declared.kubelet);
        }
        let declared = tuning::declared(spec, listed, declared);
        let kept = observed.record(name).map(|record| record.claim.extras.clone()).filter(Extras::fits_toml);
        let extras = Extras::of_host(spec, listed, kept.unwrap_or_default());
        let omitted =
            Omitted { extras: extras != Extras::of_host(spec, listed, Extras::default()), ..Omitted::from(listed) };
        let host = Host {
            extras,
            name: name.clone(),
            roles: listed.roles.clone(),
            addresses,
            sources: BTreeSet::new(),
            platform: facts.platform.clone(),
            labels: declared.labels,
            taints: declared.taints,
            kubelet: declared.kubelet,
            omitted,
            pod_link: None,
        };
        hosts.insert(name.clone(), host);
        reasons.insert(name.clone(), reason);
    }

    let mut cluster = Cluster {
        name: spec.name.clone(),
        settings,
        onward: Vec::new(),
        secrets: Secrets::written(spec),
        addons: spec.addons.clone(),
        hosts,
    };
    pod_links::assume(&mut cluster, observed);
    addons::measure_mtu(&mut cluster, observed);
    findings.extend(secondary::assign(&mut cluster, spec, origins, observed));
    findings.extend(addresses::refuse_borrowed(&mut cluster, &findings));
    Resolved { cluster, reasons, findings }
}

/// The address under which the cluster knows a host, so that a dead one changes no other host's files.
pub fn remembered(name: &NodeName, observed: &Observation) -> Option<(Addresses, String)> {
    let member = observed.etcd.members().iter().find(|member| member.name == name.as_str());
    let peer = member.and_then(|member| member.peer_urls.first()?.as_str().strip_prefix("https://")?.parse().ok());
    let advertise = peer.map(|peer: SocketAddr| peer.ip());
    let address = observed.node(name).and_then(|node| node.address()).or(advertise)?;
    let advertise = advertise.unwrap_or(address);
    Some((
        Addresses { address, advertise, nat: address != advertise, secondary: None },
        "as the cluster remembers it".to_owned(),
    ))
}

#[cfg(test)]
mod tests;
