//! The virtual IP on a host: the kernel's side of it, and the helper's calls. The daemon has the election.

pub(crate) mod address;
pub mod election;
pub mod elector;
mod frames;
pub(crate) mod kube_vip;
pub(crate) mod neighbours;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quorate_model::observed::Facts;
use quorate_model::rpc::HandOver;
use tokio::time::{Instant, sleep};

use self::address::Addresses;
use crate::sys::state::HostState;

/// The daemon gives the address up when it finds this file, and deletes the file.
pub(crate) const HAND_OVER: &str = "/run/quorate-hand-over";
const HEARD_WITHIN: Duration = Duration::from_secs(3);

pub(crate) async fn held() -> Result<BTreeSet<IpAddr>> {
    Addresses::open()?.held().await
}

/// Takes the virtual IPs out of the host's own addresses. `before` has those that it held before they were listed,
/// since one may have left meanwhile.
pub(crate) async fn set_apart(facts: &mut Facts, before: BTreeSet<IpAddr>) -> Result<()> {
    let joined_with = facts.record.as_ref().map(|record| record.claim.addresses.local()).unwrap_or_default();
    facts.virtual_ips = &held().await? - &joined_with;
    let floating = &(&before - &joined_with) | &facts.virtual_ips;
    facts.addresses.retain(|own| !floating.contains(&own.network.addr()));
    Ok(())
}

pub(crate) async fn hand_over(state: Arc<HostState>, _: HandOver) -> Result<()> {
    state.require_lock()?;
    if kube_vip::is_installed(&state) {
        return kube_vip::terminate(&state);
    }
    let (request, deadline) = (state.path(HAND_OVER), Instant::now() + HEARD_WITHIN);
    fs::write(&request, "").with_context(|| format!("cannot write {HAND_OVER}"))?;
    while request.exists() && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    ensure!(fs::remove_file(request).is_err(), "the daemon does not react");
    Ok(())
}
