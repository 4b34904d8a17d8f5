//! Stopping the kube-vip that Quorate installed. Its address has no lifetime, and would outlast it.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use quorate_model::base::{KUBE_VIP_CONFIG, KUBE_VIP_DIR, KUBE_VIP_MANIFEST};
use quorate_model::cluster::NAME;
use quorate_model::observed::Manifest;
use tokio::time::{Instant, sleep};

use super::address::Addresses;
use crate::runtime::containers;
use crate::sys::disk::remove_file;
use crate::sys::state::HostState;

/// The kubelet kills it after 30 s.
const EXITS_WITHIN: Duration = Duration::from_secs(35);

pub fn is_installed(state: &HostState) -> bool {
    state.path(KUBE_VIP_MANIFEST).exists()
}

/// It deletes its addresses and gives up its leases as it ends.
pub fn terminate(state: &HostState) -> Result<()> {
    containers::terminate(state, NAME)
}

pub async fn remove(state: &HostState) -> Result<()> {
    state.require_lock()?;
    if let Ok(text) = fs::read_to_string(state.path(KUBE_VIP_MANIFEST)) {
        let manifest = Manifest::parse(KUBE_VIP_MANIFEST, &text);
        let address = manifest.and_then(|manifest| manifest.env.get("address")?.expose().parse().ok());
        remove_file(&state.path(KUBE_VIP_MANIFEST))?;
        let deadline = Instant::now() + EXITS_WITHIN;
        terminate(state)?;
        while containers::health(state, NAME).running && Instant::now() < deadline {
            sleep(Duration::from_millis(100)).await;
        }
        if let Some(address) = address {
            Addresses::open()?.withdraw(address).await?;
        }
    }
    // The kubeconfig goes last: while it is there, the planner asks for this call again.
    for path in [&format!("{KUBE_VIP_DIR}/client.key"), &format!("{KUBE_VIP_DIR}/client.crt"), KUBE_VIP_CONFIG] {
        remove_file(&state.path(path))?;
    }
    Ok(())
}
