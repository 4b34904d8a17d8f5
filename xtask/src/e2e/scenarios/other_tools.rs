//! Clusters that other tools made and left broken, rescued with no cluster file.

use anyhow::{Context, Result, ensure};

use super::{N1, N2, N3};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::kubespray_layout;
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::{Run, eventually};

/// A second control plane's member was added as a voter, and its kubelet cannot start a pod.
pub fn first_incident(world: &mut World) -> Result<()> {
    let endpoint = Some(format!("{}:6443", N1.back()));
    let kubeadm = Kubeadm { address: Host::back, endpoint, packaged: true, ..Kubeadm::new(world) };
    let lab = &world.lab;
    kubeadm.install(&[N1, N2], &[])?;
    kubeadm.own_authority("etcd/ca", "/DC=org/DC=example/O=Société/CN=etcd", true)?;
    let kubectl = kubeadm.init()?;
    kubectl.command("create configmap precious").run()?;
    let configuration = "cat /etc/kubernetes/manifests/* | sha256sum; ls /etc/kubernetes; systemctl is-enabled kubelet";
    let before = lab.sh(N1, configuration)?;

    world.say("n2's join leaves a voter that never starts");
    kubeadm.put(N2, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--resolv-conf=/etc/deleted.conf\n")?;
    kubeadm.join_phase(N2, "control-plane-prepare all")?;
    kubeadm.join_phase(N2, "kubelet-start")?;
    let manifest = lab.sh(N1, "cat /etc/kubernetes/manifests/etcd.yaml")?;
    kubeadm.put(
        N2,
        "/etc/kubernetes/manifests/etcd.yaml",
        &manifest.replace(&N1.back(), &N2.back()).replace("=n1", "=n2"),
    )?;
    let add_voter = || world.etcd(N1).etcdctl(&format!("member add n2 --peer-urls=https://{}:2380", N2.back()));
    add_voter()?;
    world.say("the API server crashes until the kubelet holds it back for 40 s");
    for _ in 0..4 {
        eventually("the API server to run", 60, || kill_container(world, "kube-apiserver"))?;
    }
    ensure!(kubectl.get("nodes").is_err(), "the API still answers");

    let outcome = recover(world, N1, "--yes", "kubeadm's cluster")?;
    kubectl.command("create configmap afterwards --request-timeout=5s").run()?;
    kubectl.get("configmap precious")?;
    world.etcd(N1).has_voters(&[N1])?;
    world.check("n1 is configured as before, and has no record", || {
        lab.sh(N1, "test ! -e /var/lib/quorate/record.json")?;
        let after = lab.sh(N1, configuration)?;
        ensure!(after == before, "{before} became {after}");
        Ok(())
    });
    world.check("n2 is half installed, and the command in the message cleans it", || {
        let finding = outcome.finding("warning", "half-installed")?;
        ensure!(finding.hosts == ["n2"], "{}", finding.text);
        lab.sh(N2, finding.text.split('`').nth(1).context("there is no command")?)?;
        lab.sh(N2, "test -z \"$(find /etc/kubernetes -type f)\"")?;
        kubectl.await_writable(5)
    });
    world.check("with a quorum, nothing is recovered", || {
        let again = world.quorate("recover root@n1:22 --yes --output json").succeed()?;
        ensure!(again.json()?["recovery"].is_null(), "{again}");
        Ok(())
    });
    world.check(
        "a stopped member is started; without the CA's key, the other is dropped by force if confirmed",
        || {
            eventually("etcd to accept a member", 20, add_voter)?;
            lab.sh(N1, "mv /etc/kubernetes/pki/etcd/ca.key /root; systemctl stop kubelet")?;
            kill_container(world, "etcd")?;
            world.quorate("recover n1 --yes").finish()?.exited(2)?.mentions("--confirm kubernetes")?;
            recover(world, N1, "--confirm kubernetes", "by force")?;
            kubectl.get("configmap afterwards")?;
            let after = lab.sh(N1, configuration)?;
            ensure!(after == before, "{before} became {after}");
            world.etcd(N1).has_voters(&[N1])
        },
    );
    Ok(())
}

/// Fails unless such a container runs on n1.
fn kill_container(world: &World, name: &str) -> Result<()> {
    let script = format!(
        "id=$(ctr -n k8s.io containers list -q 'labels.\"io.kubernetes.container.name\"=={name}' |
              grep -F \"$(ctr -n k8s.io tasks list | awk '/RUNNING/ {{print $1}}')\")
         ctr -n k8s.io tasks kill --signal KILL $id; sleep 1"
    );
    world.lab.sh(N1, &script).map(drop)
}

fn recover(world: &World, host: Host, consent: &str, what: &str) -> Result<Outcome> {
    let outcome = world.quorate(&format!("recover {host} {consent} --output json")).succeed()?;
    world.figure(format!("{what} recovered in {:.0} s", outcome.seconds));
    Ok(outcome)
}

pub fn units(world: &mut World) -> Result<()> {
    world.check("Debian's etcd 3.4 is recovered by stand-ins, and by force", || packaged(world, N3));

    let (_, kubectl) = kubespray_layout::build(world, &[N1, N2], &[])?;
    kubectl.command("create configmap precious").run()?;
    world.check("both stopped members are found from one host, and started", || {
        [N1, N2]
            .iter()
            .try_for_each(|&host| world.lab.sh(host, "systemctl kill -s KILL etcd; systemctl stop etcd").map(drop))?;
        recover(world, N2, "--yes", "kubespray's stopped members")?;
        world.etcd(N1).has_voters(&[N1, N2])
    });
    world.say("n2 dies");
    world.lab.off(N2)?;
    recover(world, N1, "--yes", "kubespray's layout")?;
    kubectl.get("configmap precious")?;
    world.etcd(N1).has_voters(&[N1])?;
    kubectl.await_writable(20)
}

/// A unit of the distribution's, which runs as a user of its own, with no Kubernetes around it.
fn packaged(world: &World, host: Host) -> Result<()> {
    world.install(host, &["etcd-server", "etcd-client"])?;
    let (address, sh) = (host.lan(), |script: &str| world.lab.sh(host, script));
    sh(&format!(
        "mkdir -p /etc/etcd; cd /etc/etcd; make='openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
         $make -subj /CN=ca -keyout ca.key -out ca.crt
         $make -subj /CN={host} -keyout own.key -out own.crt -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE \
           -addext subjectAltName=IP:{address}
         chown etcd own.key
         {{ for side in '' PEER_; do
             printf \"ETCD_$side%s\\n\" CERT_FILE=$PWD/own.crt KEY_FILE=$PWD/own.key TRUSTED_CA_FILE=$PWD/ca.crt
           done
           printf 'ETCD_%s_URLS=https://{address}:2379\\n' LISTEN_CLIENT ADVERTISE_CLIENT
           printf 'ETCD_%s_URLS=https://{address}:2380\\n' LISTEN_PEER INITIAL_ADVERTISE_PEER
           echo ETCD_INITIAL_CLUSTER={host}=https://{address}:2380; }} >/etc/default/etcd
         mkdir -p /etc/systemd/system/etcd.service.d
         printf '[Service]\\nLimitNOFILE=4096\\nOOMScoreAdjust=0\\n' >/etc/systemd/system/etcd.service.d/lab.conf
         systemctl daemon-reload; systemctl start etcd; etcd --version | grep -F 'Version: 3.4.'"
    ))?;
    let tls = format!("--endpoints=https://{address}:2379 --cacert=ca.crt --cert=own.crt --key=own.key");
    let etcdctl = |arguments: &str| sh(&format!("cd /etc/etcd; etcdctl {tls} {arguments}"));
    for (consent, what) in [("--yes", "etcd 3.4"), ("--confirm kubernetes", "etcd 3.4, by force,")] {
        etcdctl(&format!("put precious '{what}'"))?;
        eventually("etcd to accept a member", 20, || etcdctl("member add ghost --peer-urls=https://198.18.1.77:2380"))?;
        recover(world, host, consent, what)?;
        sh("systemctl restart etcd; systemctl is-enabled etcd; rm -f /etc/etcd/ca.key")?;
        let (members, value) = (etcdctl("member list")?, etcdctl("get precious")?);
        ensure!(members.lines().count() == 1 && value.contains(what), "{members}{value}");
    }
    Ok(())
}
