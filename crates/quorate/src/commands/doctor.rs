//! `doctor`: what is wrong with a running cluster, root causes first.

use std::collections::BTreeMap;

use quorate_model::base::{Code, Finding, NodeName, any_error, counted, merged};
use quorate_model::observed::{Observation, trust};
use quorate_model::spec;
use quorate_model::spec::Loaded;
use quorate_model::stored::Restoring;
use quorate_planner::check;
use quorate_planner::diagnose::active::{Trial, untested};
use quorate_planner::diagnose::{Examination, diagnose, errors_first};
use quorate_planner::plan::Plan;
use quorate_shared::clock;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::one_host;
use crate::commands::cli::Doctor;
use crate::input::options::Options;
use crate::observe::doctor;
use crate::observe::doctor::active;
use crate::observe::doctor::bundle::Bundle;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::progress::{Progress, Verb};
use crate::output::style::Style;
use crate::output::{diagnosis, matrix};
use crate::remote::fleet::Fleet;
use crate::workflow::Job;
use crate::{observe, output};

pub async fn of_file(job: &Job<'_>, doctor: &Doctor, report: &mut Report) -> Outcome {
    doctor.host.as_deref().map(|host| one_host::listed(host, &job.loaded.spec)).transpose()?;
    let bundle = begin_bundle(doctor)?;
    run(&job.fleet, &observe::afresh(&job.fleet).await, Some(&job.loaded), doctor, bundle, report).await
}

pub async fn of_host(host: &str, options: &Options, doctor: &Doctor, report: &mut Report) -> Outcome {
    let bundle = begin_bundle(doctor)?;
    let (fleet, observed) = one_host::whole_cluster(host, options, report).await?;
    let outcome = run(&fleet, &observed, None, doctor, bundle, report).await;
    fleet.close().await;
    outcome
}

fn cannot_write(doctor: &Doctor, error: &std::io::Error) -> Stop {
    Stop::Input(format!("cannot write {}: {error}", doctor.bundle.clone().unwrap_or_default().display()))
}

fn begin_bundle(doctor: &Doctor) -> Result<Option<Bundle>, Stop> {
    doctor.bundle.as_deref().map(Bundle::begin).transpose().map_err(|error| cannot_write(doctor, &error))
}

async fn run(
    fleet: &Fleet,
    observed: &Observation,
    loaded: Option<&Loaded>,
    doctor: &Doctor,
    bundle: Option<Bundle>,
    report: &mut Report,
) -> Outcome {
    let (examination, gaps) = doctor::examine(fleet, observed).await;
    report
        .add(loaded.into_iter().flat_map(|loaded| check::identity::findings(&loaded.spec, &loaded.origins, observed)));
    report.add(diagnose(&examination, &observed.unreachable));
    report.add(loaded.into_iter().flat_map(|loaded| check::identity::unlisted(&loaded.spec, observed)).chain(gaps));
    report.add(trust::findings(observed));
    report.add(doctor::unfinished(fleet, observed).await);
    let trial = if doctor.active { try_pods(fleet, observed, &examination, report).await? } else { None };
    // Halfway through a restore the cluster is down on purpose, and any other advice would do harm.
    if let Some(cause) = observed.restoring().map(Restoring::finding).filter(Finding::is_error) {
        report.findings.retain(|finding| {
            finding.code == cause.code || finding.code == Code::HostUnreachable || finding.code == Code::DiskFull
        });
    }
    report.findings = errors_first(&report.findings);

    let (found, results) = (merged(&report.findings), examination.path_results());

    report.json.paths = Some(matrix::json(&results));
    let active = trial
        .as_ref()
        .map(|trial| document::Tested { nodes: trial.dns.keys().cloned().collect(), pod_paths: trial.pods.len() });
    (report.screen, report.shown) =
        (diagnosis::text(&found, &examination, trial.as_ref(), Style::stdout()), report.findings.len());
    if let Some(mut bundle) = bundle {
        loaded.iter().for_each(|loaded| bundle.add_spec(&spec::to_json(&loaded.spec)));
        bundle.add_json("findings.json", json!(found));
        bundle.add_text("findings.txt", &diagnosis::text(&found, &examination, trial.as_ref(), Style::default()));
        bundle.add_json("examination.json", json!(examination));
        trial.iter().for_each(|trial| bundle.add_json("active.json", json!(trial)));
        bundle.add_hosts(fleet, &examination).await;
        let files = bundle.finish().map_err(|error| cannot_write(doctor, &error))?;
        let path = doctor.bundle.clone().unwrap_or_default();
        let wrote =
            format!("Wrote {}: {files} files, with secrets hidden. It still has names and addresses.", path.display());
        report.screen += &Style::stdout().line(&wrote);
    }
    let (hosts, etcd) = (hosts(&examination), examination.etcd().quorum());
    let bundle = doctor.bundle.as_ref().map(|path| path.display().to_string());
    report.json.result = Answer::Doctor { hosts, etcd, active, bundle };
    Ok(if any_error(&found) { Status::Refused } else { Status::Done })
}

/// From this call on, a signal ends the future and not the program.
fn interruption() -> impl Future<Output = ()> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals: Vec<_> = kinds.into_iter().filter_map(|kind| signal(kind).ok()).collect();
    async move {
        if signals.is_empty() {
            return std::future::pending().await;
        }
        futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

async fn try_pods(
    fleet: &Fleet,
    observed: &Observation,
    examination: &Examination,
    report: &mut Report,
) -> Result<Option<Trial>, Stop> {
    let nodes = active::nodes(examination, observed);
    if nodes.is_empty() {
        report.add([untested("no API server knows of a Ready node on a host that answers".to_owned())]);
        return Ok(None);
    }
    let work = async |events| {
        let progress = Progress { events, step: 0, host: None, kind: "test-pods" };
        let id = format!("{:x}-{:x}", clock::now() & 0xff_ffff, std::process::id());
        let run = active::Run { fleet, api: &observe::api(fleet, observed), id, progress };
        let interrupted = interruption();
        run.progress.report(Verb::Start, format!("Test the pod network on {}", counted(nodes.len(), "node")));
        let started = run.start(&nodes).await;
        let tested = tokio::select! {
            biased;
            () = interrupted => None,
            tested = async { started?; run.test(active::SETTLE_WITHIN).await } => Some(tested),
        };
        let left = run.remove().await;
        run.progress.report(Verb::Done, "Remove the test's pods");
        (tested, left)
    };
    let (tested, left) = output::showing(&Plan::default(), work).await;
    report.add(left);
    let tested = tested.ok_or_else(|| Stop::failed("interrupted"))?;
    report.add(tested.as_ref().map_or_else(|error| vec![untested(format!("{error:#}"))], Trial::findings));
    Ok(tested.ok())
}

fn hosts(examination: &Examination) -> Vec<document::ExaminedHost> {
    let examined = examination.hosts.iter().map(|(name, host)| (name, (true, host.setup.maker)));
    let all: BTreeMap<&NodeName, _> =
        examined.chain(examination.silent.keys().map(|name| (name, (false, None)))).collect();
    all.into_iter()
        .map(|(name, (reachable, made_by))| document::ExaminedHost { name: name.clone(), reachable, made_by })
        .collect()
}
