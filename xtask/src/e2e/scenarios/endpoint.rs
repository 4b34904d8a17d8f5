//! Moving the endpoint of a running cluster.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::failover::Watched;
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::lab::Direction;
use crate::process::{Run, eventually};

const ADDRESS: &str = "198.18.1.100";

pub fn has_no_steps(world: &World, file: &ClusterFile) -> Result<()> {
    let steps = world.apply(file)?.steps()?;
    ensure!(steps.is_empty(), "it has {steps:?}");
    Ok(())
}

/// n2 is no part of the cluster, and runs the balancer.
pub fn moves(world: &mut World) -> Result<()> {
    let (world, lab) = (&*world, &world.lab);
    let bare = world.file().with(&[N1], ALL_ROLES);
    let direct = world.build(&bare)?;
    let server = lab.sh(N1, "pidof kube-apiserver")?;
    let refused = |endpoint, code: &str| {
        world.write(&bare.clone().set("endpoint", endpoint))?;
        world.quorate("apply --yes --output json").finish()?.refused(code).map(drop)
    };
    let balancer = |port: u16| json!({"host": N2.lan(), "port": port});
    let virtual_ip = |address: &str| json!({"virtualIp": {"address": address}});
    world.check("a balancer that is not there is refused", || refused(balancer(8443), "endpoint-unproven"));
    world.check("so is another machine's address", || refused(virtual_ip(&N2.lan()), "virtual-ip-in-use"));
    world.check("and one on another network", || refused(virtual_ip("198.18.3.100"), "virtual-ip-off-network"));

    start_haproxy(world)?;
    world.check("a balancer that leads to another CA's server is refused", || {
        refused(balancer(9443), "endpoint-foreign")
    });

    world.say("moving to HAProxy, which its server cannot reach, with a kill after the certificate");
    lab.block_port(N1, 8443, Direction::Out)?;
    let balanced = bare.clone().set("endpoint", balancer(8443));
    world.write(&balanced)?;
    let mut run = world.quorate("apply --yes").start()?;
    run.until("start", "await-endpoint")?;
    run.kill()?;
    world
        .check("nothing has moved before the proof", || is_named(world, &direct, &format!("{}:6443", N1.lan()), false));
    let outcome = eventually("the lock", 40, || world.apply(&balanced))?;
    world.check("the hairpin is a warning", || outcome.finding("warning", "endpoint-hairpin")?.names(&[N1]));
    world.check("every place names the balancer", || is_named(world, &direct, &format!("{}:8443", N2.lan()), true));
    world.check("a second apply has no steps", || has_no_steps(world, &balanced));
    let old = world.path("balanced.conf");
    std::fs::write(&old, world.quorate("kubeconfig").succeed()?.stdout)?;
    let old = Kubectl::new(lab, world.version, old);

    world.say("moving on to a virtual IP");
    let watched = Watched::start(ADDRESS, &[N1])?;
    let floating =
        bare.clone().set("endpoint", json!({"host": ADDRESS, "port": 6443, "virtualIp": {"address": ADDRESS}}));
    let outcome = world.apply(&floating)?;
    world.figure(format!("moved to a virtual IP in {:.0} s", outcome.seconds));
    world.check("every place names it", || is_named(world, &direct, &format!("{ADDRESS}:6443"), true));
    world.check("a second apply has no steps", || has_no_steps(world, &floating));
    world.check("a kubeconfig for the balancer still works", || old.has_ready_nodes(&[N1]));

    world.say("taking the virtual IP away");
    let without = bare.clone().set("endpoint.virtualIp.provider", "none");
    world.apply(&without)?;
    world.check("the address is gone, and every place names the host again", || {
        ensure!(watched.holders().is_empty(), "it is still held");
        is_named(world, &direct, &format!("{}:6443", N1.lan()), false)?;
        has_no_steps(world, &without)
    });
    world.check("the API server never restarted", || {
        ensure!(lab.sh(N1, "pidof kube-apiserver")? == server, "it did");
        Ok(())
    });
    Ok(())
}

/// Port 8443 leads to the API server. Port 9443 leads to etcd, whose certificate is from another CA.
fn start_haproxy(world: &World) -> Result<()> {
    world.install(N2, &["haproxy"])?;
    let server = N1.lan();
    let config = format!(
        "defaults\n mode tcp\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n\
         listen api\n bind :8443\n option httpchk GET /readyz\n server n1 {server}:6443 check check-ssl verify none\n\
         listen other\n bind :9443\n server n1 {server}:2379\n"
    );
    world.lab.exec(N2).args(["tee", "/etc/haproxy/haproxy.cfg"]).feed(config.as_bytes())?;
    world.lab.sh(N2, "systemctl restart haproxy").map(drop)
}

/// `authority` is in admin.conf, `cluster-info` and what `quorate kubeconfig` prints, and works. `kubeadm-config` has
/// it too if it is an endpoint, and otherwise none.
fn is_named(world: &World, direct: &Kubectl, authority: &str, is_endpoint: bool) -> Result<()> {
    let config_map = |which: &str| anyhow::Ok(direct.via(N1).get(&format!("configmap {which}"))?["data"].to_string());
    let printed = world.kubectl()?;
    for (place, text) in [
        ("admin.conf", world.lab.sh(N1, "grep server: /etc/kubernetes/admin.conf")?),
        ("cluster-info", config_map("cluster-info --namespace=kube-public")?),
        ("the kubeconfig", printed.command("config view").text()?),
    ] {
        ensure!(text.contains(&format!("https://{authority}")), "{place} lacks {authority}");
    }
    let kubeadm = config_map("kubeadm-config --namespace=kube-system")?;
    let is_right = if is_endpoint { kubeadm.contains(authority) } else { !kubeadm.contains("controlPlaneEndpoint") };
    ensure!(is_right, "kubeadm-config has {kubeadm}");
    printed.has_ready_nodes(&[N1])
}
