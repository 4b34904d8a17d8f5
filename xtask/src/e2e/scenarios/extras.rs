//! What hosts get beside Kubernetes, and the commands of a week's upkeep.

use crate::process::Run;
use anyhow::{Result, ensure};
use serde_json::json;

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, ClusterFile, WORKER};
use crate::e2e::{Kubectl, World, pods, workload};
use crate::lab::write_file;

const ROOT: &str = "/var/lib/images";
const WRAPPER: &str = "#!/bin/sh\necho ran >>/run/wrapper.log\nexec /usr/local/bin/runc \"$@\"\n";
const NOTE: &str = "echo $QUORATE_HOOK $QUORATE_HOST '$HOME %s' >>/var/lib/hooks.log";
const OBJECTS: &str = "
{apiVersion: v1, kind: Secret, metadata: {name: word}, stringData: {word: plain-word}}
---
{apiVersion: v1, kind: ResourceQuota, metadata: {name: quota}, spec: {hard: {requests.storage: 1024Mi, services: 9}}}
";

fn settles(world: &World) -> Result<()> {
    world.quorate("plan --exit-code").succeed().map(drop)
}

pub fn extras(world: &mut World) -> Result<()> {
    write_file(&world.path("wrapper"), WRAPPER)?;
    write_file(&world.path("objects.yaml"), OBJECTS)?;
    world.lab.sh(N1, "mkdir /run/kms; echo theirs >/etc/greeting; chown ops /etc/greeting; chmod 640 /etc/greeting")?;
    let gpu = json!({
        "containerd": {"root": ROOT, "runtimes": {"wrapped": {"binary": "/usr/local/bin/wrapper"}}},
        "files": {"/usr/local/bin/wrapper": {"from": "wrapper", "mode": "0755"}},
        "kubelet": {"args": {"--provider-id": "lab://$n2 %i"}},
        "hooks": {"beforeInstall": NOTE, "afterInstall": NOTE, "beforeDrain": NOTE, "afterDrain": NOTE},
    });
    let file = world
        .file()
        .with(&[N1], ALL_ROLES)
        .with(&[N2], WORKER)
        .set("groups.gpu", gpu)
        .set_on(N2, "groups", json!(["gpu"]))
        .set("files", json!({"/etc/greeting": {"text": "plain-word\nand more\n"}}))
        .set("sysctls", json!({"net.core.somaxconn": 4097}))
        .set("dns.searchDomains", json!(["corp.example"]))
        .set("apiServer.volumes", json!([{"path": "/run/kms", "writable": true}]))
        .set("addons.objects.manifest", "objects.yaml")
        .set("helm", true);
    let kubectl = world.build(&file)?;
    world.check("each setting holds, and a second run has no steps", || hold(world, &kubectl));
    world.check("a drop-in works beside Quorate's settings, and stays", || drop_in(world, &file));
    world.check("what a host cannot take is refused", || {
        for (field, value, words) in [
            ("sysctls", json!({"vm.no_such": 1}), "has no sysctl"),
            ("groups.gpu.containerd.root", json!("/data/x"), "setting-fixed"),
            ("kubelet.args.no-such", json!(1), "no-such"),
        ] {
            world.write(&file.clone().set(field, value))?;
            world.quorate("apply --yes").finish()?.exited(3)?.mentions(words)?;
        }
        world.write(&file)
    });
    world.check("objects that were edited or deleted are put back", || drift(world, &kubectl, &file));
    world.check("drain, uncordon and a command without a reboot", || drains(world, &kubectl));
    workload::deploy(&kubectl, N2, N1)?;
    world.check("kube-proxy changes its mode, and leaves no rules behind", || {
        for (mode, gone) in
            [("iptables", "nft list tables | grep kube-proxy"), ("nftables", "iptables-save | grep KUBE-SERVICES")]
        {
            world.apply(&file.clone().set("network.kubeProxy", mode))?;
            workload::verify(&kubectl, 30)?;
            world.lab.sh(N2, &format!("! {gone}"))?;
        }
        Ok(())
    });
    world.check("an unlisted file goes, unless it was there before", || {
        world.apply(
            &file
                .clone()
                .set("files", json!({}))
                .set("groups.gpu.hooks.afterInstall", "echo changed >>/var/lib/hooks.log"),
        )?;
        world.lab.sh(N2, "test ! -e /etc/greeting && tail -1 /var/lib/hooks.log | grep changed")?;
        world.lab.sh(N1, "test -e /etc/greeting").map(drop)
    });
    world.check("the latest backup is listed, fetched and restored", || {
        world.quorate("backup list").succeed()?.mentions("n1:/var/backups/quorate")?;
        world.quorate("backup fetch --out fetched").succeed()?;
        world.quorate("backup verify fetched").succeed()?;
        world.quorate("restore latest --confirm lab").succeed()?.mentions("is restored")
    });
    world.quorate("reset --confirm lab").succeed()?;
    world.lab.sh(N2, &format!("test ! -e {ROOT} && test ! -e /usr/local/bin/wrapper")).map(drop)
}

