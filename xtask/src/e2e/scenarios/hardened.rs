//! The defaults of a new cluster: they pass an audit, and carry it through neglect and a leak.

use crate::lab::Host;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::endpoint::has_no_steps;
use super::{N1, N2, N3};
use crate::cluster_file::ALL_ROLES;
use crate::e2e::load::Load;
use crate::e2e::writer::Writer;
use crate::e2e::{Kubeadm, World, pods};
use crate::process::{Run, cmd, eventually};

/// It fails the two about etcd's manifest for want of one.
const LEFT: [&str; 4] = ["1.1.12", "1.1.7", "1.1.8", "1.2.30"];

/// On kubeadm's cluster it finds no files for the first, and takes an empty address, which means loopback, for another.
const MISJUDGED: [(&str, &str); 2] = [("1.1.10", "WARN"), ("4.3.1", "FAIL")];

/// Gives the items that kube-bench fails on the host, having seen that `quorate audit` agrees with it.
fn beside_kube_bench(world: &World, upstream: &Path, host: Host) -> Result<Vec<String>> {
    cmd!("cp", "--recursive", upstream.join("kube-bench"), world.lab.var_lib(host)).run()?;
    let run = "cd /var/lib/kube-bench; ./kube-bench run --config-dir=cfg --benchmark=cis-1.12 --targets=master,etcd,controlplane,node --json";
    let theirs: Value = serde_json::from_str(&world.lab.sh(host, run)?)?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let results = items(&theirs["Controls"])
        .into_iter()
        .flat_map(|part| items(&part["tests"]))
        .flat_map(|group| items(&group["results"]));
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let results = BTreeMap::from_iter(results.map(|own| (text(&own["test_number"]), text(&own["status"]))));
    let ours = items(&world.quorate(&format!("audit {host}:22 --output json")).finish()?.json()?["items"]);
    let mut differing = Vec::new();
    for (item, status) in &results {
        let own = ours
            .iter()
            .find(|own| own["item"] == **item && own["host"] == host.name())
            .with_context(|| format!("{item} is missing"))?;
        if own["result"] != "not-applicable"
            && !MISJUDGED.contains(&(item, status))
            && (own["result"] == "pass") != (status == "PASS")
        {
            differing.push(format!("{item} is {status}, and {}", own["evidence"]));
        }
    }
    let failed = Vec::from_iter(results.iter().filter(|(_, status)| *status == "FAIL").map(|(item, _)| item.clone()));
    world.figure(format!("kube-bench on {host}: {}, failing {}", theirs["Totals"], failed.join(" ")));
    ensure!(differing.is_empty(), "{differing:#?}");
    Ok(failed)
}

pub fn audited(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES);
    let kubectl = world.build(&file)?;
    world.check("a default cluster passes the audit", || world.quorate("audit").succeed()?.mentions("on purpose"));
    let privileged =
        |name: &str| kubectl.command(&format!("run {name} --image=none --privileged --dry-run=server")).output();
    world.check("Pod Security warns, and one setting enforces it", || {
        eventually("a pod to be admitted", 30, || {
            privileged("one")?.status.success().then_some(()).context("refused")
        })?;
        ensure!(
            String::from_utf8_lossy(&privileged("one")?.stderr).contains("would violate PodSecurity"),
            "there is no warning"
        );
        world.apply(&file.clone().set("security.podSecurity", "enforce"))?;
        ensure!(String::from_utf8_lossy(&privileged("two")?.stderr).contains("violates PodSecurity"), "it is admitted");
        world.quorate("doctor --active").succeed().map(drop)
    });
    world.check("pods do not get all of the host, and the audit log has no Secret's text", || {
        let status = kubectl.get("node n1")?["status"].take();
        ensure!(status["allocatable"]["cpu"] != status["capacity"]["cpu"], "{status}");
        kubectl.command("create secret generic audited --from-literal=word=plain-word").run()?;
        world
            .lab
            .sh(N1, "cd /var/log/kubernetes/audit; grep -q audited audit.log && ! grep -q cGxhaW4td29yZA audit.log")
            .map(drop)
    });
    let upstream = world.upstream();
    if let Some(upstream) = &upstream {
        world.check("kube-bench fails only what the docs list", || {
            let failed = beside_kube_bench(world, upstream, N1)?;
            ensure!(failed == LEFT, "it fails {failed:?}");
            Ok(())
        });
    }

    world.say("the same host gets a cluster from kubeadm");
    world.lab.wipe(N1)?;
    let kubeadm = Kubeadm::new(world);
    kubeadm.build(&[N1], &[])?;
    if let Some(upstream) = &upstream {
        world.check("`quorate audit` agrees with kube-bench there too", || {
            beside_kube_bench(world, upstream, N1).map(drop)
        });
    }
    let file = super::adopt::adopt(world, &kubeadm, N1, &[N1])?.0;
    world.quorate("audit").finish()?.exited(3)?.mentions("--profiling is not set")?;
    world.quorate("plan").succeed()?.mentions("`security.hardened: true` would add")?;
    let file = file.set("security.hardened", true);
    world.apply(&file)?;
    world.check("one setting brings it up to date", || {
        let items = world.quorate("audit --output json").finish()?.json()?["items"].take();
        let failing =
            items.as_array().into_iter().flatten().filter(|own| own["result"] == "fail" && own["left"].is_null());
        let failing = Vec::from_iter(failing.filter_map(|own| own["item"].as_str()));
        // The kubelet's unit stays its package's.
        ensure!(failing == ["4.1.1"], "it fails {failing:?}");
        has_no_steps(world, &file)
    });
    Ok(())
}

