//! `doctor`, `status` and `logs` on Quorate's own cluster: silent while it is well, and right about each fault.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::{Direction, Host};
use crate::process::{Run, cmd, eventually};

/// No file lists this, so the cluster has to be found from the host.
pub const BY_HOST: &str = "doctor root@n1";
const SCHEDULER: &str = "/etc/kubernetes/manifests/kube-scheduler.yaml";
const PLANTED: [&str; 4] = ["planted-in-etcd-env", "planted-in-pod-env", "planted-in-url", "abcdef.0123456789abcdef"];

pub fn own_cluster(world: &mut World) -> Result<()> {
    let one = (world.file().with(&[N1], ALL_ROLES))
        // etcd logs each of its variables, with the value.
        .set("etcd.env.ETCD_EXPERIMENTAL_DISTRIBUTED_TRACING_SERVICE_NAME", PLANTED[0])
        .set("scheduler.env.NOTE", PLANTED[1]);
    world.build(&one)?;
    world.check("one control plane gives no finding", || is_well(world, "doctor", 1, &[]));
    world.check("the pod network of one node works", || is_well(world, "doctor --active", 1, &[]));
    world.check("apply names the cause of a crash loop", || bad_flag(world, &one));

    world.say("growing to three");
    world.apply(&one.with(&[N2, N3], ALL_ROLES))?;
    for command in ["doctor", BY_HOST] {
        world.check(&format!("three control planes give `{command}` no finding"), || is_well(world, command, 3, &[]));
    }
    world.check("status fits a screen", || status(world));
    world.check("the pod network works, and a node that is cut off is named", || pod_network(world));
    world.check("no output holds a secret", || secrets(world));
    world.check("logs are followed across restarts", || follow(world));
    world.check("an expired certificate inside a kubeconfig is named", || expired(world));
    world.check("a crash loop is named with its cause", || crash_loop(world));
    world.check("a leftover learner is named", || learner(world));
    world.check("a blocked path is named, and drawn", || blocked(world));
    world.lab.off(N3)?;
    world.check("a host that is down is the one cause", || {
        for command in ["doctor", BY_HOST] {
            world.figure(format!("`{command}` with a host down in {:.1} s", host_down(world, command, N3)?));
        }
        Ok(())
    });
    Ok(())
}

pub fn codes(outcome: &Outcome) -> Result<Vec<String>> {
    let findings = outcome.json()?["findings"].as_array().cloned().unwrap_or_default();
    // The hosts share this machine's disk, which other work can slow down.
    let codes = findings.iter().filter_map(|finding| finding["code"].as_str()).filter(|code| *code != "disk-slow");
    Ok(codes.map(str::to_owned).collect())
}

pub fn is_well(world: &World, command: &str, hosts: usize, warnings: &[&str]) -> Result<()> {
    let outcome = world.quorate(&format!("{command} --output json")).succeed()?;
    let document = outcome.json()?;
    ensure!(codes(&outcome)? == warnings, "wanted only {warnings:?} from {outcome}");
    ensure!(document["hosts"].as_array().map(Vec::len) == Some(hosts), "wanted {hosts} hosts in {outcome}");
    ensure!(document["etcd"]["healthy"] == hosts, "wanted {hosts} healthy members in {outcome}");
    let tested = document["active"]["nodes"].as_array().map(Vec::len);
    ensure!(!command.contains("--active") || tested == Some(hosts), "wanted {hosts} tested nodes in {outcome}");
    world.figure(format!("`{command}` on {hosts} in {:.1} s", outcome.seconds));
    Ok(())
}

/// The first finding has this code and host, and every other error is a symptom.
pub fn has_one_cause(outcome: &Outcome, code: &str, host: Host) -> Result<Value> {
    let findings = outcome.json()?["findings"].as_array().cloned().unwrap_or_default();
    let (first, rest) = findings.split_first().with_context(|| format!("no finding in {outcome}"))?;
    ensure!(
        outcome.code == Some(3) && first["code"] == code && first["hosts"][0] == host.name(),
        "wanted {code} on {host} first in {outcome}"
    );
    let is_cause = |finding: &Value| finding["severity"] == "error" && finding["followsFrom"] != code;
    ensure!(!rest.iter().any(is_cause), "wanted no other cause in {outcome}");
    Ok(first.clone())
}

pub fn examine(world: &World, command: &str) -> Result<Outcome> {
    world.quorate(&format!("{command} --output json")).finish()
}

/// Gives the seconds that the diagnosis took.
pub fn host_down(world: &World, command: &str, host: Host) -> Result<f64> {
    let outcome = examine(world, command)?;
    has_one_cause(&outcome, "host-unreachable", host)?;
    outcome.finding("error", "voter-down")?.names(&[host])?;
    Ok(outcome.seconds)
}

