//! Waits for the API servers once etcd has its quorum again, and hurries them along.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::select_ok;
use quorate_model::base::{NodeName, StaticPod};
use quorate_model::rpc::{ApiState, ReadLogs, ReviveApi};
use tokio::time::{Instant, sleep};

use crate::output::progress::Progress;
use crate::remote::fleet::Fleet;

const POLL: Duration = Duration::from_millis(500);
/// An API server that has been without etcd for long dials it only every two minutes.
const RECONNECTING: Duration = Duration::from_secs(8);
const TIMEOUT: Duration = Duration::from_secs(150);

/// Until the first API server answers.
pub async fn revive_api(fleet: &Fleet, progress: &Progress) -> Result<()> {
    let mut waits = Vec::new();
    for (host, state) in crate::observe::recovery::api_servers(fleet).await {
        // Also where it is ready: the controller manager and the scheduler may be held back.
        let prodded = fleet.get(&host)?.call(ReviveApi::StartPods).await;
        waits.push(Box::pin(async move {
            prodded?;
            until_ready(fleet, &host, state, progress).await
        }));
    }
    if waits.is_empty() { Ok(()) } else { select_ok(waits).await.map(drop) }
}

async fn until_ready(fleet: &Fleet, host: &NodeName, first: ApiState, progress: &Progress) -> Result<()> {
    let (session, began) = (fleet.get(host)?, Instant::now());
    let (mut last, mut prods) = (first.clone(), 0);
    loop {
        let state = session.call(ReviveApi::Look).await?;
        let has_run = matches!(last, ApiState::Unready { .. });
        let prod = match &state {
            ApiState::Absent => return Ok(()),
            ApiState::Ready => {
                // The cluster has recovered whether or not this saves it a minute.
                session.call(ReviveApi::RestartScheduler).await.ok();
                return Ok(());
            }
            ApiState::Unready { .. } if state == first && began.elapsed() > RECONNECTING => {
                Some(ReviveApi::RestartServer)
            }
            // One that had begun without etcd has given up, and would now be held back.
            ApiState::Stopped { .. } if has_run => Some(ReviveApi::StartPods),
            _ => None,
        };
        last = state;
        if let Some(prod) = prod.filter(|_| prods < 2) {
            (prods, last) = (prods + 1, ApiState::Stopped { faults: Vec::new() });
            session.call(prod).await?;
        }
        let faults = if let ApiState::Stopped { faults } = &last { faults.clone() } else { Vec::new() };
        if began.elapsed() > if faults.is_empty() { TIMEOUT } else { 3 * RECONNECTING } {
            let log = session.call(ReadLogs { component: StaticPod::ApiServer.into(), lines: 3 }).await;
            let lines = if faults.is_empty() { log.unwrap_or_default() } else { faults };
            bail!("the API server on {host} does not come back\n{}", lines.join("\n"));
        }
        let doing = if matches!(last, ApiState::Unready { .. }) { "to be ready" } else { "to be started" };
        progress.wait(format!("waiting for the API server on {host} {doing}"));
        sleep(POLL).await;
    }
}
