//! A host with firewalld, NetworkManager and systemd-resolved, as the Red Hat family has them.

use anyhow::{Result, ensure};
use serde_json::json;

use super::families::{PODS, SERVICES, expose_in_both, has_no_steps, reaches_in_both};
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, WORKER};
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::OPERATOR;
use crate::prepare::TEST_IMAGE;
use crate::process::{Run, eventually};

/// The host's own list keeps NetworkManager away from the lab's cards.
const START: &str = r"printf '[keyfile]\nunmanaged-devices=interface-name:eth*\n[main]\ndns=none\n' >/etc/NetworkManager/conf.d/lab.conf
rm -f /etc/resolv.conf; echo nameserver 198.18.1.1 >/etc/resolv.conf
echo DNS=198.18.1.1 >>/etc/systemd/resolved.conf
systemctl reload dbus
systemctl start systemd-resolved NetworkManager firewalld
firewall-cmd --state
ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf";

pub fn firewalld(world: &mut World) -> Result<()> {
    world.lab.add_ipv6()?;
    world.install(N1, &["firewalld", "network-manager", "systemd-resolved"])?;
    world.lab.sh(N1, START)?;
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER).set("hostPolicy.firewall", "open");
    let file = file.set("network.secondary", json!({"pods": PODS, "services": SERVICES}));
    let kubectl = world.build(&file)?;
    workload::deploy(&kubectl, N1, N2)?;
    expose_in_both(&kubectl)?;
    world.check("a pod reaches a Service behind firewalld in both families", || reaches_in_both(world, &kubectl));
    world.check("the API's port is open to anyone, and etcd's is not", || {
        ensure!(reaches_port(world, 6443) && !reaches_port(world, 2379), "they are otherwise");
        Ok(())
    });
    world.check("a second apply has no steps", || has_no_steps(world, &file));
    world.check("NetworkManager leaves the pods' bridge alone, and no other", || {
        world
            .lab
            .sh(N1, "ip link add other0 type bridge; ip address add 198.18.9.1/24 dev other0; ip link set other0 up")?;
        eventually("NetworkManager to see both", 10, || {
            let devices = world.lab.sh(N1, "nmcli --terse --fields=DEVICE,STATE device")?;
            let is_left = |name: &str| devices.contains(&format!("{name}:unmanaged"));
            ensure!(
                is_left("quorate0") && is_left("eth0") && devices.contains("other0") && !is_left("other0"),
                "{devices}"
            );
            Ok(())
        })
    });
    world.check("pods on the host's resolver get systemd-resolved's servers, not its stub", || {
        let pod = json!({"spec": {"nodeName": "n1", "dnsPolicy": "Default"}});
        let run = format!("run resolver --image={TEST_IMAGE} --image-pull-policy=Never --overrides={pod} -- sleep inf");
        kubectl.command(&run).run()?;
        let read = || kubectl.command("exec resolver -- /bin/busybox cat /etc/resolv.conf").text();
        let (own, given) = (world.lab.sh(N1, "cat /etc/resolv.conf")?, eventually("the pod to run", 40, read)?);
        ensure!(own.contains("nameserver 127.0.0.53"), "the host has {own}");
        ensure!(given.contains(OPERATOR) && !given.contains("127.0.0.53"), "the pod has {given}");
        Ok(())
    });
    world.check("a reset takes Quorate's files and rules away", || {
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        let left = world
            .lab
            .sh(N1, "{ nft list ruleset; ls -R /etc/firewalld /etc/NetworkManager; } | grep quorate || true")?;
        ensure!(left.is_empty(), "n1 has {left}");
        Ok(())
    });
    Ok(())
}

/// Whether the operator can connect to a port of n1.
fn reaches_port(world: &World, port: u16) -> bool {
    world.lab.operator().args(["timeout", "3", "bash", "-c", &format!("</dev/tcp/{}/{port}", N1.lan())]).succeeds()
}
