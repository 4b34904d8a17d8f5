//! A worker whose root tells lies, and what comes of them on the other hosts.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::production::settles;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::Run;

pub(super) const RECORD: &str = "/var/lib/quorate/record.json";
const SCHEDULE: &str = "/etc/quorate/backups.json";
const VARIABLE: &str = "only-for-the-api-server";
const PRIVILEGED: &str = "node-restriction.kubernetes.io/trusted";

pub fn lying_worker(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER).set("apiServer.env.TOKEN", VARIABLE);
    let kubectl = world.build(&file.set("security.kubeletCertificates", true))?;
    let plan = || world.quorate("plan --output json").succeed();
    let apply = || world.quorate("apply --yes --output json").succeed();

    world.check("the worker stores none of the API server's variables", || {
        world.lab.sh(N2, &format!("! grep -r {VARIABLE} /var/lib/quorate /etc/quorate /etc/kubernetes")).map(drop)
    });
    world.check("settings in its record reach no control plane, and it is reported", || {
        let forge = |record: &mut Value| {
            record["revision"] = json!(99);
            record["settings"]["tuning"]["apiServer"]["args"]["authorization-mode"] = json!("AlwaysAllow");
        };
        with_record(world, N2, forge, || {
            let outcome = plan()?;
            changes_only(&outcome, N2)?;
            outcome.finding("warning", "record-disagrees")?.names(&[N2])?;
            apply()?;
            ensure!(plan()?.finding("warning", "record-disagrees").is_err(), "apply has not mended the record");
            Ok(())
        })
    });
    world.check("a schedule of backups that it owns is not taken up", || {
        let schedule = json!({"version": 1, "every": "1h", "keep": 1, "directory": "/srv/theirs", "recipients": [],
            "bucket": null, "spec": ""});
        world.lab.exec(N2).args(["tee", SCHEDULE]).feed(schedule.to_string().as_bytes())?;
        let forge = |record: &mut Value| push(&mut record["owned"]["files"], SCHEDULE);
        with_record(world, N2, forge, || changes_only(&plan()?, N2))
    });
    world.check("it cannot have its Node given a label that only an administrator may set", || {
        let forge = |record: &mut Value| record["declared"]["labels"][PRIVILEGED] = json!("yes");
        with_record(world, N2, forge, || apply().map(drop))?;
        let labels = kubectl.get("node n2")?["metadata"]["labels"].take();
        ensure!(labels.get(PRIVILEGED).is_none(), "the Node has {labels}");
        Ok(())
    });
    world.check("nor have an administrator's taint taken off it", || {
        kubectl.command("taint node n2 quarantine:NoSchedule").run()?;
        let declared = json!({"taints": [{"key": "quarantine", "effect": "NoSchedule"}]});
        // The kubelet may write any annotation of its own Node.
        kubectl.command(&format!("annotate --overwrite node n2 quorate/declared={declared}")).run()?;
        apply()?;
        kubectl.command("taint node n2 quarantine-").run()
    });
    world.check("nor get a serving certificate for an address of the API", || {
        let forge = |record: &mut Value| {
            (record["addresses"]["advertise"], record["addresses"]["nat"]) = (json!("10.96.0.1"), json!(true));
        };
        with_record(world, N2, forge, || world.quorate("apply --yes").finish().map(drop))?;
        let text = certificate(world, "/var/lib/kubelet/pki/kubelet-server.crt")?;
        ensure!(!text.contains("10.96.0.1"), "it has {text}");
        Ok(())
    });
    world.check("an oversized reply ends its session, and no one else's", || {
        let forge = |record: &mut Value| push(&mut record["owned"]["images"], &"x".repeat(20 << 20));
        with_record(world, N2, forge, || plan()?.finding("warning", "host-unreachable")?.names(&[N2]))
    });
    world.check("a certificate of its own making is not signed by a renewal", || {
        let forge = "cd /tmp; cp /etc/kubernetes/pki/ca.crt real.crt
            make='openssl req -x509 -nodes -days 9 -newkey rsa:2048'
            $make -subj /CN=own -keyout own.key -out own.crt
            $make -subj /O=system:masters/CN=intruder -CA own.crt -CAkey own.key -addext basicConstraints=CA:FALSE \
                -addext extendedKeyUsage=clientAuth -keyout /etc/quorate/daemon-client.key -out /etc/quorate/daemon-client.crt
            cat own.crt >>/etc/kubernetes/pki/ca.crt";
        world.lab.sh(N2, forge)?;
        let renewed = world.quorate("certs renew --yes").succeed();
        world.lab.sh(N2, "cp /tmp/real.crt /etc/kubernetes/pki/ca.crt")?;
        renewed?;
        let text = certificate(world, "/etc/quorate/daemon-client.crt")?;
        ensure!(!text.contains("system:masters"), "it has {text}");
        Ok(())
    });
    world.check("a role in its record brings it no control plane's credential", || {
        with_record(
            world,
            N2,
            |record| push(&mut record["roles"], "control-plane"),
            || {
                let outcomes =
                    ["certs renew --yes", "certs rotate-ca --all --yes"].map(|it| world.quorate(it).finish());
                let held = world.lab.sh(
                    N2,
                    "find /etc/kubernetes /var/lib/quorate -name '*.key' -o -name '*admin*' -o -name 'ca-rotation*'",
                )?;
                ensure!(held.is_empty(), "it holds {held}");
                outcomes.into_iter().try_for_each(|outcome| outcome?.exited(0).map(drop))
            },
        )
    });
    apply()?;
    settles(world)
}

/// Runs `body` while the host's record is changed, and then puts the record back.
fn with_record(
    world: &World,
    host: Host,
    change: impl Fn(&mut Value),
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let write = |text: &str| world.lab.exec(host).args(["sh", "-c", &format!("cat >{RECORD}")]).feed(text.as_bytes());
    let before = world.lab.sh(host, &format!("cat {RECORD}"))?;
    let mut record: Value = serde_json::from_str(&before)?;
    change(&mut record);
    write(&record.to_string())?;
    let outcome = body();
    write(&before)?;
    outcome
}

fn push(list: &mut Value, item: &str) {
    *list = list.as_array().into_iter().flatten().cloned().chain([json!(item)]).collect();
}

fn changes_only(plan: &Outcome, host: Host) -> Result<()> {
    let steps = plan.json()?["steps"].take();
    let elsewhere = steps.as_array().into_iter().flatten().filter(|step| step["host"] != host.name());
    let elsewhere: Vec<&Value> = elsewhere.map(|step| &step["summary"]).collect();
    ensure!(elsewhere.is_empty(), "the plan has, on other hosts: {elsewhere:?}");
    Ok(())
}

fn certificate(world: &World, path: &str) -> Result<String> {
    world.lab.sh(N2, &format!("openssl x509 -noout -subject -issuer -ext subjectAltName -in {path}"))
}
