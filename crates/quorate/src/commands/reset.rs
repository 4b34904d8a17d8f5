//! `reset`: take the cluster off every host.

use quorate_model::base::list;
use quorate_planner::check::{adopted, identity};
use quorate_planner::plan;
use quorate_planner::resolve::resolve;

use crate::input::options::Confirm;
use crate::observe::backups;
use crate::output::outcome::{Outcome, Report, Status};
use crate::remote::etcd;
use crate::workflow::assess::{Purpose, look};
use crate::workflow::carry_out::Work;
use crate::workflow::{Job, ask};

pub async fn run(job: &Job<'_>, confirm: &Confirm, report: &mut Report) -> Outcome {
    let (spec, origins) = (&job.loaded.spec, &job.loaded.origins);
    ask::check_name(confirm, &spec.name)?;
    let observed = look(job, Purpose::Rescue, report).await?;
    if observed.facts.keys().any(|name| observed.is_recorded(name) && observed.has_etcd_data(name)) {
        report.add(identity::members_left_out(spec, &observed, &etcd::members(&job.fleet, &observed).await));
    }
    report.gate()?;
    report.add(identity::unlisted(spec, &observed));
    let plan = plan::reset(&observed);
    let left = adopted::leftovers(&observed, observed.facts.keys());
    if plan.steps.is_empty() {
        report.say(match left {
            Some(left) => format!("Nothing to do: Quorate has put nothing on the hosts.\n{left}"),
            None => "Nothing to do: no host belongs to a cluster.".to_owned(),
        });
        return Ok(Status::Done);
    }
    let hosts = list(observed.joined().filter(|name| observed.is_recorded(name)));
    let warning = match &left {
        None => {
            format!("This deletes the cluster {}, with its keys, etcd's data and all pods, from {hosts}.\n", spec.name)
        }
        Some(left) => format!(
            "This deletes all that Quorate put on {hosts}, with the etcd members and pods of the hosts that it joined.\n\
             The rest may lose its quorum and its endpoint; to keep it working, use `quorate remove HOST` instead.\n{left}\n"
        ),
    };
    let shelves = backups::shelves(&job.fleet, observed.joined()).await;
    let (cluster, again) =
        (&resolve(spec, origins, &observed).cluster, &format!("quorate reset --confirm {}", spec.name));
    let work = Work { job, cluster, observed: &observed, again };
    let plan = work.review(plan, report).await?;
    ask::show(&plan, &warning, report);
    ask::to_lose_data(confirm, &spec.name, report).await?;
    work.run(&plan, report).await?;
    report.say(match left {
        None => format!("{} is gone from {hosts}.", spec.name),
        Some(left) => format!("All that Quorate put on {hosts} is gone.\n{left}"),
    });
    for (name, shelf) in shelves.iter().filter(|(_, shelf)| !shelf.backups.is_empty()) {
        report.say(format!("{name} still has {}, with the cluster's keys and data.", shelf.describe()));
    }
    if !observed.unreachable.is_empty() {
        report
            .say(format!("Not reached: {}. Run `{again}` again once they answer.", list(observed.unreachable.keys())));
    }
    Ok(Status::Done)
}
