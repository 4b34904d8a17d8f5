//! Steps that go through the API: objects, Nodes and cluster DNS.

use std::collections::BTreeSet;

use anyhow::{Error, Result, anyhow, bail};
use futures::future::try_join_all;
use quorate_model::base::{NodeName, Service};
use quorate_model::observed::{DNS_DEPLOYMENT, Event, Marks, Node, Pod, Workload};
use quorate_model::rpc::{Component, Verb};
use quorate_model::spec::{KubeProxy, Plugin};
use quorate_planner::render;
use quorate_planner::render::Group;

use super::Task;
use super::deadline::{ProgressDeadline, Watch};
use crate::remote::api::{explain, found};

const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";

pub async fn apply_objects(task: &Task<'_>, group: Group, paths: &BTreeSet<String>) -> Result<()> {
    let ca_pem = task.cluster_ca().await?;
    let mut objects = render::objects(task.cluster, group, &ca_pem);
    objects.retain(|object| paths.contains(&object.path));
    // A pod whose account or ConfigMap is missing falls into a back-off.
    let (workloads, rest): (Vec<_>, Vec<_>) = objects.iter().partition(|object| object.path.starts_with("/apis/apps/"));
    for together in [rest, workloads] {
        try_join_all(together.into_iter().map(|object| apply(task, object))).await?;
    }
    Ok(())
}

async fn apply(task: &Task<'_>, object: &render::Object) -> Result<()> {
    let mut deadline = task.deadline();
    let live = if object.operators_field().is_some() { task.api.get(&object.path).await? } else { None };
    loop {
        let response = task.api.send(Verb::Apply(object.body_over(live.as_ref())), &object.path).await?;
        match response.status {
            200..300 => return Ok(()),
            // A new API server makes its namespaces and service range a moment after it is ready.
            404 | 409 | 429 => deadline.wait(format!("{}: {}", object.path, explain(&response))).await?,
            _ => bail!("the API refused {}: {}", object.path, explain(&response)),
        }
    }
}

async fn await_registered<'a>(
    task: &Task<'a>,
    kubelet: &mut Watch,
    deadline: &mut ProgressDeadline<'a>,
) -> Result<Node> {
    loop {
        if let Some(node) = deadline.watch_one(task.api, &Node::path(task.host()?)).await? {
            return Ok(node);
        }
        deadline.check_and_wait(kubelet, "the kubelet has not registered yet").await?;
    }
}

pub async fn mark(task: &Task<'_>, marks: &Marks) -> Result<()> {
    let (mut kubelet, mut deadline) = (Watch::new(task.session()?, Service::Kubelet), task.deadline());
    let path = Node::path(task.host()?);
    loop {
        let node = await_registered(task, &mut kubelet, &mut deadline).await?;
        let Some(patch) = node.patch_for(marks) else { return Ok(()) };
        let response = task.api.send(Verb::MergePatch(patch), &path).await?;
        if response.status != 409 {
            return found(response, &path).map(drop);
        }
        deadline.wait("a controller is changing the node too").await?;
    }
}

/// Until the node is Ready and its kube-proxy runs. With no pod network it can only register.
pub async fn await_ready(task: &Task<'_>, stale_heartbeat: Option<&str>) -> Result<()> {
    let (session, settings) = (task.session()?, &task.cluster.settings);
    let mut kubelet = Watch::new(session.clone(), Service::Kubelet);
    let mut daemon = Watch::new(session.clone(), Service::Quorate);
    let mut deadline = task.deadline();
    loop {
        let node = await_registered(task, &mut kubelet, &mut deadline).await?;
        let state = if stale_heartbeat.is_some() && node.heartbeat() == stale_heartbeat {
            "the kubelet has not reported yet".to_owned()
        } else if node.is_ready() || settings.plugin == Plugin::None {
            break;
        } else {
            format!("not Ready: {}", node.why_not_ready())
        };
        kubelet.check().await?;
        daemon.check().await?;
        deadline.wait_on(if node.lacks_pod_network() { &daemon } else { &kubelet }, state).await?;
    }
    if settings.kube_proxy == KubeProxy::None {
        return Ok(());
    }
    let query =
        format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-proxy&fieldSelector=spec.nodeName%3D{}", session.name());
    let mut proxy = Watch::new(session, Component::Container("kube-proxy".to_owned()));
    loop {
        let pods = deadline.watch(task.api, &query).await?;
        if pods.iter().any(Pod::is_ready) {
            return Ok(());
        }
        proxy.check().await?;
        deadline.wait_on(&proxy, format!("kube-proxy: {}", pod_state(task, pods.first()).await?)).await?;
    }
}

pub async fn await_dns(task: &Task<'_>) -> Result<()> {
    let (api, mut deadline) = (task.api, task.deadline());
    let mut restarts_at_first = None;
    while !deadline.watch_one(api, DNS_DEPLOYMENT).await?.as_ref().is_some_and(Workload::is_available) {
        let pods = api.list(&format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-dns")).await?;
        let restarts = pods.iter().map(Pod::restarts).min();
        let first = *restarts_at_first.get_or_insert(restarts.unwrap_or(0));
        let waited = match restarts {
            Some(restarts) if restarts >= first + 2 => Err(anyhow!("CoreDNS keeps exiting")),
            _ => deadline.wait(format!("CoreDNS: {}", pod_state(task, pods.first()).await?)).await,
        };
        if let Err(error) = waited {
            return Err(with_pod_log(task, pods.first().and_then(Pod::node), "coredns", error).await);
        }
    }
    Ok(())
}

/// Adds the container's log to `error`, if the pod's host answers.
pub async fn with_pod_log(task: &Task<'_>, host: Option<NodeName>, container: &str, error: Error) -> Error {
    let Some(session) = host.and_then(|host| task.fleet.get(&host).ok()) else { return error };
    Watch::new(session, Component::Container(container.to_owned())).with_log(error).await
}

/// What keeps a pod from being ready, in its own words.
async fn pod_state(task: &Task<'_>, pod: Option<&Pod>) -> Result<String> {
    let Some(pod) = pod else { return Ok("no pod yet".to_owned()) };
    // Why a pod cannot be created shows only in its events.
    if pod.containers().any(|container| container.waits_for() == "ContainerCreating") {
        let query = format!(
            "/api/v1/namespaces/kube-system/events?fieldSelector=type%3DWarning,involvedObject.uid%3D{}",
            pod.uid()
        );
        if let Some(event) =
            task.api.list::<Event>(&query).await?.iter().find(|event| event.reason != "FailedScheduling")
        {
            return Ok(format!("{}: {}", event.reason, event.message));
        }
    }
    let runs = pod.containers().any(|container| container.state.running.is_some());
    Ok(pod.trouble().unwrap_or_else(|| if runs { "running, not ready yet" } else { "pending" }.to_owned()))
}
