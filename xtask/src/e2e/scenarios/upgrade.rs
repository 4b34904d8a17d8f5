//! Upgrades and reboots, while a client writes and a Deployment has a budget.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::adopt::{adopt, has_no_steps};
use super::production::settles;
use super::{N1, N2, N3, N4, N5};
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE, WORKER};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::kubectl::Kubectl;
use crate::e2e::load::Load;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;
use crate::prepare::{DEFAULT_VERSION, TEST_IMAGE, VERSIONS, prepare};
use crate::process::{Run, eventually};

const PLANES: [Host; 3] = [N1, N2, N3];
const VIRTUAL_IP: &str = "198.18.1.100";

pub fn two_minors(world: &mut World) -> Result<()> {
    let hosts = [N1, N2, N3, N4, N5];
    let file = world.file().with(&PLANES, PLANE).with(&[N4, N5], WORKER).set("endpoint.virtualIp.address", VIRTUAL_IP);
    let kubectl = world.build(&file)?;
    let at = |version: &str| -> Result<ClusterFile> {
        prepare(&world.lab, version)?;
        Ok(file
            .clone()
            .set("kubernetes.version", version)
            .set("artifacts.directory", json!(world.lab.artifacts(version))))
    };
    deploy_with_budget(&kubectl, 2)?;
    world.check("a skipped minor is refused, and a blocking budget is named", || {
        world.write(&at(VERSIONS[5])?)?;
        world.quorate("plan --output json").finish()?.refused("upgrade-skips-minor")?;
        world.write(&at(VERSIONS[4])?)?;
        world.quorate("plan --output json").succeed()?.finding("warning", "budget-blocks-drain").map(drop)
    });
    deploy_with_budget(&kubectl, 1)?;
    let writer = Writer::api(world, &kubectl, &PLANES)?;

    let ((), tallies) = Load::prepare(world, &kubectl, VIRTUAL_IP, 1)?.during(|| {
        world.write(&at(VERSIONS[4])?)?;
        let mut run = world.quorate("apply --yes").start()?;
        run.until("start", "replace-programs")?;
        run.kill()?;
        world.say("killed while a kubelet was being replaced");
        for version in [VERSIONS[4], VERSIONS[5]] {
            let outcome = world.apply(&at(version)?)?;
            world.figure(format!("to {version} in {:.0} s", outcome.seconds));
            are_upgraded(&kubectl, version)?;
        }
        Ok(())
    })?;
    world.check("no request through a balancer fails", || tallies.no_balancer_failed());
    kubectl.has_ready_nodes(&hosts)?;
    world.lab.sh(N1, "ls /var/backups/quorate/lab-before-upgrade-*")?;
    writer.verify(world, N2)?;
    settles(world)
}

/// A control plane and a worker of the real kubeadm, whose kubelets came as packages do.
pub fn adopted(world: &mut World) -> Result<()> {
    let old = Kubeadm { packaged: true, ..Kubeadm::new(world) };
    let kubectl = old.build(&[N1], &[N2])?;
    let new = Kubeadm { version: DEFAULT_VERSION, ..old.clone() };
    prepare(&world.lab, new.version)?;
    let file = adopt(world, &old, N1, &[N1, N2])?.0;
    let file = file.set("kubernetes.version", new.version).set("artifacts.directory", json!(new.artifacts()?));
    let outcome = world.apply(&file)?;
    world.figure(format!("to {} in {:.0} s", new.version, outcome.seconds));
    outcome.finding("warning", "program-theirs")?;
    are_upgraded(&kubectl, new.version)?;
    let tag = format!(":v{}", new.version);
    for (name, pod) in kubectl.list("pods --namespace=kube-system")? {
        let image = pod["spec"]["containers"][0]["image"].as_str().unwrap_or_default();
        ensure!(!name.starts_with("kube-") || image.ends_with(&tag), "{name} runs {image}");
    }
    let config = kubectl.get("configmap kubeadm-config --namespace=kube-system")?["data"].to_string();
    ensure!(config.contains(&format!("kubernetesVersion: v{}", new.version)), "kubeadm has {config}");
    workload::run(&kubectl, N2, N2)?;
    has_no_steps(world)?;
    world.check("kubeadm's certificates are renewed too", || {
        let serial = || world.lab.sh(N1, "openssl x509 -noout -serial -in /etc/kubernetes/pki/apiserver.crt");
        let before = serial()?;
        world.quorate("certs renew --yes").succeed()?;
        ensure!(serial()? != before, "the API server's is as it was");
        world.kubectl()?.has_ready_nodes(&[N1, N2])
    });
    Ok(())
}

