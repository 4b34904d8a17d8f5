//! Steps that change how Secrets are stored, and that prove a new setting.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use quorate_model::base::{NodeName, Service, StaticPod};
use quorate_model::observed::{Metadata, Object, Pod, Workload};
use quorate_model::rpc::{FoundCluster, FoundWithAuthorities, GatherFacts, Inspect, KubeRequest, Verb};
use quorate_model::stored::{Claim, Founders};
use quorate_planner::render::adopted::objects::KUBE_PROXY;
use quorate_planner::render::encryption::Phase;

use super::Task;
use crate::execute::deadline::extended;
use crate::output::progress;
use crate::remote::api::{explain, found, parse};

const PAGE: usize = 100;
const REWRITES_AT_ONCE: usize = 8;

pub async fn found_cluster(task: &Task<'_>, claim: &Claim, founders: &Founders) -> Result<()> {
    let found = FoundCluster { claim: claim.clone(), founders: founders.clone() };
    let keys = task.cluster.secrets.authorities.clone();
    if keys.is_empty() {
        return task.call(found).await;
    }
    task.call(FoundWithAuthorities { found, keys, restoring: None }).await
}

pub async fn confirm_phase(task: &Task<'_>, server: &NodeName, phases: &[Phase]) -> Result<()> {
    let (session, path) = (task.fleet.get(server)?, StaticPod::ApiServer.manifest_path());
    let inspect = Inspect { read: vec![path.clone()], ..Inspect::default() };
    let (facts, seen) = tokio::try_join!(session.call(GatherFacts), session.call(inspect))?;
    let is_current = facts.record.is_some_and(|record| !record.stale_pods.contains(&StaticPod::ApiServer));
    let is_in_phase = seen.files.get(&path).is_some_and(|manifest| phases.contains(&Phase::of(manifest)));
    ensure!(is_current && is_in_phase, "the API server on {server} does not run with the planned encryption");
    Ok(())
}

/// A server stores an unchanged Secret again only if it was stored in another way, so a repeat costs etcd nothing.
pub async fn rewrite_secrets(task: &Task<'_>) -> Result<()> {
    let (api, mut token, mut done) = (task.api, String::new(), 0);
    loop {
        let path = format!("/api/v1/secrets?limit={PAGE}&continue={}", escaped(&token));
        let response = api.send(Verb::ListNames, &path).await?;
        let next = response.body["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
        // A list that has outlived its revision goes on at the newest; what was written since is stored rightly.
        if response.status != 410 || next.is_empty() {
            let page = found(response, "/api/v1/secrets")?.context("the API has no Secrets")?;
            let secrets: Vec<Object> =
                parse(page["items"].as_array().cloned().unwrap_or_default().into(), "/api/v1/secrets")?;
            let rewrites = stream::iter(&secrets).map(|secret| rewrite(task, &secret.metadata));
            rewrites.buffer_unordered(REWRITES_AT_ONCE).try_collect::<()>().await?;
            done += secrets.len();
            task.progress.wait(format!("Secrets rewritten: {done}"));
        }
        if next.is_empty() {
            return Ok(());
        }
        token = next;
    }
}

async fn rewrite(task: &Task<'_>, Metadata { namespace, name, .. }: &Metadata) -> Result<()> {
    let (path, mut deadline) = (format!("/api/v1/namespaces/{namespace}/secrets/{name}"), task.deadline());
    loop {
        let response = task.api.send(Verb::Rewrite, &path).await?;
        match response.status {
            409 | 429 => deadline.wait(format!("{namespace}/{name}: {}", explain(&response))).await?,
            _ => return found(response, &path).map(drop),
        }
    }
}

fn escaped(text: &str) -> String {
    text.bytes().fold(String::new(), |mut escaped, byte| {
        write!(escaped, "%{byte:02X}").ok();
        escaped
    })
}

pub async fn confirm_kubelets(task: &Task<'_>, nodes: &BTreeSet<NodeName>) -> Result<()> {
    let confirm = async |node: &NodeName| {
        let facts = task.fleet.call(node, GatherFacts).await?;
        let runs = facts.services.get(&Service::Kubelet).is_some_and(|state| state.active);
        let is_current = facts.record.is_some_and(|record| !record.stale.contains(&Service::Kubelet));
        ensure!(runs && is_current, "the kubelet on {node} does not run with its serving certificate");
        Ok(())
    };
    try_join_all(nodes.iter().map(confirm)).await.map(drop)
}

pub async fn prove_kube_proxy(task: &Task<'_>, undo: &[KubeRequest]) -> Result<()> {
    let Err(error) = await_first_proxy(task).await else { return Ok(()) };
    task.progress.report(progress::Verb::Undo, "Put back the configuration that kube-proxy ran with");
    for KubeRequest { verb, path } in undo {
        found(task.api.send(verb.clone(), path).await?, path)?;
    }
    Err(extended(error, "\n  kube-proxy has its old configuration again"))
}

/// Until one pod with the new configuration has stayed up. The DaemonSet replaces the others by itself.
async fn await_first_proxy(task: &Task<'_>) -> Result<()> {
    const STAYS_UP: std::time::Duration = std::time::Duration::from_secs(5);
    let (api, mut deadline) = (task.api, task.deadline());
    let Some(Workload { spec, status, .. }) = api.get(KUBE_PROXY).await? else { return Ok(()) };
    // That is how some operators turn it off.
    if status.desired_number_scheduled == 0 && status.observed_generation.is_some() {
        return Ok(());
    }
    let marks = spec.template.unwrap_or_default().metadata.annotations;
    let mut up_since = None;
    loop {
        let mut pods: Vec<Pod> =
            api.list("/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-proxy").await?;
        pods.retain(|pod| marks.iter().all(|(key, value)| pod.metadata.annotation(key) == Some(value)));
        let is_up = |pod: &Pod| pod.status.container_statuses.iter().any(|container| container.ready);
        if let Some(host) = pods.iter().find(|pod| pod.restarts() >= 2 && !is_up(pod)).and_then(Pod::node) {
            let error = anyhow!("kube-proxy keeps exiting on {host}");
            return Err(super::nodes::with_pod_log(task, Some(host), "kube-proxy", error).await);
        }
        if !pods.iter().any(is_up) {
            up_since = None;
        } else if up_since.get_or_insert_with(tokio::time::Instant::now).elapsed() > STAYS_UP {
            return Ok(());
        }
        deadline
            .wait(if pods.is_empty() { "no new kube-proxy pod yet" } else { "seeing that kube-proxy stays up" })
            .await?;
    }
}
