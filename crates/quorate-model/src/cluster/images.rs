//! Where images come from: registries, their mirrors and logins, and the proxy on the way to them.

use std::collections::BTreeMap;
use std::ops::Not;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::base::{Secret, authority, server_of};
use crate::cluster::Secrets;
use crate::spec::chart::Published;
use crate::spec::{ImagesSpec, RegistrySpec};

pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
/// containerd reads `NAME/hosts.toml` here at each pull.
pub const REGISTRIES_DIR: &str = "/etc/containerd/certs.d";
/// In the unit, anyone on the host could read the proxy's password.
pub const PROXY_ENV: &str = "/etc/containerd/proxy.env";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Images {
    /// Takes the place of the registry in the name of every image that Quorate deploys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub registries: BTreeMap<String, Registry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Registry {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mirrors: Vec<String>,
    /// Certificates, as PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    #[serde(skip_serializing_if = "Not::not")]
    pub plain_http: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub skip_verify: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
}

impl Registry {
    /// The files that `spec` names are read later, and until then the running CA stands in.
    fn of(spec: &RegistrySpec, running: Option<&Self>) -> Self {
        Self {
            mirrors: spec.mirrors.iter().flatten().map(|url| mirror_url(url)).collect(),
            ca: running.and_then(|running| running.ca.clone()).filter(|_| spec.ca_file.as_deref() != Some("")),
            plain_http: spec.plain_http.unwrap_or_default(),
            skip_verify: spec.skip_verify.unwrap_or_default(),
            username: spec.username.clone().filter(|name| !name.is_empty()),
        }
    }
}

/// containerd finds a mirror's login by the host as the URL spells it, so that is in lower case and has no usual port.
pub fn mirror_url(text: &str) -> String {
    Url::parse(text).as_ref().map_or(text.trim(), Url::as_str).trim_end_matches('/').to_owned()
}

/// A server that is asked for a registry's images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// As `hosts.toml` names it.
    pub url: String,
    /// Its own key among the registries.
    pub name: String,
    pub is_mirror: bool,
    pub ca: Option<String>,
    pub skip_verify: bool,
    pub login: Option<(String, Secret)>,
}

impl Source {
    /// Whether the URL has the API's `/v2` in the middle, as a Harbor project's has.
    pub fn has_own_path(&self) -> bool {
        Url::parse(&self.url).is_ok_and(|url| url.path().contains("/v2/"))
    }

    /// The URL below which repositories are found.
    pub fn api(&self) -> String {
        if self.has_own_path() || self.url.ends_with("/v2") { self.url.clone() } else { format!("{}/v2", self.url) }
    }
}

impl Images {
    pub fn of(spec: &ImagesSpec, running: Option<&Self>) -> Self {
        let repository = spec.repository.as_deref().map(|text| text.trim().trim_end_matches('/').to_owned());
        let registry = |(name, registry): (&String, &RegistrySpec)| {
            (name.clone(), Registry::of(registry, running.and_then(|running| running.registries.get(name))))
        };
        Self {
            repository: repository.filter(|repository| !repository.is_empty()),
            registries: spec.registries.iter().flatten().map(registry).collect(),
        }
    }

    /// The servers that containerd asks for an image of `registry`, in order: its mirrors, then itself.
    pub fn sources(&self, registry: &str, secrets: &Secrets) -> Vec<Source> {
        let mirror = |url: &String| Source {
            url: url.clone(),
            is_mirror: true,
            ..self.source(&authority(url).unwrap_or_default(), secrets)
        };
        let mirrors = self.registries.get(registry).into_iter().flat_map(|own| &own.mirrors);
        mirrors.map(mirror).chain([self.source(registry, secrets)]).collect()
    }

    fn source(&self, name: &str, secrets: &Secrets) -> Source {
        let own = self.registries.get(name).cloned().unwrap_or_default();
        let url = format!("{}://{}", if own.plain_http { "http" } else { "https" }, server_of(name));
        let login = own.username.zip(secrets.registries.get(name).cloned());
        Source { url, name: name.to_owned(), is_mirror: false, ca: own.ca, skip_verify: own.skip_verify, login }
    }

    /// The listed server that a chart is fetched from.
    pub fn server_for_chart(&self, chart: &Published, secrets: &Secrets) -> Option<Source> {
        let host = authority(chart.repository.as_ref().unwrap_or(&chart.reference))?;
        self.registries.keys().find(|name| server_of(name) == host).map(|name| self.server(name, secrets))
    }

    /// The server of this name. Only a mirror's URL may tell whether it has TLS.
    pub fn server(&self, name: &str, secrets: &Secrets) -> Source {
        let mirrors = self.registries.values().flat_map(|registry| &registry.mirrors);
        let mut mirrors = mirrors.filter(|url| authority(url).as_deref() == Some(name));
        let mut own = self.source(name, secrets);
        if mirrors.any(|url| url.starts_with("http://")) {
            own.url = format!("http://{name}");
        }
        own
    }
}
