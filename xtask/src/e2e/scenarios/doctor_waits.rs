//! A stalled wait of `apply` names its cause; `doctor` knows of the virtual IP, add-ons, the MTU and alarms.

use anyhow::{Result, ensure};

use super::doctor::{examine, is_well, with_pod_filter};
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, ClusterFile, WORKER};
use crate::e2e::world::World;
use crate::lab::{Direction, write_file};
use crate::prepare::TEST_IMAGE;
use crate::process::eventually;

const VIRTUAL_IP: &str = "198.18.1.100";

pub fn stalls(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES).set("endpoint.virtualIp.address", VIRTUAL_IP);
    let one = one.set("etcd.args.quota-backend-bytes", "24000000");
    let two = one.clone().with(&[N2], WORKER);
    world.build(&one)?;
    world.check("the holder is shown, and there is no finding", || {
        world.quorate("status").succeed()?.mentions(&format!("n1 holds the virtual IP {VIRTUAL_IP}."))?;
        is_well(world, "doctor", 1, &[])
    });
    world.check("apply names the cause of a stall", || blocked_worker(world, &two));
    world.lab.heal(N2)?;
    world.apply(&two)?;
    world.check("lost large packets are named, and the test leaves nothing", || test_pods(world));
    world.check("a virtual IP on two hosts is named, and one on none", || virtual_ip(world));
    world.check("doctor and status know of an add-on that keeps exiting", || broken_addon(world, &two));
    world.check("the space alarm is named", || space_alarm(world));
    Ok(())
}

/// The firewall comes after the probes, and the kubelet's log shows only timeouts.
fn blocked_worker(world: &World, file: &ClusterFile) -> Result<()> {
    world.write(file)?;
    let mut run = world.quorate("apply --yes --output json").start()?;
    run.until("start", "claim")?;
    run.paused(|| world.lab.block_port(N2, 6443, Direction::Out))?;
    let outcome = run.finish()?.exited(1)?;
    ensure!(outcome.finding("error", "port-blocked")?.hosts[0] == N2.name(), "wanted n2 blamed in {outcome}");
    outcome.mentions("The likely cause: n2 cannot reach n1 on 6443/tcp")
}

fn test_pods(world: &World) -> Result<()> {
    with_pod_filter(world, N2, "meta length gt 1000 drop")?.refused("pod-large-packets-lost")?.names(&[N1, N2])?;
    let mut interrupted = world.quorate("doctor --active").start()?;
    interrupted.until("start", "test-pods")?;
    interrupted.ctrl_c()?;
    interrupted.finish()?.exited(1)?;
    let left = world.kubectl()?.list("pods,services --namespace=kube-system --selector=quorate/doctor")?;
    ensure!(left.is_empty(), "it left {:?}", left.keys());
    Ok(())
}

fn virtual_ip(world: &World) -> Result<()> {
    let lab = &world.lab;
    let [stop, start] = ["stop", "start"].map(|verb| format!("systemctl {verb} quorate.socket quorate.service"));
    // A daemon that runs may take a stray address away.
    lab.sh(N2, &format!("{stop}; ip address add {VIRTUAL_IP}/32 dev lo preferred_lft 0"))?;
    let twice = examine(world, "doctor");
    lab.sh(N2, &format!("ip address delete {VIRTUAL_IP}/32 dev lo; {start}"))?;
    lab.sh(N1, &stop)?;
    let unheld = eventually("the address to go", 20, || lab.sh(N1, &format!("! ip address | grep -F {VIRTUAL_IP}/")))
        .and_then(|_| examine(world, "doctor"));
    lab.sh(N1, &start)?;
    let (twice, unheld) = (twice?.finding("error", "virtual-ip-two-holders")?, unheld?.refused("virtual-ip-unheld")?);
    ensure!(twice.hosts == ["n1", "n2"], "it says {}", twice.text);
    ensure!(unheld.text.contains(r#""followsFrom":"component-down""#), "it says {}", unheld.text);
    Ok(())
}

fn broken_addon(world: &World, file: &ClusterFile) -> Result<()> {
    let container = format!("{{name: quitter, image: '{TEST_IMAGE}', args: [sh, -c, 'exit 1']}}");
    let pod = format!("{{metadata: {{labels: {{app: a}}}}, spec: {{containers: [{container}]}}}}");
    let spec = format!("{{selector: {{matchLabels: {{app: a}}}}, template: {pod}}}");
    let manifest = format!("{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: quits}}, spec: {spec}}}");
    write_file(&world.path("quits.yaml"), manifest)?;
    world.write(&file.clone().set("addons.quits.manifest", "quits.yaml").set("addons.quits.namespace", "tools"))?;
    world.quorate("apply --yes").finish()?.exited(1)?;
    world.quorate("status").succeed()?.mentions("Add-ons: quits (not seen to work).")?;
    let outcome = examine(world, "doctor")?;
    outcome.finding("warning", "addon-unfinished")?;
    let finding = outcome.refused("crash-loop")?;
    ensure!(finding.text.contains("kubectl -n tools logs"), "it says {}", finding.text);
    Ok(())
}

fn space_alarm(world: &World) -> Result<()> {
    world.lab.sh(N1, "head -c 1000000 /dev/zero | tr '\\0' x >/root/large")?;
    let etcd = world.etcd(N1);
    eventually("the quota to be reached", 60, || {
        (0..8).for_each(|_| drop(etcd.etcdctl("put large </root/large")));
        ensure!(etcd.etcdctl("alarm list")?.contains("NOSPACE"), "there is no alarm");
        Ok(())
    })?;
    examine(world, "doctor")?.refused("etcd-space-alarm")?;
    world.quorate("status").succeed()?.mentions("NOSPACE")
}
