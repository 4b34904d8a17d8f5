//! etcd in the static pods of the real kubeadm.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{N1, N2, recover, two_planes};
use crate::e2e::etcd::Etcd;
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::kubectl::Kubectl;
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::prepare::{OLD_ETCD_TAG, old_etcd_image};
use crate::process::{Run, eventually};

const ETCD_KEY: &str = "/etc/kubernetes/pki/etcd/ca.key";
const MISSING_FILE: &str = "/etc/deleted.conf";

/// A second control plane's member was added as a voter, and its kubelet cannot start a pod. The CAs are the
/// operator's own. Afterwards the join is made properly, and the two are cut apart and rescued again.
pub fn first_incident(world: &mut World) -> Result<()> {
    let kubeadm = on_second_network(world)?;
    kubeadm.own_authority("etcd/ca", "/DC=org/DC=example/O=Société/CN=etcd", true)?;
    kubeadm.own_authority("front-proxy-ca", "/OU=one/OU=two/emailAddress=ops@example.org", false)?;
    kubeadm.own_authority("ca", "/O=Acme+OU=Ops/CN=Kubernetes", true)?;
    // The controller manager takes no chain.
    world.lab.sh(N1, "cd /etc/kubernetes/pki; openssl x509 -in ca.crt -out own; mv own ca.crt")?;
    let kubectl = kubeadm.init()?;
    kubectl.command("create configmap precious").run()?;
    let before = configuration(world)?;

    world.say("n2's join leaves a voter that never starts");
    begin_join(&kubeadm)?;
    // This kubeadm would add a learner.
    let manifest = world.lab.sh(N1, "cat /etc/kubernetes/manifests/etcd.yaml")?;
    let manifest = manifest.replace(&N1.back(), &N2.back()).replace("=n1", "=n2");
    kubeadm.put(N2, "/etc/kubernetes/manifests/etcd.yaml", &manifest)?;
    add_voter(world)?;
    world.say("the API server crashes until the kubelet holds it back");
    for _ in 0..3 {
        eventually("the API server to run", 90, || kill_container(world, "kube-apiserver"))?;
    }
    let outcome = diagnose_and_rescue(world, &kubectl, &before)?;

    world.say("n2 is half installed, and the command in the message cleans it");
    let finding = outcome.finding("warning", "half-installed")?;
    ensure!(finding.hosts == ["n2"], "{}", finding.text);
    world.lab.sh(N2, finding.text.split('`').nth(1).context("there is no command")?)?;
    world.lab.sh(N2, &format!("test -z \"$(find /etc/kubernetes -type f)\"; cp /etc/resolv.conf {MISSING_FILE}"))?;

    join_without_key(world, &kubeadm, &kubectl)?;
    cut_apart(world, &kubeadm, &kubectl)
}

/// The same incident as this kubeadm brings it about by itself.
pub fn old(world: &mut World) -> Result<()> {
    let cluster = json!({"etcd": {"local": {"imageTag": OLD_ETCD_TAG}}});
    let kubeadm = Kubeadm { cluster, ..on_second_network(world)? };
    kubeadm.import_image(N1, &old_etcd_image(&world.lab)?)?;
    let kubectl = kubeadm.init()?;
    kubectl.command("create configmap precious").run()?;
    ensure!(world.etcd(N1).etcdctl("endpoint status")?.contains(" 3.4."), "it is not etcd 3.4");
    let before = configuration(world)?;

    world.say("kubeadm adds n2 as a voter, which never starts");
    begin_join(&kubeadm)?;
    let join = format!("kubeadm join phase control-plane-join etcd --config {}", kubeadm.config_path);
    world.lab.sh(N2, &format!("systemd-run --unit=join {join}"))?;
    eventually("n2's manifest", 60, || world.lab.sh(N2, "test -e /etc/kubernetes/manifests/etcd.yaml"))?;
    world.lab.sh(N2, "systemctl stop join")?;
    diagnose_and_rescue(world, &kubectl, &before)?;

    world.check("with a quorum, nothing is recovered", || {
        world.quorate("recover root@n1:22").succeed()?.mentions("Nothing to do")
    });
    world.check("apply refuses the cluster for its age", || {
        world.write(&two_planes(&kubeadm, "kubernetes")?)?;
        let finding = world.quorate("apply --yes --output json").finish()?.refused("cluster-too-old")?;
        ensure!(finding.text.contains(world.version), "{}", finding.text);
        Ok(())
    });

    world.say("a stopped member is started; a stand-in for the other needs no CA's key");
    add_voter(world)?;
    world.lab.sh(N1, &format!("mv {ETCD_KEY} /root; systemctl stop kubelet"))?;
    kill_container(world, "etcd")?;
    recover(world, N1, "--yes", "a stopped member")?;
    is_as_before(world, &kubectl, &before)
}

