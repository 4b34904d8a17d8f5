//! The container runtime: its containers and images.

pub mod config;
pub mod containers;
pub mod cri_images;
pub mod images;
pub mod registry;
pub mod revive;
