//! Steps that start etcd's first members, and keep a restart from costing the quorum.

use std::collections::BTreeSet;

use anyhow::Result;
use quorate_model::base::{NodeName, Role, Service, list};
use quorate_model::cluster::majority;
use quorate_model::observed::EtcdView;
use quorate_model::rpc::{SealEtcd, Start, StartEtcd};
use quorate_planner::plan::Disruption;

use super::Task;
use super::deadline::{ProgressDeadline, Watch};

pub async fn found(task: &Task<'_>) -> Result<()> {
    let session = task.session()?;
    session.call(StartEtcd { start: Start::Found }).await?;
    let (mut watch, mut deadline) = (Watch::new(session.clone(), Service::Etcd), ProgressDeadline::new(&task.progress));
    while !session.call(SealEtcd).await? {
        watch.check().await?;
        if let Err(stall) = deadline.wait("etcd has written no data yet").await {
            return Err(watch.with_log(stall).await);
        }
    }
    Ok(())
}

/// Until each of `members` reads through the quorum.
pub async fn await_healthy(task: &Task<'_>, members: &BTreeSet<NodeName>) -> Result<()> {
    let fleet = task.context.fleet;
    let mut watches = Vec::new();
    for name in members {
        watches.push((name, Watch::new(fleet.get(name)?, Service::Etcd)));
    }
    let mut deadline = ProgressDeadline::new(&task.progress);
    loop {
        let view = crate::remote::etcd::observe(fleet, members.iter().cloned()).await;
        watches.retain(|(name, _)| !view.hosts.get(*name).is_some_and(|local| local.has_quorum));
        for (_, watch) in &mut watches {
            watch.check().await?;
        }
        let Some((_, first)) = watches.first() else { return Ok(()) };
        if let Err(stall) =
            deadline.wait(format!("no quorum yet on {}", list(watches.iter().map(|(name, _)| name)))).await
        {
            return Err(first.with_log(stall).await);
        }
    }
}

/// Until the host's member can restart at no cost beyond what the plan declared.
pub async fn make_way(task: &Task<'_>) -> Result<()> {
    let hosts: Vec<NodeName> = task.context.cluster.with_role(Role::Etcd).map(|host| host.name.clone()).collect();
    let mut deadline = ProgressDeadline::new(&task.progress);
    deadline.allow(std::time::Duration::from_secs(30));
    while let Some(obstacle) = obstacle(
        &crate::remote::etcd::observe(task.context.fleet, hosts.clone()).await,
        task.host()?,
        task.disruption.is_some_and(Disruption::stops_etcd),
    ) {
        deadline.wait(obstacle).await?;
    }
    Ok(())
}

fn obstacle(view: &EtcdView, host: &NodeName, may_disrupt: bool) -> Option<String> {
    let quorum = view.quorum();
    let counts = view.hosts.get(host).is_some_and(|local| local.has_quorum);
    let left = quorum.healthy - usize::from(counts).min(quorum.healthy);
    let is_declared_outage = may_disrupt && quorum.healthy == quorum.voters && view.has_quorum();
    (left < majority(quorum.voters) && !is_declared_outage)
        .then(|| format!("a restart on {host} would cost the quorum: etcd has {quorum}"))
}
