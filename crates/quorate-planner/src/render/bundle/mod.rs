//! What a bundle must hold, so that a cluster needs nothing else.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, Program, list, repository_and_tag, split};
use quorate_model::cluster::{Cluster, addons};
use quorate_model::observed::Observation;
use quorate_model::observed::installation::etcd_image;
use quorate_model::spec::{AddonSpec, documents};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::render;
use crate::render::desired::DesiredState;

/// All but those that charts name.
pub fn images(cluster: &Cluster, observed: &Observation) -> BTreeSet<String> {
    let settings = &cluster.settings;
    let mut images = BTreeSet::new();
    if let Some(adoption) = observed.adoption.as_deref() {
        let desired_of = DesiredState::within(cluster, Some(adoption));
        images.extend(cluster.nodes().flat_map(|host| desired_of(host).fit.all_images.unwrap_or_default()));
        let members = observed.facts.values().filter_map(|facts| facts.installation.etcd.as_ref()?.manifest());
        images.extend(members.map(|pod| match pod.version == Some(settings.versions.etcd) {
            true => pod.image.clone(),
            false => etcd_image(settings.versions.etcd, &pod.image),
        }));
    } else {
        images.extend(render::control_plane_images(settings).into_iter().chain(render::node_images(settings)));
    }
    let of_operators = settings.addons.builtins().flat_map(|(builtin, version)| builtin.operators_images(version));
    images.extend(of_operators.map(|image| settings.image(&image)));
    images
}

/// On a running cluster, omitted `values` keep those that run, and only Helm's Secrets have them.
pub fn unknown_values(cluster: &Cluster, observed: &Observation) -> Option<Finding> {
    let is_bare = |addon: &AddonSpec| addon.is_enabled() && addon.values.is_none() && addon.manifest.is_none();
    let names = Vec::from_iter(cluster.addons.0.iter().filter(|(_, addon)| is_bare(addon)).map(|(name, _)| name));
    let message = format!("the file has no `values` for {}, so the images are those of the defaults", list(&names));
    let fix = "write the values that run, or `values: {}` if there are none";
    (observed.running().is_some() && !names.is_empty()).then(|| Code::BundleDoubtful.warning(message, fix))
}

/// Whether `--skip` with this text means the image.
pub fn is_meant(text: &str, reference: &str) -> bool {
    reference
        .strip_prefix(text)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '@']) && !rest.contains('/'))
}

/// The images of the pods that rendered objects describe. The error is the line of an object that cannot be read.
pub fn images_in(rendered: &str) -> Result<BTreeSet<String>, usize> {
    let mut images = BTreeSet::new();
    for (line, text) in documents(rendered).into_iter().filter(|(_, text)| text.contains("ontainers")) {
        // Helm and the API server put up with a repeated key.
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
        collect(&serde_saphyr::from_str_with_options(&text, options).map_err(|_| line + 1)?, &mut images);
    }
    Ok(images)
}

fn collect(value: &Value, images: &mut BTreeSet<String>) {
    let containers = ["containers", "initContainers"].into_iter().filter_map(|field| value[field].as_array()).flatten();
    images.extend(containers.filter_map(|container| Some(container["image"].as_str()?.to_owned())));
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(value.as_array().into_iter().flatten()).for_each(|inner| collect(inner, images));
}

/// The names under which a kubelet looks for an image in containerd: by tag, by digest, or both.
/// `None` for text that names no image.
pub fn names_of(reference: &str) -> Option<Vec<String>> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte);
    if !reference.bytes().all(is_plain) || reference.split(['/', ':', '@']).any(|part| part == "..") {
        return None;
    }
    let (named, digest) = reference.split_once('@').map_or((reference, None), |(named, digest)| (named, Some(digest)));
    let (repository, tag) = repository_and_tag(named);
    let is_whole = !tag.is_empty() && repository.split('/').all(|part| !part.is_empty());
    let name = format!("{}/{repository}", split(named).0);
    let by_tag = (digest.is_none() || named.ends_with(&format!(":{tag}"))).then(|| format!("{name}:{tag}"));
    is_whole.then(|| by_tag.into_iter().chain(digest.map(|digest| format!("{name}@{digest}"))).collect())
}

/// For every role, since a host may gain one where nothing can be downloaded.
pub fn programs(cluster: &Cluster) -> Vec<Program> {
    let helm = (!addons::releases(cluster).is_empty()).then_some(Program::Helm);
    let kubernetes = [Program::Kubelet, Program::Kubectl];
    kubernetes.into_iter().chain(Program::RUNTIME).chain(Program::CNI).chain(Program::ETCD).chain(helm).collect()
}
