//! The program as users get it: from `cargo install`, and from a release's files.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::build::is_complete;
use super::{N1, N2};
use crate::cargo;
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::world::World;
use crate::lab::{remove_tree, write_file};
use crate::prepare::sha256;
use crate::process::{Run, cmd};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DAEMON: &str = "/usr/local/libexec/quorate";
/// One of each step that installs programs on a worker, with its place there.
const OF_WORKERS: [(&str, &str); 2] =
    [("bin/containerd", "/usr/local/bin/containerd"), ("cni/bridge", "/opt/cni/bin/bridge")];
/// Makes a host say that it is arm64, and start its helper under qemu-user. binfmt would be the whole machine's.
const PRETEND: &str = r#"cat >/usr/local/bin/uname <<'END'
#!/bin/sh
/usr/bin/uname "$@" | sed s/x86_64/aarch64/
END
cat >/usr/local/bin/sudo <<'END'
#!/bin/bash
exec /usr/bin/sudo "${@/'exec "$1/'/'exec qemu-aarch64 "$1/'}"
END
chmod +x /usr/local/bin/uname /usr/local/bin/sudo"#;

/// Installs what is committed. The builds are not optimised, which changes nothing about how they are linked.
pub fn cargo_install(world: &mut World) -> Result<()> {
    let (sources, registry) = (world.path("sources"), world.lab.path("install/registry"));
    cmd!("git", "clone", "--quiet", cargo::workspace()?, &sources).run()?;
    let cargo_in = |folder: &Path, arguments: &str| {
        let mut command = cargo::command();
        command
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", world.lab.path("install/target"))
            .args(arguments.split(' '));
        command
    };
    world.say("packaging the crates, into a folder that stands in for a registry");
    cargo_in(&sources, "vendor --locked --versioned-dirs").arg(&registry).run()?;
    cargo_in(&sources, "package --locked --workspace --exclude xtask --no-verify").run()?;
    for entry in fs::read_dir(world.lab.path("install/target/package"))? {
        let package = entry?.path();
        if let Some(name) = package.file_stem().filter(|_| package.extension() == Some("crate".as_ref())) {
            remove_tree(&registry.join(name))?;
            cmd!("tar", "--extract", "--touch", "--file", &package, "--directory", &registry).run()?;
            let checksums = serde_json::json!({"files": {}, "package": sha256(&package)?});
            write_file(&registry.join(name).join(".cargo-checksum.json"), checksums.to_string())?;
        }
    }
    let from_git = format!("--git file://{} quorate", sources.display());
    let mut programs = Vec::new();
    for (name, source) in [("git", &*from_git), ("package", "quorate")] {
        world.say(format!("cargo install {source}"));
        let settings = format!(
            "--config source.crates-io.replace-with='here' --config source.here.directory='{}' \
             --config profile.dev.debug=false --config profile.dev.package.aws-lc-sys.opt-level=1",
            registry.display()
        );
        let root = world.path(name);
        cargo_in(&world.path(""), &format!("install --locked --debug {settings} {source} --root")).arg(&root).run()?;
        programs.push(root.join("bin/quorate"));
    }
    remove_tree(&sources)?;
    for program in programs {
        ensure!(
            !cmd!("readelf", "--program-headers", &program).text()?.contains("INTERP"),
            "{program:?} is not static"
        );
        world.program = program;
        world.lab.wipe(N1)?;
        is_complete(&world.build(&world.file().with(&[N1], ALL_ROLES))?, &[N1])?;
    }
    Ok(())
}

