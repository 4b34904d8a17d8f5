//! Clusters with both address families or only IPv6, and a host with ufw on.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::registry::{self, PROGRAMS};
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, ClusterFile};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::write_file;
use crate::prepare::{ARCH, TEST_IMAGE};
use crate::process::{Run, eventually};

pub(super) const PODS: &str = "fd00:10:244::/56";
pub(super) const SERVICES: &str = "fd00:10:96::/112";
const NODE_PORT: u16 = 30080;
const VIRTUAL_IP: &str = "fd00:1::100";

pub fn dual_stack(world: &mut World) -> Result<()> {
    world.lab.add_ipv6()?;
    let one = world.file().with(&[N1], ALL_ROLES).set("network.secondary", json!({"pods": PODS, "services": SERVICES}));
    let one = one.set("artifacts.directory", PROGRAMS);
    let kubectl = registry::build(world, &one)?;
    // The pods' image alone comes from an archive.
    let images = world.path(PROGRAMS).join(ARCH).join("images");
    fs::create_dir(&images)?;
    fs::hard_link(
        world.lab.artifacts(world.version).join(ARCH).join("images/busybox.tar"),
        images.join("busybox.tar"),
    )?;

    world.say("turning ufw on");
    world.install(N2, &["ufw"])?;
    let enable = "{ ufw allow 22/tcp; ufw allow 3128/tcp; ufw --force enable; } >/dev/null; ufw show added";
    let own_rules = world.lab.sh(N2, enable)?;
    let two = one.with(&[N2], &["etcd", "worker"]);
    world.check("unasked, ufw is reported with its commands and left alone", || {
        world.write(&two)?;
        let outcome = world.quorate("apply --yes --output json").finish()?.exited(3)?;
        outcome.finding("warning", "firewall-active")?.names(&[N2])?;
        outcome.mentions(&format!("ufw allow from {} to any port 2380 proto tcp", N1.lan()))?;
        ensure!(world.lab.sh(N2, "ufw show added")? == own_rules, "its rules have changed");
        Ok(())
    });
    let two = two.set("hostPolicy.firewall", "open");
    world.check("a port that something else still blocks stops the run before etcd changes", || {
        world.lab.sh(N2, "ufw deny 2380/tcp")?;
        world.write(&two)?;
        let outcome = world.quorate("apply --yes --output json").finish();
        world.lab.sh(N2, "ufw delete deny 2380/tcp")?;
        let outcome = outcome?.exited(1)?;
        outcome.mentions("prove-paths failed")?;
        outcome.mentions("2380")?;
        world.etcd(N1).has_voters(&[N1])
    });
    world.say("joining n2");
    world.figure(format!("joined with ufw on in {:.0} s", world.apply(&two)?.seconds));
    world.check("etcd has both voters", || world.etcd(N1).has_voters(&[N1, N2]));

    workload::deploy(&kubectl, N2, N1)?;
    expose_in_both(&kubectl)?;
    world.check("a pod reaches a Service behind ufw in both families", || reaches_in_both(world, &kubectl));
    world.check("a second apply has no steps", || has_no_steps(world, &two));
    world.check("doctor's pods pass in both families, and name the one that is cut", || {
        world.quorate("doctor --active").succeed()?;
        let cut = "table ip6 cut { chain forward { type filter hook forward priority 0; policy accept; drop; }; }";
        world.lab.sh(N2, &format!("nft '{cut}'"))?;
        let outcome = world.quorate("doctor --active --output json").finish();
        world.lab.sh(N2, "nft delete table ip6 cut")?;
        let finding = outcome?.refused("pod-network-broken")?;
        ensure!(finding.text.contains("IPv6"), "it is {finding:?}");
        Ok(())
    });
    world.check("an image that was collected is imported again", || {
        world.lab.sh(N1, &format!("ctr --namespace k8s.io images remove {TEST_IMAGE}"))?;
        let steps = world.apply(&two)?.steps()?;
        ensure!(steps == ["load-images"], "it has {steps:?}");
        world.lab.sh(N1, &format!("ctr --namespace k8s.io images list --quiet | grep -x {TEST_IMAGE}")).map(drop)
    });

    world.check("a reset takes Quorate's rules out of ufw", || {
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        let rules = world.lab.sh(N2, "ufw show added")?;
        ensure!(rules == own_rules, "ufw has {rules}");
        world.lab.sh(N1, "test ! -e /etc/containerd; ! ip -6 route | grep fd00:10").map(drop)
    });
    Ok(())
}

