//! Drains of awkward pods. A `reboot` whose command fails drains a host and stops there.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{N1, N2, N3};
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::prepare::TEST_IMAGE;
use crate::process::{Run, eventually};

const DRAIN_N2: &str = "reboot n2 --yes --output json --run false";
/// Longer than a drain waits without progress.
const SLOW_START: Duration = Duration::from_secs(150);

pub fn drains(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], PLANE).with(&[N2, N3], WORKER);
    let kubectl = &world.build(&file)?;
    let start_afresh = || {
        kubectl.command("delete deployments,poddisruptionbudgets,pods --all --wait=false").run()?;
        kubectl.command("uncordon n2 n3").run()
    };
    let on = |host: Host| json!({"nodeSelector": {"kubernetes.io/hostname": host.name()}});

    world.check("a pod that comes back to the cordoned node does not hold the drain up", || {
        let mut sticky = on(N2);
        (sticky["tolerations"], sticky["terminationGracePeriodSeconds"]) = (json!([{"operator": "Exists"}]), json!(3));
        deploy(kubectl, "sticky", 2, sticky)?;
        let outcome = drained(world.quorate(DRAIN_N2).within(Duration::from_secs(45)).finish()?)?;
        world.figure(format!("drained of returning pods in {:.0} s", outcome.seconds));
        Ok(())
    });
    start_afresh()?;
    world.check("a host whose command failed stays cordoned through an apply, which says so", || {
        drained(world.quorate(DRAIN_N2).finish()?)?;
        let outcome = world.apply(&file)?;
        ensure!(kubectl.get("node n2")?["spec"]["unschedulable"] == true, "it is uncordoned");
        outcome.finding("warning", "node-cordoned")?.names(&[N2])
    });
    start_afresh()?;
    deploy(kubectl, "single", 1, on(N3))?;
    budget(kubectl, "single", 1)?;
    world.check("a budget is named only for the hosts that run its pods", || {
        let warns = |host: &str| {
            let outcome = world.quorate(&format!("reboot {host} --output json")).finish()?.exited(2)?;
            anyhow::Ok(outcome.finding("warning", "budget-blocks-drain").is_ok())
        };
        ensure!(!warns("n2")? && warns("n3")?, "it is named for the wrong host");
        Ok(())
    });
    world.check("a budget that never has room ends the drain after `upgrade.drainTimeout`", || {
        world.write(&file.clone().set("upgrade.drainTimeout", "5s"))?;
        let outcome = world.quorate("reboot n3 --yes --run false").finish()?.exited(1)?;
        outcome.mentions("no progress for 5 s")?;
        ensure!(kubectl.get("node n3")?["spec"]["unschedulable"] != true, "it stays cordoned");
        outcome.mentions("default/single")
    });
    world.write(&file)?;
    start_afresh()?;
    world.check("a drain waits while a budget's new pod starts", || slow_replacement(world, kubectl));
    start_afresh()?;
    world.check("a node that is not Ready is drained only once its pods have ended", || {
        deploy(kubectl, "running", 1, on(N2))?;
        world.lab.sh(N2, "systemctl stop kubelet; echo '! pgrep -f sleep.777' >/run/is-empty")?;
        eventually("n2 not to be Ready", 90, || kubectl.are_ready(&[N2]).map_or(Ok(()), |()| anyhow::bail!("it is")))?;
        world.lab.sh(N2, "echo 'sh /run/is-empty && touch /run/was-empty; false' >/run/probe; chmod +x /run/probe")?;
        world.lab.sh(N2, "cp /run/probe /usr/local/bin/probe")?;
        drained(world.quorate("reboot n2 --yes --output json --run probe").finish()?)?;
        world.lab.sh(N2, "test -e /run/was-empty").map(drop)
    });
    world.lab.sh(N2, "systemctl start kubelet")?;
    start_afresh()?;
    world.check("a pod that nothing would make again goes only with --confirm", || {
        let mut scratch = on(N3);
        scratch["volumes"] = json!([{"name": "cache", "emptyDir": {}}]);
        deploy(kubectl, "scratch", 1, scratch)?;
        let mut bare = template("bare", on(N3));
        (bare["apiVersion"], bare["kind"], bare["metadata"]["name"]) = (json!("v1"), json!("Pod"), json!("bare"));
        create(kubectl, &bare)?;
        kubectl.command("wait --for=condition=Ready pod/bare").run()?;
        for command in ["remove n3 --yes", "reboot n3 --yes --run false"] {
            let outcome = world.quorate(command).finish()?;
            kubectl.get("pod bare")?;
            let outcome = outcome.exited(2)?;
            ["default/bare", "emptyDir", "default/scratch-"].iter().try_for_each(|words| outcome.mentions(words))?;
        }
        world.quorate("remove n3 --confirm lab").succeed()?;
        ensure!(kubectl.get("pod bare").is_err(), "the pod is still there");
        Ok(())
    });
    Ok(())
}

