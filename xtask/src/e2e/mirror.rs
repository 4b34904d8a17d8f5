//! A web server inside the lab that holds the lab's programs in the forms of their upstream releases.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::world::World;
use crate::lab::{OPERATOR, write_file};
use crate::prepare::{ARCH, CONTAINERD_VERSION, ETCD_VERSION, sha256};
use crate::process::{Background, Run, cmd, eventually};

pub const RUNC_VERSION: &str = "1.1.5";
pub const CNI_VERSION: &str = "1.1.1";
/// The one that Quorate asks for.
const HELM_VERSION: &str = "4.2.4";

pub struct Mirror {
    pub url: String,
    /// The file that holds the kubelet's checksum.
    pub kubelet_checksum: PathBuf,
    _server: Background,
}

impl Mirror {
    pub fn start(world: &World) -> Result<Self> {
        let (root, programs) = (world.path("mirror"), world.lab.artifacts(world.version).join(ARCH));
        let bin = programs.join("bin");
        let folder = |path: String| fs::create_dir_all(root.join(&path)).map(|()| root.join(path));
        let release =
            |project: &str, version: &str| folder(format!("github.com/{project}/releases/download/v{version}"));

        let kubernetes = folder(format!("dl.k8s.io/release/v{}/bin/linux/{ARCH}", world.version))?;
        for name in ["kubelet", "kubectl"] {
            symlink(bin.join(name), kubernetes.join(name))?;
            write_file(&kubernetes.join(format!("{name}.sha256")), sha256(&bin.join(name))?)?;
        }

        let (etcd, name) = (release("etcd-io/etcd", ETCD_VERSION)?, format!("etcd-v{ETCD_VERSION}-linux-{ARCH}"));
        let sums = pack(&bin, &["etcd", "etcdctl", "etcdutl"], &name, &etcd.join(format!("{name}.tar.gz")))?;
        let other = format!("{}  etcd-v{ETCD_VERSION}-darwin-{ARCH}.zip\n", "0".repeat(64));
        write_file(&etcd.join("SHA256SUMS"), other + &sums)?;

        let containerd = release("containerd/containerd", CONTAINERD_VERSION)?;
        for flavour in ["containerd", "containerd-static"] {
            let name = format!("{flavour}-{CONTAINERD_VERSION}-linux-{ARCH}.tar.gz");
            let sums = pack(&bin, &["containerd", "containerd-shim-runc-v2", "ctr"], "bin", &containerd.join(&name))?;
            write_file(&containerd.join(format!("{name}.sha256sum")), sums)?;
        }

        let runc = release("opencontainers/runc", RUNC_VERSION)?;
        symlink(bin.join("runc"), runc.join(format!("runc.{ARCH}")))?;
        let clearsigned = format!(
            "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{}  runc.{ARCH}\n\
             -----BEGIN PGP SIGNATURE-----\n\nAAAA\n-----END PGP SIGNATURE-----\n",
            sha256(&bin.join("runc"))?
        );
        write_file(&runc.join("runc.sha256sum"), clearsigned)?;

        let cni = release("containernetworking/plugins", CNI_VERSION)?;
        let name = format!("cni-plugins-linux-{ARCH}-v{CNI_VERSION}.tgz");
        let sums =
            pack(&programs.join("cni"), &["bridge", "host-local", "loopback", "portmap"], ".", &cni.join(&name))?;
        write_file(&cni.join(format!("{name}.sha256")), sums)?;

        let helm = folder("get.helm.sh".to_owned())?.join(format!("helm-v{HELM_VERSION}-linux-{ARCH}.tar.gz"));
        let sums = pack(&bin, &["helm"], &format!("linux-{ARCH}"), &helm)?;
        write_file(&helm.with_extension("gz.sha256sum"), sums)?;

        let address = format!("{OPERATOR}:8080");
        let busybox = world.lab.rootfs().join("usr/bin/busybox");
        let server =
            Background::start(world.lab.operator(), cmd!(busybox, "httpd", "-f", "-p", &address, "-h", &root))?;
        let url = format!("http://{address}");
        eventually("the mirror", 10, || world.lab.operator().args(["curl", "--silent", &url]).run())?;
        Ok(Self { url, kubelet_checksum: kubernetes.join("kubelet.sha256"), _server: server })
    }
}

/// Packs files under `prefix`, and returns the archive's line for a checksum file.
fn pack(folder: &Path, names: &[&str], prefix: &str, archive: &Path) -> Result<String> {
    cmd!("tar", "--create", "--use-compress-program=gzip -1", "--file", archive, "--directory", folder)
        .arg(format!("--transform=s,^,{prefix}/,"))
        .args(names)
        .run()?;
    Ok(format!("{}  {}\n", sha256(archive)?, archive.file_name().context("no file name")?.display()))
}
