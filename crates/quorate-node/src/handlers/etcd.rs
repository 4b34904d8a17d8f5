//! The calls about etcd.

use quorate_model::rpc::{
    ChangeMembers, CommitMark, Defragment, JoinProgress, ObserveEtcd, ReadRevision, ReadStoredMembers, ReclaimSpace,
};

use crate::etcd::client::Client;
use crate::handlers::router::Router;

pub fn routes(router: &mut Router) {
    router.add(|state, pace: ObserveEtcd| async move { crate::etcd::observe::observe(&state, pace).await });
    router.add(crate::etcd::lifecycle::start);
    router.add_blocking(crate::etcd::lifecycle::seal);
    router.add(crate::etcd::lifecycle::clear);
    router.add(|state, change: ChangeMembers| async move {
        state.require_lock()?;
        if matches!(change, ChangeMembers::AddLearner(_)) {
            crate::etcd::recovery::refuse_while_unfinished(&state)?;
        }
        Ok(Client::local(&state)?.change(change).await)
    });
    router.add(|state, _: Defragment| async move {
        state.require_lock()?;
        Ok(Client::local(&state)?.defragment().await)
    });
    router.add(|state, _: CommitMark| async move { Ok(Client::local(&state)?.commit_mark().await) });
    router.add_blocking(|state, _: JoinProgress| {
        Ok(crate::etcd::data::transfer(&state.path(&crate::etcd::local::data_dir(state))))
    });
    router.add_blocking(|state, _: ReadStoredMembers| {
        crate::etcd::backend::members(&state.path(&crate::etcd::local::data_dir(state)))
    });
    router.add(|state, how: ReclaimSpace| async move {
        state.require_lock()?;
        Ok(crate::etcd::space::reclaim(&Client::local(&state)?, how).await)
    });
    router
        .add(|state, _: ReadRevision| async move { Ok(crate::etcd::space::revision(&Client::local(&state)?).await?) });
    router.add(crate::etcd::restore::stage);
    router.add_to_finish(crate::etcd::restore::swap_in);
    crate::handlers::recovery::routes(router);
}
