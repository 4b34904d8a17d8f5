//! What a recovery is chosen from.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use quorate_model::base::{Code, Finding, NodeName, Role, is_loopback};
use quorate_model::cluster::{Cluster, Member, majority};
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{EtcdView, LocalEtcd};
use quorate_model::rpc::{ApiState, GatherFacts, InspectData, ReviveApi};
use quorate_planner::plan::recovery;
use quorate_planner::plan::recovery::{Recovery, Reports};
use tokio::time::{Instant, sleep};

use crate::remote::epoch;
use crate::remote::etcd::observe;
use crate::remote::fleet::Fleet;
use crate::ssh::CallError;

pub const POLL: Duration = Duration::from_millis(250);

/// Two rounds with the slowest election timeout in common use.
pub const ELECTION: Duration = Duration::from_secs(12);

/// The least harmful way to a quorum. `None` when there is one, and nothing is left to tidy.
/// With it comes the view that it rests on.
pub async fn choose(fleet: &Fleet, cluster: &Cluster) -> Result<(Option<Recovery>, EtcdView), Finding> {
    // Members that are merely electing a leader must not be taken for a cluster that has lost its quorum.
    let deadline = Instant::now() + ELECTION;
    let mut view = observe_all(fleet).await;
    while !view.has_quorum() && could_elect(&view) && Instant::now() < deadline {
        sleep(POLL).await;
        view = observe_all(fleet).await;
    }
    let silent = cluster.with_role(Role::Etcd).filter(|host| !view.hosts.contains_key(&host.name));
    let silent = silent.map(|host| format!("{} did not answer", host.name));
    let recovery = recovery::plan(&view, &inspect(fleet, &view).await?).map_err(|finding| finding.details(silent))?;
    Ok((recovery, view))
}

/// Every host is asked, since a member may be on one that `cluster.yaml` no longer gives the role.
pub async fn observe_all(fleet: &Fleet) -> EtcdView {
    observe(fleet, fleet.trusted()).await
}

/// Whether enough voters run for a quorum, if they reach each other.
pub fn could_elect(view: &EtcdView) -> bool {
    let voters: Vec<&Member> = view.members().iter().filter(|member| !member.learner).collect();
    let runs = |member: &&&Member| {
        view.hosts.values().any(|local| local.unit_active && local.data.is_some_and(|data| data.id == member.id))
    };
    let starting = || view.hosts.values().any(|local| local.unit_active && local.data.is_some());
    if voters.is_empty() { starting() } else { voters.iter().filter(runs).count() >= majority(voters.len()) }
}

pub async fn inspect(fleet: &Fleet, view: &EtcdView) -> Result<Reports, Finding> {
    let ask = |host: NodeName| async move {
        let report = fleet.call(&host, InspectData { read_log: !view.has_quorum() }).await;
        let unreadable = |error: CallError| {
            let message = format!("etcd's data on {host} cannot be inspected");
            Code::NoQuorum.error(message, "run the command again").on(&host).detail(error.to_string())
        };
        Ok((host.clone(), report.map_err(unreadable)?))
    };
    let mut reports: Reports =
        join_all(view.hosts.keys().cloned().map(ask)).await.into_iter().collect::<Result<_, Finding>>()?;
    let epochs = epoch::gather(fleet).await;
    let successors = epochs.epoch().map(|epoch| epoch.members.keys().cloned().collect());
    for (name, has_diverged) in epoch::dropped(fleet, &epochs, view).await {
        reports
            .entry(name)
            .and_modify(|report| (report.dropped_for, report.has_diverged) = (successors.clone(), has_diverged));
    }
    Ok(reports)
}

/// The hosts that have an API server which would find etcd, and its state. One whose own member was set aside has none to call.
pub async fn api_servers(fleet: &Fleet) -> Vec<(NodeName, ApiState)> {
    let view = observe_all(fleet).await;
    let look = async |(name, local): (&NodeName, &LocalEtcd)| {
        let session = fleet.get(name).ok()?;
        let (facts, state) = tokio::try_join!(session.call(GatherFacts), session.call(ReviveApi::Look)).ok()?;
        let calls_others = facts.installation.etcd_servers().iter().any(|url| !is_loopback(host_of(url)));
        ((local.has_quorum || calls_others) && state != ApiState::Absent).then(|| (name.clone(), state))
    };
    join_all(view.hosts.iter().map(look)).await.into_iter().flatten().collect()
}
