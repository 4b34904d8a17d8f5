//! Takes the backups off a host that leaves. They pass through this machine's memory, and never its disk.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::NodeName;
use quorate_model::rpc::{DeleteStoredBackups, ListStoredBackups, ReadStoredBackup, WriteStoredBackup};

use crate::execute::Task;

/// Each is deleted once its copy is on the disk, whole.
pub async fn move_to(task: &Task<'_>, to: &NodeName) -> Result<()> {
    let (source, target) = (task.session()?, task.context.fleet.get(to)?);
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
