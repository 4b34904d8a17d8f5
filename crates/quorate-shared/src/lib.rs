//! The input and output that both the operator's side and the hosts do. Nothing here needs Linux.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

pub mod atomic;

pub mod backup;
pub mod bounded;
pub mod bundle;
pub mod clock;
pub mod command;
pub mod digest;
pub mod endpoint;
pub mod helm;
pub mod http;
pub mod wire;
pub mod x509;
