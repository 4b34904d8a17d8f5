//! Puts an upload where it belongs.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use quorate_model::rpc::Destination;
use quorate_shared::atomic;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use crate::etcd::restore;
use crate::host::programs;
use crate::runtime::images;
use crate::sys::blocking;
use crate::sys::incoming::Incoming;
use crate::sys::state::HostState;

pub async fn receive(state: Arc<HostState>, to: Destination, mut incoming: Incoming) -> Result<()> {
    state.require_lock()?;
    match to {
        Destination::Program { path } => {
            store(&state, move |state| state.own(&[&path], None).map(|()| state.path(&path)), incoming).await
        }
        Destination::Successor { path } => {
            store(&state, move |state| programs::prepare_for(state, &path), incoming).await
        }
        Destination::Restore(part) => store(&state, move |state| restore::prepare_for(state, part), incoming).await,
        Destination::Throwaway(part) => {
            store(&state, move |state| crate::etcd::throwaway::prepare_for(state, part), incoming).await
        }
        Destination::Trial(program) => {
            let mut bytes = Vec::new();
            while let Some(chunk) = incoming.next().await? {
                bytes.extend_from_slice(&chunk);
            }
            state.keep_for_trial(program, bytes.into());
            Ok(())
        }
        Destination::Spool(artifact) => {
            let mut file = tokio::fs::File::from_std(state.spool.append(&artifact)?);
            while let Some(chunk) = incoming.next().await? {
                file.write_all(&chunk).await?;
            }
            Ok(file.flush().await?)
        }
        Destination::Image { references } => images::import(state, references, incoming).await,
    }
}

/// `prepare` gives the file's place.
async fn store(
    state: &Arc<HostState>,
    prepare: impl FnOnce(&HostState) -> Result<PathBuf> + Send + 'static,
    mut program: Incoming,
) -> Result<()> {
    let target = blocking(state, prepare).await?;
    let failed = || format!("cannot write {}", target.display());
    let mut staged = atomic::create_staged(&target)?;
    let copy = async {
        while let Some(chunk) = program.next().await? {
            staged = spawn_blocking(move || staged.write_all(&chunk).map(|()| staged)).await?.with_context(failed)?;
        }
        anyhow::Ok(staged)
    };
    // Half a program may be what fills the disk.
    let staged = copy.await.inspect_err(|_| drop(std::fs::remove_file(atomic::staging_path(&target))))?;
    blocking(state, move |_| atomic::commit(staged, &target, 0o755)).await
}
