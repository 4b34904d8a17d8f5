//! Versions that do not go together, by Kubernetes' skew policy.

use quorate_model::base::finding::error_if;
use quorate_model::base::{Code, NodeName, StaticPod, Version};
use quorate_model::observed::EtcdView;

use super::{Chart, Examination};

pub fn diagnose(examination: &Examination, view: &EtcdView, chart: &mut Chart) {
    let of = |pod: StaticPod| -> Vec<(&NodeName, Version)> {
        examination
            .hosts
            .iter()
            .filter_map(|(name, host)| Some((name, (*host.setup.control_plane.get(&pod)?)?)))
            .collect()
    };
    let members = view.hosts.iter().filter_map(|(name, local)| Some((name, local.status.as_ref()?.version?)));
    mixed("etcd's members", &members.collect::<Vec<_>>(), chart);
    let servers = of(StaticPod::ApiServer);
    mixed("the API servers", &servers, chart);

    let versions = || servers.iter().map(|(_, version)| *version);
    let (Some(oldest), Some(newest)) = (versions().min(), versions().max()) else { return };
    let mut judge = |component: &str, name: &NodeName, version: Version, most_behind: u32| {
        let (message, fix) = if version.minor > oldest.minor {
            (
                format!("is newer than an API server, at {oldest}"),
                format!("upgrade every API server, or put {component} back"),
            )
        } else if version.minor + most_behind < newest.minor {
            (format!("is too far behind an API server, at {newest}"), format!("upgrade {component}"))
        } else {
            return;
        };
        chart.add(Code::VersionSkew.error(format!("{component} {version} on {name} {message}"), fix).on(name));
    };
    for pod in [StaticPod::ControllerManager, StaticPod::Scheduler] {
        of(pod).into_iter().for_each(|(name, version)| judge(pod.name(), name, version, 1));
    }
    let registered = examination.nodes.iter().flatten().filter_map(|(name, node)| Some((name, node.kubelet?)));
    let unregistered = examination.hosts.iter().filter(|(name, _)| examination.node(name).is_none());
    let installed = unregistered.filter_map(|(name, host)| Some((name, host.setup.kubelet.as_ref()?.version?)));
    for (name, version) in registered.chain(installed) {
        judge("the kubelet", name, version, if version.minor < 25 { 2 } else { 3 });
    }
}

/// One minor apart is an upgrade that is not finished, and more is not supported.
fn mixed(what: &str, all: &[(&NodeName, Version)], chart: &mut Chart) {
    let minors = || all.iter().map(|(_, version)| version.minor);
    let (Some(oldest), Some(newest)) = (minors().min(), minors().max()) else { return };
    if oldest < newest {
        let finding = Code::VersionSkew
            .warning(format!("{what} run different minor releases"), "finish the upgrade")
            .on_all(all.iter().filter(|(_, version)| version.minor < newest).map(|(name, _)| *name))
            .details(all.iter().map(|(name, version)| format!("{name}: {version}")));
        chart.add(error_if(newest - oldest > 1, finding));
    }
}
