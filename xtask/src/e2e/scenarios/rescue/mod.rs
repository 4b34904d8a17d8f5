//! Clusters that other tools made and left broken, rescued with no cluster file.

pub mod pods;
pub mod units;

use anyhow::Result;
use serde_json::json;

use super::{N1, N2};
use crate::cluster_file::{ClusterFile, PLANE};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::Host;

fn recover(world: &World, host: Host, consent: &str, what: &str) -> Result<Outcome> {
    let outcome = world.quorate(&format!("recover {host} {consent} --output json")).succeed()?;
    world.figure(format!("{what} recovered in {:.0} s", outcome.seconds));
    Ok(outcome)
}

/// A file that lists two control planes, and leaves all else as it runs.
fn two_planes(kubeadm: &Kubeadm, name: &str) -> Result<ClusterFile> {
    let file = json!({"apiVersion": "quorate/v1", "name": name, "artifacts": {"directory": kubeadm.artifacts()?}});
    Ok(ClusterFile::from(file).with(&[N1, N2], PLANE))
}
