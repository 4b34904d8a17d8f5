//! The calls of a recovery.

use std::fs;

use anyhow::Context;
use quorate_model::rpc::{NoteFailedStart, NoteStall, YieldTo};

use crate::etcd::recovery::{FAILED_START, begin, finish, inspect, wake};
use crate::handlers::router::Router;

pub fn routes(router: &mut Router) {
    router.add(inspect);
    router.add(wake);
    router.add_blocking(|state, _: NoteFailedStart| {
        state.require_lock()?;
        fs::write(state.path(FAILED_START), "").with_context(|| format!("cannot write {FAILED_START}"))
    });
    router.add_blocking(|state, YieldTo { survivor }| crate::etcd::recovery::journal::yield_to(state, Some(survivor)));
    router.add(begin);
    router.add_blocking(crate::etcd::recovery::stand_in::make_key);
    router.add(crate::etcd::recovery::stand_in::run);
    router.add(crate::etcd::recovery::stand_in::watch);
    router.add(|state, _: NoteStall| async move {
        crate::etcd::recovery::journal::update(&state, |unfinished| unfinished.stalls += 1)?;
        crate::etcd::recovery::stand_in::stop(&state).await
    });
    router.add(crate::etcd::recovery::force::force);
    router.add(finish);
}
