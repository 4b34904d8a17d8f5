//! Where images come from.

use serde::{Deserialize, Serialize};

use crate::cluster::Settings;
use crate::spec::ImagesSpec;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Images {
    /// Takes the place of the registry in the name of every image that Quorate deploys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
}

impl Images {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn resolve(written: &ImagesSpec, running: Self) -> Self {
        let repository = written.repository.as_deref().map(|text| text.trim().trim_end_matches('/').to_owned());
        Self { repository: repository.or(running.repository).filter(|repository| !repository.is_empty()) }
    }
}

impl Settings {
    /// An upstream image, with or without its tag, as this cluster names it: `images.repository` takes the place of
    /// the registry, and the path stays.
    pub fn image(&self, reference: &str) -> String {
        match &self.images.repository {
            Some(repository) if !reference.starts_with(&format!("{repository}/")) => {
                format!("{repository}/{}", split(reference).1)
            }
            _ => reference.to_owned(),
        }
    }
}

/// The registry and the rest of an image's name, by Docker's rules.
pub fn split(reference: &str) -> (&str, String) {
    let (registry, rest) = match reference.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
        _ => ("docker.io", reference),
    };
    let is_official = registry == "docker.io" && !rest.contains('/');
    (registry, if is_official { format!("library/{rest}") } else { rest.to_owned() })
}
