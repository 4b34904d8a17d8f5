//! The built-in virtual IP under faults.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::endpoint::has_no_steps;
use super::{N1, N2, N3};
use crate::cluster_file::ALL_ROLES;
use crate::e2e::failover::{Watched, await_candidates, kill_api_server, make_etcd_leader, signal_daemon};
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::{Run, eventually};

const PLANES: [Host; 3] = [N1, N2, N3];
const ADDRESS: &str = "198.18.1.100";
const ADDRESS6: &str = "fd00:1::100";
const DAEMON: &str = "/usr/local/libexec/quorate";

pub fn faults(world: &mut World) -> Result<()> {
    let (world, lab) = (&*world, &world.lab);
    lab.add_ipv6()?;
    world.check("the sampler notices an address on two hosts", || {
        let on_two = |verb| [N1, N2].map(|host| lab.sh(host, &format!("ip address {verb} 198.18.1.199/32 dev lo")));
        on_two("add").into_iter().try_for_each(|added| added.map(drop))?;
        let control = Watched::start("198.18.1.199", &PLANES)?;
        ensure!(control.holders() == [N1, N2] && control.never_had_two_holders().is_err(), "it does not");
        on_two("delete").into_iter().try_for_each(|deleted| deleted.map(drop))
    });

    let file = world.file().with(&PLANES, ALL_ROLES).set("endpoint.virtualIp.address", ADDRESS);
    let watched = Watched::start(ADDRESS, &PLANES)?;
    let kubectl = world.build(&file)?;
    world.check("the first apply leaves one holder, whose node keeps its own address", || {
        ensure!(watched.holders().len() == 1, "the holders are {:?}", watched.holders());
        ensure!(
            kubectl.command("config view").text()?.contains(&format!("https://{ADDRESS}:6443")),
            "not in kubeconfig"
        );
        ensure!(!kubectl.get("nodes")?.to_string().contains(ADDRESS), "a Node has it");
        let route = lab.sh(watched.holder(None)?, "ip route get 198.18.1.101")?;
        ensure!(!route.contains(&format!("src {ADDRESS}")), "it is a source address: {route}");
        Ok(())
    });
    world.check("a second apply has no steps", || has_no_steps(world, &file));

    world.check("the address comes back after a flush", || {
        let holder = watched.holder(None)?;
        lab.sh(holder, &format!("ip address flush dev eth0 to {ADDRESS}"))?;
        ensure!(watched.holder(None)? == holder, "it moved");
        Ok(())
    });
    world.check("apply hands the address over before it restarts the daemon", || {
        let holder = watched.holder(None)?;
        lab.sh(holder, "echo '# edited' >>/etc/systemd/system/quorate.service")?;
        let start = Instant::now();
        world.apply(&file)?;
        world.figure(format!("planned handover {:.2} s", watched.outage(start, holder)?));
        lab.sh(holder, "journalctl --unit=quorate | grep 'handing over'").map(drop)
    });

    let moves_after = |what: &str, fault: &dyn Fn(Host) -> Result<()>, mend: &dyn Fn(Host) -> Result<()>| {
        world.check(&format!("the address moves after {what}"), || {
            await_candidates(world, &PLANES)?;
            let (holder, start) = (watched.holder(None)?, Instant::now());
            let outage = fault(holder).and_then(|()| watched.outage(start, holder));
            mend(holder)?;
            world.figure(format!("{what} {:.2} s", outage?));
            Ok(())
        });
    };
    let then_watch = |mended: Result<()>| mended.map(|()| sleep(Duration::from_secs(2)));
    moves_after("SIGSTOP", &|host| signal_daemon(world, host, "STOP"), &|host| {
        then_watch(signal_daemon(world, host, "CONT"))
    });
    // Unless it cannot start, the daemon is back in a second and keeps the address.
    moves_after(
        "SIGKILL",
        &|host| lab.sh(host, &format!("chmod -x {DAEMON}")).and_then(|_| signal_daemon(world, host, "KILL")),
        &|host| lab.sh(host, &format!("chmod +x {DAEMON}")).map(drop),
    );
    moves_after("the API server's death", &|host| kill_api_server(world, host), &|_| Ok(()));
    moves_after(
        "the partition of etcd's leader",
        &|host| make_etcd_leader(world, host).and_then(|()| lab.partition(host)),
        &|host| then_watch(lab.heal(host)),
    );

    world.say("moving to an IPv6 address");
    await_candidates(world, &PLANES)?;
    let watched6 = Watched::start(ADDRESS6, &PLANES)?;
    world.check("apply moves the endpoint to it, and the old address goes", || {
        world.apply(&file.clone().set("endpoint.virtualIp.address", ADDRESS6))?;
        world.kubectl()?.command("get --raw=/readyz").run()?;
        ensure!(watched.holders().is_empty(), "{ADDRESS} is still held");
        Ok(())
    });
    world.check("it moves when the holder, etcd's leader, loses power", || {
        let holder = watched6.holder(None)?;
        make_etcd_leader(world, holder)?;
        let start = Instant::now();
        lab.off(holder)?;
        world.figure(format!("power loss of etcd's leader, IPv6 {:.2} s", watched6.outage(start, holder)?));
        kubectl.command("get --raw=/readyz --request-timeout=15s").run()
    });
    world.check("it goes with the quorum", || {
        let holder = watched6.holder(None)?;
        PLANES.into_iter().filter(|&host| host != holder).try_for_each(|host| lab.off(host))?;
        eventually("the address to go", 10, || {
            ensure!(watched6.holders().is_empty(), "{holder} keeps it");
            Ok(())
        })
    });
    world.check("two hosts never held either address", || {
        let samples = watched.never_had_two_holders()? + watched6.never_had_two_holders()?;
        world.figure(format!("one holder at most in {samples} samples"));
        Ok(())
    });
    Ok(())
}