fn bad_flag(world: &World, file: &ClusterFile) -> Result<()> {
    world.write(&file.clone().set("scheduler.args.no-such-flag", "1"))?;
    let mut run = world.quorate("apply --yes --waive setting-rejected").start()?;
    run.until("start", "restart-pod")?;
    let began = std::time::Instant::now();
    run.until("undo", "restart-pod")?;
    world.figure(format!("a bad flag fails its step after {:.0} s", began.elapsed().as_secs_f64()));
    let outcome = run.finish()?.exited(1)?;
    world.write(file)?;
    ["[flag-rejected]", "unknown flag: --no-such-flag", "runs with its old"]
        .iter()
        .try_for_each(|words| outcome.mentions(words))
}

fn status(world: &World) -> Result<()> {
    let screen = world.quorate("status").env("NO_COLOR", "1").on_screen()?.exited(0)?;
    let is_small = screen.stdout.lines().count() <= 24 && screen.stdout.lines().all(|line| line.len() <= 80);
    ensure!(is_small, "it does not fit: {screen}");
    ["3 of 3 hosts ready", "survives 1 failure", "Next certificate to expire, in 36"]
        .iter()
        .try_for_each(|words| screen.mentions(words))?;
    let document = world.quorate("status --output json").succeed()?.json()?;
    ensure!(
        document["etcd"]["members"][2]["lag"].is_u64() && document["etcd"]["writable"] == true,
        "it says {document}"
    );

    let (kubectl, watch) = (world.kubectl()?, world.quorate("status --watch").start()?);
    sleep(Duration::from_secs(4));
    kubectl.command("cordon n2").run()?;
    sleep(Duration::from_secs(10));
    watch.ctrl_c()?;
    let (watched, warned) = (watch.finish(), examine(world, "doctor"));
    kubectl.command("uncordon n2").run()?;
    watched?.exited(0)?.mentions("Ready, cordoned")?;
    warned?.exited(0)?.finding("warning", "node-cordoned")?.names(&[N2])
}

fn pod_network(world: &World) -> Result<()> {
    is_well(world, "doctor --active", 3, &[])?;
    has_one_cause(&with_pod_filter(world, N3, "drop")?, "pod-network-broken", N3).map(drop)
}

/// Runs the active test while `host` applies `rule` to the packets of other nodes' pods.
pub fn with_pod_filter(world: &World, host: Host, rule: &str) -> Result<Outcome> {
    let chain = format!("type filter hook forward priority 0; iifname eth0 ip saddr 10.244.0.0/16 {rule};");
    world.lab.sh(host, &format!("nft 'table inet firewall {{ chain forward {{ {chain} }}; }}'"))?;
    let outcome = examine(world, "doctor --active");
    world.lab.heal(host).and(outcome)
}

/// Writes a bundle, keeps it with the transcripts, and gives all its text.
pub fn bundle(world: &World, command: &str, name: &str) -> Result<String> {
    let outcome = world.quorate(&format!("{command} --bundle runs/{name}.tar.gz")).finish()?;
    let path = world.path(format!("runs/{name}.tar.gz"));
    ensure!(cmd!("stat", "--format=%a", &path).text()?.trim() == "600", "others can read the bundle");
    Ok(outcome.printed() + &cmd!("tar", "-xzOf", &path).text()?)
}

