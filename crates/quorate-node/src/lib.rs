//! What runs on a host: the helper, which serves one SSH session, and the daemon.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

pub mod adopted;
pub mod backup;
pub mod chore;
pub mod daemon;
mod disk;
mod epoch;
pub mod etcd;
pub mod helm;
pub mod helper;
pub mod host;
pub mod installed;
mod netlink;
#[cfg(test)]
mod netns;
mod pipe;
pub mod pki;
pub mod probe;
pub mod registry;
pub mod router;
pub mod state;
pub mod virtual_ip;

use quorate_shared::{atomic, command, digest, wire};
