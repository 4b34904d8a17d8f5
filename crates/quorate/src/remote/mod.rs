//! Typed calls to the hosts, etcd and the API.

pub mod api;
pub mod epoch;
pub mod etcd;
pub mod fleet;
pub mod records;
