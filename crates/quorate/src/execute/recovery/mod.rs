//! Regains a lost quorum. The caller holds the lock of every reachable control plane and etcd host.

pub mod api;
mod rebuild;
mod start;

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use futures::future::{join_all, try_join_all};
use quorate_model::base::{Finding, NodeName, Role, Service, list};
use quorate_model::cluster::{Cluster, Member, majority};
use quorate_model::observed::EtcdView;
use quorate_model::rpc::{ChangeMembers, ClearEtcd, EtcdError, FinishRecovery, InspectData, StopService, YieldTo};
use quorate_model::stored::Loss;
use quorate_planner::plan::recovery;
use quorate_planner::plan::recovery::{Recovery, Reports, Way};
use tokio::time::{Instant, sleep, timeout};

use crate::output::progress::Progress;
use crate::remote::epoch;
use crate::remote::etcd::observe;
use crate::remote::fleet::Fleet;
use crate::ssh::CallError;

const POLL: Duration = Duration::from_millis(250);
/// Two rounds with the slowest election timeout in common use.
const ELECTION: Duration = Duration::from_secs(12);

/// The least harmful way to a quorum. `None` when there is one, and nothing is left to tidy.
pub async fn survey(fleet: &Fleet, cluster: &Cluster) -> Result<Option<Recovery>, Finding> {
    // Members that are merely electing a leader must not be taken for a cluster that has lost its quorum.
    let deadline = Instant::now() + ELECTION;
    let mut view = observe_all(fleet).await;
    while !view.has_quorum() && could_elect(&view) && Instant::now() < deadline {
        sleep(POLL).await;
        view = observe_all(fleet).await;
    }
    let silent = cluster.with_role(Role::Etcd).filter(|host| !view.hosts.contains_key(&host.name));
    let silent = silent.map(|host| format!("{} did not answer", host.name));
    recovery::plan(&view, &inspect(fleet, &view).await?).map_err(|finding| finding.details(silent))
}

/// Carries out what [`survey`] gave, and nothing more harmful. After a failure, survey again.
pub async fn run(recovery: &Recovery, fleet: &Fleet, cluster: &Cluster, progress: &Progress) -> Result<()> {
    progress.wait("looking at etcd again");
    let view = observe_all(fleet).await;
    let Some(fresh) = recovery::plan(&view, &inspect(fleet, &view).await.map_err(refused)?).map_err(refused)? else {
        return Ok(());
    };
    // A member may have left the survivor's list meanwhile, if an interrupted run had asked for that.
    let resumes = |recovery: &Recovery| matches!(&recovery.way, Way::Rebuild(plan) if plan.resumed);
    let same = fresh == *recovery
        || (resumes(recovery)
            && fresh.set_aside == recovery.set_aside
            && fresh.losses.iter().all(|loss| recovery.losses.contains(loss)));
    let recovery = &fresh;
    ensure!(same, "etcd has changed since the plan was made, so nothing was done: run `quorate recover`");
    if recovery.losses.iter().any(|loss| matches!(loss, Loss::Superseded(_))) {
        let holders =
            view.hosts.iter().filter(|(name, local)| local.data.is_some() && !recovery.set_aside.contains(name));
        let holders = holders.map(|(name, _)| name.clone()).collect();
        let others = cluster.with_role(Role::ControlPlane).filter(|host| !view.hosts.contains_key(&host.name));
        epoch::raise(fleet, &holders, None, others.map(|host| host.addresses.advertise).collect()).await?;
    }
    match &recovery.way {
        Way::Tidy { unfinished } => {
            if let Some(host) = unfinished {
                fleet.get(host)?.call(FinishRecovery).await?;
            }
            set_aside(fleet, &recovery.set_aside, progress).await
        }
        Way::Start { hosts } => {
            set_aside(fleet, &recovery.set_aside, progress).await?;
            start::start(fleet, hosts, progress).await
        }
        Way::Rebuild(plan) => {
            stop(fleet, &recovery.set_aside, progress).await?;
            if !plan.resumed && !recovery.set_aside.is_empty() {
                confirm_no_new_loss(fleet, recovery, &plan.survivor).await?;
            }
            for host in &recovery.set_aside {
                fleet.get(host)?.call(YieldTo { survivor: plan.survivor.clone() }).await?;
            }
            rebuild::rebuild(plan, &recovery.losses, fleet, cluster, progress).await?;
            set_aside(fleet, &recovery.set_aside, progress).await
        }
    }
}

