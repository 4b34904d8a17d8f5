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
const NAME: &str = "api.lab.test";

pub fn has_no_steps(world: &World, file: &ClusterFile) -> Result<()> {
    let steps = world.apply(file)?.steps()?;
    ensure!(steps.is_empty(), "it has {steps:?}");
    Ok(())
}

/// n2 is no part of the cluster, and runs the balancer. Its one server, n1, never reaches it.
pub fn moves(world: &mut World) -> Result<()> {
    let (world, lab) = (&*world, &world.lab);
    let bare = world.file().with(&[N1], ALL_ROLES);
    let balancer = |address: String, port: u16| json!({"host": address, "port": port});
    start_haproxy(world)?;
    lab.block_port(N1, 8443, Direction::Out)?;

    let balanced = bare.clone().set("endpoint", balancer(N2.lan(), 8443));
    let direct = world.build(&balanced)?.via(N1);
    let server = lab.sh(N1, "pidof kube-apiserver")?;
    let is_at = |host: &str, port: u16| is_named(world, &direct, Some(format!("{host}:{port}")));
    world.check("every place names the balancer", || is_at(&N2.lan(), 8443));
    let first = world.path("first.conf");
    std::fs::copy(world.path("kubeconfig"), &first)?;

    world.say("moving to a virtual IP");
    let watched = Watched::start(ADDRESS, &[N1])?;
    let floating =
        bare.clone().set("endpoint", json!({"host": ADDRESS, "port": 6443, "virtualIp": {"address": ADDRESS}}));
    world.figure(format!("moved to a virtual IP in {:.0} s", world.apply(&floating)?.seconds));
    world.check("every place names it", || is_at(ADDRESS, 6443));
    world.check("a second apply has no steps", || has_no_steps(world, &floating));

    world.say("taking the virtual IP away");
    let without = bare.clone().set("endpoint.virtualIp.provider", "none");
    world.apply(&without)?;
    let has_no_endpoint = || is_named(world, &direct, None);
    world.check("the address is gone, and every place names the host", || {
        ensure!(watched.holders().is_empty(), "it is still held");
        has_no_endpoint()?;
        has_no_steps(world, &without)
    });

    let refused = |endpoint, code: &str| {
        world.write(&bare.clone().set("endpoint", endpoint))?;
        world.quorate("apply --yes --output json").finish()?.refused(code).map(drop)
    };
    let virtual_ip = |address: &str| json!({"virtualIp": {"address": address}});
    world.check("a balancer that is not there is refused", || refused(balancer(N2.lan(), 8444), "endpoint-unproven"));
    world
        .check("so is one that leads to another CA's server", || refused(balancer(N2.lan(), 9443), "endpoint-foreign"));
    world.check("and another machine's address", || refused(virtual_ip(&N2.lan()), "virtual-ip-in-use"));
    world.check("and one on another network", || refused(virtual_ip("198.18.3.100"), "virtual-ip-off-network"));
    world.check("and one on a link without ARP", || {
        lab.sh(N1, "ip link set eth1 arp off")?;
        let refusal = refused(virtual_ip("198.18.2.100"), "virtual-ip-on-tunnel");
        lab.sh(N1, "ip link set eth1 arp on").and(refusal)
    });

    world.say("moving to the balancer's other address, with a kill after the certificate");
    let balanced = bare.clone().set("endpoint", balancer(N2.back(), 8443));
    world.write(&balanced)?;
    let mut run = world.quorate("apply --yes").start()?;
    run.until("start", "await-endpoint")?;
    run.kill()?;
    world.check("nothing has moved before the proof", has_no_endpoint);
    let outcome = eventually("the lock", 40, || world.apply(&balanced))?;
    world.check("the hairpin is a warning", || outcome.finding("warning", "endpoint-hairpin")?.names(&[N1]));
    world.check("every place names the balancer", || is_at(&N2.back(), 8443));
    world.check("a second apply has no steps", || has_no_steps(world, &balanced));

    world.check("it moves to a name with two addresses, of which the first has no server", || {
        lab.sh(N1, &format!("printf '%s {NAME}\\n' {} {} >>/etc/hosts", N2.lan(), N1.lan()))?;
        world.apply(&bare.clone().set("endpoint", json!({"host": NAME, "port": 6443})))?;
        let kubectl = "kubectl --kubeconfig=/etc/kubernetes/admin.conf";
        lab.sh(N1, &format!("{kubectl} config view | grep https://{NAME}:6443; {kubectl} get nodes")).map(drop)
    });
    world.check("the first kubeconfig still works", || Kubectl::new(lab, world.version, first).has_ready_nodes(&[N1]));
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

/// The endpoint, or else n1, is in admin.conf, `cluster-info` and what `quorate kubeconfig` prints, and works.
/// `kubeadm-config` names only an endpoint.
fn is_named(world: &World, direct: &Kubectl, endpoint: Option<String>) -> Result<()> {
    let config_map = |which: &str| anyhow::Ok(direct.get(&format!("configmap {which}"))?["data"].to_string());
    let authority = endpoint.clone().unwrap_or_else(|| format!("{}:6443", N1.lan()));
    let printed = world.kubectl()?;
    for (place, text) in [
        ("admin.conf", world.lab.sh(N1, "grep server: /etc/kubernetes/admin.conf")?),
        ("cluster-info", config_map("cluster-info --namespace=kube-public")?),
        ("the kubeconfig", printed.command("config view").text()?),
    ] {
        ensure!(text.contains(&format!("https://{authority}")), "{place} lacks {authority}");
    }
    let kubeadm = config_map("kubeadm-config --namespace=kube-system")?;
    let is_right = endpoint.map_or(!kubeadm.contains("controlPlaneEndpoint"), |endpoint| kubeadm.contains(&endpoint));
    ensure!(is_right, "kubeadm-config has {kubeadm}");
    printed.has_ready_nodes(&[N1])
}
