//! Getting the operator's consent.

use std::io::IsTerminal;

use quorate_planner::plan::Plan;
use quorate_planner::plan::verify::Verified;

use crate::input::options::Confirm;
use crate::output::outcome::{Report, Stop};
use crate::output::style::Style;
use crate::output::{findings, note, printable, text};

/// Shows the findings so far and `what`, ahead of the result.
pub fn announce(report: &mut Report, what: &str) {
    note(&(findings::by_severity(&report.unshown(), Style::stderr()) + &printable(what)));
    report.shown = report.findings.len();
}

/// `more` follows the summary.
pub fn show(plan: &Verified, more: &str, report: &mut Report) {
    announce(report, &format!("{}{}\n{}{more}", text::outline(plan), text::steps(plan), text::summary(plan)));
}

/// `--yes` does for a plan that loses no data.
pub async fn to_run(plan: &Plan, confirm: &Confirm, yes: bool, cluster: &str, report: &Report) -> Result<(), Stop> {
    check_name(confirm, cluster)?;
    if plan.losses().next().is_some() {
        return to_lose_data(confirm, cluster, report).await;
    } else if yes || confirm.confirm.is_some() {
        return Ok(());
    }
    let answer = answer("Go on? [y/N] ", "pass --yes to make these changes").await?;
    if matches!(answer.to_lowercase().as_str(), "y" | "yes") { Ok(()) } else { Err(declined()) }
}

/// A name that was given must be right, whether or not it turns out to be needed.
pub fn check_name(confirm: &Confirm, cluster: &str) -> Result<(), Stop> {
    let Some(name) = confirm.confirm.as_deref().filter(|name| *name != cluster) else { return Ok(()) };
    Err(Stop::Input(format!("--confirm names {name:?}, but this cluster is {cluster}. Nothing was changed.")))
}

/// `--yes` is not enough for this.
pub async fn to_lose_data(confirm: &Confirm, cluster: &str, report: &Report) -> Result<(), Stop> {
    check_name(confirm, cluster)?;
    report.cluster.iter().for_each(|sentence| note(&printable(&format!("{sentence}\n"))));
    if confirm.confirm.is_some() {
        return Ok(());
    }
    let otherwise = format!("this can lose data, so it needs --confirm {cluster}");
    let answer = answer(&format!("To go on, type the cluster's name ({cluster}): "), &otherwise).await?;
    if answer == cluster { Ok(()) } else { Err(declined()) }
}

fn declined() -> Stop {
    Stop::input("not confirmed. Nothing was changed.")
}

async fn answer(question: &str, otherwise: &str) -> Result<String, Stop> {
    if !std::io::stdin().is_terminal() {
        return Err(Stop::Input(format!("{otherwise}. Nothing was changed.")));
    }
    let interruption = super::carry_out::interruption();
    note(question);
    // On another thread, so that the sessions' heartbeats keep the locks meanwhile.
    let line = tokio::task::spawn_blocking(|| std::io::stdin().lines().next());
    tokio::select! {
        line = line => Ok(line.ok().flatten().and_then(Result::ok).unwrap_or_default().trim().to_owned()),
        () = interruption.cancelled() => Err(declined()),
    }
}
