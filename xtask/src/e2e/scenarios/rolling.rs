//! Changes that roll through three control planes while clients use them.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::production::{is_ciphertext, settles, stored};
use super::{N1, N2, N3};
use crate::cluster_file::ALL_ROLES;
use crate::e2e::world::World;
use crate::lab::{Host, write_file};
use crate::process::Run;

const HOSTS: [Host; 3] = [N1, N2, N3];
const VIRTUAL_IP: &str = "198.18.1.100";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";

pub fn rolling(world: &mut World) -> Result<()> {
    let file = world.file().with(&HOSTS, ALL_ROLES).set("endpoint.virtualIp.address", VIRTUAL_IP);
    let file = file.set("security.encryptSecrets", false);
    let kubectl = world.build(&file)?;
    kubectl.command("create secret generic early --from-literal=word=plain-word").run()?;
    ensure!(stored(world, N1, "early")?.contains("plain-word"), "the Secret is encrypted already");
    let parts = [
        ("ca", "/clusters/0/cluster/certificate-authority-data"),
        ("crt", "/users/0/user/client-certificate-data"),
        ("key", "/users/0/user/client-key-data"),
    ];
    for (name, pointer) in parts {
        let (name, pem) = (format!("client.{name}"), kubectl.pem(pointer)?);
        [world.path(&name), world.lab.var_lib(N1).join(&name), world.lab.var_lib(N2).join(&name)]
            .iter()
            .try_for_each(|path| write_file(path, &pem))?;
    }

    let changed =
        file.set("apiServer.args.event-ttl", "2h").set("security.encryptSecrets", true).set("etcd.quota", "3Gi");
    world.check("a change of encryption is not narrowed to one server", || {
        world.write(&changed)?;
        world.quorate("apply --yes --limit n2 --output json").finish()?.refused("limit-too-narrow").map(drop)
    });
    world.say("a flag, etcd's quota and encryption roll out, then a bad flag is tried");
    under_load(world, || {
        let outcome = world.apply(&changed)?;
        world.figure(format!("rolled in {:.0} s", outcome.seconds));
        world.write(&changed.clone().set("apiServer.args.no-such-flag", "1"))?;
        let others = || [N2, N3].map(|host| world.lab.sh(host, "pgrep -x kube-apiserver").ok());
        let before = others();
        let outcome = world.quorate("apply --yes").finish()?.exited(1)?;
        world.figure(format!("bad flag reverted in {:.0} s", outcome.seconds));
        for words in ["kube-apiserver keeps exiting on n1", "unknown flag: --no-such-flag", "runs with its old"] {
            outcome.mentions(words)?;
        }
        ensure!(others() == before, "another server was restarted");
        Ok(())
    })?;

    world.check("every Secret is ciphertext, and readable through every server", || {
        is_ciphertext(&stored(world, N2, "early")?)?;
        let all = world.etcd(N3).etcdctl("get /registry/secrets/ --prefix --print-value-only")?;
        ensure!(!all.contains("plain-word"), "a Secret is still plain");
        for host in HOSTS {
            world.lab.sh(host, "pgrep -af '^kube-apiserver' | grep -- --event-ttl=2h | grep -qv no-such-flag")?;
            let secrets = kubectl.via(host).list("secrets")?;
            let is_intact = |secret: &Value| secret["data"]["word"] == "cGxhaW4td29yZA==";
            ensure!(secrets.len() > 1 && secrets.values().all(is_intact), "{host} gives other Secrets");
            ensure!(all.matches("k8s:enc:secretbox:v1:").count() >= secrets.len(), "etcd has too few");
        }
        Ok(())
    });
    world.check("--limit changes one host, and records nothing", || {
        world.write(&changed)?;
        settles(world)?;
        world.write(&changed.clone().set("scheduler.args.v", "1"))?;
        world.quorate("apply --yes --limit n2 --output json").succeed()?.finding("warning", "limited")?;
        let has_flag = HOSTS.map(|host| world.lab.sh(host, "pgrep -af '^kube-scheduler' | grep -q -- --v=1").is_ok());
        ensure!(has_flag == [false, true, false], "the schedulers with the flag are {has_flag:?}");
        world.write(&changed)?;
        let steps = world.quorate("plan --output json").succeed()?.json()?["steps"].take();
        ensure!(
            steps.as_array().is_some_and(|steps| steps.len() == 1 && steps[0]["host"] == "n2"),
            "the plan is {steps}"
        );
        Ok(())
    });
    Ok(())
}

/// Runs `work` while Secrets are written and read through local balancers, and the virtual IP is asked.
fn under_load(world: &World, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (lab, stop) = (&world.lab, AtomicBool::new(false));
    let secret = json!({"metadata": {"generateName": "load-"}, "stringData": {"word": "plain-word"}}).to_string();
    let (local, outside) =
        (format!("https://127.0.0.1:6445{SECRETS}"), format!("https://{VIRTUAL_IP}:6443{SECRETS}/early"));
    let folder = world.path("").display().to_string();
    let (worked, answers) = std::thread::scope(|scope| {
        let clients = [
            scope.spawn(|| {
                ask(|| lab.exec(N1), "/var/lib", &local, &["--rate", "2/s", "-m", "20", "--json", &secret], &stop)
            }),
            scope.spawn(|| ask(|| lab.exec(N2), "/var/lib", &local, &["--rate", "2/s", "-m", "20"], &stop)),
            scope.spawn(|| ask(|| lab.operator(), &folder, &outside, &["--rate", "10/s", "-m", "0.7"], &stop)),
        ];
        let worked = work();
        stop.store(true, Ordering::Relaxed);
        (worked, clients.map(|client| client.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
    });
    for (answers, way) in answers.into_iter().zip(["n1's balancer", "n2's balancer", "the virtual IP"]) {
        let (good, bad): (Vec<_>, Vec<_>) = answers?.into_iter().partition(|(_, line)| line.starts_with("20"));
        let gaps = good.windows(2).map(|pair| (pair[1].0 - pair[0].0, pair[1].0));
        let (gap, at) = gaps.max().with_context(|| format!("nothing got through {way}"))?;
        let (total, gap) = (good.len() + bad.len(), gap.as_secs_f64());
        world.figure(format!("{way}: {} of {total} failed, longest gap {gap:.1} s (at {} s)", bad.len(), at.as_secs()));
        if way.ends_with("balancer") {
            world.check(&format!("no request through {way} fails"), || {
                ensure!(bad.is_empty(), "these did: {:?}", &bad[..bad.len().min(12)]);
                Ok(())
            });
        }
    }
    worked
}

/// Keeps one connection for fifty requests, as long as it lasts, and repeats none that fails. Gives each one's end.
fn ask(
    place: impl Fn() -> Command,
    folder: &str,
    url: &str,
    options: &[&str],
    stop: &AtomicBool,
) -> Result<Vec<(Duration, String)>> {
    let (start, mut answers) = (Instant::now(), Vec::new());
    while !stop.load(Ordering::Relaxed) {
        let mut curl = place();
        curl.args(["curl", "--silent", "--write-out", "%{stderr}%{http_code} %{errormsg}\n"]).args(options);
        for (option, name) in [("--cacert", "ca"), ("--cert", "crt"), ("--key", "key")] {
            curl.args([option, &format!("{folder}/client.{name}")]);
        }
        let mut curl = curl.arg(format!("{url}?n=[1-50]")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        for line in BufReader::new(curl.stderr.take().context("no standard error")?).lines() {
            let line = line?;
            answers.push((start.elapsed(), line));
        }
        curl.wait()?;
    }
    Ok(answers)
}
