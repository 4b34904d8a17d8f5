use quorate_model::base::{Secret, Severity};
use quorate_model::cluster::Cluster;
use quorate_model::rpc::Tried;
use quorate_model::spec::{Origin, Origins};
use serde_json::json;

use super::*;
use crate::testing::{self, World};

fn trials(plan: &Plan) -> Vec<&Trial> {
    plan.steps
        .iter()
        .filter_map(|step| if let Action::Try(trial) = &step.action { Some(&**trial) } else { None })
        .collect()
}

fn asked(world: &World, cluster: &Cluster) -> Vec<&'static str> {
    trials(&before_changes(&world.inputs(cluster), None)).iter().map(|trial| trial.name).collect()
}

#[test]
fn a_founding_asks_each_program_once_and_starts_nothing_before_its_answer() {
    let cluster = testing::cluster();
    let world = World::blank(&cluster);
    let plan = world.plan(&cluster);
    let names = Vec::from_iter(trials(&plan).iter().map(|trial| trial.name));
    let pods = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
    // A worker's kubelet has no taint to register.
    assert_eq!(names, [&["containerd", "etcd", "kubelet"][..], &pods, &["kubelet", "kube-proxy"]].concat());
    assert_eq!(asked(&world, &cluster), [""; 0]);

    let mut skipped = BTreeSet::new();
    for step in &plan.steps {
        if matches!(step.action, Action::Try(_)) || !step.needs.is_disjoint(&skipped) {
            skipped.insert(step.id);
        } else {
            assert!(
                !["found-etcd", "await-pod", "apply-objects"].contains(&step.action.kind()),
                "{}",
                step.action.summary()
            );
            assert_ne!(step.action.summary(), "Start kubelet");
        }
    }
}

#[test]
fn a_running_cluster_asks_only_what_changes() {
    let mut cluster = testing::cluster();
    let world = World::running(&cluster);
    assert_eq!(asked(&world, &cluster), [""; 0]);
    cluster.settings.tuning.kube_proxy.insert("healthzBindAddress".into(), json!("127.0.0.1:1"));
    let mut world = world;
    for facts in world.observed.facts.values_mut() {
        facts.installation.runtime =
            Some(quorate_model::observed::Runtime { name: "containerd".into(), ..Default::default() });
    }
    assert_eq!(asked(&world, &cluster), ["kube-proxy"]);
}

#[test]
fn an_answer_is_a_finding_only_if_it_is_about_a_setting() {
    let mut cluster = testing::cluster();
    cluster.settings.tuning.api_server.args.insert("proxy-password".into(), "hunter\"2".into());
    let plan = World::blank(&cluster).plan(&cluster);
    let origin = |key: &str| Origin { file: "c.yaml".into(), line: 7, key: key.into() };
    let paths = ["kubelet.config.maxPod", "apiServer.args.insecure-port", "apiServer.args.feature-gates"];
    let origins = Origins(paths.map(|path| (path.to_owned(), origin(path.rsplit('.').next().unwrap()))).into());
    let verdict = |name: &str, is_ours: bool, log: &str| {
        let trial = Trial { is_ours, ..(*trials(&plan).iter().find(|trial| trial.name == name).unwrap()).clone() };
        let found =
            trial.verdict(&testing::name("n1"), &Tried { has_failed: true, log: Secret::new(log) }, &origins)?;
        Some((found.severity, format!("{} | {}", found.message, found.details[0])))
    };
    let sandbox = r#"E1 1 run.go:72] "command failed" err="invalid kubeconfig: stat /x: no such file or directory""#;
    let lenient = |field| {
        format!(
            "I1 1 codec.go:1] \"Using lenient\" err=\"strict decoding error: unknown field \\\"{field}\\\"\"\n{sandbox}"
        )
    };
    let error = |text: &str| Some((Severity::Error, text.to_owned()));

    assert_eq!(verdict("kubelet", true, sandbox), None);
    assert_eq!(
        verdict("kubelet", false, &lenient("maxPod")),
        error(
            r#"kubelet 1.34.3 on n1 would ignore `maxPod` at c.yaml:7 | it says: strict decoding error: unknown field "maxPod""#
        )
    );
    assert_eq!(verdict("kubelet", false, &lenient("old")).unwrap().0, Severity::Warning);
    assert_eq!(verdict("kubelet", true, &lenient("old")).unwrap().0, Severity::Error);
    assert_eq!(
        verdict("kube-apiserver", true, "Usage:\n  --x  permission denied\nError: unknown flag: --insecure-port\n"),
        error(
            "kube-apiserver 1.34.3 on n1 rejects `insecure-port` at c.yaml:7 | it says: unknown flag: --insecure-port"
        )
    );
    let gate = verdict("kube-apiserver", true, "panic: unrecognized feature gate: Nope\n\nmain.main()").unwrap().1;
    assert!(gate.contains("`feature-gates` at c.yaml:7"), "{gate}");
    let secret =
        verdict("kube-apiserver", true, r#"Error: invalid argument "hunter\"2" for "--proxy-password""#).unwrap().1;
    assert!(secret.contains("<hidden>") && !secret.contains("hunter"), "{secret}");
}
