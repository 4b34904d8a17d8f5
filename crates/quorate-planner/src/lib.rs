//! From a cluster file and an observation to findings and a verified plan. Nothing here does I/O, reads a clock or is
//! async.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

#![cfg_attr(test, allow(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

pub mod assess;
pub mod check;
pub mod diagnose;
pub mod plan;
pub mod render;
pub mod resolve;
#[doc(hidden)]
pub mod testing;
