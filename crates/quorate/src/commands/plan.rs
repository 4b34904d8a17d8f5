//! `check` and `plan`, which change nothing.

use quorate_model::base::counted;
use quorate_model::base::list;
use quorate_model::cluster::Package;
use std::path::Path;

use quorate_model::cluster::{Addresses, Host};
use quorate_planner::resolve::validate;

use crate::input::options::Limit;
use crate::input::supplied;
use crate::observe::registries;
use crate::output::document::{Answer, ResolvedHost, RunStep};
use crate::output::outcome::{Outcome, Report, Status};
use crate::output::style::Style;
use crate::output::{matrix, text};
use crate::workflow::assess::{Assessment, Purpose, assess};
use crate::workflow::{Job, saved_plan};
use quorate_planner::resolve::route;

pub fn check_offline(job: &Job<'_>, limit: &Limit, report: &mut Report) -> Outcome {
    limit.hosts(&job.loaded.spec)?;
    report.add(supplied::offline(&job.loaded));
    report.add(validate::findings(&job.loaded));
    let versions = quorate_model::cluster::settings::resolve(&job.loaded.spec, None).versions;
    report.add(validate::end_of_life(Package::ALL.map(|own| (own, versions.of(own))), quorate_shared::clock::now()));
    report.add(registries::file_findings(&job.loaded));
    report.gate()?;
    report.say("No errors in the files.");
    Ok(Status::Done)
}

pub async fn check(job: &Job<'_>, limit: &Limit, report: &mut Report) -> Outcome {
    let assessment = assess(job, Purpose::Check, limit.hosts(&job.loaded.spec)?, None, report).await;
    if let Some(probed) = &report.probed {
        (report.screen, report.json.paths) = (matrix::text(probed, Style::stdout()), Some(matrix::json(probed)));
    }
    let assessment = assessment?;
    report.json.result = Answer::Check { hosts: hosts(&assessment) };
    report.text += &text::addresses(&assessment.cluster, &assessment.reasons, Style::stdout());
    report.text += &text::pod_links(&assessment.cluster);
    report.say("No errors.");
    Ok(Status::Done)
}

pub async fn plan(job: &Job<'_>, exit_code: bool, out: Option<&Path>, limit: &Limit, report: &mut Report) -> Outcome {
    let assessment = assess(job, Purpose::Plan, limit.hosts(&job.loaded.spec)?, None, report).await?;
    let Assessment { plan, observed, .. } = &assessment;
    report.json.steps = Some(plan.steps.iter().map(|step| RunStep { step: step.view(0), ending: None }).collect());
    report.json.result = Answer::Plan {
        hosts: hosts(&assessment),
        partial: plan.partial,
        etcd: plan.final_quorum(observed),
        verified: plan.proof.clone(),
        versions: route::moves(&assessment.cluster, observed),
    };
    report.text += &describe(&assessment, true);
    if let Some(path) = out {
        saved_plan::write(path, &saved_plan::of(job, &assessment))?;
        report.say(format!("To make these changes: quorate apply --plan {}", path.display()));
    }
    Ok(if exit_code && !assessment.plan.steps.is_empty() { Status::HasSteps } else { Status::Done })
}

fn hosts(assessment: &Assessment) -> Vec<ResolvedHost> {
    let resolved = |host: &Host| {
        let Addresses { address, advertise, nat, .. } = host.addresses;
        let why = assessment.reasons.get(&host.name).cloned();
        ResolvedHost { name: host.name.clone(), roles: host.roles.clone(), address, advertise, nat, why }
    };
    assessment.cluster.hosts.values().map(resolved).collect()
}

pub fn describe(assessment: &Assessment, with_steps: bool) -> String {
    let Assessment { cluster, reasons, observed, plan, .. } = assessment;
    let mut text = text::outline(plan)
        + &moves(assessment)
        + &text::addresses(cluster, reasons, Style::stdout())
        + &text::pod_links(cluster)
        + "\n";
    if with_steps && !plan.steps.is_empty() {
        text += &(text::steps(plan) + "\n");
    }
    let (now, then) = (observed.etcd.quorum(), plan.final_quorum(observed));
    if now.voters > 0 {
        text += &format!("etcd has {now}.\n");
    }
    if then != now {
        text += &format!("etcd will have {then}.\n");
    }
    let lacking = cluster.settings.lacking_hardening(cluster.secrets.schedule().is_some());
    if !lacking.is_empty() {
        text += &format!("`security.hardened: true` would add {}.\n", list(lacking));
    }
    text += &text::summary(plan);
    if !cluster.onward.is_empty() {
        let (stages, drains) = (cluster.onward.len() + 1, counted(route::drains(cluster, observed), "time"));
        text += &format!(
            "This is the first of {stages} stages. Each is planned and verified in turn, and a node is drained {drains} at most.\n"
        );
    }
    text
}

/// A line for each package that an upgrade moves.
pub fn moves(Assessment { cluster, observed, .. }: &Assessment) -> String {
    let lines: String = route::moves(cluster, observed).iter().map(|own| format!("{own}\n")).collect();
    if lines.is_empty() { lines } else { lines + "\n" }
}
