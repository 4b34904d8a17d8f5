//! An artifacts directory: `ARCH/bin`, `ARCH/cni` and `ARCH/images`.

use quorate_model::cluster::Package;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use quorate_model::base::{Arch, Code, Finding, Program, Version, list};
use quorate_model::cluster::Versions;
use quorate_model::cluster::releases::LOCAL_DNS;

use quorate_planner::resolve::route::AtHand;

use super::Store;
use super::{images, inspect};

pub fn path(directory: &Path, arch: Arch, program: Program) -> PathBuf {
    directory.join(arch.to_string()).join(if program.is_cni() { "cni" } else { "bin" }).join(program.file_name())
}

/// Where a version lies that an upgrade only passes through.
pub fn versioned(directory: &Path, arch: Arch, program: Program, version: Version) -> PathBuf {
    path(directory, arch, program).with_file_name(format!("{program}-{version}"))
}

pub fn images(directory: &Path, arch: Arch) -> PathBuf {
    directory.join(format!("{arch}/images"))
}

pub fn findings(store: &Store, directory: &Path, needs: &BTreeSet<(Arch, Program)>) -> Vec<Finding> {
    if !directory.is_dir() {
        let message = format!("the artifacts directory {} is not there", directory.display());
        let fix = "correct `artifacts.directory`, which is relative to the cluster file, or remove it to download";
        return vec![Code::ArtifactMissing.error(message, fix)];
    }
    let (mut findings, mut absent) = (Vec::new(), BTreeMap::<Arch, Vec<Program>>::new());
    for &(arch, program) in needs {
        let path = store.place(directory, arch, program);
        if !path.is_file() {
            absent.entry(arch).or_default().push(program);
        } else if let Err(finding) = inspect::runs_on(&path, arch) {
            findings.push(finding);
        } else if inspect::native_arch() == Some(arch) {
            findings.extend(other_version(&path, program, &store.versions));
        }
    }
    if store.mirror.is_none() {
        findings.extend(absent.iter().map(|(arch, programs)| missing(store, directory, *arch, programs)));
    }
    findings
}

pub fn missing(store: &Store, directory: &Path, arch: Arch, programs: &[Program]) -> Finding {
    let message = format!("the artifacts directory lacks {} for {arch}", list(programs));
    Code::ArtifactMissing
        .error(message, "put them there, or set `artifacts.mirror` to download what is missing")
        .details(programs.iter().map(|program| format!("no file {}", store.place(directory, arch, *program).display())))
}

fn other_version(path: &Path, program: Program, versions: &Versions) -> Option<Finding> {
    // Whether Quorate renders the same files and picks the same images for both versions.
    type Alike = fn(Version, Version) -> bool;
    let (field, wanted, alike): (_, _, Alike) = match program {
        Program::Kubelet => ("kubernetes", versions.kubernetes, |_, _| false),
        Program::Etcd => ("etcd", versions.etcd, |one, other| (one.major, one.minor) == (other.major, other.minor)),
        Program::Containerd => ("containerd", versions.containerd, |one, other| one.major == other.major),
        Program::Runc => ("runc", versions.runc, |_, _| true),
        Program::Bridge => ("cni", versions.cni, |_, _| true),
        _ => return None,
    };
    let actual = inspect::version(path).filter(|actual| *actual != wanted)?;
    let message = format!("{} is version {actual}, and the cluster is set to {field} {wanted}", path.display());
    let fix = format!("set `{field}.version` to {actual}, or put {program} {wanted} there");
    let finding = if alike(actual, wanted) { Code::warning } else { Code::error };
    Some(finding(Code::ArtifactVersion, message, fix))
}

fn references(directory: &Path) -> Vec<String> {
    let archives = [Arch::Amd64, Arch::Arm64].map(|arch| images::archives(directory, arch).unwrap_or_default());
    archives.into_iter().flatten().flat_map(|archive| archive.references).collect()
}

/// Each version of which it has an image or a versioned program, for the stages of an upgrade.
pub fn at_hand(directory: &Path) -> AtHand {
    let references = references(directory);
    let mut all = AtHand::from_iter(tags(&references, "kube-apiserver:").map(|version| (Package::Kubernetes, version)));
    all.extend(tags(&references, "etcd:").map(|version| (Package::Etcd, version)));
    let folders = [Arch::Amd64, Arch::Arm64].map(|arch| directory.join(format!("{arch}/bin")));
    for name in folders.iter().flat_map(std::fs::read_dir).flatten().flatten().map(|entry| entry.file_name()) {
        let of = |package: Package| {
            let rest = name.to_str()?.strip_prefix(package.programs().first()?.file_name())?;
            Some((package, rest.strip_prefix('-')?.parse().ok()?))
        };
        all.extend(Package::ALL.into_iter().filter_map(of));
    }
    all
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

/// Asks the program if it runs on this machine, or reads the images' tags. Of several tags, the newest counts.
pub fn version_of(directory: &Path, package: Package) -> Option<Version> {
    let of_program = || inspect::version(&path(directory, inspect::native_arch()?, *package.programs().first()?));
    let image = |name: &str| tags(&references(directory), name).max();
    match package {
        Package::Kubernetes => of_program().or_else(|| image("kube-apiserver:")),
        Package::Dns => image("coredns:"),
        _ => of_program(),
    }
}
