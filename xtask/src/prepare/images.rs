//! Image archives made from the fetched programs, under upstream's names, so that no registry is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use super::{ARCH, COREDNS_VERSION, sha256};
use crate::lab::Lab;
use crate::process::{Run, cmd, in_parallel};

/// BusyBox, for the scenarios' pods.
pub const TEST_IMAGE: &str = "docker.io/library/busybox:lab";

/// Paths in an image, and the files on this machine that fill them.
type Files = BTreeMap<String, PathBuf>;

struct Image {
    tag: String,
    entrypoint: &'static [&'static str],
    files: Files,
}

/// Like the real one, it ends on SIGTERM, for which a host's shutdown would else wait 90 s; and at once when asked for
/// its version, which is the health check of `kubeadm upgrade`.
const PAUSE: &[&str] = &["/bin/busybox", "sh", "-c", PAUSE_SCRIPT, "pause"];
const PAUSE_SCRIPT: &str = r#"test "$1" = -v && exit; trap "exit 0" TERM; /bin/busybox sleep inf & wait"#;

pub fn build(lab: &Lab, version: &str, coredns: &Path, out: &Path) -> Result<()> {
    let root = lab.rootfs();
    // conda-forge's Kubernetes links the C library.
    let c_library = libraries(&root, &["/usr/bin/true"])?;
    let kubernetes = |name: &str, mut files: Files| {
        files.extend(c_library.clone());
        files.insert(format!("/usr/local/bin/{name}"), lab.kubernetes_program(version, name));
        Image { tag: format!("registry.k8s.io/{name}:v{version}"), entrypoint: &[], files }
    };
    let busybox = Files::from([("/bin/busybox".into(), root.join("usr/bin/busybox"))]);
    let images = [
        kubernetes("kube-apiserver", Files::new()),
        kubernetes("kube-controller-manager", Files::new()),
        kubernetes("kube-scheduler", Files::new()),
        kubernetes("kube-proxy", packet_filters(&root)?),
        Image {
            tag: format!("registry.k8s.io/coredns/coredns:v{COREDNS_VERSION}"),
            entrypoint: &["/coredns"],
            files: Files::from([("/coredns".into(), coredns.into())]),
        },
        Image { tag: pause_tag(lab, version)?, entrypoint: PAUSE, files: busybox.clone() },
        Image { tag: TEST_IMAGE.into(), entrypoint: &["/bin/busybox"], files: busybox },
    ];
    fs::create_dir_all(out)?;
    in_parallel(&images, |image| image.write(out).with_context(|| format!("packing {}", image.tag))).map(drop)
}

/// Writes one more archive into `folder`: these files, by their paths in the image, with BusyBox and the C library.
pub fn pack_image(
    lab: &Lab,
    folder: &Path,
    tag: &str,
    entrypoint: &'static [&'static str],
    own: &[(&str, PathBuf)],
) -> Result<()> {
    let root = lab.rootfs();
    let mut files = libraries(&root, &["/usr/bin/true"])?;
    files.insert("/bin/busybox".into(), root.join("usr/bin/busybox"));
    files.extend(own.iter().map(|(path, source)| (path.to_string(), source.clone())));
    fs::create_dir_all(folder)?;
    Image { tag: tag.into(), entrypoint, files }.write(folder).with_context(|| format!("packing {tag}"))
}

fn pause_tag(lab: &Lab, version: &str) -> Result<String> {
    let listing = cmd!(lab.kubernetes_program(version, "kubeadm"), "config", "images", "list")
        .arg(format!("--kubernetes-version=v{version}"))
        .text()?;
    listing.lines().find(|tag| tag.contains("/pause:")).map(str::to_owned).context("kubeadm lists no pause image")
}

/// What kube-proxy runs, in its nftables and iptables modes.
pub fn packet_filters(root: &Path) -> Result<Files> {
    let programs = ["/usr/sbin/nft", "/usr/sbin/conntrack", "/usr/sbin/xtables-nft-multi"];
    let extensions = cmd!("chroot", root, "sh", "-c", "ls /usr/lib/*/xtables/*.so").text()?;
    let wanted: Vec<_> = programs.into_iter().chain(extensions.lines()).collect();
    let mut files = libraries(root, &wanted)?;
    files.extend(locate(root, &wanted)?);
    // Without it nft lists protocols by number, and a restarted kube-proxy deletes its own Services as strangers.
    files.extend(locate(root, &["/etc/protocols"])?);
    for family in ["iptables", "ip6tables"] {
        for verb in ["", "-save", "-restore"] {
            files.insert(format!("/usr/sbin/{family}{verb}"), root.join("usr/sbin/xtables-nft-multi"));
        }
    }
    Ok(files)
}

/// The shared libraries and the loader that these programs of the hosts' file system need.
fn libraries(root: &Path, programs: &[&str]) -> Result<Files> {
    let listing = cmd!("chroot", root, "ldd").args(programs).text()?;
    let paths: BTreeSet<_> =
        listing.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':')).collect();
    locate(root, &Vec::from_iter(paths))
}

/// Follows symbolic links as the hosts would, since an absolute one means something else out here.
fn locate(root: &Path, paths: &[&str]) -> Result<Files> {
    let real = cmd!("chroot", root, "realpath").args(paths).text()?;
    let on_machine = real.lines().map(|path| root.join(path.trim_start_matches('/')));
    Ok(paths.iter().map(|path| path.to_string()).zip(on_machine).collect())
}

impl Image {
    /// Writes `NAME.tar` in the format of `docker save`.
    fn write(&self, folder: &Path) -> Result<()> {
        let layer_file = tempfile::NamedTempFile::new_in(folder)?;
        let mut layer = Builder::new(layer_file.as_file());
        for (path, source) in &self.files {
            append_file(&mut layer, path.trim_start_matches('/'), source)?;
        }
        layer.finish()?;
        let config = json!({
            "architecture": ARCH,
            "os": "linux",
            "config": {"Entrypoint": self.entrypoint, "Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(layer_file.path())?)]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [self.tag], "Layers": ["layer.tar"]}]);

        let name = self.tag.rsplit(['/', ':']).nth(1).context("the tag has no name")?;
        let mut archive = Builder::new(File::create(folder.join(format!("{name}.tar")))?);
        for (path, document) in [("manifest.json", manifest.to_string()), ("config.json", config.to_string())] {
            append(&mut archive, path, document.len() as u64, document.as_bytes())?;
        }
        append_file(&mut archive, "layer.tar", layer_file.path())?;
        Ok(archive.finish()?)
    }
}

fn append_file(archive: &mut Builder<impl std::io::Write>, path: &str, source: &Path) -> Result<()> {
    let file = File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
    append(archive, path, file.metadata()?.len(), file)
}

fn append(archive: &mut Builder<impl std::io::Write>, path: &str, size: u64, data: impl Read) -> Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    Ok(archive.append_data(&mut header, path, data)?)
}
