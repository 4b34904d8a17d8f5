//! `doctor` on a cluster that the real kubeadm made, from one host's name alone.

use anyhow::{Result, ensure};

use super::doctor::{BY_HOST, bundle, examine, has_no_key, has_one_cause, is_well};
use super::rescue::units::start_packaged;
use super::{N1, N2, N3};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::kubespray_layout;
use crate::e2e::world::World;
use crate::process::{Run, eventually};

pub fn kubeadm(world: &mut World) -> Result<()> {
    let (kubeadm, all) = (Kubeadm::new(world), [N1, N2, N3]);
    kubeadm.install(&all, &[])?;
    let kubectl = kubeadm.init()?;
    let settle = |hosts: &[_]| {
        eventually("the nodes to be Ready", 90, || kubectl.are_ready(hosts))?;
        let wait = "wait pods --all --namespace=kube-system --for=condition=Ready --timeout=15s";
        eventually("the pods to be ready", 90, || kubectl.command(wait).run())?;
        kubeadm.await_services(&kubectl, hosts)
    };
    settle(&[N1])?;
    world.check("one control plane gives no finding", || is_well(world, "doctor n1", 1, &[]));

    world.say("two more control planes join");
    [N2, N3].into_iter().try_for_each(|host| kubeadm.join_control_plane(host))?;
    settle(&all)?;
    // This cluster's endpoint is n1's own address, as in many that began with one host.
    let warnings: &[&str] = match world.lab.sh(N2, &format!("grep -q {} /etc/kubernetes/kubelet.conf", N1.lan())) {
        Ok(_) => &["endpoint-is-a-host"],
        Err(_) => &[],
    };
    for command in ["doctor n3", "doctor n2 --active"] {
        world.check(&format!("`{command}` finds all three, and no fault"), || is_well(world, command, 3, warnings));
    }
    world.check("the bundle holds no key", || has_no_key(world, N1, &bundle(world, BY_HOST, "healthy")?));

    world.say("a file that a kubelet's flag names goes, and its pod is ended");
    let flags = "/var/lib/kubelet/kubeadm-flags.env";
    world.lab.sh(
        N3,
        &format!("cp /etc/resolv.conf /etc/gone.conf; sed -i 's|=\"|=\"--resolv-conf=/etc/gone.conf |' {flags}"),
    )?;
    world.lab.sh(N3, "systemctl restart kubelet; sleep 3; rm /etc/gone.conf; kill $(pgrep -x etcd)")?;
    world.check("that file is the cause of the member's death", || {
        eventually("etcd to be found dead", 45, || {
            let outcome = examine(world, "doctor n1")?;
            has_one_cause(&outcome, "kubelet-file-missing", N3)?;
            outcome.finding("error", "voter-down").map(drop)
        })
    });

    world.say("n1 is left alone, and gets a voter that never starts");
    let etcd = world.etcd(N1);
    for host in [N3, N2] {
        let id = etcd.id_of(host)?;
        eventually("etcd to remove a member", 30, || etcd.etcdctl(&format!("member remove {id:x}")))?;
    }
    world.check("a removed member is named by its log", || {
        eventually("n2's etcd to be found removed", 30, || {
            examine(world, "doctor n1")?.finding("error", "member-removed")?.names(&[N2])
        })
    });
    for host in [N2, N3] {
        world.lab.wipe(host)?;
        kubectl.command(&format!("delete node {host}")).run()?;
    }
    etcd.add_ghost(N2, false)?;
    world.check("that voter is the cause of the dead API", || {
        let outcome = eventually("the quorum to be missed", 30, || examine(world, "doctor n1")?.exited(3))?;
        let finding = has_one_cause(&outcome, "voter-never-started", N2)?;
        ensure!(finding["fix"] == "run `quorate recover n1`", "it says {finding}");
        outcome.finding("error", "api-down")?;
        world.figure(format!("a dead API is explained in {:.1} s", outcome.seconds));
        Ok(())
    });
    world.check("etcd's log is found with the API dead", || {
        world.quorate("logs n1 etcd").succeed()?.mentions(&format!("{}:2380", N2.lan()))
    });
    world.check("with etcd stopped too, the voter is found on the disk", || {
        world.lab.sh(N1, "systemctl stop kubelet; kill -KILL $(pidof etcd)")?;
        let outcome = examine(world, "doctor n1")?;
        ensure!(outcome.json()?["findings"][0]["code"] == "voter-never-started", "it is not first in {outcome}");
        outcome.finding("error", "component-down")?.names(&[N1])
    });
    world.lab.wipe(N1)?;
    world.check("on etcd 3.4, a voter that never started is named", || old_etcd(world));

    world.say("n2 and n3 become a cluster in kubespray's layout");
    kubespray_layout::build(world, &[N2], &[N3])?;
    world.check("it is found from its worker, and has no fault", || {
        let outcome = examine(world, "doctor n3")?.exited(0)?;
        ensure!(super::doctor::codes(&outcome)?.is_empty(), "wanted no finding from {outcome}");
        ensure!(outcome.json()?["hosts"][0]["madeBy"] == "kubespray", "wanted n2 in {outcome}");
        has_no_key(world, N2, &bundle(world, "doctor n3", "kubespray")?)
    });
    world.check("a member list and a peer URL with two addresses are named", || {
        let edit = format!("sed -i '/ADVERTISE_PEER/s/{}/{}/; s/=existing/=new/' /etc/etcd.env", N2.lan(), N2.back());
        world
            .lab
            .sh(N2, &format!("systemctl stop etcd; mv /var/lib/etcd /root; {edit}; systemctl start --no-block etcd"))?;
        eventually("etcd to have exited", 90, || {
            examine(world, "doctor n2")?.refused("peer-url-mismatch")?.names(&[N2])
        })
    });
    Ok(())
}

/// Debian's package, with no Kubernetes around it.
fn old_etcd(world: &World) -> Result<()> {
    world.install(N1, &["etcd-server", "etcd-client"])?;
    let etcdctl = start_packaged(world, N1, "3.4")?;
    // Its certificates have openssl's 30 days.
    is_well(world, "doctor n1", 1, &["certificate-expiring", "control-plane-unseen"])?;
    let add = format!("{etcdctl} member add ghost --peer-urls=https://{}:2380", N2.lan());
    eventually("etcd to accept a member", 20, || world.lab.sh(N1, &add))?;
    for script in ["true", "systemctl restart --no-block etcd; sleep 8", "systemctl stop etcd"] {
        world.lab.sh(N1, script)?;
        let outcome = examine(world, "doctor n1")?;
        let first = outcome.json()?["findings"][0].take();
        ensure!(first["code"] == "voter-never-started" && first["hosts"][0] == "n2", "after `{script}`: {outcome}");
    }
    world.quorate("logs n1 etcd -n 2000").succeed()?.mentions("etcd Version: 3.4.")
}