pub fn all_keys(world: &mut World) -> Result<()> {
    let kubectl = world.build(&world.file().with(&[N1, N2, N3], ALL_ROLES))?;
    let mut bare = pods::object("bare", N2);
    bare["spec"]["automountServiceAccountToken"] = json!(true);
    let metadata = json!({"name": "lasting", "annotations": {"kubernetes.io/service-account.name": "default"}});
    pods::apply(
        &kubectl,
        &[
            bare,
            json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token", "metadata": metadata}),
        ],
    )?;
    kubectl.command("wait pod/bare --for=condition=Ready --timeout=60s").run()?;
    let token = |kubectl: &crate::e2e::Kubectl| {
        kubectl.command("exec bare -- /bin/busybox cat /var/run/secrets/kubernetes.io/serviceaccount/token").text()
    };
    let status = |login: &str| {
        world
            .lab
            .sh(N1, &format!("curl -sk -o /dev/null -w '%{{http_code}}' {login} https://127.0.0.1:6443/api || true"))
    };
    let keys = || {
        world.lab.sh(N2, "cd /etc; sha256sum kubernetes/pki/*.key kubernetes/pki/etcd/*.key kubernetes/pki/quorate-enc* quorate/*.key /var/lib/kubelet/pki/*.key")
    };
    let (old_token, old_keys) = (format!("-H 'Authorization: Bearer {}'", token(&kubectl)?), keys()?);
    for (name, field) in [("old.crt", "client-certificate-data"), ("old.key", "client-key-data")] {
        std::fs::write(world.lab.var_lib(N1).join(name), kubectl.pem(&format!("/users/0/user/{field}"))?)?;
    }
    let old_logins = [old_token.as_str(), "--cert /var/lib/old.crt --key /var/lib/old.key"];
    ensure!(
        old_logins.iter().all(|login| status(login).is_ok_and(|code| code == "200")),
        "they do not work to begin with"
    );

    let (address, began) = (N1.lan().to_string(), Instant::now());
    for named in ["Pod default/bare", "Secret default/lasting", "The old keys are gone"] {
        // Its clients take up new kubeconfigs between the phases, as people do.
        let load = Load::prepare(world, &world.kubectl()?, &address, 2)?;
        let (outcome, tallies) = load.during(|| world.quorate("certs rotate-keys --with-ca --yes").succeed())?;
        world
            .check("no request through a balancer fails", || tallies.no_balancer_failed().and(outcome.mentions(named)));
    }
    world.figure(format!("all keys replaced in {} s", began.elapsed().as_secs()));
    let kubectl = world.kubectl()?;
    world.check("the old token and certificate are refused, and the new tokens work", || {
        for login in old_logins {
            ensure!(["401", "000"].contains(&status(login)?.as_str()), "{login:.30} still works");
        }
        let lasting = kubectl.command("get secret lasting -o go-template={{.data.token|base64decode}}").text()?;
        [token(&kubectl)?, lasting].iter().try_for_each(|token| {
            ensure!(status(&format!("-H 'Authorization: Bearer {token}'"))? == "200", "a new token is refused");
            Ok(())
        })
    });
    world.check("no key is what it was, and every Secret is under the new one", || {
        let kept = Vec::from_iter(keys()?.lines().filter(|line| old_keys.contains(line)).map(str::to_owned));
        ensure!(kept.is_empty(), "{kept:?}");
        ensure!(kubectl.list("secrets")?.len() > 10, "the Secrets are gone");
        world.quorate("backup new.tar.gz").succeed()?;
        world.quorate("backup verify new.tar.gz").succeed()?.mentions("Its key opens them")
    });
    has_no_steps(world, &world.file().with(&[N1, N2, N3], ALL_ROLES))
}

