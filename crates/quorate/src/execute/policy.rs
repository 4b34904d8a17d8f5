//! Steps for a host's own system.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use quorate_model::base::{Finding, NodeName, list};

use super::Task;
use crate::observe::probe;

pub async fn prove(task: &Task<'_>, hosts: &BTreeSet<NodeName>) -> Result<()> {
    let cluster = task.cluster;
    let probed = probe::run(task.fleet, cluster, hosts, &BTreeSet::new()).await;
    let describe = |it: &Finding| {
        [std::slice::from_ref(&it.message), &it.details[..], &[format!("fix: {}", it.fix)]].concat().join("\n  ")
    };
    let errors: Vec<String> = probed.findings.iter().filter(|finding| finding.is_error()).map(describe).collect();
    if !errors.is_empty() {
        bail!("{}", errors.join("\n"));
    }
    // The plan's certificates were chosen while these paths were closed.
    for (host, sources) in probed.sources.iter().filter_map(|(name, seen)| Some((cluster.hosts.get(name)?, seen))) {
        let unknown = &(sources - &host.addresses.certified()) - &host.sources;
        if !unknown.is_empty() {
            bail!(
                "etcd's peers see {} at {}, which the next run will put in its certificate",
                host.name,
                list(unknown)
            );
        }
    }
    Ok(())
}
