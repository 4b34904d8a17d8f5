//! The steps that test the pod network with real pods.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::join_all;
use quorate_model::base::{Finding, NodeName, list};
use quorate_model::cluster::releases;
use quorate_model::observed::Node;
use quorate_model::rpc::GatherFacts;
use quorate_planner::diagnose::active::untested;

use super::Task;
use crate::observe::doctor::active::Run;

/// Controllers and kube-proxy back off for up to a minute from an API server that was away, in this run or just before.
const SETTLE_WITHIN: Duration = Duration::from_secs(75);
/// A new cluster refuses pods until it has made its service accounts.
const ACCEPTED_WITHIN: Duration = Duration::from_secs(5);

/// The lock keeps any other run from having this name.
fn run<'a>(task: &Task<'a>) -> Run<'a> {
    Run { fleet: task.fleet, api: task.api, id: "apply".to_owned(), progress: task.progress.clone() }
}

/// A cluster may have rules against such pods, which is no fault of its network.
pub async fn start(task: &Task<'_>, names: &BTreeSet<NodeName>) -> Result<()> {
    let settings = &task.cluster.settings;
    let with_image = async |name: NodeName| {
        let own = match settings.adopted_from {
            Some(_) => task.fleet.call(&name, GatherFacts).await.ok()?.installation.runtime?.sandbox_image,
            None => None,
        };
        Some((name, own.unwrap_or_else(|| settings.image(&releases::pause_image(&settings.versions)))))
    };
    let ready = task.api.list::<Node>("/api/v1/nodes").await?.into_iter().filter(Node::is_ready);
    let ready =
        ready.filter_map(|node| node.name().filter(|name| names.contains(name) && task.fleet.get(name).is_ok()));
    let nodes = Vec::from_iter(join_all(ready.map(with_image)).await.into_iter().flatten());
    let (run, began) = (run(task), Instant::now());
    loop {
        run.remove().await;
        let Err(error) = run.start(&nodes).await else { return Ok(()) };
        if began.elapsed() > ACCEPTED_WITHIN {
            let left = run.remove().await;
            task.context.verdicts.borrow_mut().extend([untested(format!("{error:#}"))].into_iter().chain(left));
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

pub async fn prove(task: &Task<'_>) -> Result<()> {
    let run = run(task);
    let (tested, left) = (run.test(SETTLE_WITHIN).await, run.remove().await);
    let waived = |finding: Finding| Finding { waived: task.context.waivers.cover(&finding), ..finding };
    let findings = Vec::from_iter(tested?.findings().into_iter().chain(left).map(waived));
    let causes = findings.iter().filter(|finding| finding.is_error() && finding.follows_from.is_none());
    let causes = Vec::from_iter(causes.map(|finding| finding.message.clone()));
    task.context.verdicts.borrow_mut().extend(findings);
    ensure!(causes.is_empty(), list(causes));
    Ok(())
}
