//! The step that asks a program about its settings.

use anyhow::{Result, ensure};
use quorate_model::base::Finding;
use quorate_model::rpc::{Destination, Tried};
use quorate_planner::plan::trial::Trial;

use super::{Task, files};

pub async fn run(task: &Task<'_>, trial: &Trial) -> Result<()> {
    let (host, context) = (task.host()?, task.context);
    let finding = match ask(task, trial).await {
        Ok(tried) => trial.verdict(host, &tried, context.origins),
        Err(error) => Some(trial.untried(host, &format!("{error:#}"))),
    };
    let Some(finding) = finding.map(|own| Finding { waived: context.waivers.cover(&own), ..own }) else {
        return Ok(());
    };
    context.verdicts.borrow_mut().push(finding.clone());
    ensure!(!finding.is_error(), finding.message);
    Ok(())
}

async fn ask(task: &Task<'_>, trial: &Trial) -> Result<Tried> {
    files::load_images(task, trial.arch, &trial.archives, &trial.pulls).await?;
    if let Some(program) = trial.sent() {
        files::send(task, trial.arch, [(program, Destination::Trial(program))]).await?;
    }
    task.call(trial.request.clone()).await
}
