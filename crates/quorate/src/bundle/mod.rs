//! Gathers all that a cluster needs into an artifacts directory.

mod charts;
mod folder;
mod image;

use std::collections::BTreeSet;
use std::path::Path;

use quorate_core::bundle::{self, Checksums};
use quorate_core::cluster::Cluster;
use quorate_core::finding::Finding;
use quorate_core::names::Arch;
use quorate_core::registry::proxy::ProxyVariables;
use quorate_core::spec;

use self::folder::Folder;
use crate::artifacts::{Store, directory};
use crate::progress::Progress;
use crate::ssh::HelperProgram;

pub struct Order<'a> {
    pub cluster: &'a Cluster,
    pub arches: &'a BTreeSet<Arch>,
    /// Beside those that the cluster's charts name.
    pub images: BTreeSet<String>,
    pub mirror: Option<String>,
}

/// What is there and whole stays, so a second run does only what the first has left.
pub async fn gather(root: &Path, order: Order<'_>, progress: &Progress) -> Result<Checksums, Finding> {
    let Order { cluster, arches, mut images, mirror } = order;
    let helpers = arches.iter().map(|&arch| helper(root, arch).map(|helper| (arch, helper)));
    let helpers: Vec<_> = helpers.collect::<Result<_, _>>()?;
    let mut folder = Folder::open(root)?;
    for (arch, helper) in helpers {
        folder.copy_program(&helper.path, &directory::helper(root, arch))?;
    }
    let store = Store::new(&spec::Artifacts { directory: None, mirror }, cluster.settings.versions);
    for needed in arches.iter().flat_map(|&arch| bundle::programs(cluster).into_iter().map(move |it| (arch, it))) {
        for ((arch, program), cached) in store.fetch(&[needed].into(), progress).await? {
            folder.copy_program(&cached, &directory::path(root, arch, program))?;
        }
    }
    images.extend(charts::gather(&mut folder, cluster, &store, progress).await?);
    for reference in &images {
        for &arch in arches {
            image::gather(&mut folder, reference, arch, &cluster.settings.images, progress).await?;
        }
    }
    Ok(folder.checksums)
}

fn helper(root: &Path, arch: Arch) -> Result<HelperProgram, Finding> {
    HelperProgram::find(arch, Some(root)).map_err(|reasons| {
        let place = directory::helper(root, arch);
        let fix = format!("put the static linux-{arch} program of this release at {}", place.display());
        Finding::error("helper-missing", format!("no copy of Quorate at hand runs on {arch}"), fix).details(reasons)
    })
}

/// This machine's own, as the cluster's proxy is for its hosts.
fn proxy() -> ProxyVariables {
    let assignment =
        |(name, value): (std::ffi::OsString, std::ffi::OsString)| format!("{}={}", name.display(), value.display());
    ProxyVariables::parse(Vec::from_iter(std::env::vars_os().map(assignment)).iter().map(String::as_str))
}
