//! The operator's side of Quorate: command line, SSH, observing, executing and display.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

pub mod artifacts;
pub mod commands;
pub mod execute;
pub mod input;
mod observe;
pub mod output;
pub mod remote;
pub mod ssh;
pub mod workflow;
