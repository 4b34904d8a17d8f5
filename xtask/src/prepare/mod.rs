//! Fetches real programs, and makes the hosts' file system and Quorate's artifacts from them.

mod debian;
mod images;
mod machine;
mod other_tools;
pub mod overlay;
pub mod packages;
mod programs;
mod rootfs;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use debian::install_missing;
pub use images::{TEST_IMAGE, pack_image, packet_filters};
pub use machine::{MACHINE, virtual_machine};
pub use other_tools::{NGINX_IMAGE, OLD_ETCD_TAG, artifacts_with_etcd_image, nginx_image, old_etcd_image};
pub use rootfs::{PASSWORD_USER, SUDO_PASSWORD};

use crate::lab::{Lab, remove_tree, require_root, write_file};
use crate::process::{Run, cmd};

/// The newest patch of each minor that conda-forge has.
pub const VERSIONS: [&str; 6] = ["1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.4", DEFAULT_VERSION];
pub const DEFAULT_VERSION: &str = "1.34.3";
/// Too old to be managed, and from before kubeadm added members as learners.
pub const OLD_VERSION: &str = "1.25.3";
pub const ETCD_VERSION: &str = "3.5.16";
pub const CONTAINERD_VERSION: &str = "1.7.24";
pub const COREDNS_VERSION: &str = "1.8.4";
pub const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A real S3 server, if micromamba is at hand to fetch it.
pub fn seaweedfs(lab: &Lab) -> Result<Option<PathBuf>> {
    let fetch = || once(lab, "seaweedfs", |dir| programs::from_conda_forge(dir, &["seaweedfs".to_owned()]));
    Ok(crate::process::on_path("micromamba").then(fetch).transpose()?.map(|dir| dir.join("bin/weed")))
}

/// Does whatever has not been done yet for this Kubernetes version.
pub fn prepare(lab: &Lab, version: &str) -> Result<()> {
    require_root()?;
    let numbers: Vec<_> = version.split('.').map(str::parse::<u16>).collect();
    ensure!(
        matches!(numbers[..], [Ok(1), Ok(_), Ok(_)]),
        "`{version}` is no Kubernetes version; try {DEFAULT_VERSION}"
    );
    debian::install_prerequisites()?;
    once(lab, "rootfs", |dir| rootfs::build(lab, dir))?;
    let packages = once(lab, "debian", debian::unpack_programs)?;
    let tools = once(lab, "tools", programs::fetch_tools)?;
    once(lab, &format!("k8s-{version}"), |dir| programs::fetch_kubernetes(version, dir))?;
    once(lab, &format!("artifacts-{version}"), |dir| {
        let (bin, cni) = (dir.join(ARCH).join("bin"), dir.join(ARCH).join("cni"));
        for name in ["kubelet", "kubectl"] {
            link_into(&bin, &lab.kubernetes_program(version, name))?;
        }
        for name in ["containerd", "containerd-shim-runc-v2", "ctr", "etcd", "etcdctl", "etcdutl"] {
            link_into(&bin, &packages.join("usr/bin").join(name))?;
        }
        link_into(&bin, &packages.join("usr/sbin/runc"))?;
        link_into(&bin, &tools.join("bin/helm"))?;
        for name in ["bridge", "host-local", "loopback", "portmap"] {
            link_into(&cni, &packages.join("usr/lib/cni").join(name))?;
        }
        images::build(lab, version, &tools.join("bin/coredns"), &dir.join(ARCH).join("images"))
    })?;
    Ok(())
}

/// One folder with the programs that unit tests run.
pub fn test_programs(lab: &Lab) -> Result<PathBuf> {
    let dir = once(lab, "test-programs", |dir| {
        for name in ["etcd", "etcdctl", "etcdutl"] {
            link_into(dir, &lab.artifacts(DEFAULT_VERSION).join(ARCH).join("bin").join(name))?;
        }
        ["kubeadm", "kubectl", "kube-apiserver"]
            .iter()
            .try_for_each(|name| link_into(dir, &lab.kubernetes_program(DEFAULT_VERSION, name)))
    })?;
    for (package, program) in [("docker-registry", "docker-registry"), ("tinyproxy-bin", "tinyproxy")] {
        if !dir.join(program).exists() {
            link_into(&dir, &packages::unpack(lab, package)?.join("usr/bin").join(program))?;
        }
    }
    Ok(dir)
}

/// The real kubeadm of every version that has been prepared.
pub fn prepared_kubeadms(lab: &Lab) -> Vec<PathBuf> {
    let prepared = VERSIONS.iter().filter(|version| stamp(lab, &format!("k8s-{version}")).exists());
    prepared.map(|version| lab.kubernetes_program(version, "kubeadm")).collect()
}

fn stamp(lab: &Lab, name: &str) -> PathBuf {
    lab.path("prepared").join(name)
}

/// Builds the lab's folder `name` unless that has been done. A half-built one is started over.
pub fn once(lab: &Lab, name: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (dir, stamp) = (lab.path(name), stamp(lab, name));
    fs::create_dir_all(lab.path("prepared"))?;
    let lock = File::create(lab.path(format!("prepared/{name}.lock")))?;
    lock.lock()?;
    if !(stamp.exists() && dir.exists()) {
        eprintln!("Preparing {}", dir.display());
        fs::remove_file(&stamp).ok();
        remove_tree(&dir)?;
        build(&dir).with_context(|| format!("cannot prepare {}", dir.display()))?;
        write_file(&stamp, "")?;
    }
    Ok(dir)
}

fn link_into(folder: &Path, file: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let link = folder.join(file.file_name().context("no file name")?);
    fs::canonicalize(file).and_then(|real| fs::hard_link(real, link)).with_context(|| format!("linking {file:?}"))
}

pub fn sha256(file: &Path) -> Result<String> {
    let listing = cmd!("sha256sum", file).text()?;
    listing.split_whitespace().next().map(str::to_owned).context("sha256sum printed nothing")
}
