//! Steps that start etcd's first members, and take one out of play at no cost to the quorum.

use quorate_model::rpc::PrepareForNextMinor;
use std::collections::BTreeSet;

use anyhow::Result;
use quorate_model::base::{NodeName, Role, Service, list};
use quorate_model::cluster::majority;
use quorate_model::observed::EtcdView;
use quorate_model::rpc::{ChangeMembers, Defragment, SealEtcd, Start, StartEtcd};
use quorate_planner::plan::Disruption;

use super::deadline::Watch;
use super::{Task, endpoint};

pub async fn found(task: &Task<'_>) -> Result<()> {
    let session = task.session()?;
    session.call(StartEtcd { start: Start::Found }).await?;
    let (mut watch, mut deadline) = (Watch::new(session.clone(), Service::Etcd), task.deadline());
    while !session.call(SealEtcd).await? {
        deadline.check_and_wait(&mut watch, "etcd has written no data yet").await?;
    }
    Ok(())
}

/// Until each of `members` reads through the quorum.
pub async fn await_healthy(task: &Task<'_>, members: &BTreeSet<NodeName>) -> Result<()> {
    let fleet = task.fleet;
    let mut watches = Vec::new();
    for name in members {
        watches.push((name, Watch::new(fleet.get(name)?, Service::Etcd)));
    }
    let mut deadline = task.deadline();
    loop {
        let view = crate::remote::etcd::observe(fleet, members.iter().cloned()).await;
        watches.retain(|(name, _)| !view.hosts.get(*name).is_some_and(|local| local.has_quorum));
        for (_, watch) in &mut watches {
            watch.check().await?;
        }
        let Some((_, first)) = watches.first() else { return Ok(()) };
        deadline.wait_on(first, format!("no quorum yet on {}", list(watches.iter().map(|(name, _)| name)))).await?;
    }
}

/// Until the host's member can restart at no cost beyond what the plan declared.
pub async fn make_way(task: &Task<'_>) -> Result<()> {
    let mut deadline = task.deadline();
    deadline.allow(std::time::Duration::from_secs(30));
    let may_disrupt = task.disruption.is_some_and(Disruption::stops_etcd);
    while let Some(obstacle) = obstacle(&view(task).await, task.host()?, may_disrupt) {
        deadline.wait(obstacle).await?;
    }
    Ok(())
}

/// Does nothing unless the host's member runs an older minor release than it is to get.
pub async fn prepare_for_next_minor(task: &Task<'_>) -> Result<()> {
    let running = view(task).await.hosts.get(task.host()?).and_then(|local| local.status.as_ref()?.version);
    let mut deadline = task.deadline();
    while running.is_some_and(|own| own.line() < task.cluster.settings.versions.etcd.line())
        && let Some(obstacle) = task.call(PrepareForNextMinor).await?
    {
        deadline.wait(obstacle).await?;
    }
    Ok(())
}

pub async fn view(task: &Task<'_>) -> EtcdView {
    crate::remote::etcd::observe(task.fleet, task.cluster.with_role(Role::Etcd).map(|host| host.name.clone())).await
}

fn obstacle(view: &EtcdView, host: &NodeName, may_disrupt: bool) -> Option<String> {
    let quorum = view.quorum();
    let counts = view.hosts.get(host).is_some_and(|local| local.has_quorum);
    let left = quorum.healthy - usize::from(counts).min(quorum.healthy);
    let is_declared_outage = may_disrupt && quorum.healthy == quorum.voters && view.has_quorum();
    (left < majority(quorum.voters) && !is_declared_outage)
        .then(|| format!("a restart on {host} would cost the quorum: etcd has {quorum}"))
}

/// Spares the cluster an election. If etcd refuses, there will be one, which is no reason to stop.
pub async fn hand_over_leadership(task: &Task<'_>) -> Result<()> {
    let (view, host) = (view(task).await, task.host()?);
    let Some(own) = view.leader().filter(|id| view.live(*id).is_some_and(|(leader, _)| leader == host)) else {
        return Ok(());
    };
    if let Some(heir) = view.members().iter().find(|it| it.id != own && !it.learner && view.is_healthy(it)) {
        task.progress.wait(format!("making {} etcd's leader", heir.name));
        task.call(ChangeMembers::MoveLeader(heir.id)).await?.ok();
    }
    Ok(())
}

pub async fn defragment(task: &Task<'_>, is_full: bool) -> Result<()> {
    if !is_full {
        make_way(task).await?;
        hand_over_leadership(task).await?;
        endpoint::hand_over(task, task.host()?).await;
    }
    task.progress.wait("rewriting the database");
    task.call(Defragment).await??;
    await_healthy(task, &[task.host()?.clone()].into()).await
}
