//! What is refused with nothing changed, and what is said of a cluster in trouble.

use anyhow::{Result, ensure};

use super::build::{has_voters, leaving_alone};
use super::production::settles;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE};
use crate::e2e::world::World;
use crate::process::{Run, eventually};

const RECORD: &str = "/var/lib/quorate/record.json";

pub fn true_account(world: &mut World) -> Result<()> {
    let (one, hosts) = (world.file().with(&[N1], ALL_ROLES), [N1, N2, N3]);
    let file = one.clone().with(&[N2, N3], PLANE);
    let kubectl = world.build(&one)?;
    world.write(&file)?;
    world.check("SSH that drops in a join is not taken for a lost quorum", || dropped_ssh(world));
    world.apply(&file)?;
    kubectl.command("create secret generic kept --from-literal=word=plain-word").run()?;
    world.quorate("backup all.tar.gz").succeed()?;

    let run = |command: &str| world.quorate(&format!("{command} --output json")).finish();
    let restore = "restore all.tar.gz --confirm lab";
    world.check("a record that is cut short is rebuilt", || {
        let whole = world.lab.sh(N2, &format!("cat {RECORD}; truncate --size=100 {RECORD}"))?;
        let mended = || {
            run("plan")?.exited(0)?.finding("warning", "record-unreadable")?;
            world.quorate("backup again.tar.gz").succeed()?;
            leaving_alone(world, &hosts, || world.apply(&file))?;
            world.lab.sh(N2, &format!("cat {RECORD}"))
        };
        let mended = mended();
        world.lab.exec(N2).args(["tee", RECORD]).feed(whole.as_bytes())?;
        let [whole, mended] = [whole, mended?].map(|text| serde_json::from_str::<serde_json::Value>(&text));
        let (whole, mended) = (whole?, mended?);
        let differs =
            ["cluster", "host", "roles", "addresses", "settings"].into_iter().find(|key| whole[key] != mended[key]);
        ensure!(differs.is_none() && whole["cluster"].is_object(), "{differs:?} differs between {whole} and {mended}");
        Ok(())
    });
    world.check("doctor names an empty daemon.json", || {
        world.lab.sh(N2, "truncate --size=0 /etc/quorate/daemon.json")?;
        let outcome = run("doctor");
        world.apply(&file)?;
        outcome?.finding("error", "daemon-config-damaged")?.names(&[N2])
    });
    world.check("doctor names a full disk that only etcd has", || full_etcd_disk(world));
    world.check("after a power cut, doctor does not quote the last boot", || {
        world.lab.sh(N3, "systemctl kill --signal=KILL etcd")?;
        world.lab.off(N3)?;
        world.lab.on(N3)?;
        eventually("n3's member to serve", 60, || world.etcd(N3).etcdctl("put probe 1"))?;
        let findings = run("doctor")?.json()?["findings"].take();
        let blames =
            |finding: &&serde_json::Value| finding["code"].as_str().is_some_and(|code| code.starts_with("etcd-"));
        let blamed =
            findings.as_array().into_iter().flatten().filter(|finding| finding["severity"] == "error").find(blames);
        ensure!(blamed.is_none(), "it says {blamed:?}");
        settles(world)
    });
    world.check("a restore that would fill a disk stops nothing", || {
        let kept = "/var/lib/quorate/etcd-kept";
        world.lab.sh(N2, &format!("mkdir -p {kept}; mount -t tmpfs -o size=1m small {kept}"))?;
        let outcome = leaving_alone(world, &hosts, || run(restore));
        world.lab.sh(N2, &format!("umount {kept}"))?;
        outcome?.refused("disk-full")?.names(&[N2])
    });
    world.check("a plain snapshot whose Secrets the hosts cannot open is refused", || {
        let seal = "put /registry/secrets/default/kept k8s:enc:secretbox:v1:quorate-1:0123456789012345678901234567890123456789abcdef";
        foreign_snapshot(world, seal)?;
        let snapshot = world.lab.var_lib(N1).join("foreign.db");
        let outcome = leaving_alone(world, &hosts, || run(&format!("restore {} --confirm lab", snapshot.display())))?;
        outcome.refused("secrets-unreadable").map(drop)
    });
    world.check("a file that lacks members is refused, with their names", || partial_files(world, &file));
    world.write(&file)?;
    has_voters(world, &hosts)?;
    kubectl.await_writable(5)
}

