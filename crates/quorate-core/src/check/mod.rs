//! Checks: what is wrong, found before anything is changed.

pub mod changes;
mod disks;
pub mod examined;
pub mod foreign;
pub mod half_installed;
pub mod hosts;
pub mod identity;
mod interfaces;
pub mod keys;
pub mod offline;
mod peers;
pub mod removed_apis;
pub mod restore;
pub mod rotation;
pub mod running;
pub(crate) mod subject;
mod system;
pub mod upgrade;

#[cfg(test)]
mod faults_tests;
#[cfg(test)]
mod tests;

use crate::cluster::{Cluster, Host};
use crate::finding::Finding;
use crate::needs::Needs;
use crate::observed::{Contents, Survey};
use crate::spec::{Origins, Spec};

/// All that the first look shows, once the cluster is resolved.
pub fn of_survey(spec: &Spec, origins: &Origins, cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    [
        changes::findings(cluster, origins, survey),
        identity::unlisted(spec, survey),
        Vec::from_iter(identity::founding_with_id(spec, origins, survey)),
        half_installed::findings(survey),
        hosts::findings(cluster, origins, survey),
        running::etcd(cluster, survey),
        crate::endpoint::check::on_hosts(cluster, origins, survey),
        crate::adopt::findings(cluster, survey),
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
