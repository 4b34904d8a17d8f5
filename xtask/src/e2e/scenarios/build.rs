//! Building clusters on bare hosts.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};

use super::{N1, N2, N3, N4, N5, N6, power, reset};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, ClusterFile, PLANE, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::mirror::{CNI_VERSION, Mirror, RUNC_VERSION};
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::{Host, write_file};
use crate::prepare::{ARCH, PASSWORD_USER, SUDO_PASSWORD};

pub fn highly_available(world: &mut World) -> Result<()> {
    let (planes, workers, hosts) = ([N1, N2, N3], [N4, N5, N6], Host::first(6));
    let kubectl = world.build(&world.file().set("ssh.user", "ops").with(&planes, PLANE).with(&workers, WORKER))?;
    world.check("every node is Ready, and DNS available, when apply returns", || is_complete(&kubectl, &hosts));
    world.check("etcd has three voters, and status says so", || has_voters(world, &planes));
    world.check("only the control planes are tainted", || {
        for (name, node) in kubectl.list("nodes")? {
            let tainted = node["spec"]["taints"].to_string().contains("node-role.kubernetes.io/control-plane");
            ensure!(tainted == planes.iter().any(|plane| plane.name() == name), "{name} has {}", node["spec"]);
        }
        Ok(())
    });
    world.check("a pod reaches a pod on another host by a Service's name", || workload::run(&kubectl, N4, N5));
    world.check("a second apply has no steps and restarts nothing", || changes_nothing(world, &hosts));

    let writer = Writer::api(world, &kubectl, &planes)?;
    power::plane_off(world, &kubectl, &writer, world.etcd(N1).leader()?)?;
    power::blackout(world, &kubectl, &writer)?;
    world.check("the pods reach each other again", || workload::verify(&kubectl, 120));
    writer.verify(world, N1)
}

pub fn single_host(world: &mut World) -> Result<()> {
    let before = reset::furnish(world, N1)?;
    let file = world.file().with(&[N1], ALL_ROLES);
    let kubectl = world.build(&file)?;
    works_alone(world, &kubectl);
    world.check("logs come from units and from static pods", || {
        world.quorate("logs n1 etcd").succeed()?.mentions("raft")?;
        world.quorate("logs n1 kube-apiserver").succeed()?.mentions(".go:")
    });

    reset::reset(world, N1, &before)?;
    let kubectl = world.build(&file)?;
    is_complete(&kubectl, &[N1])?;
    ensure!(kubectl.list("pods")?.is_empty(), "the new cluster has the old one's pods");
    Ok(())
}

pub fn minor(world: &mut World) -> Result<()> {
    let kubectl = world.build(&world.file().with(&[N1], ALL_ROLES))?;
    works_alone(world, &kubectl);
    Ok(())
}

pub fn init_then_apply(world: &mut World) -> Result<()> {
    let artifacts = world.lab.artifacts(world.version);
    world.quorate(&format!("init n1 --name {CLUSTER_NAME} --artifacts {}", artifacts.display())).succeed()?;
    let path = world.path("cluster.yaml");
    let written = fs::read_to_string(&path)?;
    ensure!(written.contains(world.version), "the Kubernetes version is not pinned in:\n{written}");
    if !written.contains("\nkubelet:") {
        write_file(&path, format!("{written}\nkubelet: {}\n", ClusterFile::kubelet()))?;
    }
    world.quorate("plan --exit-code").finish()?.exited(4)?;
    world.quorate("apply --yes").succeed()?;
    world.quorate("plan --exit-code").succeed()?;
    is_complete(&world.kubectl()?, &[N1])
}

pub fn external_etcd(world: &mut World) -> Result<()> {
    let members = [N1, N2, N3];
    let file = world.file().with(&members, &["etcd"]).with(&[N4], &["control-plane", "worker"]);
    world.write(&file.clone().set("ssh.user", PASSWORD_USER))?;
    world.quorate("apply --yes").env("QUORATE_SUDO_PASSWORD", SUDO_PASSWORD).succeed()?;
    world.write(&file)?;
    let kubectl = world.kubectl()?;
    world.check("only the control plane is a node", || is_complete(&kubectl, &[N4]));
    world.check("only the etcd hosts are members", || has_voters(world, &members));
    world.check("each host runs only what its roles need", || {
        world.lab.sh(N1, "! pgrep -l 'kubelet|containerd'")?;
        world.lab.sh(N4, "! pgrep -lx etcd").map(drop)
    });
    world.say("the API outlives etcd's leader");
    let writer = Writer::api(world, &kubectl, &[N4])?;
    world.lab.off(world.etcd(N1).leader()?)?;
    writer.await_writes(60)?;
    writer.verify(world, N4)
}

