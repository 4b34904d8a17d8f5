//! The default pod network where plain routes do not pass, and under a host's own firewall.

use crate::process::Run;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};

use anyhow::{Result, ensure};
use serde_json::json;

use super::endpoint::has_no_steps;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::pods::{self, Pod, Port};
use crate::e2e::{World, workload};
use crate::lab::Host;
use crate::process::eventually;

/// A megabyte each way.
fn carries((near, far): &(TcpStream, TcpStream)) -> Result<()> {
    for (mut from, mut to) in [(near, far), (far, near)] {
        std::thread::scope(|scope| {
            scope.spawn(move || from.write_all(&vec![1; 1 << 20]));
            to.read_exact(&mut vec![0; 1 << 20])
        })?;
    }
    Ok(())
}

fn goes_by(world: &World, from: Host, to: &Pod, interface: &str) -> Result<()> {
    let route = world.lab.sh(from, &format!("ip route get {}", to.addresses[0]))?;
    ensure!(route.contains(&format!(" dev {interface} ")), "{from} has {route}");
    Ok(())
}

/// What kube-proxy is left with when an endpoint comes back before its chain is deleted.
pub const EMPTY_ENDPOINTS: &str = "nft list table ip kube-proxy | grep -o 'chain endpoint-[^ ]*' | cut -d ' ' -f 2 |
xargs -n 1 nft flush chain ip kube-proxy";

pub fn other_subnet(world: &mut World) -> Result<()> {
    world.lab.split(&[N3])?;
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER);
    let kubectl = world.build(&file)?;
    let [one, two] = pods::start(&kubectl, [("one", N1), ("two", N2)])?;
    let held = one.connect(&two)?;

    let file = file.with(&[N3], WORKER);
    world.write(&file)?;
    world.check("a closed tunnel port is refused beforehand", || {
        world.lab.sh(
            N1,
            "nft 'table inet site { chain in { type filter hook input priority 0; udp dport 8472 drop; }; }'",
        )?;
        let refused = world.quorate("apply --yes --output json").finish();
        world.lab.sh(N1, "nft delete table inet site")?;
        ensure!(refused?.refused("port-blocked")?.text.contains("8472/udp"));
        world
            .quorate("plan")
            .succeed()?
            .mentions("plain routes among n1 and n2, and elsewhere VXLAN on 8472/udp, with an MTU of 1450")
    });
    world.apply(&file)?;
    let [far] = pods::start(&kubectl, [("far", N3)])?;
    world.check("a connection has outlasted the join, on its plain route", || {
        carries(&held).and_then(|()| goes_by(world, N1, &two, "eth0"))
    });
    world.check("older pods, with their larger MTU, reach the new node through a tunnel", || {
        goes_by(world, N2, &far, "quorate-vx")?;
        carries(&two.connect(&far)?).and_then(|()| carries(&far.connect(&one)?))
    });
    world.check("a pod cannot send to the tunnel's port", || {
        let count = || {
            world
                .lab
                .sh(N3, "grep ^Udp: /proc/net/snmp | tail -1 | cut -d' ' -f2")
                .map(|text| text.trim().parse::<u32>().unwrap_or(0))
        };
        let before = count()?;
        two.inside(|| {
            let socket = std::net::UdpSocket::bind("0.0.0.0:0")?;
            (0..1000).for_each(|_| drop(socket.send_to(&[8; 64], (N3.back(), 8472))));
            Ok(())
        })?;
        ensure!(count()? - before < 500, "they arrived");
        Ok(())
    });
    world.check("a neighbour cannot route through a node, unless the file says so", || {
        let ping = || world.lab.sh(N1, &format!("ip route replace {} via {}; busybox ping -c1 -W1 198.18.9.1", "198.18.9.1", N2.lan()));
        // n2 gets a second card, with a machine of its own behind it.
        world.lab.sh(N2, "ip netns add behind; ip link add eth9 type veth peer name eth0 netns behind; ip address add 198.18.9.2/24 dev eth9
            ip link set eth9 up; ip -n behind address add 198.18.9.1/24 dev eth0; ip -n behind link set eth0 up; ip -n behind route add default via 198.18.9.2")?;
        eventually("n2 to refuse", 20, || ping().map_or(Ok(()), |_| Err(anyhow::anyhow!("it forwards"))))?;
        world.apply(&file.clone().set("hostPolicy.forwarding", "all"))?;
        eventually("n2 to forward", 10, ping)?;
        world.apply(&file.clone().set("hostPolicy.forwarding", "pods")).map(drop)
    });

    let spec = json!({"selector": {"app": "two"}, "ports": [{"port": 80}]});
    pods::apply(
        &kubectl,
        &[json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "two"}, "spec": spec})],
    )?;
    let service: IpAddr = serde_json::from_value(kubectl.get("service two")?["spec"]["clusterIP"].take())?;
    let serves = || {
        pods::arrivals(&[(&far, &two, service, Port::Tcp(80))])?
            .first()
            .map(drop)
            .ok_or_else(|| anyhow::anyhow!("no answer"))
    };
    for (fault, script) in [
        ("a reload of the firewall", "nft flush ruleset"),
        ("Docker's policy", "iptables -P FORWARD DROP"),
        ("kube-proxy's emptied chains", EMPTY_ENDPOINTS),
    ] {
        world.check(&format!("a Service answers again after {fault}"), || {
            eventually("the Service", 20, serves)?;
            let began = world.lab.sh(N3, script).map(|_| std::time::Instant::now())?;
            eventually("the Service", 30, serves)?;
            world.figure(format!("back {:.1} s after {fault}", began.elapsed().as_secs_f64()));
            Ok(())
        });
    }
    has_no_steps(world, &file)
}

pub fn cloud(world: &mut World) -> Result<()> {
    world.lab.split(&[])?;
    world.lab.check_sources(N2)?;
    world.lab.without_neighbours(N3)?;
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2, N3], WORKER);
    let kubectl = world.build(&file)?;
    let [one, two, three] = pods::start(&kubectl, [("one", N1), ("two", N2), ("three", N3)])?;
    world.check("pods reach each other past a source check and at a /32", || {
        for (host, from, to) in [(N1, &one, &two), (N2, &two, &three), (N3, &three, &one)] {
            goes_by(world, host, to, "quorate-vx")?;
            carries(&from.connect(to)?)?;
        }
        ensure!(kubectl.command("exec two -- /bin/busybox cat /sys/class/net/eth0/mtu").text()?.trim() == "1450");
        workload::run(&kubectl, N2, N3)
    });
    world.check("a network that does not work fails the run, and the next one too", || {
        world.lab.sh(N3, "nft 'table inet site { chain on { type filter hook forward priority 0; oifname quorate0 tcp dport 8080 drop; }; }'")?;
        kubectl.command("annotate node n3 quorate/pod-link-").run()?;
        for _ in 0..2 {
            let outcome = world.quorate("apply --yes --output json").finish()?.exited(1)?;
            ensure!(outcome.finding("error", "pod-network-broken")?.hosts[0] == N3.name(), "wanted n3 blamed in {outcome}");
        }
        world.lab.sh(N3, "nft delete table inet site")?;
        world.apply(&file)?;
        let left = kubectl.list("pods,services --namespace=kube-system --selector=quorate/doctor")?;
        ensure!(left.is_empty(), "it left {:?}", left.keys());
        Ok(())
    });
    has_no_steps(world, &file)
}
