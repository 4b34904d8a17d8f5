//! `recover`: regain etcd's quorum, then bring the other hosts back.

use quorate_core::finding::Severity;
use quorate_core::plan::Plan;
use quorate_core::resolve::resolve;

use super::{Job, apply, ask, carry_out};
use crate::assess::{Purpose, assess, look};
use crate::cli::Confirm;
use crate::display;
use crate::etcd::recover;
use crate::outcome::{Outcome, Report, Status, Stop};
use crate::progress::{Progress, Verb};

pub async fn run(job: &Job<'_>, confirm: &Confirm, report: &mut Report) -> Outcome {
    let (spec, origins) = (&job.loaded.spec, &job.loaded.origins);
    ask::check_name(confirm, &spec.name)?;
    let survey = look(&job.loaded, &job.fleet, Purpose::Change, report).await?;
    // A host that refuses the login is alive, and may hold the longest log.
    report.gate()?;
    let cluster = resolve(spec, origins, &survey).cluster;
    let yes = job.options.yes || confirm.confirm.is_some();

    let Some(recovery) = recover::survey(&job.fleet, &cluster).await.map_err(|finding| report.refuse(finding))? else {
        report.say(format!(
            "Nothing to do: etcd has its quorum, with {}. `quorate apply` brings hosts back.",
            survey.etcd.quorum()
        ));
        return Ok(Status::Done);
    };
    report.set("recovery", &recovery);
    let steps: String =
        recovery.summary().iter().enumerate().map(|(index, step)| format!("{:>4}  {step}\n", index + 1)).collect();
    ask::announce(report, &format!("{steps}\n{}\n", recovery.risk()));
    if recovery.lossy {
        ask::to_lose_data(confirm, &spec.name).await?;
    } else {
        ask::to_go_on(yes).await?;
    }
    let regain = async |events| {
        let progress = Progress { events, step: 0, host: None, kind: "recover" };
        progress.report(Verb::Start, "Regain the quorum");
        let regained = carry_out::interruption()
            .run_until_cancelled_owned(recover::run(&recovery, &job.fleet, &cluster, &progress))
            .await;
        regained
            .unwrap_or_else(|| Err(anyhow::anyhow!("interrupted")))
            .inspect(|()| progress.report(Verb::Done, "Regain the quorum"))
    };
    let regained = display::showing(&Plan::default(), regain).await;
    regained.map_err(|error| {
        Stop::Failed(format!("{error:#}\nRun `quorate recover` again: it looks afresh, and tidies up first."))
    })?;
    report.say("etcd has its quorum again.");

    report.add(job.lacking.iter().cloned());
    match assess(&job.loaded, &job.fleet, Purpose::Change, report).await {
        Ok(assessment) => match apply::converge(job, assessment, yes, report).await {
            Err(Stop::Input(_) | Stop::Refused) => {}
            outcome => return outcome,
        },
        Err(Stop::Refused) => {}
        Err(stop) => return Err(stop),
    }
    // The rescue itself has succeeded.
    report.findings.iter_mut().for_each(|finding| finding.severity = Severity::Warning);
    report.say("The other hosts are not back yet: `quorate apply` joins them as learners.");
    Ok(Status::Done)
}
