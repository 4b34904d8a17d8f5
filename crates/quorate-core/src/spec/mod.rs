//! `cluster.yaml`: what the user wrote, before any default is applied.
//!
//! Reading goes from bytes to `text`, to a `tree` that knows its lines, to the typed `model`.

mod addons;
mod error;
mod fields;
mod host_model;
mod manifest;
mod model;
pub mod omitted;
mod origin;
mod overlay;
mod parse;
mod salvage;
mod schema;
mod settings_model;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod typed;
mod upkeep;
mod virtual_ip;
mod write;

pub use addons::*;
pub use error::SpecError;
pub(crate) use error::printable;
pub use host_model::*;
pub use manifest::Manifest;
pub use model::*;
pub use origin::{Origin, Origins};
pub use parse::{Faults, Loaded, MAX_BYTES, parse, parse_over, parse_with};
pub use schema::schema;
pub use settings_model::*;
pub use upkeep::*;
pub use virtual_ip::{BgpPeer, BgpSpec, KubeVipSpec, VirtualIpProvider, VirtualIpSpec};
pub(crate) use write::inline;
pub use write::{to_json, to_yaml};

pub(crate) use self::manifest::documents;