fn on_second_network(world: &World) -> Result<Kubeadm> {
    let endpoint = Some(format!("{}:6443", N1.back()));
    let kubeadm = Kubeadm { address: Host::back, endpoint, packaged: true, ..Kubeadm::new(world) };
    kubeadm.install(&[N1, N2], &[])?;
    Ok(kubeadm)
}

fn begin_join(kubeadm: &Kubeadm) -> Result<()> {
    kubeadm.put(N2, "/etc/default/kubelet", &format!("KUBELET_EXTRA_ARGS=--resolv-conf={MISSING_FILE}\n"))?;
    kubeadm.join_phase(N2, "control-plane-prepare all")?;
    kubeadm.join_phase(N2, "kubelet-start")
}

fn add_voter(world: &World) -> Result<()> {
    let add = format!("member add n2 --peer-urls=https://{}:2380", N2.back());
    eventually("etcd to accept a member", 20, || world.etcd(N1).etcdctl(&add)).map(drop)
}

/// Fails unless such a container runs on n1.
fn kill_container(world: &World, name: &str) -> Result<()> {
    world.lab.sh(N1, &format!("pid=$(pgrep -x {name}); kill -9 $pid; sleep 1")).map(drop)
}

fn configuration(world: &World) -> Result<String> {
    let script = "sha256sum /etc/kubernetes/manifests/*; ls /etc/kubernetes; systemctl is-enabled kubelet
                  test ! -e /var/lib/quorate/record.json";
    world.lab.sh(N1, script)
}

fn is_as_before(world: &World, kubectl: &Kubectl, before: &str) -> Result<()> {
    kubectl.get("configmap precious")?;
    let after = configuration(world)?;
    ensure!(after == before, "{before} became {after}");
    world.etcd(N1).has_voters(&[N1])
}

fn diagnose_and_rescue(world: &World, kubectl: &Kubectl, before: &str) -> Result<Outcome> {
    ensure!(kubectl.get("nodes").is_err(), "the API still answers");
    world.check("doctor names the voter, the file that it lacks, and the way out", || {
        let outcome = world.quorate("doctor n1 --output json").finish()?.exited(3)?;
        world.figure(format!("diagnosed in {:.0} s", outcome.seconds));
        outcome.finding("error", "voter-never-started")?;
        [MISSING_FILE, "quorate recover n1"].into_iter().try_for_each(|text| outcome.mentions(text))
    });
    let began = Instant::now();
    let outcome = recover(world, N1, "--yes", "etcd and the API")?;
    // A new pod needs a write, the controller manager, the scheduler and the kubelet.
    let change = r#"{"spec":{"replicas":1,"template":{"spec":{"nodeSelector":{"kubernetes.io/hostname":"n1"}}}}}"#;
    let running = "pods --namespace=kube-system --selector=k8s-app=kube-dns --field-selector=status.phase=Running";
    let old = kubectl.list("pods --namespace=kube-system")?;
    kubectl.command(&format!("patch deployment coredns --namespace=kube-system --patch={change}")).run()?;
    eventually("a new pod to run", 120, || {
        ensure!(kubectl.list(running)?.keys().any(|pod| !old.contains_key(pod)), "none does");
        Ok(())
    })?;
    world.figure(format!("a new pod ran {} s after recover began", began.elapsed().as_secs()));
    world.check("n1 has its data and its files, and no record", || is_as_before(world, kubectl, before));
    Ok(outcome)
}