/// Takes what `scripts/release` made from `$QUORATE_RELEASE`.
pub fn release(world: &mut World) -> Result<()> {
    let Some(files) = world.folder_named_by("QUORATE_RELEASE") else { return Ok(()) };
    cmd!("sha256sum", "--check", "--strict", "SHA256SUMS").current_dir(&files).run()?;
    let package = files.join(format!("quorate_{VERSION}_amd64.deb"));
    world.check("the .deb installs the program, its man pages and its completions", || {
        fs::copy(&package, world.lab.var_lib(N1).join("quorate.deb"))?;
        let script = "dpkg --install /var/lib/quorate.deb; zgrep -q timings /usr/share/man/man1/quorate-apply.1.gz
                      bash -c '. /usr/share/bash-completion/completions/quorate
                               COMP_WORDS=(quorate bun) COMP_CWORD=1; _quorate quorate bun quorate; test $COMPREPLY = bundle'
                      quorate --version; dpkg --purge quorate; test ! -e /usr/lib/quorate";
        let said = world.lab.sh(N1, script)?;
        ensure!(said.contains(&format!("quorate {VERSION}")), "it said {said}");
        Ok(())
    });
    world.say("the .deb's program builds a cluster");
    cmd!("dpkg-deb", "--extract", &package, world.path("deb")).run()?;
    world.program = world.path("deb/usr/bin/quorate");
    is_complete(&world.build(&world.file().with(&[N1], ALL_ROLES))?, &[N1])?;
    world.lab.wipe(N1)?;

    let name = format!("quorate-{VERSION}-linux-amd64");
    cmd!("tar", "--extract", "--file", files.join(format!("{name}.tar.gz")), "--directory", world.path("")).run()?;
    world.program = world.path(name).join("bin/quorate");
    mixed_architectures(world, &files.join(format!("quorate-{VERSION}-linux-arm64")))
}

/// The arm64 host's helper is real. Its other programs are stand-ins, so it gets them and cannot start them.
fn mixed_architectures(world: &World, arm64_helper: &Path) -> Result<()> {
    world.install(N2, &["qemu-user"])?;
    world.lab.sh(N2, PRETEND)?;
    let artifacts = world.path("artifacts");
    fs::create_dir_all(artifacts.join("arm64/images"))?;
    symlink(world.lab.artifacts(world.version).join("amd64"), artifacts.join("amd64"))?;
    let mut header = fs::read(arm64_helper)?[..40].to_vec();
    header.resize(64, 0);
    for folder in ["bin", "cni", "images"] {
        for entry in fs::read_dir(artifacts.join("amd64").join(folder))? {
            let (entry, own) = (entry?, artifacts.join("arm64").join(folder));
            let name = entry.file_name().to_string_lossy().into_owned();
            match folder {
                "images" => symlink(entry.path(), own.join(format!("arm-{name}")))?,
                _ => write_file(&own.join(&name), [&header, name.as_bytes()].concat())?,
            }
        }
    }
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER).set("ssh.user", "ops");
    world.write(&file.set("artifacts.directory", "artifacts"))?;
    world.say("the arm64 helper gathers facts and probes, under qemu-user");
    world.quorate("check").succeed()?;
    // The stand-ins fail their trials, which would take the founding back.
    let steps =
        world.quorate("apply --yes --output json --waive setting-rejected").finish()?.exited(1)?.json()?["steps"]
            .take();
    for step in steps.as_array().context("no steps")? {
        let (is_arm, summary) = (step["host"] == "n2", step["summary"].as_str().unwrap_or_default());
        ensure!(step["kind"] != "load-images" || summary.contains("arm-") == is_arm, "it has {step}");
        ensure!(step["status"] != "failed" || is_arm && step["kind"] == "start-service", "it has {step}");
    }
    for (host, arch, daemon) in [(N1, "amd64", &*world.program), (N2, "arm64", arm64_helper)] {
        let programs = OF_WORKERS.map(|(path, place)| (artifacts.join(arch).join(path), place));
        for (source, place) in programs.into_iter().chain([(daemon.to_owned(), DAEMON)]) {
            let found = world.lab.sh(host, &format!("sha256sum {place}"))?;
            ensure!(found.starts_with(&sha256(&source)?), "{place} on {host} is not {}", source.display());
        }
    }
    world.kubectl()?.are_ready(&[N1])
}
