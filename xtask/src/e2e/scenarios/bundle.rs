//! A bundle is gathered from a mirror and a registry, and with both gone, it builds a cluster.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::N1;
use super::build::{changes_nothing, is_complete};
use crate::cluster_file::ALL_ROLES;
use crate::e2e::mirror::{CNI_VERSION, Mirror, RUNC_VERSION};
use crate::e2e::world::World;
use crate::lab::{OPERATOR, write_file};
use crate::prepare::{ARCH, packages};
use crate::process::{Background, Run, cmd, eventually};

/// Pushes each archive under an index that lists another processor too, and a chart that names BusyBox by its digest.
const PUSH: &str = include_str!("bundle-push.sh");

pub fn builds_alone(world: &mut World) -> Result<()> {
    let (mirror, registry) = (Mirror::start(world)?, format!("{OPERATOR}:5000"));
    let server = serve_images(world, &registry)?;
    let mirrored = json!({"mirrors": [format!("http://{registry}")]});
    let file = world.file().with(&[N1], ALL_ROLES).set("runc.version", RUNC_VERSION).set("cni.version", CNI_VERSION);
    let file = file
        .set("artifacts.directory", "bundle")
        .set("addons.sleeper", json!({"chart": format!("oci://{registry}/charts/sleeper"), "version": "1.0.0"}));
    let registries = json!({"registry.k8s.io": mirrored, "docker.io": mirrored, &registry: {"plainHttp": true}});
    world.write(&file.clone().set("artifacts.mirror", &*mirror.url).set("images.registries", registries))?;

    let gathered = world.quorate("bundle bundle").succeed()?.stdout;
    world.say(gathered.lines().next().unwrap_or_default());
    world.check("a damaged image is fetched again, and a killed download resumes", || resumes(world));
    cmd!("sha256sum", "--check", "--strict", "SHA256SUMS").current_dir(world.path("bundle")).run()?;
    world.check("an image that is not there is named, and can be skipped", || {
        let more = format!("bundle bundle --arch {ARCH} --output json --image docker.io/library/absent:1");
        let finding = world.quorate(&more).finish()?.refused("download-failed")?;
        ensure!(finding.text.contains("absent:1") && finding.text.contains("404"), "it is {}", finding.text);
        let outcome = world.quorate(&format!("{more} --skip docker.io/library/absent --skip sleeper")).succeed()?;
        let unused = outcome.finding("warning", "bundle-doubtful")?;
        ensure!(unused.text.contains("busybox-lab"), "it is {}", unused.text);
        Ok(())
    });

    world.say("the mirror, the registry and the cache are gone");
    drop((mirror, server));
    fs::remove_dir_all(world.path("cache"))?;
    world.write(&file)?;
    world.check("damaged files are named, and nothing is installed", || {
        let names = [&format!("{ARCH}/bin/kubelet"), &format!("{ARCH}/images/kube-proxy"), "charts/sleeper"];
        let paths = names.iter().map(|name| find(world, name)).collect::<Result<Vec<_>>>()?;
        paths.iter().try_for_each(|path| flip_a_byte(path))?;
        let outcome = world.quorate("apply --yes").finish();
        paths.iter().try_for_each(|path| flip_a_byte(path))?;
        let outcome = outcome?.exited(3)?;
        outcome.mentions("artifact-damaged")?;
        names.iter().try_for_each(|name| outcome.mentions(name))?;
        world.lab.sh(N1, "test ! -e /var/lib/quorate/record.json; test ! -e /usr/local/bin/containerd").map(drop)
    });
    let kubectl = world.build(&file)?;
    is_complete(&kubectl, &[N1])?;
    let sleeper = kubectl.get("deployment sleeper --namespace=sleeper")?;
    ensure!(sleeper["status"]["availableReplicas"] == 1 && sleeper.to_string().contains("@sha256:"), "it is {sleeper}");
    changes_nothing(world, &[N1])
}

/// Kills a run in the middle of a layer. The next one must ask only for the rest.
fn resumes(world: &World) -> Result<()> {
    let slow = |verb: &str| world.lab.operator().args(["sh", "-c", &format!("tc qdisc {verb}")]).run();
    let (again, layers) = (format!("bundle bundle --arch {ARCH}"), world.path("cache/quorate/layers"));
    flip_a_byte(&find(world, &format!("{ARCH}/images/kube-apiserver"))?)?;
    slow("add dev lo root tbf rate 24mbit burst 256k latency 1s")?;
    let first = world.quorate(&again).start()?;
    let partial = eventually("a layer to be under way", 120, || {
        let mut all = fs::read_dir(&layers)?.flatten().map(|entry| entry.path());
        all.find(|path| fs::metadata(path).is_ok_and(|file| file.len() > 2 << 20)).context("none is")
    });
    first.kill()?;
    slow("del dev lo root")?;
    let partial = partial?;
    let kept = fs::metadata(&partial)?.len();
    world.quorate(&again).succeed()?;
    let digest = partial.file_stem().context("no name")?.to_string_lossy();
    let log = fs::read_to_string(world.path("registry/log"))?;
    let is_resumed = log.lines().any(|line| line.contains(&*digest) && line.contains("HTTP/1.1\" 206 "));
    ensure!(is_resumed, "the registry was not asked for the rest of {digest}");
    world.figure(format!("resumed a layer after {} MB", kept / 1_000_000));
    Ok(())
}

fn serve_images(world: &World, address: &str) -> Result<Background> {
    let (folder, program) = (world.path("registry"), packages::unpack(&world.lab, "docker-registry")?);
    let config =
        json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": folder}}, "http": {"addr": address}});
    write_file(&folder.join("config.yml"), config.to_string())?;
    let serve = cmd!(
        "sh",
        "-c",
        r#"exec "$0" serve "$1/config.yml" >"$1/log" 2>&1"#,
        program.join("usr/bin/docker-registry"),
        &folder
    );
    let server = Background::start(world.lab.operator(), serve)?;
    let images = world.lab.artifacts(world.version).join(ARCH).join("images");
    world.lab.operator().args(["sh", "-c", PUSH, "push", address, ARCH]).arg(images).current_dir(folder).run()?;
    Ok(server)
}

/// The bundle's file whose path starts so.
fn find(world: &World, start: &str) -> Result<PathBuf> {
    let list = fs::read_to_string(world.path("bundle/SHA256SUMS"))?;
    let path = list.split_whitespace().find(|path| path.starts_with(start));
    Ok(world.path("bundle").join(path.with_context(|| format!("no {start} in:\n{list}"))?))
}

/// A second call puts it back.
fn flip_a_byte(path: &Path) -> Result<()> {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path)?, [0]);
    let middle = file.metadata()?.len() / 2;
    file.read_exact_at(&mut byte, middle)?;
    Ok(file.write_all_at(&[!byte[0]], middle)?)
}
