//! Looking at the lab's networks from inside, without starting a process.

use std::fs::File;

use anyhow::Result;
use nix::sched::{CloneFlags, setns};

use super::network::{SWITCH, namespace_file};
use super::{Host, Lab};

impl Lab {
    /// Moves the calling thread into a host's network, or with `None` to where the operator sits. It fails for a host
    /// that is off.
    pub fn move_thread_to(host: Option<Host>) -> Result<()> {
        let namespace = host.map_or(SWITCH.to_owned(), Host::namespace);
        Ok(setns(File::open(namespace_file(&namespace))?, CloneFlags::CLONE_NEWNET)?)
    }
}
