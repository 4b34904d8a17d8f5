//! Checks: what is wrong, found before anything is changed.

pub mod addons;
pub mod adopted;
pub mod changes;
pub mod datagrams;
mod disks;
pub mod endpoint;
pub mod endpoint_probes;
pub mod examined;
pub mod foreign;
pub mod half_installed;
pub mod host_policy;
pub mod hosts;
pub mod identity;
mod interfaces;
pub mod keys;
mod peers;
pub mod pulls;
pub mod registries;
pub mod removed_apis;
pub mod restore;
pub mod rotation;
pub mod running;
pub(crate) mod subject;
pub mod system;
pub mod upgrade;

#[cfg(test)]
mod faults_tests;
#[cfg(test)]
mod tests;

use quorate_model::base::Finding;
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Contents, Observation};
use quorate_model::spec::{Origins, Spec};

use crate::render::desired::DesiredState;

/// All that the first look shows, once the cluster is resolved.
pub fn of_observation(spec: &Spec, origins: &Origins, cluster: &Cluster, observed: &Observation) -> Vec<Finding> {
    [
        changes::findings(cluster, origins, observed),
        identity::unlisted(spec, observed),
        Vec::from_iter(identity::founding_with_id(spec, origins, observed)),
        half_installed::findings(observed),
        hosts::findings(cluster, origins, observed),
        running::etcd(cluster, observed),
        endpoint::on_hosts(cluster, origins, observed),
        adopted::findings(cluster, observed),
    ]
    .concat()
}

/// What the hosts' files and keys show.
pub fn of_contents(cluster: &Cluster, observed: &Observation, contents: &Contents) -> Vec<Finding> {
    let desired_of = DesiredState::within(cluster, observed.adoption.as_deref());
    let of_host = |host: &Host| {
        let (facts, seen) = (observed.facts.get(&host.name)?, contents.hosts.get(&host.name)?);
        let rest = observed.adoption.as_ref().map(|adoption| adoption.without_theirs(host, facts, &seen.inspection));
        let (facts, inspection) = rest.as_ref().map_or((facts, &seen.inspection), |(facts, seen)| (facts, seen));
        Some(foreign::findings(cluster, host, &desired_of(host), facts, inspection))
    };
    cluster.hosts.values().filter_map(of_host).flatten().chain(keys::findings(contents)).collect()
}
