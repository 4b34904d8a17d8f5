//! Steps that go through the API: objects, Nodes and cluster DNS.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail};
use quorate_model::base::{Role, Service};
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
    let context = task.context;
    let holders = context.cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let ca_pem = crate::observe::cluster_ca(context.fleet, holders).await.context("no control plane has the CA")?;
    let mut deadline = ProgressDeadline::new(&task.progress);
    for object in
        render::objects(context.cluster, group, &ca_pem).into_iter().filter(|object| paths.contains(&object.path))
    {
        let live = if object.operators_field().is_some() { context.api.get(&object.path).await? } else { None };
        loop {
            let response = context.api.send(Verb::Apply(object.body_over(live.as_ref())), &object.path).await?;
            match response.status {
                200..300 => break,
                // A new API server makes its namespaces and service range a moment after it is ready.
                404 | 409 | 429 => deadline.wait(format!("{}: {}", object.path, explain(&response))).await?,
                _ => bail!("the API refused {}: {}", object.path, explain(&response)),
            }
        }
    }
    Ok(())
}

async fn await_registered(task: &Task<'_>, kubelet: &mut Watch, deadline: &mut ProgressDeadline<'_>) -> Result<Node> {
    loop {
        if let Some(node) = task.context.api.node(task.host()?).await? {
            return Ok(node);
        }
        kubelet.check().await?;
        if let Err(stall) = deadline.wait("the kubelet has not registered yet").await {
            return Err(kubelet.with_log(stall).await);
        }
    }
}

pub async fn mark(task: &Task<'_>, marks: &Marks) -> Result<()> {
    let (mut kubelet, mut deadline) =
        (Watch::new(task.session()?, Service::Kubelet), ProgressDeadline::new(&task.progress));
    let path = Node::path(task.host()?);
    loop {
        let node = await_registered(task, &mut kubelet, &mut deadline).await?;
        let Some(patch) = node.patch_for(marks) else { return Ok(()) };
        let response = task.context.api.send(Verb::MergePatch(patch), &path).await?;
        if response.status != 409 {
            return found(response, &path).map(drop);
        }
        deadline.wait("a controller is changing the node too").await?;
    }
}

/// Until the node is Ready and its kube-proxy runs. With no pod network it can only register.
pub async fn await_ready(task: &Task<'_>, stale_heartbeat: Option<&str>) -> Result<()> {
    let (session, settings) = (task.session()?, &task.context.cluster.settings);
    let mut kubelet = Watch::new(session.clone(), Service::Kubelet);
    let mut daemon = Watch::new(session.clone(), Service::Quorate);
    let mut deadline = ProgressDeadline::new(&task.progress);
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
        if let Err(stall) = deadline.wait(&state).await {
            return Err(if node.lacks_pod_network() { &daemon } else { &kubelet }.with_log(stall).await);
        }
    }
    if settings.kube_proxy == KubeProxy::None {
        return Ok(());
    }
    let query =
        format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-proxy&fieldSelector=spec.nodeName%3D{}", session.name());
    let mut proxy = Watch::new(session, Component::Container("kube-proxy".to_owned()));
    loop {
        let pods = task.context.api.list(&query).await?;
        if pods.iter().any(Pod::is_ready) {
            return Ok(());
        }
        proxy.check().await?;
        if let Err(stall) = deadline.wait(format!("kube-proxy: {}", pod_state(task, pods.first()).await?)).await {
            return Err(proxy.with_log(stall).await);
        }
    }
}

pub async fn await_dns(task: &Task<'_>) -> Result<()> {
    let (api, mut deadline) = (&task.context.api, ProgressDeadline::new(&task.progress));
    let mut restarts_at_first = None;
    while !api.get(DNS_DEPLOYMENT).await?.as_ref().is_some_and(Workload::is_available) {
        let pods = api.list(&format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-dns")).await?;
        let restarts = pods.iter().map(Pod::restarts).min();
        let first = *restarts_at_first.get_or_insert(restarts.unwrap_or(0));
        let waited = match restarts {
            Some(restarts) if restarts >= first + 2 => Err(anyhow!("CoreDNS keeps exiting")),
            _ => deadline.wait(format!("CoreDNS: {}", pod_state(task, pods.first()).await?)).await,
        };
        if let Err(error) = waited {
            let host = pods.first().and_then(Pod::node);
            return Err(match host.and_then(|host| task.context.fleet.get(&host).ok()) {
                Some(session) => Watch::new(session, Component::Container("coredns".to_owned())).with_log(error).await,
                None => error,
            });
        }
    }
    Ok(())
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
            task.context.api.list::<Event>(&query).await?.iter().find(|event| event.reason != "FailedScheduling")
        {
            return Ok(format!("{}: {}", event.reason, event.message));
        }
    }
    let runs = pod.containers().any(|container| container.state.running.is_some());
    Ok(pod.trouble().unwrap_or_else(|| if runs { "running, not ready yet" } else { "pending" }.to_owned()))
}
