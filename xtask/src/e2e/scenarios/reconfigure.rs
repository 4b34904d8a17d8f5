//! Changing the settings and certificates of a running cluster.

use anyhow::{Result, ensure};
use serde_json::json;

use super::N1;
use super::build::changes_nothing;
use crate::cluster_file::ALL_ROLES;
use crate::e2e::world::World;
use crate::process::eventually;

const AWKWARD: &str = "a \"b\" 'c' %n $(HOME) ${X} \\ `d`";

pub fn settings(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES);
    let kubectl = world.build(&file)?;

    world.say("flags, variables, kubelet settings and labels are rolled out");
    let changed = file.clone().set("apiServer.args.event-ttl", "2h").set("etcd.env.NOTE", AWKWARD);
    let changed = changed.set("kubelet.config.maxPods", 77).set_on(N1, "labels", json!({"zone": "a"}));
    let outcome = world.apply(&changed)?;
    ensure!(!outcome.printed().contains("%n $(HOME)"), "a variable's value was shown in {outcome}");
    world.lab.sh(N1, "pgrep -af '^kube-apiserver' | grep -q -- --event-ttl=2h")?;
    let variables = world.lab.sh(N1, "tr '\\0' '\\n' </proc/$(pgrep -x etcd)/environ")?;
    ensure!(variables.lines().any(|line| line == format!("NOTE={AWKWARD}")), "etcd has {variables}");
    let node = kubectl.get("node n1")?;
    ensure!(node["status"]["capacity"]["pods"] == "77" && node["metadata"]["labels"]["zone"] == "a", "n1 is {node}");

    world.say("omitted fields keep what runs");
    world.write(&file.set("kubelet", json!({})))?;
    changes_nothing(world, &[N1])?;

    for (field, culprit) in [("etcd.args.no-such-flag", "etcd"), ("scheduler.args.no-such-flag", "kube-scheduler")] {
        world.say(format!("a bad flag for {culprit} is named and taken back"));
        world.write(&changed.clone().set(field, "1"))?;
        let outcome = world.quorate("apply --yes --waive setting-rejected").finish()?.exited(1)?;
        for words in [&format!("{culprit} keeps exiting"), "no-such-flag", "runs with its old"] {
            outcome.mentions(words)?;
        }
        kubectl.await_writable(60)?;
    }
    Ok(())
}

pub fn certificates(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES);
    world.build(&file)?;
    let lasts_a_month = "openssl x509 -checkend 2592000";

    world.say("the kubelet rotates a certificate that is near its end");
    let pem = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    world.lab.sh(N1, &ending_tomorrow("/O=system:nodes/CN=system:node:n1", &format!("cat crt key >{pem}")))?;
    world.lab.sh(N1, "systemctl restart kubelet")?;
    eventually("a new certificate", 90, || world.lab.sh(N1, &format!("{lasts_a_month} -in {pem}")))?;
    changes_nothing(world, &[N1])?;

    world.say("apply renews the scheduler's, and restarts it");
    let kubectl = "kubectl --kubeconfig /etc/kubernetes/scheduler.conf config";
    let embed = format!(
        "{kubectl} set-credentials system:kube-scheduler --client-certificate crt --client-key key --embed-certs"
    );
    world.lab.sh(N1, &ending_tomorrow("/CN=system:kube-scheduler", &embed))?;
    let scheduler = || world.lab.sh(N1, "pgrep -x kube-scheduler");
    let before = scheduler()?;
    world.apply(&file)?;
    ensure!(scheduler()? != before, "the scheduler was not restarted");
    let embedded = format!("{kubectl} view --raw -o 'jsonpath={{.users[0].user.client-certificate-data}}' | base64 -d");
    world.lab.sh(N1, &format!("{embedded} | {lasts_a_month}"))?;
    changes_nothing(world, &[N1])
}

/// A script that makes `crt` and `key` from the cluster's CA, and then runs `put_in_place`.
fn ending_tomorrow(subject: &str, put_in_place: &str) -> String {
    format!(
        "cd $(mktemp -d); touch index; echo 01 >serial
         printf '%s\\n' '[ca]' default_ca=own '[own]' database=index serial=serial new_certs_dir=. default_md=sha256 \\
           policy=any '[any]' organizationName=optional commonName=supplied >ca.cnf
         openssl req -new -newkey rsa:2048 -nodes -keyout key -subj {subject} -out csr
         openssl ca -batch -notext -config ca.cnf -cert /etc/kubernetes/pki/ca.crt -keyfile /etc/kubernetes/pki/ca.key \\
           -in csr -out crt -startdate $(date -ud '-300 days' +%y%m%d%H%M%SZ) -enddate $(date -ud tomorrow +%y%m%d%H%M%SZ)
         {put_in_place}"
    )
}
