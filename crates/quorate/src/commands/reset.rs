//! `reset`: take the cluster off every host.

use quorate_core::names::list;
use quorate_core::plan;
use quorate_core::resolve::resolve;

use super::carry_out::{self, Work};
use super::{Job, ask};
use crate::assess::{Purpose, look};
use crate::cli::Confirm;
use crate::outcome::{Outcome, Report, Status};

pub async fn run(job: &Job<'_>, confirm: &Confirm, report: &mut Report) -> Outcome {
    let (spec, origins) = (&job.loaded.spec, &job.loaded.origins);
    ask::check_name(confirm, &spec.name)?;
    let survey = look(&job.loaded, &job.fleet, Purpose::Change, report).await?;
    report.gate()?;
    report.add(quorate_core::check::identity::unlisted(spec, &survey));
    let plan = plan::reset(&survey);
    if plan.steps.is_empty() {
        report.say("Nothing to do: no host belongs to a cluster.");
        return Ok(Status::Done);
    }
    let hosts = list(survey.records().map(|(name, _)| name));
    ask::announce(
        report,
        &format!("This deletes the cluster {}, with its keys, etcd's data and all pods, from {hosts}.\n", spec.name),
    );
    ask::to_lose_data(confirm, &spec.name).await?;

    let (cluster, again) = (resolve(spec, origins, &survey).cluster, format!("quorate reset --confirm {}", spec.name));
    carry_out::run(
        job,
        Work { plan: &plan, cluster: &cluster, survey: &survey, programs: [].into(), again: &again },
        report,
    )
    .await?;
    report.say(format!("{} is gone from {hosts}.", spec.name));
    if !survey.unreachable.is_empty() {
        report.say(format!("Not reached: {}. Run `{again}` again once they answer.", list(survey.unreachable.keys())));
    }
    Ok(Status::Done)
}
