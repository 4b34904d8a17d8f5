//! `reboot`, `drain`, `uncordon` and `defrag`: hosts in turn, while the others carry the cluster.

use crate::output::note;
use futures::future::join_all;
use quorate_model::observed::Observation;
use quorate_model::rpc::ReadWork;
use quorate_planner::plan::Action;
use quorate_shared::clock;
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

/// After that, the same command would find new patches.
const RESUMED_WITHIN_SECONDS: i64 = 24 * 3600;

pub async fn reboot(job: &Job<'_>, Reboot { hosts, run, no_reboot, confirm }: &Reboot, report: &mut Report) -> Outcome {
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
    // Only a run of the same command is resumed.
    let again = run.iter().fold(again, |again, command| {
        let print =
            hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, command.as_bytes()).as_ref()[..2]);
        format!("{again} # with the same --run ({print}){}", if *no_reboot { " and --no-reboot" } else { "" })
    });
    let command = run.as_deref().map(Secret::new);
    let done = done_already(job, observed, &hosts, &again, ReadWork(command.clone()), *no_reboot).await;
    let work = match command {
        Some(command) if *no_reboot => Action::RunCommand(command),
        command => Action::Reboot { command },
    };
    if !done.is_empty() {
        note(&format!("An interrupted run has dealt with {} already.\n", list(&done)));
    }
    let plan = maintenance::reboot(cluster, observed, &hosts, &done, &work);
    running.work(job, &again).carry_out(plan, confirm, report).await?;
    report.say(format!("{} {}.", if *no_reboot { "Ran the command on" } else { "Rebooted" }, list(&hosts)));
    Ok(Status::Done)
}

/// The hosts that have lately had the work of an unfinished run of this command. A boot alone may have been a crash.
async fn done_already(
    job: &Job<'_>,
    observed: &Observation,
    hosts: &BTreeSet<NodeName>,
    command: &str,
    question: ReadWork,
    no_reboot: bool,
) -> BTreeSet<NodeName> {
    let Some(began) = observed.runs().began(command) else { return BTreeSet::new() };
    let within = RESUMED_WITHIN_SECONDS.min(clock::now() - began);
    let is_done = async |name: &NodeName| {
        let work = job.fleet.call(name, question.clone()).await.ok()??;
        (work.seconds_ago <= within && (work.has_booted || no_reboot)).then(|| name.clone())
    };
    join_all(hosts.iter().map(is_done)).await.into_iter().flatten().collect()
}

async fn nodes(job: &Job<'_>, names: &[String], report: &mut Report) -> Result<(Running, BTreeSet<NodeName>), Stop> {
    let mut chosen = limit::select(&job.loaded.spec, names).map_err(Stop::Input)?;
    let running = Running::find(job, Purpose::Change, report).await?;
    let Some(nodes) = &running.observed.nodes else {
        return Err(report.refuse(Code::ApiUnavailable.error("no API server answers", "see `quorate doctor`")));
    };
    chosen.retain(|name| nodes.contains_key(name));
    if chosen.is_empty() {
        return Err(Stop::Input(format!("no node of the cluster is among {}", list(names))));
    }
    Ok((running, chosen))
}

pub async fn drain(job: &Job<'_>, names: &[String], confirm: &Confirm, report: &mut Report) -> Outcome {
    let (running, nodes) = nodes(job, names, report).await?;
    let plan = maintenance::drain(&running.cluster, &running.observed, &nodes);
    running.work(job, &format!("quorate drain {}", names.join(" "))).carry_out(plan, confirm, report).await?;
    report.say(format!("Drained {}. `quorate uncordon` lets pods come back.", list(&nodes)));
    Ok(Status::Done)
}

pub async fn uncordon(job: &Job<'_>, names: &[String], report: &mut Report) -> Outcome {
    let (running, nodes) = nodes(job, names, report).await?;
    let again = format!("quorate uncordon {}", names.join(" "));
    let work = running.work(job, &again);
    work.run(&work.review(maintenance::uncordon(&running.observed, &nodes), report).await?, report).await?;
    report.say(format!("Pods can be scheduled on {}.", list(&nodes)));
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
