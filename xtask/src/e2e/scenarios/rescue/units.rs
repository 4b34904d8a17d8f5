//! etcd as a unit of kubespray's, and of the distribution's.

use anyhow::{Result, ensure};

use super::super::N3;
use super::{N1, N2, recover, two_planes};
use crate::e2e::kubespray_layout;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::{Run, eventually};

pub fn units(world: &mut World) -> Result<()> {
    world.install(N3, &["etcd-server", "etcd-client"])?;
    world.check("Debian's etcd 3.4 is recovered by stand-ins, and by force", || packaged(world, N3, "3.4"));
    if let Some(newer) = world.upstream().map(|folder| folder.join("etcd-3.6.14/etcd")) {
        world.check("and so is etcd 3.6 in its place", || {
            std::fs::copy(newer, world.lab.var_lib(N3).join("newer"))?;
            world.lab.sh(N3, "systemctl stop etcd; rm -r /var/lib/etcd/default; mv /var/lib/newer /usr/bin/etcd")?;
            packaged(world, N3, "3.6")
        });
    }

    let (kubeadm, kubectl) = kubespray_layout::build(world, &[N1, N2], &[])?;
    kubectl.command("create configmap precious").run()?;
    world.check("both stopped members are found from one host, and started", || {
        for host in [N1, N2] {
            world.lab.sh(host, "systemctl kill -s KILL etcd; systemctl stop etcd")?;
        }
        recover(world, N2, "--yes", "kubespray's stopped members")?;
        world.etcd(N1).has_voters(&[N1, N2])
    });
    world.say("a voter is added at n3, which has an etcd of its own, and n2 dies");
    world.etcd(N1).add_ghost(N3, false)?;
    world.lab.off(N2)?;
    recover(world, N1, "--yes", "kubespray's layout")?.finding("warning", "foreign-etcd-data")?.names(&[N3])?;
    world.lab.sh(N3, "systemctl is-active etcd")?;
    world.etcd(N1).has_voters(&[N1])?;
    kubectl.get("configmap precious")?;

    world.say("n2 comes back, and joins again with its own unit");
    world.lab.on(N2)?;
    let unit = || world.lab.sh(N2, "cat /etc/systemd/system/etcd.service; grep ETCD_NAME /etc/etcd.env");
    let before = unit()?;
    world.figure(format!("joined again in {:.0} s", world.apply(&two_planes(&kubeadm, "cluster.local")?)?.seconds));
    world.etcd(N2).has_voters(&[N1, N2])?;
    ensure!(unit()? == before, "its unit or name has changed");
    kubectl.via(N2).await_writable(30)
}

/// A unit of the distribution's, which runs as a user of its own, with no Kubernetes around it. Gives its `etcdctl`.
pub fn start_packaged(world: &World, host: Host, version: &str) -> Result<String> {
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
         systemctl daemon-reload; systemctl start etcd; etcd --version | grep -F 'Version: {version}.'"
    ))?;
    let tls = format!("--endpoints=https://{address}:2379 --cacert=ca.crt --cert=own.crt --key=own.key");
    Ok(format!("cd /etc/etcd; etcdctl {tls}"))
}

fn packaged(world: &World, host: Host, version: &str) -> Result<()> {
    let (etcdctl, sh) = (start_packaged(world, host, version)?, |script: &str| world.lab.sh(host, script));
    let etcdctl = |arguments: &str| sh(&format!("{etcdctl} {arguments}"));
    for (consent, how) in [("--yes", ""), ("--confirm kubernetes", ", by force,")] {
        let what = &format!("etcd {version}{how}");
        etcdctl(&format!("put precious '{what}'"))?;
        eventually("etcd to accept a member", 20, || etcdctl("member add ghost --peer-urls=https://198.18.1.77:2380"))?;
        recover(world, host, consent, what)?;
        sh("systemctl restart etcd; systemctl is-enabled etcd; rm -f /etc/etcd/ca.key")?;
        let (members, value) = (etcdctl("member list")?, etcdctl("get precious")?);
        ensure!(members.lines().count() == 1 && value.contains(what), "{members}{value}");
    }
    Ok(())
}
