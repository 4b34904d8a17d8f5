//! The etcd member on this host.

pub(crate) mod backend;
pub(crate) mod client;
pub mod control;
pub mod data;
pub mod epoch;
pub mod kv;
pub(crate) mod lifecycle;
pub mod local;
mod membership;
pub(crate) mod observe;
mod pod;
mod proto;
pub mod recovery;
pub mod renewals;
pub mod restore;
pub mod roll_call;
pub mod snapshot;
pub(crate) mod space;
pub mod throwaway;
pub(crate) mod upgrade;
pub mod wal;

pub(crate) use self::client::channel_to;

/// All that etcd and Quorate put in a member's data folder.
pub const DATA_ENTRIES: [&str; 3] = ["member", "member.removed", "restoring"];
