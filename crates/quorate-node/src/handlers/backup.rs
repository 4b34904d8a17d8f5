//! The calls about backups.

use crate::backup::bucket::Bucket;
use crate::etcd::throwaway::Workshop;
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::Secret;
use quorate_model::rpc::ReadThrowaway;
use quorate_model::rpc::{ListBucket, ReadFromBucket};
use std::io;
use std::sync::Arc;

use quorate_model::rpc::{BackUpOnSchedule, NoteBackup, OpenBackup, ReadBackup, ReadBackupHistory};
use quorate_model::stored::Standing;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::backup::source::Source;
use crate::backup::{Transfer, next_part, schedule, shelf};
use crate::handlers::router::Router;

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
    router.add_blocking(|state, NoteBackup { place }| schedule::note(state, &Ok(place), true));
    router.add(|state, _: ReadThrowaway| async move { Workshop::uploaded(&state).read().await });
    router.add(|_, ListBucket(bucket)| async move { Bucket::new(&bucket)?.list().await });
    router.add(|_, ReadFromBucket { bucket, name, range }| async move {
        Ok(Secret::new(BASE64_STANDARD.encode(Bucket::new(&bucket)?.read(&name, range).await?)))
    });
    router.add_blocking(shelf::list);
    router.add_blocking(shelf::read);
    router.add_blocking(shelf::write);
    router.add_blocking(shelf::delete);
    router.add_blocking(|state, _: ReadBackupHistory| {
        Ok(Standing { history: schedule::history(state), every: schedule::schedule(state)?.map(|own| own.every) })
    });
}
