//! `cluster.yaml`: what the user wrote, before any default is applied.

mod model;
mod origin;

pub use model::*;
pub use origin::{Origin, Origins};
