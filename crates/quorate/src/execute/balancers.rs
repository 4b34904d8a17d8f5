//! Taking an API server out of service, so that its clients have somewhere to go.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use quorate_model::base::{BALANCED_SERVERS, Role, StaticPod, list};
use quorate_model::cluster::Host;
use quorate_model::rpc::{Inspect, ProbeControlPlane};
use tokio::time::Instant;

use super::{Task, endpoint};

/// Several of a balancer's checks. One that lacks a ready server after this has no path to it.
const NOTICED_WITHIN: Duration = Duration::from_secs(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// The other control planes that answer, each with whether its API server is ready.
pub async fn other_servers<'a>(task: &Task<'a>) -> Vec<(&'a Host, bool)> {
    let others = task.cluster.with_role(Role::ControlPlane).filter(|other| Some(&other.name) != task.host);
    let probes = others.map(|other| async move {
        let session = task.fleet.get(&other.name).ok()?;
        Some((other, session.call(ProbeControlPlane { pod: StaticPod::ApiServer }).await.unwrap_or(false)))
    });
    join_all(probes).await.into_iter().flatten().collect()
}

/// Until the host's API server can go: another is ready, if any answers at all, and the balancers know it.
/// The virtual IP then moves off the host.
pub async fn make_way(task: &Task<'_>) -> Result<()> {
    let (host, mut deadline) = (task.host()?, task.deadline());
    let mut since = Instant::now();
    loop {
        let others = other_servers(task).await;
        let ready: Vec<&Host> = others.iter().filter(|(_, is_ready)| *is_ready).map(|(other, _)| *other).collect();
        if others.is_empty() {
            break;
        } else if ready.is_empty() {
            deadline.wait(format!("no other API server is ready, so the one on {host} stays up")).await?;
            since = Instant::now();
            continue;
        }
        let views = join_all(task.cluster.nodes().map(|node| view_of(task, node))).await;
        let is_late = since.elapsed() > NOTICED_WITHIN;
        let obstacle = |(node, view): &(&Host, BTreeSet<SocketAddr>)| {
            let has = |server: &Host| {
                view.iter().any(|known| [server.addresses.advertise, server.addresses.node_ip()].contains(&known.ip()))
            };
            let missing: Vec<_> = ready.iter().filter(|server| !has(server)).map(|server| &server.name).collect();
            let would_have_none = missing.len() == ready.len() && task.cluster.hosts.get(host).is_some_and(has);
            (would_have_none || !missing.is_empty() && !is_late)
                .then(|| format!("the balancer on {} does not have {} as ready yet", node.name, list(missing)))
        };
        match views.iter().flatten().find_map(obstacle) {
            Some(obstacle) => deadline.wait(obstacle).await?,
            None => break,
        }
    }
    endpoint::hand_over(task, host).await;
    Ok(())
}

/// `None` for a node that does not answer, or whose daemon does not say.
async fn view_of<'a>(task: &Task<'_>, node: &'a Host) -> Option<(&'a Host, BTreeSet<SocketAddr>)> {
    let request = Inspect { read: vec![BALANCED_SERVERS.to_owned()], ..Inspect::default() };
    let seen = task.fleet.ask(&node.name, ANSWER_WITHIN, request).await?;
    Some((node, serde_json::from_str(&seen.files.get(BALANCED_SERVERS)?.text).ok()?))
}
