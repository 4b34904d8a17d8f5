//! `apply`: plan, ask, and run, until nothing is left to plan.

use quorate_model::cluster::Versions;
use quorate_planner::plan::limit;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use quorate_model::base::{Code, Finding, NodeName, Role, names};
use quorate_model::spec::Plugin;
use quorate_model::stored::runs;
use quorate_planner::diagnose::services;
use quorate_planner::plan::{Disruption, Loss};

use super::plan;
use crate::input::options::{Confirm, Limit};
use crate::observe::doctor;
use crate::output::document::Answer;
use crate::output::note;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::remote::api::Api;
use crate::remote::records;
use crate::workflow::assess::{Assessment, Purpose, assess};
use crate::workflow::carry_out::Work;
use crate::workflow::trials;
use crate::workflow::{Job, ask, carry_out, kube_proxy, saved_plan};

/// A host that loses a role, a move, a resumed founding or stopped members, then the rest.
const ROUNDS: usize = 4;
/// Outlasts the time in which a Service still leads to the pods of a node that has just died.
const SERVICES_SETTLE: Duration = Duration::from_secs(90);

pub async fn run(
    job: &Job<'_>,
    saved: Option<&Path>,
    pauses: bool,
    limit: &Limit,
    confirm: &Confirm,
    report: &mut Report,
) -> Outcome {
    ask::check_name(confirm, &job.loaded.spec.name)?;
    let saved = saved.map(saved_plan::read).transpose()?;
    let limit = saved.as_ref().map_or_else(|| limit.hosts(&job.loaded.spec), |saved| Ok(saved.limit.clone()))?;
    let mut first = assess(job, Purpose::Change, limit, None, report).await?;
    if let Some(moved) = saved.as_ref().and_then(|saved| saved.moved(&saved_plan::of(job, &first))) {
        return Err(report.refuse(moved));
    }
    first.reviewed = saved.is_some();
    converge(job, first, Answers { yes: job.options.yes, pauses }, confirm, report).await
}

/// What the operator has said in advance.
#[derive(Clone, Copy)]
pub struct Answers {
    pub yes: bool,
    /// An upgrade stops after its first worker.
    pub pauses: bool,
}

pub async fn converge(
    job: &Job<'_>,
    first: Assessment,
    Answers { yes, pauses }: Answers,
    confirm: &Confirm,
    report: &mut Report,
) -> Outcome {
    let mut accepted: Option<BTreeSet<String>> = None;
    let again = if first.limit.is_some() { "quorate apply --limit HOST,..." } else { runs::APPLY };
    let (mut assessment, mut began, mut partial_rounds, mut is_later_stage) = (first, Instant::now(), 0, false);
    let yes = yes || confirm.confirm.is_some();
    loop {
        let shortened = limit::until_first_worker(&assessment.plan, &assessment.cluster).filter(|_| pauses);
        let is_last = shortened.is_some();
        if let Some(plan) = shortened {
            assessment.plan = Work { job, cluster: &assessment.cluster, observed: &assessment.observed, again }
                .review(plan, report)
                .await?;
        }
        let Assessment { plan, cluster, observed, .. } = &assessment;
        if plan.steps.is_empty() {
            carry_out::end_run(job, &observed.runs(), again).await;
            break;
        }
        let is_first = accepted.is_none();
        let stopped = |why: &str| halfway(observed.settled().filter(|_| is_later_stage), why);
        // Whoever agrees to an upgrade agrees to the drains and restarts of all its stages.
        let disruptions = plan.disruptions().into_iter().filter(|_| !is_later_stage).map(Disruption::to_string);
        let costs: BTreeSet<String> = disruptions.chain(plan.losses().map(Loss::id)).collect();
        if accepted.as_ref().is_none_or(|accepted| !costs.is_subset(accepted)) {
            let yes = yes || assessment.reviewed;
            // With --yes nobody weighs the steps, and the progress names each one anyway.
            ask::announce(report, &plan::describe(&assessment, !yes));
            let asked = ask::to_run(plan, confirm, yes, &cluster.name, report).await;
            asked.map_err(|stop| if is_first { stop } else { stopped("the rest was not confirmed") })?;
            if !yes {
                report.timings.phase("ask", "Wait for your answer");
            }
            if is_first {
                began = Instant::now();
            }
        } else if is_later_stage {
            note(&plan::moves(&assessment));
        }
        accepted.get_or_insert_default().extend(costs);
        run_plan(Work { job, cluster, observed, again }, &assessment, is_first, report).await.map_err(
            |stop| match stop {
                Stop::Refused if !is_first => stopped("the findings above stop the rest"),
                stop => stop,
            },
        )?;

        if is_last {
            report.json.result = Answer::Changed { etcd: plan.final_quorum(observed) };
            report.say("The upgrade is paused after its first worker. `quorate apply` goes on.");
            return Ok(Status::Done);
        }
        let (is_partial, left) = (plan.partial, cluster.onward.len());
        if is_partial {
            partial_rounds += 1;
            if partial_rounds == ROUNDS {
                return Err(halfway(
                    None,
                    "its members keep stopping; see `quorate status` and `quorate logs HOST etcd`",
                ));
            }
        } else if left == 0 || assessment.limit.is_some() {
            break;
        } else {
            prove_services(job, &assessment, true, report).await?;
            is_later_stage = true;
        }
        let next = assess(job, Purpose::Change, assessment.limit.clone(), None, report).await;
        let stuck = |why| halfway(is_later_stage.then_some(cluster.settings.versions), why);
        let next = next.map_err(|_| stuck("the findings above stop the rest"))?;
        if !is_partial && next.cluster.onward.len() >= left {
            return Err(stuck("the hosts do not report those versions; see `quorate status`"));
        }
        assessment = next;
    }
    prove_services(job, &assessment, accepted.is_some(), report).await?;
    if assessment.observed.records().any(|(_, record)| record.restoring.is_some()) && assessment.limit.is_none() {
        records::note_restore(&job.fleet, None).await.map_err(Stop::failed)?;
    }
    conclude(&assessment, accepted.map(|_| began), report);
    Ok(Status::Done)
}

