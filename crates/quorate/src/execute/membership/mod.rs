//! Carries out one membership change: look, ask the guard, act, and look again.

mod diagnosis;
mod learner;
mod rollback;
mod transfer;
mod watch;

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use quorate_model::base::NodeName;
use quorate_model::rpc::{ChangeMembers, ClearEtcd, EtcdError, Start, StartEtcd};
use quorate_planner::plan::membership::{Action, Change, Verdict, guard};
use tokio_util::sync::CancellationToken;

use self::watch::{Allowance, Watch};
use super::Task;
use crate::ssh::CallError;

/// For an election, etcd's 5 s rule and a slow host together.
const TIMEOUT: Duration = Duration::from_secs(45);
/// Writes may be stopped while a new voter is silent, and dropping it loses nothing.
const NEW_VOTER_TIMEOUT: Duration = Duration::from_secs(15);
/// A member's ID comes from its URL and the time in seconds, so even a refusal may not hold a second later.
const REFUSALS: u32 = 3;
const INTERRUPTED: &str = "interrupted";

/// Makes the change, or finds it made. A join that fails or is cancelled is rolled back, so this future must be
/// polled to its end. The error gives the cause, the state of the cluster and the next command.
pub async fn run(task: &Task<'_>, change: &Change) -> Result<()> {
    let mut watch = Watch::new(task, change.host());
    let outcome = match change {
        Change::AwaitLearner(join) => learner::wait(change, join, &mut watch).await,
        // Once the promotion is made, leaving before it is confirmed could leave etcd without a quorum.
        Change::ConfirmVoter(_) => drive(change, &mut watch, &CancellationToken::new()).await,
        _ => drive(change, &mut watch, &task.context.cancel).await,
    };
    let Err(cause) = outcome else { return Ok(()) };
    rollback::after(change, &cause, &mut watch).await
}

async fn drive(change: &Change, watch: &mut Watch<'_>, cancel: &CancellationToken) -> Result<()> {
    let limit = if matches!(change, Change::ConfirmVoter(_)) { NEW_VOTER_TIMEOUT } else { TIMEOUT };
    let mut deadline = Allowance::new(limit);
    let mut refusals = 0;
    loop {
        ensure!(!cancel.is_cancelled(), INTERRUPTED);
        let reason = match watch.judge(change).await {
            Verdict::Done => return Ok(()),
            Verdict::Refuse(reason) => bail!(reason),
            Verdict::Wait(reason) => reason,
            Verdict::Go(_) if cancel.is_cancelled() => bail!(INTERRUPTED),
            Verdict::Go(action) => {
                let completes = action.completes(change);
                match act(watch.task, action).await {
                    Ok(()) if completes => return Ok(()),
                    Ok(()) => "the leadership has moved".to_owned(),
                    Err(Setback::LookAgain(reason)) => reason,
                    Err(Setback::Refused(reason)) => {
                        refusals += 1;
                        ensure!(refusals < REFUSALS, reason);
                        tokio::time::sleep(Duration::from_secs(1)).await;
                        reason
                    }
                }
            }
        };
        if let Some(waited) = deadline.spent() {
            // A last call whose reply was lost may have done the job.
            return match guard(change, &watch.look().await) {
                Verdict::Done => Ok(()),
                _ => Err(anyhow!("{reason} (gave up after {})", transfer::span(waited))),
            };
        }
        watch.task.progress.wait(reason);
        watch.pause(cancel).await;
    }
}

enum Setback {
    /// It may pass, or the call may have worked after all: the next look tells.
    LookAgain(String),
    Refused(String),
}

impl From<CallError> for Setback {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Lost { .. } => Self::LookAgain(error.to_string()),
            CallError::Failed { .. } => Self::Refused(error.to_string()),
        }
    }
}

impl From<EtcdError> for Setback {
    fn from(error: EtcdError) -> Self {
        match error {
            EtcdError::Other(_) => Self::Refused(error.to_string()),
            _ => Self::LookAgain(error.to_string()),
        }
    }
}

async fn act(Task { fleet, progress, .. }: &Task<'_>, action: Action) -> Result<(), Setback> {
    let ask = async |via: NodeName, request: ChangeMembers| {
        fleet.call(&via, request).await??;
        Ok(())
    };
    match action {
        Action::AddLearner { via, url } => ask(via, ChangeMembers::AddLearner(url)).await,
        Action::Promote { via, id } => ask(via, ChangeMembers::Promote(id)).await,
        Action::Remove { via, id } => ask(via, ChangeMembers::Remove(id)).await,
        Action::MoveLeader { via, to } => ask(via, ChangeMembers::MoveLeader(to)).await,
        Action::Clear { host, keep_data } => Ok(fleet.call(&host, ClearEtcd { keep_data }).await?),
        Action::Start { host, own, members } => {
            progress.wait(format!("starting etcd on {host}"));
            Ok(fleet.call(&host, StartEtcd { start: Start::Join { own, members } }).await?)
        }
    }
}
