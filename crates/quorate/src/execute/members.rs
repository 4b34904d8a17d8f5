//! Taking one etcd member out of play for a while.

use anyhow::Result;
use quorate_model::base::Role;
use quorate_model::rpc::{ChangeMembers, Defragment};

use crate::execute::{Task, endpoint, etcd};

/// Spares the cluster an election. If etcd refuses, there will be one, which is no reason to stop.
pub async fn hand_over_leadership(task: &Task<'_>) -> Result<()> {
    let members = task.context.cluster.with_role(Role::Etcd).map(|host| host.name.clone());
    let (view, host) = (crate::remote::etcd::observe(task.context.fleet, members).await, task.host()?);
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
        etcd::make_way(task).await?;
        hand_over_leadership(task).await?;
        endpoint::hand_over(task).await?;
    }
    task.progress.wait("rewriting the database");
    task.call(Defragment).await??;
    etcd::await_healthy(task, &[task.host()?.clone()].into()).await
}
