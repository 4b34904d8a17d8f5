//! Where each program is released, and how its checksum is published.

use quorate_model::base::{Arch, Program, Version};
use quorate_model::cluster::Versions;
use quorate_model::cluster::releases::HELM;

/// One file of a release.
#[derive(Clone)]
pub struct Asset {
    /// As in "etcd 3.5.16 (amd64)".
    pub title: String,
    /// The field of the cluster file that chose the version.
    pub field: String,
    /// The URL of the release's folder, which for a mirror may hold a password.
    pub folder: String,
    pub file: String,
    pub checksums: String,
    /// What a gzipped tar archive holds. Empty when the file is the program itself.
    pub members: &'static [Program],
}

/// The file that has `program`, and another to try where a mirror lacks the first.
pub fn assets(arch: Arch, program: Program, versions: &Versions, mirror: Option<&str>) -> (Asset, Option<Asset>) {
    let base = mirror.map_or_else(|| "https://".to_owned(), |mirror| format!("{}/", mirror.trim_end_matches('/')));
    // A `checksums` that starts with a dot is added to the file's name.
    let github = |name: &str, repository: &str, version: Version, file: String, checksums: &str, members| Asset {
        title: format!("{name} {version} ({arch})"),
        field: format!("{name}.version"),
        folder: format!("{base}github.com/{repository}/releases/download/v{version}"),
        checksums: if checksums.starts_with('.') { format!("{file}{checksums}") } else { checksums.to_owned() },
        file,
        members,
    };
    let Versions { kubernetes, etcd, containerd, runc, cni, .. } = *versions;
    let asset = match program {
        Program::Kubelet | Program::Kubectl => Asset {
            title: format!("{program} {kubernetes} ({arch})"),
            field: "kubernetes.version".to_owned(),
            folder: format!("{base}dl.k8s.io/release/v{kubernetes}/bin/linux/{arch}"),
            file: program.to_string(),
            checksums: format!("{program}.sha256"),
            members: &[],
        },
        Program::Helm => Asset {
            title: format!("helm {HELM} ({arch})"),
            field: "artifacts".to_owned(),
            folder: format!("{base}get.helm.sh"),
            file: format!("helm-v{HELM}-linux-{arch}.tar.gz"),
            checksums: format!("helm-v{HELM}-linux-{arch}.tar.gz.sha256sum"),
            members: &[Program::Helm],
        },
        Program::Etcd | Program::Etcdctl | Program::Etcdutl => {
            let file = format!("etcd-v{etcd}-linux-{arch}.tar.gz");
            github("etcd", "etcd-io/etcd", etcd, file, "SHA256SUMS", &Program::ETCD)
        }
        Program::Runc => github("runc", "opencontainers/runc", runc, format!("runc.{arch}"), "runc.sha256sum", &[]),
        Program::Bridge | Program::HostLocal | Program::Loopback | Program::Portmap => {
            let file = format!("cni-plugins-linux-{arch}-v{cni}.tgz");
            github("cni", "containernetworking/plugins", cni, file, ".sha256", &Program::CNI)
        }
        Program::Containerd | Program::ContainerdShim | Program::Ctr => {
            let build = |name: &str| {
                let file = format!("{name}-{containerd}-linux-{arch}.tar.gz");
                let members = &[Program::Containerd, Program::ContainerdShim, Program::Ctr];
                github("containerd", "containerd/containerd", containerd, file, ".sha256sum", members)
            };
            // The usual build needs a recent glibc, but is the one that mirrors tend to have.
            return (build("containerd-static"), Some(build("containerd")));
        }
    };
    (asset, None)
}

impl Asset {
    /// The SHA-256 that Quorate itself knows, against which no mirror has a say.
    pub fn pinned(&self) -> Option<&'static str> {
        let url = format!("{}/{}", self.folder, self.file);
        let mut entries = include_str!("digests.txt").lines().filter_map(|line| line.split_once("  "));
        entries
            .find(|(_, path)| url.strip_suffix(path).is_some_and(|base| base.ends_with('/')))
            .map(|(sha256, _)| sha256)
    }

    /// The URL of a file in this release, without any user or password.
    pub fn shown(&self, file: &str) -> String {
        match (self.folder.split_once("://"), self.folder.rsplit_once('@')) {
            (Some((scheme, _)), Some((_, rest))) => format!("{scheme}://{rest}/{file}"),
            _ => format!("{}/{file}", self.folder),
        }
    }

    /// This file's SHA-256 in a published list: bare, or in `sha256sum`'s lines, perhaps inside a PGP signature.
    pub fn checksum_in(&self, list: &str) -> Option<String> {
        list.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            let hash = words.next().filter(|hash| hash.len() == 64 && hex::decode(hash).is_ok())?;
            let is_this_file = match words.next() {
                Some(name) => name.rsplit(['/', '*']).next() == Some(&self.file),
                None => list.trim() == hash,
            };
            is_this_file.then(|| hash.to_ascii_lowercase())
        })
    }
}
