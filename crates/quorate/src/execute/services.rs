//! Steps that start and restart systemd services.

use std::time::Duration;

use anyhow::{Result, anyhow};
use quorate_model::base::Service;
use quorate_model::rpc::{CheckHealth, Component, RunService, Switch, WriteFiles};
use quorate_planner::plan::ProgramPaths;
use quorate_planner::render::change::FileChange;
use tokio::time::sleep;

use super::deadline::Watch;
use super::{Task, etcd, files, pods, upgrade};
use crate::execute::deadline::extended;
use crate::output::progress::Verb;

/// A service that rejects its configuration exits within this.
const PROVING_TIME: Duration = Duration::from_secs(3);

pub async fn start(task: &Task<'_>, service: Service, changes: &[FileChange]) -> Result<()> {
    files::write(task, changes, Some(service)).await?;
    run(task, service).await
}

async fn run(task: &Task<'_>, service: Service) -> Result<()> {
    let session = task.session()?;
    let Err(error) = session.call(RunService { service }).await else { return Ok(()) };
    Err(Watch::new(session, service).with_log(error.into()).await)
}

/// `programs` have their successors beside them, and change with the files.
pub async fn restart(task: &Task<'_>, service: Service, changes: &[FileChange], programs: &ProgramPaths) -> Result<()> {
    if service == Service::Quorate && task.cluster.settings.kube_vip().is_none() {
        super::endpoint::hand_over(task, task.host()?).await;
    }
    if service != Service::Etcd {
        return restart_now(task, service, changes, programs).await;
    }
    etcd::prepare_for_next_minor(task).await?;
    etcd::make_way(task).await?;
    pods::without_api_server(task, restart_now(task, service, changes, programs)).await
}

pub async fn restart_now(
    task: &Task<'_>,
    service: Service,
    changes: &[FileChange],
    programs: &ProgramPaths,
) -> Result<()> {
    upgrade::switch(task, programs, Switch::Uploaded, Some(service)).await?;
    // Even with no file to write, this marks the service as one that must restart.
    let files = changes.iter().map(|change| change.after.clone()).collect();
    task.call(WriteFiles { files, stale: Some(service) }).await?;
    let Err(error) = run_and_prove(task, service).await else { return Ok(()) };
    if changes.is_empty() && programs.is_empty() || task.session().is_err() {
        return Err(error);
    }
    task.progress.report(Verb::Undo, format!("Put back the files that {service} ran with"));
    upgrade::switch(task, programs, Switch::Previous, Some(service)).await?;
    files::revert(task, changes, Some(service)).await?;
    Err(match run_and_prove(task, service).await {
        Ok(()) => extended(error, format!("\n  {service} runs with its old files again")),
        Err(_) => extended(error, format!("\n  {service} does not run with its old files either")),
    })
}

async fn run_and_prove(task: &Task<'_>, service: Service) -> Result<()> {
    run(task, service).await?;
    if service == Service::Etcd {
        return etcd::await_healthy(task, &[task.host()?.clone()].into()).await;
    }
    let session = task.session()?;
    let health = || session.call(CheckHealth { component: Component::Service(service) });
    let first = health().await?;
    task.progress.wait(format!("seeing that {service} stays up"));
    sleep(PROVING_TIME).await;
    let later = health().await?;
    if later.running && later.instance == first.instance {
        return Ok(());
    }
    let error = anyhow!("{service} exits on {}", session.name());
    Err(Watch::new(session, service).with_log(error).await)
}
