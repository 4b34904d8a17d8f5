//! Packaged charts in `charts/` of the artifacts directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use quorate_model::base::{Code, Finding, NodeName, Version};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::addons::{Builtin, Release};
use quorate_model::rpc::InstallRelease;
use quorate_model::spec::chart::{Chart, Published};
use quorate_model::spec::{AddonSpec, Spec};
use quorate_planner::plan::Plan;

use crate::input::addon_files;

pub fn at_hand(directory: Option<&Path>, chart: &Published) -> Option<PathBuf> {
    let folder = directory?.join("charts");
    chart.file_names().into_iter().map(|name| folder.join(name)).find(|path| path.is_file())
}

/// The archive of a published chart if the directory has it, else the chart as it is.
pub fn for_helm(directory: Option<&Path>, chart: &Chart) -> Result<Chart, String> {
    match chart {
        Chart::Published(published) if let Some(path) = at_hand(directory, published) => addon_files::chart(&path),
        _ => Ok(chart.clone()),
    }
}

/// With a directory, nothing is downloaded unless the file names a source or a mirror.
pub fn findings(spec: &Spec, plan: &Plan) -> Vec<Finding> {
    let directory = spec.artifacts.directory.as_deref().map(Path::new);
    let finding = |release: &Release| {
        let Some(Chart::Published(chart)) = &release.chart else { return None };
        if let Some(path) = at_hand(directory, chart) {
            let why = addon_files::chart(&path).err()?;
            return Some(Code::ArtifactUnusable.error(why, "fetch it again with `helm pull`"));
        }
        let is_named =
            spec.addons.get(&release.addon).is_some_and(|addon| addon.repository.is_some() || addon.chart.is_some());
        if chart.can_be_downloaded() && (is_named || directory.is_none() || spec.artifacts.mirror.is_some()) {
            return None;
        }
        let message = format!("the chart {} {} is not in an artifacts directory", chart.name(), chart.version);
        let fix = format!("put it there with `helm pull`, or set `addons.{}.repository` to download it", release.addon);
        let folder = directory.unwrap_or(Path::new("ARTIFACTS")).join("charts");
        let looked_at = format!("no file {}", folder.join(&chart.file_names()[0]).display());
        let upstream = chart.repository.as_ref().map(|url| format!("its repository is {url}"));
        Some(Code::ArtifactMissing.error(message, fix).detail(looked_at).details(upstream))
    };
    plan.installs().filter_map(finding).collect()
}

/// For a new cluster: where the directory lacks a built-in chart's default version, pins the newest that it has.
pub fn pin_versions(directory: &Path, spec: &mut Spec) {
    let entries = fs::read_dir(directory.join("charts")).into_iter().flatten().flatten();
    let names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    for &builtin in Builtin::ALL {
        let chart = builtin.chart();
        let version = |name: &String| {
            name.strip_prefix(chart.name())?.strip_prefix('-')?.strip_suffix(".tgz")?.parse::<Version>().ok()
        };
        let newest = names.iter().filter_map(version).max().filter(|_| at_hand(Some(directory), &chart).is_none());
        let Some(newest) = newest else { continue };
        if spec.network.plugin.and_then(Builtin::of_plugin) == Some(builtin)
            && spec.addons.get(builtin.name()).is_none()
        {
            spec.addons.0.push((builtin.name().to_owned(), AddonSpec::default()));
        }
        for (_, addon) in
            spec.addons.0.iter_mut().filter(|(name, addon)| name == builtin.name() && addon.chart.is_none())
        {
            addon.version.get_or_insert(newest.to_string());
        }
    }
}

/// The call that has Helm on `host` make this revision of a release.
pub fn request(
    cluster: &Cluster,
    host: &NodeName,
    directory: Option<&Path>,
    release: &Release,
    revision: u64,
) -> anyhow::Result<InstallRelease> {
    let chart = release.chart.as_ref().context("the release has no chart")?;
    let mut request = release.request(for_helm(directory, chart).map_err(anyhow::Error::msg)?, revision);
    let proxy = cluster.hosts.get(host).and_then(|host| cluster.settings.proxy_variables(host, &cluster.secrets));
    request.env.extend(proxy.into_iter().flat_map(|proxy| proxy.pairs()));
    if let Chart::Published(chart) = &request.chart {
        request.server = cluster.settings.images.server_for_chart(chart, &cluster.secrets);
    }
    Ok(request)
}