pub fn from_mirror(world: &mut World) -> Result<()> {
    let mirror = Mirror::start(world)?;
    let images_only = world.path("images-only");
    fs::create_dir_all(images_only.join(ARCH))?;
    symlink(world.lab.artifacts(world.version).join(ARCH).join("images"), images_only.join(ARCH).join("images"))?;
    let file = world.file().with(&[N1], ALL_ROLES).set("runc.version", RUNC_VERSION).set("cni.version", CNI_VERSION);
    let file = file.set("artifacts.mirror", &*mirror.url).set("artifacts.directory", images_only.to_string_lossy());
    world.write(&file)?;

    let checksum = fs::read(&mirror.kubelet_checksum)?;
    write_file(&mirror.kubelet_checksum, "0".repeat(64))?;
    world.check("a download with the wrong checksum reaches no host", || {
        let outcome = world.quorate("apply --yes").finish()?;
        ensure!(matches!(outcome.code, Some(1 | 3)), "wanted a failure from {outcome}");
        outcome.mentions("checksum")?;
        world.lab.sh(N1, "test ! -e /usr/local/bin/kubelet").map(drop)
    });
    write_file(&mirror.kubelet_checksum, checksum)?;
    is_complete(&world.build(&file)?, &[N1])?;

    world.say("with the mirror gone, the cache builds a fresh host");
    drop(mirror);
    world.lab.wipe(N1)?;
    is_complete(&world.build(&file)?, &[N1])
}

fn works_alone(world: &World, kubectl: &Kubectl) {
    world.check("the node is Ready at the wanted version when apply returns", || {
        is_complete(kubectl, &[N1])?;
        let running = &kubectl.get("node n1")?["status"]["nodeInfo"]["kubeletVersion"];
        ensure!(running.to_string().contains(world.version), "the kubelet is {running}");
        Ok(())
    });
    world.check("a pod reaches another by a Service's name", || workload::run(kubectl, N1, N1));
    world.check("kubeadm reads the certificates", || kubeadm_reads_certificates(world, N1));
    world.check("a second apply has no steps and restarts nothing", || changes_nothing(world, &[N1]));
}

/// What `apply` promises at its return, so nothing is waited for.
pub fn is_complete(kubectl: &Kubectl, nodes: &[Host]) -> Result<()> {
    kubectl.has_ready_nodes(nodes)?;
    let status = &kubectl.get("deployment coredns --namespace=kube-system")?["status"];
    ensure!(status["availableReplicas"].as_u64() > Some(0), "CoreDNS is not available: {status}");
    Ok(())
}

/// etcd has exactly these voters, and `status` agrees and knows what they survive.
pub fn has_voters(world: &World, voters: &[Host]) -> Result<()> {
    world.etcd(voters[0]).has_voters(voters)?;
    let etcd = &world.quorate("status --output json").succeed()?.json()?["etcd"];
    let counts = ["voters", "learners", "survives"].map(|field| etcd[field].as_u64());
    let count = voters.len() as u64;
    ensure!(counts == [Some(count), Some(0), Some((count - 1) / 2)], "status says {etcd}");
    let members_with =
        |flag: &str| etcd["members"].as_array().into_iter().flatten().filter(|m| m[flag] == true).count();
    ensure!(members_with("healthy") == voters.len() && members_with("leader") == 1, "status says {etcd}");
    Ok(())
}

pub fn changes_nothing(world: &World, hosts: &[Host]) -> Result<()> {
    let seconds = idle_apply(world, hosts)?;
    world.figure(format!("nothing to do in {seconds:.1} s"));
    Ok(())
}

/// The seconds that an `apply` takes, which must have nothing to do.
pub fn idle_apply(world: &World, hosts: &[Host]) -> Result<f64> {
    let outcome = leaving_alone(world, hosts, || world.quorate("apply --yes --output json").succeed())?;
    let steps = outcome.steps()?;
    ensure!(steps.is_empty(), "it has the steps {steps:?}");
    Ok(outcome.seconds)
}

/// Fails if `work` restarts anything on these hosts, or changes a file that steers them.
pub fn leaving_alone<T>(world: &World, hosts: &[Host], work: impl FnOnce() -> Result<T>) -> Result<T> {
    // The units' start times, the pods' process numbers, and the times of the files that steer them.
    let script = "systemctl show --property=Id,ExecMainStartTimestampMonotonic containerd kubelet etcd quorate
                  pgrep -l '^kube-' || true
                  find /etc/kubernetes /etc/systemd/system /usr/local/bin -type f -printf '%p %T@\\n' | sort";
    let fingerprints = || hosts.iter().map(|&host| world.lab.sh(host, script)).collect::<Result<Vec<_>>>();
    let before = fingerprints()?;
    let result = work()?;
    for ((host, before), after) in hosts.iter().zip(before).zip(fingerprints()?) {
        let gone: Vec<_> = before.lines().filter(|line| !after.lines().any(|kept| kept == *line)).collect();
        ensure!(gone.is_empty(), "on {host}, these have changed: {gone:?}");
    }
    Ok(result)
}

fn kubeadm_reads_certificates(world: &World, host: Host) -> Result<()> {
    let copy = world.lab.var_lib(host).join("kubeadm");
    fs::hard_link(world.lab.kubernetes_program(world.version, "kubeadm"), &copy)?;
    let report = world.lab.sh(host, "/var/lib/kubeadm certs check-expiration 2>&1");
    fs::remove_file(copy)?;
    let report = report?;
    for name in ["admin.conf", "apiserver", "apiserver-kubelet-client", "front-proxy-client", "scheduler.conf", "ca"] {
        ensure!(report.lines().any(|line| line.starts_with(&format!("{name} "))), "no line for {name} in:\n{report}");
    }
    let complaints = ["MISSING", "<invalid>", "Error reading"];
    ensure!(!complaints.iter().any(|complaint| report.contains(complaint)), "kubeadm complains:\n{report}");
    Ok(())
}