/// Fails if `text` has a line of any of the host's private keys, or a part of a key in a kubeconfig.
pub fn has_no_key(world: &World, host: Host, text: &str) -> Result<()> {
    let script = "cat $(find /etc/kubernetes /etc/ssl/etcd -name '*.key' -o -name '*-key.pem') | grep -v -e ----- | awk 'length > 30'
                  sed -n 's/.*client-key-data: //p' /etc/kubernetes/*.conf | cut -c 200-260";
    let keys = world.lab.sh(host, script)?;
    ensure!(keys.lines().count() > 100, "only {} lines of keys were found to look for", keys.lines().count());
    ensure!(!keys.lines().any(|line| text.contains(line)), "a key of {host} is in the output");
    Ok(())
}

fn secrets(world: &World) -> Result<()> {
    let [in_etcd, in_pod, in_url, token] = PLANTED;
    let script = format!(
        "log=$(ls -t /var/log/pods/*kube-scheduler*/*/*.log | head -1)
         (echo marker {in_pod} https://me:{in_url}@proxy {token}; grep key-data /etc/kubernetes/admin.conf
          cat /etc/kubernetes/pki/ca.key) | sed \"s/^/$(date -u +%FT%TZ) stderr F /\" >>$log
         journalctl --unit=etcd | grep -q {in_etcd}"
    );
    world.lab.sh(N1, &script)?;
    let mut all = bundle(world, "doctor", "healthy")? + &bundle(world, BY_HOST, "by-host")?;
    for command in ["logs n1 scheduler", "logs root@n1 etcd -n 5000", "status --output json"] {
        all += &world.quorate(command).succeed()?.printed();
    }
    ensure!(
        all.matches("marker <hidden>").count() >= 3 && all.contains("--etcd-servers="),
        "logs or manifests are missing"
    );
    ensure!(!PLANTED.iter().any(|secret| all.contains(secret)), "a planted secret is in the output");
    [N1, N2].into_iter().try_for_each(|host| has_no_key(world, host, &all))
}

fn follow(world: &World) -> Result<()> {
    let follow = |component| world.quorate(&format!("logs n2 {component} --follow -n 0")).start();
    let followed =
        [(follow("scheduler")?, "Starting Kubernetes Scheduler"), (follow("quorate")?, "Started quorate.service")];
    sleep(Duration::from_secs(4));
    world.lab.sh(N2, "touch /root/before; systemctl restart quorate; kill $(pidof kube-scheduler)")?;
    let has_started = "log=$(ls -v /var/log/pods/*kube-scheduler*/*/*.log | tail -1)
        test $(stat -c %W $log) -ge $(stat -c %Y /root/before); grep -q 'Starting Kubernetes Scheduler' $log";
    eventually("the scheduler to start again", 60, || world.lab.sh(N2, has_started))?;
    sleep(Duration::from_secs(3));
    for (run, words) in followed {
        run.ctrl_c()?;
        let outcome = run.finish()?.exited(0)?;
        ensure!(outcome.stdout.matches(words).count() == 1, "wanted `{words}` once from {outcome}");
    }
    Ok(())
}

fn expired(world: &World) -> Result<()> {
    let script = "cd /etc/kubernetes; cp scheduler.conf /root/kept
        openssl req -new -newkey rsa:2048 -nodes -keyout /root/key -subj /CN=system:kube-scheduler |
            openssl x509 -req -CA pki/ca.crt -CAkey pki/ca.key -set_serial 7 -days -1 -out /root/crt
        kubectl --kubeconfig scheduler.conf config set-credentials system:kube-scheduler \
            --client-certificate /root/crt --client-key /root/key --embed-certs";
    world.lab.sh(N2, script)?;
    let outcome = examine(world, "doctor");
    world.lab.sh(N2, "cp /root/kept /etc/kubernetes/scheduler.conf")?;
    let finding = has_one_cause(&outcome?, "certificate-expired", N2)?;
    ensure!(finding["message"].to_string().contains("scheduler.conf"), "it says {finding}");
    Ok(())
}

fn crash_loop(world: &World) -> Result<()> {
    world.lab.sh(N3, &format!("cp {SCHEDULER} /root/kept; sed s/--leader-elect=/--no-such-flag=/ /root/kept >/root/bad; mv /root/bad {SCHEDULER}"))?;
    let found =
        eventually("the crash loop to be named", 60, || has_one_cause(&examine(world, "doctor")?, "flag-rejected", N3));
    world.lab.sh(N3, &format!("mv /root/kept {SCHEDULER}"))?;
    ensure!(found?["details"].to_string().contains("--no-such-flag"), "the log's line is missing");
    eventually("the finding to go with its cause", 60, || examine(world, "doctor")?.exited(0)).map(drop)
}

fn learner(world: &World) -> Result<()> {
    let etcd = world.etcd(N1);
    etcd.add_ghost(Host(9), true)?;
    let outcome = examine(world, "doctor");
    let id = etcd.members()?.iter().find(|member| member.is_learner).context("the learner is gone")?.id;
    etcd.etcdctl(&format!("member remove {id:x}"))?;
    let finding = outcome?.finding("warning", "learner-leftover")?;
    ensure!(finding.text.contains(&format!("quorate remove {id:x}")), "it says {}", finding.text);
    Ok(())
}

fn blocked(world: &World) -> Result<()> {
    world.lab.block_port(N3, 10250, Direction::In)?;
    let screens = ["doctor", "status", "check"].map(|command| world.quorate(command).finish());
    let outcome = examine(world, "doctor");
    world.lab.heal(N3)?;
    has_one_cause(&outcome?, "port-blocked", N3)?;
    for screen in screens {
        let screen = screen?;
        let mut rows = screen.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        ensure!(rows.any(|row| row == ["n1", "-", "ok", "10250"]), "no matrix in {screen}");
    }
    Ok(())
}
