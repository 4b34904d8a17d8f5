//! The calls by which hosts pass programs and images on to each other.

use std::fs::File;

use anyhow::Context;
use quorate_model::base::Role;
use quorate_model::rpc::{Destination, FetchArtifact, MeasureSpool, OfferArtifact, OfferHelper, UnpackArtifact};

use super::router::Router;
use super::upload;
use crate::host::facts;
use crate::network::relay;
use crate::sys::blocking;
use crate::sys::incoming::Incoming;

pub fn routes(router: &mut Router) {
    router.add_blocking(|state, MeasureSpool(artifact)| {
        state.require_lock().and_then(|()| state.spool.measure(&artifact))
    });
    router.add(|state, OfferArtifact { artifact, address }| async move {
        let Some(path) = state.spool.find(&artifact) else { return Ok(None) };
        relay::offer(path, address).await.map(Some)
    });
    router.add(|_, _: OfferHelper| async {
        relay::serve("/proc/self/exe".into(), facts::ssh_address().context("SSH gives no address")?, None).await
    });
    router.add(|state, FetchArtifact { artifact, from, offer }| async move {
        state.require_lock()?;
        let fetched = relay::fetch(from, offer, state.spool.append(&artifact)?.into(), artifact.bytes).await;
        fetched.inspect_err(|error| state.spool.after_failure(&artifact, error))?;
        blocking(&state, move |state| state.spool.whole(&artifact).map(drop)).await
    });
    router.add(|state, UnpackArtifact { artifact, to }| async move {
        let is_plane = state.record().ok().flatten().is_some_and(|own| own.claim.roles.contains(&Role::ControlPlane));
        let keeps = is_plane && !matches!(to, Destination::Trial(_));
        upload::receive(state.clone(), to, Incoming::unpacking(File::open(state.spool.whole(&artifact)?)?)?).await?;
        if keeps { state.spool.keep(&artifact) } else { Ok(()) }
    });
}
