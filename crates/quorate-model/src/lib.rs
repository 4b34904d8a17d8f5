//! Quorate's types: the cluster file, the resolved cluster, what hosts store, what is observed and the calls to the
//! helper. Nothing here does I/O, reads a clock or is async.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

#![cfg_attr(test, allow(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

#[doc(hidden)]
pub mod base;
pub mod cluster;
pub mod observed;
pub mod rpc;
pub mod spec;
pub mod stored;
#[doc(hidden)]
pub mod testing;
