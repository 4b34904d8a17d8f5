//! The names of images and registries.

use std::net::IpAddr;

use url::{Position, Url};

use crate::base::is_dns_name;

/// The host of a URL, with its port unless that is the usual one.
pub fn authority(url: &str) -> Option<String> {
    Some(Url::parse(url).ok()?[Position::BeforeHost..Position::AfterPort].to_owned())
}

/// The host that serves a registry. Only Docker Hub's differs from its name.
pub fn server_of(registry: &str) -> &str {
    if registry == "docker.io" { "registry-1.docker.io" } else { registry }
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

/// A name or an address, with or without a port.
pub fn is_host(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok_and(|port| port > 0) => host,
        _ => text,
    };
    let in_brackets = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    is_dns_name(host) || in_brackets.is_some_and(|address| address.parse::<IpAddr>().is_ok())
}

/// Without a dot or a port, a name is taken for a user of Docker Hub.
pub fn is_name(name: &str) -> bool {
    is_host(name) && name == name.to_ascii_lowercase() && (name.contains(['.', ':']) || name == "localhost")
}

/// An image's repository within its registry, and its digest or tag.
pub fn repository_and_tag(reference: &str) -> (String, String) {
    let rest = split(reference).1;
    let (named, digest) = rest.split_once('@').map_or((rest.as_str(), None), |(named, digest)| (named, Some(digest)));
    let (repository, tag) = named.split_once(':').unwrap_or((named, "latest"));
    (repository.to_owned(), digest.unwrap_or(tag).to_owned())
}

pub fn split_image(image: &str) -> (&str, &str) {
    let image = image.split('@').next().unwrap_or_default();
    image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((image, "latest"))
}
