//! Has Helm download the cluster's charts, and render every release to learn its images.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use quorate_model::base::{Code, Finding, Program};
use quorate_model::cluster::addons::Release;
use quorate_model::cluster::{Cluster, addons};
use quorate_model::observed::redact::Redactor;
use quorate_model::spec::chart::{Chart, Published};
use quorate_planner::render::bundle;
use quorate_shared::helm::Run;

use super::folder::Folder;
use crate::artifacts::{Store, charts, native_arch};
use crate::output::progress::Progress;

/// Gives the releases' images.
pub async fn gather(
    folder: &mut Folder,
    cluster: &Cluster,
    store: &Store,
    skipped: &[String],
    progress: &Progress,
) -> Result<BTreeSet<String>, Finding> {
    let mut images = BTreeSet::new();
    for release in addons::releases(cluster) {
        let Some(chart) = &release.chart else { continue };
        let helm = Helm { program: own_helm(store, progress).await?, cluster, release: &release };
        if let Chart::Published(chart) = chart {
            progress.wait(format!("getting the chart {}", release.title()));
            helm.keep(folder, chart).await?;
        }
        if skipped.contains(&release.addon) {
            continue;
        }
        let fix =
            format!("correct `addons.{0}`; or pass `--skip {0}`, and name its images with `--image`", release.addon);
        let rendered = helm.images(&folder.root, chart).await;
        images.extend(rendered.map_err(|error| helm.failed("cannot tell the images of", &error, &fix))?);
    }
    Ok(images)
}

/// Upstream's build for Linux runs here too. Elsewhere the user has their own.
async fn own_helm(store: &Store, progress: &Progress) -> Result<PathBuf, Finding> {
    let found = match native_arch() {
        Some(arch) => store.fetch(&[(arch, Program::Helm)].into(), progress).await?.into_values().next(),
        None => {
            let folders = std::env::var_os("PATH").unwrap_or_default();
            std::env::split_paths(&folders).map(|folder| folder.join("helm")).find(|path| path.is_file())
        }
    };
    found.ok_or_else(|| Code::ArtifactMissing.error("a bundle with add-ons needs `helm`", "put it on the PATH"))
}

struct Helm<'a> {
    program: PathBuf,
    cluster: &'a Cluster,
    release: &'a Release,
}

impl Helm<'_> {
    /// One that the user has put there is taken as it is, since it may need a login.
    async fn keep(&self, folder: &mut Folder, chart: &Published) -> Result<(), Finding> {
        match charts::at_hand(Some(&folder.root), chart) {
            Some(path) if folder.is_intact(&path) != Some(false) => folder.enter(&path),
            damaged => {
                let path = damaged.unwrap_or_else(|| folder.root.join("charts").join(&chart.file_names()[0]));
                let fix = format!("check its repository and version, or put it at {} with `helm pull`", path.display());
                let archive = self.pull(chart).await.map_err(|error| self.failed("cannot download", &error, &fix))?;
                folder.write(&path, 0o644, |file| Ok(file.write_all(&archive)?))
            }
        }
    }

    async fn pull(&self, chart: &Published) -> Result<Vec<u8>> {
        anyhow::ensure!(chart.can_be_downloaded(), "it names no repository");
        let scratch = tempfile::tempdir()?;
        let mut run = Run::new(scratch.path(), "pull", &["pull"])?;
        run.env.extend(super::proxy().pairs());
        let server = self.cluster.settings.images.server_for_chart(chart, &self.cluster.secrets);
        run.on_chart(None, Chart::Published(chart.clone()), server.as_ref())?;
        self.output(&run, "").await?;
        let mut files = fs::read_dir(&run.folder)?.flatten().map(|entry| entry.path());
        Ok(fs::read(files.find(|path| path.extension() == Some("tgz".as_ref())).context("Helm left no archive")?)?)
    }

    async fn images(&self, root: &Path, chart: &Chart) -> Result<BTreeSet<String>> {
        let (scratch, Release { name, namespace, .. }) = (tempfile::tempdir()?, self.release);
        let mut run = Run::new(scratch.path(), "template", &["template", "--skip-tests", "--values=-"])?;
        let version = self.cluster.settings.versions.kubernetes;
        run.args.extend([format!("--namespace={namespace}"), format!("--kube-version={version}")]);
        // Charts refuse to render their monitors without these, which a cluster that asks for them has.
        run.args.push("--api-versions=monitoring.coreos.com/v1,cert-manager.io/v1".to_owned());
        run.on_chart(Some(name), charts::for_helm(Some(root), chart).map_err(|why| anyhow!(why))?, None)?;
        let rendered = self.output(&run, &self.release.all_values().to_string()).await?;
        bundle::images_in(&rendered).map_err(|line| anyhow!("what `helm template` prints from line {line} is not YAML"))
    }

    async fn output(&self, run: &Run, input: &str) -> Result<String> {
        let said = run.output(&self.program, input).await?;
        said.map(|printed| printed.expose().to_owned()).map_err(|error| anyhow!("{}", error.expose()))
    }

    fn failed(&self, what: &str, error: &anyhow::Error, fix: &str) -> Finding {
        let said = self.release.without_secrets(&format!("{error:#}"));
        let finding = Code::DownloadFailed.error(format!("{what} the chart {}", self.release.title()), fix);
        finding.details(
            said.lines().take(5).map(|line| Redactor::default().line(line).chars().take(300).collect::<String>()),
        )
    }
}
