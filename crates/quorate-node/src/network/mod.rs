//! The pod network, and probes of the paths between hosts.

pub mod pods;
pub mod probe;