pub fn neglect(world: &mut World) -> Result<()> {
    const SMALL: &str = "/var/backups/quorate";
    // The lab's own etcd is too old to be defragmented unattended.
    let Some(upstream) = world.upstream() else { return Ok(()) };
    let artifacts = crate::prepare::overlay::with_programs(&world.lab, &[upstream.join("etcd-3.6.14")])?;
    let file = world
        .file()
        .with(&[N1, N2], ALL_ROLES)
        .with(&[N3], &["etcd"])
        .set("artifacts.directory", json!(artifacts))
        .set("etcd.version", "3.6.14")
        .set("etcd.quota", "48Mi")
        .set("certificates.lifetime", "150s");
    // The lab's disk is fuller than this, so the kubelet collects every image that it may.
    let collecting =
        json!({"imageGCHighThresholdPercent": 1, "imageGCLowThresholdPercent": 0, "imageMinimumGCAge": "1s"});
    let file = file
        .set("kubelet.config", collecting)
        .set("backups", json!({"every": "20s"}))
        // A renewal would restart the kubelet before its first collection, which comes after five minutes.
        .set("security.kubeletCertificates", false)
        .set("apiServer.args.etcd-compaction-interval", "10s");
    world.lab.sh(N1, &format!("mkdir -p {SMALL}; mount -t tmpfs -o size=100m small {SMALL}"))?;
    world.build(&file)?;
    let images = || world.lab.sh(N2, "ctr -n k8s.io images ls -q | grep -v ^sha256");
    let imported = images()?;
    let journal = |host: Host, words: &str| {
        world
            .lab
            .sh(host, &format!("journalctl -u quorate | grep -c '{words}' || true"))
            .map(|count| count.trim().parse().unwrap_or(0))
    };
    let writer = Writer::etcd(world, N1)?;
    world.lab.sh(N1, "head -c 700000 /dev/urandom >/run/blob; yes | head -c 700000 >/run/blank")?;
    world.say("nothing but the workload from here on");
    for _ in 0..40 {
        world.etcd(N1).etcdctl("put filler </run/blank")?;
    }
    for number in 0..6 {
        world.etcd(N1).etcdctl(&format!("put kept/{number} </run/blob"))?;
    }
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(480)
        && (journal(N3, "renewed")? < 3 || began.elapsed() < Duration::from_secs(320))
    {
        std::thread::sleep(Duration::from_secs(5));
    }
    for host in [N1, N2, N3] {
        let (renewals, defragmented) = (journal(host, "renewed")?, journal(host, "defragmented")?);
        world.figure(format!("{host}: {renewals} renewals, defragmented {defragmented} times"));
        world.check("it has renewed and defragmented by itself", || {
            (renewals >= 3 && defragmented >= 1).then_some(()).context("it has not")
        });
    }
    world.check("the kubelet has tried to collect images, and all are there", || {
        world.lab.sh(N2, "journalctl -u kubelet | grep -q 'over the high threshold'")?;
        ensure!(images()? == imported, "it had {imported}");
        Ok(())
    });
    world.check("backups go on, on a disk that is too small for them, and are proved", || {
        let (taken, kept) = (journal(N1, "saved")?, world.lab.sh(N1, &format!("ls {SMALL}"))?.lines().count());
        world.figure(format!("{taken} backups taken, {kept} kept"));
        ensure!(kept >= 2 && kept < taken, "the disk was never short");
        let outcome = world.quorate("status").succeed()?;
        ensure!(!outcome.printed().contains("backup-failing"), "{outcome}");
        outcome.mentions("One was verified").and(outcome.mentions("none leaves the hosts"))
    });
    writer.verify(world, N3)?;
    world.kubectl()?.has_ready_nodes(&[N1, N2])
}
