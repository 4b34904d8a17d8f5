//! Puts an upload where it belongs.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use quorate_model::rpc::Destination;
use quorate_shared::atomic;

use crate::etcd::restore;
use crate::host::programs;
use crate::runtime::images;
use crate::sys::blocking;
use crate::sys::incoming::Incoming;
use crate::sys::state::HostState;

pub async fn receive(state: Arc<HostState>, to: Destination, incoming: Incoming) -> Result<()> {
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
            state.keep_for_trial(program, incoming.copy_to(Vec::new()).await?.into());
            Ok(())
        }
        Destination::Spool(artifact) => {
            let copied = incoming.copy_to(state.spool.append(&artifact)?).await;
            copied.map(drop).inspect_err(|error| state.spool.after_failure(&artifact, error))
        }
        Destination::Image { references } => images::import(state, references, incoming).await,
    }
}

/// `prepare` gives the file's place.
async fn store(
    state: &Arc<HostState>,
    prepare: impl FnOnce(&HostState) -> Result<PathBuf> + Send + 'static,
    program: Incoming,
) -> Result<()> {
    let target = blocking(state, prepare).await?;
    let copied = program.copy_to(atomic::create_staged(&target)?).await;
    // Half a program may be what fills the disk.
    let staged = copied.inspect_err(|_| drop(std::fs::remove_file(atomic::staging_path(&target))));
    let staged = staged.with_context(|| format!("cannot install {}", target.display()))?;
    blocking(state, move |_| atomic::commit(staged, &target, 0o755)).await
}
