//! `recover`: regain etcd's quorum, then bring the other hosts back.

use std::collections::BTreeMap;

use quorate_model::base::{NodeName, Severity, is_loopback};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Facts;
use quorate_model::observed::installation::host_of;
use quorate_model::rpc::Write;
use quorate_model::stored::RECOVER;
use quorate_planner::check::identity;
use quorate_planner::plan::Plan;
use quorate_planner::plan::recovery::Recovery;
use quorate_planner::resolve::resolve;
use quorate_shared::clock;

use super::apply;
use crate::execute::recovery;
use crate::input::options::Confirm;
use crate::observe::room;
use crate::output;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::progress::{Progress, Verb};
use crate::remote::etcd;
use crate::remote::fleet::Fleet;
use crate::workflow::assess::{Purpose, assess, look};
use crate::workflow::{Job, as_running, ask, carry_out};

pub async fn run(job: &Job<'_>, confirm: &Confirm, report: &mut Report) -> Outcome {
    let (spec, origins) = (&job.loaded.spec, &job.loaded.origins);
    ask::check_name(confirm, &spec.name)?;
    let survey = look(&job.loaded, &job.fleet, Purpose::Change, report).await?;
    report.add(identity::members_left_out(spec, &survey, &etcd::members(&job.fleet, &survey).await));
    // A host that refuses the login is alive, and may hold the longest log.
    report.gate()?;
    let cluster = resolve(spec, origins, &survey).cluster;
    let (yes, runs) = (job.options.yes || confirm.confirm.is_some(), survey.runs().begin(RECOVER, clock::now()));
    match recovery::survey(&job.fleet, &cluster).await.map_err(|finding| report.refuse(finding))? {
        Some(recovery) => {
            agree(&recovery, &job.fleet, &cluster, confirm, yes, report).await?;
            carry_out::note_runs(&job.fleet, &runs).await;
            regain(&recovery, &job.fleet, &cluster).await?;
        }
        None if survey.runs().is_open(RECOVER) => ask::to_go_on(yes).await?,
        None => {
            let quorum = survey.etcd.quorum();
            report
                .say(format!("Nothing to do: etcd has its quorum, with {quorum}. `quorate apply` brings hosts back."));
            return Ok(Status::Done);
        }
    }
    report.forget(&["member-dropped"]);
    report.say("etcd has its quorum again.");
    // The steps that follow may be what an API server lacks.
    let servers = with_etcd(&job.fleet, &survey.facts).await;
    if let Err(Stop::Failed(why)) = revive_api(&job.fleet, &servers, report).await {
        output::note(&output::printable(&format!("{why}\n")));
    }

    report.add(job.lacking.iter().cloned());
    // Halfway through an upgrade, only the file says which versions are wanted.
    if survey.upgrading().is_none() {
        let mut rest = job.with(as_running::spec(spec, &survey, None));
        rest.loaded.spec.upgrade = Default::default();
        let assessed = assess(&rest.loaded, &job.fleet, Purpose::Change, report).await;
        report.forget(&["setting-kept", "run-unfinished"]);
        // `confirm` was for etcd's writes, and accepts no other loss.
        match async { apply::converge(&rest, assessed?, yes, &Confirm::default(), report).await }.await {
            Err(Stop::Input(_) | Stop::Refused) => {}
            outcome => return outcome,
        }
    }
    carry_out::end_run(job, &runs, RECOVER).await;
    // The rescue itself has succeeded.
    report.findings.iter_mut().for_each(|finding| finding.severity = Severity::Warning);
    report.say("The other hosts are not back yet: `quorate apply` joins them as learners.");
    Ok(Status::Done)
}

/// Shows the recovery, and asks.
pub async fn agree(
    recovery: &Recovery,
    fleet: &Fleet,
    cluster: &Cluster,
    confirm: &Confirm,
    yes: bool,
    report: &mut Report,
) -> Result<(), Stop> {
    report.set("recovery", recovery);
    let steps = recovery.summary().into_iter().chain([recovery::api::STEP.to_owned()]);
    let steps: String = steps.enumerate().map(|(index, step)| format!("{:>4}  {step}\n", index + 1)).collect();
    ask::announce(report, &format!("{steps}\n{}\n", recovery.risk()));
    report.add(room::measure(fleet, recovery.set_aside.iter().map(|name| (name.clone(), vec![Write::KeptData]))).await);
    report.gate()?;
    if recovery.lossy { ask::to_lose_data(confirm, &cluster.name, report).await } else { ask::to_go_on(yes).await }
}

pub async fn regain(recovery: &Recovery, fleet: &Fleet, cluster: &Cluster) -> Result<(), Stop> {
    let regain = async |events| {
        let progress = Progress { events, step: 0, host: None, kind: "recover" };
        progress.report(Verb::Start, "Regain the quorum");
        let regained = carry_out::interruption()
            .run_until_cancelled_owned(recovery::run(recovery, fleet, cluster, &progress))
            .await;
        regained
            .unwrap_or_else(|| Err(anyhow::anyhow!("interrupted")))
            .inspect(|()| progress.report(Verb::Done, "Regain the quorum"))
    };
    let regained = output::showing(&Plan::default(), regain).await;
    regained.map_err(|error| {
        Stop::Failed(format!("{error:#}\nRun `quorate recover` again: it looks afresh, and tidies up first."))
    })
}

/// The hosts where an API server would find etcd. One whose own member was set aside has none to call.
pub async fn with_etcd(fleet: &Fleet, facts: &BTreeMap<NodeName, Facts>) -> Vec<NodeName> {
    let view = crate::remote::etcd::observe(fleet, facts.keys().cloned()).await;
    let has_etcd = |name: &&NodeName| {
        let calls_others = facts[*name].installation.etcd_servers().iter().any(|url| !is_loopback(host_of(url)));
        view.hosts.get(*name).is_some_and(|local| local.has_quorum || calls_others)
    };
    facts.keys().filter(has_etcd).cloned().collect()
}

/// Until an API server answers on one of `hosts`.
pub async fn revive_api(fleet: &Fleet, hosts: &[NodeName], report: &mut Report) -> Result<(), Stop> {
    let revive = async |events| {
        let progress = Progress { events, step: 0, host: None, kind: "await-api" };
        progress.report(Verb::Start, "Bring the API back");
        let revived =
            carry_out::interruption().run_until_cancelled_owned(recovery::api::revive(fleet, hosts, &progress)).await;
        revived
            .unwrap_or_else(|| Err(anyhow::anyhow!("interrupted")))
            .inspect(|_| progress.report(Verb::Done, "Bring the API back"))
    };
    match output::showing(&Plan::default(), revive).await {
        Ok(Some(host)) => report.say(format!("The API answers on {host}.")),
        Ok(None) => {
            report.say("No API server was found on these hosts. Those that call this etcd come back by themselves.")
        }
        Err(error) => {
            return Err(Stop::Failed(format!(
                "etcd has its quorum, but {error:#}\n`quorate doctor` looks for the cause."
            )));
        }
    }
    Ok(())
}
