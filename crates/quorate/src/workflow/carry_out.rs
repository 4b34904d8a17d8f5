//! Runs a plan for a command: progress, Ctrl-C, and an account of what failed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use futures::future::join_all;
use quorate_model::base::{Arch, NodeName, Program, Role};
use quorate_model::cluster::Cluster;
use quorate_model::observed::{Survey, Writable};
use quorate_model::rpc::{NoteRuns, ObserveEtcd};
use quorate_model::stored::Runs;
use quorate_planner::plan::{Action, Plan, Step};
use quorate_shared::clock;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::Job;
use crate::execute::{self, Context, Ending};
use crate::observe::{doctor, room};
use crate::output;
use crate::output::note;
use crate::output::outcome::{Report, Status, Stop};
use crate::output::progress::Progress;
use crate::remote::api::Api;
use crate::remote::etcd;
use crate::remote::fleet::Fleet;

pub struct Work<'a> {
    pub plan: &'a Plan,
    pub cluster: &'a Cluster,
    pub survey: &'a Survey,
    pub programs: BTreeMap<(Arch, Program), PathBuf>,
    /// The command that finishes the job after a failure.
    pub again: &'a str,
}

/// From the first call on, a signal cancels the token instead of ending the program; a second one ends it.
pub fn interruption() -> CancellationToken {
    static TOKEN: OnceLock<CancellationToken> = OnceLock::new();
    let listen = || {
        let token = CancellationToken::new();
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (Ok(mut signals), token) = (signal(kind), token.clone()) else { continue };
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    if token.is_cancelled() && kind == SignalKind::interrupt() {
                        note("\nStopped at once. The same command finishes or undoes what was under way.\n");
                        std::process::exit(Status::Failed as i32);
                    }
                    note("\nStopping, and undoing any join that is under way. Ctrl-C again stops at once.\n");
                    token.cancel();
                }
            });
        }
        token
    };
    TOKEN.get_or_init(listen).clone()
}

/// Shows the progress of downloads, which are no steps. `None` if they were interrupted.
pub async fn downloading<T>(work: impl AsyncFnOnce(&Progress) -> T) -> Option<T> {
    let shown = async |events| {
        let progress = Progress { events, step: 0, host: None, kind: "download" };
        interruption().run_until_cancelled(work(&progress)).await
    };
    output::showing(&Plan::default(), shown).await
}

pub async fn run(job: &Job<'_>, work: Work<'_>, report: &mut Report) -> Result<(), Stop> {
    let Work { plan, cluster, survey, programs, again } = work;
    let mut servers: Vec<NodeName> = cluster.with_role(Role::ControlPlane).map(|host| host.name.clone()).collect();
    servers.sort_by_key(|name| !survey.ready_api_servers().any(|ready| ready == name));
    let artifacts_directory = job.loaded.spec.artifacts.directory.as_ref().map(PathBuf::from);
    report.add(room::for_plan(&job.fleet, plan, &programs, artifacts_directory.as_deref()).await);
    report.gate()?;
    let runs = survey.runs().begin(again, clock::now());
    note_runs(&job.fleet, &runs).await;
    let context = Context {
        fleet: &job.fleet,
        cluster,
        api: Api::new(&job.fleet, servers),
        programs,
        artifacts_directory,
        cancel: interruption(),
        runs,
    };
    let (endings, times) = output::showing(plan, async |events| execute::run(plan, &context, &events).await).await;
    report.timings.steps(&plan.steps, &times);
    record(plan, &endings, report);
    if endings.iter().all(|ending| *ending == Ending::Done) {
        end_run(job, &context.runs, again).await;
        return Ok(());
    }

    let mut failures: Vec<String> = Vec::new();
    for (step, ending) in plan.steps.iter().zip(&endings) {
        let Ending::Failed(why) = ending else { continue };
        // One cause, such as a lost host, fails several steps in the same words.
        if !failures.iter().any(|failure| failure.ends_with(why)) {
            let host = step.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
            failures.push(format!("{} failed{host}: {why}", step.action.kind()));
        }
    }
    if failures.is_empty() {
        failures.push("interrupted".to_owned());
    }
    if endings.iter().any(Ending::has_stalled) {
        note("A wait has stalled. Examining the cluster for the cause.\n");
        let causes = context.cancel.run_until_cancelled(doctor::root_causes(&job.fleet)).await.unwrap_or_default();
        failures.extend(causes.first().map(|cause| format!("The likely cause: {} [{}]", cause.message, cause.code)));
        report.add(causes);
    }
    // A membership change ends its own message with the cluster's state and the next command.
    let has_spoken =
        |(step, ending): (&Step, &Ending)| matches!((&step.action, ending), (Action::Membership(_), Ending::Failed(_)));
    if plan.steps.iter().zip(&endings).any(has_spoken) {
        return Err(Stop::Failed(failures.join("\n")));
    }
    let done = endings.iter().filter(|ending| **ending == Ending::Done).count();
    let state = state_and_next(job, survey, again).await;
    Err(Stop::Failed(format!("{}\n{done} of {} steps are done. {state}", failures.join("\n"), endings.len())))
}

pub async fn end_run(job: &Job<'_>, runs: &Runs, command: &str) {
    if let Some(ended) = runs.end(command) {
        note_runs(&job.fleet, &ended).await;
    }
}

/// A full disk must not keep a run from mending it, so a host that cannot note this is passed over.
pub async fn note_runs(fleet: &Fleet, runs: &Runs) {
    join_all(fleet.live_trusted().iter().map(|session| session.call(NoteRuns(runs.clone())))).await;
}

/// Appends the steps, with their endings, to those of any earlier plan of this command.
fn record(plan: &Plan, endings: &[Ending], report: &mut Report) {
    let Some(Value::Array(steps)) = report.fields.get_mut("steps") else { return };
    let offset = steps.len();
    for (step, ending) in plan.steps.iter().zip(endings) {
        let mut step = step.clone();
        step.id += offset;
        for earlier in [&mut step.needs, &mut step.after] {
            *earlier = earlier.iter().map(|id| id + offset).collect();
        }
        let (mut entry, ending) = (json!(step), json!(ending));
        for (field, value) in ending.as_object().into_iter().flatten() {
            entry[field] = value.clone();
        }
        steps.push(entry);
    }
}

async fn state_and_next(job: &Job<'_>, before: &Survey, again: &str) -> String {
    let view = etcd::observe_at(
        ObserveEtcd::Patiently,
        &job.fleet,
        job.fleet.live().iter().map(|session| session.name().clone()),
    )
    .await;
    let is_down_on_purpose = ["quorate reset", "quorate restore"].iter().any(|command| again.starts_with(command));
    match view.writable() {
        Writable::No | Writable::Unknown if is_down_on_purpose || !before.etcd.has_quorum() => {
            format!("Once the cause is mended, `{again}` finishes the job.")
        }
        writable => writable.account(again),
    }
}
