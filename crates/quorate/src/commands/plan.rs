//! `check` and `plan`, which change nothing.

use std::path::Path;

use quorate_planner::resolve::validate;
use serde_json::json;

use crate::input::options::Limit;
use crate::input::supplied;
use crate::observe::registries;
use crate::output::outcome::{Outcome, Report, Status};
use crate::output::style::Style;
use crate::output::text;
use crate::workflow::assess::{Assessment, Purpose, assess_within};
use crate::workflow::{Job, saved_plan};

pub fn check_offline(job: &Job<'_>, limit: &Limit, report: &mut Report) -> Outcome {
    limit.hosts(&job.loaded.spec)?;
    report.add(supplied::offline(&job.loaded));
    report.add(validate::findings(&job.loaded));
    report.add(registries::file_findings(&job.loaded));
    report.gate()?;
    report.say("No errors in the files.");
    Ok(Status::Done)
}

pub async fn check(job: &Job<'_>, limit: &Limit, report: &mut Report) -> Outcome {
    let assessment =
        assess_within(&job.loaded, &job.fleet, Purpose::Check, limit.hosts(&job.loaded.spec)?, report).await?;
    set_hosts(&assessment, report);
    report.text += &text::addresses(&assessment.cluster, &assessment.reasons, Style::stdout());
    report.say("No errors.");
    Ok(Status::Done)
}

pub async fn plan(job: &Job<'_>, exit_code: bool, out: Option<&Path>, limit: &Limit, report: &mut Report) -> Outcome {
    let assessment =
        assess_within(&job.loaded, &job.fleet, Purpose::Plan, limit.hosts(&job.loaded.spec)?, report).await?;
    set_hosts(&assessment, report);
    report.set("steps", &assessment.plan.steps);
    report.set("partial", assessment.plan.partial);
    report.set("etcd", assessment.plan.final_quorum(&assessment.survey));
    report.text += &describe(&assessment, true);
    if let Some(path) = out {
        saved_plan::write(path, &saved_plan::of(job, &assessment))?;
        report.say(format!("To make these changes: quorate apply --plan {}", path.display()));
    }
    Ok(if exit_code && !assessment.plan.steps.is_empty() { Status::HasSteps } else { Status::Done })
}

fn set_hosts(assessment: &Assessment, report: &mut Report) {
    let hosts = assessment.cluster.hosts.values().map(|host| {
        let (own, why) = (host.addresses, assessment.reasons.get(&host.name));
        json!({"name": host.name, "roles": host.roles, "address": own.address, "advertise": own.advertise, "nat": own.nat, "why": why})
    });
    report.set("hosts", Vec::from_iter(hosts));
}

pub fn describe(assessment: &Assessment, with_steps: bool) -> String {
    let Assessment { cluster, reasons, survey, plan, .. } = assessment;
    let mut text = text::addresses(cluster, reasons, Style::stdout()) + "\n";
    if with_steps && !plan.steps.is_empty() {
        text += &(text::steps(plan) + "\n");
    }
    let (now, then) = (survey.etcd.quorum(), plan.final_quorum(survey));
    if now.voters > 0 {
        text += &format!("etcd has {now}.\n");
    }
    if then != now {
        text += &format!("etcd will have {then}.\n");
    }
    text + &text::summary(plan)
}
