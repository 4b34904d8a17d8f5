//! Settings that the real programs reject, at a founding and on a cluster that runs.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::build::{changes_nothing, leaving_alone};
use super::{N1, reset};
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::World;

const SCHEDULER: &str = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\nprofile: []\n";

pub fn settings(world: &mut World) -> Result<()> {
    let (file, before) = (world.file().with(&[N1], ALL_ROLES), reset::furnish(world, N1)?);
    world.say("a founding with a removed flag is taken back");
    is_refused(world, &file.clone().set("apiServer.args.insecure-port", "0"), "unknown flag: --insecure-port", true)?;
    reset::is_as_before(world, N1, &before)?;

    world.write(&file)?;
    let built = world.quorate("apply --yes --output json").succeed()?;
    ensure!(!built.printed().contains("setting-"), "a program was not asked, or objects: {built}");
    let cases: [(&str, Value, &str); 9] = [
        ("apiServer.args.insecure-port", json!("0"), "unknown flag: --insecure-port"),
        ("apiServer.args.enable-admission-plugins", json!("Nope"), "plugin \\\"Nope\\\" is unknown"),
        ("controllerManager.args.feature-gates", json!("Nope=true"), "unrecognized feature gate: Nope"),
        ("kubelet.config.maxPod", json!(50), "unknown field \\\"maxPod\\\""),
        ("kubelet.config.featureGates.Nope", json!(true), "unrecognized feature gate: Nope"),
        ("kubelet.config.imageGCLowThresholdPercent", json!(120), "must be between 0 and 100"),
        ("kubeProxy.config.conntrak", json!({"min": 1}), "unknown field \\\"conntrak\\\""),
        ("etcd.args.no-such-flag", json!("1"), "flag provided but not defined"),
        ("etcd.env.ETCD_NO_SUCH", json!("hunter2"), "unrecognized environment variable"),
    ];
    for (field, value, words) in cases {
        world.check(&format!("{field} is refused"), || {
            leaving_alone(world, &[N1], || is_refused(world, &file.clone().set(field, value), words, true))
        });
    }
    world.check("so is a field in the scheduler's file", || {
        let path = "/etc/kubernetes/scheduler.yaml";
        let file = file.clone().set("scheduler.args.config", path).set("scheduler.files", json!({path: SCHEDULER}));
        leaving_alone(world, &[N1], || is_refused(world, &file, "unknown field \\\"profile\\\"", false))
    });
    world.check("no trial leaves a mount, a snapshot or an open run", || {
        world.lab.sh(
            N1,
            "! { cat /proc/mounts; ctr -n k8s.io snapshots list; ctr -n k8s.io leases list; } | grep quorate-trial",
        )?;
        ensure!(!world.quorate("status").succeed()?.printed().contains("unfinished"), "status names one");
        world.write(&file)?;
        changes_nothing(world, &[N1])
    });
    Ok(())
}

fn is_refused(world: &World, file: &ClusterFile, words: &str, names_line: bool) -> Result<()> {
    world.write(file)?;
    let outcome = world.quorate("apply --yes --output json").finish()?;
    ensure!(!outcome.printed().contains("hunter2"), "a variable's value is shown in {outcome}");
    let seconds = outcome.seconds;
    let text = outcome.refused("setting-rejected")?.text;
    ensure!(text.contains(words) && (!names_line || text.contains("cluster.yaml:")), "the finding is {text}");
    world.say(format!("refused in {seconds:.1} s"));
    Ok(())
}
