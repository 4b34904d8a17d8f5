//! Registries and the proxy on an adopted cluster, whose members' containerd is not Quorate's to configure.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, File, NodeName, Role, Service, list};
use quorate_model::cluster::{Images, PROXY_ENV, Proxy, Registry, Secrets, Settings, Source};
use quorate_model::observed::{AdoptedHost, Pulling, Setting, Verdict};
use serde_json::{Value, json};

use crate::render;
use crate::render::adopted::Fitting;
use crate::render::desired::DesiredState;

fn of(found: &AdoptedHost) -> Pulling {
    found.installation.runtime.as_ref().map(|runtime| runtime.pulling.clone()).unwrap_or_default()
}

/// Gives `settings` what the control planes' own containerd has. Where they differ, the first counts.
pub(crate) fn carry(hosts: &BTreeMap<NodeName, AdoptedHost>, settings: &mut Settings) -> Vec<Setting> {
    let members = hosts.values().filter(|host| host.has(Role::ControlPlane) && host.has_their_runtime());
    let mut report = Vec::new();
    let mut add = |verdict, name: String, note: String| report.push(Setting { verdict, name, note });
    for Pulling { registries, proxy, lost, .. } in members.map(of) {
        for (name, registry) in registries {
            settings.images.registries.entry(name).or_insert(registry);
        }
        settings.proxy = settings.proxy.take().or(proxy);
        for what in lost {
            add(Verdict::LeftAlone, "containerd".to_owned(), format!("{what}, which joiners do not get"));
        }
    }
    for (name, registry) in &settings.images.registries {
        let parts = [
            (!registry.mirrors.is_empty(), "mirrors"),
            (registry.ca.is_some(), "a CA"),
            (registry.username.is_some(), "a login"),
            (registry.plain_http, "plain HTTP"),
            (registry.skip_verify, "any certificate"),
        ];
        let parts = parts.into_iter().filter_map(|(has, part)| has.then_some(part));
        add(Verdict::Carried, format!("images.registries.{name}"), list(parts));
    }
    if let Some(proxy) = &settings.proxy {
        add(Verdict::Carried, "proxy".to_owned(), proxy.url.clone());
    }
    report
}

/// The field `images.registries`. An omitted CA or password keeps what runs.
pub(crate) fn registries_field(images: &Images) -> Value {
    let entry =
        |(name, registry): (&String, &Registry)| (name.clone(), json!(Registry { ca: None, ..registry.clone() }));
    if images.registries.is_empty() { Value::Null } else { images.registries.iter().map(entry).collect() }
}

/// All that a registry's own files say.
fn route(images: &Images, registry: &str) -> Vec<Source> {
    images.sources(registry, &Secrets::default())
}

fn user<'a>(images: &'a Images, registry: &str) -> Option<&'a String> {
    images.registries.get(registry)?.username.as_ref()
}

/// For a containerd that is someone else's: adds the registries that it has no files for, and reports the rest.
pub(super) fn fit(fitting: &Fitting, desired: &mut DesiredState) {
    let Fitting { adoption, cluster, host, found, .. } = fitting;
    let (wanted, pulling) = (&cluster.settings, of(found));
    let own = Images { repository: None, registries: pulling.registries.clone() };
    // Members may differ from each other, and stay so while the file says what was carried.
    let (usual, usual_proxy) =
        if found.is_node() { (&adoption.bare.images, &adoption.bare.proxy) } else { (&own, &pulling.proxy) };
    let is_free = |file: &File| found.owns(&file.path) || !pulling.files.contains(&file.path);
    let (mut kept, mut lacking, mut differs) = (Vec::<File>::new(), Vec::new(), !pulling.lost.is_empty());
    let mut compare = |what: String, is_own: bool, is_usual: bool| {
        differs |= !is_own;
        lacking.extend((!is_own && !is_usual).then_some(what));
    };
    let names: BTreeSet<&String> = wanted.images.registries.keys().chain(own.registries.keys()).collect();
    for name in names {
        let [is_own, is_usual] = [&own, usual].map(|other| route(other, name) == route(&wanted.images, name));
        let files = render::files_for_registry(&wanted.images, name);
        let is_ours = files.last().is_some_and(|hosts| found.owns(&hosts.path));
        let can_add = pulling.reads_registries_dir
            && wanted.images.registries.contains_key(name)
            && !pulling.files.iter().any(|path| !found.owns(path) && render::is_for_registry(path, name));
        if is_ours || (can_add && !is_own && !is_usual) {
            kept.extend(files.into_iter().filter(|file| is_free(file) && wanted.images.registries.contains_key(name)));
        } else {
            compare(format!("the mirrors or trust for {name}"), is_own, is_usual);
        }
        let [is_own, is_usual] = [&own, usual].map(|other| user(other, name) == user(&wanted.images, name));
        compare(format!("the login for {name}"), is_own, is_usual);
    }
    let is_wanted = |other: &Option<Proxy>| *other == wanted.proxy;
    compare("the proxy".to_owned(), is_wanted(&pulling.proxy), is_wanted(usual_proxy));

    desired.registry_files.retain(|file| kept.contains(file));
    desired.fit.pulls_otherwise = differs;
    if !lacking.is_empty() {
        let name = &host.name;
        let message = format!("the file asks for {}, but Quorate does not manage the runtime on {name}", list(lacking));
        desired.fit.findings.push(Code::FileTheirs.warning(message, "make that change there yourself").on(name));
    }
    // What is left to differ from the usual files has nothing to do with pulling.
    let mut rest = fitting.before.clone();
    rest.settings = Settings { proxy: adoption.bare.proxy.clone(), ..wanted.clone() };
    rest.settings.images.registries.clone_from(&adoption.bare.images.registries);
    if let Some(files) = desired.services.get_mut(&Service::Containerd) {
        *files = render::service_files(&rest, host, Service::Containerd);
        files.retain(|file| file.path != PROXY_ENV);
    }
}
