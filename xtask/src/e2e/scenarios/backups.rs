//! Backups by hand and on a schedule, restores, and a database that has met its quota.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::production::{is_ciphertext, settles, stored};
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::lab::write_file;
use crate::prepare::{TEST_IMAGE, packages, seaweedfs};
use crate::process::{Background, Run, cmd, eventually};

const FOLDER: &str = "/var/backups/small";
const S3: &str = "http://198.18.1.1:8333";
const SECRET_KEY: &str = "planted/s3+secret";

pub fn backups(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES).set("etcd.quota", "32Mi").set("metrics.port", 9445);
    let kubectl = world.build(&file)?;
    kubectl.command("create secret generic kept --from-literal=word=plain-word").run()?;
    kubectl.command(&format!("create deployment web --image={TEST_IMAGE} -- /bin/busybox sleep inf")).run()?;
    let age = packages::unpack(&world.lab, "age")?.join("usr/bin");
    cmd!(age.join("age-keygen"), "--output", world.path("key")).run()?;
    let recipient = cmd!(age.join("age-keygen"), "-y", world.path("key")).text()?;
    world.quorate("backup plain.tar.gz").succeed()?;
    world.quorate(&format!("backup sealed.age --recipient {}", recipient.trim())).succeed()?;

    world.check("the real age opens it, and a throwaway etcd proves it and its own file", || {
        let (key, plain) = (world.path("key"), world.path("opened.tar.gz"));
        cmd!(age.join("age"), "--decrypt", "--identity", &key, "--output", &plain, world.path("sealed.age")).run()?;
        cmd!(age.join("age"), "--armor", "--recipient", recipient.trim(), "--output", world.path("theirs.age"), &plain)
            .run()?;
        let outcome = world.quorate("backup verify theirs.age --identity key --output json").succeed()?;
        let proof = outcome.json()?["proof"].take();
        world.figure(format!("verified in {:.1} s: {proof}", outcome.seconds));
        ensure!(proof["secret"] == "opened" && proof["secrets"] == 1 && proof["objects"].as_u64() > Some(200));
        world.lab.sh(N1, "! ls /var/lib/quorate | grep throwaway").map(drop)
    });
    world.check("a backup is private, and one that is cut or altered is refused", || refusals(world, &kubectl));
    world.check("a restore undoes what came later, and raises the revision", || {
        kubectl.command("create configmap later").run()?;
        let before = world.etcd(N1).status()?.header.revision;
        let outcome = world.quorate("restore plain.tar.gz --confirm lab").succeed()?;
        world.figure(format!("restored in place in {:.0} s", outcome.seconds));
        ensure!(!kubectl.list("configmaps")?.contains_key("later"), "the later ConfigMap is still there");
        ensure!(world.etcd(N1).status()?.header.revision > before + 1_000_000, "the revision has not leapt");
        world.lab.sh(N1, "test -f /var/lib/quorate/etcd-kept/*/member/snap/db").map(drop)
    });
    world.check("a plain snapshot is restored too", || {
        world.etcd(N1).etcdctl("snapshot save /var/lib/plain.db")?;
        kubectl.command("create configmap later-still").run()?;
        world
            .quorate(&format!("restore {} --confirm lab", world.lab.var_lib(N1).join("plain.db").display()))
            .succeed()?;
        ensure!(!kubectl.list("configmaps")?.contains_key("later-still"), "the later ConfigMap is still there");
        Ok(())
    });
    world.check("a schedule keeps two, and a full disk leaves them whole", || full_disk(world, &file));
    world.check("backups reach a bucket", || bucket(world, &file));
    world.check("a cluster at its quota is writable after defrag", || quota(world, &kubectl));

    world.say("the only host is destroyed, and a blank one takes the encrypted backup");
    world.lab.off(N1)?;
    world.write(&world.file().with(&[N2], ALL_ROLES))?;
    let outcome = world.quorate("restore sealed.age --identity key --confirm lab").succeed()?;
    world.figure(format!("restored on a blank host in {:.0} s", outcome.seconds));
    let kubectl = world.kubectl()?;
    kubectl.has_ready_nodes(&[N2])?;
    is_ciphertext(&stored(world, N2, "kept")?)?;
    ensure!(kubectl.get("secret kept")?["data"]["word"] == "cGxhaW4td29yZA==", "the Secret has changed");
    eventually("the Deployment to run on the new host", 120, || {
        let pods = kubectl.list("pods --selector=app=web --field-selector=spec.nodeName=n2,status.phase=Running")?;
        ensure!(!pods.is_empty(), "it has no pod there");
        Ok(())
    })?;
    settles(world)
}

fn refusals(world: &World, kubectl: &Kubectl) -> Result<()> {
    let whole = fs::read(world.path("plain.tar.gz"))?;
    ensure!(fs::metadata(world.path("plain.tar.gz"))?.permissions().mode() & 0o777 == 0o600, "others can read it");
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;
    let processes = || world.lab.sh(N1, "pgrep -x 'etcd|kube-apiserver|kubelet'");
    let before = processes()?;
    for bytes in [&whole[..whole.len() - 100], &altered] {
        write_file(&world.path("bad.tar.gz"), bytes)?;
        world.quorate("restore bad.tar.gz --confirm lab --output json").finish()?.refused("backup-damaged")?;
    }
    ensure!(processes()? == before, "something was restarted");
    kubectl.await_writable(5)
}

