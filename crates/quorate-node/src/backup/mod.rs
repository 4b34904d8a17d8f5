//! Backups: etcd's snapshot with the keys and files that make it usable.

mod bucket;
pub mod schedule;
mod shelf;
mod source;

use std::io::{self, PipeReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_core::backup::Standing;
use quorate_core::rpc::upkeep::{BackUpOnSchedule, NoteBackup, OpenBackup, ReadBackup, ReadBackupHistory};
use quorate_core::secret::Secret;
use quorate_shared::backup::{archive, file};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use self::source::Source;
use crate::router::Router;

const PART_BYTES: u64 = 1 << 20;

/// A backup on its way to the operator. It never touches the host's disk.
struct Transfer {
    pipe: PipeReader,
    writer: JoinHandle<Result<()>>,
}

pub fn routes(router: &mut Router) {
    let opened = Arc::new(Mutex::new(None));
    let read = opened.clone();
    router.add(move |state, OpenBackup(subject)| {
        let opened = opened.clone();
        async move {
            let (source, (pipe, mut out)) = (Source::open(&state, subject).await?, io::pipe()?);
            *opened.lock().await = Some(Transfer { pipe, writer: spawn_blocking(move || source.write(&mut out)) });
            Ok(())
        }
    });
    router.add(move |_, _: ReadBackup| next_part(read.clone()));
    router.add(schedule::before_upgrade);
    router.add(|state, _: BackUpOnSchedule| schedule::run(state));
    router.add_blocking(|state, NoteBackup { place }| schedule::note(state, &Ok(place)));
    router.add_blocking(shelf::list);
    router.add_blocking(shelf::read);
    router.add_blocking(shelf::write);
    router.add_blocking(shelf::delete);
    router.add_blocking(|state, _: ReadBackupHistory| {
        Ok(Standing { history: schedule::history(state), every: schedule::schedule(state)?.map(|own| own.every) })
    });
}

async fn next_part(open: Arc<Mutex<Option<Transfer>>>) -> Result<Option<Secret>> {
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