async fn run_plan(work: Work<'_>, assessment: &Assessment, is_first: bool, report: &mut Report) -> Result<(), Stop> {
    trials::before_changes(work.job, assessment, is_first, report).await?;
    let attempt = work.attempt(&assessment.plan, report).await?;
    // Only a founding has trials among its steps.
    if report.findings.iter().any(crate::execute::is_rejection) {
        return Err(trials::take_back(work, report).await);
    }
    work.account_for(&attempt, report).await?;
    work.end(&attempt).await;
    Ok(())
}

/// Ready nodes and ready pods do not show that a Service leads anywhere.
async fn prove_services(
    job: &Job<'_>,
    assessment: &Assessment,
    has_changed: bool,
    report: &mut Report,
) -> Result<(), Stop> {
    let servers = assessment.cluster.with_role(Role::ControlPlane).map(|host| host.name.clone());
    let (api, began) = (Api::new(&job.fleet, servers), Instant::now());
    let is_chosen = |name: &NodeName| assessment.limit.as_ref().is_none_or(|hosts| hosts.contains(name));
    // A run that was killed has left DNS to come up too.
    let is_settling = has_changed || assessment.observed.restoring().is_some() || assessment.observed.runs().has_open();
    let mut told = String::new();
    let dial = async {
        loop {
            let mut nodes = if has_changed { api.try_nodes().await.ok() } else { assessment.observed.nodes.clone() };
            nodes.iter_mut().for_each(|nodes| nodes.retain(|name, _| is_chosen(name)));
            let findings: Vec<Finding> = match doctor::dial_services(&job.fleet, &api, nodes.as_ref()).await {
                Ok(faults) => faults.iter().filter_map(|(name, faults)| services::finding(faults, name)).collect(),
                Err(why) => vec![Code::ApiUnavailable.error(why, "see `quorate doctor`")],
            };
            let Some(first) = findings.iter().find(|finding| !report.waivers.cover(finding)) else { break findings };
            if !is_settling || began.elapsed() > SERVICES_SETTLE || carry_out::interruption().is_cancelled() {
                break findings;
            }
            if std::mem::replace(&mut told, first.message.clone()) != first.message {
                note(&format!("Waiting, since {told}.\n"));
            }
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    let findings =
        if is_settling { kube_proxy::mended_during(&job.fleet, &assessment.cluster, dial).await } else { dial.await };
    report.timings.phase("prove", "Dial the kubernetes Service and cluster DNS from each node");
    report.add(findings);
    report.gate().map_err(|refused| match has_changed {
        true => Stop::Failed(
            "every step is done, but the cluster does not work.\n`quorate doctor` looks for the cause.".into(),
        ),
        false => refused,
    })
}

/// After a stage of an upgrade that has left these versions, or else after a partial plan.
fn halfway(reached: Option<Versions>, why: &str) -> Stop {
    let done =
        reached.map_or("the first steps are done".to_owned(), |Versions { kubernetes, etcd, containerd, .. }| {
            format!("the cluster has come to Kubernetes {kubernetes}, etcd {etcd} and containerd {containerd}")
        });
    Stop::Failed(format!("{done}, but {why}.\nOnce that is mended, `quorate apply` finishes the job."))
}

fn conclude(assessment: &Assessment, began: Option<Instant>, report: &mut Report) {
    let Assessment { cluster, observed, .. } = assessment;
    let quorum = assessment.plan.final_quorum(observed);
    report.json.result = Answer::Changed { etcd: quorum };
    let Some(began) = began else { return report.say(format!("Nothing to do. etcd has {quorum}.")) };
    if let Some(hosts) = &assessment.limit {
        if !cluster.onward.is_empty() {
            report.say("The upgrade has further stages, which `quorate apply` runs without --limit.");
        }
        let (hosts, seconds) = (names::counted(hosts.len(), "host"), began.elapsed().as_secs_f64());
        return report.say(format!("The steps on {hosts} are done after {seconds:.0} s. etcd has {quorum}."));
    }
    let nodes = cluster.nodes().filter(|host| observed.facts.contains_key(&host.name));
    let (count, planes) =
        nodes.fold((0, 0), |(all, planes), host| (all + 1, planes + usize::from(host.has(Role::ControlPlane))));
    let state = if observed.adoption.is_some() {
        "registered"
    } else if cluster.settings.plugin == Plugin::None {
        "registered, and Ready once you install a pod network"
    } else {
        "Ready"
    };
    let (nodes, planes) = (names::counted(count, "node"), names::counted(planes, "control plane"));
    report.say(format!(
        "{} is up after {:.0} s: {nodes} {state}, {planes}, Kubernetes {}.",
        cluster.name,
        began.elapsed().as_secs_f64(),
        cluster.settings.versions.kubernetes
    ));
    report.say(format!("etcd has {quorum}."));
    if observed.running().is_none() {
        report.say("To reach it: quorate kubeconfig --out ~/.kube/config");
    }
}
