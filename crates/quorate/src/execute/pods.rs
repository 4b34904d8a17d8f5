//! Steps on the control plane's static pods.

use std::time::Duration;

use anyhow::{Result, anyhow};
use quorate_core::file::{Service, StaticPod};
use quorate_core::names::Role;
use quorate_core::plan::FileChange;
use quorate_core::rpc::host::{CheckHealth, RemoveFiles, StopContainer};
use quorate_core::rpc::kube::ProbeControlPlane;

use super::patience::{Patience, Watch};
use super::{Task, files};
use crate::progress::Verb;

/// The kubelet waits up to five minutes before it tries a crashed container again.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(330);

/// Until the pod is ready, as another instance than `replaced`.
pub async fn await_ready(task: &Task<'_>, pod: StaticPod, replaced: Option<&str>) -> Result<()> {
    let session = task.session()?;
    let (mut container, mut kubelet) =
        (Watch::new(session.clone(), pod), Watch::new(session.clone(), Service::Kubelet));
    let mut patience = Patience::new(&task.progress);
    loop {
        let health = container.check().await?;
        let is_old = replaced.is_some() && health.instance.as_deref() == replaced;
        if !is_old && session.call(ProbeControlPlane { pod }).await? {
            return Ok(());
        }
        let state = match (is_old, health.running, &health.instance) {
            (true, true, _) => format!("the old {pod} is stopping"),
            (true, false, _) | (_, _, None) => format!("the kubelet has not started {pod} yet"),
            (false, true, _) => format!("{pod} runs, and is not ready yet"),
            (false, false, Some(_)) => {
                patience.allow(LONGEST_BACK_OFF);
                format!("{pod} has exited, and the kubelet will start it again")
            }
        };
        if !health.running {
            kubelet.check().await?;
        }
        if let Err(stall) = patience.wait(state).await {
            let culprit = if is_old || health.instance.is_none() { &kubelet } else { &container };
            return Err(culprit.with_log(stall).await);
        }
    }
}

pub async fn restart(task: &Task<'_>, pod: StaticPod, changes: &[FileChange]) -> Result<()> {
    let session = task.session()?;
    let instance = async || Ok::<_, anyhow::Error>(session.call(CheckHealth { component: pod.into() }).await?.instance);
    let was_ready = session.call(ProbeControlPlane { pod }).await?;
    if was_ready && pod == StaticPod::ApiServer && !task.may_disrupt {
        await_other_servers(task).await?;
    }
    let old = instance().await?;
    if changes.is_empty() {
        session.call(StopContainer { pod }).await?;
    }
    files::write(task, changes, None).await?;
    let Err(error) = await_ready(task, pod, old.as_deref()).await else { return Ok(()) };
    if changes.is_empty() || !was_ready || session.is_lost() {
        return Err(error);
    }
    task.progress.report(Verb::Undo, format!("Put back the manifest that {pod} ran with"));
    files::revert(task, changes, None).await?;
    Err(match await_ready(task, pod, None).await {
        Ok(()) => anyhow!("{error:#}\n  {pod} runs with its old manifest again"),
        Err(_) => anyhow!("{error:#}\n  {pod} does not run with its old manifest either"),
    })
}

/// Until another API server is ready, if any other control plane answers at all.
async fn await_other_servers(task: &Task<'_>) -> Result<()> {
    let (host, mut patience) = (task.host()?, Patience::new(&task.progress));
    loop {
        let others = task.context.cluster.with_role(Role::ControlPlane).filter(|other| other.name != *host);
        let others: Vec<_> = others.filter_map(|other| task.context.fleet.get(&other.name).ok()).collect();
        let probes = others.iter().map(|other| other.call(ProbeControlPlane { pod: StaticPod::ApiServer }));
        if others.is_empty() || futures::future::join_all(probes).await.iter().any(|ready| matches!(ready, Ok(true))) {
            return Ok(());
        }
        patience.wait(format!("no other API server is ready, so the one on {host} stays up")).await?;
    }
}

/// Takes the manifests away, so that the kubelet ends the pods gracefully, and waits for the API server to go.
pub async fn stop(task: &Task<'_>) -> Result<()> {
    let session = task.session()?;
    session.call(RemoveFiles { paths: StaticPod::ALL.map(StaticPod::manifest_path).into() }).await?;
    // Also where the kubelet is down.
    session.call(StopContainer { pod: StaticPod::ApiServer }).await?;
    let mut patience = Patience::new(&task.progress);
    while session.call(CheckHealth { component: StaticPod::ApiServer.into() }).await?.running {
        patience.wait("the API server is finishing its requests").await?;
    }
    Ok(())
}