/// Makes `survivor` the only member again after the second of two voters has died. Loses no acknowledged write.
pub async fn drop_dead_second_voter(
    fleet: &Fleet,
    cluster: &Cluster,
    survivor: &NodeName,
    dead: &Member,
    progress: &Progress,
) -> Result<()> {
    let mut view = observe_all(fleet).await;
    let dead_hosts = view.hosts.iter().filter(|(_, local)| local.data.is_some_and(|data| data.id == dead.id));
    let dead_hosts: Vec<NodeName> = dead_hosts.map(|(host, _)| host.clone()).collect();
    // Its promotion may have failed, or it may be back: then etcd removes it in the normal way.
    let deadline = Instant::now() + ELECTION;
    let mut removed = false;
    while !removed && view.hosts.get(survivor).is_some_and(|local| local.has_quorum) {
        match fleet.get(survivor)?.call(ChangeMembers::Remove(dead.id)).await? {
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
        let Way::Rebuild(plan) = &recovery.way else { bail!("dropping a voter was planned as {:?}", recovery.way) };
        let stop = timeout(ELECTION, stop(fleet, &dead_hosts, progress));
        tokio::join!(rebuild::rebuild(plan, &[], fleet, cluster, progress), stop).0?;
    }
    timeout(ELECTION, set_aside(fleet, &dead_hosts, progress)).await.ok();
    Ok(())
}

/// Every host is asked, since a member may be on one that `cluster.yaml` no longer gives the role.
async fn observe_all(fleet: &Fleet) -> EtcdView {
    observe(fleet, fleet.live().iter().map(|session| session.name().clone()).collect::<Vec<_>>()).await
}

/// Whether enough voters run for a quorum, if they reach each other.
fn could_elect(view: &EtcdView) -> bool {
    let voters: Vec<&Member> = view.members().iter().filter(|member| !member.learner).collect();
    let runs = |member: &&&Member| {
        view.hosts.values().any(|local| local.unit_active && local.data.is_some_and(|data| data.id == member.id))
    };
    let starting = || view.hosts.values().any(|local| local.unit_active && local.data.is_some());
    if voters.is_empty() { starting() } else { voters.iter().filter(runs).count() >= majority(voters.len()) }
}

async fn inspect(fleet: &Fleet, view: &EtcdView) -> Result<Reports, Finding> {
    let ask = |host: NodeName| async move {
        let report = async { fleet.get(&host)?.call(InspectData { read_log: !view.has_quorum() }).await }.await;
        let unreadable = |error: CallError| {
            let message = format!("etcd's data on {host} cannot be inspected");
            Finding::error("no-quorum", message, "run the command again").on(&host).detail(error.to_string())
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

fn refused(finding: Finding) -> anyhow::Error {
    anyhow!("{}\nfix: {}", [vec![finding.message], finding.details].concat().join("\n"), finding.fix)
}

/// Until they stopped, the others could have won an election with a member that Quorate does not see.
async fn confirm_no_new_loss(fleet: &Fleet, agreed: &Recovery, survivor: &NodeName) -> Result<()> {
    let view = observe_all(fleet).await;
    let mut reports = inspect(fleet, &view).await.map_err(refused)?;
    // They were stopped on purpose, so starting them is not a way.
    reports.values_mut().for_each(|report| report.failed_start = true);
    let agrees = |fresh: Recovery| {
        fresh.losses == agreed.losses && matches!(fresh.way, Way::Rebuild(plan) if plan.survivor == *survivor)
    };
    ensure!(
        recovery::plan(&view, &reports).ok().flatten().is_some_and(agrees),
        "etcd changed while it was being stopped on {}; no data was touched: run `quorate recover`",
        list(&agreed.set_aside)
    );
    Ok(())
}

async fn stop(fleet: &Fleet, hosts: &[NodeName], progress: &Progress) -> Result<()> {
    let stop = |host| async move {
        progress.wait(format!("stopping etcd on {}", list(hosts)));
        fleet.get(host)?.call(StopService { service: Service::Etcd }).await
    };
    Ok(try_join_all(hosts.iter().map(stop)).await.map(drop)?)
}

async fn set_aside(fleet: &Fleet, hosts: &[NodeName], progress: &Progress) -> Result<()> {
    let clear = |host| async move {
        progress.wait(format!("moving etcd's data aside on {}", list(hosts)));
        fleet.get(host)?.call(ClearEtcd { keep_data: true }).await
    };
    Ok(join_all(hosts.iter().map(clear)).await.into_iter().collect::<Result<(), _>>()?)
}