fn hold(world: &World, kubectl: &Kubectl) -> Result<()> {
    let mut pod = pods::object("wrapped", N2);
    (pod["spec"]["runtimeClassName"], pod["spec"]["nodeName"]) = (json!("wrapped"), json!(null));
    pods::apply(kubectl, &[pod])?;
    kubectl.command("wait pod/wrapped --for=condition=Ready --timeout=60s").run()?;
    let resolver = kubectl.command("exec wrapped -- /bin/busybox cat /etc/resolv.conf").text()?;
    ensure!(resolver.contains("cluster.local corp.example"), "{resolver}");
    kubectl.command("delete pod wrapped").run()?;
    ensure!(kubectl.get("node n2")?["spec"]["providerID"] == "lab://$n2 %i", "the flag has not arrived as written");
    world.lab.sh(N2, &format!("test -s /run/wrapper.log; test -d {ROOT}/io.containerd.content.v1.content; test $(cat /proc/sys/net/core/somaxconn) = 4097; test $(stat -c %a /etc/greeting) = 600"))?;
    world.lab.sh(N1, "touch /proc/$(pgrep -x kube-apiserver)/root/run/kms/seen; test -e /run/kms/seen; grep -q plain-word /etc/greeting; test $(stat -c %U%a /etc/greeting) = ops640; helm version")?;
    let log = world.lab.sh(N2, "cat /var/lib/hooks.log")?;
    ensure!(log.trim() == "beforeInstall n2 $HOME %s\nafterInstall n2 $HOME %s", "{log}");
    settles(world)
}

/// As NVIDIA's toolkit adds its runtime.
fn drop_in(world: &World, file: &ClusterFile) -> Result<()> {
    let is_old = world.lab.sh(N1, "cat /etc/containerd/config.toml")?.contains("version = 2");
    let (version, plugin) = if is_old { (2, "io.containerd.grpc.v1.cri") } else { (3, "io.containerd.cri.v1.runtime") };
    let text = format!(
        "version = {version}\n[plugins.'{plugin}'.containerd.runtimes.nvidia]\nruntime_type = 'io.containerd.runc.v2'\n"
    );
    world.lab.sh(N1, &format!("mkdir -p /etc/containerd/conf.d; echo \"{text}\" >/etc/containerd/conf.d/99-nvidia.toml; systemctl restart containerd"))?;
    let unfit = format!("version = {version}\n[plugins.'{plugin}']\nmax_container_log_line_size = 'long'\n");
    world.write(&file.clone().set_on(N1, "files", json!({"/etc/containerd/conf.d/a.toml": {"text": unfit}})))?;
    world.quorate("apply --yes").finish()?.exited(1)?.mentions("the old ones are back")?;
    world.lab.sh(N1, "test ! -e /etc/containerd/conf.d/a.toml")?;
    let file = file.clone().set_on(N1, "files", json!({}));
    world.write(&file.clone().set_on(N1, "hooks", json!({"afterInstall": "false\ntrue\n"})))?;
    world.quorate("apply --yes").finish()?.exited(1)?.mentions("exit status: 1")?;
    world.apply(&file.set_on(N1, "hooks", json!({})).set_on(
        N1,
        "containerd.config",
        json!({"plugins": {plugin: {"max_container_log_line_size": 4321}}}),
    ))?;
    let config = world.lab.sh(N1, "containerd config dump")?;
    ensure!(["runtimes.nvidia", "SystemdCgroup = true", "4321"].iter().all(|part| config.contains(part)), "{config}");
    settles(world)
}

fn drift(world: &World, kubectl: &Kubectl, file: &ClusterFile) -> Result<()> {
    kubectl.command("delete secret word").run()?;
    kubectl.command(r#"patch resourcequota quota --type=merge -p {"spec":{"hard":{"services":"1"}}}"#).run()?;
    let plan = world.quorate("plan").succeed()?;
    plan.mentions("Secret default/word (deleted)").and(plan.mentions("ResourceQuota default/quota (edited)"))?;
    world.apply(file)?;
    ensure!(kubectl.get("secret word")?["data"]["word"] == "cGxhaW4td29yZA==", "the Secret is not back");
    settles(world)?;
    write_file(&world.path("objects.yaml"), OBJECTS.replace("plain-word", "other-word"))?;
    let plan = world.quorate("plan").succeed()?;
    ensure!(!plan.printed().contains("-word") && !plan.printed().contains("ResourceQuota"), "{plan}");
    plan.mentions("change Secret default/word")?;
    world.apply(file).map(drop)
}

fn drains(world: &World, kubectl: &Kubectl) -> Result<()> {
    let is_cordoned = || anyhow::Ok(kubectl.get("node n2")?["spec"]["unschedulable"] == true);
    world.quorate("drain gpu --yes").succeed()?;
    settles(world)?;
    ensure!(is_cordoned()?, "it takes pods");
    world.lab.sh(N2, "tail -2 /var/lib/hooks.log | tr '\\n' ' ' | grep 'beforeDrain.*afterDrain'")?;
    world.quorate("uncordon n2").succeed()?;
    world.quorate("reboot n2 --run >/run/ran --no-reboot --yes").succeed()?;
    ensure!(!is_cordoned()?, "it takes no pods");
    world.lab.sh(N2, "test -e /run/ran && test -e /run/wrapper.log").map(drop)
}
