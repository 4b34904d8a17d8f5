//! `remove HOST`: take one host out, alive or dead, listed or not.

use quorate_model::base::{NodeName, Role, Severity, any_error};
use quorate_model::spec::Hook;
use quorate_model::spec::{HostSpec, Ssh};
use quorate_planner::check::adopted;
use quorate_planner::plan;
use quorate_planner::plan::Inputs;
use quorate_planner::resolve::{remembered, resolve};

use crate::input::options::Confirm;
use crate::input::source;
use crate::observe;
use crate::observe::{Site, backups};
use crate::output::document::Answer;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::workflow::as_running::Running;
use crate::workflow::assess::{Purpose, look};
use crate::workflow::carry_out::Work;
use crate::workflow::{Job, ask};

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
    let (observed, session) = tokio::join!(observe::afresh(&job.fleet), connector.connect(name, &by_name));
    let address = remembered(name, &observed).filter(|_| session.is_err()).map(|(own, _)| own.advertise.to_string());
    let role =
        if observed.node(name).is_some_and(|node| node.is_control_plane()) { Role::ControlPlane } else { Role::Worker };
    Ok(HostSpec::new(name.clone(), [role].into(), Ssh { host: address.or(by_name.host), ..Ssh::default() }))
}

async fn take_out(job: &Job<'_>, name: &NodeName, is_listed: bool, confirm: &Confirm, report: &mut Report) -> Outcome {
    let observed = look(job, Purpose::Change, report).await?;
    // Whatever keeps us off the host itself, the cluster can still be rid of it.
    for finding in report.findings.iter_mut().filter(|finding| {
        observed.unreachable.get(name).is_some_and(|own| own.code == finding.code)
            && finding.hosts.first() == Some(name)
    }) {
        finding.severity = Severity::Warning;
    }
    let Running { cluster, mut observed } = Running::of(job, observed, Some(name), report)?;
    let site = Site { fleet: &job.fleet, cluster: &cluster, observed: &observed };
    let (contents, unread) = observe::contents(site, &job.loaded.spec).await;
    report.add(unread);
    let listed = resolve(&job.loaded.spec, &job.loaded.origins, &observed).cluster;
    // The file's hooks count, so that one which keeps failing can be taken out.
    if let Some((host, record)) =
        listed.hosts.get(name).zip(observed.facts.get_mut(name).and_then(|facts| facts.record.as_mut()))
    {
        let hooks = listed.settings.extras_for(host).hooks;
        record.claim.extras.hooks.extend(
            [Hook::BeforeDrain, Hook::AfterDrain].map(|hook| (hook, hooks.get(&hook).cloned().unwrap_or_default())),
        );
    }
    let peer_url = listed.hosts.get(name).map(|host| host.addresses.peer_url());
    let inputs =
        Inputs { cluster: &cluster, observed: &observed, contents: &contents, archives: &[].into(), fresh_id: "" };
    let staying = cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let shelves = backups::shelves(&job.fleet, staying.chain([name])).await;
    let plan = plan::remove(&inputs, name, peer_url, &shelves);
    if plan.steps.is_empty() && !any_error(&plan.findings) {
        report.add(plan.findings);
        report.gate()?;
        report.say(format!("Nothing to do: {name} is not part of the cluster."));
        return Ok(Status::Done);
    }
    let (quorum, again) = (plan.final_quorum(&observed), &format!("quorate remove {name}"));
    Work { job, cluster: &cluster, observed: &observed, again }.carry_out(plan, confirm, report).await?;
    report.json.result = Answer::Changed { etcd: quorum };
    report.say(format!("{name} is out of the cluster. etcd has {quorum}."));
    if observed.unreachable.contains_key(name) {
        report.say(format!(
            "It was not reached, so it keeps its keys and data. If it comes back, run `{again}` again to clean it."
        ));
    }
    adopted::leftovers(&observed, [name]).into_iter().for_each(|text| report.say(text));
    if is_listed {
        report.say("Take it out of the file too, or the next `quorate apply` joins it again.");
    }
    Ok(Status::Done)
}