/// Two replicas on n2, of which one must stay. On n3 they become ready only when a file is there.
fn slow_replacement(world: &World, kubectl: &Kubectl) -> Result<()> {
    world.lab.sh(N2, "touch /run/ready")?;
    kubectl.command("cordon n3").run()?;
    let mut spec =
        template("database", json!({"volumes": [{"name": "run", "hostPath": {"path": "/run"}}]}))["spec"].take();
    spec["containers"][0]["volumeMounts"] = json!([{"name": "run", "mountPath": "/host"}]);
    spec["containers"][0]["readinessProbe"] =
        json!({"exec": {"command": ["/bin/busybox", "test", "-e", "/host/ready"]}, "periodSeconds": 2});
    deploy(kubectl, "database", 2, spec)?;
    budget(kubectl, "database", 2)?;
    kubectl.command("uncordon n3").run()?;
    let run = world.quorate(DRAIN_N2).start()?;
    std::thread::sleep(SLOW_START);
    world.lab.sh(N3, "touch /run/ready")?;
    let outcome = drained(run.finish()?)?;
    world.figure(format!("drained past a slow start in {:.0} s", outcome.seconds));
    Ok(())
}

fn drained(outcome: Outcome) -> Result<Outcome> {
    let steps = outcome.json()?["steps"].take();
    let drain = steps.as_array().into_iter().flatten().find(|step| step["kind"] == "drain");
    ensure!(drain.is_some_and(|step| step["status"] == "done"), "the drain is {drain:?} in {outcome}");
    Ok(outcome)
}

/// With the fields of `spec` laid over those of a pod that sleeps.
fn template(name: &str, spec: Value) -> Value {
    let container = json!({"name": name, "image": TEST_IMAGE, "imagePullPolicy": "Never", "args": ["sleep", "777777"]});
    let mut pod = json!({"metadata": {"labels": {"app": name}}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}});
    spec.as_object().into_iter().flatten().for_each(|(field, value)| pod["spec"][field] = value.clone());
    pod
}

fn create(kubectl: &Kubectl, object: &Value) -> Result<()> {
    kubectl.command("create --validate=false -f -").feed(object.to_string().as_bytes()).map(drop)
}

fn deploy(kubectl: &Kubectl, name: &str, replicas: u64, spec: Value) -> Result<()> {
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template(name, spec)});
    create(kubectl, &json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}))?;
    eventually("its pods to run", 60, || {
        kubectl.command(&format!("wait --for=jsonpath={{.status.readyReplicas}}={replicas} deployment/{name}")).run()
    })
}

/// One of the Deployment's pods must stay.
fn budget(kubectl: &Kubectl, name: &str, replicas: u64) -> Result<()> {
    kubectl.command(&format!("create poddisruptionbudget {name} --selector=app={name} --min-available=1")).run()?;
    kubectl
        .command(&format!("wait --for=jsonpath={{.status.currentHealthy}}={replicas} poddisruptionbudget/{name}"))
        .run()
}
