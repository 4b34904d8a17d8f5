//! Steps that go through the API: objects, Nodes and cluster DNS.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail};
use quorate_model::base::json::condition;
use quorate_model::base::{Role, Service};
use quorate_model::observed::{DNS_DEPLOYMENT, Marks, Node, is_available};
use quorate_model::rpc::{Component, Verb};
use quorate_model::spec::{KubeProxy, Plugin};
use quorate_planner::render;
use quorate_planner::render::Group;
use serde_json::Value;

use super::Task;
use super::patience::{Patience, Watch};
use crate::remote::api::{explain, found};

const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";

pub async fn apply_objects(task: &Task<'_>, group: Group, paths: &BTreeSet<String>) -> Result<()> {
    let context = task.context;
    let holders = context.cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let ca_pem = crate::observe::cluster_ca(context.fleet, holders).await.context("no control plane has the CA")?;
    let mut patience = Patience::new(&task.progress);
    for object in
        render::objects(context.cluster, group, &ca_pem).into_iter().filter(|object| paths.contains(&object.path))
    {
        let live = if object.operators_field().is_some() { context.api.get(&object.path).await? } else { None };
        loop {
            let response = context.api.send(Verb::Apply(object.body_over(live.as_ref())), &object.path).await?;
            match response.status {
                200..300 => break,
                // A new API server makes its namespaces and service range a moment after it is ready.
                404 | 409 | 429 => patience.wait(format!("{}: {}", object.path, explain(&response))).await?,
                _ => bail!("the API refused {}: {}", object.path, explain(&response)),
            }
        }
    }
    Ok(())
}

async fn await_registered(task: &Task<'_>, kubelet: &mut Watch, patience: &mut Patience<'_>) -> Result<Node> {
    loop {
        if let Some(node) = task.context.api.node(task.host()?).await? {
            return Ok(node);
        }
        kubelet.check().await?;
        if let Err(stall) = patience.wait("the kubelet has not registered yet").await {
            return Err(kubelet.with_log(stall).await);
        }
    }
}

pub async fn mark(task: &Task<'_>, marks: &Marks) -> Result<()> {
    let (mut kubelet, mut patience) = (Watch::new(task.session()?, Service::Kubelet), Patience::new(&task.progress));
    let path = Node::path(task.host()?);
    loop {
        let node = await_registered(task, &mut kubelet, &mut patience).await?;
        let Some(patch) = node.patch_for(marks) else { return Ok(()) };
        let response = task.context.api.send(Verb::MergePatch(patch), &path).await?;
        if response.status != 409 {
            return found(response, &path).map(drop);
        }
        patience.wait("a controller is changing the node too").await?;
    }
}

/// Until the node is Ready and its kube-proxy runs. With no pod network it can only register.
pub async fn await_ready(task: &Task<'_>, stale_heartbeat: Option<&str>) -> Result<()> {
    let (session, settings) = (task.session()?, &task.context.cluster.settings);
    let mut kubelet = Watch::new(session.clone(), Service::Kubelet);
    let mut daemon = Watch::new(session.clone(), Service::Quorate);
    let mut patience = Patience::new(&task.progress);
    loop {
        let node = await_registered(task, &mut kubelet, &mut patience).await?;
        let state = if stale_heartbeat.is_some() && node.heartbeat() == stale_heartbeat {
            "the kubelet has not reported yet".to_owned()
        } else if node.is_ready() || settings.plugin == Plugin::None {
            break;
        } else {
            format!("not Ready: {}", node.why_not_ready())
        };
        kubelet.check().await?;
        daemon.check().await?;
        if let Err(stall) = patience.wait(&state).await {
            return Err(if state.contains("cni plugin") { &daemon } else { &kubelet }.with_log(stall).await);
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
        if pods.iter().any(|pod| condition(pod, "Ready")["status"] == "True") {
            return Ok(());
        }
        proxy.check().await?;
        if let Err(stall) = patience.wait(format!("kube-proxy: {}", pod_state(task, pods.first()).await?)).await {
            return Err(proxy.with_log(stall).await);
        }
    }
}

pub async fn await_dns(task: &Task<'_>) -> Result<()> {
    let (api, mut patience) = (&task.context.api, Patience::new(&task.progress));
    let mut restarts_at_first = None;
    while !api.get(DNS_DEPLOYMENT).await?.as_ref().is_some_and(is_available) {
        let pods = api.list(&format!("{SYSTEM_PODS}?labelSelector=k8s-app%3Dkube-dns")).await?;
        let restarts =
            pods.iter().map(|pod| pod["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap_or(0)).min();
        let first = *restarts_at_first.get_or_insert(restarts.unwrap_or(0));
        let waited = match restarts {
            Some(restarts) if restarts >= first + 2 => Err(anyhow!("CoreDNS keeps exiting")),
            _ => patience.wait(format!("CoreDNS: {}", pod_state(task, pods.first()).await?)).await,
        };
        if let Err(error) = waited {
            let host = pods.first().and_then(|pod| pod["spec"]["nodeName"].as_str()?.parse().ok());
            return Err(match host.and_then(|host| task.context.fleet.get(&host).ok()) {
                Some(session) => Watch::new(session, Component::Container("coredns".to_owned())).with_log(error).await,
                None => error,
            });
        }
    }
    Ok(())
}

/// What keeps a pod from being ready, in its own words.
async fn pod_state(task: &Task<'_>, pod: Option<&Value>) -> Result<String> {
    let Some(pod) = pod else { return Ok("no pod yet".to_owned()) };
    let state = &pod["status"]["containerStatuses"][0]["state"];
    let unscheduled = Some(condition(pod, "PodScheduled")).filter(|scheduled| scheduled["status"] == "False");
    // Why a pod cannot be created shows only in its events.
    let mut warnings = Vec::new();
    if let (Some(uid), true) = (pod["metadata"]["uid"].as_str(), state["waiting"]["reason"] == "ContainerCreating") {
        let query =
            format!("/api/v1/namespaces/kube-system/events?fieldSelector=type%3DWarning,involvedObject.uid%3D{uid}");
        warnings = task.context.api.list(&query).await?;
        warnings.retain(|event| event["reason"] != "FailedScheduling");
    }
    Ok(match warnings.first().or(unscheduled).or(state.get("waiting")).or(state.get("terminated")) {
        Some(why) => {
            ["reason", "message"].iter().filter_map(|field| why[field].as_str()).collect::<Vec<_>>().join(": ")
        }
        None if state.get("running").is_some() => "running, not ready yet".to_owned(),
        None => "pending".to_owned(),
    })
}
