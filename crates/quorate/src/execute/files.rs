//! Steps that put files, programs and images on a host.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use quorate_model::base::{Arch, File, ImageArchive, Program, Service};
use quorate_model::rpc::{Destination, PrepareKernel, PullImage, RemoveFiles, WriteFiles};
use quorate_planner::plan::ProgramPaths;
use quorate_planner::render::change::FileChange;

use super::Task;

pub async fn write(task: &Task<'_>, changes: &[FileChange], stale: Option<Service>) -> Result<()> {
    put(task, changes.iter().map(|change| change.after.clone()).collect(), stale).await
}

/// Puts back what `changes` replaced, and takes away the user's files that they added.
pub async fn revert(task: &Task<'_>, changes: &[FileChange], stale: Option<Service>) -> Result<()> {
    put(task, changes.iter().filter_map(|change| change.before.clone()).collect(), stale).await?;
    let added = changes.iter().filter(|change| change.before.is_none() && change.after.is_private());
    let paths: Vec<String> = added.map(|change| change.after.path.clone()).collect();
    if !paths.is_empty() {
        task.call(RemoveFiles { paths, stale: None }).await?;
    }
    Ok(())
}

pub async fn put(task: &Task<'_>, files: Vec<File>, stale: Option<Service>) -> Result<()> {
    if !files.is_empty() {
        task.call(WriteFiles { files, stale }).await?;
    }
    Ok(())
}

/// The running kernel first: the files, once there, say that this step is done.
pub async fn prepare_kernel(task: &Task<'_>, changes: &[FileChange], kernel: &PrepareKernel) -> Result<()> {
    task.call(kernel.clone()).await?;
    write(task, changes, None).await
}

pub async fn install(task: &Task<'_>, arch: Arch, programs: &BTreeSet<Program>) -> Result<()> {
    for &program in programs {
        send(task, arch, program, Destination::Program { path: program.host_path() }).await?;
    }
    Ok(())
}

pub async fn send_all(task: &Task<'_>, arch: Arch, programs: &ProgramPaths) -> Result<()> {
    for (&program, path) in programs {
        send(task, arch, program, Destination::Successor { path: path.clone() }).await?;
    }
    Ok(())
}

pub async fn send(task: &Task<'_>, arch: Arch, program: Program, to: Destination) -> Result<()> {
    let local = task.context.programs.get(&(arch, program)).with_context(|| format!("{program} was not fetched"))?;
    upload(task, local, program.file_name(), to).await
}

pub async fn load_images(task: &Task<'_>, arch: Arch, archives: &[ImageArchive], pulls: &[String]) -> Result<()> {
    for archive in archives {
        let directory = task.context.artifacts_directory.as_ref().context("there is no artifacts directory")?;
        let local = crate::artifacts::directory::images(directory, arch).join(&archive.file_name);
        upload(task, &local, &archive.file_name, Destination::Image { references: archive.references.clone() }).await?;
    }
    for reference in pulls {
        task.progress.wait(format!("pulling {reference}"));
        let pulled = task.call(PullImage { reference: reference.clone() }).await;
        pulled.with_context(|| {
            format!(
                "cannot pull {reference}; let the host reach the registry, or put the image in the artifacts directory"
            )
        })?;
    }
    Ok(())
}

pub async fn upload(task: &Task<'_>, local: &Path, name: &str, to: Destination) -> Result<()> {
    let progress = &task.progress;
    let show = |sent: u64, total: u64| {
        progress.wait(format!("sending {name}, {} of {} MB", sent / 1_000_000, total / 1_000_000))
    };
    task.session()?.upload(local, to, show).await.with_context(|| format!("cannot send {}", local.display()))
}
