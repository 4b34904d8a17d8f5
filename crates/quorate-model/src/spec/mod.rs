//! `cluster.yaml`: what the user wrote, before any default is applied.
//!
//! Reading goes from bytes to `text`, to a `tree` that knows its lines, to the typed `model`.

pub mod addons;
pub mod chart;
mod error;
mod extras_model;
mod fields;
pub mod host_model;
pub mod maintenance;
mod manifest;
pub mod model;
pub mod omitted;
mod origin;
mod overlay;
mod parse;
mod salvage;
mod schema;
pub mod settings_model;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod typed;
mod virtual_ip;
pub mod waiver;
mod write;

pub use addons::*;
pub use error::{SpecError, printable};
pub use extras_model::*;
pub use host_model::*;
pub use maintenance::*;
pub use manifest::Manifest;
pub use model::*;
pub use origin::{Origin, Origins};
pub use parse::{Faults, Loaded, MAX_BYTES, parse, parse_over, parse_with};
pub use schema::schema;
pub use settings_model::*;
pub use virtual_ip::{BgpPeer, BgpSpec, KubeVipSpec, VirtualIpProvider, VirtualIpSpec};
pub use write::{inline, to_json, to_yaml};

pub use self::manifest::documents;
