//! From a plan on, the same for every command: verify, ask, run, and account for what failed.

use crate::output::timings::StepTimes;
use std::path::PathBuf;
use std::sync::OnceLock;

use futures::future::join_all;
use quorate_model::base::{Code, NodeName, Role, StaticPod};
use quorate_model::cluster::Cluster;
use quorate_model::observed::{Observation, Writable};
use quorate_model::rpc::{NoteRuns, ObserveEtcd};
use quorate_model::stored::Runs;
use quorate_planner::plan::verify::{Verified, verify};
use quorate_planner::plan::{Action, Disruption, Plan};
use quorate_shared::clock;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Job, ask, kube_proxy};
use crate::artifacts::Paths;
use crate::artifacts::Store;
use crate::execute::Context;
use crate::input::options::{Confirm, cache_folder};
use crate::observe::{Site, doctor, losses, room};
use crate::output::document::{Ending, RunStep};
use crate::output::note;
use crate::output::outcome::{Report, Status, Stop};
use crate::output::progress::Progress;
use crate::remote::api::Api;
use crate::remote::etcd;
use crate::remote::fleet::Fleet;
use crate::ssh::Relay;
use crate::{execute, output};

/// What a command works on.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub job: &'a Job<'a>,
    pub cluster: &'a Cluster,
    pub observed: &'a Observation,
    /// The command that finishes the job after a failure.
    pub again: &'a str,
}

/// A plan that has been run.
pub struct Attempt<'a> {
    plan: &'a Plan,
    endings: Vec<Ending>,
    runs: Runs,
}

impl Attempt<'_> {
    /// Whether the first step that did not succeed is of this kind, and failed.
    pub fn failed_at(&self, is_it: fn(&Action) -> bool) -> Option<&str> {
        let (step, ending) = self.plan.steps.iter().zip(&self.endings).find(|(_, ending)| **ending != Ending::Done)?;
        ending.error().filter(|_| is_it(&step.action))
    }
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

