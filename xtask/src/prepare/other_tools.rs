//! The images that kubeadm's and kubespray's clusters need, and Quorate's own do not.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::{ARCH, ETCD_VERSION, once, pack_image, packages, prepare};
use crate::lab::Lab;
use crate::process::{Run, cmd};

pub const NGINX_IMAGE: &str = "docker.io/library/nginx:lab";
pub const OLD_ETCD_TAG: &str = "3.4.23-0";

/// The version's artifacts directory, with an image of etcd added.
pub fn artifacts_with_etcd_image(lab: &Lab, version: &str) -> Result<PathBuf> {
    prepare(lab, version)?;
    once(lab, &format!("artifacts-kubeadm-{version}"), |dir| {
        cmd!("cp", "--archive", "--link", lab.path(format!("artifacts-{version}")), dir).run()?;
        let programs = ["/usr/local/bin/etcd", "/usr/local/bin/etcdctl"];
        let files = programs.map(|path| (path, dir.join(ARCH).join(path.trim_start_matches("/usr/local/"))));
        pack_image(lab, &dir.join(ARCH).join("images"), &format!("registry.k8s.io/etcd:{ETCD_VERSION}-0"), &[], &files)
    })
}

/// An archive of the etcd that the hosts' Debian has, under [`OLD_ETCD_TAG`].
pub fn old_etcd_image(lab: &Lab) -> Result<PathBuf> {
    let folder = once(lab, "old-etcd-image", |dir| {
        let files = [("/usr/local/bin/etcd", packages::unpack(lab, "etcd-server")?.join("usr/bin/etcd"))];
        pack_image(lab, dir, &format!("registry.k8s.io/etcd:{OLD_ETCD_TAG}"), &[], &files)?;
        Ok(fs::rename(dir.join("etcd.tar"), dir.join("old-etcd.tar"))?)
    })?;
    Ok(folder.join("old-etcd.tar"))
}

/// An archive of Debian's nginx, which has its `stream` module apart.
pub fn nginx_image(lab: &Lab) -> Result<PathBuf> {
    let folder = once(lab, "nginx-image", |dir| {
        let unpacked = dir.join("unpacked");
        fs::create_dir_all(&unpacked)?;
        for entry in fs::read_dir(packages::fetch(lab, &["nginx", "libnginx-mod-stream"])?)? {
            let package = entry?.path();
            if package.extension().is_some_and(|extension| extension == "deb") {
                cmd!("dpkg-deb", "--extract", package, &unpacked).run()?;
            }
        }
        let libraries = ["libcrypt.so.1", "libpcre2-8.so.0", "libssl.so.3", "libcrypto.so.3", "libz.so.1"]
            .map(|name| format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH));
        let of_hosts = libraries.iter().map(String::as_str).chain(["/etc/passwd", "/etc/group"]);
        let mut files: Vec<_> = of_hosts.map(|path| (path, lab.rootfs().join(&path[1..]))).collect();
        files.push(("/usr/sbin/nginx", unpacked.join("usr/sbin/nginx")));
        files.push(("/stream.so", unpacked.join("usr/lib/nginx/modules/ngx_stream_module.so")));
        let start = &["/usr/sbin/nginx", "-e", "stderr", "-g", "load_module /stream.so; daemon off; pid /nginx.pid;"];
        pack_image(lab, dir, NGINX_IMAGE, start, &files)
    })?;
    Ok(folder.join("nginx.tar"))
}
