//! How an API server treats Secrets, as its manifest says.

use quorate_model::base::{ENCRYPTION_CHANGE, ENCRYPTION_KEY, File, PKI_DIR};
use quorate_model::cluster::ENCRYPTION_FLAG;
use quorate_model::observed::Manifest;

use crate::render::edit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Off,
    /// It reads encrypted Secrets, and writes plain ones.
    Reading,
    Encrypting,
    /// The flag names a configuration that is not Quorate's.
    Theirs,
}

impl Phase {
    pub fn of(manifest: &File) -> Self {
        Self::with(edit::flag(manifest, ENCRYPTION_FLAG))
    }

    pub fn with(flag: Option<String>) -> Self {
        let flag = flag.filter(|path| !path.is_empty());
        let ours = [Self::Off, Self::Reading, Self::Encrypting];
        ours.into_iter().find(|phase| phase.config() == flag).unwrap_or(Self::Theirs)
    }

    pub fn config(self) -> Option<String> {
        match self {
            Self::Off | Self::Theirs => None,
            Self::Reading => Some(ENCRYPTION_CHANGE.to_owned()),
            Self::Encrypting => Some(format!("{PKI_DIR}/{ENCRYPTION_KEY}")),
        }
    }

    /// The manifest in this phase. The user's own flag is neither replaced nor made up.
    pub(crate) fn put_in(self, manifest: &File) -> File {
        let Some(pod) = Manifest::parse(&manifest.path, &manifest.text) else { return manifest.clone() };
        let flag = pod.flags.get(ENCRYPTION_FLAG).cloned();
        let is_set = flag == self.config() && (self == Self::Off || pod.host_path(PKI_DIR).is_some());
        match self.config() {
            _ if is_set || self == Self::Theirs || Self::with(flag) == Self::Theirs => manifest.clone(),
            None => edit::with_flag(manifest, ENCRYPTION_FLAG, None),
            Some(config) => edit::with_keys(&edit::with_flag(manifest, ENCRYPTION_FLAG, Some(&config))),
        }
    }
}
