//! Upgrades of several stages, each in one `apply` that is killed once while a client writes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::adopt::{adopt, has_no_steps};
use super::upgrade::are_upgraded;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::writer::Writer;
use crate::e2e::{Kubeadm, Kubectl, World, workload};
use crate::lab::Host;
use crate::lab::write_file;
use crate::prepare::overlay::{Overlay, version_of};
use crate::prepare::{DEFAULT_VERSION, VERSIONS};

const PLANES: [Host; 3] = [N1, N2, N3];
const ON_THE_WAY: [&str; 2] = ["etcd-3.5.33", "etcd-3.6.14"];
const GOALS: [(&str, &str); 4] = [("etcd", "3.7.1"), ("containerd", "2.3.4"), ("runc", "1.4.1"), ("cni", "1.9.1")];

/// Kills the first run at the `times`th start of this kind of step. Gives all that both runs printed.
fn apply_killed(world: &World, file: &ClusterFile, kind: &str, times: usize) -> Result<String> {
    world.write(file)?;
    let (apply, began) = (|| world.quorate("apply --yes").within(Duration::from_secs(1800)), std::time::Instant::now());
    let mut run = apply().start()?;
    (0..times).try_for_each(|_| run.until("start", kind))?;
    std::thread::sleep(Duration::from_secs(1));
    run.kill_now()?;
    let first = run.finish()?.printed();
    world.say(format!("killed in {kind} number {times}"));
    let both = first + &apply().succeed()?.printed();
    world.figure(format!("upgraded in {} s", began.elapsed().as_secs()));
    ensure!(!both.contains("setting-untried"), "a program could not be asked");
    Ok(both)
}

pub fn five_minors(world: &mut World) -> Result<()> {
    let old = Kubeadm { packaged: true, ..Kubeadm::new(world) };
    let new = Kubeadm { version: DEFAULT_VERSION, ..old.clone() };
    let artifacts = Overlay::of(&new.artifacts()?, world.path("artifacts"))?;
    VERSIONS[1..5].iter().try_for_each(|version| artifacts.add_kubernetes(&world.lab, version))?;
    let kubectl = old.build(&[N1], &[N2])?;
    let file = adopt(world, &old, N1, &[N1, N2])?.0;
    let file = file.set("kubernetes.version", new.version).set("artifacts.directory", json!(artifacts.0));
    world.check("the plan begins with the whole way", || {
        world.write(&file)?;
        let plan = world.quorate("plan").succeed()?;
        let first = "Kubernetes 1.29.4 -> 1.34.3, by way of 1.30.3, 1.31.4, 1.32.3 and 1.33.4\n\nHOST";
        ensure!(plan.stdout.contains(first), "it is {plan}");
        plan.mentions("drained 2 times at most")
    });
    world.check("a gate that only the last version lacks is refused before the first stage", || {
        world.write(&file.clone().set("scheduler.args.feature-gates", "MinDomainsInPodTopologySpread=true"))?;
        let found = super::build::leaving_alone(world, &[N1], || world.quorate("apply --yes --output json").finish())?;
        let text = found.refused("setting-rejected")?.text;
        ensure!(text.contains("kube-scheduler 1.34.3"), "the finding is {text}");
        world.lab.sh(N1, "test ! -e /var/lib/quorate/record.json").map(drop)
    });

    let writer = Writer::api(world, &kubectl, &[N1])?;
    let printed = apply_killed(world, &file, "replace-programs", 1)?;
    writer.verify(world, N1)?;
    let drains =
        printed.lines().filter(|line| line.contains("n2") && line.contains("done") && line.contains(" drain:")).count();
    ensure!(drains == 2, "the worker was drained {drains} times");
    world.check("the backup from before the first stage is still there", || {
        let first = "tar -xzOf $(ls /var/backups/quorate/*-before-upgrade-* | head -1) manifest.json";
        let manifest: Value = serde_json::from_str(&world.lab.sh(N1, first)?)?;
        let version = &manifest["settings"]["versions"]["kubernetes"];
        ensure!(version == old.version, "the oldest is of {version}");
        Ok(())
    });
    are_upgraded(&kubectl, new.version)?;
    workload::run(&kubectl, N2, N2)?;
    world.check("kubeadm's configuration is in the new format, and the new kubeadm reads it", || {
        let config = kubectl.get("configmap kubeadm-config --namespace=kube-system")?["data"].to_string();
        ensure!(config.contains("kubernetesVersion: v1.34.3") && config.contains("v1beta4"), "it is {config}");
        new.put_programs(N1, "/usr/bin", &[world.lab.kubernetes_program(new.version, "kubeadm")])?;
        let said = world.lab.sh(N1, "kubeadm certs check-expiration 2>&1")?;
        ensure!(!said.contains("Error reading") && !said.contains("unknown field"), "it says {said}");
        Ok(())
    });
    has_no_steps(world)
}

/// The folders of `$QUORATE_UPSTREAM` that are passed through, and those that are the goal.
fn packages(world: &World) -> Option<(Vec<PathBuf>, Vec<PathBuf>)> {
    let upstream = world.upstream()?;
    let goals = GOALS.map(|(name, version)| upstream.join(format!("{name}-{version}")));
    Some((ON_THE_WAY.map(|name| upstream.join(name)).into(), goals.into()))
}

