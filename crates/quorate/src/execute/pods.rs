//! Steps on the control plane's static pods.

use std::time::Duration;

use anyhow::Result;
use quorate_model::base::{File, KUBELET_DIR, Role, Service, StaticPod};
use quorate_model::rpc::{
    CheckHealth, Health, Inspect, KubeRequest, MarkPod, ProbeControlPlane, RemoveFiles, ReviveApi, StopContainer,
    WriteFiles, kube,
};
use quorate_planner::render::change::FileChange;
use quorate_planner::render::edit;
use tokio::time::Instant;

use super::deadline::Watch;
use super::{Task, balancers, files};
use crate::execute::deadline::extended;
use crate::output::progress::Verb;
use crate::ssh::Session;

/// The kubelet waits up to five minutes before it tries a crashed container again.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(330);
/// Longer than the kubelet's first two delays.
const HELD_BACK: Duration = Duration::from_secs(25);
/// Several rounds of the kubelet's housekeeping.
const CLEARED_WITHIN: Duration = Duration::from_secs(8);

/// Until the pod is ready, as another instance than `replaced`.
pub async fn await_ready(task: &Task<'_>, pod: StaticPod, replaced: Option<&str>) -> Result<()> {
    let session = task.session()?;
    let (mut container, mut kubelet) =
        (Watch::new(session.clone(), pod), Watch::new(session.clone(), Service::Kubelet));
    let (mut deadline, mut last_ran, mut has_run) = (task.deadline(), Instant::now(), false);
    loop {
        let health = container.check().await?;
        let is_old = replaced.is_some() && health.instance.as_deref() == replaced;
        has_run |= health.running && !is_old;
        // To the kubelet each stop is a crash, and doubles its delay. A new kubelet has none.
        if health.running || !is_old {
            last_ran = Instant::now();
        } else if last_ran.elapsed() > HELD_BACK {
            session.call(ReviveApi::StartPods).await?;
            (kubelet, last_ran) = (Watch::new(session.clone(), Service::Kubelet), Instant::now());
        }
        if !is_old && session.call(ProbeControlPlane { pod }).await? {
            return Ok(());
        }
        let state = match (is_old, health.running, &health.instance) {
            (true, true, _) => format!("the old {pod} is stopping"),
            (true, false, _) | (_, _, None) => format!("the kubelet has not started {pod} yet"),
            (false, true, _) => format!("{pod} runs, and is not ready yet{}", failing_checks(&session, pod).await),
            // A container has its log a moment before its process.
            (false, false, Some(_)) if !has_run && health.restarts == 0 => format!("the kubelet is starting {pod}"),
            (false, false, Some(_)) => {
                deadline.allow(LONGEST_BACK_OFF);
                format!("{pod} has exited, and the kubelet will start it again")
            }
        };
        if !health.running {
            kubelet.check().await?;
        }
        let culprit = if is_old || health.instance.is_none() { &kubelet } else { &container };
        deadline.wait_on(culprit, state).await?;
    }
}

/// On a slow host an API server takes minutes, and only its checks show that it gets on.
async fn failing_checks(session: &Session, pod: StaticPod) -> String {
    if pod != StaticPod::ApiServer {
        return String::new();
    }
    let answer = session.call(KubeRequest { verb: kube::Verb::Get, path: "/readyz".to_owned() }).await;
    let report = answer.map(|answer| answer.body).unwrap_or_default();
    let lines = report.as_str().unwrap_or_default().lines();
    let failing: Vec<&str> = lines.filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    if failing.is_empty() { String::new() } else { format!(": {}", failing.join(", ").replace("poststarthook/", "")) }
}

pub async fn restart(task: &Task<'_>, pod: StaticPod, changes: &[FileChange]) -> Result<()> {
    let session = task.session()?;
    let was_ready = session.call(ProbeControlPlane { pod }).await?;
    // An API server is not ready for a moment after its etcd has restarted, and the other two are down after it has.
    let did_work = was_ready || pod != StaticPod::ApiServer || health(task, pod).await?.running;
    if was_ready && pod == StaticPod::ApiServer && !task.may_stop_api() {
        // The server then leaves the balancers by itself: it fails `/readyz` for its shutdown delay, and still serves.
        balancers::make_way(task).await?;
    }
    let (manifest, others): (Vec<FileChange>, Vec<FileChange>) =
        changes.iter().cloned().partition(|change| change.after.path == pod.manifest_path());
    // Until it is ready again, so that the next run restarts it if this one is killed.
    session.call(MarkPod { pod, stale: true }).await?;
    files::write(task, &others, None).await?;
    let Err(error) = replace(task, pod, manifest.first().map(|change| &change.after)).await else { return Ok(()) };
    if changes.is_empty() || !did_work || session.is_lost() {
        return Err(error);
    }
    task.progress.report(Verb::Undo, format!("Put back the files that {pod} ran with"));
    session.call(MarkPod { pod, stale: true }).await?;
    files::revert(task, &others, None).await?;
    let reverted = replace(task, pod, manifest.first().and_then(|change| change.before.as_ref())).await;
    let what = if others.is_empty() { "manifest" } else { "files" };
    Err(match reverted {
        Ok(()) => extended(error, format!("\n  {pod} runs with its old {what} again")),
        Err(_) => extended(error, format!("\n  {pod} does not run with its old {what} either")),
    })
}

