//! Building the program under test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab::{Lab, remove_tree};
use crate::prepare::once;
use crate::process::{Run, cmd};

/// With a test among the targets, the dependencies get the same features as in `cargo test`, and are built once.
const AS_FOR_TESTS: [&str; 2] = ["--test", "command_line"];

/// Cargo, in the workspace's root.
pub fn command() -> Command {
    let mut cargo = cmd!(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    if let Some(xtask) = std::env::var_os("CARGO_MANIFEST_DIR") {
        cargo.current_dir(Path::new(&xtask).join(".."));
    }
    // `cargo run` sets these for us, and build scripts that watch them would start over.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

pub fn workspace() -> Result<PathBuf> {
    let manifest = command().args(["locate-project", "--workspace", "--message-format=plain"]).text()?;
    Ok(Path::new(manifest.trim()).with_file_name(""))
}

/// Copies `given`, or else a fresh build, to `to`, where no later build can change it under a running test.
pub fn install_quorate(given: Option<&Path>, to: &Path) -> Result<()> {
    let program = given.map_or_else(|| build_quorate(&AS_FOR_TESTS), |path| Ok(path.to_owned()))?;
    fs::remove_file(to).ok();
    fs::copy(&program, to).with_context(|| format!("cannot copy {} to {}", program.display(), to.display()))?;
    Ok(())
}

/// The program as it was at a commit of this repository. It is built once, and kept with the lab.
pub fn build_commit(lab: &Lab, commit: &str) -> Result<PathBuf> {
    let kept = once(lab, &format!("quorate-{commit}"), |folder| {
        let sources = folder.join("sources");
        cmd!("git", "clone", "--quiet", "--no-checkout", workspace()?, &sources).run()?;
        cmd!("git", "-C", &sources, "checkout", "--quiet", commit).run()?;
        let mut install = command();
        install.current_dir(&sources).env_remove("CARGO_TARGET_DIR");
        install.args(["install", "--locked", "--debug", "--path=crates/quorate", "--root"]).arg(folder).run()?;
        remove_tree(&sources)
    })?;
    Ok(kept.join("bin/quorate"))
}

pub fn build_quorate(flags: &[&str]) -> Result<PathBuf> {
    let output = command()
        .args(["build", "--workspace", "--bin", "quorate", "--message-format=json-render-diagnostics"])
        .args(flags)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo; name a built program with --quorate")?;
    ensure!(output.status.success(), "cannot build quorate; outside its sources, name the program with --quorate");
    let executable = |line: &str| {
        let built = serde_json::from_str::<Value>(line).ok().filter(|built| built["target"]["name"] == "quorate")?;
        Some(built["executable"].as_str()?.into())
    };
    String::from_utf8_lossy(&output.stdout).lines().find_map(executable).context("cargo built no program")
}
