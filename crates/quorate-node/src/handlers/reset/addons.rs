//! Removes what the pods of a pod network put on the host, which would otherwise pass for another installation's.

use anyhow::Result;
use quorate_model::cluster::Settings;
use quorate_model::cluster::addons::hosts::{Leftovers, leftovers};
use quorate_shared::command::run;

use crate::sys::disk::remove_file;
use crate::sys::state::HostState;

pub async fn remove(state: &HostState, settings: &Settings) -> Result<()> {
    let Leftovers { paths, interfaces } = leftovers(settings);
    paths.iter().try_for_each(|path| remove_file(&state.path(path)))?;
    for interface in interfaces {
        if nix::net::if_::if_nametoindex(interface).is_ok() {
            run("ip", &["link", "delete", interface]).await?;
        }
    }
    Ok(())
}
