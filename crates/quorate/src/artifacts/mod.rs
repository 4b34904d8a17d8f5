//! The programs and images for the hosts: from the artifacts directory, else from upstream's releases or a mirror.

pub mod bundle;
pub mod cache;
pub mod charts;
pub mod checksums;
pub mod directory;
mod download;
mod images;
mod inspect;
pub mod partial;
#[cfg(test)]
mod site_tests;
#[cfg(test)]
mod tests;
mod upstream;

use quorate_model::cluster::Cluster;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use quorate_model::base::{Arch, Finding, ImageArchives, Program};
use quorate_model::cluster::Versions;
use quorate_model::spec;
use tokio::sync::Mutex;

use self::cache::Shelf;
pub use self::directory::lacks_only_dns_cache;
use self::download::{Downloader, Failure};
pub use self::inspect::native_arch;
use self::upstream::Asset;
use crate::input::options::cache_folder;
use crate::output::progress::Progress;

pub type Paths = BTreeMap<(Arch, Program), PathBuf>;

#[derive(Clone)]
pub struct Store {
    directory: Option<PathBuf>,
    mirror: Option<String>,
    versions: Versions,
    /// Those of the upgrade's last stage, whose programs have their plain names in the directory.
    goal: Versions,
    /// `None` for a user without a home folder.
    cache: Option<PathBuf>,
    stall: Duration,
    /// What this run has verified. Callers take turns, so that nothing is downloaded or hashed twice.
    verified: Arc<Mutex<Paths>>,
}

impl Store {
    pub fn new(artifacts: &spec::model::Artifacts, versions: Versions) -> Self {
        Self {
            directory: artifacts.directory.as_ref().map(PathBuf::from),
            mirror: artifacts.mirror.clone(),
            versions,
            goal: versions,
            cache: cache_folder(),
            stall: partial::STALL,
            verified: Arc::default(),
        }
    }

    pub fn of(artifacts: &spec::model::Artifacts, cluster: &Cluster) -> Self {
        Self { goal: cluster.goal(), ..Self::new(artifacts, cluster.settings.versions) }
    }

    /// For another stage of the same upgrade.
    pub fn at(&self, versions: Versions) -> Self {
        Self { versions, verified: Arc::default(), ..self.clone() }
    }

    /// Where a directory has the program.
    pub fn place(&self, root: &Path, arch: Arch, program: Program) -> PathBuf {
        let passing = self.versions.of_program(program).filter(|own| Some(*own) != self.goal.of_program(program));
        passing
            .map_or_else(|| directory::path(root, arch, program), |own| directory::versioned(root, arch, program, own))
    }

    /// The archives in the directory. Hosts pull every other image themselves.
    pub fn image_archives(&self, arches: &BTreeSet<Arch>) -> Result<ImageArchives, Finding> {
        let Some(directory) = &self.directory else { return Ok(ImageArchives::new()) };
        arches.iter().map(|&arch| Ok((arch, images::archives(directory, arch)?))).collect()
    }

    /// What is wrong with the directory's programs. It downloads nothing.
    pub fn check(&self, needs: &BTreeSet<(Arch, Program)>) -> Vec<Finding> {
        let Some(directory) = &self.directory else { return Vec::new() };
        directory::findings(self, directory, needs)
    }

    /// A file on this machine for each program.
    pub async fn fetch(&self, needs: &BTreeSet<(Arch, Program)>, progress: &Progress) -> Result<Paths, Finding> {
        let mut paths = Paths::new();
        for &(arch, program) in needs {
            let local = self.directory.as_ref().map(|folder| (folder, self.place(folder, arch, program)));
            let path = match local {
                Some((_, path)) if path.is_file() => path,
                Some((folder, _)) if self.mirror.is_none() => {
                    return Err(directory::missing(self, folder, arch, &[program]));
                }
                _ => self.released(arch, program, progress).await?,
            };
            paths.insert((arch, program), path);
        }
        Ok(paths)
    }

    async fn released(&self, arch: Arch, program: Program, progress: &Progress) -> Result<PathBuf, Finding> {
        progress.wait(format!("looking for {program} ({arch}) in the download cache"));
        let mut verified = self.verified.lock().await;
        if let Some(path) = verified.get(&(arch, program)) {
            return Ok(path.clone());
        }
        let (asset, fallback) = upstream::assets(arch, program, &self.versions, self.mirror.as_deref());
        let root = self.cache.as_deref().ok_or_else(cache::no_home)?;
        let shelves: Vec<Shelf> = [&asset].into_iter().chain(&fallback).map(|asset| Shelf::new(root, asset)).collect();
        let path = match blocking(move || shelves.iter().find_map(|shelf| shelf.intact(program))).await {
            Some(path) => path,
            None => match (self.download(root, &asset, program, progress).await, &fallback) {
                (Err(Failure::NotFound(_)), Some(fallback)) => self.download(root, fallback, program, progress).await,
                (result, _) => result,
            }
            .map_err(|(Failure::NotFound(finding) | Failure::Other(finding))| finding)?,
        };
        inspect::runs_on(&path, arch)?;
        verified.insert((arch, program), path.clone());
        Ok(path)
    }

    async fn download(
        &self,
        root: &Path,
        asset: &Asset,
        program: Program,
        progress: &Progress,
    ) -> Result<PathBuf, Failure> {
        let shelf = Shelf::new(root, asset);
        let partial = shelf.partial()?;
        let file = Downloader::new(asset, self.stall)?.verified(&partial, progress).await?;
        progress.wait(format!("unpacking {}", asset.title));
        let asset = asset.clone();
        let kept = blocking(move || shelf.fill(&asset, file, program)).await;
        partial.discard();
        Ok(kept?)
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // Only a runtime that is shutting down cancels such work.
        Err(_) => std::future::pending().await,
    }
}