fn full_disk(world: &World, file: &ClusterFile) -> Result<()> {
    world.lab.sh(N1, &format!("mkdir -p {FOLDER}; mount -t tmpfs -o size=100m small {FOLDER}"))?;
    world.apply(&file.clone().set("backups", json!({"every": "10s", "keep": 2, "directory": FOLDER})))?;
    let names = || world.lab.sh(N1, &format!("ls {FOLDER}"));
    let first = names()?;
    eventually("the first backup to be dropped", 90, || {
        let now = names()?;
        ensure!(now.lines().count() == 2 && !now.contains(first.trim()), "there are {now}");
        Ok(())
    })?;
    world.lab.sh(N1, &format!("cat /dev/zero >{FOLDER}/filler || true"))?;
    let outcome = eventually("status to report the failure", 60, || {
        let outcome = world.quorate("status --output json").succeed()?;
        outcome.finding("warning", "backup-failing").map(|_| outcome)
    })?;
    ensure!(outcome.json()?["lastBackup"]["taken"].is_i64(), "status has no last backup");
    let whole =
        world.lab.sh(N1, &format!("cd {FOLDER}; rm filler; for one in *; do gzip -t $one && echo $one; done"))?;
    ensure!(whole.lines().count() == 2, "the whole ones are {whole}");
    let metrics = world.lab.operator().args(["curl", "-fsS", &format!("http://{}:9445/metrics", N1.lan())]).text()?;
    for sample in [
        "quorate_backup_period_seconds 10\n",
        "quorate_backend_ready{server=\"198.18.1.11:6443\"} 1\n",
        "apiserver.crt\"} ",
    ] {
        ensure!(metrics.contains(sample), "{sample} is not in {metrics}");
    }
    Ok(())
}

fn bucket(world: &World, file: &ClusterFile) -> Result<()> {
    let Some(weed) = seaweedfs(&world.lab)? else {
        world.skip("S3, since SeaweedFS comes with micromamba");
        return Ok(());
    };
    let identity =
        json!({"name": "lab", "credentials": [{"accessKey": "lab", "secretKey": SECRET_KEY}], "actions": ["Admin"]});
    write_file(&world.path("s3/identities.json"), json!({"identities": [identity]}).to_string())?;
    let mut server = cmd!(weed, "server", "-ip=198.18.1.1", "-s3", "-master.volumeSizeLimitMB=64", "-volume.max=20");
    server.arg(format!("-dir={}", world.path("s3").display()));
    server.arg(format!("-s3.config={}", world.path("s3/identities.json").display()));
    let _server = Background::start(world.lab.operator(), server)?;
    let curl = |method: &str, path: &str| {
        let mut curl = world.lab.operator();
        curl.args(["curl", "-fsS", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &format!("lab:{SECRET_KEY}")]);
        curl.args(["-X", method, &format!("{S3}/{path}")]).text()
    };
    eventually("the bucket to be made", 90, || curl("PUT", "backups"))?;

    let s3 = json!({"url": S3, "bucket": "backups", "prefix": "lab/", "accessKeyId": "lab", "secretKeyEnv": "S3_KEY"});
    world.write(&file.clone().set("backups", json!({"every": "10s", "keep": 2, "s3": s3})))?;
    world.quorate("apply --yes").env("S3_KEY", "wrong").finish()?.exited(1)?.mentions("403")?;
    let outcome = world.quorate("apply --yes --output json").env("S3_KEY", SECRET_KEY).succeed()?;
    ensure!(!outcome.printed().contains(SECRET_KEY), "the secret key was printed");
    world
        .quorate("backup fetch --out from-bucket")
        .env("S3_KEY", SECRET_KEY)
        .succeed()?
        .mentions("s3://backups/lab/")?;
    world.quorate("backup verify from-bucket").succeed()?;
    let keys = || {
        anyhow::Ok(
            curl("GET", "backups")?
                .split("<Key>")
                .skip(1)
                .filter_map(|rest| Some(rest.split_once('<')?.0.to_owned()))
                .collect::<Vec<_>>(),
        )
    };
    let first = keys()?;
    let first = first.first().context("the bucket is empty")?;
    eventually("the first backup to be dropped from the bucket", 90, || {
        let now: Vec<String> = keys()?;
        ensure!(now.len() == 2 && !now.contains(first), "it has {now:?}");
        Ok(())
    })?;
    world.apply(&file.clone().set("backups.enabled", false)).map(drop)
}

fn quota(world: &World, kubectl: &Kubectl) -> Result<()> {
    world.lab.sh(N1, "head -c 750000 /dev/urandom | base64 -w0 >/var/lib/blob")?;
    let refusal = (0..200).find_map(|_| world.etcd(N1).etcdctl("put filler </var/lib/blob").err());
    let refusal = format!("{:#}", refusal.context("etcd never filled up")?);
    ensure!(refusal.contains("database space exceeded"), "{refusal}");
    ensure!(kubectl.await_writable(1).is_err(), "the API still takes writes");
    let outcome = world.quorate("defrag --yes").succeed()?;
    world.figure(format!("defragmented in {:.0} s", outcome.seconds));
    kubectl.await_writable(30)
}
