//! The calls about epochs.

use std::sync::Arc;

use quorate_model::base::Profile;
use quorate_model::rpc::{ReadEpoch, SignEpoch, TellEpoch, VerifyEpoch};

use crate::etcd::epoch::{AUTHORITIES, enforce, is_proven, keep, read};
use crate::handlers::router::Router;
use crate::pki::proof;
use crate::sys::state::HostState;

pub fn routes(router: &mut Router) {
    router.add_blocking(|state, _: ReadEpoch| Ok(read(state)));
    router.add_blocking(|state, SignEpoch(epoch)| {
        let profile = Profile { common_name: epoch.subject(), ..Profile::default() };
        Ok(AUTHORITIES.into_iter().filter_map(|authority| proof::make(state, authority, &profile).ok()).collect())
    });
    router.add_blocking(|state, VerifyEpoch(signed)| Ok(is_proven(state, &signed)));
    router.add_to_finish(|state: Arc<HostState>, TellEpoch { signed, is_member }| async move {
        keep(&state, signed, is_member)?;
        enforce(&state).await.map(drop)
    });
}
