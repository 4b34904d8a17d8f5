//! Upgrades and reboots, while a client writes and a Deployment has a budget.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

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
use crate::prepare::{DEFAULT_VERSION, ETCD_VERSION, OLD_ETCD_TAG, TEST_IMAGE, VERSIONS, old_etcd_image, prepare};
use crate::process::{Run, eventually};

const PLANES: [Host; 3] = [N1, N2, N3];
const VIRTUAL_IP: &str = "198.18.1.100";
const SERIALS: &str = "cd /etc/kubernetes
    for one in pki/apiserver*.crt pki/front-proxy-client.crt pki/etcd/[sph]*.crt; do echo $one $(openssl x509 -noout -serial -in $one); done
    for one in admin.conf scheduler.conf controller-manager.conf; do echo $one $(grep client-certificate-data $one | sha256sum); done";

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
    world.check("a minor on the way that the directory lacks is refused, and a blocking budget is named", || {
        world.write(&at(VERSIONS[5])?)?;
        world.quorate("plan --output json").finish()?.exited(3)?.mentions("kube-apiserver:v1.33.")?;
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
            if version == VERSIONS[5] {
                pauses(world, &kubectl, &at(version)?, version)?;
            }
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

fn pauses(world: &World, kubectl: &Kubectl, file: &ClusterFile, version: &str) -> Result<()> {
    let note = "echo $QUORATE_HOOK $(kubelet --version) >>/var/lib/hooks.log";
    world.write(&file.clone().set("hooks", json!({"beforeUpgrade": note, "afterUpgrade": note})))?;
    world.quorate("apply --pause --yes").succeed()?.mentions("paused")?;
    let is_new = |host: Host| {
        anyhow::Ok(
            kubectl.get(&format!("node {host}"))?["status"]["nodeInfo"]["kubeletVersion"].to_string().contains(version),
        )
    };
    ensure!(is_new(N4)? && !is_new(N5)?, "it has not stopped after the first worker");
    let log = world.lab.sh(N4, "cat /var/lib/hooks.log")?;
    ensure!(log.lines().map(|line| line.contains(version)).eq([false, true]), "{log}");
    Ok(())
}

/// The manual's steps, for an upgrade that has ended.
pub fn roll_back(world: &mut World) -> Result<()> {
    let old = world.file().with(&[N1], ALL_ROLES);
    let kubectl = world.build(&old)?;
    kubectl.command("create configmap earlier").run()?;
    prepare(&world.lab, DEFAULT_VERSION)?;
    let new = old.clone().set("kubernetes.version", DEFAULT_VERSION);
    world.apply(&new.set("artifacts.directory", json!(world.lab.artifacts(DEFAULT_VERSION))))?;
    are_upgraded(&kubectl, DEFAULT_VERSION)?;
    kubectl.command("create configmap later").run()?;

    let listed = world.quorate("backup list").succeed()?.printed();
    let name = listed.split([' ', '\n', '/']).find(|word| word.starts_with("lab-before-upgrade-"));
    let name = name.with_context(|| format!("there are only {listed}"))?;
    world.quorate(&format!("backup fetch {name} --out old.tar.gz")).succeed()?;
    world.write(&old)?;
    world.quorate("backup verify old.tar.gz").succeed()?;
    world.quorate("reset --confirm lab").succeed()?;
    world.quorate("restore old.tar.gz --confirm lab").succeed()?;

    let names = kubectl.list("configmaps")?;
    ensure!(names.contains_key("earlier") && !names.contains_key("later"), "there are {:?}", names.keys());
    ensure!(kubectl.command("get --raw /version").text()?.contains(world.version), "the API server is not the old one");
    are_upgraded(&kubectl, world.version)?;
    kubectl.has_ready_nodes(&[N1])?;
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
    let serials = || world.lab.sh(N1, SERIALS);
    let before = serials()?;
    world.write(&file)?;
    let paused = world.quorate("apply --pause --yes").succeed()?;
    let outcome = world.apply(&file)?;
    world.check("the upgrade renews the control plane's certificates, as kubeadm's does", || {
        let now = serials()?;
        ensure!(before.lines().all(|line| !now.contains(line)), "they were\n{before}and are\n{now}");
        Ok(())
    });
    world.figure(format!("to {} in {:.0} s", new.version, paused.seconds + outcome.seconds));
    ["program-theirs", "paused"].into_iter().try_for_each(|text| paused.mentions(text))?;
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

/// Three of kubeadm's control planes, with etcd as static pods and a containerd of the operator's.
pub fn adopted_etcd(world: &mut World) -> Result<()> {
    let cluster = json!({"etcd": {"local": {"imageTag": OLD_ETCD_TAG}}});
    let kubeadm = Kubeadm { cluster, ..Kubeadm::new(world) };
    kubeadm.install(&PLANES, &[])?;
    for host in PLANES {
        kubeadm.import_image(host, &old_etcd_image(&world.lab)?)?;
        world.lab.sh(host, &format!("ctr -n k8s.io images delete registry.k8s.io/etcd:{ETCD_VERSION}-0"))?;
    }
    let kubectl = kubeadm.init()?;
    [N2, N3].into_iter().try_for_each(|host| kubeadm.join_control_plane(host))?;
    eventually("the nodes to be Ready", 90, || kubectl.are_ready(&PLANES))?;
    let adopted = || anyhow::Ok(serde_saphyr::from_str::<Value>(&world.quorate("adopt n1").finish()?.stdout)?);
    let file = ClusterFile::from(adopted()?).set("artifacts.directory", json!(kubeadm.artifacts()?));
    let file = file.set("etcd.version", ETCD_VERSION);

    world.check("containerd's files are read as TOML", || {
        let hosts = "server = 'https://r.example'\n[host.\"https://m.example\"] # ours\nskip_verify = true\n";
        let config = "[plugins.\"io.containerd.grpc.v1.cri\".registry]\nconfig_path = '/etc/containerd/certs.d'
            mirrors.'o.example'.endpoint = [\n  'https://a.example',\n  'https://b.example',\n]\n";
        for host in PLANES {
            world.lab.sh(host, "cd /etc/containerd && cp config.toml kept && mkdir -p certs.d/r.example")?;
            for (path, text) in [("certs.d/r.example/hosts.toml", hosts), ("config.toml", config)] {
                world
                    .lab
                    .exec(host)
                    .args(["tee", "--append", &format!("/etc/containerd/{path}")])
                    .feed(text.as_bytes())?;
            }
        }
        let registries = adopted()?["images"]["registries"].take();
        for host in PLANES {
            world.lab.sh(host, "cd /etc/containerd && mv kept config.toml && rm -r certs.d")?;
        }
        let wanted = json!({
            "m.example": {"skipVerify": true},
            "o.example": {"mirrors": ["https://a.example", "https://b.example"]},
            "r.example": {"mirrors": ["https://m.example"]},
        });
        world.check("a version of containerd that no host would get is refused", || {
            world.write(&file.clone().set("containerd.version", "1.7.23"))?;
            world.quorate("plan --output json").finish()?.refused("version-theirs")?.names(&PLANES)
        });
        let writer = Writer::api(world, &kubectl, &PLANES)?;
        world.figure(format!("to etcd {ETCD_VERSION} in {:.0} s", world.apply(&file)?.seconds));
        writer.verify(world, N1)?;
        world.check("every member runs the new etcd, and kubeadm knows", || {
            let members = world.quorate("status --output json").succeed()?.json()?["etcd"]["members"].take();
            let versions: Vec<&Value> = members.as_array().into_iter().flatten().map(|one| &one["version"]).collect();
            ensure!(versions == [ETCD_VERSION; 3], "they run {versions:?}");
            let config = kubectl.get("configmap kubeadm-config --namespace=kube-system")?["data"].to_string();
            ensure!(config.contains(&format!("{ETCD_VERSION}-0")), "kubeadm has {config}");
            has_no_steps(world)
        });
        ensure!(registries == wanted, "the file has {registries}");
        Ok(())
    });
    Ok(())
}

pub(super) fn are_upgraded(kubectl: &Kubectl, version: &str) -> Result<()> {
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
        let outcome = reboot_in_two_runs(world);
        done.store(true, Ordering::Relaxed);
        (outcome, sampler.join().ok().flatten())
    });
    world.figure(format!("three hosts rebooted in {:.0} s", outcome?));
    ensure!(fewest >= Some(1), "at one time, {fewest:?} replicas were available");
    for host in PLANES {
        lab.sh(host, "test /var/lib/patched -ot /run/systemd/system -a $(wc -l </var/lib/patched) = 1")?;
    }
    ensure!(kubectl.list("nodes")?.values().all(|node| node["spec"]["unschedulable"] != true), "a node is cordoned");
    world.quorate("defrag --yes").succeed()?;
    world.quorate("certs renew --yes").succeed()?;
    writer.verify(world, N1)?;
    super::expiry::rotates(world, &kubectl, &PLANES)
}

/// The first is killed when a host has booted, and is still cordoned. Gives the seconds of both.
fn reboot_in_two_runs(world: &World) -> Result<f64> {
    const REBOOT: &str = "reboot --yes --run date>>/var/lib/patched";
    let (began, mut first) = (std::time::Instant::now(), world.quorate(REBOOT).start()?);
    while first.next_event()?.is_some_and(|event| (event.verb.as_str(), event.kind.as_str()) != ("done", "reboot")) {}
    first.kill()?;
    let second = || world.quorate(REBOOT).succeed();
    // It refuses while the member that has just booted is not back.
    eventually("the second run", 60, second)?.mentions("has dealt with")?;
    Ok(began.elapsed().as_secs_f64())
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
