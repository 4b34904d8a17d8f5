//! The operator's side of Quorate: command line, SSH, observing, executing and display.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

pub mod addon_files;
mod adopted;
pub mod api;
pub mod artifacts;
pub mod assess;
mod backups;
mod bundle;
pub mod cli;
pub mod commands;
mod datagrams;
pub mod discover;
pub mod display;
pub mod doctor;
pub mod endpoint;
mod epoch;
pub mod etcd;
mod examine;
pub mod execute;
pub mod fleet;
mod host_policy;
pub mod inventory;
pub mod kubeconfig_file;
mod losses;
mod observe;
#[cfg(target_os = "linux")]
pub mod on_host;
pub mod outcome;
pub mod probe;
pub mod progress;
mod records;
mod registries;
pub mod room;
mod snapshot;
mod source;
pub mod spec_file;
pub mod ssh;
pub mod supplied;
mod timings;
