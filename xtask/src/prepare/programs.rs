//! Kubernetes, CoreDNS and Helm: from conda-forge where micromamba is at hand, else from their makers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{ARCH, COREDNS_VERSION, sha256};
use crate::process::{Run, cmd, on_path};

const HELM_VERSION: &str = "4.0.0";
const KUBERNETES_PROGRAMS: [&str; 7] =
    ["kubeadm", "kubectl", "kubelet", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];

/// Fills `dir/bin` with Kubernetes' programs.
pub fn fetch_kubernetes(version: &str, dir: &Path) -> Result<()> {
    if on_path("micromamba") {
        return from_conda_forge(dir, &["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}")));
    }
    download_kubernetes(version, dir)
}

pub fn download_kubernetes(version: &str, dir: &Path) -> Result<()> {
    fs::create_dir_all(dir.join("bin"))?;
    for name in KUBERNETES_PROGRAMS {
        let program = dir.join("bin").join(name);
        download(&format!("https://dl.k8s.io/release/v{version}/bin/linux/{ARCH}/{name}"), &program)?;
        fs::set_permissions(program, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Puts `coredns` and `helm` in `dir/bin`.
pub fn fetch_tools(dir: &Path) -> Result<()> {
    if on_path("micromamba") {
        return from_conda_forge(dir, &[format!("coredns={COREDNS_VERSION}"), "kubernetes-helm".into()]);
    }
    let (bin, archive) = (dir.join("bin"), dir.join("download.tgz"));
    fs::create_dir_all(&bin)?;
    let release = format!("https://github.com/coredns/coredns/releases/download/v{COREDNS_VERSION}");
    download(&format!("{release}/coredns_{COREDNS_VERSION}_linux_{ARCH}.tgz"), &archive)?;
    cmd!("tar", "-xzf", &archive, "-C", &bin, "coredns").run()?;
    download(&format!("https://get.helm.sh/helm-v{HELM_VERSION}-linux-{ARCH}.tar.gz"), &archive)?;
    cmd!("tar", "-xzf", &archive, "-C", &bin, "--strip-components=1", format!("linux-{ARCH}/helm")).run()?;
    Ok(fs::remove_file(archive)?)
}

pub fn from_conda_forge(prefix: &Path, packages: &[String]) -> Result<()> {
    cmd!("micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix", prefix)
        .args(packages)
        .run()
}

/// Downloads a file, and checks it against the `.sha256` file beside it.
fn download(url: &str, to: &Path) -> Result<()> {
    let curl = || cmd!("curl", "--fail", "--silent", "--show-error", "--location", "--retry", "3");
    let published = curl().arg(format!("{url}.sha256")).text()?;
    curl().arg("--output").arg(to).arg(url).run()?;
    let actual = sha256(to)?;
    ensure!(published.split_whitespace().next() == Some(&actual), "{url} has the checksum {actual}, not {published}");
    Ok(())
}