async fn health(task: &Task<'_>, pod: StaticPod) -> Result<Health> {
    task.call(CheckHealth { component: pod.into() }).await
}

/// Ends the pod, and waits for its successor: one of `manifest`, or else of the same.
async fn replace(task: &Task<'_>, pod: StaticPod, manifest: Option<&File>) -> Result<()> {
    let (session, mut old) = (task.session()?, health(task, pod).await?.instance);
    let write = |file: File| session.call(WriteFiles { files: vec![file], stale: None });
    if let Some(manifest) = manifest {
        // A pod that finds its predecessor still there is put off for 10 to 15 s. So its twin takes that wait.
        if let Some(instance) = old.clone() {
            write(edit::twin(manifest)).await?;
            old = await_gone(task, pod, instance).await?;
        }
        write(manifest.clone()).await?;
    } else {
        session.call(StopContainer { pod }).await?;
    }
    await_ready(task, pod, old.as_deref()).await?;
    Ok(session.call(MarkPod { pod, stale: false }).await?)
}

/// Until the kubelet has cleared the pod away, or will evidently not say so. Gives the newest instance by then.
async fn await_gone(task: &Task<'_>, pod: StaticPod, instance: String) -> Result<Option<String>> {
    let uid = instance.split('/').next().unwrap_or_default();
    let (folder, mut deadline) = (format!("{KUBELET_DIR}/pods/{uid}"), task.deadline());
    let mut last_ran = Instant::now();
    loop {
        let seen = task.call(Inspect { look_for: vec![folder.clone()], ..Inspect::default() }).await?;
        let now = health(task, pod).await?;
        if now.running {
            last_ran = Instant::now();
        }
        let is_other = now.instance.as_ref().is_some_and(|newest| !newest.starts_with(uid));
        if seen.present.is_empty()
            || is_other
            || last_ran.elapsed() > CLEARED_WITHIN
            || deadline.wait(format!("the old {pod} is stopping")).await.is_err()
        {
            return Ok(now.instance);
        }
    }
}

/// Does `work` on the host's etcd while its API server, which has no other member, is out of service.
pub async fn without_api_server(task: &Task<'_>, work: impl Future<Output = Result<()>>) -> Result<()> {
    const POD: StaticPod = StaticPod::ApiServer;
    let session = task.session()?;
    let is_server = task.cluster.hosts.get(task.host()?).is_some_and(|host| host.has(Role::ControlPlane));
    if !is_server
        || task.may_stop_api()
        || !session.call(ProbeControlPlane { pod: POD }).await?
        || !balancers::other_servers(task).await.iter().any(|(_, is_ready)| *is_ready)
    {
        return work.await;
    }
    balancers::make_way(task).await?;
    let (old, mut deadline) = (health(task, POD).await?.instance, task.deadline());
    session.call(StopContainer { pod: POD }).await?;
    while health(task, POD).await.map(|now| now.running && now.instance == old)? {
        deadline.wait("the API server is finishing its requests").await?;
    }
    // The kubelet starts it again at once, and it waits for etcd.
    work.await?;
    await_ready(task, POD, old.as_deref()).await
}

/// Takes the manifests away, so that the kubelet ends the pods gracefully, and waits for the API server to go.
pub async fn stop(task: &Task<'_>) -> Result<()> {
    let session = task.session()?;
    super::endpoint::hand_over(task, task.host()?).await;
    session.call(RemoveFiles { paths: StaticPod::ALL.map(StaticPod::manifest_path).into(), stale: None }).await?;
    // Also where the kubelet is down.
    session.call(StopContainer { pod: StaticPod::ApiServer }).await?;
    await_api_server_gone(task).await
}

pub async fn await_api_server_gone(task: &Task<'_>) -> Result<()> {
    let mut deadline = task.deadline();
    while health(task, StaticPod::ApiServer).await?.running {
        deadline.wait("the API server is finishing its requests").await?;
    }
    Ok(())
}
