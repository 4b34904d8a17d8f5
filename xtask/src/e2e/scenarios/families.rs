//! Clusters with both address families or only IPv6, and hosts whose firewalls are on.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::addons::artifacts_with;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, ClusterFile};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::{OPERATOR, write_file};
use crate::prepare::TEST_IMAGE;
use crate::process::{Run, eventually};

const PODS: &str = "fd00:10:244::/56";
const SERVICES: &str = "fd00:10:96::/112";
const NODE_PORT: u16 = 30080;
const VIRTUAL_IP: &str = "fd00:1::100";
/// The host's own list keeps NetworkManager away from the lab's cards.
const DESKTOP: &str = r"printf '[keyfile]\nunmanaged-devices=interface-name:eth*\n[main]\ndns=none\n' >/etc/NetworkManager/conf.d/lab.conf
rm -f /etc/resolv.conf; echo nameserver 198.18.1.1 >/etc/resolv.conf
echo DNS=198.18.1.1 >>/etc/systemd/resolved.conf
systemctl reload dbus
systemctl start systemd-resolved NetworkManager
ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf";

pub fn dual_stack(world: &mut World) -> Result<()> {
    world.lab.add_ipv6()?;
    let one = world.file().with(&[N1], ALL_ROLES).set("network.secondary", json!({"pods": PODS, "services": SERVICES}));
    let kubectl = world.build(&one)?;

    world.say("turning ufw, NetworkManager and systemd-resolved on");
    world.install(N2, &["ufw", "network-manager", "systemd-resolved"])?;
    world.check("they start", || world.lab.sh(N2, DESKTOP).map(drop));
    let own_rules = world.lab.sh(N2, "ufw allow 22/tcp >/dev/null; ufw --force enable >/dev/null; ufw show added")?;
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
    world.check("NetworkManager leaves the pods' bridge alone, and no other", || {
        world.lab.sh(N2, "ip link add other0 type bridge; ip link set other0 up")?;
        eventually("NetworkManager to see both", 10, || {
            let devices = world.lab.sh(N2, "nmcli --terse --fields=DEVICE,STATE device")?;
            let is_left = |name: &str| devices.contains(&format!("{name}:unmanaged"));
            ensure!(
                is_left("quorate0") && is_left("eth0") && devices.contains("other0") && !is_left("other0"),
                "{devices}"
            );
            Ok(())
        })
    });
    world.check("pods on the host's resolver get systemd-resolved's servers, not its stub", || {
        let pod = json!({"spec": {"nodeName": "n2", "dnsPolicy": "Default"}});
        let run = format!("run resolver --image={TEST_IMAGE} --image-pull-policy=Never --overrides={pod} -- sleep inf");
        kubectl.command(&run).run()?;
        let read = || kubectl.command("exec resolver -- /bin/busybox cat /etc/resolv.conf").text();
        let (own, given) = (world.lab.sh(N2, "cat /etc/resolv.conf")?, eventually("the pod to run", 40, read)?);
        ensure!(own.contains("nameserver 127.0.0.53"), "the host has {own}");
        ensure!(given.contains(OPERATOR) && !given.contains("127.0.0.53"), "the pod has {given}");
        Ok(())
    });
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

    world.check("the same works with firewalld on the other host", || {
        world.install(N1, &["firewalld"])?;
        world.lab.sh(N1, "systemctl reload dbus; systemctl start firewalld; firewall-cmd --state")?;
        ensure!(!reaches_port(world, 6443), "firewalld lets everything through");
        let steps = world.apply(&two)?.steps()?;
        ensure!(steps == ["set-firewall", "prove-paths"], "it has {steps:?}");
        ensure!(reaches_port(world, 6443) && !reaches_port(world, 2379), "other ports than the cluster's are open");
        reaches_in_both(world, &kubectl)?;
        has_no_steps(world, &two)
    });
    world.check("a reset takes Quorate's rules out of both firewalls", || {
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        let rules = world.lab.sh(N2, "ufw show added")?;
        ensure!(rules == own_rules, "ufw has {rules}");
        let left = world
            .lab
            .sh(N1, "{ nft list ruleset; ls -R /etc/firewalld; ip -6 route; } | grep -E 'quorate|fd00:10' || true")?;
        ensure!(left.is_empty(), "n1 has {left}");
        Ok(())
    });

    let Some(upstream) = world.upstream() else { return Ok(()) };
    world.check("flannel carries both families through both firewalls", || {
        let file = two.set("artifacts.directory", json!(artifacts_with(world, &upstream)?));
        let kubectl = world.build(&file.set("network.plugin", "flannel"))?;
        world.lab.sh(N2, "ufw show added | grep -q 'port 8472 proto udp'")?;
        workload::deploy(&kubectl, N2, N1)?;
        expose_in_both(&kubectl)?;
        reaches_in_both(world, &kubectl)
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
    let by_default = world.file().with(&[N1, N2], ALL_ROLES);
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

fn has_no_steps(world: &World, file: &ClusterFile) -> Result<()> {
    let steps = world.apply(file)?.steps()?;
    ensure!(steps.is_empty(), "it has {steps:?}");
    Ok(())
}

/// Whether the operator can connect to a port of n1.
fn reaches_port(world: &World, port: u16) -> bool {
    world.lab.operator().args(["timeout", "3", "bash", "-c", &format!("</dev/tcp/{}/{port}", N1.lan())]).succeeds()
}

fn expose_in_both(kubectl: &Kubectl) -> Result<()> {
    let ports = [json!({"port": 80, "targetPort": 8080, "nodePort": NODE_PORT})];
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "selector": {"app": "server"}, "ports": ports});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "both"}, "spec": spec});
    kubectl.command("apply --validate=false -f -").feed(service.to_string().as_bytes()).map(drop)
}

/// From the client at each cluster address, and from the operator at each node's port.
fn reaches_in_both(world: &World, kubectl: &Kubectl) -> Result<()> {
    workload::verify(kubectl, 90)?;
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
