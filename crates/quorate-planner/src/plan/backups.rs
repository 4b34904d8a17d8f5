//! The schedule of backups, which one control plane tries at once, and the backups of a host that leaves.

use std::cmp::Reverse;

use quorate_model::base::{File, Finding, NodeName};
use quorate_model::stored::{SCHEDULE, Schedule, Shelves};

use super::{Action, Inputs, Loss, Plan, Site, StepId, UpkeepStep};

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

/// Backups hold the CAs' keys, so none stays on a host that leaves; and one may be the last, so none is just deleted.
pub(super) fn take_off(
    plan: &mut Plan,
    inputs: &Inputs,
    name: &NodeName,
    shelves: &Shelves,
    last: Option<StepId>,
) -> Option<StepId> {
    let Some(record) = inputs.survey.record(name) else { return last };
    let mut refuse = |message: String, fix: &str| {
        plan.findings.push(Finding::error("backups-unmoved", message, fix).on(name));
        last
    };
    let Some(shelf) = shelves.get(name) else {
        return refuse(format!("{name} did not list its backups"), "run the command again, or see `quorate doctor`");
    };
    let is_worker = inputs.survey.workers.contains_key(name);
    // A schedule may take its first one before the step is reached.
    if shelf.backups.is_empty() && (is_worker || !record.owned.files.contains(SCHEDULE)) {
        return last;
    }
    if is_worker {
        // On a control plane, a worker's forgery would pass for a backup that can be restored.
        let id = plan.add(Some(name), UpkeepStep::DeleteBackups(shelf.backups.keys().cloned().collect()).into(), last);
        plan.steps[id].losses =
            vec![Loss { id: format!("backups/{name}"), what: format!("{} on {name}", shelf.describe()) }];
        return Some(id);
    }
    let roomiest =
        shelves.iter().filter(|(other, _)| *other != name).max_by_key(|(other, own)| (own.room >> 30, Reverse(*other)));
    match roomiest.filter(|(_, own)| own.room >= shelf.bytes()) {
        Some((to, _)) => Some(plan.add(Some(name), UpkeepStep::MoveBackups { to: to.clone() }.into(), last)),
        None if shelf.backups.is_empty() => last,
        None => refuse(
            format!(
                "{name} has {}, and no control plane that stays can take their {} MiB",
                shelf.describe(),
                shelf.bytes() >> 20
            ),
            "make room on one, or move them off the host yourself",
        ),
    }
}
