//! What runs on a host: the helper, which serves one SSH session, and the daemon.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

pub mod backup;
pub mod balancer;
pub mod daemon;
pub mod etcd;
pub mod handlers;
pub mod helper;
pub mod host;
pub mod network;
pub mod pki;
pub mod runtime;
pub mod sys;
pub mod virtual_ip;
