//! The fields for registries and the proxy. No message quotes a URL, which may hold a password.

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, is_name, split_password};
use quorate_model::cluster::{is_exclusion, mirror_url};
use quorate_model::spec::{Origins, ProxySpec, RegistrySpec, Spec};
use url::Url;

/// What is wrong, and what to do.
type Fault = (&'static str, &'static str);

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut refuse = |path: &str, (fault, fix): Fault| {
        let code = if path.starts_with("proxy") { Code::InvalidProxy } else { Code::InvalidRegistry };
        findings.push(code.error(format!("{} {fault}", origins.describe(path)), fix));
    };
    let repository = spec.images.repository.as_deref().map(|text| text.trim().trim_end_matches('/'));
    if repository.is_some_and(|repository| !repository.is_empty() && !is_repository(repository)) {
        let fix = "write a registry and perhaps a path in lower case, without https://, as in registry.example.org/k8s";
        refuse("images.repository", ("is not the start of an image's name", fix));
    }
    for (name, registry) in spec.images.registries.iter().flatten() {
        registry_fault(name, registry)
            .into_iter()
            .for_each(|fault| refuse(&format!("images.registries.{name}"), fault));
    }
    proxy_fault(&spec.proxy).into_iter().for_each(|(path, fault)| refuse(path, fault));
    findings
}

fn is_repository(text: &str) -> bool {
    let is_end = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let is_folder = |part: &str| {
        part.starts_with(is_end) && part.ends_with(is_end) && part.chars().all(|it| is_end(it) || "._-".contains(it))
    };
    let mut parts = text.split('/');
    parts.next().is_some_and(is_name) && parts.all(is_folder)
}

fn web_url(text: &str) -> Option<Url> {
    let is_plain = (text.starts_with("http://") || text.starts_with("https://"))
        && !text.contains(|letter: char| !letter.is_ascii_graphic() || "?#\\\"".contains(letter));
    Url::parse(text).ok().filter(|_| is_plain)
}

fn registry_fault(name: &str, registry: &RegistrySpec) -> Option<Fault> {
    let mirrors: Vec<&str> = registry.mirrors.iter().flatten().map(|url| url.trim()).collect();
    let distinct: BTreeSet<String> = mirrors.iter().map(|url| mirror_url(url)).collect();
    let has_user = registry.username.as_ref().is_none_or(|user| !user.is_empty());
    Some(if !is_name(name) {
        (
            "is not a registry's name",
            "write it as images name it, in lower case: docker.io, or registry.example.org:5000",
        )
    } else if mirrors.iter().any(|url| url.contains('@')) {
        ("has a mirror with a login in its URL", "put `username` and `passwordFile` under the mirror's own name")
    } else if mirrors.iter().any(|url| web_url(url).is_none()) {
        ("has a mirror that is not a URL", "write it as https://HOST or http://HOST:PORT")
    } else if distinct.len() < mirrors.len() {
        ("lists a mirror twice", "list each once")
    } else if registry.username.as_ref().is_some_and(|user| user.contains(':')) {
        ("has a colon in its `username`", "write only the name; the password goes in `passwordFile` or `passwordEnv`")
    } else {
        return password_fault(&registry.password_file, &registry.password_env, has_user);
    })
}

fn password_fault(file: &Option<String>, variable: &Option<String>, has_user: bool) -> Option<Fault> {
    let is_variable = |name: &str| !name.is_empty() && super::is_plain(name, "_");
    Some(match (file, variable) {
        (None, None) => return None,
        (Some(_), Some(_)) => ("has both `passwordFile` and `passwordEnv`", "keep one"),
        _ if !has_user => ("has a password and no user", "name the user, or remove the password"),
        (Some(file), _) if file.trim().is_empty() => ("has an empty `passwordFile`", "name a file"),
        (_, Some(name)) if !is_variable(name) => (
            "has a `passwordEnv` that is not a variable's name",
            "write the name alone, without `$`, and never the password",
        ),
        _ => return None,
    })
}

fn proxy_fault(proxy: &ProxySpec) -> Option<(&'static str, Fault)> {
    let (url, password) = proxy.url.as_ref().map(|url| split_password(url.expose())).unzip();
    let password = password.flatten();
    if url.as_ref().is_some_and(|url| !url.is_empty() && web_url(url).is_none_or(|url| url.path() != "/")) {
        return Some(("proxy.url", ("is not a proxy's URL", "write it as http://HOST:PORT, or http://USER@HOST:PORT")));
    }
    if password.as_ref().is_some_and(|password| password.expose().contains(char::is_control)) {
        return Some(("proxy.url", ("has a control character in its password", "remove it")));
    }
    if password.is_some() && (proxy.password_file.is_some() || proxy.password_env.is_some()) {
        return Some(("proxy.url", ("holds a password, and the proxy has another", "take it out of the URL")));
    }
    if !proxy.no_proxy.iter().flatten().all(|entry| is_exclusion(entry.trim())) {
        let fix = "list each one by itself, as in [example.org, 192.0.2.7, 198.51.100.0/24]";
        return Some(("proxy.noProxy", ("has an entry that is no domain, address or range", fix)));
    }
    let has_user = url.is_none_or(|url| url.contains('@'));
    Some(("proxy", password_fault(&proxy.password_file, &proxy.password_env, has_user)?))
}
