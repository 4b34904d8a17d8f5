//! Backups: etcd's snapshot with the keys and files that make it usable.

pub mod bucket;
mod room;
pub mod schedule;
pub(crate) mod shelf;
pub(crate) mod source;

use std::io::{PipeReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::Secret;
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

const PART_BYTES: u64 = 1 << 20;

/// A backup on its way to the operator. It never touches the host's disk.
pub(crate) struct Transfer {
    pub(crate) pipe: PipeReader,
    pub(crate) writer: JoinHandle<Result<()>>,
}

pub(crate) async fn next_part(open: Arc<Mutex<Option<Transfer>>>) -> Result<Option<Secret>> {
    let mut open = open.lock().await;
    let transfer = open.take().context("no backup is open")?;
    let (pipe, mut part) = (transfer.pipe.try_clone()?, Vec::new());
    let part = spawn_blocking(move || pipe.take(PART_BYTES).read_to_end(&mut part).map(|_| part)).await??;
    if part.is_empty() {
        return transfer.writer.await?.map(|()| None);
    }
    *open = Some(transfer);
    Ok(Some(Secret::new(BASE64_STANDARD.encode(part))))
}
