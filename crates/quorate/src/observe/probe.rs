//! Tests the network paths that the cluster will use, before anything is changed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::{Finding, NodeName};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::rpc::{Call, CloseListeners, Dial, Failure, InspectPolicy, Listeners, ReadFilters, Verdict};
use quorate_model::spec::FirewallPolicy;
use quorate_planner::diagnose::probe;
use quorate_planner::diagnose::probe::{Evidence, Path};
use quorate_planner::render::host_policy::firewall::Pending;
use tokio::time::timeout;

use super::Site;
use crate::remote::fleet::Fleet;
use crate::ssh::CallError;

/// The helpers keep their own, much shorter limits. This is for one that has stopped.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_ROUNDS: usize = 3;

#[derive(Debug, Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    pub results: probe::Results,
    /// For each etcd host, the source addresses that the peers it dialled saw. A host outside the scope has dialled
    /// only those inside it, so add these to what its certificate names already.
    pub sources: BTreeMap<NodeName, BTreeSet<IpAddr>>,
}

/// The hosts whose firewalls have yet to be opened. Paths to them are probed by a step, once they are.
pub async fn closed(Site { fleet, cluster, observed }: Site<'_>) -> BTreeSet<NodeName> {
    if cluster.settings.host_policy.firewall != Some(FirewallPolicy::Open) {
        return BTreeSet::new();
    }
    let is_closed = async |host: &Host| {
        let seen = fleet.call(&host.name, InspectPolicy).await.ok()?;
        Pending::of(cluster, host, observed, &seen).opens().then(|| host.name.clone())
    };
    join_all(cluster.hosts.values().map(is_closed)).await.into_iter().flatten().collect()
}

/// In both address families. Leaves out the paths to the `closed` hosts.
pub async fn run(fleet: &Fleet, cluster: &Cluster, scope: &BTreeSet<NodeName>, closed: &BTreeSet<NodeName>) -> Outcome {
    let mut outcome = once(fleet, cluster, scope, closed).await;
    if let Some(secondary) = cluster.in_secondary_family() {
        let findings = once(fleet, &secondary, scope, closed).await.findings;
        let news: Vec<Finding> = findings.into_iter().filter(|finding| !outcome.findings.contains(finding)).collect();
        outcome.findings.extend(news);
    }
    outcome
}

async fn once(fleet: &Fleet, cluster: &Cluster, scope: &BTreeSet<NodeName>, closed: &BTreeSet<NodeName>) -> Outcome {
    let mut run = Run { fleet, cluster, evidence: Evidence::default(), failed_calls: BTreeMap::new() };
    let mut paths = probe::paths(cluster, scope);
    paths.retain(|path| !closed.contains(&path.to));
    paths.retain(|path| fleet.get(&path.from).is_ok() && fleet.get(&path.to).is_ok());
    for _ in 0..MOST_ROUNDS {
        paths = run.round(&paths).await;
    }
    // A host that went down meanwhile is no network fault, and whoever needs it next reports it.
    run.evidence.results.retain(|path, _| fleet.get(&path.to).is_ok());
    let suspects = probe::suspects(&run.evidence.results);
    run.evidence.filters = run.call_each(suspects.into_iter().map(|host| (host, ReadFilters))).await;

    let mut findings = probe::findings(cluster, scope, &run.evidence);
    findings.extend(run.failed_calls.into_iter().map(|(host, why)| probe::not_probed(&host).detail(why)));
    Outcome { findings, sources: probe::sources(&run.evidence.results), results: run.evidence.results }
}

struct Run<'a> {
    fleet: &'a Fleet,
    cluster: &'a Cluster,
    evidence: Evidence,
    failed_calls: BTreeMap<NodeName, String>,
}

impl Run<'_> {
    /// Listens, dials and closes. Gives the paths to try again: a port that was in use and then refused may have
    /// belonged to another run's listener, or to a server that was restarting.
    async fn round(&mut self, paths: &[Path]) -> Vec<Path> {
        let wanted = probe::listeners(self.cluster, paths);
        let listening = self.call_each(wanted.into_iter().map(|request| (request.name.clone(), request))).await;

        let mut dials: BTreeMap<&NodeName, (Vec<&Path>, Vec<_>)> = BTreeMap::new();
        for path in paths {
            let dial = listening.get(&path.to).map(|listeners| (path, path.target(listeners)));
            dials.entry(&path.from).or_default().extend(dial);
        }
        let calls: Vec<_> =
            dials.iter().map(|(&host, (_, targets))| (host.clone(), Dial { targets: targets.clone() })).collect();
        let replies = self.call_each(calls).await;

        let close =
            |(host, open): (&NodeName, &Listeners)| (host.clone(), CloseListeners { token: open.token.clone() });
        self.call_each(listening.iter().map(close).collect::<Vec<_>>()).await;

        let mut again = Vec::new();
        for (host, results) in replies {
            for (&path, dialled) in dials[&host].0.iter().zip(results) {
                let was_in_use = listening[&path.to].temporary.get(&path.port()) == Some(&false);
                if was_in_use && matches!(dialled.verdict, Verdict::NotConnected { how: Failure::Refused, .. }) {
                    again.push(path.clone());
                }
                self.evidence.results.insert(path.clone(), dialled);
            }
        }
        again
    }

    /// Makes the calls at once, and gives the replies that came.
    async fn call_each<C: Call>(
        &mut self,
        calls: impl IntoIterator<Item = (NodeName, C)>,
    ) -> BTreeMap<NodeName, C::Reply> {
        let fleet = self.fleet;
        let pending = calls
            .into_iter()
            .map(async |(host, call)| (host.clone(), timeout(CALL_TIMEOUT, fleet.call(&host, call)).await));
        let mut replies = BTreeMap::new();
        for (host, reply) in join_all(pending).await {
            match reply {
                Ok(Ok(reply)) => _ = replies.insert(host, reply),
                Ok(Err(CallError::Lost { .. })) => {}
                Ok(Err(CallError::Failed { message, .. })) => _ = self.failed_calls.insert(host, message),
                Err(_) => _ = self.failed_calls.insert(host, format!("no reply in {} s", CALL_TIMEOUT.as_secs())),
            }
        }
        replies
    }
}
