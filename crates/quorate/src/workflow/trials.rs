//! Asks the programs about their new settings, so that one which they reject changes nothing.

use quorate_model::cluster::Cluster;
use quorate_planner::plan::{self, Inputs, trial};

use super::Job;
use super::assess::{Assessment, Purpose, look};
use super::carry_out::Work;
use crate::output::note;
use crate::output::outcome::{Report, Stop};

/// On a cluster that runs. With `goal_too`, the programs of an upgrade's last stage are asked as well.
pub async fn before_changes(
    job: &Job<'_>,
    assessment: &Assessment,
    goal_too: bool,
    report: &mut Report,
) -> Result<(), Stop> {
    let Assessment { cluster, observed, contents, archives, limit, .. } = assessment;
    let goal: Option<Cluster> = cluster.stages().take(if goal_too { usize::MAX } else { 0 }).skip(1).last();
    for cluster in goal.iter().chain([cluster]) {
        let plan =
            trial::before_changes(&Inputs { cluster, observed, contents, archives, fresh_id: "" }, limit.as_ref());
        if !plan.steps.is_empty() {
            Work { job, cluster, observed, again: "" }.try_out(plan, report).await?;
        }
    }
    Ok(())
}

/// Ends a founding in which a program has rejected its settings. Hosts that were blank before it become so again.
pub async fn take_back(work: Work<'_>, report: &mut Report) -> Stop {
    let Work { job, cluster, observed, again } = work;
    let undo = async {
        let mut report = Report::default();
        let observed = &look(job, Purpose::Rescue, &mut report).await?;
        let work = Work { job, cluster, observed, again: "quorate reset" };
        let plan = work.review(plan::reset(observed), &mut report).await?;
        work.run(&plan, &mut report).await.map(|()| observed.unreachable.is_empty())
    };
    if observed.joined().next().is_none() && observed.restored.is_none() {
        note("A setting is rejected. Removing the new cluster again.\n");
        if let Ok(true) = undo.await {
            report.json.steps = None;
            return Stop::Refused;
        }
    }
    Stop::Failed(format!(
        "a program rejects its settings, and has not been started.\nOnce they are mended, `{again}` finishes the job."
    ))
}
