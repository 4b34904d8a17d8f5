//! The schedule of backups, which one control plane tries at once, and the backups of a host that leaves.

use quorate_model::base::Secret;
use std::cmp::Reverse;

use quorate_model::base::{Code, File, NodeName, Role};
use quorate_model::stored::{SCHEDULE, Schedule, Shelves};

use super::{Action, Graph, Inputs, Loss, StepId, Target};

/// Last of all, so that a backup finds the API server's files in place, and a bad bucket holds nothing else up.
pub(super) fn converge(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let wanted = inputs.cluster.secrets.schedule();
    // The daemons take the first of the usual schedule by themselves, and a founding does not wait for it.
    let usual = Schedule::file(Some(&Schedule::new(&Default::default(), None, Secret::new(""))));
    let mut is_tried =
        inputs.observed.running().is_none() && inputs.cluster.secrets.backups.as_ref().and_then(place) == place(&usual);
    let is_idle = graph.steps().is_empty();
    for target in targets.iter().filter(|target| target.desired.backup_schedule.is_some()) {
        let files = target.changes(&target.desired.backup_schedule);
        let Some(change) = files.first() else { continue };
        let without_spec = |file: &File| Schedule::read(file).map(|own| Schedule { spec: Secret::new(""), ..own });
        let is_same = change
            .before
            .as_ref()
            .and_then(without_spec)
            .is_some_and(|before| Some(before) == without_spec(&change.after));
        // An edit that changes nothing else is not worth a run.
        if is_same && is_idle {
            continue;
        }
        let what = if is_same { "the backups' copy of the cluster file" } else { "backups" };
        let is_new = change.before.as_ref().and_then(place) != place(&change.after) && wanted.is_some();
        let needs = [graph.steps_on(None), graph.steps_on(Some(target.name()))].concat();
        let written = graph.add(Some(target.name()), Action::Configure { what, files }, needs);
        if is_new && !std::mem::replace(&mut is_tried, true) {
            graph.add(Some(target.name()), Action::TryBackup, [written]);
        }
    }
}

/// Where backups go, and in what form.
fn place(file: &File) -> Option<impl PartialEq + use<>> {
    Schedule::read(file).map(|own| (own.directory, own.recipients, own.bucket))
}

/// Backups hold the CAs' keys, so none stays on a host that leaves; and one may be the last, so none is just deleted.
pub(super) fn take_off(
    graph: &mut Graph,
    inputs: &Inputs,
    name: &NodeName,
    shelves: &Shelves,
    last: Option<StepId>,
) -> Option<StepId> {
    let Some(record) = inputs.observed.record(name) else { return last };
    let mut refuse = |message: String, fix: &str| {
        graph.findings.push(Code::BackupsUnmoved.error(message, fix).on(name));
        last
    };
    let Some(shelf) = shelves.get(name) else {
        return refuse(format!("{name} did not list its backups"), "run the command again, or see `quorate doctor`");
    };
    let is_worker = inputs.observed.workers.contains_key(name);
    // A schedule may take its first one before the step is reached.
    if shelf.backups.is_empty() && (is_worker || !record.owned.files.contains(SCHEDULE)) {
        return last;
    }
    if is_worker {
        // On a control plane, a worker's forgery would pass for a backup that can be restored.
        let id = graph.add(Some(name), Action::DeleteBackups(shelf.backups.keys().cloned().collect()), last);
        graph[id].losses = vec![Loss::Backups { host: name.clone(), what: shelf.describe() }];
        return Some(id);
    }
    let staying = inputs.cluster.with_role(Role::ControlPlane).filter_map(|host| shelves.get_key_value(&host.name));
    let roomiest = staying.max_by_key(|(other, own)| (own.room >> 30, Reverse(*other)));
    match roomiest.filter(|(_, own)| own.room >= shelf.bytes()) {
        Some((to, _)) => Some(graph.add(Some(name), Action::MoveBackups { to: to.clone() }, last)),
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
