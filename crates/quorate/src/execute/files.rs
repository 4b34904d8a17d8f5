//! Steps that put files, programs and images on a host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use quorate_model::base::{Arch, File, ImageArchive, Program, Service};
use quorate_model::rpc::{Destination, PrepareKernel, PullImage, RemoveFiles, UnpackArtifact, WriteFiles};
use quorate_planner::plan::ProgramPaths;
use quorate_planner::render::change::FileChange;

use super::Task;
use crate::output::progress::Progress;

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
    let to = |program: &Program| (*program, Destination::Program { path: program.host_path() });
    send(task, arch, programs.iter().map(to)).await
}

pub async fn send_all(task: &Task<'_>, arch: Arch, programs: &ProgramPaths) -> Result<()> {
    send(task, arch, programs.iter().map(|(program, path)| (*program, Destination::Successor { path: path.clone() })))
        .await
}

pub async fn send(
    task: &Task<'_>,
    arch: Arch,
    programs: impl IntoIterator<Item = (Program, Destination)>,
) -> Result<()> {
    let artifact = |(program, to): (Program, _)| {
        let local =
            task.context.programs.get(&(arch, program)).with_context(|| format!("{program} was not fetched"))?;
        Ok((local.clone(), program.file_name().to_owned(), to))
    };
    deliver(task, programs.into_iter().map(artifact).collect::<Result<_>>()?).await
}

/// Each has its file here, its name and its place. They travel together, and are unpacked in turn.
async fn deliver(task: &Task<'_>, artifacts: Vec<(PathBuf, String, Destination)>) -> Result<()> {
    let (session, unpacking) = (task.session()?, tokio::sync::Mutex::new(()));
    let one = async |(local, name, to): (PathBuf, String, Destination)| {
        let work = async {
            let artifact = task.context.relay.bring(&session, &local, &name, sending(&task.progress, &name)).await?;
            let _turn = unpacking.lock().await;
            task.progress.wait(format!("unpacking {name}"));
            task.call(UnpackArtifact { artifact, to }).await
        };
        work.await.with_context(|| format!("cannot send {}", local.display()))
    };
    try_join_all(artifacts.into_iter().map(one)).await.map(drop)
}

pub async fn load_images(task: &Task<'_>, arch: Arch, archives: &[ImageArchive], pulls: &[String]) -> Result<()> {
    let artifact = |archive: &ImageArchive| {
        let directory = task.context.artifacts_directory.as_ref().context("there is no artifacts directory")?;
        let image = archive.references.first().and_then(|first| first.rsplit('/').next()?.split([':', '@']).next());
        let local = crate::artifacts::directory::images(directory, arch).join(&archive.file_name);
        Ok((
            local,
            format!("{}.tar", image.unwrap_or_default()),
            Destination::Image { references: archive.references.clone() },
        ))
    };
    deliver(task, archives.iter().map(artifact).collect::<Result<_>>()?).await?;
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

/// Straight from here, for what only one host may see.
pub async fn upload(task: &Task<'_>, local: &Path, name: &str, to: Destination) -> Result<()> {
    let sent = task.session()?.upload(local, to, sending(&task.progress, name)).await;
    sent.with_context(|| format!("cannot send {}", local.display()))
}

fn sending(progress: &Progress, name: &str) -> impl Fn(u64, u64) {
    move |sent, total| progress.wait(format!("sending {name}, {} of {} MB", sent / 1_000_000, total / 1_000_000))
}
