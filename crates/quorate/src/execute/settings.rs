//! Steps that change how Secrets are stored, and that prove a new setting.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use quorate_model::base::{NodeName, Service, StaticPod};
use quorate_model::rpc::{
    BeginEncryptionChange, Component, Found, FoundWithAuthorities, GatherFacts, Inspect, KubeRequest,
    MakeEncryptionKey, RemoveFiles, Verb,
};
use quorate_model::stored::{Claim, Founders};
use quorate_planner::plan::SettingStep;
use quorate_planner::render::adopted::objects::KUBE_PROXY;
use quorate_planner::render::encryption::Phase;
use serde_json::Value;

use super::Task;
use super::patience::{Patience, Watch};
use crate::output::progress;
use crate::remote::api::{explain, found};

const PAGE: usize = 100;
const REWRITES_AT_ONCE: usize = 8;

pub async fn perform(task: &Task<'_>, step: &SettingStep) -> Result<()> {
    match step {
        SettingStep::MakeEncryptionKey => Ok(task.session()?.call(MakeEncryptionKey).await?),
        SettingStep::BeginEncryptionChange => Ok(task.session()?.call(BeginEncryptionChange).await?),
        SettingStep::ConfirmEncryption { servers, phases } => {
            try_join_all(servers.iter().map(|server| confirm_phase(task, server, phases))).await.map(drop)
        }
        SettingStep::RewriteSecrets { .. } => rewrite_secrets(task).await,
        SettingStep::ConfirmKubelets { nodes } => confirm_kubelets(task, nodes).await,
        SettingStep::ProveKubeProxy { undo } => prove_kube_proxy(task, undo).await,
        SettingStep::RemoveFiles { paths } => Ok(task.session()?.call(RemoveFiles { paths: paths.clone() }).await?),
    }
}

pub async fn found_cluster(task: &Task<'_>, claim: &Claim, founders: &Founders) -> Result<()> {
    let (session, found) = (task.session()?, Found { claim: claim.clone(), founders: founders.clone() });
    let keys = task.context.cluster.settings.supplied.authorities.clone();
    if keys.is_empty() {
        session.call(found).await?;
    } else {
        session.call(FoundWithAuthorities { found, keys, restoring: None }).await?;
    }
    Ok(())
}

async fn confirm_phase(task: &Task<'_>, server: &NodeName, phases: &[Phase]) -> Result<()> {
    let (session, path) = (task.context.fleet.get(server)?, StaticPod::ApiServer.manifest_path());
    let inspect = Inspect { read: vec![path.clone()], ..Inspect::default() };
    let (facts, seen) = tokio::try_join!(session.call(GatherFacts), session.call(inspect))?;
    let is_current = facts.record.is_some_and(|record| !record.stale_pods.contains(&StaticPod::ApiServer));
    let is_in_phase = seen.files.get(&path).is_some_and(|manifest| phases.contains(&Phase::of(manifest)));
    ensure!(is_current && is_in_phase, "the API server on {server} does not run with the planned encryption");
    Ok(())
}

/// A server stores an unchanged Secret again only if it was stored in another way, so a repeat costs etcd nothing.
async fn rewrite_secrets(task: &Task<'_>) -> Result<()> {
    let (api, mut token, mut done) = (&task.context.api, String::new(), 0);
    loop {
        let path = format!("/api/v1/secrets?limit={PAGE}&continue={}", escaped(&token));
        let response = api.send(Verb::ListNames, &path).await?;
        let next = response.body["metadata"]["continue"].as_str().unwrap_or_default().to_owned();
        // A list that has outlived its revision goes on at the newest; what was written since is stored rightly.
        if response.status != 410 || next.is_empty() {
            let page = found(response, "/api/v1/secrets")?.context("the API has no Secrets")?;
            let secrets = page["items"].as_array().map(Vec::as_slice).unwrap_or_default();
            let rewrites = stream::iter(secrets).map(|secret| rewrite(task, &secret["metadata"]));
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

async fn rewrite(task: &Task<'_>, metadata: &Value) -> Result<()> {
    let [namespace, name] = ["namespace", "name"].map(|field| metadata[field].as_str().unwrap_or_default());
    let (path, mut patience) =
        (format!("/api/v1/namespaces/{namespace}/secrets/{name}"), Patience::new(&task.progress));
    loop {
        let response = task.context.api.send(Verb::Rewrite, &path).await?;
        match response.status {
            409 | 429 => patience.wait(format!("{namespace}/{name}: {}", explain(&response))).await?,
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

async fn confirm_kubelets(task: &Task<'_>, nodes: &BTreeSet<NodeName>) -> Result<()> {
    let confirm = async |node: &NodeName| {
        let facts = task.context.fleet.get(node)?.call(GatherFacts).await?;
        let runs = facts.services.get(&Service::Kubelet).is_some_and(|state| state.active);
        let is_current = facts.record.is_some_and(|record| !record.stale.contains(&Service::Kubelet));
        ensure!(runs && is_current, "the kubelet on {node} does not run with its serving certificate");
        Ok(())
    };
    try_join_all(nodes.iter().map(confirm)).await.map(drop)
}

async fn prove_kube_proxy(task: &Task<'_>, undo: &[KubeRequest]) -> Result<()> {
    let Err(error) = await_first_proxy(task).await else { return Ok(()) };
    task.progress.report(progress::Verb::Undo, "Put back the configuration that kube-proxy ran with");
    for KubeRequest { verb, path } in undo {
        found(task.context.api.send(verb.clone(), path).await?, path)?;
    }
    Err(anyhow!("{error:#}\n  kube-proxy has its old configuration again"))
}

/// Until one pod with the new configuration has stayed up. The DaemonSet replaces the others by itself.
async fn await_first_proxy(task: &Task<'_>) -> Result<()> {
    const STAYS_UP: std::time::Duration = std::time::Duration::from_secs(5);
    let (api, mut patience) = (&task.context.api, Patience::new(&task.progress));
    let Some(daemon_set) = api.get(KUBE_PROXY).await? else { return Ok(()) };
    // That is how some operators turn it off.
    if daemon_set["status"]["desiredNumberScheduled"] == 0 && daemon_set["status"]["observedGeneration"].is_number() {
        return Ok(());
    }
    let marks = daemon_set["spec"]["template"]["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    let mut up_since = None;
    loop {
        let mut pods = api.list("/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-proxy").await?;
        pods.retain(|pod| marks.iter().all(|(key, value)| pod["metadata"]["annotations"][key] == *value));
        let status = |pod: &Value, field: &str| pod["status"]["containerStatuses"][0][field].clone();
        let is_failing = |pod: &&Value| status(pod, "restartCount").as_u64() >= Some(2) && status(pod, "ready") != true;
        if let Some(failing) = pods.iter().find(is_failing) {
            let host: NodeName = failing["spec"]["nodeName"].as_str().unwrap_or_default().parse()?;
            let error = anyhow!("kube-proxy keeps exiting on {host}");
            return Err(match task.context.fleet.get(&host) {
                Ok(session) => Watch::new(session, Component::Container("kube-proxy".to_owned())).with_log(error).await,
                Err(_) => error,
            });
        }
        if !pods.iter().any(|pod| status(pod, "ready") == true) {
            up_since = None;
        } else if up_since.get_or_insert_with(tokio::time::Instant::now).elapsed() > STAYS_UP {
            return Ok(());
        }
        patience
            .wait(if pods.is_empty() { "no new kube-proxy pod yet" } else { "seeing that kube-proxy stays up" })
            .await?;
    }
}
