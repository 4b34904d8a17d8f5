//! The calls about backups.

use std::io;
use std::sync::Arc;

use quorate_model::rpc::{BackUpOnSchedule, NoteBackup, OpenBackup, ReadBackup, ReadBackupHistory};
use quorate_model::stored::Standing;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::backup::source::Source;
use crate::backup::{Transfer, next_part};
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
    router.add(crate::backup::schedule::before_upgrade);
    router.add(|state, _: BackUpOnSchedule| crate::backup::schedule::run(state));
    router.add_blocking(|state, NoteBackup { place }| crate::backup::schedule::note(state, &Ok(place)));
    router.add_blocking(crate::backup::shelf::list);
    router.add_blocking(crate::backup::shelf::read);
    router.add_blocking(crate::backup::shelf::write);
    router.add_blocking(crate::backup::shelf::delete);
    router.add_blocking(|state, _: ReadBackupHistory| {
        Ok(Standing {
            history: crate::backup::schedule::history(state),
            every: crate::backup::schedule::schedule(state)?.map(|own| own.every),
        })
    });
}
