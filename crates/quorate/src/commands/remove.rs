//! `remove HOST`: take one host out, alive or dead, listed or not.

use quorate_model::base::{NodeName, Role, Severity};
use quorate_model::spec::{HostSpec, Ssh};
use quorate_planner::check::adopted;
use quorate_planner::plan;
use quorate_planner::plan::Inputs;
use quorate_planner::resolve::{remembered, resolve};

use crate::input::options::Confirm;
use crate::input::source;
use crate::observe;
use crate::observe::{backups, losses};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::text;
use crate::workflow::assess::{Purpose, look};
use crate::workflow::carry_out::Work;
use crate::workflow::{Job, as_running, ask, carry_out};

pub async fn run(job: &Job<'_>, name: &NodeName, confirm: &Confirm, report: &mut Report) -> Outcome {
    ask::check_name(confirm, &job.loaded.spec.name)?;
    if job.loaded.spec.hosts.iter().any(|host| host.name == *name) {
        return take_out(job, name, true, confirm, report).await;
    }
    let mut loaded = job.loaded.clone();
    loaded.spec.hosts.push(entry_of_unlisted(job, name).await?);
    let job =
        Job { options: job.options, fleet: source::fleet(job.options, &loaded.spec)?, loaded, lacking: Vec::new() };
    let outcome = take_out(&job, name, false, confirm, report).await;
    job.fleet.close().await;
    outcome
}

/// It is reached by its name if SSH knows that, else at the address that the cluster remembers.
async fn entry_of_unlisted(job: &Job<'_>, name: &NodeName) -> Result<HostSpec, Stop> {
    let spec = &job.loaded.spec;
    let by_name = Ssh { host: Some(name.to_string()), ..spec.ssh.clone() };
    let connector = source::connector(job.options, spec)?;
    let survey = async { observe::survey(&job.fleet, job.fleet.connect_all().await).await };
    let (survey, session) = tokio::join!(survey, connector.connect(name, &by_name));
    let address = remembered(name, &survey).filter(|_| session.is_err()).map(|(own, _)| own.advertise.to_string());
    let role =
        if survey.node(name).is_some_and(|node| node.is_control_plane()) { Role::ControlPlane } else { Role::Worker };
    Ok(HostSpec::new(name.clone(), [role].into(), Ssh { host: address.or(by_name.host), ..Ssh::default() }))
}

async fn take_out(job: &Job<'_>, name: &NodeName, is_listed: bool, confirm: &Confirm, report: &mut Report) -> Outcome {
    let survey = look(&job.loaded, &job.fleet, Purpose::Change, report).await?;
    // Whatever keeps us off the host itself, the cluster can still be rid of it.
    for finding in report
        .findings
        .iter_mut()
        .filter(|finding| survey.unreachable.get(name).is_some_and(|own| own.message == finding.message))
    {
        finding.severity = Severity::Warning;
    }
    report.add(adopted::blockers(&survey));
    report.gate()?;
    let cluster = as_running::cluster(&job.loaded, &survey, Some(name), report)?;
    let (contents, unread) = observe::contents(&job.fleet, &job.loaded.spec, &cluster, &survey).await;
    report.add(unread);
    let peer_url = resolve(&job.loaded.spec, &job.loaded.origins, &survey)
        .cluster
        .hosts
        .get(name)
        .map(|host| host.addresses.peer_url());
    let inputs = Inputs { cluster: &cluster, survey: &survey, contents: &contents, archives: &[].into(), fresh_id: "" };
    let staying = cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let shelves = backups::shelves(&job.fleet, staying.chain([name])).await;
    let mut plan = plan::remove(&inputs, name, peer_url, &shelves);
    report.add(losses::weigh(&job.fleet, &cluster, &survey, None, &mut plan).await);
    report.add(plan.findings.iter().cloned());
    report.gate()?;
    if plan.steps.is_empty() {
        report.say(format!("Nothing to do: {name} is not part of the cluster."));
        return Ok(Status::Done);
    }

    ask::announce(report, &format!("{}\n{}", text::steps(&plan), text::summary(&plan)));
    ask::to_run(&plan, confirm, job.options.yes, &job.loaded.spec.name, report).await?;
    let again = format!("quorate remove {name}");
    carry_out::run(
        job,
        Work { plan: &plan, cluster: &cluster, survey: &survey, programs: [].into(), again: &again },
        report,
    )
    .await?;
    let quorum = plan.final_quorum(&survey);
    report.set("etcd", quorum);
    report.say(format!("{name} is out of the cluster. etcd has {quorum}."));
    if survey.unreachable.contains_key(name) {
        report.say(format!(
            "It was not reached, so it keeps its keys and data. If it comes back, run `{again}` again to clean it."
        ));
    }
    adopted::leftovers(&survey, [name]).into_iter().for_each(|text| report.say(text));
    if is_listed {
        report.say("Take it out of the file too, or the next `quorate apply` joins it again.");
    }
    Ok(Status::Done)
}
