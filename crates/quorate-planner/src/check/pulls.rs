//! Which pulls and logins each host must prove before anything changes.

use std::collections::BTreeSet;

use quorate_model::base::{NodeName, Service, image, split};
use quorate_model::cluster::addons::Release;
use quorate_model::cluster::{CONTAINERD_CONFIG, Cluster, Host, PROXY_ENV, REGISTRIES_DIR, addons};
use quorate_model::rpc::ProbePull;

use crate::plan::{Action, Inputs, Plan};
use crate::render;
use crate::render::desired::DesiredState;
use crate::resolve::group::grouped;

pub fn of(inputs: &Inputs, plan: &Plan) -> Vec<(NodeName, ProbePull)> {
    let actions = grouped(plan.steps.iter().filter_map(|step| Some((step.host.as_ref()?, &step.action))));
    let cluster = inputs.cluster;
    let installed: Vec<String> = plan.installs().filter_map(|release| main_image(cluster, release)).collect();
    // The file may leave out the values with which a release runs, so only an image that a node has is sure to be its.
    let is_run = |image: &String| inputs.contents.hosts.keys().any(|name| held(inputs, name).any(|it| it == image));
    let running: Vec<String> =
        addons::releases(cluster).iter().filter_map(|release| main_image(cluster, release)).filter(is_run).collect();
    let of_host = |host: &Host| {
        let actions = actions.get(&host.name).map(Vec::as_slice).unwrap_or_default();
        let joins = actions.iter().any(|action| matches!(action, Action::Start { service: Service::Kubelet, .. }));
        let of_addons = installed.iter().chain(running.iter().filter(|_| joins));
        let requests = host_requests(inputs, host, actions, of_addons.cloned().collect()).unwrap_or_default();
        requests.into_iter().map(|request| (host.name.clone(), request)).collect::<Vec<_>>()
    };
    cluster.nodes().flat_map(of_host).collect()
}

/// The image that a built-in chart runs on every node, unless the user's chart or values may name another.
fn main_image(cluster: &Cluster, release: &Release) -> Option<String> {
    let builtin = release.builtin.filter(|_| release.chart.is_some())?;
    let (repository, addon) = (builtin.about().main_image?, cluster.addons.written(builtin));
    let values = serde_json::json!(addon.values).to_string();
    let is_own = addon.chart.is_some() || ["\"image", "\"registry\""].iter().any(|key| values.contains(key));
    let version = cluster.settings.addons.charts.get(builtin.name()).filter(|_| !is_own)?;
    Some(cluster.settings.image(&format!("{repository}:v{version}")))
}

fn held<'a>(inputs: &Inputs<'a>, host: &NodeName) -> impl Iterator<Item = &'a String> + use<'a> {
    inputs.contents.hosts.get(host).and_then(|contents| contents.policy.images.as_ref()).into_iter().flatten()
}

fn host_requests(
    inputs: &Inputs,
    host: &Host,
    actions: &[&Action],
    mut images: BTreeSet<String>,
) -> Option<Vec<ProbePull>> {
    let (settings, seen) = (&inputs.cluster.settings, &inputs.contents.hosts.get(&host.name)?.policy);
    let facts = inputs.observed.facts.get(&host.name)?;
    let archives = inputs.archives.get(&host.platform.arch).into_iter().flatten();
    let archived: BTreeSet<&String> = archives.flat_map(|archive| &archive.references).collect();
    // A chart may name its image by a digest.
    let name_of = |image: &str| (split(image).0.to_owned(), image::repository_and_tag(image).0);
    images.retain(|image| {
        !held(inputs, &host.name).any(|own| own == image) && archived.iter().all(|own| name_of(own) != name_of(image))
    });
    for action in actions {
        if let Action::LoadImages { pulls, .. } = action {
            images.extend(pulls.iter().cloned());
        }
    }
    let changes = |is_it: fn(&str) -> bool| {
        actions.iter().flat_map(|action| action.files()).any(|change| is_it(&change.after.path))
    };
    let is_reconfigured =
        changes(|path| path.starts_with(REGISTRIES_DIR) || [CONTAINERD_CONFIG, PROXY_ENV].contains(&path));
    if images.is_empty() && !is_reconfigured {
        return None;
    }
    // Only an adopted host can differ, and rendering is the dearest part of planning.
    let fit = inputs
        .observed
        .adoption
        .as_deref()
        .map(|adoption| DesiredState::of(inputs.cluster, Some(adoption), host).fit)
        .unwrap_or_default();
    if fit.pulls_otherwise {
        return None;
    }
    if is_reconfigured {
        let is_affected =
            |image: &String| settings.proxy.is_some() || settings.images.registries.contains_key(split(image).0);
        let all = fit.all_images.unwrap_or_else(|| render::images(inputs.cluster, host));
        images.extend(all.into_iter().filter(|image| is_affected(image) && !archived.contains(image)));
    }
    // Someone else's settings for a registry may lead anywhere.
    let is_theirs = |registry: &str| {
        let applies = |path: &&String| [registry, "_default"].iter().any(|name| render::is_for_registry(path, name));
        !settings.images.registries.contains_key(registry)
            && seen.registry_files.iter().filter(applies).any(|path| !facts.owns_file(path))
    };
    let proxy =
        settings.proxy_variables(host, &inputs.cluster.secrets).unwrap_or_else(|| seen.containerd_proxy.clone());
    let for_image = |image: String| {
        let registry = split(&image).0;
        let sources = (!is_theirs(registry)).then(|| settings.images.sources(registry, &inputs.cluster.secrets))?;
        Some(ProbePull { image: Some(image), sources, proxy: proxy.clone() })
    };
    let mut requests: Vec<ProbePull> = images.into_iter().filter_map(for_image).collect();
    // The user's own pods depend on the other logins.
    let first_asked: BTreeSet<String> =
        requests.iter().filter_map(|request| Some(request.sources.first()?.name.clone())).collect();
    let logins = settings.images.registries.keys().filter(|name| !first_asked.contains(*name));
    let logins = logins
        .map(|name| settings.images.server(name, &inputs.cluster.secrets))
        .filter(|server| server.login.is_some());
    if changes(|path| path == CONTAINERD_CONFIG) {
        requests.extend(logins.map(|server| ProbePull { image: None, sources: vec![server], proxy: proxy.clone() }));
    }
    Some(requests)
}
