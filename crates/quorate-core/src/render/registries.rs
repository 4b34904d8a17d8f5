//! containerd's files for registries and the proxy.

use std::collections::BTreeSet;

use super::file;
use super::unit::assignment;
use crate::cluster::{Host, Settings};
use crate::file::File;
use crate::registry::{Images, PROXY_ENV, REGISTRIES_DIR, Source, server_of};

/// containerd reads these at each pull, so a change needs no restart.
pub fn registry_files(images: &Images) -> Vec<File> {
    let mut paths = BTreeSet::new();
    let all = images.registries.keys().flat_map(|name| files_for_registry(images, name));
    all.filter(|file| paths.insert(file.path.clone())).collect()
}

/// Its `hosts.toml` goes last, so that no pull meets one that names a missing CA.
pub fn files_for_registry(images: &Images, registry: &str) -> Vec<File> {
    let authority = |source: Source| Some(File { path: ca_path(&source.name), mode: 0o644, text: source.ca? });
    let hosts = file(format!("{REGISTRIES_DIR}/{registry}/hosts.toml"), 0o644, &hosts(images, registry));
    images.sources(registry).into_iter().filter_map(authority).chain([hosts]).collect()
}

pub fn is_for_registry(path: &str, registry: &str) -> bool {
    path.starts_with(&format!("{REGISTRIES_DIR}/{registry}/"))
}

fn ca_path(registry: &str) -> String {
    format!("{REGISTRIES_DIR}/{registry}/ca.crt")
}

/// JSON's strings are TOML's too.
fn quoted(text: &str) -> String {
    serde_json::json!(text).to_string()
}

fn hosts(images: &Images, registry: &str) -> String {
    let trust = |source: &Source| {
        let ca = source.ca.as_ref().map(|_| format!("ca = {}\n", quoted(&ca_path(&source.name))));
        ca.unwrap_or_default() + if source.skip_verify { "skip_verify = true\n" } else { "" }
    };
    let (mut server, mut mirrors) = (String::new(), String::new());
    for source in images.sources(registry) {
        let (url, trust) = (quoted(&source.url), trust(&source));
        if source.is_mirror {
            let path = if source.has_own_path() { "override_path = true\n" } else { "" };
            mirrors += &format!("\n[host.{url}]\ncapabilities = [\"pull\", \"resolve\"]\n{path}{trust}");
        } else {
            server = format!("server = {url}\n{trust}");
        }
    }
    // Early patches of containerd 1.7 ignore a file that has no `host` table.
    server + if mirrors.is_empty() { "\n[host]\n" } else { &mirrors }
}

/// Logins in containerd's own configuration serve the sandbox image too, which the kubelet does not pull.
pub(super) fn logins(images: &Images, plugin: &str) -> String {
    let tables = images.registries.iter().filter_map(|(name, registry)| {
        let (user, password) = (quoted(registry.username.as_ref()?), quoted(registry.password.0.as_ref()?.expose()));
        let server = quoted(server_of(name));
        Some(format!("\n[{plugin}.registry.configs.{server}.auth]\nusername = {user}\npassword = {password}\n"))
    });
    tables.collect()
}

pub(super) fn proxy_file(settings: &Settings, host: &Host) -> Option<File> {
    let pairs = settings.proxy_variables(host)?.pairs();
    let lines: String = pairs.iter().map(|(name, value)| assignment(name, value.expose())).collect();
    Some(file(PROXY_ENV, 0o600, &lines))
}
