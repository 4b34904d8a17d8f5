//! The calls that the operator's side makes to the helper on a host.

pub mod adopt;
pub mod check;
pub mod diagnosis;
pub mod endpoint;
pub mod etcd;
pub mod helm;
pub mod host;
pub mod kube;
pub mod pki;
pub mod policy;
pub mod probe;
pub mod recovery;
pub mod registry;
pub mod settings;
pub mod upkeep;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A request, and the type of its reply.
pub trait Call: Serialize + DeserializeOwned + Send + 'static {
    const METHOD: &'static str;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

/// Declares `Request => Reply` pairs.
macro_rules! calls {
    ($($request:ident => $reply:ty),* $(,)?) => {$(
        impl $crate::rpc::Call for $request {
            const METHOD: &'static str = stringify!($request);
            type Reply = $reply;
        }
    )*};
}
pub(crate) use calls;
