//! Steps that bring backups to hosts.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{Arch, NodeName, Program};
use quorate_model::rpc::{
    DeleteStoredBackups, Destination, ListStoredBackups, ReadStoredBackup, RestorePart, StageRestore, WriteStoredBackup,
};

use crate::execute::Task;

/// Takes the backups off a host that leaves, through this machine's memory. Each is deleted once its copy is on the disk, whole.
pub async fn move_to(task: &Task<'_>, to: &NodeName) -> Result<()> {
    let (source, target) = (task.session()?, task.fleet.get(to)?);
    for (path, bytes) in source.call(ListStoredBackups).await?.backups {
        let name = path.rsplit('/').next().context("a backup has no name")?;
        task.progress.wait(format!("moving {name}"));
        let (mut offset, mut hash) = (0, digest::Context::new(&SHA256));
        loop {
            let part = source.call(ReadStoredBackup { path: path.clone(), offset }).await?;
            let read = BASE64_STANDARD.decode(part.expose())?;
            hash.update(&read);
            let next = offset + read.len() as u64;
            ensure!(if read.is_empty() { next == bytes } else { next <= bytes }, "{path} changed as it was read");
            let sha256 = read.is_empty().then(|| hex::encode(hash.clone().finish()));
            target
                .call(WriteStoredBackup { from: task.host()?.clone(), name: name.to_owned(), offset, part, sha256 })
                .await?;
            if read.is_empty() {
                break;
            }
            offset = next;
        }
        source.call(DeleteStoredBackups([path].into())).await?;
    }
    Ok(())
}

/// Unpacks it beside the member's data.
pub async fn stage(task: &Task<'_>, snapshot: &str, stage: &StageRestore, tool: Option<Arch>) -> Result<()> {
    super::files::upload(task, snapshot.as_ref(), "the snapshot", Destination::Restore(RestorePart::Snapshot)).await?;
    if let Some(arch) = tool {
        super::files::send(task, arch, [(Program::Etcdutl, Destination::Restore(RestorePart::Tool))]).await?;
    }
    task.progress.wait("unpacking the snapshot");
    task.call(stage.clone()).await
}
