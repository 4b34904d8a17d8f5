//! Puts an upload where it belongs.

use std::sync::Arc;

use anyhow::{Context, Result};
use quorate_core::rpc::host::Destination;
use tokio::io::AsyncWriteExt;

use super::{blocking, images};
use crate::atomic;
use crate::helper::Incoming;
use crate::state::HostState;

pub async fn receive(state: Arc<HostState>, to: Destination, incoming: Incoming) -> Result<()> {
    state.require_lock()?;
    match to {
        Destination::Program { path } => install(&state, path, incoming).await,
        Destination::Image { references } => images::import(state, references, incoming).await,
    }
}

async fn install(state: &Arc<HostState>, path: String, mut program: Incoming) -> Result<()> {
    let target = state.path(&path);
    let failed = || format!("cannot write {}", target.display());
    let begin =
        move |state: &HostState| state.own(&[&path], None).and_then(|()| atomic::create_staged(&state.path(&path)));
    let mut staged = tokio::fs::File::from_std(blocking(state, begin).await?);
    let copy = async {
        while let Some(chunk) = program.next().await? {
            staged.write_all(&chunk).await.with_context(failed)?;
        }
        staged.flush().await.with_context(failed)
    };
    // Half a program may be what fills the disk.
    copy.await.inspect_err(|_| drop(std::fs::remove_file(atomic::staging_path(&target))))?;
    let staged = staged.into_std().await;
    blocking(state, move |_| atomic::commit(staged, &target, 0o755)).await
}
