//! Starts stopped members, all at once.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;
use quorate_model::base::{NodeName, Service, list, log};
use quorate_model::rpc::{CheckHealth, Component, NoteFailedStart, ReadLogs, WakeEtcd};
use tokio::time::{Instant, sleep};

use super::{ELECTION, POLL, could_elect, observe_all};
use crate::output::progress::Progress;
use crate::remote::fleet::Fleet;

/// For a member that runs without crashing, to open a large database and replay its log.
const OPENING: Duration = Duration::from_secs(300);
const ETCD: Component = Component::Service(Service::Etcd);

pub async fn start(fleet: &Fleet, hosts: &[NodeName], progress: &Progress) -> Result<()> {
    let woken = join_all(hosts.iter().map(|host| fleet.call(host, WakeEtcd))).await;
    let unwoken: Vec<&NodeName> =
        hosts.iter().zip(&woken).filter(|(_, done)| done.is_err()).map(|(host, _)| host).collect();
    let mut faults: Vec<String> = woken.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
    // A pod's count of restarts goes on from before.
    let before = join_all(hosts.iter().map(|host| async move { (host, restarts(fleet, host).await) })).await;
    let before: BTreeMap<&NodeName, u32> = before.into_iter().collect();
    let began = Instant::now();
    let mut last_opening = began;
    let view = loop {
        sleep(POLL).await;
        let view = observe_all(fleet).await;
        if view.has_quorum() {
            return Ok(());
        }
        let mut opening = Vec::new();
        for (host, local) in view.hosts.iter().filter(|(host, _)| hosts.contains(host) && !unwoken.contains(host)) {
            if local.unit_active && local.members.is_none() && restarts(fleet, host).await < before[host] + 2 {
                opening.push(host);
            }
        }
        if !opening.is_empty() && began.elapsed() < OPENING {
            last_opening = Instant::now();
            progress.wait(format!("etcd is opening its data on {}", list(opening)));
        } else if could_elect(&view) && last_opening.elapsed() < ELECTION {
            progress.wait("etcd is electing a leader");
        } else {
            break view;
        }
    };
    for host in hosts.iter().filter(|host| view.hosts.get(host).is_some_and(|local| local.members.is_none())) {
        fleet.call(host, NoteFailedStart).await?;
        faults.push(format!("etcd does not come up on {host}"));
        faults.extend(last_lines(fleet, host).await);
    }
    faults.insert(0, format!("starting etcd on {} brought no quorum", list(hosts)));
    bail!(faults.join("\n"))
}

async fn restarts(fleet: &Fleet, host: &NodeName) -> u32 {
    fleet.call(host, CheckHealth { component: ETCD }).await.map_or(0, |health| health.restarts)
}

/// Evidence for a failure, so its own failure is not worth reporting.
pub async fn last_lines(fleet: &Fleet, host: &NodeName) -> Vec<String> {
    let lines = fleet.call(host, ReadLogs { component: ETCD, lines: 5 });
    lines.await.unwrap_or_default().into_iter().map(|line| format!("{host}: {}", log::quote(&line))).collect()
}
