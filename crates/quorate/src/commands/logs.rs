//! `logs`: a component's log, wherever the host keeps it.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_model::base::{NodeName, Service, StaticPod, is_dns_name, list};
use quorate_model::rpc::{Component, FollowLog, ListComponents, LogStart};
use tokio::time::sleep;

use super::one_host;
use crate::commands::cli::Logs;
use crate::input::options::Options;
use crate::observe::discover::Discovery;
use crate::output;
use crate::output::document::Answer;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::{note, printable};
use crate::remote::fleet::Fleet;
use crate::ssh::{CallError, Session};
use crate::workflow::Job;

const POLL: Duration = Duration::from_millis(500);
const RECONNECT_EVERY: Duration = Duration::from_secs(2);

pub async fn of_file(job: &Job<'_>, logs: &Logs, report: &mut Report) -> Outcome {
    let host = one_host::listed(&logs.host, &job.loaded.spec)?;
    run(&job.fleet, &host, parse_component(&logs.component)?, logs, report).await
}

pub async fn of_host(logs: &Logs, options: &Options, report: &mut Report) -> Outcome {
    let component = parse_component(&logs.component)?;
    let found = Discovery::start(&logs.host, options, report).await?;
    let fleet = found.fleet();
    let outcome = run(&fleet, &found.first, component, logs, report).await;
    fleet.close().await;
    outcome
}

async fn run(fleet: &Fleet, host: &NodeName, component: Component, logs: &Logs, report: &mut Report) -> Outcome {
    let session = fleet.reconnect(host).await.map_err(|finding| report.refuse(finding))?;
    let request = FollowLog { component: component.clone(), from: LogStart::Last(logs.lines) };
    let part = session.call(request).await.map_err(Stop::failed)?;
    let lines: Vec<String> = part.lines.into_iter().map(|line| line.text).collect();
    if let (Component::Container(name), true) = (&component, part.next == LogStart::Files([].into())) {
        // The control plane's pods are worth waiting for.
        if !logs.follow || StaticPod::ALL.iter().all(|pod| pod.name() != name) {
            return Err(no_such_log(&session, name).await);
        }
        note(&format!("{host} has no log of {name} yet.\n"));
    }
    if lines.is_empty() && logs.lines > 0 && matches!(component, Component::Service(_)) {
        note(&format!("The journal of {host} has no line of {}.\n", printable(&logs.component)));
    }
    if logs.follow {
        return tokio::select! {
            outcome = follow(fleet, host, component, lines, part.next) => outcome,
            _ = tokio::signal::ctrl_c() => Ok(Status::Done),
        };
    }
    lines.iter().for_each(|line| report.say(line));
    report.json.result = Answer::Logs { lines };
    Ok(Status::Done)
}

async fn no_such_log(session: &Session, wanted: &str) -> Stop {
    let components = session.call(ListComponents { lines: 0 }).await.unwrap_or_default();
    let names: BTreeSet<String> = components.into_iter().map(|component| component.name).collect();
    Stop::Input(format!("{} has no log of {wanted}; the logs that it has are {}", session.name(), list(names)))
}

/// Until nobody reads it. It outlasts restarts of the component, and of its host.
async fn follow(
    fleet: &Fleet,
    host: &NodeName,
    component: Component,
    mut lines: Vec<String>,
    mut from: LogStart,
) -> Outcome {
    while output::result(&lines.drain(..).map(|line| printable(&line) + "\n").collect::<String>()).is_ok() {
        sleep(POLL).await;
        let request = FollowLog { component: component.clone(), from: from.clone() };
        match fleet.call(host, request).await {
            Ok(part) => (lines, from) = (part.lines.into_iter().map(|line| line.text).collect(), part.next),
            Err(lost @ CallError::Lost { .. }) => {
                note(&format!("{}. Waiting for it to come back.\n", printable(&lost.to_string())));
                while fleet.reconnect(host).await.is_err() {
                    sleep(RECONNECT_EVERY).await;
                }
                note(&format!("{host} is back.\n"));
            }
            Err(error) => return Err(Stop::failed(error)),
        }
    }
    Ok(Status::Done)
}

fn parse_component(text: &str) -> Result<Component, Stop> {
    let text = text.trim().to_ascii_lowercase();
    let name = match text.trim_end_matches(".service") {
        "daemon" => "quorate",
        "api" | "api-server" => "kube-apiserver",
        "dns" => "coredns",
        other => other,
    };
    let service = Service::ALL.into_iter().find(|service| service.name() == name);
    let pod = StaticPod::ALL.into_iter().find(|pod| pod.name().strip_prefix("kube-") == Some(name));
    let container = is_dns_name(name).then(|| Component::Container(name.to_owned()));
    let component = service.map(Component::Service).or(pod.map(Component::from)).or(container);
    component
        .ok_or_else(|| Stop::Input(format!("{text:?} is not the name of a component, such as etcd or kube-apiserver")))
}
