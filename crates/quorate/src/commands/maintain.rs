//! `reboot` and `defrag`: one host at a time, while the others carry the cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_model::base::{Code, NodeName, Secret, list, megabytes};
use quorate_model::observed::EtcdView;
use quorate_planner::plan::{limit, maintenance};

use crate::commands::cli::Reboot;
use crate::input::options::Confirm;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::workflow::Job;
use crate::workflow::as_running::Running;
use crate::workflow::assess::Purpose;

/// The control plane writes several times in this, and a write to a full database raises the alarm again.
const ALARM_RETURNS_WITHIN: Duration = Duration::from_secs(4);

pub async fn reboot(job: &Job<'_>, Reboot { hosts, run, confirm }: &Reboot, report: &mut Report) -> Outcome {
    let chosen =
        (!hosts.is_empty()).then(|| limit::select(&job.loaded.spec, hosts)).transpose().map_err(Stop::Input)?;
    let running = Running::find(job, Purpose::Change, report).await?;
    let Running { cluster, observed } = &running;
    let hosts: BTreeSet<NodeName> = chosen.unwrap_or_else(|| cluster.hosts.keys().cloned().collect());
    let absent: Vec<&NodeName> = hosts.iter().filter(|name| observed.record(name).is_none()).collect();
    if !absent.is_empty() {
        let message = format!("{} cannot be rebooted, being silent or no part of the cluster", list(&absent));
        return Err(report.refuse(Code::HostUnreachable.error(message, "name the other hosts").on_all(absent)));
    }
    if observed.nodes.is_none() && observed.etcd.has_quorum() {
        let message = "no API server answers, so no node can be drained";
        return Err(report.refuse(Code::ApiUnavailable.error(message, "see `quorate doctor`")));
    }
    let again = hosts.iter().fold("quorate reboot".to_owned(), |command, name| format!("{command} {name}"));
    let plan = maintenance::reboot(cluster, observed, &hosts, run.as_deref().map(Secret::new).as_ref());
    running.work(job, &again).carry_out(plan, confirm, report).await?;
    report.say(format!("Rebooted {}.", list(&hosts)));
    Ok(Status::Done)
}

pub async fn defrag(job: &Job<'_>, report: &mut Report) -> Outcome {
    let running = Running::find(job, Purpose::Change, report).await?;
    let before = &running.observed.etcd;
    let plan = maintenance::defragment(&running.cluster, &running.observed);
    running.work(job, "quorate defrag").carry_out(plan, &Confirm::default(), report).await?;
    let was_full = before.has_alarm("NOSPACE");
    if was_full {
        tokio::time::sleep(ALARM_RETURNS_WITHIN).await;
    }
    let after = crate::remote::etcd::observe(&job.fleet, before.hosts.keys().cloned()).await;
    let size = |view: &EtcdView, name: &NodeName| Some(view.hosts.get(name)?.status.as_ref()?.db_size);
    let sizes = before.hosts.keys().filter_map(|name| Some((name, size(before, name)?, size(&after, name)?)));
    let mut members = Vec::new();
    for (name, old, new) in sizes {
        report.say(format!("{name}: from {} to {}.", megabytes(old), megabytes(new)));
        members.push(document::Defragmented { name: name.clone(), bytes_before: old, bytes_after: new });
    }
    report.json.result = Answer::Defrag { members };
    if after.has_alarm("NOSPACE") {
        return Err(Stop::Failed(
            "etcd is still over its quota, with data that is in use, so the cluster takes no writes.\n\
             Raise `etcd.quota` and run `quorate apply`, then `quorate defrag` again."
                .to_owned(),
        ));
    }
    report.say(if was_full { "The space alarm is cleared, and the cluster is writable." } else { "Done." });
    Ok(Status::Done)
}
