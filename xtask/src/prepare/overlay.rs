//! Artifacts directories with other programs than the lab's own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{ARCH, DEFAULT_VERSION, once, pack_image, prepare, programs};
use crate::lab::{Lab, remove_tree, write_file};
use crate::process::{Run, cmd};

/// An artifacts directory that is being put together. Its files are links, and are never written to.
pub struct Overlay(pub PathBuf);

impl Overlay {
    pub fn of(base: &Path, folder: PathBuf) -> Result<Self> {
        remove_tree(&folder)?;
        cmd!("cp", "--archive", "--link", base, &folder).run()?;
        Ok(Self(folder))
    }

    /// The programs of a folder such as `etcd-3.7.1`, in place of the directory's own.
    pub fn replace(&self, package: &Path) -> Result<()> {
        self.add(package, "")
    }

    /// The same beside its own, for an upgrade that passes through this version.
    pub fn add_passing(&self, package: &Path) -> Result<()> {
        self.add(package, &format!("-{}", version_of(package)?))
    }

    fn add(&self, package: &Path, suffix: &str) -> Result<()> {
        let folder = if package.join("bridge").exists() { "cni" } else { "bin" };
        for entry in fs::read_dir(package).with_context(|| format!("cannot read {}", package.display()))? {
            let path = entry?.path();
            self.put(&format!("{folder}/{}{suffix}", path.file_name().unwrap_or_default().display()), &path)?;
        }
        Ok(())
    }

    /// What an upgrade needs of a Kubernetes version that it passes through.
    pub fn add_kubernetes(&self, lab: &Lab, version: &str) -> Result<()> {
        prepare(lab, version)?;
        for name in ["kubelet", "kubectl"] {
            self.put(&format!("bin/{name}-{version}"), &lab.kubernetes_program(version, name))?;
        }
        for name in ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "pause"] {
            let archive = lab.artifacts(version).join(ARCH).join(format!("images/{name}.tar"));
            self.put(&format!("images/{name}-{version}.tar"), &archive)?;
        }
        Ok(())
    }

    /// The image with which kubeadm would run the etcd of this folder.
    pub fn add_etcd_image(&self, lab: &Lab, package: &Path) -> Result<()> {
        let (version, scratch) = (version_of(package)?, tempfile::tempdir_in(&self.0)?);
        let files = [("/usr/local/bin/etcd", package.join("etcd"))];
        pack_image(lab, scratch.path(), &format!("registry.k8s.io/etcd:{version}-0"), &[], &files)?;
        self.put(&format!("images/etcd-{version}.tar"), &scratch.path().join("etcd.tar"))
    }

    pub fn put(&self, name: &str, source: &Path) -> Result<()> {
        let place = self.0.join(ARCH).join(name);
        fs::remove_file(&place).ok();
        fs::hard_link(source, &place).or_else(|_| fs::copy(source, &place).map(drop))?;
        Ok(())
    }
}

pub fn version_of(package: &Path) -> Result<&str> {
    let version = package.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
    Ok(version.with_context(|| format!("{} is not named NAME-VERSION", package.display()))?.1)
}

/// The lab's default artifacts with the programs of these folders.
pub fn with_programs(lab: &Lab, packages: &[PathBuf]) -> Result<PathBuf> {
    prepare(lab, DEFAULT_VERSION)?;
    let overlay = Overlay::of(&lab.artifacts(DEFAULT_VERSION), lab.path("artifacts-overlay"))?;
    packages.iter().try_for_each(|package| overlay.replace(package))?;
    Ok(overlay.0)
}

/// What `quorate bundle` downloads for this version from upstream's own sites, which needs the internet.
pub fn from_upstream(lab: &Lab, version: &str, quorate: &Path) -> Result<PathBuf> {
    ensure!(Path::new("/sys/fs/cgroup/cgroup.controllers").exists(), "--kubernetes needs a machine with cgroup v2");
    prepare(lab, DEFAULT_VERSION)?;
    once(lab, &format!("k8s-{version}"), |dir| programs::download_kubernetes(version, dir))?;
    let (folder, file) = (lab.path(format!("artifacts-upstream-{version}")), lab.path("upstream.yaml"));
    let hosts = json!([{"name": "n1", "roles": ["control-plane", "etcd", "worker"]}]);
    let fields = json!({"apiVersion": "quorate/v1", "name": "lab", "kubernetes": {"version": version}, "hosts": hosts});
    write_file(&file, fields.to_string())?;
    cmd!(quorate, "bundle", &folder, "--arch", ARCH, "-f", file).show()?;
    let overlay = Overlay(folder);
    overlay.put("images/busybox.tar", &lab.artifacts(DEFAULT_VERSION).join(ARCH).join("images/busybox.tar"))?;
    Ok(overlay.0)
}
