//! Changes that roll through three control planes while clients use them.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::production::{is_ciphertext, settles, stored};
use super::{N1, N2, N3};
use crate::cluster_file::ALL_ROLES;
use crate::e2e::load::Load;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::Run;

const HOSTS: [Host; 3] = [N1, N2, N3];
const VIRTUAL_IP: &str = "198.18.1.100";

pub fn rolling(world: &mut World) -> Result<()> {
    let file = world.file().with(&HOSTS, ALL_ROLES).set("endpoint.virtualIp.address", VIRTUAL_IP);
    let file = file.set("security.encryptSecrets", false);
    let kubectl = world.build(&file)?;
    kubectl.command("create secret generic early --from-literal=word=plain-word").run()?;
    ensure!(stored(world, N1, "early")?.contains("plain-word"), "the Secret is encrypted already");
    let load = Load::prepare(world, &kubectl, VIRTUAL_IP, 2)?;

    let changed = file.set("apiServer.args.event-ttl", "2h").set("security.encryptSecrets", true);
    world.check("a change of encryption is not narrowed to one server", || {
        world.write(&changed)?;
        world.quorate("apply --yes --limit n2 --output json").finish()?.refused("limit-too-narrow").map(drop)
    });
    world.say("a flag and encryption roll out, then a bad flag is tried");
    let ((), tallies) = load.during(|| {
        let outcome = world.apply(&changed)?;
        world.figure(format!("rolled in {:.0} s", outcome.seconds));
        world.write(&changed.clone().set("apiServer.args.no-such-flag", "1"))?;
        let others = || [N2, N3].map(|host| world.lab.sh(host, "pgrep -x kube-apiserver").ok());
        let before = others();
        let outcome = world.quorate("apply --yes --waive setting-rejected").finish()?.exited(1)?;
        world.figure(format!("bad flag reverted in {:.0} s", outcome.seconds));
        for words in ["kube-apiserver keeps exiting on n1", "unknown flag: --no-such-flag", "runs with its old"] {
            outcome.mentions(words)?;
        }
        ensure!(others() == before, "another server was restarted");
        Ok(())
    })?;
    world.check("no request through a balancer fails", || tallies.no_balancer_failed());

    world.check("every Secret is ciphertext, and readable through every server", || {
        is_ciphertext(&stored(world, N2, "early")?)?;
        let all = world.etcd(N3).etcdctl("get /registry/secrets/ --prefix --print-value-only")?;
        ensure!(!all.contains("plain-word"), "a Secret is still plain");
        for host in HOSTS {
            world.lab.sh(host, "pgrep -af '^kube-apiserver' | grep -- --event-ttl=2h | grep -qv no-such-flag")?;
            let secrets = kubectl.via(host).list("secrets")?;
            let is_intact = |secret: &Value| secret["data"]["word"] == "cGxhaW4td29yZA==";
            ensure!(secrets.len() > 1 && secrets.values().all(is_intact), "{host} gives other Secrets");
            ensure!(all.matches("k8s:enc:secretbox:v1:").count() >= secrets.len(), "etcd has too few");
        }
        Ok(())
    });
    world.check("--limit changes one host, and records nothing", || {
        // The failed run is open until an apply has proved the network.
        world.apply(&changed)?;
        settles(world)?;
        world.write(&changed.clone().set("scheduler.args.v", "1"))?;
        world.quorate("apply --yes --limit n2 --output json").succeed()?.finding("warning", "limited")?;
        let has_flag = HOSTS.map(|host| world.lab.sh(host, "pgrep -af '^kube-scheduler' | grep -q -- --v=1").is_ok());
        ensure!(has_flag == [false, true, false], "the schedulers with the flag are {has_flag:?}");
        world.write(&changed)?;
        let steps = world.quorate("plan --output json").succeed()?.json()?["steps"].take();
        let all = Vec::from_iter(steps.as_array().into_iter().flatten());
        let restarts = all.iter().filter(|step| step["kind"] == "restart-pod").count();
        ensure!(restarts == 1 && all.iter().all(|step| step["host"] == "n2"), "the plan is {steps}");
        Ok(())
    });
    Ok(())
}
