//! Steps that change over to new programs.

use anyhow::Result;
use quorate_model::base::{Role, Service};
use quorate_model::observed::Cordon;
use quorate_model::rpc::Executable;
use quorate_model::rpc::Tried;
use quorate_model::rpc::TryProgram;
use quorate_model::rpc::maintenance::*;
use quorate_planner::plan::ProgramPaths;
use quorate_planner::render::change::FileChange;

use super::{Task, balancers, drain, services};
use crate::output::progress::Verb;

pub async fn replace(
    task: &Task<'_>,
    service: Option<Service>,
    programs: &ProgramPaths,
    files: &[FileChange],
) -> Result<()> {
    let Some(service) = service else { return replace_unattended(task, programs).await };
    let (host, servers) = (task.host()?, || task.cluster.with_role(Role::ControlPlane));
    // A new kubelet may take the static pods for others, and kill them with no grace.
    if service == Service::Kubelet && servers().count() > 1 && servers().any(|server| server.name == *host) {
        balancers::make_way(task).await?;
        task.call(HaltControlPlane { is_everywhere: false }).await?;
    }
    let replaced = services::restart(task, service, files, programs).await;
    if replaced.is_err() && service != Service::Etcd {
        // The node has its old programs back.
        drain::uncordon(task, Cordon::Drained).await.ok();
    }
    replaced?;
    switch(task, programs, Switch::Keep, None).await
}

/// runc and the CNI plugins run only when a pod comes or goes, so each is started once to see that it can.
async fn replace_unattended(task: &Task<'_>, programs: &ProgramPaths) -> Result<()> {
    switch(task, programs, Switch::Uploaded, None).await?;
    for (program, path) in programs {
        let (executable, args) = (Executable::Installed(path.clone()), vec!["--version".to_owned()]);
        let why = match task.call(TryProgram { executable, args, env: [].into(), files: Vec::new() }).await {
            Ok(Tried { has_failed: false, .. }) => continue,
            Ok(Tried { log, .. }) => log.expose().lines().next().unwrap_or("it fails").to_owned(),
            // A sandbox that cannot be made, or entered, says nothing about the program.
            Err(_) => continue,
        };
        switch(task, programs, Switch::Previous, None).await?;
        drain::uncordon(task, Cordon::Drained).await.ok();
        anyhow::bail!("the new {program} does not start: {why}\n  the old programs are back");
    }
    switch(task, programs, Switch::Keep, None).await
}

pub async fn switch(task: &Task<'_>, programs: &ProgramPaths, to: Switch, stale: Option<Service>) -> Result<()> {
    if programs.is_empty() {
        return Ok(());
    } else if to == Switch::Previous {
        task.progress.report(Verb::Undo, "Put back the old programs");
    }
    task.call(SwitchPrograms { paths: programs.values().cloned().collect(), to, stale }).await
}
