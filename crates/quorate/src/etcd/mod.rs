//! Observes and changes the members of etcd.

mod observe;
pub mod recover;

pub use observe::observe;
