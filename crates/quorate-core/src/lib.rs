//! Quorate's model, checks and planner. Nothing here does I/O, reads a clock or is async.
//!
//! This crate is internal to the `quorate` program and offers no library interface.

#![cfg_attr(test, allow(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

pub mod addons;
pub mod adopt;
pub mod backup;
pub mod bundle;
pub mod catalogue;
pub mod certificate;
pub mod check;
pub mod cluster;
pub mod credential;
pub mod daemon;
pub mod diagnosis;
pub mod drain;
pub mod endpoint;
pub mod epoch;
pub mod etcd;
pub mod facts;
pub mod families;
pub mod file;
pub mod finding;
pub mod installation;
pub mod json;
pub mod layout;
pub mod log;
pub mod membership;
pub mod names;
pub mod needs;
pub mod node;
pub mod observed;
pub mod overview;
pub mod plan;
pub mod policy;
pub mod probe;
pub mod program;
pub mod rebuilt;
pub mod record;
pub mod recovery;
pub mod redact;
pub mod registry;
pub mod releases;
pub mod render;
pub mod resolve;
pub mod restoring;
pub mod rotation;
pub mod rpc;
pub mod runs;
pub mod secret;
pub mod security;
pub mod settings;
pub mod span;
pub mod spec;
pub mod system;
#[doc(hidden)]
pub mod testing;
pub mod text;
pub mod trust;
pub mod tuning;
pub mod upkeep;
pub mod version;
pub mod waiver;
