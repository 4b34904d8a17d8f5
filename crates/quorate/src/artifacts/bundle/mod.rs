//! Gathers all that a cluster needs into an artifacts directory.

mod charts;
mod folder;
mod image;

use quorate_model::base::Program;
use quorate_model::cluster::Versions;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use quorate_model::base::{Arch, Code, Finding};
use quorate_model::cluster::{Cluster, ProxyVariables};
use quorate_model::spec;
use quorate_model::stored::Checksums;
use quorate_planner::render::bundle;
use quorate_shared::wire::VERSION;

use self::folder::Folder;
use crate::artifacts::{Store, directory};
use crate::output::progress::Progress;
use crate::ssh::HelperProgram;

pub struct Order<'a> {
    pub cluster: &'a Cluster,
    pub arches: &'a BTreeSet<Arch>,
    /// Beside those that the cluster's charts name.
    pub images: BTreeSet<String>,
    /// What the stages of an upgrade need before its last.
    pub on_the_way: Vec<(Versions, BTreeSet<Program>)>,
    /// Images and add-ons.
    pub skipped: &'a [String],
    pub artifacts: &'a spec::model::Artifacts,
}

/// What is there and whole stays, so a second run does only what the first has left. Gives warnings too.
pub async fn gather(root: &Path, order: Order<'_>, progress: &Progress) -> Result<(Checksums, Vec<Finding>), Finding> {
    let Order { cluster, arches, mut images, on_the_way, skipped, artifacts } = order;
    let of_helpers = artifacts.directory.as_deref().map_or(root, Path::new);
    let helpers = arches.iter().map(|&arch| helper(of_helpers, arch).map(|helper| (arch, helper)));
    let helpers: Vec<_> = helpers.collect::<Result<_, _>>()?;
    let (mut folder, mut warnings) = (Folder::open(root)?, Vec::new());
    for (arch, helper) in helpers {
        warnings.extend(helper.path.starts_with(of_helpers).then(|| of_unknown_version(&helper.path)));
        folder.copy_program(&helper.path, &quorate_shared::bundle::helper(root, arch))?;
    }
    let store = Store::new(&spec::model::Artifacts { directory: None, ..artifacts.clone() }, cluster.settings.versions);
    for (versions, programs) in
        [(cluster.settings.versions, bundle::programs(cluster).into_iter().collect())].into_iter().chain(on_the_way)
    {
        let store = store.at(versions);
        for needed in arches.iter().flat_map(|&arch| programs.iter().map(move |it| (arch, *it))) {
            for ((arch, program), cached) in store.fetch(&[needed].into(), progress).await? {
                folder.copy_program(&cached, &store.place(root, arch, program))?;
            }
        }
    }
    images.extend(charts::gather(&mut folder, cluster, &store, skipped, progress).await?);
    images.retain(|reference| !skipped.iter().any(|text| bundle::is_meant(text, reference)));
    for reference in &images {
        for &arch in arches {
            image::gather(&mut folder, reference, arch, cluster, progress).await?;
        }
    }
    folder.forget_deleted()?;
    warnings.extend(arches.iter().filter_map(|&arch| left_over(&folder, arch, &images)));
    Ok((folder.checksums, warnings))
}

fn of_unknown_version(helper: &Path) -> Finding {
    let message = format!("{} is taken as it is, and works only if it is Quorate {VERSION}", helper.display());
    Code::BundleDoubtful.warning(message, "if it is another, replace it and delete its line from SHA256SUMS")
}

fn left_over(folder: &Folder, arch: Arch, images: &BTreeSet<String>) -> Option<Finding> {
    let is_named = |path: &PathBuf| images.iter().any(|image| image::archive_path(&folder.root, image, arch) == *path);
    let listed = folder.checksums.0.keys().map(|path| folder.root.join(path));
    let paths = Vec::from_iter(
        listed.filter(|path| path.starts_with(directory::images(&folder.root, arch)) && !is_named(path)),
    );
    let message = format!("the bundle holds images for {arch} that nothing names any more");
    let finding = Code::BundleDoubtful.warning(message, "delete them once no pod of the cluster needs them");
    (!paths.is_empty()).then(|| finding.details(paths.iter().map(|path| path.display().to_string())))
}

fn helper(root: &Path, arch: Arch) -> Result<HelperProgram, Finding> {
    HelperProgram::find(arch, Some(root), None).map_err(|reasons| {
        let place = quorate_shared::bundle::helper(root, arch);
        let fix = format!("put the static linux-{arch} program of this release at {}", place.display());
        Code::HelperMissing.error(format!("no copy of Quorate at hand runs on {arch}"), fix).details(reasons)
    })
}

/// This machine's own, as the cluster's proxy is for its hosts.
fn proxy() -> ProxyVariables {
    let assignment =
        |(name, value): (std::ffi::OsString, std::ffi::OsString)| format!("{}={}", name.display(), value.display());
    ProxyVariables::parse(Vec::from_iter(std::env::vars_os().map(assignment)).iter().map(String::as_str))
}