fn join_without_key(world: &World, kubeadm: &Kubeadm, kubectl: &Kubectl) -> Result<()> {
    world.say("without the key of etcd's CA, n2 joins with the certificates that the refusal lists");
    let file = two_planes(kubeadm, "kubernetes")?;
    world.write(&file)?;
    world.lab.sh(N1, &format!("mv {ETCD_KEY} /root"))?;
    let finding = world.quorate("apply --yes --output json").finish()?.refused("ca-key-missing")?;
    world.lab.sh(N2, "test ! -e /var/lib/quorate/record.json")?;
    let finding: serde_json::Value = serde_json::from_str(&finding.text)?;
    let lines = finding["details"].as_array().into_iter().flatten().filter_map(|line| line.as_str());
    let script = lines.map(supply).collect::<Result<String>>()?;
    let start = "mkdir -p /root/supply/etc/kubernetes/pki/etcd; cd /root/supply";
    let archive = world.lab.sh(N1, &format!("{start}\n{script}tar -c etc/kubernetes/pki | base64"))?;
    world.lab.exec(N2).args(["sh", "-ec", "base64 -d | tar -xC /"]).feed(archive.as_bytes())?;

    world.figure(format!("joined in {:.0} s", world.apply(&file)?.seconds));
    world.etcd(N2).has_voters(&[N1, N2])?;
    world.check("n2 serves with certificates from the operator's CAs", || {
        let verify = "openssl verify -partial_chain -CAfile";
        let script = format!("{verify} ca.crt apiserver.crt; {verify} front-proxy-ca.crt front-proxy-client.crt");
        world.lab.sh(N2, &format!("cd /etc/kubernetes/pki; {script}; test ! -e {ETCD_KEY}"))?;
        kubectl.command(&format!("get configmap precious --server=https://{}:6443", N2.back())).run()
    });
    world.lab.sh(N1, &format!("mv /root/ca.key {ETCD_KEY}")).map(drop)
}

/// What an operator runs for one line of the list, in a folder that stands for the joiner's root.
fn supply(line: &str) -> Result<String> {
    let (paths, wanted) = line.split_once(": ").with_context(|| format!("no paths in {line}"))?;
    let (certificate, key) = paths.split_once(" and ").with_context(|| format!("no pair in {line}"))?;
    if wanted == "as on n1" {
        return Ok(format!("cp --parents {certificate} {key} .\n"));
    }
    let part = |start: &str| wanted.split(", ").find_map(|part| part.strip_prefix(start));
    let uses: Vec<String> = part("for a ").unwrap_or_default().split(" and ").map(|one| format!("{one}Auth")).collect();
    let kind = |name: &str| format!("{}:{name}", if name.parse::<std::net::IpAddr>().is_ok() { "IP" } else { "DNS" });
    let names = part("naming ").map(|names| names.split(' ').map(kind).collect::<Vec<_>>().join(","));
    Ok(format!(
        "openssl req -x509 -nodes -days 365 -newkey rsa:2048 -CA /etc/kubernetes/pki/etcd/ca.crt -CAkey /root/ca.key \
         -out .{certificate} -keyout .{key} -subj /CN={} -addext basicConstraints=CA:FALSE -addext extendedKeyUsage={} {}\n",
        part("CN=").unwrap_or_default(),
        uses.join(","),
        names.map(|names| format!("-addext subjectAltName={names}")).unwrap_or_default()
    ))
}

/// The leader has the longer log, so the member that kubeadm made is the one that has to join again.
fn cut_apart(world: &World, kubeadm: &Kubeadm, kubectl: &Kubectl) -> Result<()> {
    world.say("the two are cut apart; n2 goes on, with a certificate that n1 signs");
    let etcd = world.etcd(N2);
    if etcd.leader()? == N1 {
        world.etcd(N1).etcdctl(&format!("move-leader {:x}", etcd.id_of(N2)?))?;
    }
    etcd.etcdctl("put last acknowledged")?;
    std::thread::scope(|scope| {
        // One of these is under way before the leader has missed its follower.
        let (lab, put) = (&world.lab, "put unanswered x --command-timeout=1s");
        let writes = (0..8).map(|index| {
            scope.spawn(move || {
                std::thread::sleep(Duration::from_millis(250) * index);
                Etcd { lab, host: N2 }.etcdctl(put)
            })
        });
        writes.for_each(drop);
        lab.partition(N2)
    })?;
    recover(world, N1, "--yes", "two pods that are cut apart")?;
    etcd.has_voters(&[N2])?;

    world.say("apply joins n1 again, with the manifest that it had");
    world.lab.heal(N2)?;
    world.figure(format!("joined again in {:.0} s", world.apply(&two_planes(kubeadm, "kubernetes")?)?.seconds));
    world.etcd(N1).has_voters(&[N1, N2])?;
    ensure!(world.etcd(N1).etcdctl("get last")?.contains("acknowledged"), "a write was lost");
    world.lab.sh(
        N1,
        "test ! -e /etc/kubernetes/etcd.yaml.stopped; ! grep -F '\"/var/lib/etcd\"' /var/lib/quorate/record.json",
    )?;
    kubectl.await_writable(30)
}
