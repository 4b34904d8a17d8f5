//! The operator's side of Quorate: command line, SSH, observing, executing and display.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

pub mod artifacts;
pub mod etcd;
pub mod fleet;
pub mod probe;
pub mod progress;
pub mod spec_file;
pub mod ssh;