fn with_goals(file: ClusterFile, artifacts: &Overlay) -> ClusterFile {
    let file = file.set("artifacts.directory", json!(artifacts.0));
    GOALS.iter().fold(file, |file, (name, version)| file.set(&format!("{name}.version"), *version))
}

pub fn own_runtime(world: &mut World) -> Result<()> {
    let Some((passing, goals)) = packages(world) else { return Ok(()) };
    let file = world.file().with(&PLANES, ALL_ROLES);
    // Debian's plugins do not say their version.
    let file = file.set("cni.version", "1.1.1");
    let kubectl = world.build(&file)?;
    let writer = Writer::api(world, &kubectl, &PLANES)?;
    puts_back(world, &file, &kubectl, "etcd", &passing[0]);
    let artifacts = Overlay::of(&world.lab.artifacts(world.version), world.path("artifacts"))?;
    passing.iter().try_for_each(|package| artifacts.add_passing(package))?;
    goals.iter().try_for_each(|package| artifacts.replace(package))?;
    puts_back(world, &file, &kubectl, "runc", &goals[2]);
    puts_back(world, &file, &kubectl, "bridge", &goals[3]);
    // Between two members that go to 3.6.
    apply_killed(world, &with_goals(file, &artifacts), "replace-programs", 5)?
        .find("etcd 3.5.16 -> 3.7.1, by way of 3.5.33 and 3.6.14")
        .ok_or_else(|| anyhow::anyhow!("the way is not named"))?;
    writer.verify(world, N2)?;
    has_goals(world, &kubectl)
}

pub fn adopted_runtime(world: &mut World) -> Result<()> {
    let Some((passing, goals)) = packages(world) else { return Ok(()) };
    let kubeadm = Kubeadm { packaged: true, ..Kubeadm::new(world) };
    let artifacts = Overlay::of(&kubeadm.artifacts()?, world.path("artifacts"))?;
    passing.iter().chain(&goals[..1]).try_for_each(|package| artifacts.add_etcd_image(&world.lab, package))?;
    goals.iter().try_for_each(|package| artifacts.replace(package))?;
    let kubectl = kubeadm.build(&PLANES, &[])?;
    kubectl.command("taint nodes --all node-role.kubernetes.io/control-plane-").output()?;
    let file = adopt(world, &kubeadm, N1, &PLANES)?.0;
    let writer = Writer::api(world, &kubectl, &PLANES)?;
    puts_back(world, &file, &kubectl, "containerd", &goals[1]);
    apply_killed(world, &with_goals(file, &artifacts), "replace-programs", 2)?;
    writer.verify(world, N2)?;
    has_goals(world, &kubectl)
}

/// A program that passes its trial and then does not start: one that fails as root, or a plugin that always does.
fn puts_back(world: &World, file: &ClusterFile, kubectl: &Kubectl, program: &str, package: &Path) {
    world.check(&format!("a new {program} that does not start is put back"), || {
        let version = version_of(package)?;
        let (section, folder) = if program == "bridge" { ("cni", "cni") } else { (program, "bin") };
        let script = match section {
            "runc" | "cni" => "#!/bin/sh\necho 'no such library' >&2; exit 1\n".to_owned(),
            _ => format!("#!/bin/sh\ntest $1 = --version && echo {version} || test $(id -u) != 0\n"),
        };
        let (artifacts, broken) =
            (Overlay::of(&world.lab.artifacts(world.version), world.path("broken"))?, world.path(program));
        write_file(&broken, script)?;
        fs::set_permissions(&broken, fs::Permissions::from_mode(0o755))?;
        artifacts.replace(package)?;
        artifacts.put(&format!("{folder}/{program}"), &broken)?;
        let digests = || {
            let script = format!("sha256sum $(PATH=$PATH:/opt/cni/bin command -v {program})");
            PLANES.iter().map(|&host| world.lab.sh(host, &script)).collect::<Result<Vec<_>>>()
        };
        let before = digests()?;
        world.write(
            &file.clone().set(&format!("{section}.version"), version).set("artifacts.directory", json!(artifacts.0)),
        )?;
        world.quorate("apply --yes").finish()?.exited(1)?.mentions("Put back the old programs")?;
        ensure!(digests()? == before, "a host has another {program} now");
        kubectl.await_writable(60)?;
        are_upgraded(kubectl, world.version)?;
        world.etcd(N1).etcdctl("endpoint health --cluster").map(drop)
    });
}

fn has_goals(world: &World, kubectl: &Kubectl) -> Result<()> {
    let versions = world.quorate("status --output json").succeed()?.json()?["versions"].take();
    ensure!(GOALS.iter().all(|(name, version)| versions[name] == json!([version])), "status has {versions}");
    for (name, node) in kubectl.list("nodes")? {
        let runtime = &node["status"]["nodeInfo"]["containerRuntimeVersion"];
        ensure!(*runtime == format!("containerd://{}", GOALS[1].1), "{name} has {runtime}");
    }
    let members: Value = serde_json::from_str(&world.etcd(N1).etcdctl("endpoint status --cluster --write-out=json")?)?;
    ensure!((0..3).all(|place| members[place]["Status"]["version"] == GOALS[0].1), "etcd says {members}");
    are_upgraded(kubectl, world.version)?;
    // After several restarts of its API server, the scheduler's watches back off.
    workload::deploy(kubectl, N1, N3)?;
    workload::verify(kubectl, 150)?;
    has_no_steps(world)
}
