//! `recover HOST`: regain etcd's quorum with no cluster file, no API and no record.

use std::collections::BTreeMap;

use quorate_model::base::{Finding, Severity, StaticPod, list};
use quorate_model::cluster::{Cluster, settings};
use quorate_model::observed::{EtcdView, Survey};
use quorate_model::spec::Spec;
use quorate_model::stored::Restoring;
use quorate_planner::check::{half_installed, identity};
use quorate_planner::plan::recovery::{Recovery, Way};
use quorate_shared::clock;

use super::one_host;
use super::recover::{agree, regain, revive_api, with_etcd};
use crate::execute::recovery;
use crate::input::options::{Confirm, Options};
use crate::observe::discover::Discovery;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::{note, printable};
use crate::workflow::ask;

/// Each round that only starts members may show further ones.
const ROUNDS: usize = 4;

pub async fn run(target: &str, confirm: &Confirm, options: &Options, report: &mut Report) -> Outcome {
    let mut found = Discovery::start(target, options, report).await?;
    found.visit(one_host::balanced_servers(&found).await).await;
    let outcome = rescue(&mut found, target, confirm, options.yes || confirm.confirm.is_some(), report).await;
    found.fleet().close().await;
    // Messages that are shared with the form that reads a file name the command without its host.
    let with_host = |text: &str| {
        let complete = |text: String, verb| text.replace(&format!(" {verb}`"), &format!(" {verb} {target}`"));
        ["recover", "doctor"].into_iter().fold(text.to_owned(), complete)
    };
    report.findings.iter_mut().for_each(|finding| finding.fix = with_host(&finding.fix));
    outcome.map_err(|stop| if let Stop::Failed(text) = stop { Stop::Failed(with_host(&text)) } else { stop })
}

async fn rescue(found: &mut Discovery, target: &str, confirm: &Confirm, yes: bool, report: &mut Report) -> Outcome {
    let (mut set_aside, mut has_changed) = (Vec::new(), false);
    for round in 1..=ROUNDS {
        found.follow_members().await;
        let (fleet, cluster) = (found.fleet(), cluster_of(found));
        ask::check_name(confirm, &cluster.name)?;
        fleet.lock(found.facts.keys().cloned()).await.map_err(|busy| report.refuse(busy))?;
        let mut view = crate::remote::etcd::observe(&fleet, found.facts.keys().cloned()).await;
        report.add(leave_other_clusters(found, &mut view).await);
        let survey = Survey { facts: found.facts.clone(), etcd: view, ..Survey::default() };
        if let Some(unfinished) = survey.restoring().map(Restoring::finding).filter(Finding::is_error) {
            return Err(report.refuse(unfinished));
        }
        let warn = |finding| Finding { severity: Severity::Warning, ..finding };
        let unreached = found.unreachable.values().cloned();
        report.add(unreached.chain(half_installed::findings(&survey)).map(warn));

        let planned = recovery::survey(&fleet, &cluster).await.and_then(|plan| without_live_strangers(plan, found));
        let recovery = match planned {
            Ok(Some(recovery)) => recovery,
            Ok(None) => break,
            Err(Finding { message, details, fix, .. }) if has_changed => {
                return Err(Stop::Failed(format!("{message}\n{}\nfix: {fix}", details.join("\n"))));
            }
            Err(finding) => return Err(report.refuse(finding)),
        };
        report.cluster = identity::introduction(&survey, clock::now());
        let agreed = agree(&recovery, &fleet, &cluster, confirm, yes, report).await;
        let outcome = if agreed.is_ok() { regain(&recovery, &fleet, &cluster).await } else { agreed };
        (has_changed, set_aside) = (true, [set_aside, recovery.set_aside].concat());
        match outcome {
            Ok(()) => break,
            Err(Stop::Failed(why))
                if matches!(recovery.way, Way::Start { .. }) && round < ROUNDS && !why.starts_with("interrupted") =>
            {
                let evidence: String = why
                    .lines()
                    .skip(1)
                    .filter(|line| !line.contains("quorate recover"))
                    .map(|line| format!("  {line}\n"))
                    .collect();
                note(&printable(&format!("Starting them was not enough.\n{evidence}")));
            }
            Err(Stop::Input(why)) if round > 1 => {
                return Err(Stop::Input(why.replace("Nothing was changed", "Only the stopped members were started")));
            }
            Err(stop) => return Err(stop),
        }
    }
    let fleet = found.fleet();
    let servers = with_etcd(&fleet, &found.facts).await;
    if has_changed {
        report.say("etcd has its quorum again.");
    } else if recovery::api::is_down(&fleet, &servers).await {
        ask::announce(report, &format!("etcd has its quorum, but the API is down.\n   1  {}\n", recovery::api::STEP));
        ask::to_go_on(yes).await?;
    } else {
        report.say("Nothing to do: etcd has its quorum.");
        return Ok(Status::Done);
    }
    if !set_aside.is_empty() {
        let file = match found.facts.values().any(|facts| facts.record.is_some()) {
            true => "the cluster file".to_owned(),
            false => format!("the file that `quorate adopt {target}` prints"),
        };
        let hosts = list(set_aside);
        report
            .say(format!("etcd is stopped on {hosts}. With the role etcd in {file}, `quorate apply` joins it again."));
    }
    revive_api(&fleet, &servers, report).await.map(|()| Status::Done)
}

/// A member's address may lead to a host with an etcd of its own, such as one that a failed join started. Its quorum
/// says nothing of the cluster that was named.
async fn leave_other_clusters(found: &Discovery, view: &mut EtcdView) -> Vec<Finding> {
    let Some(own) = view.hosts.get(&found.first).and_then(|local| local.data) else { return Vec::new() };
    let others = view.hosts.extract_if(.., |_, local| local.data.is_some_and(|data| data.cluster_id != own.cluster_id));
    let mut findings = Vec::new();
    for (name, _) in others {
        if let Ok(session) = found.fleet().get(&name) {
            session.close().await;
        }
        let message = format!("{name} holds the data of another etcd cluster than {}, and is left alone", found.first);
        let fix = format!("if that is the cluster to rescue, name {name} instead");
        findings.push(Finding::warning("foreign-etcd-data", message, fix).on(&name));
    }
    findings
}

/// A host that refuses the login is alive, and may hold the longest log. That matters only if writes are at stake.
fn without_live_strangers(plan: Option<Recovery>, found: &Discovery) -> Result<Option<Recovery>, Finding> {
    let refusing = found.unreachable.values().find(|finding| finding.code != "host-unreachable");
    match refusing.filter(|_| plan.as_ref().is_some_and(|recovery| recovery.lossy)) {
        Some(finding) => Err(finding.clone().detail("it may hold writes that the hosts which answer lack")),
        None => Ok(plan),
    }
}

/// A recovery takes only the name from it: the hosts tell the rest.
fn cluster_of(found: &Discovery) -> Cluster {
    let recorded = found.facts.values().find_map(|facts| Some(facts.record.as_ref()?.claim.cluster.name.clone()));
    let managers =
        found.facts.values().filter_map(|facts| facts.installation.control_plane.get(&StaticPod::ControllerManager));
    let flagged = managers.filter_map(|manager| manager.flags.get("cluster-name").cloned()).next();
    let name = recorded.or(flagged).unwrap_or_else(|| "kubernetes".to_owned());
    Cluster::plain(name, settings::resolve(&Spec::default(), None), BTreeMap::new())
}
