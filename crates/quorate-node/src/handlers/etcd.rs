//! The calls about etcd, its recovery and its epochs.

use std::fs;

use anyhow::Context;
use quorate_model::base::Profile;
use quorate_model::rpc::{
    ChangeMembers, CommitMark, Defragment, JoinProgress, NoteFailedStart, NoteStall, ObserveEtcd, ReadEpoch,
    ReadRevision, ReadStoredMembers, ReclaimSpace, SignEpoch, TellEpoch, VerifyEpoch, YieldTo,
};

use crate::etcd::client::Client;
use crate::etcd::recovery::{FAILED_START, force, journal, stand_in};
use crate::etcd::{backend, data, epoch, lifecycle, local, observe, recovery, restore, space};
use crate::handlers::router::Router;
use crate::pki::proof;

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
    router.add(crate::etcd::upgrade::prepare);
    router.add(restore::stage);
    router.add_to_finish(restore::swap_in);

    router.add(recovery::inspect);
    router.add(recovery::wake);
    router.add(recovery::fence::redirect);
    router.add_blocking(|state, _: NoteFailedStart| {
        state.require_lock()?;
        fs::write(state.path(FAILED_START), "").with_context(|| format!("cannot write {FAILED_START}"))
    });
    router.add_blocking(|state, YieldTo { survivor }| journal::yield_to(state, Some(survivor)));
    router.add(recovery::begin);
    router.add_blocking(stand_in::make_key);
    router.add(stand_in::run);
    router.add(stand_in::watch);
    router.add(|state, _: NoteStall| async move {
        journal::update(&state, |unfinished| unfinished.stalls += 1)?;
        stand_in::stop(&state).await
    });
    router.add(force::force);
    router.add(recovery::finish);

    router.add_blocking(|state, _: ReadEpoch| Ok(epoch::read(state)));
    router.add_blocking(|state, SignEpoch(next)| {
        let profile = Profile { common_name: next.subject(), ..Profile::default() };
        let prove = |authority| proof::make(state, authority, &profile).ok();
        Ok(epoch::AUTHORITIES.into_iter().filter_map(prove).collect())
    });
    router.add_blocking(|state, VerifyEpoch(signed)| Ok(epoch::is_proven(state, &signed)));
    router.add_to_finish(|state, TellEpoch { signed, is_member }| async move {
        epoch::keep(&state, signed, is_member)?;
        epoch::enforce(&state).await.map(drop)
    });
}
