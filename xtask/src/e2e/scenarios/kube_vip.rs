//! The real kube-vip as the virtual IP's provider.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::endpoint::has_no_steps;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME};
use crate::e2e::failover::{Watched, await_candidates, kill_api_server};
use crate::e2e::world::World;
use crate::lab::Host;
use crate::prepare::{ARCH, pack_image};
use crate::process::{Run, cmd, eventually};

/// n2 has no etcd of its own. n3 is no part of the cluster, and plays the router.
const PLANES: [Host; 2] = [N1, N2];
const ADDRESS: &str = "198.18.1.100";
const SERVICE_ADDRESS: &str = "198.18.1.101";
const IMAGE: &str = "ghcr.io/kube-vip/kube-vip:v1.2.3";

pub fn first_install(world: &mut World) -> Result<()> {
    let (world, lab) = (&*world, &world.lab);
    let Some(upstream) = world.upstream() else { return Ok(()) };
    let artifacts = world.path("artifacts");
    cmd!("cp", "--archive", "--link", lab.artifacts(world.version), &artifacts).run()?;
    let program = [("/kube-vip", upstream.join("bin/kube-vip"))];
    pack_image(lab, &artifacts.join(ARCH).join("images"), IMAGE, &["/kube-vip"], &program)?;
    let hosts =
        world.file().with(&[N1], ALL_ROLES).with(&[N2], &["control-plane"]).set("artifacts.directory", "artifacts");
    let with = |virtual_ip| hosts.clone().set("endpoint.virtualIp", virtual_ip);

    // A lease this long tells a handover from an expiry on any machine.
    let settings = json!({"services": true, "env": {"vip_leaseduration": 30, "vip_renewdeadline": 20}});
    let file = with(json!({"address": ADDRESS, "provider": "kube-vip", "kubeVip": settings}));
    let watched = Watched::start(ADDRESS, &PLANES)?;
    let kubectl = world.build(&file)?;
    world.check("kube-vip holds the address after the first apply", || {
        ensure!(watched.holders().len() == 1, "the holders are {:?}", watched.holders());
        kubectl.get("lease plndr-cp-lock --namespace=kube-system").map(drop)
    });
    world.check("a second apply has no steps", || has_no_steps(world, &file));
    let may = |what: &str| {
        let question = format!("auth can-i {what} --namespace=kube-system --as=any --as-group=quorate:kube-vip");
        kubectl.via(N1).command(&question).succeeds()
    };
    world.check("it may renew its own lease, and neither the scheduler's nor read a Secret", || {
        ensure!(may("update lease/plndr-cp-lock") && !may("update lease/kube-scheduler") && !may("get secrets"), "no");
        Ok(())
    });
    world.check("it holds a LoadBalancer Service's address", || {
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "dns", "namespace": "kube-system"},
            "spec": {
                "type": "LoadBalancer",
                "loadBalancerIP": SERVICE_ADDRESS,
                "selector": {"k8s-app": "kube-dns"},
                "ports": [{"port": 9153}],
            },
        });
        kubectl.command("apply --filename=-").feed(service.to_string().as_bytes())?;
        let fetch = format!("curl --silent --show-error --fail --max-time 2 http://{SERVICE_ADDRESS}:9153/metrics");
        eventually("the Service to answer", 30, || lab.sh(N3, &fetch)).map(drop)
    });
    // Before any restart, since an API server that is starting forbids everything.
    world.check("it has lacked no right", || {
        for host in PLANES {
            let log = lab.sh(host, "cat /var/log/pods/kube-system_kube-vip-*/kube-vip/*.log")?;
            let refusal = log.lines().find(|line| line.contains("forbidden"));
            ensure!(refusal.is_none(), "on {host}: {refusal:?}");
        }
        Ok(())
    });
    world.check("apply has it hand over before an API server restarts", || {
        let holder = watched.holder(None)?;
        // As a run does that is killed before its restart.
        lab.sh(holder, r#"sed -i 's/"stalePods": \[\]/"stalePods": ["api-server"]/' /var/lib/quorate/record.json"#)?;
        let start = Instant::now();
        world.apply(&file)?;
        let outage = watched.outage(start, holder)?;
        world.figure(format!("kube-vip's handover {outage:.2} s"));
        ensure!(outage < 20.0, "the lease ran out");
        Ok(())
    });

    world.say("passing the address to the built-in provider");
    let builtin = with(json!({"provider": "builtin"}));
    let start = Instant::now();
    world.apply(&builtin)?;
    world.figure(format!("provider switched in {:.0} s", start.elapsed().as_secs_f64()));
    world.check("kube-vip, its addresses and its rights are gone", || {
        let left = format!("pidof kube-vip; ls /etc/quorate/kube-vip; ip address | grep {SERVICE_ADDRESS}; true");
        for host in PLANES {
            let left = lab.sh(host, &format!("set +e; {left}"))?;
            ensure!(left.is_empty(), "left on {host}: {left}");
        }
        ensure!(!may("update lease/plndr-cp-lock"), "it keeps its rights");
        has_no_steps(world, &builtin)
    });
    world.check("a control plane without etcd of its own takes it over", || {
        if watched.holder(None)? == N1 {
            kill_api_server(world, N1)?;
        }
        watched.holder(Some(N1))?;
        await_candidates(world, &PLANES)
    });

    world.check("with BGP, a real router learns it from its holder", || {
        start_router(world)?;
        let bgp = json!({"as": 65000, "peers": [{"address": N3.lan(), "as": 65001}]});
        world.apply(&with(json!({"provider": "kube-vip", "kubeVip": {"bgp": bgp}})))?;
        eventually("the route", 40, || {
            let (routes, holders) = (lab.sh(N3, "birdc show route")?, watched.holders());
            let is_learnt = |holder: &Host| routes.contains(&format!("via {}", holder.lan()));
            ensure!(
                routes.contains(&format!("{ADDRESS}/32")) && holders.iter().any(is_learnt),
                "{holders:?}: {routes}"
            );
            Ok(())
        })
    });
    world.check("a reset takes the address away", || {
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        ensure!(watched.holders().is_empty(), "it is on {:?}", watched.holders());
        Ok(())
    });
    world.check("two hosts never held it", || watched.never_had_two_holders().map(drop));
    Ok(())
}

fn start_router(world: &World) -> Result<()> {
    world.install(N3, &["bird2"])?;
    let session = |host: Host| {
        format!(
            "protocol bgp {host} {{ local as 65001; neighbor {} as 65000; passive; ipv4 {{ import all; export none; }}; }}\n",
            host.lan()
        )
    };
    let config = format!("router id {};\nprotocol device {{}}\n{}", N3.lan(), PLANES.map(session).concat());
    world.lab.exec(N3).args(["tee", "/etc/bird/bird.conf"]).feed(config.as_bytes())?;
    world.lab.sh(N3, "systemctl restart bird").map(drop)
}
