//! Certificates that renew themselves, that really expire, and whose CAs are replaced.

use std::fs;

use anyhow::{Result, ensure};

use super::production::settles;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::{Run, eventually};

const HOSTS: [Host; 2] = [N1, N2];
const LIFETIME_SECONDS: u64 = 150;

pub fn expiry(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER).set("security.kubeletCertificates", true);
    world.build(&file)?;
    let short = file.clone().set("certificates.lifetime", format!("{LIFETIME_SECONDS}s"));
    world.apply(&short)?;
    world.quorate("certs renew --yes").succeed()?;
    world.check("both hosts renew by themselves", || {
        let files = [
            (N1, "/etc/kubernetes/scheduler.conf"),
            (N2, "/etc/quorate/daemon-client.crt"),
            (N2, "/var/lib/kubelet/pki/kubelet-server.crt"),
        ];
        let texts = || {
            files
                .iter()
                .map(|(host, path)| world.lab.sh(*host, &format!("sha256sum {path}")))
                .collect::<Result<Vec<_>>>()
        };
        let before = texts()?;
        eventually("every certificate to be renewed", LIFETIME_SECONDS, || {
            ensure!(texts()?.iter().zip(&before).all(|(now, then)| now != then), "some are as they were");
            Ok(())
        })
    });

    world.say("the hosts are off until the certificates have expired");
    HOSTS.iter().try_for_each(|&host| world.lab.off(host))?;
    std::thread::sleep(std::time::Duration::from_secs(LIFETIME_SECONDS + 2));
    // Otherwise a control plane would mend its own as it starts.
    let config = world.lab.path("hosts/n1/upper/etc/quorate/daemon.json");
    fs::write(&config, fs::read_to_string(&config)?.replace("\"duties\"", "\"ignored\""))?;
    world.lab.on_all(&HOSTS)?;
    world.write(&file.clone().set("certificates.lifetime", "365d"))?;
    world.quorate("certs").succeed()?.mentions("EXPIRED")?;
    ensure!(world.kubectl()?.await_writable(1).is_err(), "the cluster works with expired certificates");
    let outcome = world.quorate("certs renew --yes").succeed()?;
    world.figure(format!("back from expiry in {:.0} s", outcome.seconds));
    world.quorate("apply --yes").succeed()?;
    let kubectl = world.kubectl()?;
    workload::run(&kubectl, N1, N2)?;

    world.check("a user's kubeconfig names the user and the group", || {
        let text = world.quorate("kubeconfig --user ada --group readers --ttl 10m").succeed()?.stdout;
        fs::write(world.path("ada"), text)?;
        let ada = Kubectl::new(&world.lab, world.version, world.path("ada"));
        let who = ada.command("auth whoami").text()?;
        ensure!(who.contains("ada") && who.contains("readers") && ada.list("nodes").is_err(), "it is {who}");
        Ok(())
    });
    rotates(world, &kubectl, &HOSTS)?;
    workload::verify(&world.kubectl()?, 60)
}

/// n2 has no kubelet and no CA's key.
pub fn etcd_host(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], &["control-plane", "worker"]).with(&[N2], &["etcd"]);
    world.build(&file)?;
    world.apply(&file.set("certificates.lifetime", "90s"))?;
    world.quorate("certs renew --yes").succeed()?;
    let digests =
        || world.lab.sh(N2, "cd /etc/kubernetes/pki/etcd; sha256sum server.crt peer.crt healthcheck-client.crt");
    let before = digests()?;
    world.say("the first certificates run out");
    std::thread::sleep(std::time::Duration::from_secs(95));
    let now = digests()?;
    ensure!(before.lines().all(|line| !now.contains(line)), "some are as they were");
    world.lab.sh(N2, "test ! -e /etc/kubernetes/pki/etcd/ca.key")?;
    world.etcd(N2).has_voters(&[N2])?;
    world.kubectl()?.await_writable(30)
}

/// Replaces the CAs, with a kill on the way. `old` is a client from before.
pub(super) fn rotates(world: &World, old: &Kubectl, hosts: &[Host]) -> Result<()> {
    world.say("the CAs are replaced");
    fs::copy(world.path("kubeconfig"), world.path("old"))?;
    let mut run = world.quorate("certs rotate-ca --yes").start()?;
    run.until("done", "write-authorities")?;
    run.kill()?;
    world.quorate("apply --yes --output json").finish()?.refused("rotation-unfinished")?;
    world.quorate("certs rotate-ca --yes").succeed()?;
    old.await_writable(30)?;
    let outcome = world.quorate("certs rotate-ca --all --yes").succeed()?;
    world.figure(format!("the last two phases take {:.0} s", outcome.seconds));

    let old = Kubectl::new(&world.lab, world.version, world.path("old"));
    for (flags, words) in [("", "unknown authority"), (" --insecure-skip-tls-verify", "logged in")] {
        let answer = format!("{:?}", old.command(&format!("get nodes{flags}")).text());
        ensure!(answer.contains(words), "the old CA is not refused: {answer}");
    }
    let new = world.kubectl()?;
    new.await_heartbeats(hosts, 30)?;
    new.has_ready_nodes(hosts)?;
    settles(world)
}
