//! Steps that empty a node and delete it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, anyhow};
use quorate_model::observed::{Budget, CORDONED, Cordon, Node, Pod, pods_on};
use quorate_model::rpc::{PodSignal, SignalPods, Verb};
use serde_json::json;
use tokio::time::Instant;

use super::Task;
use crate::execute::deadline::extended;
use crate::observe::doctor;
use crate::output::progress;
use crate::remote::api::{explain, found};

/// Evicts, so that disruption budgets hold. If that fails, a node that was in service is put back in it.
pub async fn run(task: &Task<'_>, reason: Cordon, is_abandoned: bool) -> Result<()> {
    let Some(node) = task.api.node(task.host()?).await? else { return Ok(()) };
    let is_ours = !node.is_cordoned() || node.own_cordon() == Some(Cordon::Drained);
    if is_ours {
        cordon(task, Some(reason)).await?;
    }
    let evicted = tokio::select! {
        evicted = evict_all(task, is_abandoned) => evicted,
        () = task.context.cancel.cancelled() => Err(anyhow!("interrupted")),
    };
    if evicted.is_err() && is_ours {
        task.progress.report(progress::Verb::Undo, "Uncordon the node");
        cordon(task, None).await?;
    }
    evicted
}

/// Unless the operator asks, it undoes only Quorate's own cordon, and only one that was made for this reason.
pub async fn uncordon(task: &Task<'_>, reason: Cordon) -> Result<()> {
    let node = task.api.node(task.host()?).await?;
    if reason == Cordon::Asked || node.is_some_and(|node| node.own_cordon() == Some(reason)) {
        cordon(task, None).await?;
    }
    Ok(())
}

async fn cordon(task: &Task<'_>, reason: Option<Cordon>) -> Result<()> {
    let patch =
        json!({"metadata": {"annotations": {CORDONED: reason}}, "spec": {"unschedulable": reason.map(|_| true)}});
    task.api.patch(&Node::path(task.host()?), patch).await
}

/// Only the pods that are there at first: one that tolerates the cordon comes back under another UID.
async fn evict_all(task: &Task<'_>, is_abandoned: bool) -> Result<()> {
    let (api, host, mut deadline) = (task.api, task.host()?, task.deadline());
    let timeout = task.cluster.settings.maintenance.drain_timeout.seconds;
    let (mut first, mut signalled) = (None, BTreeMap::new());
    loop {
        let mut pods: Vec<Pod> = deadline.watch(api, &pods_on(host)).await?;
        pods.retain(Pod::must_leave);
        let first: &BTreeSet<String> =
            first.get_or_insert_with(|| pods.iter().map(|pod| pod.uid().to_owned()).collect());
        pods.retain(|pod| first.contains(pod.uid()));
        if !pods.is_empty() && !api.node(host).await?.is_some_and(|node| node.is_ready()) {
            if is_abandoned {
                return Ok(());
            }
            let running = stand_in_for_kubelet(task, &pods, &mut signalled).await?;
            pods.retain(|pod| running.contains(pod.uid()));
        }
        let Some(next) = pods.first() else { return Ok(()) };
        let (mut state, mut refused) = (format!("{next} is ending"), Vec::new());
        for pod in pods.iter().filter(|pod| !pod.is_ending()) {
            if pod.is_unmanaged() && !task.may_lose(pod.uid()) {
                state = format!("{pod} has no controller, and was not in the plan, so it must end by itself");
            } else if let Some(why) = evict(task, pod).await? {
                state = format!("{pod} may not go: {why}");
                refused.push(pod);
            }
        }
        if let Some(starting) = starting_beside(task, &refused).await? {
            state += &format!("; {starting} is starting");
            deadline.note_progress();
        }
        let ending = pods.iter().filter(|pod| pod.is_ending());
        let grace = ending.map(|pod| pod.spec.termination_grace_period_seconds).max().unwrap_or(0);
        deadline.allow(Duration::from_secs(timeout.saturating_add(grace)));
        let waited = deadline.wait(format!("{} left; {state}", pods.len())).await;
        waited.map_err(|stall| extended(stall, "\n  `upgrade.drainTimeout` sets how long a drain waits"))?;
    }
}

/// Gives the reason if a budget forbids it.
async fn evict(task: &Task<'_>, pod: &Pod) -> Result<Option<String>> {
    let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", pod.metadata.namespace, pod.metadata.name);
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name, "namespace": pod.metadata.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid()}},
    });
    let response = task.api.send(Verb::Create(eviction), &path).await?;
    match response.status {
        429 => Ok(Some(explain(&response))),
        // Another pod has its name by now.
        409 => Ok(None),
        _ => found(response, &path).map(|_| None),
    }
}

/// A pod on its way to being ready, under a budget that holds one of these back.
async fn starting_beside(task: &Task<'_>, refused: &[&Pod]) -> Result<Option<Pod>> {
    let api = task.api;
    for namespace in BTreeSet::from_iter(refused.iter().map(|pod| &pod.metadata.namespace)) {
        let mut budgets: Vec<Budget> =
            api.list(&format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets")).await?;
        budgets.retain(|budget| refused.iter().any(|pod| pod.is_under(budget)));
        let mut pods = api.list::<Pod>(&format!("/api/v1/namespaces/{namespace}/pods")).await?.into_iter();
        let counts = |pod: &Pod| {
            budgets.iter().any(|budget| pod.is_under(budget)) && pod.is_starting(doctor::age(&pod.metadata))
        };
        if let Some(starting) = pods.find(counts) {
            return Ok(Some(starting));
        }
    }
    Ok(None)
}

/// A kubelet that is down neither ends an evicted pod nor says that it has. Gives the pods that still run on the host.
async fn stand_in_for_kubelet(
    task: &Task<'_>,
    pods: &[Pod],
    signalled: &mut BTreeMap<String, Instant>,
) -> Result<BTreeSet<String>> {
    let signal = |pod: &Pod| {
        let signal = match signalled.get(pod.uid()) {
            _ if !pod.is_ending() => None,
            Some(since) => {
                (since.elapsed().as_secs() >= pod.spec.termination_grace_period_seconds).then_some(PodSignal::Kill)
            }
            None => Some(PodSignal::Terminate),
        };
        if signal == Some(PodSignal::Terminate) {
            signalled.insert(pod.uid().to_owned(), Instant::now());
        }
        (pod.uid().to_owned(), signal)
    };
    let request = SignalPods(pods.iter().map(signal).collect());
    task.call(request).await.map_err(|error| error.context("the node is not Ready, and its pods may still run"))
}

/// The cluster then deletes the pods that are left on it.
pub async fn delete_node(task: &Task<'_>) -> Result<()> {
    let mut pods = task.api.list::<Pod>(&pods_on(task.host()?)).await?.into_iter();
    if let Some(pod) =
        pods.find(|pod| pod.must_leave() && pod.is_unmanaged() && !pod.is_ending() && !task.may_lose(pod.uid()))
    {
        anyhow::bail!("{pod} has no controller, and was not in the plan; the next plan names it");
    }
    task.api.delete(&Node::path(task.host()?)).await
}