impl Work<'_> {
    /// The rest of the way through: verify, show, ask and run.
    pub async fn carry_out(self, plan: Plan, confirm: &Confirm, report: &mut Report) -> Result<(), Stop> {
        let plan = self.review(plan, report).await?;
        ask::show(&plan, "", report);
        ask::to_run(&plan, confirm, self.job.options.yes, &self.cluster.name, report).await?;
        self.run(&plan, report).await
    }

    /// Finds out what the plan would delete, and verifies it. Any error so far ends the command.
    pub async fn review(self, mut plan: Plan, report: &mut Report) -> Result<Verified, Stop> {
        let Self { job, cluster, observed, .. } = self;
        report.add(losses::weigh(Site { fleet: &job.fleet, cluster, observed }, job.artifacts(), &mut plan).await);
        for finding in std::mem::take(&mut plan.findings) {
            // A plan with an error has no steps, so waiving one would pass for "nothing to do".
            if finding.is_error() { drop(report.refuse(finding)) } else { report.add([finding]) }
        }
        report.gate()?;
        verify(plan, cluster, observed, &report.findings).map_err(|violation| {
            let message = format!("this is a bug in Quorate: its plan is not safe, since {violation}");
            report.refuse(Code::PlanUnsafe.error(message, "report it; a smaller change at a time may get round it"))
        })
    }

    pub async fn run(self, plan: &Verified, report: &mut Report) -> Result<(), Stop> {
        let attempt = self.attempt(plan, report).await?;
        self.account_for(&attempt, report).await?;
        self.end(&attempt).await;
        Ok(())
    }

    /// Fails only before the first step. The hosts' records have the run as open until [`Self::end`].
    pub async fn attempt<'p>(self, plan: &'p Verified, report: &mut Report) -> Result<Attempt<'p>, Stop> {
        let Self { job: job @ Job { fleet, .. }, observed, again, .. } = self;
        let programs = self.programs(plan, report).await?;
        report.add(room::for_plan(fleet, plan, &programs, job.artifacts()).await);
        report.gate()?;
        let runs = observed.runs().begin(again, clock::now());
        note_runs(fleet, &runs).await;
        let steps = self.execute(plan, programs, &runs, report);
        let (endings, times) = kube_proxy::mended_during(fleet, self.cluster, steps).await;
        report.timings.steps(&plan.steps, &times);
        // After those of any earlier plan of this command.
        let steps = report.json.steps.get_or_insert_default();
        let first = steps.len();
        let ended = plan.steps.iter().zip(endings.clone());
        steps.extend(ended.map(|(step, ending)| RunStep { step: step.view(first), ending: Some(ending) }));
        Ok(Attempt { plan, endings, runs })
    }

    /// For a plan of trials, which is no part of the command's steps and leaves no mark in the records.
    pub async fn try_out(self, plan: Plan, report: &mut Report) -> Result<(), Stop> {
        let plan = self.review(plan, report).await?;
        let programs = self.programs(&plan, report).await?;
        let (endings, _) = self.execute(&plan, programs, &Runs::default(), report).await;
        report.timings.phase("try", "Ask the programs about their settings");
        report.gate()?;
        let is_done = endings.iter().all(|ending| *ending == Ending::Done);
        if is_done { Ok(()) } else { Err(Stop::failed("interrupted before the first step.")) }
    }

    async fn programs(self, plan: &Plan, report: &mut Report) -> Result<Paths, Stop> {
        let store = Store::of(&self.job.loaded.spec.artifacts, self.cluster);
        let fetched = downloading(async |progress| store.fetch(&plan.programs(), progress).await).await;
        report.timings.phase("download", "Get the programs");
        let fetched = fetched.ok_or_else(|| Stop::failed("interrupted before the first step."))?;
        fetched.map_err(|finding| report.refuse(finding))
    }

    async fn execute(
        self,
        plan: &Verified,
        programs: Paths,
        runs: &Runs,
        report: &mut Report,
    ) -> (Vec<Ending>, StepTimes) {
        let Self { job: job @ Job { fleet, .. }, cluster, observed, .. } = self;
        let mut servers: Vec<NodeName> = cluster.with_role(Role::ControlPlane).map(|host| host.name.clone()).collect();
        servers.sort_by_key(|name| !observed.is_ready(name, StaticPod::ApiServer));
        let context = Context {
            fleet,
            cluster,
            api: Api::new(fleet, servers),
            programs,
            artifacts_directory: job.artifacts().map(PathBuf::from),
            relay: Relay::new(
                cluster.hosts.values().map(|host| (host.name.clone(), host.addresses)).collect(),
                fleet.live_trusted(),
                cache_folder(),
            ),
            cancel: interruption(),
            runs: runs.clone(),
            origins: &job.loaded.origins,
            waivers: &report.waivers,
            verdicts: Default::default(),
        };
        let outcome = output::showing(plan, async |events| execute::run(plan, &context, &events).await).await;
        report.add(context.verdicts.into_inner());
        outcome
    }

    pub async fn end(self, attempt: &Attempt<'_>) {
        end_run(self.job, &attempt.runs, self.again).await;
    }

    /// Says what failed, how the cluster stands, and what to run next.
    pub async fn account_for(self, attempt: &Attempt<'_>, report: &mut Report) -> Result<(), Stop> {
        let Attempt { plan, endings, .. } = attempt;
        let done = endings.iter().filter(|ending| **ending == Ending::Done).count();
        if done == endings.len() {
            return Ok(());
        }
        let failed = || plan.steps.iter().zip(endings).filter_map(|(step, ending)| Some((step, ending.error()?)));
        let mut failures: Vec<String> = Vec::new();
        for (step, why) in failed() {
            // One cause, such as a lost host, fails several steps in the same words.
            if !failures.iter().any(|failure| failure.ends_with(why)) {
                let host = step.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
                failures.push(format!("{} failed{host}: {why}", step.action.kind()));
            }
        }
        if failures.is_empty() {
            failures.push("interrupted".to_owned());
        }
        if endings.iter().any(|ending| matches!(ending, Ending::Stalled(_))) {
            note("A wait has stalled. Examining the cluster for the cause.\n");
            let causes =
                interruption().run_until_cancelled(doctor::root_causes(&self.job.fleet)).await.unwrap_or_default();
            failures
                .extend(causes.first().map(|cause| format!("The likely cause: {} [{}]", cause.message, cause.code)));
            report.add(causes);
        }
        // A membership change ends its own message with the cluster's state and the next command.
        if !failed().any(|(step, _)| matches!(step.action, Action::Membership(_))) {
            failures.push(format!("{done} of {} steps are done. {}", endings.len(), self.state_and_next(plan).await));
        }
        Err(Stop::Failed(failures.join("\n")))
    }

    async fn state_and_next(self, plan: &Plan) -> String {
        let (fleet, again) = (&self.job.fleet, self.again);
        let view = etcd::observe_at(ObserveEtcd::Patiently, fleet, fleet.trusted()).await;
        let is_down_on_purpose = plan.disruptions().into_iter().any(Disruption::lasts);
        match view.writable() {
            Writable::No | Writable::Unknown if is_down_on_purpose || !self.observed.etcd.has_quorum() => {
                format!("Once the cause is mended, `{again}` finishes the job.")
            }
            writable => writable.account(again),
        }
    }
}

pub async fn end_run(job: &Job<'_>, runs: &Runs, command: &str) {
    if let Some(ended) = runs.end(command) {
        note_runs(&job.fleet, &ended).await;
    }
}

/// A full disk must not keep a run from mending it, so a host that cannot note this is passed over.
async fn note_runs(fleet: &Fleet, runs: &Runs) {
    join_all(fleet.live_trusted().iter().map(|session| session.call(NoteRuns(runs.clone())))).await;
}
