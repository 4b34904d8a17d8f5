//! An artifacts directory: `ARCH/bin`, `ARCH/cni` and `ARCH/images`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use quorate_model::base::{Arch, Code, Finding, Program, Version, list};
use quorate_model::cluster::Versions;
use quorate_model::cluster::releases::LOCAL_DNS;
use quorate_model::spec::Spec;

use super::{images, inspect};

pub fn path(directory: &Path, arch: Arch, program: Program) -> PathBuf {
    directory.join(arch.to_string()).join(if program.is_cni() { "cni" } else { "bin" }).join(program.file_name())
}

pub fn images(directory: &Path, arch: Arch) -> PathBuf {
    directory.join(format!("{arch}/images"))
}

pub fn findings(
    directory: &Path,
    needs: &BTreeSet<(Arch, Program)>,
    versions: &Versions,
    has_mirror: bool,
) -> Vec<Finding> {
    if !directory.is_dir() {
        let message = format!("the artifacts directory {} is not there", directory.display());
        let fix = "correct `artifacts.directory`, which is relative to the cluster file, or remove it to download";
        return vec![Code::ArtifactMissing.error(message, fix)];
    }
    let (mut findings, mut absent) = (Vec::new(), BTreeMap::<Arch, Vec<Program>>::new());
    for &(arch, program) in needs {
        let path = path(directory, arch, program);
        if !path.is_file() {
            absent.entry(arch).or_default().push(program);
        } else if let Err(finding) = inspect::runs_on(&path, arch) {
            findings.push(finding);
        } else if inspect::native_arch() == Some(arch) {
            findings.extend(other_version(&path, program, versions));
        }
    }
    if !has_mirror {
        findings.extend(absent.iter().map(|(arch, programs)| missing(directory, *arch, programs)));
    }
    findings
}

pub fn missing(directory: &Path, arch: Arch, programs: &[Program]) -> Finding {
    let message = format!("the artifacts directory lacks {} for {arch}", list(programs));
    Code::ArtifactMissing
        .error(message, "put them there, or set `artifacts.mirror` to download what is missing")
        .details(programs.iter().map(|program| format!("no file {}", path(directory, arch, *program).display())))
}

fn other_version(path: &Path, program: Program, versions: &Versions) -> Option<Finding> {
    // Whether Quorate renders the same files and picks the same images for both versions.
    type Alike = fn(Version, Version) -> bool;
    let (field, wanted, alike): (_, _, Alike) = match program {
        Program::Kubelet => ("kubernetes", versions.kubernetes, |_, _| false),
        Program::Etcd => ("etcd", versions.etcd, |one, other| (one.major, one.minor) == (other.major, other.minor)),
        Program::Containerd => ("containerd", versions.containerd, |one, other| one.major == other.major),
        _ => return None,
    };
    let actual = inspect::version(path).filter(|actual| *actual != wanted)?;
    let message = format!("{} is version {actual}, and the cluster is set to {field} {wanted}", path.display());
    let fix = format!("set `{field}.version` to {actual}, or put {program} {wanted} there");
    let finding = if alike(actual, wanted) { Code::warning } else { Code::error };
    Some(finding(Code::ArtifactVersion, message, fix))
}

/// The versions that an artifacts directory holds, where they can be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FoundVersions {
    pub kubernetes: Option<Version>,
    pub etcd: Option<Version>,
    pub dns: Option<Version>,
    pub containerd: Option<Version>,
    pub runc: Option<Version>,
}

impl FoundVersions {
    /// Pins the versions that `spec` leaves out.
    pub fn fill(&self, spec: &mut Spec) {
        spec.kubernetes.version = spec.kubernetes.version.or(self.kubernetes);
        spec.etcd.version = spec.etcd.version.or(self.etcd);
        spec.dns.version = spec.dns.version.or(self.dns);
        spec.containerd.version = spec.containerd.version.or(self.containerd);
        spec.runc.version = spec.runc.version.or(self.runc);
    }
}

fn references(directory: &Path) -> Vec<String> {
    let archives = [Arch::Amd64, Arch::Arm64].map(|arch| images::archives(directory, arch).unwrap_or_default());
    archives.into_iter().flatten().flat_map(|archive| archive.references).collect()
}

fn tags(references: &[String], name: &str) -> impl Iterator<Item = Version> {
    references.iter().filter_map(move |reference| inspect::release(reference.rsplit('/').next()?.strip_prefix(name)?))
}

/// Whether it has CoreDNS's image, as one for hosts without a registry does, and not that of NodeLocal DNS.
pub fn lacks_only_dns_cache(directory: &Path) -> bool {
    let references = references(directory);
    tags(&references, "coredns:").next().is_some()
        && tags(&references, "k8s-dns-node-cache:").all(|version| version != LOCAL_DNS)
}

/// Asks the programs that run on this machine, and reads the images' tags. Of several tags, the newest counts.
pub fn versions_in(directory: impl AsRef<Path>) -> FoundVersions {
    let directory = directory.as_ref();
    let program = |program| inspect::version(&path(directory, inspect::native_arch()?, program));
    let references = references(directory);
    let image = |name: &str| tags(&references, name).max();
    FoundVersions {
        kubernetes: program(Program::Kubelet).or_else(|| image("kube-apiserver:")),
        etcd: program(Program::Etcd),
        dns: image("coredns:"),
        containerd: program(Program::Containerd),
        runc: program(Program::Runc),
    }
}
