//! `recover`: regain etcd's quorum, then bring the other hosts back.

use quorate_model::base::{Code, Severity};
use quorate_model::stored::RECOVER;
use quorate_planner::check::identity;
use quorate_planner::plan::Action;
use quorate_planner::plan::recovery::{Recovery, revive_api};
use quorate_planner::plan::verify::Verified;
use quorate_planner::resolve::resolve;

use super::apply;
use crate::input::options::Confirm;
use crate::observe::recovery;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::{note, printable};
use crate::remote::etcd;
use crate::workflow::assess::{Purpose, assess, look};
use crate::workflow::carry_out::Work;
use crate::workflow::{Job, as_running, ask};

pub async fn run(job: &Job<'_>, confirm: &Confirm, report: &mut Report) -> Outcome {
    let (spec, origins) = (&job.loaded.spec, &job.loaded.origins);
    ask::check_name(confirm, &spec.name)?;
    let mut observed = look(job, Purpose::Change, report).await?;
    report.add(identity::members_left_out(spec, &observed, &etcd::members(&job.fleet, &observed).await));
    // A host that refuses the login is alive, and may hold the longest log.
    report.gate()?;
    let cluster = resolve(spec, origins, &observed).cluster;
    let yes = job.options.yes || confirm.confirm.is_some();
    let (recovery, view) = recovery::choose(&job.fleet, &cluster).await.map_err(|finding| report.refuse(finding))?;
    observed.etcd = view;
    if recovery.is_none() && !observed.runs().is_open(RECOVER) {
        let quorum = observed.etcd.quorum();
        report.say(format!("Nothing to do: etcd has its quorum, with {quorum}. `quorate apply` brings hosts back."));
        return Ok(Status::Done);
    }
    let work = Work { job, cluster: &cluster, observed: &observed, again: RECOVER };
    let plan = agree(work, recovery.as_ref(), confirm, report).await?;
    let attempt = work.attempt(&plan, report).await?;
    // The steps that follow may be what an API server lacks.
    match attempt.failed_at(|action| matches!(action, Action::ReviveApi)) {
        Some(why) => note(&printable(&format!("{why}\n"))),
        None => work.account_for(&attempt, report).await?,
    }
    report.forget(&[Code::MemberDropped]);
    report.say("etcd has its quorum again.");
    report.add(job.lacking.iter().cloned());
    // Halfway through an upgrade, only the file says which versions are wanted.
    if observed.upgrading().is_none() {
        let mut rest = job.with(as_running::spec(spec, &observed, None));
        rest.loaded.spec.upgrade = Default::default();
        let assessed = assess(&rest, Purpose::Change, None, None, report).await;
        report.forget(&[Code::SettingKept, Code::RunUnfinished]);
        // `confirm` was for etcd's writes, and accepts no other loss.
        match async {
            apply::converge(&rest, assessed?, apply::Answers { yes, pauses: false }, &Confirm::default(), report).await
        }
        .await
        {
            Err(Stop::Input(_) | Stop::Refused) => {}
            outcome => return outcome,
        }
    }
    work.end(&attempt).await;
    // The rescue itself has succeeded.
    report.findings.iter_mut().for_each(|finding| finding.severity = Severity::Warning);
    report.say("The other hosts are not back yet: `quorate apply` joins them as learners.");
    Ok(Status::Done)
}

/// Shows the plan, and asks. With no recovery to make, only the API is left to bring back.
pub async fn agree(
    work: Work<'_>,
    recovery: Option<&Recovery>,
    confirm: &Confirm,
    report: &mut Report,
) -> Result<Verified, Stop> {
    let plan = recovery.map_or_else(revive_api, |recovery| recovery.steps(work.cluster, &work.observed.etcd));
    let plan = work.review(plan, report).await?;
    ask::show(&plan, &recovery.map(|recovery| recovery.assurance() + "\n").unwrap_or_default(), report);
    ask::to_run(&plan, confirm, work.job.options.yes, &work.cluster.name, report).await.map(|()| plan)
}
