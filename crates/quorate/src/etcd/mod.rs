//! Observes and changes the members of etcd.

pub mod change;
mod observe;
pub mod recover;

pub use observe::{as_told, members, observe, observe_at};
