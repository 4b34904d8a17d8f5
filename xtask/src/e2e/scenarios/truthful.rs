//! States in which a command could say that all is well, or name a fault that is not there.

use anyhow::{Result, ensure};
use serde_json::json;

use super::doctor::codes;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::world::World;
use crate::prepare::{DEFAULT_VERSION, prepare};
use crate::process::{Run, eventually};

pub fn reports(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER);
    let run = |command: &str| world.quorate(&format!("{command} --output json")).finish();
    let is_well = || {
        eventually("doctor to find nothing", 90, || {
            let found = codes(&run("doctor")?)?;
            ensure!(found.is_empty(), "it finds {found:?}");
            Ok(())
        })
    };

    world.check("a worker that is off at the founding is the only error", || {
        world.lab.off(N2)?;
        world.write(&file)?;
        let outcome = run("plan")?.exited(3)?;
        let findings = outcome.json()?["findings"].take();
        let errors = findings.as_array().into_iter().flatten().filter(|finding| finding["severity"] == "error");
        let errors: Vec<_> = errors.map(|finding| &finding["code"]).collect();
        ensure!(errors == ["host-unreachable"], "the errors are {errors:?}");
        Ok(())
    });
    world.lab.on(N2)?;
    world.build(&file)?;

    world.check("a fault in the file stops no diagnosis", || {
        for faulty in [file.clone().set("waive", json!(["quorum-at-risk"])), file.clone().set("netwrok", json!({}))] {
            world.write(&faulty)?;
            run("plan")?.exited(2)?;
            for command in ["status", "doctor"] {
                run(command)?.exited(0)?.finding("warning", "file-faulty")?;
            }
            world.quorate("logs n1 etcd").succeed()?;
        }
        world.write(&file)?;
        run("status --waive quorum-at-risk")?.exited(0).map(drop)
    });
    world.write(&file)?;
    world.check("reads that the API turns away for a moment end no run", || flaky_api(world));

    let broken = [
        (
            "service-unreachable",
            N2,
            "pkill -STOP -x kube-proxy; nft delete table ip kube-proxy",
            "pkill -KILL -x kube-proxy",
        ),
        (
            "dns-broken",
            N1,
            "nft add table ip mute; nft 'add chain ip mute out { type filter hook output priority 0; }'
                            nft add rule ip mute out udp dport 53 drop",
            "nft delete table ip mute",
        ),
    ];
    for (code, host, harm, mend) in broken {
        world.lab.sh(host, harm)?;
        world.check(&format!("doctor, status and apply each find {code}"), || {
            run("doctor")?.refused(code)?.names(&[host])?;
            run("status")?.exited(0)?.finding("error", code)?;
            run("apply --yes")?.refused(code).map(drop)
        });
        world.lab.sh(host, mend)?;
        is_well()?;
    }

    world.say("an upgrade is killed once the API server has moved");
    prepare(&world.lab, DEFAULT_VERSION)?;
    let artifacts = json!(world.lab.artifacts(DEFAULT_VERSION));
    let newer = file.set("kubernetes.version", DEFAULT_VERSION).set("artifacts.directory", artifacts);
    world.write(&newer)?;
    let mut upgrade = world.quorate("apply --yes").start()?;
    upgrade.until("done", "uncordon")?;
    upgrade.kill()?;
    world.check("doctor and status name the run, and status gives the old version", || {
        run("doctor")?.finding("warning", "run-unfinished")?;
        let status = run("status")?;
        status.finding("warning", "run-unfinished")?;
        let status = status.json()?;
        ensure!(status["kubernetes"] == world.version && status["upgradingTo"] == DEFAULT_VERSION, "it says {status}");
        Ok(())
    });
    world.apply(&newer)?;
    is_well()
}

/// A proxy between the helper and its API server answers every third read with 429 or 503.
fn flaky_api(world: &World) -> Result<()> {
    world.install(N1, &["haproxy"])?;
    let config = "global\n nbthread 1\ndefaults\n mode http\n timeout connect 5s\n timeout client 1h\n timeout server 1h
        listen api\n bind 127.0.0.1:7443 ssl crt /run/server.pem
         acl read hdr(user-agent),concat(,txn.method) quorateGET
         http-request set-var(txn.method) method
         http-request set-var(proc.reads) var(proc.reads,0),add(1) if read !{ path /readyz }
         http-request return status 429 hdr Retry-After 1 if read !{ path /readyz } { var(proc.reads,0),mod(6) -m int 1 }
         http-request return status 503 if read !{ path /readyz } { var(proc.reads,0),mod(6) -m int 4 }
         server own ADDRESS:6443 ssl verify none crt /run/client.pem\n";
    world
        .lab
        .exec(N1)
        .args(["tee", "/etc/haproxy/haproxy.cfg"])
        .feed(config.replace("ADDRESS", &N1.lan()).as_bytes())?;
    world.lab.sh(
        N1,
        "cd /etc/kubernetes/pki; cat apiserver.crt apiserver.key >/run/server.pem
         cat apiserver-kubelet-client.crt apiserver-kubelet-client.key >/run/client.pem; systemctl restart haproxy
         nft add table ip flaky; nft 'add chain ip flaky out { type nat hook output priority -150; }'
         nft add rule ip flaky out ip daddr 127.0.0.1 tcp dport 6443 counter redirect to 7443",
    )?;
    let plans: Result<Vec<_>> = (0..3).map(|_| world.quorate("plan --exit-code").succeed()).collect();
    world
        .lab
        .sh(N1, "nft list table ip flaky | grep 'packets [1-9]'; nft delete table ip flaky; systemctl stop haproxy")?;
    plans.map(drop)
}
