//! containerd's files for registries and the proxy.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use quorate_model::base::{File, server_of};
use quorate_model::cluster::{Cluster, Host, Images, PROXY_ENV, REGISTRIES_DIR, Secrets, Source};
use quorate_model::observed::installation::unit::environment_entry;
use serde_json::{Value, json};
use toml::Table;

use super::{file, toml_file};

/// containerd reads these at each pull, so a change needs no restart.
pub fn registry_files(images: &Images) -> Vec<File> {
    let mut paths = BTreeSet::new();
    let all = images.registries.keys().flat_map(|name| files_for_registry(images, name));
    all.filter(|file| paths.insert(file.path.clone())).collect()
}

/// Its `hosts.toml` goes last, so that no pull meets one that names a missing CA.
pub fn files_for_registry(images: &Images, registry: &str) -> Vec<File> {
    let authority = |source: Source| Some(File { path: ca_path(&source.name), mode: 0o644, text: source.ca? });
    let hosts = toml_file(format!("{REGISTRIES_DIR}/{registry}/hosts.toml"), 0o644, &hosts(images, registry));
    images.sources(registry, &Secrets::default()).into_iter().filter_map(authority).chain([hosts]).collect()
}

pub fn is_for_registry(path: &str, registry: &str) -> bool {
    path.starts_with(&format!("{REGISTRIES_DIR}/{registry}/"))
}

fn ca_path(registry: &str) -> String {
    format!("{REGISTRIES_DIR}/{registry}/ca.crt")
}

/// The mirrors are tried in the order of their tables.
fn hosts(images: &Images, registry: &str) -> Table {
    let (mut top, mut mirrors) = (Table::new(), Table::new());
    for source in images.sources(registry, &Secrets::default()) {
        let mut own = Table::new();
        own.extend(source.ca.as_ref().map(|_| ("ca".to_owned(), ca_path(&source.name).into())));
        own.extend(source.skip_verify.then(|| ("skip_verify".to_owned(), true.into())));
        if source.is_mirror {
            own.insert("capabilities".to_owned(), vec!["pull", "resolve"].into());
            own.extend(source.has_own_path().then(|| ("override_path".to_owned(), true.into())));
            mirrors.insert(source.url, own.into());
        } else {
            top.insert("server".to_owned(), source.url.into());
            top.extend(own);
        }
    }
    // Early patches of containerd 1.7 ignore a file that has no `host` table.
    top.insert("host".to_owned(), mirrors.into());
    top
}

/// By server. Logins in containerd's own configuration serve the sandbox image too, which the kubelet does not pull.
pub(super) fn logins(cluster: &Cluster) -> impl Iterator<Item = (&str, Value)> {
    cluster.settings.images.registries.iter().filter_map(|(name, registry)| {
        let (user, password) = (registry.username.as_ref()?, cluster.secrets.registries.get(name)?.expose());
        Some((server_of(name), json!({"username": user, "password": password})))
    })
}

pub(super) fn proxy_file(cluster: &Cluster, host: &Host) -> Option<File> {
    let pairs = cluster.settings.proxy_variables(host, &cluster.secrets)?.pairs();
    let lines: String = pairs.iter().map(|(name, value)| environment_entry(name, value.expose())).collect();
    Some(file(PROXY_ENV, 0o600, &lines))
}
