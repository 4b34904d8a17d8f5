//! The etcd member on this host.

mod backend;
mod client;
pub mod control;
pub mod data;
pub mod kv;
mod lifecycle;
pub mod local;
mod membership;
mod observe;
mod pod;
mod proto;
pub mod recovery;
pub mod renewals;
pub mod restore;
pub mod snapshot;
mod space;
mod unit;
pub mod wal;

use quorate_core::rpc::diagnosis::ReadStoredMembers;
use quorate_core::rpc::etcd::{ChangeMembers, CommitMark, Defragment, JoinProgress, ObserveEtcd};
use quorate_core::rpc::upkeep::{ReadRevision, ReclaimSpace};

use self::client::Client;
pub(crate) use self::client::channel_to;
use crate::router::Router;

/// All that etcd and Quorate put in a member's data folder.
pub const DATA_ENTRIES: [&str; 3] = ["member", "member.removed", "restoring"];

pub fn routes(router: &mut Router) {
    router.add(|state, pace: ObserveEtcd| async move { observe::observe(&state, pace).await });
    router.add(lifecycle::start);
    router.add_blocking(lifecycle::seal);
    router.add(lifecycle::clear);
    router.add(|state, change: ChangeMembers| async move {
        state.require_lock()?;
        if matches!(change, ChangeMembers::AddLearner(_)) {
            recovery::refuse_while_unfinished(&state)?;
        }
        Ok(Client::local(&state)?.change(change).await)
    });
    router.add(|state, _: Defragment| async move {
        state.require_lock()?;
        Ok(Client::local(&state)?.defragment().await)
    });
    router.add(|state, _: CommitMark| async move { Ok(Client::local(&state)?.commit_mark().await) });
    router.add_blocking(|state, _: JoinProgress| Ok(data::transfer(&state.path(&local::data_dir(state)))));
    router.add_blocking(|state, _: ReadStoredMembers| backend::members(&state.path(&local::data_dir(state))));
    router.add(|state, how: ReclaimSpace| async move {
        state.require_lock()?;
        Ok(space::reclaim(&Client::local(&state)?, how).await)
    });
    router.add(|state, _: ReadRevision| async move { Ok(space::revision(&Client::local(&state)?).await?) });
    router.add(restore::stage);
    router.add_to_finish(restore::swap_in);
    recovery::routes(router);
}
