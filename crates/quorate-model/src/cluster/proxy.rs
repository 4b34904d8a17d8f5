//! The HTTP proxy, and what is reached without it.

use std::net::IpAddr;

use ipnet::IpNet;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::base::{Secret, is_host, names, split_password};
use crate::spec::ProxySpec;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Proxy {
    /// With the user's name, if there is one, and never with the password.
    pub url: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub no_proxy: Vec<String>,
}

impl Proxy {
    pub fn of(spec: &ProxySpec) -> Option<Self> {
        let (url, _) = split_password(spec.url.as_ref()?.expose());
        let no_proxy = spec.no_proxy.iter().flatten().map(|entry| entry.trim().to_ascii_lowercase()).collect();
        (!url.is_empty()).then_some(Self { url, no_proxy })
    }

    pub fn needs_password(&self) -> bool {
        self.url.contains('@')
    }

    pub fn full_url(&self, password: Option<&Secret>) -> Secret {
        Secret::new(match (self.url.rsplit_once('@'), password) {
            (Some((user, host)), Some(password)) => {
                format!("{user}:{}@{host}", utf8_percent_encode(password.expose(), NON_ALPHANUMERIC))
            }
            _ => self.url.clone(),
        })
    }
}

/// What `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyVariables {
    pub http: Option<Secret>,
    pub https: Option<Secret>,
    pub no_proxy: String,
}

impl ProxyVariables {
    /// From `NAME=VALUE` assignments, of which later ones win. As in Go, a name in capitals goes before its twin.
    pub fn parse<'a>(assignments: impl IntoIterator<Item = &'a str>) -> Self {
        let unquoted = |text: &'a str| text.trim().trim_start_matches('$').trim_matches(['"', '\'']);
        let all: Vec<(&str, &str)> = assignments.into_iter().filter_map(|text| text.split_once('=')).collect();
        let value = |name: &str| {
            let last = |name: &str| all.iter().rfind(|(known, _)| unquoted(known) == name).map(|(_, it)| unquoted(it));
            let set = |name: &str| last(name).filter(|value| !value.is_empty());
            set(name).or_else(|| set(&name.to_ascii_lowercase()))
        };
        Self {
            http: value("HTTP_PROXY").map(Secret::new),
            https: value("HTTPS_PROXY").map(Secret::new),
            no_proxy: value("NO_PROXY").unwrap_or_default().to_owned(),
        }
    }

    /// Both spellings of each, so that none is left to be inherited.
    pub fn pairs(&self) -> Vec<(String, Secret)> {
        let set = |url: &Option<Secret>| url.clone().unwrap_or(Secret::new(""));
        let values = [
            ("HTTP_PROXY", set(&self.http)),
            ("HTTPS_PROXY", set(&self.https)),
            ("NO_PROXY", Secret::new(&self.no_proxy)),
        ];
        let both = |(name, value): (&str, Secret)| [(name.to_owned(), value.clone()), (name.to_lowercase(), value)];
        values.into_iter().flat_map(both).collect()
    }

    /// The proxy that a Go program would use for this server.
    pub fn proxy_for(&self, is_https: bool, host: &str, port: u16) -> Option<&Secret> {
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        let is_direct =
            names::is_loopback(&host) || self.no_proxy.split(',').any(|entry| covers(entry.trim(), &host, port));
        let proxy = if is_https { &self.https } else { &self.http };
        proxy.as_ref().filter(|_| !is_direct)
    }
}

/// Whether it can be an entry of `NO_PROXY`.
pub fn is_exclusion(entry: &str) -> bool {
    let name = entry.strip_prefix("*.").or(entry.strip_prefix('.')).unwrap_or(entry);
    entry == "*" || entry.parse::<IpNet>().is_ok() || entry.parse::<IpAddr>().is_ok() || is_host(name)
}

fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(range) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| range.contains(&address));
    }
    let name = match entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err()) {
        Some((name, only)) if only.parse() == Ok(port) => name.trim_matches(['[', ']']),
        Some(_) => return false,
        None => entry,
    };
    if let Ok(listed) = name.parse::<IpAddr>() {
        return address == Some(listed);
    }
    let name = name.to_ascii_lowercase();
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        _ if entry == "*" => true,
        _ if name.is_empty() || address.is_some() => false,
        Some(parent) => host.ends_with(&format!(".{parent}")),
        None => host == name || host.ends_with(&format!(".{name}")),
    }
}
