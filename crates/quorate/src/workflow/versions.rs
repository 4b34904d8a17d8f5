//! The versions that the file leaves out, and what the stages of an upgrade need.

use std::collections::BTreeSet;
use std::path::Path;

use quorate_model::base::Finding;
use quorate_model::cluster::{Cluster, Package, releases};
use quorate_model::observed::Observation;
use quorate_model::spec::Spec;
use quorate_planner::resolve::route;

use crate::artifacts::{Store, charts, directory};

/// For a new cluster, an omitted version is the one that the artifacts directory holds.
pub fn with_those_at_hand(written: &Spec, observed: &Observation) -> Spec {
    let (mut spec, root) = (written.clone(), written.artifacts.directory.as_deref().map(Path::new));
    if let Some(root) = root {
        let is_untouched = observed.adoption.as_ref().is_some_and(|adoption| adoption.recorded.is_none());
        let packages: &[Package] = match observed.running() {
            None => &Package::ALL,
            // What Quorate installs on the first joiners of an adopted cluster.
            Some(_) if is_untouched => &[Package::Containerd, Package::Runc, Package::Cni],
            Some(_) => &[],
        };
        for &package in packages {
            let field = package.in_spec(&mut spec);
            *field = field.or_else(|| directory::version_of(root, package));
        }
        if observed.running().is_none() {
            charts::pin_versions(root, &mut spec);
        }
    }
    with_what_upgrade_needs(spec, observed, root)
}

pub fn with_what_upgrade_needs(mut spec: Spec, observed: &Observation, root: Option<&Path>) -> Spec {
    let usual = releases::default_versions(spec.kubernetes.version);
    let offered = |package| root.map_or(Some(usual.of(package)), |root| directory::version_of(root, package));
    route::raise_omitted(&mut spec, observed, offered);
    spec
}

/// What the directory lacks for the stages after the one at hand.
pub fn lacking_later(store: &Store, cluster: &Cluster, observed: &Observation) -> Vec<Finding> {
    let arches = BTreeSet::from_iter(cluster.hosts.values().map(|host| host.platform.arch));
    let mut stages = route::programs_on_the_way(cluster, observed);
    let moved = route::moves(cluster, observed).into_iter().flat_map(|own| own.package.programs());
    stages.push((cluster.goal(), moved.copied().collect()));
    let is_pod = cluster.settings.etcd_layout == quorate_model::cluster::EtcdLayout::Kubeadm;
    let of_stage = |(versions, programs): (_, BTreeSet<_>)| {
        let programs = programs.into_iter().filter(|program| !is_pod || Package::of(*program) != Some(Package::Etcd));
        store
            .at(versions)
            .check(&programs.flat_map(|program| arches.iter().map(move |arch| (*arch, program))).collect())
    };
    stages.into_iter().skip(1).flat_map(of_stage).collect()
}
