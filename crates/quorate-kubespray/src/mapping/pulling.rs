//! Registries, the proxy and host policy. No password is carried: its field names a variable to put it in.

use quorate_model::base::{Code, authority, server_of, split_password};
use serde_json::{Map, Value as Json, json};

use super::groups::Scope::Nodes;
use super::kind::{self, Kind};
use super::reader::{Reader, Setting, ask, fix};
use super::report::Outcome;
use crate::value::{scalar_text, truth};

const REGISTRIES: &str = "images.registries";

pub fn map(reader: &mut Reader) {
    repository(reader);
    let mut registries = Map::new();
    let sources =
        [mirrors(reader, &mut registries), insecure(reader, &mut registries), logins(reader, &mut registries)];
    for setting in sources.iter().flatten() {
        if registries.is_empty() {
            reader.settle(setting, Outcome::NotNeeded, "Quorate's default is the same");
        } else {
            reader.carry(setting, REGISTRIES, registries.clone().into());
        }
    }
    proxy(reader);
    policy(reader);
}

fn repository(reader: &mut Reader) {
    const PATH: &str = "images.repository";
    let Some(own) = reader.shared(Nodes, ask("kube_image_repo", Kind::Text, PATH)) else { return };
    if ["registry.k8s.io", "k8s.gcr.io", "gcr.io/google-containers", "gcr.io/google_containers"].contains(&own.text()) {
        return reader.settle(&own, Outcome::NotNeeded, "Kubernetes' own registry is Quorate's default");
    }
    reader.carry(&own, PATH, own.value.clone());
    let mut has_others = false;
    for variable in ["gcr_image_repo", "docker_image_repo", "quay_image_repo", "github_image_repo"] {
        if let Some(same) = reader.shared(Nodes, ask(variable, Kind::Text, PATH)).filter(|it| it.value == own.value) {
            reader.settle(&same, Outcome::Carried, PATH);
            has_others = true;
        }
    }
    if !has_others {
        let message = format!("{} becomes `{PATH}`, from which the add-ons' images come too", own.source);
        let fix = "copy those there, or give only registry.k8s.io a mirror in `images.registries`";
        reader.report(Code::SettingUnsupported.warning(message, fix), PATH);
    }
}

fn entry<'a>(registries: &'a mut Map<String, Json>, name: &str) -> &'a mut Json {
    let name = if name == server_of("docker.io") { "docker.io" } else { name };
    registries.entry(name.to_ascii_lowercase()).or_insert(json!({}))
}

/// kubespray lists a registry among its own mirrors to say how it is reached.
fn add_source(registries: &mut Map<String, Json>, prefix: &str, url: &str, skip_verify: bool) -> Option<()> {
    let server = authority(url).filter(|server| !server.is_empty() && !url.contains('@'))?;
    if server != server_of(prefix) {
        let list = &mut entry(registries, prefix)["mirrors"];
        *list = list.as_array().into_iter().flatten().cloned().chain([json!(url)]).collect();
    } else if url.starts_with("http://") {
        entry(registries, prefix)["plainHttp"] = json!(true);
    }
    if skip_verify && url.starts_with("https://") {
        entry(registries, &server)["skipVerify"] = json!(true);
    }
    Some(())
}

fn items(value: &Json) -> &[Json] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn mirrors(reader: &mut Reader, registries: &mut Map<String, Json>) -> Option<Setting> {
    let setting = reader.shared(Nodes, ask("containerd_registries_mirrors", Kind::Any, REGISTRIES))?;
    let mut lost = None;
    let mut carry = |registry: &Json| {
        let prefix = registry["prefix"].as_str()?;
        lost = lost.or((prefix == "_default").then_some("a mirror for every registry"));
        for mirror in registry["mirrors"].as_array()? {
            add_source(registries, prefix, mirror["host"].as_str()?, truth(&mirror["skip_verify"]) == Some(true))?;
            let parts = [("ca", "a CA file on the hosts"), ("client", "a client certificate"), ("header", "a header")];
            lost = lost.or(parts.into_iter().find(|(part, _)| !kind::is_empty(&mirror[part])).map(|(_, what)| what));
        }
        registry["server"].as_str().filter(|url| url.starts_with("http://")).map_or(Some(()), |url| {
            let is_listed = registry["mirrors"].as_array()?.iter().any(|mirror| mirror["host"] == url);
            if is_listed { Some(()) } else { add_source(registries, prefix, url, false) }
        })
    };
    if !items(&setting.value).iter().all(|registry| carry(registry).is_some()) {
        reader.invalid(&setting, "a list of `prefix` and `mirrors`, each mirror with a URL as its `host`", REGISTRIES);
    } else if let Some(what) = lost {
        let message = format!("{} names {what}, which is not carried", setting.source);
        let finding = Code::SettingUnsupported.error(message, fix("remove that", REGISTRIES));
        reader.refuse(&setting, finding, REGISTRIES);
    }
    Some(setting)
}