pub fn ipv6_only(world: &mut World) -> Result<()> {
    world.lab.add_ipv6()?;
    let mut ssh_config = fs::read_to_string(world.lab.ssh_config())?;
    for host in [N1, N2] {
        let (old, new) = (host.lan(), host.lan6());
        let script = format!(
            "ip -4 address flush dev eth0; ip -4 address flush dev eth1; echo nameserver fd00:1::1 >/etc/resolv.conf
             printf '127.0.0.1 localhost\\n{new} {host}\\n' >/etc/hosts"
        );
        world.lab.sh(host, &script)?;
        ssh_config =
            ssh_config.replace(&format!("HostName {old}\n"), &format!("HostName {new}\n  HostKeyAlias {old}\n"));
    }
    write_file(&world.lab.ssh_config(), ssh_config)?;
    let by_default = world.file().with(&[N1], ALL_ROLES).with(&[N2], &["etcd", "worker"]);
    world.check("IPv4 ranges on such hosts are refused", || {
        world.write(&by_default)?;
        world.quorate("check --output json").finish()?.refused("address-not-local").map(drop)
    });
    world.check("init writes IPv6 ranges and addresses for them", || {
        let artifacts = world.lab.artifacts(world.version);
        world.quorate(&format!("init n1 n2 -f init.yaml --artifacts {}", artifacts.display())).succeed()?;
        let written = fs::read_to_string(world.path("init.yaml"))?;
        ensure!(written.contains(PODS) && written.contains(&N2.lan6()), "it wrote:\n{written}");
        Ok(())
    });
    let file = by_default.set("network.pods", PODS).set("network.services", SERVICES);
    let kubectl = world.build(&file)?;
    world.check("etcd's members talk over IPv6", || {
        let members = format!("{:?}", world.etcd(N1).members()?);
        ensure!([N1, N2].iter().all(|host| members.contains(&format!("[{}]:2380", host.lan6()))), "they are {members}");
        Ok(())
    });
    world.check("a pod reaches a pod on another host by a Service's name", || workload::run(&kubectl, N2, N1));
    world.check("pods have only IPv6 addresses", || {
        let addresses = &kubectl.get("pod server")?["status"]["podIPs"];
        let is_own = addresses[0]["ip"].as_str().is_some_and(|address| address.starts_with("fd00:10:244:"));
        ensure!(is_own && addresses[1].is_null(), "the server has {addresses}");
        Ok(())
    });
    world.check("a pod's traffic to the outside is masqueraded", || {
        kubectl.command("exec client -- /bin/busybox ping -6 -c 1 -W 3 fd00:1::1").run()
    });
    world.check("the hosts forward, and still heed router advertisements", || {
        let values = world.lab.sh(N1, "cd /proc/sys/net/ipv6/conf; cat all/forwarding eth0/accept_ra")?;
        ensure!(values.split_whitespace().eq(["1", "2"]), "they are {values:?}");
        Ok(())
    });
    world.check("a second apply has no steps, and status works", || {
        has_no_steps(world, &file)?;
        world.quorate("status").succeed()?.mentions(&N2.lan6())
    });
    world.check("doctor's pods pass", || world.quorate("doctor --active").succeed().map(drop));
    world.check("a virtual IP becomes the endpoint", || {
        world.apply(&file.set("endpoint.virtualIp.address", VIRTUAL_IP))?;
        let kubectl = world.kubectl()?;
        ensure!(kubectl.command("config view").text()?.contains(&format!("[{VIRTUAL_IP}]:6443")), "it is not used");
        kubectl.command("get --raw=/readyz").run()
    });
    Ok(())
}

pub(super) fn has_no_steps(world: &World, file: &ClusterFile) -> Result<()> {
    let steps = world.apply(file)?.steps()?;
    ensure!(steps.is_empty(), "it has {steps:?}");
    Ok(())
}

pub(super) fn expose_in_both(kubectl: &Kubectl) -> Result<()> {
    let ports = [json!({"port": 80, "targetPort": 8080, "nodePort": NODE_PORT})];
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "selector": {"app": "server"}, "ports": ports});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "both"}, "spec": spec});
    kubectl.command("apply --validate=false -f -").feed(service.to_string().as_bytes()).map(drop)
}

/// From the client at each cluster address, and from the operator at each node's port.
pub(super) fn reaches_in_both(world: &World, kubectl: &Kubectl) -> Result<()> {
    workload::verify(kubectl, 60)?;
    let addresses: [IpAddr; 2] = serde_json::from_value(kubectl.get("service both")?["spec"]["clusterIPs"].take())?;
    ensure!(addresses[0].is_ipv4() && addresses[1].is_ipv6(), "the Service has {addresses:?}");
    for server in addresses.map(|address| std::net::SocketAddr::new(address, 80)) {
        let fetch = format!("exec client -- /bin/busybox timeout 3 /bin/busybox wget -qO- http://{server}/");
        eventually(&format!("the client to reach {server}"), 15, || kubectl.command(&fetch).run())?;
    }
    for node in [N1, N2].into_iter().flat_map(|host| [host.lan(), format!("[{}]", host.lan6())]) {
        let url = format!("http://{node}:{NODE_PORT}/");
        let fetch = || world.lab.operator().args(["curl", "--noproxy", "*", "-gfsS", "--max-time", "3", &url]).run();
        eventually("the node's port to answer", 10, fetch).with_context(|| url.clone())?;
    }
    Ok(())
}
