//! Rebooting a host that has been drained.

use std::time::Duration;

use anyhow::{Context, Result};
use quorate_model::base::{Role, Secret};
use quorate_model::rpc::{NoteWork, ReadBootMark, Reboot, RunCommand};
use tokio::time::{sleep, timeout};

use crate::execute::{Task, balancers, etcd};
use crate::ssh::CallError;

/// A large server tests its memory for many minutes.
const BACK_WITHIN: Duration = Duration::from_secs(20 * 60);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const DIAL_EVERY: Duration = Duration::from_secs(1);

pub async fn run_command(task: &Task<'_>, command: &Secret) -> Result<()> {
    make_way(task).await?;
    task.progress.wait("running the command");
    task.call(RunCommand { command: command.clone(), env: [].into(), stops_at_failure: false })
        .await
        .context("the host was not rebooted, and stays cordoned")?;
    note(task, Some(command)).await;
    Ok(())
}

/// A host that cannot note it only has the work again if the run is resumed.
async fn note(task: &Task<'_>, command: Option<&Secret>) {
    task.call(NoteWork(command.cloned())).await.ok();
}

pub async fn run(task: &Task<'_>, command: Option<&Secret>) -> Result<()> {
    match command {
        Some(command) => run_command(task, command).await?,
        None => note(task, None).await,
    }
    // The command may have taken long, so the others are looked at afresh.
    make_way(task).await?;
    let session = task.session()?;
    let before = session.call(ReadBootMark).await?;
    task.progress.wait("shutting down");
    match session.call(Reboot).await {
        Ok(()) | Err(CallError::Lost { .. }) => await_boot(task, &before).await,
        Err(error) => Err(error.into()),
    }
}

async fn make_way(task: &Task<'_>) -> Result<()> {
    let host = task.cluster.hosts.get(task.host()?).context("the host is not listed")?;
    if host.has(Role::Etcd) {
        etcd::make_way(task).await?;
        etcd::hand_over_leadership(task).await?;
    }
    if host.has(Role::ControlPlane) && !task.may_stop_api() {
        balancers::make_way(task).await?;
    }
    Ok(())
}

async fn await_boot(task: &Task<'_>, before: &str) -> Result<()> {
    let (host, mut deadline) = (task.host()?, task.deadline());
    deadline.allow(BACK_WITHIN);
    loop {
        sleep(DIAL_EVERY).await;
        let state = match task.fleet.reconnect(host).await {
            Ok(session) => match timeout(ANSWER_WITHIN, session.call(ReadBootMark)).await {
                Ok(Ok(now)) if now != before => return Ok(()),
                _ => "the host is shutting down".to_owned(),
            },
            Err(finding) => format!("the host is not back yet: {}", finding.message),
        };
        deadline.wait(state).await?;
    }
}