/// The form before kubespray 2.23.
fn insecure(reader: &mut Reader, registries: &mut Map<String, Json>) -> Option<Setting> {
    let setting = reader.shared(Nodes, ask("containerd_insecure_registries", Kind::Mapping, REGISTRIES))?;
    let mut all =
        setting.value.as_object()?.iter().flat_map(|(name, urls)| items(urls).iter().map(move |url| (name, url)));
    if !all.all(|(name, url)| url.as_str().and_then(|url| add_source(registries, name, url, true)).is_some()) {
        reader.invalid(&setting, "a mapping of registries to URLs", REGISTRIES);
    }
    drop(all);
    Some(setting)
}

fn ask_for_password(reader: &mut Reader, setting: &Setting, variable: &str) {
    let message = format!("{} holds a password, which is not written to cluster.yaml", setting.source);
    reader.report(Code::SecretNotCarried.warning(message, format!("put it in the variable {variable}")), "");
}

fn logins(reader: &mut Reader, registries: &mut Map<String, Json>) -> Option<Setting> {
    let setting = reader.shared(Nodes, ask("containerd_registry_auth", Kind::Any, REGISTRIES))?;
    for login in items(&setting.value) {
        let (Some(name), Some(user)) =
            (login["registry"].as_str(), scalar_text(&login["username"]).filter(|it| !it.is_empty()))
        else {
            reader.invalid(&setting, "a list of `registry`, `username` and `password`", REGISTRIES);
            continue;
        };
        let suffix = name.to_ascii_uppercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let variable = format!("QUORATE_PASSWORD_{suffix}");
        ask_for_password(reader, &setting, &variable);
        let registry = entry(registries, name);
        (registry["username"], registry["passwordEnv"]) = (json!(user), json!(variable));
    }
    Some(setting)
}

fn proxy(reader: &mut Reader) {
    const PATH: &str = "proxy.url";
    const VARIABLE: &str = "QUORATE_PROXY_PASSWORD";
    let [https, http] = ["https_proxy", "http_proxy"].map(|name| reader.shared(Nodes, ask(name, Kind::Text, PATH)));
    let Some(chosen) = https.as_ref().or(http.as_ref()) else { return };
    let (url, password) = split_password(chosen.text());
    reader.carry(chosen, PATH, if url.contains("://") { url } else { format!("http://{url}") }.into());
    if password.is_some() {
        reader.write("proxy.passwordEnv", VARIABLE.into());
        ask_for_password(reader, chosen, VARIABLE);
    }
    if let Some(same) = http.as_ref().filter(|http| http.value == chosen.value) {
        reader.settle(same, Outcome::Carried, PATH);
    }
    let mut direct: Vec<String> = Vec::new();
    for variable in ["no_proxy", "additional_no_proxy"] {
        let Some(setting) = reader.shared(Nodes, ask(variable, Kind::Flag, "proxy.noProxy")) else { continue };
        direct.extend(setting.text().split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(str::to_owned));
        reader.carry(&setting, "proxy.noProxy", direct.clone().into());
    }
}

/// Only what the inventory writes: by itself, Quorate leaves a host's swap and SELinux as they are.
fn policy(reader: &mut Reader) {
    if let Some(state) = reader.shared(Nodes, ask("preinstall_selinux_state", Kind::Text, "hostPolicy.selinux")) {
        let policy = if state.text() == "enforcing" { "keep" } else { "permissive" };
        reader.carry(&state, "hostPolicy.selinux", policy.into());
    }
    if reader.field("kubelet.config.failSwapOn") == true
        && let Some(setting) = reader.shared(Nodes, ask("kubelet_fail_swap_on", Kind::Switch, "hostPolicy.swap"))
    {
        reader.carry(&setting, "hostPolicy.swap", "disable".into());
    }
}
