//! Steps on a cluster that another tool made.

use anyhow::{Context, Result};
use quorate_model::base::{Service, StaticPod};
use quorate_model::rpc::{PointKubelet, ReadInherited, StopContainer, StopService, TryServer, Verb, WriteInherited};
use quorate_planner::render::adopted::inherit::Inheritance;
use quorate_planner::render::adopted::objects::{KUBE_PROXY, Patch};

use super::deadline::Watch;
use super::workloads::unfinished;
use super::{Task, services};
use crate::execute::deadline::extended;
use crate::output::progress;
use crate::remote::api::found;

/// The files pass through this process's memory only.
pub async fn inherit(task: &Task<'_>, Inheritance { from, files }: &Inheritance) -> Result<()> {
    let read = task.fleet.call(from, ReadInherited { paths: files.keys().cloned().collect() }).await?;
    let files = read.into_iter().filter_map(|(path, file)| Some((files.get(&path)?.clone(), file))).collect();
    task.call(WriteInherited { files }).await
}

pub async fn await_server(task: &Task<'_>, server: &str) -> Result<()> {
    let mut deadline = task.deadline();
    while let Some(why) = task.call(TryServer { server: server.to_owned() }).await? {
        deadline.wait(format!("{server} does not serve the cluster: {why}")).await?;
    }
    Ok(())
}

pub async fn point_kubelet(task: &Task<'_>, kubeconfig: &str, server: &str) -> Result<()> {
    await_server(task, server).await?;
    let point =
        async |server: &str| task.call(PointKubelet { path: kubeconfig.to_owned(), server: server.to_owned() }).await;
    let former = point(server).await?;
    let Err(error) = restart_and_hear(task).await else { return Ok(()) };
    task.progress.report(progress::Verb::Undo, format!("Point the kubelet at {former} again"));
    point(&former).await?;
    services::restart(task, Service::Kubelet, &[], &[].into()).await?;
    Err(extended(error, format!("\n  the kubelet uses {former} again")))
}

/// Only the new process can renew the node's lease once the restart is over.
async fn restart_and_hear(task: &Task<'_>) -> Result<()> {
    services::restart(task, Service::Kubelet, &[], &[].into()).await?;
    let renewed = async || task.api.last_heard(task.host()?).await;
    let (mut kubelet, mut deadline) = (Watch::new(task.session()?, Service::Kubelet), task.deadline());
    let before = renewed().await?;
    while renewed().await? == before {
        deadline.check_and_wait(&mut kubelet, "the kubelet has not reported yet").await?;
    }
    Ok(())
}

pub async fn patch(task: &Task<'_>, Patch { path, body, is_awaited, .. }: &Patch) -> Result<()> {
    let api = task.api;
    found(api.send(Verb::MergePatch(body.clone()), path).await?, path)?.with_context(|| format!("{path} is gone"))?;
    let mut deadline = task.deadline();
    while *is_awaited
        && *path == KUBE_PROXY
        && let Some(state) = deadline.watch_one(api, path).await?.as_ref().and_then(unfinished)
    {
        deadline.wait(state).await.context("see `quorate logs HOST kube-proxy`")?;
    }
    Ok(())
}

pub async fn retire(task: &Task<'_>) -> Result<()> {
    let session = task.session()?;
    session.call(StopService { service: Service::Kubelet }).await?;
    for pod in StaticPod::ALL {
        session.call(StopContainer { pod }).await?;
    }
    super::pods::await_api_server_gone(task).await
}
