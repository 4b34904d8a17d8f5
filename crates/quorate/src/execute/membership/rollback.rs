//! What follows a failed change: a join is undone, and the operator is told where things stand.

use std::time::Duration;

use anyhow::{Error, Result, bail};
use quorate_model::base::NodeName;
use quorate_model::cluster::Member;
use quorate_model::observed::{EtcdView, Writable};
use quorate_planner::plan::membership::{Change, Removal, Undo, undo};
use tokio_util::sync::CancellationToken;

use super::drive;
use super::watch::{Allowance, Watch};
use crate::execute::Task;
use crate::execute::recovery::drop_dead_second_voter;
use crate::output::progress::Verb;

/// A quorum that is missing for longer than this is not just holding an election.
const ELECTION: Duration = Duration::from_secs(5);
const APPLY: &str = "quorate apply";

/// Succeeds only if the join turns out to have finished after all.
pub async fn after(change: &Change, cause: &Error, watch: &mut Watch<'_>) -> Result<()> {
    let mut view = settled_look(watch).await;
    let Some(join) = change.join() else {
        bail!("cannot {}: {cause:#}\n{}", change.summary(), view.writable().account(&command_for(change)));
    };
    let host = &join.host;
    let remove_it = format!("quorate remove {host}");
    let undone = match undo(join, &view) {
        Undo::Joined if matches!(change, Change::ConfirmVoter(_)) => return Ok(()),
        Undo::Joined => bail!("{cause:#}\n{host} has joined etcd, and stays.\n{}", view.writable().account(APPLY)),
        Undo::Nothing => Ok(format!("{host} was not added to etcd.")),
        Undo::NoQuorum => Ok("The join was not undone: that takes a quorum that Quorate can reach.".to_owned()),
        Undo::Unsafe(risk) => Err(format!("{host} is a voter that does not answer, and it stays: {risk}.")),
        Undo::Remove { remove, clear } => take_back(host, &remove, clear.as_ref(), watch).await,
        Undo::DropSecondVoter { survivor, dead } => drop_second(watch.task, host, &survivor, &dead).await,
    };
    view = settled_look(watch).await;
    // The next apply deals with a learner by itself, but removes no voter unasked.
    let stuck = undone.is_err() && join.newcomer(&view).is_some_and(|member| !member.learner);
    let (Ok(outcome) | Err(outcome)) = undone;
    let ending = if view.writable() == Writable::Unknown { "was not seen to join" } else { "did not join" };
    bail!(
        "{host} {ending} etcd: {cause:#}\n{outcome}\n{}",
        view.writable().account(if stuck { &remove_it } else { APPLY })
    )
}

async fn settled_look(watch: &mut Watch<'_>) -> EtcdView {
    let mut deadline = Allowance::new(ELECTION);
    loop {
        let view = watch.look().await;
        if view.has_quorum() || deadline.spent().is_some() {
            return view;
        }
        watch.task.progress.wait("looking for etcd's quorum");
        watch.pause(&CancellationToken::new()).await;
    }
}

/// Either way, gives a sentence on what happened.
async fn take_back(
    host: &NodeName,
    remove: &Change,
    clear: Option<&Change>,
    watch: &mut Watch<'_>,
) -> Result<String, String> {
    let to_the_end = CancellationToken::new();
    watch.task.progress.report(Verb::Undo, remove.summary());
    let removed = drive(remove, watch, &to_the_end).await;
    removed.map_err(|error| format!("{host} could not be taken out of etcd again: {error:#}."))?;
    let rolled_back = format!("The join was rolled back: {host} is no member of etcd");
    let Some(clear) = clear else {
        return Ok(format!("{rolled_back}. It does not answer, so the next run clears its data."));
    };
    watch.task.progress.report(Verb::Undo, clear.summary());
    Ok(match drive(clear, watch, &to_the_end).await {
        Ok(()) => format!("{rolled_back}, and its data is cleared."),
        Err(error) => format!("{rolled_back}. The next run clears its data, which failed now: {error:#}."),
    })
}

async fn drop_second(task: &Task<'_>, host: &NodeName, survivor: &NodeName, dead: &Member) -> Result<String, String> {
    task.progress.report(Verb::Undo, format!("drop {host}, the second voter, so that {survivor} has a quorum again"));
    match drop_dead_second_voter(task, survivor, dead).await {
        Ok(()) => Ok(format!("The join was rolled back: {survivor} is the only voter again, and no write was lost.")),
        Err(error) => Err(format!("{host} became the second voter, and could not be dropped again: {error:#}.")),
    }
}

fn command_for(change: &Change) -> String {
    match change {
        Change::RemoveMember { why: Removal::Asked, host: Some(host), .. } | Change::MoveLeader { host, .. } => {
            format!("quorate remove {host}")
        }
        Change::RemoveMember { why: Removal::Asked, id, .. } => format!("quorate remove {id}"),
        _ => APPLY.to_owned(),
    }
}
