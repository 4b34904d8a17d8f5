//! Debian packages that a scenario installs on a host, which has no way out to fetch them itself.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::debian::apt_in;
use super::once;
use super::rootfs::SUITE;
use crate::lab::Lab;
use crate::process::{Run, cmd};

/// A folder with the packages, and with whatever they need that the hosts lack.
pub fn fetch(lab: &Lab, names: &[&str]) -> Result<PathBuf> {
    once(lab, &format!("packages-{}", names.join("+")), |dir| {
        fs::create_dir_all(dir.join("partial"))?;
        let scratch = tempfile::tempdir_in(dir)?;
        let apt_get = apt_in(scratch.path(), &[SUITE])?;
        apt_get()
            .arg(format!("-oDir::State::status={}", lab.rootfs().join("var/lib/dpkg/status").display()))
            .arg(format!("-oDir::Cache::archives={}", dir.display()))
            .args(["install", "--yes", "--download-only", "--no-install-recommends"])
            .args(names)
            .run()
    })
}

/// The files of a package, for a program that runs on the machine without being installed there.
pub fn unpack(lab: &Lab, name: &str) -> Result<PathBuf> {
    let packages = fetch(lab, &[name])?;
    once(lab, &format!("unpacked-{name}"), |dir| {
        let script = r#"for package in "$0"/*.deb; do dpkg-deb --extract "$package" "$1"; done"#;
        cmd!("sh", "-ec", script, &packages, dir).run()
    })
}
