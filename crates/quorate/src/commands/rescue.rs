//! `recover HOST`: regain etcd's quorum with no cluster file, no API and no record.

use std::collections::BTreeMap;

use quorate_model::base::{Code, Finding, NodeName, Severity, StaticPod, list};
use quorate_model::cluster::{Cluster, settings};
use quorate_model::observed::{EtcdView, Observation};
use quorate_model::rpc::ApiState;
use quorate_model::spec::{Loaded, Spec};
use quorate_model::stored::Restoring;
use quorate_model::stored::runs::RECOVER;
use quorate_planner::check::{half_installed, identity};
use quorate_planner::plan::Action;
use quorate_planner::plan::recovery::Recovery;
use quorate_shared::clock;

use super::one_host;
use super::recover::agree;
use crate::input::options::{Confirm, Options};
use crate::observe::discover::Discovery;
use crate::observe::recovery;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::{note, printable};
use crate::workflow::carry_out::{self, Work};
use crate::workflow::{Job, ask};

/// Each round that only starts members may show further ones.
const ROUNDS: usize = 4;

pub async fn run(target: &str, confirm: &Confirm, options: &Options, report: &mut Report) -> Outcome {
    let mut found = Discovery::start(target, options, report).await?;
    found.visit(one_host::balanced_servers(&found).await).await;
    let outcome = rescue(&mut found, target, confirm, options, report).await;
    found.fleet().close().await;
    // Messages that are shared with the form that reads a file name the command without its host.
    let with_host = |text: &str| {
        let complete = |text: String, verb| text.replace(&format!(" {verb}`"), &format!(" {verb} {target}`"));
        ["recover", "doctor"].into_iter().fold(text.to_owned(), complete)
    };
    report.findings.iter_mut().for_each(|finding| finding.fix = with_host(&finding.fix));
    outcome.map_err(|stop| if let Stop::Failed(text) = stop { Stop::Failed(with_host(&text)) } else { stop })
}

async fn rescue(
    found: &mut Discovery,
    target: &str,
    confirm: &Confirm,
    options: &Options,
    report: &mut Report,
) -> Outcome {
    let mut set_aside = Vec::new();
    for round in 1..=ROUNDS {
        found.follow_members().await;
        let cluster = cluster_of(found);
        ask::check_name(confirm, &cluster.name)?;
        let (observed, recovery) = look(found, &cluster, report).await.map_err(|stop| halfway(stop, round))?;
        let loaded = Loaded { spec: Spec::default(), origins: Default::default() };
        let job = Job { options, loaded, lacking: Vec::new(), fleet: found.fleet() };
        if recovery.is_none() && round == 1 {
            let servers = recovery::api_servers(&job.fleet).await;
            if servers.is_empty() || servers.iter().any(|(_, state)| *state == ApiState::Ready) {
                carry_out::end_run(&job, &observed.runs(), &format!("{RECOVER} {target}")).await;
                report.say("Nothing to do: etcd has its quorum.");
                return Ok(Status::Done);
            }
        }
        let work = Work { job: &job, cluster: &cluster, observed: &observed, again: &format!("{RECOVER} {target}") };
        let plan = agree(work, recovery.as_ref(), confirm, report).await.map_err(|stop| halfway(stop, round))?;
        let attempt = work.attempt(&plan, report).await?;
        set_aside.extend(recovery.into_iter().flat_map(|recovery| recovery.set_aside));
        match attempt.failed_at(|action| matches!(action, Action::StartMembers(_))).filter(|_| round < ROUNDS) {
            Some(why) => note(&printable(&format!("{why}\n"))),
            None => {
                // etcd is back even if the API is not, and the next run cannot tell which members were set aside.
                if attempt.failed_at(|action| matches!(action, Action::ReviveApi)).is_some() {
                    conclude(found, target, &set_aside, report);
                }
                work.account_for(&attempt, report).await?;
                work.end(&attempt).await;
                break;
            }
        }
    }
    conclude(found, target, &set_aside, report);
    Ok(Status::Done)
}

fn conclude(found: &Discovery, target: &str, set_aside: &[NodeName], report: &mut Report) {
    report.say("etcd has its quorum again.");
    if !set_aside.is_empty() {
        let file = match found.facts.values().any(|facts| facts.record.is_some()) {
            true => "the cluster file".to_owned(),
            false => format!("the file that `quorate adopt {target}` prints"),
        };
        let hosts = list(set_aside);
        report
            .say(format!("etcd is stopped on {hosts}. With the role etcd in {file}, `quorate apply` joins it again."));
    }
}

/// After the first round it is no longer true that nothing was changed.
fn halfway(stop: Stop, round: usize) -> Stop {
    match stop {
        Stop::Refused if round > 1 => {
            Stop::Failed("the stopped members were started, but the findings above stop the rest.".into())
        }
        Stop::Input(_) if round > 1 => Stop::input(
            "the stopped members were started, but the rest needs --yes, or --confirm if it can lose writes.",
        ),
        stop => stop,
    }
}

async fn look(
    found: &Discovery,
    cluster: &Cluster,
    report: &mut Report,
) -> Result<(Observation, Option<Recovery>), Stop> {
    let fleet = found.fleet();
    fleet.lock(found.facts.keys().cloned()).await.map_err(|busy| report.refuse(busy))?;
    let mut view = crate::remote::etcd::observe(&fleet, found.facts.keys().cloned()).await;
    report.add(leave_other_clusters(found, &mut view).await);
    let observed = Observation { facts: found.facts.clone(), etcd: view, ..Observation::default() };
    if let Some(unfinished) = observed.restoring().map(Restoring::finding).filter(Finding::is_error) {
        return Err(report.refuse(unfinished));
    }
    let troubles = found.unreachable.values().cloned().chain(half_installed::findings(&observed));
    report.add(troubles.map(|finding| Finding { severity: Severity::Warning, ..finding }));
    report.cluster = identity::introduction(&observed, clock::now());
    let (recovery, etcd) = recovery::choose(&fleet, cluster).await.map_err(|finding| report.refuse(finding))?;
    // A host that refuses the login is alive, and may hold the longest log. That matters only if writes are at stake.
    let refusing = found.unreachable.values().find(|finding| finding.code != Code::HostUnreachable);
    if let Some(finding) = refusing.filter(|_| recovery.as_ref().is_some_and(|recovery| !recovery.losses.is_empty())) {
        return Err(report.refuse(finding.clone().detail("it may hold writes that the hosts which answer lack")));
    }
    Ok((Observation { etcd, ..observed }, recovery))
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
        findings.push(Code::ForeignEtcdData.warning(message, fix).on(&name));
    }
    findings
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
