//! Steps that empty a node and delete it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use quorate_core::node::{CORDONED, Node};
use quorate_core::rpc::kube::Verb;
use serde_json::{Value, json};

use super::Task;
use super::patience::Patience;
use crate::api::{explain, found};
use crate::progress;

/// Pods get their own grace period and this much more.
const PATIENCE: Duration = Duration::from_secs(120);

/// Evicts, so that disruption budgets hold. If that fails, the node is put back in service.
pub async fn run(task: &Task<'_>) -> Result<()> {
    let Some(node) = task.context.api.node(task.host()?).await? else { return Ok(()) };
    let is_our_cordon = !node.is_cordoned() || node.has_our_cordon();
    if is_our_cordon {
        cordon(task, json!("drained"), json!(true)).await?;
    }
    let evicted = tokio::select! {
        evicted = evict_all(task) => evicted,
        () = task.context.cancel.cancelled() => Err(anyhow!("interrupted")),
    };
    if evicted.is_err() && is_our_cordon {
        task.progress.report(progress::Verb::Undo, "Uncordon the node");
        cordon(task, Value::Null, Value::Null).await?;
    }
    evicted
}

/// Undoes only Quorate's own cordon.
pub async fn uncordon(task: &Task<'_>) -> Result<()> {
    let node = task.context.api.node(task.host()?).await?;
    if node.is_some_and(|node| node.has_our_cordon()) {
        cordon(task, Value::Null, Value::Null).await?;
    }
    Ok(())
}

async fn cordon(task: &Task<'_>, mark: Value, unschedulable: Value) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {CORDONED: mark}}, "spec": {"unschedulable": unschedulable}});
    let path = Node::path(task.host()?);
    found(task.context.api.send(Verb::MergePatch(patch), &path).await?, &path).map(drop)
}

async fn evict_all(task: &Task<'_>) -> Result<()> {
    let (api, mut patience) = (&task.context.api, Patience::new(&task.progress));
    loop {
        let mut pods = api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", task.host()?)).await?;
        pods.retain(must_leave);
        let Some(first) = pods.first() else { return Ok(()) };
        // A dead kubelet never confirms that a pod has ended.
        if !api.node(task.host()?).await?.is_some_and(|node| node.is_ready()) {
            return Ok(());
        }
        let grace = pods.iter().filter_map(|pod| pod["spec"]["terminationGracePeriodSeconds"].as_u64()).max();
        patience.allow(PATIENCE + Duration::from_secs(grace.unwrap_or(0)));
        let mut state = format!("{}/{} is ending", text(first, "namespace"), text(first, "name"));
        for pod in pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
            let (namespace, name) = (text(pod, "namespace"), text(pod, "name"));
            let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": namespace}});
            let response = api.send(Verb::Create(eviction), &path).await?;
            if response.status == 429 {
                state = format!("{namespace}/{name} may not go: {}", explain(&response));
            } else {
                found(response, &path)?;
            }
        }
        patience.wait(format!("{} left; {state}", pods.len())).await?;
    }
}

fn text<'a>(pod: &'a Value, field: &str) -> &'a str {
    pod["metadata"][field].as_str().unwrap_or_default()
}

/// Static pods and those of DaemonSets belong to the node, and go with it.
fn must_leave(pod: &Value) -> bool {
    let owners = pod["metadata"]["ownerReferences"].as_array().map(Vec::as_slice).unwrap_or_default();
    let is_finished = matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    !is_finished && !owners.iter().any(|owner| owner["kind"] == "DaemonSet" || owner["kind"] == "Node")
}

pub async fn delete_node(task: &Task<'_>) -> Result<()> {
    let path = Node::path(task.host()?);
    found(task.context.api.send(Verb::Delete, &path).await?, &path).map(drop)
}
