//! The steps that regain a lost quorum.

mod api;
mod rebuild;
mod start;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::join_all;
use quorate_model::base::{Finding, NodeName, Service, list};
use quorate_model::cluster::Member;
use quorate_model::rpc::{BeginRecovery, ChangeMembers, ClearEtcd, EtcdError, FinishRecovery, StopService};
use quorate_planner::plan::recovery;
use quorate_planner::plan::recovery::{Recovery, Strategy};
use tokio::time::{Instant, sleep, timeout};

pub(super) use self::api::revive_api;
pub(super) use self::rebuild::{fence, shrink};
pub(super) use self::start::start;
use super::Task;
use crate::observe::recovery::{ELECTION, POLL, could_elect, inspect, observe_all};
use crate::remote::fleet::Fleet;

/// Fails unless the recovery is still the least harmful way.
pub async fn confirm(fleet: &Fleet, agreed: &Recovery) -> Result<()> {
    let view = observe_all(fleet).await;
    let holds = match recovery::plan(&view, &inspect(fleet, &view).await.map_err(refused)?).map_err(refused)? {
        // Members have come back by themselves, and starting them again does no harm.
        None => matches!(agreed.strategy, Strategy::Start { .. }) && agreed.set_aside.is_empty(),
        // A member may have left the survivor's list meanwhile, if an interrupted run had asked for that.
        Some(fresh) if matches!(&agreed.strategy, Strategy::Rebuild(plan) if plan.resumed) => {
            fresh.set_aside == agreed.set_aside && fresh.losses.iter().all(|loss| agreed.losses.contains(loss))
        }
        Some(fresh) => fresh == *agreed,
    };
    ensure!(holds, "etcd has changed since the plan was made, so nothing was done");
    Ok(())
}

/// Makes `survivor` the only member again after the second of two voters has died. Loses no acknowledged write.
pub async fn drop_dead_second_voter(task: &Task<'_>, survivor: &NodeName, dead: &Member) -> Result<()> {
    let Task { fleet, progress, .. } = task;
    let mut view = observe_all(fleet).await;
    let dead_hosts = view.hosts.iter().filter(|(_, local)| local.data.is_some_and(|data| data.id == dead.id));
    let dead_hosts: Vec<NodeName> = dead_hosts.map(|(host, _)| host.clone()).collect();
    // Its promotion may have failed, or it may be back: then etcd removes it in the normal way.
    let deadline = Instant::now() + ELECTION;
    let mut removed = false;
    while !removed && view.hosts.get(survivor).is_some_and(|local| local.has_quorum) {
        match fleet.call(survivor, ChangeMembers::Remove(dead.id)).await? {
            Ok(_) | Err(EtcdError::MemberNotFound) => removed = true,
            Err(error) => {
                progress.wait(format!("removing member {}: {error}", dead.id));
                sleep(POLL).await;
                view = observe_all(fleet).await;
                ensure!(!view.has_quorum() || Instant::now() < deadline, "cannot remove member {}: {error}", dead.id);
            }
        }
    }
    // Its host may be dying too. It is shut out either way, so neither it nor its failure is waited for.
    if !removed {
        view.hosts.retain(|host, _| !dead_hosts.contains(host));
        let reports = inspect(fleet, &view).await.map_err(refused)?;
        let recovery = recovery::plan_without_second_voter(&view, &reports, survivor, dead.id).map_err(refused)?;
        let Strategy::Rebuild(plan) = &recovery.strategy else {
            bail!("dropping a voter was planned as {:?}", recovery.strategy)
        };
        let rebuild = async {
            let session = fleet.get(survivor)?;
            session.call(BeginRecovery { leaving: plan.leaving.clone(), losses: Vec::new() }).await?;
            fence(plan, fleet).await?;
            shrink(task, plan).await?;
            anyhow::Ok(session.call(FinishRecovery).await?)
        };
        let stop = dead_hosts.iter().map(|host| fleet.call(host, StopService { service: Service::Etcd }));
        let unfinished = format!("the recovery of etcd on {survivor} is unfinished: run `quorate recover`");
        tokio::join!(rebuild, timeout(ELECTION, join_all(stop))).0.context(unfinished)?;
    }
    let set_aside = dead_hosts.iter().map(|host| fleet.call(host, ClearEtcd { keep_data: true }));
    timeout(ELECTION, join_all(set_aside)).await.ok();
    Ok(())
}

fn refused(finding: Finding) -> anyhow::Error {
    anyhow!("{}\nfix: {}", [vec![finding.message], finding.details].concat().join("\n"), finding.fix)
}

/// Until they stopped, the others could have won an election with a member that Quorate does not see.
pub async fn confirm_survivor(fleet: &Fleet, agreed: &Recovery) -> Result<()> {
    let view = observe_all(fleet).await;
    let mut reports = inspect(fleet, &view).await.map_err(refused)?;
    // They were stopped on purpose, so starting them is not a way.
    reports.values_mut().for_each(|report| report.failed_start = true);
    let agrees = |fresh: Recovery| {
        fresh.losses == agreed.losses
            && matches!((&fresh.strategy, &agreed.strategy), (Strategy::Rebuild(now), Strategy::Rebuild(then)) if now.survivor == then.survivor)
    };
    ensure!(
        recovery::plan(&view, &reports).ok().flatten().is_some_and(agrees),
        "etcd changed while it was being stopped on {}; no data was touched",
        list(&agreed.set_aside)
    );
    Ok(())
}
