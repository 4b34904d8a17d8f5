//! The images that a host lacks.

use super::graph::Graph;
use quorate_model::base::ImageArchive;
use quorate_model::rpc::PinImages;
use std::collections::BTreeMap;

use super::{Action, Inputs, Target};
use crate::render;

#[derive(Default)]
pub struct Images {
    archives: Vec<ImageArchive>,
    pulls: Vec<String>,
}

impl Images {
    /// Those that bring an early image, and the rest.
    pub fn split(self, is_early: impl Fn(&str) -> bool) -> (Self, Self) {
        let has_early = |archive: &ImageArchive| archive.references.iter().any(|image| is_early(image));
        let (archives, late_archives) = self.archives.into_iter().partition(has_early);
        let (pulls, late_pulls) = self.pulls.into_iter().partition(|image| is_early(image));
        (Self { archives, pulls }, Self { archives: late_archives, pulls: late_pulls })
    }

    pub fn load(self, target: &Target) -> Option<Action> {
        let (Self { archives, pulls }, arch) = (self, target.host.platform.arch);
        (!archives.is_empty() || !pulls.is_empty()).then_some(Action::LoadImages { arch, archives, pulls })
    }
}

pub fn missing_images(inputs: &Inputs, target: &Target) -> Images {
    let arch = target.host.platform.arch;
    let at_hand = inputs.archives.get(&arch).map(Vec::as_slice).unwrap_or_default();
    let is_recorded =
        |reference: &String| target.facts.record.as_ref().is_some_and(|record| record.owned.images.contains(reference));
    // The kubelet collects images that no pod uses. It can pull one again, but not import it.
    let held = target.contents.policy.images.as_ref();
    let is_loaded = |reference: &String| held.map_or_else(|| is_recorded(reference), |held| held.contains(reference));
    let own = target.desired.fit.images.clone().unwrap_or_else(|| render::images(inputs.cluster, target.host));
    if own.is_empty() {
        return Images::default();
    }
    // An image that Quorate does not know is the user's, and any node may run it.
    let is_wanted = |reference: &String| own.contains(reference) || !is_cluster_image(inputs, reference);
    let is_missing =
        |archive: &&ImageArchive| archive.references.iter().any(|image| is_wanted(image) && !is_loaded(image));
    let archives: Vec<ImageArchive> = at_hand.iter().filter(is_missing).cloned().collect();
    let is_archived = |reference: &String| at_hand.iter().any(|archive| archive.references.contains(reference));
    let is_pulled = |image: &&String| !is_archived(image) && !is_loaded(image) && !is_recorded(image);
    let pulls: Vec<String> = own.iter().filter(is_pulled).cloned().collect();
    Images { archives, pulls }
}

/// The archive or else the pull that brings one image. Neither if the host has it.
pub fn lacking(inputs: &Inputs, target: &Target, image: &str) -> (Vec<ImageArchive>, Vec<String>) {
    let recorded = target.facts.record.as_ref().map(|record| &record.owned.images);
    if target.contents.policy.images.as_ref().or(recorded).is_some_and(|images| images.contains(image)) {
        return Default::default();
    }
    let at_hand = inputs.archives.get(&target.host.platform.arch).into_iter().flatten();
    let archives: Vec<_> = at_hand.filter(|archive| archive.references.contains(image)).take(1).cloned().collect();
    let pulls = Vec::from_iter(archives.is_empty().then(|| image.to_owned()));
    (archives, pulls)
}

/// Pins what came from an archive before such images were pinned, and lets the images of an earlier version go.
pub fn pin(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    for target in targets.iter().filter(|_| inputs.cluster.onward.is_empty()) {
        let (policy, at_hand) = (&target.contents.policy, inputs.archives.get(&target.host.platform.arch));
        let (Some(record), Some(held)) = (&target.facts.record, &policy.images) else { continue };
        let own = target.desired.fit.all_images.clone().unwrap_or_else(|| render::images(inputs.cluster, target.host));
        let change = |name: &String| {
            // containerd pins the one that it uses by itself, and an adopted cluster's etcd has a plan of its own.
            let is_old = is_cluster_image(inputs, name)
                && !own.contains(name)
                && !name.contains("/pause:")
                && !name.contains("/etcd:");
            let is_archived = at_hand.into_iter().flatten().any(|archive| archive.references.contains(name));
            (if policy.unpinned.contains(name) { is_archived && !is_old } else { is_old })
                .then(|| (name.clone(), !is_old))
        };
        let changes = BTreeMap::from_iter(record.owned.images.intersection(held).filter_map(change));
        if !changes.is_empty() {
            let needs = [graph.steps_on(None), graph.steps_on(Some(target.name()))].concat();
            graph.add(Some(target.name()), Action::PinImages(PinImages(changes)), needs);
        }
    }
}

fn is_cluster_image(inputs: &Inputs, reference: &str) -> bool {
    const NAMES: [&str; 7] = [
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kube-proxy",
        "etcd",
        "pause",
        "coredns/coredns",
    ];
    let mut repositories = inputs.cluster.settings.images.repository.as_deref().into_iter().chain(["registry.k8s.io"]);
    let name =
        repositories.find_map(|start| reference.strip_prefix(start)?.strip_prefix('/')?.split([':', '@']).next());
    name.is_some_and(|name| NAMES.contains(&name))
}
