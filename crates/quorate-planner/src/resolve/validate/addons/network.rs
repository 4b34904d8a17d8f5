//! Combinations of pod network, kube-proxy and values that cannot work.

use quorate_model::base::{Code, Finding};
use quorate_model::cluster::Settings;
use quorate_model::cluster::addons::Builtin;
use quorate_model::cluster::addons::line_of;
use quorate_model::spec::{KubeProxy, Origins, Plugin, Spec};
use serde_json::Value;

use crate::render::local_dns_address;

pub fn findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::from_iter(second_network(spec, origins, settings));
    if let Some(network) = settings.network_chart() {
        findings.extend(services(network, spec, origins, settings));
        findings.extend(values(network, spec, origins, settings));
    }
    findings.extend(settings.addons.builtins().filter_map(|(builtin, _)| version(builtin, spec, origins)));
    let asked = settings.tuning.kubelet.get("clusterDNS").map(Value::to_string);
    if let Some(cache) =
        local_dns_address(settings).filter(|cache| asked.is_some_and(|asked| !asked.contains(&cache.to_string())))
    {
        let [switch, servers] = ["dns.localCache", "kubelet.config.clusterDNS"].map(|path| origins.describe(path));
        let message = format!("{switch} starts a DNS cache at {cache}, and {servers} sends pods elsewhere");
        findings.push(Code::AddonConflict.warning(message, "remove one of the two"));
    }
    findings
}

/// With `none`, a network's name may stand for a chart that is wholly the user's.
fn second_network(spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (name, _) = spec.addons.0.iter().find(|(name, addon)| {
        let network = Builtin::named(name).filter(|builtin| builtin.is_network());
        let is_own = addon.chart_path().is_some() || addon.chart.is_some() && addon.version.is_some();
        network.is_some()
            && network != Builtin::of_plugin(settings.plugin)
            && !(settings.plugin == Plugin::None && is_own)
    })?;
    let (place, plugin) =
        (origins.describe(&format!("addons.{name}")), format!("{:?}", settings.plugin).to_lowercase());
    let message = format!("{place} is a pod network, and {} is {plugin}", origins.describe("network.plugin"));
    Some(Code::AddonConflict.error(message, format!("set `network.plugin: {name}`, or remove the add-on")))
}

fn services(network: Builtin, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (why, fix) =
        network.needs_kube_proxy(&spec.addons.written(network)).filter(|_| settings.kube_proxy == KubeProxy::None)?;
    Some(Code::NoServiceProxy.error(format!("{} is none, and {why}", origins.describe("network.kubeProxy")), fix))
}

fn values(network: Builtin, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (fault, fix) = network.conflict(settings, &spec.addons.written(network))?;
    let place = origins.describe(&format!("addons.{}.values", network.name()));
    Some(Code::AddonConflict.error(format!("{place} {fault}"), fix))
}

fn version(builtin: Builtin, spec: &Spec, origins: &Origins) -> Option<Finding> {
    let (name, pinned) = (builtin.name(), builtin.chart().version);

    let written = spec.addons.get(name)?.version.as_deref()?;
    let place = origins.describe(&format!("addons.{name}.version"));
    (line_of(written)? != line_of(&pinned)?).then(|| {
        let message = format!("Quorate's values for {name} are checked against {pinned}, not {written} ({place})");
        Code::VersionsNotRun.warning(message, "try it on a spare cluster first")
    })
}
