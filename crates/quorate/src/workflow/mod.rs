//! The way through that every command takes: observe, assess, confirm, execute.

pub mod as_running;
pub mod ask;
pub mod assess;
pub mod carry_out;
pub mod kube_proxy;
pub mod saved_plan;
pub mod trials;
pub mod versions;

use std::path::Path;

use quorate_model::base::Finding;
use quorate_model::spec::{Loaded, Spec};

use crate::input::options::Options;
use crate::remote::fleet::Fleet;

/// A command's view of one cluster.
pub struct Job<'a> {
    pub options: &'a Options,
    pub loaded: Loaded,
    /// What an inventory asks for and `loaded` lacks. It stops changes to the cluster, but no look at it and no rescue.
    pub lacking: Vec<Finding>,
    pub fleet: Fleet,
}

impl Job<'_> {
    pub fn artifacts(&self) -> Option<&Path> {
        self.loaded.spec.artifacts.directory.as_deref().map(Path::new)
    }

    /// The same hosts, with only a part of what the file says.
    pub fn with(&self, spec: Spec) -> Self {
        let loaded = Loaded { spec, origins: self.loaded.origins.clone() };
        Self { options: self.options, loaded, lacking: Vec::new(), fleet: self.fleet.clone() }
    }
}
