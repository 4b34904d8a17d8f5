//! The calls that the operator's side makes to the helper on a host.

pub mod adopt;
pub mod check;
pub mod diagnosis;
pub mod endpoint;
pub mod epoch;
pub mod etcd;
pub mod helm;
pub mod host;
pub mod kube;
pub mod maintenance;
pub mod pki;
pub mod policy;
pub mod probe;
pub mod recovery;
pub mod registry;
pub mod relay;
pub mod settings;
pub mod trial;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::adopt::*;
pub use self::check::*;
pub use self::diagnosis::*;
pub use self::endpoint::{AskNeighbours, HandOver, HeldAddresses, Neighbours, ProbeEndpoint, RemoveKubeVip};
pub use self::epoch::*;
pub use self::etcd::*;
pub use self::helm::*;
pub use self::host::*;
pub use self::kube::*;
pub use self::maintenance::*;
pub use self::pki::*;
pub use self::policy::*;
pub use self::probe::*;
pub use self::recovery::*;
pub use self::registry::{ProbePull, PullFailure};
pub use self::relay::*;
pub use self::settings::*;
pub use self::trial::*;

pub const USUAL_LARGEST_REPLY: usize = 16 << 20;

/// A request, and the type of its reply.
pub trait Call: Serialize + DeserializeOwned + Send + 'static {
    const METHOD: &'static str;
    /// In bytes. A larger one ends the session, since any host may send it.
    const LARGEST_REPLY: usize;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

/// Declares `Request => Reply` pairs, with `[LARGEST_REPLY]` after those that are not usual.
macro_rules! calls {
    ($($request:ident => $reply:ty $([$largest:expr])?),* $(,)?) => {$(
        impl $crate::rpc::Call for $request {
            const METHOD: &'static str = stringify!($request);
            const LARGEST_REPLY: usize = [$($largest,)? $crate::rpc::USUAL_LARGEST_REPLY][0];
            type Reply = $reply;
        }
    )*};
}
pub(crate) use calls;
