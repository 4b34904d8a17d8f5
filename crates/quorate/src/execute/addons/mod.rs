//! Steps that run Helm. Each looks at the release afresh, since the plan may have been made with the API down.

mod wait;

use quorate_model::observed::releases::Drifted;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use quorate_model::base::{NodeName, Secret, list};
use quorate_model::cluster::addons::{READY_LABEL, Release};
use quorate_model::observed::{Revision, State};
use quorate_model::rpc::{HelmOutcome, UninstallRelease, Verb};
use quorate_planner::diagnose::rollout;
use quorate_planner::plan::{Loss, obstacle};
use quorate_planner::render::LOCAL_DNS_DAEMON_SET;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use self::wait::Waiter;
use super::Task;
use crate::artifacts::charts;
use crate::observe::losses::Preview;
use crate::observe::releases;
use crate::remote::api::found;

const RETRY_EVERY: Duration = Duration::from_secs(3);
pub async fn await_ready(task: &Task<'_>, release: &Release, nodes: &BTreeSet<NodeName>) -> Result<()> {
    let unsettled = match state(task, release).await? {
        State::Unsettled(revision) => Some(revision),
        State::Settled => None,
        State::Outdated { .. } => bail!("something else has changed the release {} meanwhile", release.name),
        _ => return Ok(()),
    };
    Waiter::of_release(task, release).await?.until_ready(nodes).await?;
    let Some(Revision { number, path, .. }) = unsettled else { return Ok(()) };
    task.api.patch(&path, json!({"metadata": {"labels": {READY_LABEL: number.to_string()}}})).await
}

pub async fn restore(task: &Task<'_>, objects: &[Drifted]) -> Result<()> {
    for Drifted { title, collection, name, wanted } in objects {
        let wanted: Value = serde_json::from_str(wanted.expose())?;
        let mut response = task.api.send(Verb::MergePatch(wanted.clone()), &format!("{collection}/{name}")).await?;
        if response.status == 404 {
            response = task.api.send(Verb::Create(wanted), collection).await?;
        }
        // Its message could quote a Secret.
        ensure!(
            response.status < 300,
            "the API does not take {title} back: {} ({})",
            response.body["reason"],
            response.status
        );
    }
    Ok(())
}

pub async fn await_dns_cache(task: &Task<'_>) -> Result<()> {
    Waiter::new(task, None, vec![LOCAL_DNS_DAEMON_SET.to_owned()]).until_ready(&[].into()).await
}

async fn state(task: &Task<'_>, release: &Release) -> Result<State> {
    let api = task.api;
    // This call outlasts a server's restart, which an observation does not.
    api.get::<Value>("/version").await?;
    let state = releases(api, std::slice::from_ref(release), &[]).await?.state(release);
    match obstacle(release, &state) {
        Some(finding) if finding.is_error() => bail!("{}\n  fix: {}", finding.message, finding.fix),
        Some(finding) => task.progress.wait(finding.message),
        None => {}
    }
    Ok(state)
}

pub async fn install(task: &Task<'_>, release: &Release) -> Result<()> {
    let mut failing_since = None;
    loop {
        let State::Outdated { pending, half_removed, next, .. } = state(task, release).await? else { return Ok(()) };
        if half_removed {
            // That loss was confirmed when the uninstall began.
            run_uninstall(task, release).await?;
            continue;
        }
        // This run holds the lock, so the Helm that made them is gone. The next one takes over their objects.
        for revision in &pending {
            task.api.delete(&revision.path).await?;
        }
        prepare_namespace(task, release).await?;
        let again = if pending.is_empty() { "" } else { " again, since an interrupted run left it pending" };
        task.progress.wait(format!("running Helm for {}{again}", release.name));
        let said = match preview(task, release).await {
            Ok(losses) => {
                refuse_unconfirmed(task, release, &losses)?;
                let HelmOutcome::Failed(said) = helm(task, release, next).await? else { return Ok(()) };
                said
            }
            // The chart may fail to render for a cause that passes.
            Err(error) => Secret::new(format!("{error:#}")),
        };
        let failed_for = failing_since.get_or_insert_with(Instant::now).elapsed();
        if rollout::retry_for(said.expose()).is_none_or(|seconds| failed_for.as_secs() >= seconds) {
            bail!("Helm cannot install {}: {}", release.name, release.quoted(said.expose()));
        }
        task.progress
            .wait(format!("trying again: {}", release.quoted(said.expose().lines().next().unwrap_or_default())));
        // A chart may wait for a webhook of its own, whose pod is stuck.
        Waiter::of_release(task, release).await?.look(&[].into()).await?;
        sleep(RETRY_EVERY).await;
    }
}

/// Helm waits for a chart's hooks in silence, so their pods are watched meanwhile.
async fn helm(task: &Task<'_>, release: &Release, revision: u64) -> Result<HelmOutcome> {
    let (cluster, artifacts) = (task.cluster, task.context.artifacts_directory.as_deref());
    let request = charts::request(cluster, task.host()?, artifacts, release, revision)?;
    let (session, mut waiter) = (task.session()?, Waiter::new(task, Some(release), Vec::new()));
    let earlier = waiter.hooks(&release.namespace).await?;
    tokio::select! {
        outcome = session.call(request) => Ok(outcome?),
        stuck = waiter.watch_hooks(&release.namespace, &earlier) => Err(stuck),
    }
}

async fn preview(task: &Task<'_>, release: &Release) -> Result<Vec<Loss>> {
    let super::Context { api, cluster, artifacts_directory, .. } = task.context;
    let preview = Preview { api, helm: task.session()?, cluster, artifacts: artifacts_directory.as_deref(), release };
    Ok(preview.run().await?.losses)
}

fn refuse_unconfirmed(task: &Task<'_>, release: &Release, losses: &[Loss]) -> Result<()> {
    let new: Vec<&Loss> = losses.iter().filter(|loss| !task.may_lose(&loss.id())).collect();
    ensure!(
        new.is_empty(),
        "{} is left as it is, since this would delete what the plan did not name: {}",
        release.name,
        list(new)
    );
    Ok(())
}

pub async fn uninstall(task: &Task<'_>, release: &Release) -> Result<()> {
    if !matches!(state(task, release).await?, State::Outdated { .. }) {
        return Ok(());
    }
    refuse_unconfirmed(task, release, &preview(task, release).await?)?;
    run_uninstall(task, release).await
}

async fn run_uninstall(task: &Task<'_>, release: &Release) -> Result<()> {
    task.progress.wait(format!("running Helm to uninstall {}", release.name));
    let request = UninstallRelease { name: release.name.clone(), namespace: release.namespace.clone() };
    match task.call(request).await? {
        HelmOutcome::Done => Ok(()),
        HelmOutcome::Failed(said) => {
            bail!("Helm cannot uninstall {}: {}", release.name, release.quoted(said.expose()))
        }
    }
}

async fn prepare_namespace(task: &Task<'_>, release: &Release) -> Result<()> {
    let (api, path) = (task.api, format!("/api/v1/namespaces/{}", release.namespace));
    if api.get::<Value>(&path).await?.is_none() {
        let response = api.send(Verb::Create(release.new_namespace()), "/api/v1/namespaces").await?;
        if response.status != 409 {
            found(response, &path)?;
        }
    }
    if release.privileged {
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}});
        api.patch(&path, labels).await?;
    }
    Ok(())
}
