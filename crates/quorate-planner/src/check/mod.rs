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
use quorate_model::observed::{Contents, Survey};
use quorate_model::spec::{Origins, Spec};

use crate::render::desired::Needs;

/// All that the first look shows, once the cluster is resolved.
pub fn of_survey(spec: &Spec, origins: &Origins, cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    [
        changes::findings(cluster, origins, survey),
        identity::unlisted(spec, survey),
        Vec::from_iter(identity::founding_with_id(spec, origins, survey)),
        half_installed::findings(survey),
        hosts::findings(cluster, origins, survey),
        running::etcd(cluster, survey),
        endpoint::on_hosts(cluster, origins, survey),
        adopted::findings(cluster, survey),
    ]
    .concat()
}

/// What the hosts' files and keys show.
pub fn of_contents(cluster: &Cluster, survey: &Survey, contents: &Contents) -> Vec<Finding> {
    let needs_of = Needs::within(cluster, survey.adoption.as_deref());
    let of_host = |host: &Host| {
        let (facts, seen) = (survey.facts.get(&host.name)?, contents.hosts.get(&host.name)?);
        let rest = survey.adoption.as_ref().map(|adoption| adoption.without_theirs(host, facts, &seen.inspection));
        let (facts, inspection) = rest.as_ref().map_or((facts, &seen.inspection), |(facts, seen)| (facts, seen));
        Some(foreign::findings(cluster, host, &needs_of(host), facts, inspection))
    };
    cluster.hosts.values().filter_map(of_host).flatten().chain(keys::findings(contents)).collect()
}