fn dropped_ssh(world: &World) -> Result<()> {
    let mut run = world.quorate("apply --yes").start()?;
    run.until("done", "promote-learner")?;
    let logins = "systemctl stop ssh; pkill -KILL '^sshd'";
    run.paused(|| [N1, N2, N3].iter().try_for_each(|&host| world.lab.sh(host, logins).map(drop)))?;
    let outcome = run.finish();
    [N1, N2, N3].iter().try_for_each(|&host| world.lab.sh(host, "systemctl start ssh").map(drop))?;
    let outcome = outcome?.exited(1)?;
    world.etcd(N1).etcdctl("put probe 1")?;
    ensure!(!["no quorum", "quorate recover"].iter().any(|words| outcome.printed().contains(words)), "{outcome}");
    Ok(())
}

fn full_etcd_disk(world: &World) -> Result<()> {
    let moved = "systemctl stop etcd; cp -a /var/lib/etcd /var/lib/etcd-copy; mount -t tmpfs -o size=400m,mode=700 own /var/lib/etcd
                 cp -a /var/lib/etcd-copy/. /var/lib/etcd; systemctl start etcd";
    world.lab.sh(N3, moved)?;
    eventually("n3's member to serve", 60, || world.etcd(N3).etcdctl("put probe 1"))?;
    world.lab.sh(N3, "cat /dev/zero >/var/lib/etcd/filler || true")?;
    let outcome = world.quorate("doctor --output json").finish();
    let back =
        "rm /var/lib/etcd/filler; systemctl stop etcd; rm -r /var/lib/etcd-copy; cp -a /var/lib/etcd /var/lib/etcd-copy
                umount /var/lib/etcd; rm -r /var/lib/etcd; mv /var/lib/etcd-copy /var/lib/etcd; systemctl start etcd";
    world.lab.sh(N3, back)?;
    eventually("n3's member to serve", 60, || world.etcd(N3).etcdctl("put probe 1"))?;
    outcome?.finding("error", "disk-full")?.names(&[N3])
}

/// Saves `/var/lib/foreign.db` on n1, from an etcd of its own that has taken one write.
fn foreign_snapshot(world: &World, write: &str) -> Result<()> {
    let urls = "--listen-client-urls=http://127.0.0.1:12379 --advertise-client-urls=http://127.0.0.1:12379";
    let etcd = format!("etcd --data-dir=/var/lib/foreign {urls} --listen-peer-urls=http://127.0.0.1:12380");
    world.lab.sh(N1, &format!("systemd-run --unit=foreign {etcd}"))?;
    let client = "etcdctl --endpoints=http://127.0.0.1:12379";
    eventually("the other etcd to take a write", 30, || world.lab.sh(N1, &format!("{client} {write}")))?;
    world.lab.sh(N1, &format!("{client} snapshot save /var/lib/foreign.db; systemctl stop foreign")).map(drop)
}

fn partial_files(world: &World, file: &ClusterFile) -> Result<()> {
    for (command, lacking) in [("restore all.tar.gz", &[N2, N3][..]), ("reset", &[N3]), ("recover", &[N3])] {
        world.write(&lacking.iter().fold(file.clone(), |file, &host| file.without(host)))?;
        let run = || world.quorate(&format!("{command} --confirm lab --output json")).finish();
        leaving_alone(world, &[N1, N2, N3], run)?.refused("members-left-out")?.names(lacking)?;
    }
    Ok(())
}
