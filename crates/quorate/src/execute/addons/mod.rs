//! Steps that run Helm. Each looks at the release afresh, since the plan may have been made with the API down.

mod wait;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use quorate_core::addons::{READY_LABEL, Release, Revision, State, rollout};
use quorate_core::plan::{AddonAction, obstacle};
use quorate_core::render::LOCAL_DNS_DAEMON_SET;
use quorate_core::rpc::helm::{Chart, HelmOutcome, InstallRelease, UninstallRelease};
use quorate_core::rpc::kube::Verb;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::wait::Waiter;
use super::Task;
use crate::api::found;
use crate::artifacts::charts;
use crate::observe::releases;

const RETRY_EVERY: Duration = Duration::from_secs(3);
/// Of Helm's error. One about a large object may quote all of it.
const MOST_QUOTED: usize = 1500;

pub async fn perform(task: &Task<'_>, action: &AddonAction) -> Result<()> {
    match action {
        AddonAction::Install { release, .. } => install(task, release).await,
        AddonAction::Uninstall(release) => match state(task, release).await? {
            State::Outdated { .. } => uninstall(task, release).await,
            _ => Ok(()),
        },
        AddonAction::Await { release, nodes } => {
            let unsettled = match state(task, release).await? {
                State::Unsettled(revision) => Some(revision),
                State::Settled => None,
                State::Outdated { .. } => bail!("something else has changed the release {} meanwhile", release.name),
                _ => return Ok(()),
            };
            Waiter::of_release(task, release).await?.until_ready(nodes).await?;
            match unsettled {
                Some(revision) => mark_ready(task, &revision).await,
                None => Ok(()),
            }
        }
        AddonAction::AwaitDnsCache => {
            Waiter::new(task, None, vec![LOCAL_DNS_DAEMON_SET.to_owned()]).until_ready(&[].into()).await
        }
    }
}

async fn state(task: &Task<'_>, release: &Release) -> Result<State> {
    let api = &task.context.api;
    // This call outlasts a server's restart, which an observation does not.
    api.get("/version").await?;
    let state = releases(api, std::slice::from_ref(release), &[]).await?.state(release);
    match obstacle(release, &state) {
        Some(finding) if finding.is_error() => bail!("{}\n  fix: {}", finding.message, finding.fix),
        Some(finding) => task.progress.wait(finding.message),
        None => {}
    }
    Ok(state)
}

async fn install(task: &Task<'_>, release: &Release) -> Result<()> {
    let chart = release.chart.as_ref().context("the release has no chart")?;
    let chart = charts::for_helm(task.context.artifacts_directory.as_deref(), chart).map_err(|why| anyhow!(why))?;
    let mut failing_since = None;
    loop {
        let State::Outdated { pending, half_removed, next, .. } = state(task, release).await? else { return Ok(()) };
        if half_removed {
            uninstall(task, release).await?;
            continue;
        }
        // This run holds the lock, so the Helm that made them is gone. The next one takes over their objects.
        for revision in &pending {
            found(task.context.api.send(Verb::Delete, &revision.path).await?, &revision.path)?;
        }
        prepare_namespace(task, release).await?;
        let again = if pending.is_empty() { "" } else { " again, since an interrupted run left it pending" };
        task.progress.wait(format!("running Helm for {}{again}", release.name));
        let HelmOutcome::Failed(said) = helm(task, release, release.request(chart.clone(), next)).await? else {
            return Ok(());
        };
        let failed_for = failing_since.get_or_insert_with(Instant::now).elapsed();
        if rollout::retry_for(said.expose()).is_none_or(|seconds| failed_for.as_secs() >= seconds) {
            bail!("Helm cannot install {}: {}", release.name, quoted(release, said.expose()));
        }
        task.progress
            .wait(format!("trying again: {}", quoted(release, said.expose().lines().next().unwrap_or_default())));
        // A chart may wait for a webhook of its own, whose pod is stuck.
        Waiter::of_release(task, release).await?.look(&[].into()).await?;
        sleep(RETRY_EVERY).await;
    }
}

/// Helm waits for a chart's hooks in silence, so their pods are watched meanwhile.
async fn helm(task: &Task<'_>, release: &Release, mut request: InstallRelease) -> Result<HelmOutcome> {
    let cluster = task.context.cluster;
    let proxy = cluster.hosts.get(task.host()?).and_then(|host| cluster.settings.proxy_variables(host));
    request.env.extend(proxy.into_iter().flat_map(|proxy| proxy.pairs()));
    if let Chart::Published(chart) = &request.chart {
        request.server = cluster.settings.images.server_for_chart(chart);
    }
    let (session, mut waiter) = (task.session()?, Waiter::new(task, Some(release), Vec::new()));
    let earlier = waiter.hooks(&release.namespace).await?;
    tokio::select! {
        outcome = session.call(request) => Ok(outcome?),
        stuck = waiter.watch_hooks(&release.namespace, &earlier) => Err(stuck),
    }
}

async fn uninstall(task: &Task<'_>, release: &Release) -> Result<()> {
    task.progress.wait(format!("running Helm to uninstall {}", release.name));
    let request = UninstallRelease { name: release.name.clone(), namespace: release.namespace.clone() };
    match task.session()?.call(request).await? {
        HelmOutcome::Done => Ok(()),
        HelmOutcome::Failed(said) => {
            bail!("Helm cannot uninstall {}: {}", release.name, quoted(release, said.expose()))
        }
    }
}

fn quoted(release: &Release, said: &str) -> String {
    release.without_secrets(said).chars().take(MOST_QUOTED).collect::<String>().replace('\n', "\n  ")
}

async fn prepare_namespace(task: &Task<'_>, release: &Release) -> Result<()> {
    let (api, path) = (&task.context.api, format!("/api/v1/namespaces/{}", release.namespace));
    if api.get(&path).await?.is_none() {
        let response = api.send(Verb::Create(release.new_namespace()), "/api/v1/namespaces").await?;
        if response.status != 409 {
            found(response, &path)?;
        }
    }
    if release.privileged {
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}});
        found(api.send(Verb::MergePatch(labels), &path).await?, &path)?;
    }
    Ok(())
}

async fn mark_ready(task: &Task<'_>, revision: &Revision) -> Result<()> {
    let labels = json!({"metadata": {"labels": {READY_LABEL: revision.number.to_string()}}});
    found(task.context.api.send(Verb::MergePatch(labels), &revision.path).await?, &revision.path).map(drop)
}
