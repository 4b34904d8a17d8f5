//! The schedule of backups: each control plane gets it, and one of them tries it at once.

use super::{Action, Inputs, Plan, Site, StepId, UpkeepStep};
use crate::backup::Schedule;
use crate::file::File;
use crate::finding::Finding;

/// Last of all, so that a backup finds the API server's files in place, and a bad bucket holds nothing else up.
pub(super) fn converge(plan: &mut Plan, inputs: &Inputs, sites: &[Site]) {
    let wanted = inputs.cluster.settings.supplied.backups.as_ref().and_then(Schedule::read);
    let (earlier, mut is_tried): (Vec<StepId>, _) = ((0..plan.steps.len()).collect(), false);
    for site in sites.iter().filter(|site| site.needs.backup_schedule.is_some()) {
        if wanted.as_ref().is_some_and(|own| !own.recipients.is_empty()) && !site.facts.tools.contains("age") {
            let message =
                format!("{} has no `age`, with which `backups.recipients` has backups encrypted", site.name());
            plan.findings.push(Finding::error("age-missing", message, "install the package `age`").on(site.name()));
        }
        let files = site.changes(&site.needs.backup_schedule);
        let Some(change) = files.first() else { continue };
        let is_new = change.before.as_ref().and_then(place) != place(&change.after) && wanted.is_some();
        let is_needed = |id: &&StepId| plan.steps[**id].host.as_ref().is_none_or(|host| host == site.name());
        let needs: Vec<StepId> = earlier.iter().filter(is_needed).copied().collect();
        let written = plan.add(Some(site.name()), Action::Configure { what: "backups", files }, needs);
        if is_new && !std::mem::replace(&mut is_tried, true) {
            plan.add(Some(site.name()), UpkeepStep::TryBackup.into(), [written]);
        }
    }
}

/// Where backups go, and in what form.
fn place(file: &File) -> Option<impl PartialEq + use<>> {
    Schedule::read(file).map(|own| (own.directory, own.recipients, own.bucket))
}
