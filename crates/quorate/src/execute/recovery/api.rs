//! Waits for the API servers once etcd has its quorum again, and hurries them along.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::select_ok;
use quorate_model::base::{NodeName, StaticPod};
use quorate_model::observed::Lease;
use quorate_model::rpc::{ApiState, GatherFacts, ReadLogs, ReviveApi, Verb};
use serde_json::json;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::time::{Instant, sleep};

use crate::output::progress::Progress;
use crate::remote::api::Api;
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
                // The cluster has recovered whether or not these save it a minute.
                session.call(ReviveApi::RestartScheduler).await.ok();
                free_leases(fleet, host).await.ok();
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

/// A new controller manager or scheduler would sit out the whole lease of the one before it, however old that is.
async fn free_leases(fleet: &Fleet, server: &NodeName) -> Result<()> {
    let (api, facts) = (Api::new(fleet, [server.clone()]), fleet.call(server, GatherFacts).await?);
    for pod in [StaticPod::ControllerManager, StaticPod::Scheduler] {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{pod}");
        let Some(lease) = api.try_get::<Lease>(&path).await? else { continue };
        if has_lapsed(&lease, &facts.hostname, facts.clock_ms / 1000) {
            let unchanged = json!({"resourceVersion": lease.metadata.resource_version});
            api.try_send(Verb::MergePatch(json!({"metadata": unchanged, "spec": {"holderIdentity": ""}})), &path)
                .await?;
        }
    }
    Ok(())
}

/// Only the holder's own clock can tell.
fn has_lapsed(Lease { spec, .. }: &Lease, hostname: &str, now: i64) -> bool {
    let renewed = spec.renew_time.as_ref().and_then(|time| OffsetDateTime::parse(time, &Rfc3339).ok());
    spec.holder_identity.rsplit_once('_').is_some_and(|(holder, _)| holder == hostname)
        && renewed.is_some_and(|renewed| now - renewed.unix_timestamp() > spec.lease_duration_seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_freed_only_when_it_has_run_out_by_its_holders_clock() {
        let spec =
            json!({"holderIdentity": "n1_5d", "leaseDurationSeconds": 15, "renewTime": "1970-01-01T00:01:40.9Z"});
        let lease = quorate_model::testing::object(json!({"spec": spec}));
        let cases = [("n1", 116), ("n1", 115), ("n2", 116)];
        assert_eq!(cases.map(|(hostname, now)| has_lapsed(&lease, hostname, now)), [true, false, false]);
    }
}