fn are_upgraded(kubectl: &Kubectl, version: &str) -> Result<()> {
    for (name, node) in kubectl.list("nodes")? {
        let kubelet = node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap_or_default();
        ensure!(kubelet.contains(version) && node["spec"]["unschedulable"] != true, "{name} is {kubelet}, or cordoned");
    }
    Ok(())
}

pub fn reboot(world: &mut World) -> Result<()> {
    let kubectl = world.build(&world.file().with(&PLANES, ALL_ROLES))?;
    deploy_with_budget(&kubectl, 1)?;
    let (writer, done, lab) = (Writer::api(world, &kubectl, &PLANES)?, AtomicBool::new(false), &world.lab);
    let (outcome, fewest) = std::thread::scope(|scope| {
        // A system container that reboots only ends. Its manager, which here is the lab, starts it again.
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                PLANES.iter().filter(|&&host| !lab.is_on(host)).for_each(|&host| drop(lab.on(host)));
                std::thread::sleep(Duration::from_millis(300));
            }
        });
        let sampler = scope.spawn(|| {
            let mut fewest = None;
            while !done.load(Ordering::Relaxed) {
                let now = PLANES.iter().find_map(|&host| available(&kubectl.via(host)).ok());
                fewest = fewest.into_iter().chain(now).min();
                std::thread::sleep(Duration::from_secs(1));
            }
            fewest
        });
        let outcome = world.quorate("reboot --yes --run date>/var/lib/patched").succeed();
        done.store(true, Ordering::Relaxed);
        (outcome, sampler.join().ok().flatten())
    });
    world.figure(format!("three hosts rebooted in {:.0} s", outcome?.seconds));
    ensure!(fewest >= Some(1), "at one time, {fewest:?} replicas were available");
    for host in PLANES {
        lab.sh(host, "test /var/lib/patched -ot /run/systemd/system -a -f /var/lib/patched")?;
    }
    ensure!(kubectl.list("nodes")?.values().all(|node| node["spec"]["unschedulable"] != true), "a node is cordoned");
    world.quorate("defrag --yes").succeed()?;
    world.quorate("certs renew --yes").succeed()?;
    writer.verify(world, N1)?;
    super::expiry::rotates(world, &kubectl, &PLANES)
}

fn available(kubectl: &Kubectl) -> Result<u64> {
    Ok(kubectl.get("deployment web")?["status"]["availableReplicas"].as_u64().unwrap_or(0))
}

/// Two replicas, of which `kept` must stay.
fn deploy_with_budget(kubectl: &Kubectl, kept: u64) -> Result<()> {
    let (labels, name) = (json!({"app": "web"}), json!({"name": "web"}));
    let container = json!({"name": "web", "image": TEST_IMAGE, "imagePullPolicy": "Never", "args": ["sleep", "inf"]});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
    let items = [
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": name,
            "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": pod}}),
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": name,
            "spec": {"minAvailable": kept, "selector": {"matchLabels": labels}}}),
    ];
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    kubectl.command("apply --validate=false -f -").feed(list.as_bytes())?;
    eventually("the budget to count both replicas", 90, || {
        let status = kubectl.get("poddisruptionbudget web")?["status"].take();
        ensure!(status["currentHealthy"] == 2 && status["desiredHealthy"] == kept, "it says {status}");
        Ok(())
    })
}
