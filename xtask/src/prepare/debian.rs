//! What the lab takes from Debian.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{CONTAINERD_VERSION, ETCD_VERSION};
use crate::lab::write_file;
use crate::process::{Run, cmd, on_path};

pub const MIRROR: &str = "http://deb.debian.org/debian";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The programs that the lab runs on the machine itself, and their packages.
const PREREQUISITES: [(&str, &str); 8] = [
    ("mmdebstrap", "mmdebstrap"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("ssh", "openssh-client"),
    ("curl", "curl"),
    ("sysctl", "procps"),
    ("nsenter", "util-linux"),
    ("gzip", "gzip"),
];

pub fn install_prerequisites() -> Result<()> {
    install_missing(&PREREQUISITES)
}

/// Installs the package of each program that the machine lacks.
pub fn install_missing(programs: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> = programs.iter().filter(|(name, _)| !on_path(name)).map(|(_, package)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(on_path("apt-get"), "the lab needs Debian's apt-get, and the packages {}", missing.join(", "));
    eprintln!("Installing {}", missing.join(", "));
    cmd!("apt-get", "update").run()?;
    // A current keyring knows the keys of the next release, from which some programs come.
    cmd!("apt-get", "install", "--yes", "--no-install-recommends", "debian-archive-keyring", "ca-certificates")
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
}

/// An `apt-get` with fresh lists of its own in `state`, so that the machine's stay as they are.
pub fn apt_in(state: &Path, suites: &[&str]) -> Result<impl Fn() -> Command> {
    let sources = suites.iter().map(|suite| format!("deb [signed-by={KEYRING}] {MIRROR} {suite} main\n"));
    write_file(&state.join("sources.list"), sources.collect::<String>())?;
    fs::create_dir_all(state.join("lists/partial"))?;
    let apt_get = move || {
        let mut command = cmd!("apt-get", "-oAPT::Sandbox::User=root", "-oDir::Etc::SourceParts=-");
        for (key, name) in [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("Cache", "")] {
            command.arg(format!("-oDir::{key}={}", state.join(name).display()));
        }
        command.current_dir(state);
        command
    };
    apt_get().args(["update", "--error-on=any"]).run()?;
    Ok(apt_get)
}

/// Unpacks etcd, containerd, runc and the CNI plugins into `dir`.
///
/// Debian 13's builds run on the hosts' Debian 12, apart from runc.
pub fn unpack_programs(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    let scratch = tempfile::tempdir_in(dir)?;
    let state = scratch.path();
    let apt_get = apt_in(state, &["bookworm", "trixie"])?;
    let from_trixie = ["etcd-server", "etcd-client", "containerd", "containernetworking-plugins"];
    apt_get().args(["download", "runc/bookworm"]).args(from_trixie.map(|name| format!("{name}/trixie"))).run()?;
    for entry in fs::read_dir(state)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            cmd!("dpkg-deb", "--extract", path, dir).run()?;
        }
    }
    for (program, version) in [("etcd", ETCD_VERSION), ("containerd", CONTAINERD_VERSION)] {
        let found = cmd!(dir.join("usr/bin").join(program), "--version").text()?;
        ensure!(found.contains(version), "the lab expects {program} {version}, but Debian now has: {found}");
    }
    Ok(())
}
