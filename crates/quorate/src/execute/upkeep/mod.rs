//! The steps of upgrades, reboots, restores, defragmenting and the rotation of the CAs.

mod backups;
mod members;
mod reboot;
pub mod workloads;

use std::path::Path;

use anyhow::{Context, Result};
use quorate_model::base::{Arch, Program, Role, Service};
use quorate_model::cluster::NAME;
use quorate_model::observed::Cordon;
use quorate_model::rpc::upkeep::*;
use quorate_model::rpc::{ClearEtcd, Component, DeleteStoredBackups, Destination, Found, FoundWithAuthorities};
use quorate_planner::plan::{Placed, UpkeepStep};
use quorate_planner::render::change::FileChange;

use super::patience::{Patience, Watch};
use super::{Task, balancers, drain, endpoint, files, services};
use crate::output::progress::Verb;
use crate::remote::epoch;
use crate::remote::records::note_restore;

pub async fn perform(task: &Task<'_>, step: &UpkeepStep) -> Result<()> {
    let saved = |place: String| task.progress.wait(format!("saved {place}"));
    match step {
        UpkeepStep::BackUp(request) => saved(task.session()?.call((**request).clone()).await?),
        UpkeepStep::TryBackup => saved(task.session()?.call(BackUpOnSchedule).await?),
        UpkeepStep::SendPrograms { arch, programs } => {
            for (&program, path) in programs {
                send(task, *arch, program, Destination::Successor { path: path.clone() }).await?;
            }
        }
        UpkeepStep::Replace { service: Some(service), programs, files } => {
            replace(task, *service, programs, files).await?;
        }
        UpkeepStep::Replace { service: None, programs, .. } => {
            switch(task, programs, Switch::Uploaded, None).await?;
            switch(task, programs, Switch::Keep, None).await?;
        }
        UpkeepStep::AwaitKubelet(version) => workloads::await_kubelet(task, *version).await?,
        UpkeepStep::ConfirmUpgrade { nodes, version } => workloads::confirm(task, nodes, *version).await?,
        UpkeepStep::AwaitWorkloads(which) => workloads::await_rolled_out(task, *which).await?,
        UpkeepStep::RestartSystemPods => workloads::restart_all(task).await?,
        UpkeepStep::RepublishAuthorities => workloads::republish_authorities(task).await?,
        UpkeepStep::KeepNodes(kept) => workloads::keep_nodes(task, kept).await?,
        UpkeepStep::Uncordon(reason) => drain::uncordon(task, *reason).await?,
        UpkeepStep::MoveBackups { to } => backups::move_to(task, to).await?,
        UpkeepStep::DeleteBackups(backups) => task.session()?.call(DeleteStoredBackups(backups.clone())).await?,
        UpkeepStep::Reboot { command } => reboot::run(task, command.as_ref()).await?,
        UpkeepStep::Reclaim(how) => task.session()?.call(*how).await??,
        UpkeepStep::Defragment { is_full } => members::defragment(task, *is_full).await?,
        UpkeepStep::Refound { claim, founders, keys, restoring } => {
            let found = Found { claim: (**claim).clone(), founders: founders.clone() };
            task.session()?
                .call(FoundWithAuthorities { found, keys: keys.clone(), restoring: Some(restoring.clone()) })
                .await?;
        }
        UpkeepStep::StageSnapshot { snapshot, stage, tool } => {
            files::upload(task, Path::new(snapshot), "the snapshot", Destination::Restore(RestorePart::Snapshot))
                .await?;
            if let Some(arch) = tool {
                send(task, *arch, Program::Etcdutl, Destination::Restore(RestorePart::Tool)).await?;
            }
            task.progress.wait("unpacking the snapshot");
            task.session()?.call(stage.clone()).await?;
        }
        UpkeepStep::NoteRestore(restoring) => note_restore(task.context.fleet, restoring.as_ref()).await?,
        UpkeepStep::RaiseEpoch { members, fenced } => {
            epoch::raise(task.context.fleet, members, None, fenced.clone()).await?
        }
        UpkeepStep::TellEpoch(request) => task.session()?.call((**request).clone()).await?,
        UpkeepStep::Admit(addresses) => epoch::admit(task.context.fleet, addresses).await?,
        UpkeepStep::SetAside => task.session()?.call(ClearEtcd { keep_data: true }).await?,
        UpkeepStep::WithdrawPools => workloads::withdraw_pools(task).await?,
        UpkeepStep::Halt => task.session()?.call(HaltControlPlane).await?,
        UpkeepStep::SwapData => task.session()?.call(SwapInRestore).await?,
        UpkeepStep::Resume => task.session()?.call(ResumeControlPlane).await?,
        UpkeepStep::NoteRotation(journal) => task.session()?.call(WriteRotation(journal.as_deref().cloned())).await?,
        UpkeepStep::WriteAuthorities(request) => task.session()?.call(request.clone()).await?,
        UpkeepStep::RestartKubeVip => restart_kube_vip(task).await?,
    }
    Ok(())
}

async fn replace(task: &Task<'_>, service: Service, programs: &Placed, files: &[FileChange]) -> Result<()> {
    let (host, servers) = (task.host()?, || task.context.cluster.with_role(Role::ControlPlane));
    // A new kubelet may take the static pods for others, and kill them with no grace.
    if service == Service::Kubelet && servers().count() > 1 && servers().any(|server| server.name == *host) {
        balancers::make_way(task).await?;
        endpoint::hand_over(task).await?;
        task.session()?.call(HaltControlPlane).await?;
    }
    let replaced = services::restart_with(task, service, files, programs).await;
    if replaced.is_err() && service != Service::Etcd {
        // The node has its old programs back.
        drain::uncordon(task, Cordon::Drained).await.ok();
    }
    replaced?;
    switch(task, programs, Switch::Keep, None).await
}

async fn send(task: &Task<'_>, arch: Arch, program: Program, to: Destination) -> Result<()> {
    let local = task.context.programs.get(&(arch, program)).with_context(|| format!("{program} was not fetched"))?;
    files::upload(task, local, program.file_name(), to).await
}

pub async fn switch(task: &Task<'_>, programs: &Placed, to: Switch, stale: Option<Service>) -> Result<()> {
    if programs.is_empty() {
        return Ok(());
    } else if to == Switch::Previous {
        task.progress.report(Verb::Undo, "Put back the old programs");
    }
    Ok(task.session()?.call(SwitchPrograms { paths: programs.values().cloned().collect(), to, stale }).await?)
}

async fn restart_kube_vip(task: &Task<'_>) -> Result<()> {
    let (session, name) = (task.session()?, NAME.to_owned());
    let mut watch = Watch::new(session.clone(), Component::Container(name.clone()));
    let (old, mut patience) = (watch.check().await?.instance, Patience::new(&task.progress));
    session.call(EndContainer { name }).await?;
    while watch.check().await.map(|now| !now.running || now.instance == old)? {
        patience.wait("the kubelet has not started kube-vip again yet").await?;
    }
    Ok(())
}
