use quorate_model::base::json::lay_over;
use quorate_model::cluster::Cluster;
use quorate_model::cluster::addons::*;
use quorate_model::observed::releases::State;
use quorate_model::observed::{Contents, Event, Object, Observation, Observed, Pod, Workload};
use quorate_model::spec::chart::Chart;
use quorate_model::spec::{Origin, Origins, Spec, parse};
use serde_json::{Value, json};

use crate::diagnose::rollout;
use crate::diagnose::stuck::{Cause, explain, refused};
use crate::plan::{self, Inputs, Plan};
use crate::resolve::addons::{drop_default_dns_cache, measure_mtu};
use crate::testing::{name, object};
use crate::{resolve, testing};

const HOSTS: &str = "hosts: [{name: n1, roles: [control-plane, etcd]}, {name: n2, roles: [worker]}]";

/// Two blank hosts in two subnets, of which the second has the lower MTU.
fn observed() -> Observation {
    let mut observed = Observation::default();
    let mut far = testing::facts(&[("wg0", "198.18.2.12/24")]);
    far.addresses[0].mtu = 1420;
    observed.facts.extend([(name("n1"), testing::facts(&[("eth0", "198.18.1.11/24")])), (name("n2"), far)]);
    observed.etcd.hosts.extend(["n1", "n2"].map(|host| (name(host), Default::default())));
    observed
}

fn spec(rest: &str) -> Spec {
    let mut spec =
        parse("c.yaml", format!("apiVersion: quorate/v1\nname: a\n{HOSTS}\n{rest}").as_bytes()).unwrap().spec;
    spec.hosts[0].address = "198.18.1.11".parse().ok();
    spec.hosts[1].address = "198.18.2.12".parse().ok();
    spec
}

fn cluster(rest: &str) -> Cluster {
    resolve::resolve(&spec(rest), &Default::default(), &observed()).cluster
}

fn plan(cluster: &Cluster, addons: Observed) -> Plan {
    let hosts = cluster.hosts.keys().map(|name| (name.clone(), Default::default())).collect();
    let contents = Contents { hosts, addons, ..Default::default() };
    plan::converge(&Inputs { cluster, observed: &observed(), contents: &contents, archives: &[].into(), fresh_id: "a" })
}

fn addon_steps(plan: &Plan) -> Vec<String> {
    plan.steps.iter().filter(|step| step.action.kind().ends_with("-addon")).map(|step| step.action.summary()).collect()
}

/// The Secret that Helm makes for Quorate's call, with `more` labels.
fn revision(release: &Release, number: u64, status: &str, more: Value) -> Value {
    let mut labels = json!(release.request(release.chart.clone().unwrap(), number).labels);
    lay_over(&mut labels, &json!({"name": release.name, "version": number.to_string(), "status": status}));
    lay_over(&mut labels, &more);
    json!({"metadata": {"name": format!("r{number}"), "namespace": release.namespace, "labels": labels}})
}

fn state(release: &Release, revisions: &[Value]) -> State {
    Observed { revisions: object(json!(revisions)), ..Observed::default() }.state(release)
}

fn own_chart(fields: &str) -> Release {
    releases(&cluster(&format!("addons: {{a: {{chart: a, version: 1.0.0, {fields}}}}}"))).remove(0)
}

#[test]
fn the_network_comes_first_and_the_rest_as_declared() {
    let addons = "addons: {z: {version: 1.0.0}, metallb: {pools: {p: 198.18.1.200}}, flannel: {}, a: {version: 2.0.0}}";
    let cluster = cluster(&format!("network: {{plugin: flannel}}\n{addons}"));
    let plan = plan(&cluster, Observed::default());
    let installed: Vec<&str> = plan.installs().map(|release| release.name.as_str()).collect();
    assert_eq!(installed, ["flannel", "z", "metallb", "metallb-pools", "a"]);
    let steps: Vec<_> = plan.steps.iter().filter(|step| step.action.kind().ends_with("-addon")).collect();
    assert!(steps.windows(2).all(|pair| pair[1].needs.contains(&pair[0].id)));
    let mut nodes = plan.steps.iter().filter(|step| step.action.kind() == "await-node");
    assert!(nodes.all(|step| step.needs.contains(&steps[1].id)));
    let file_of = |release: Release| match release.chart {
        Some(Chart::Published(chart)) => Some(chart.file_names()[0].clone()),
        _ => None,
    };
    let files: Vec<String> = releases(&cluster).into_iter().filter_map(file_of).collect();
    assert_eq!(files, ["flannel-0.28.9.tgz", "z-1.0.0.tgz", "metallb-0.16.1.tgz", "a-2.0.0.tgz"]);
}

#[test]
fn values_reach_no_plan_record_or_message() {
    let cluster = cluster("network: {plugin: cilium}\naddons: {cilium: {values: {a: [{key: hunter22}]}}}");
    let plan = plan(&cluster, Observed::default());
    assert!(!format!("{:?} {:?}", plan.steps, cluster.settings).contains("hunter22"));
    assert_eq!(releases(&cluster)[0].without_secrets("bad hunter22, aHVudGVyMjI="), "bad <hidden>, <hidden>");
}

#[test]
fn each_network_gets_the_lowest_mtu_in_its_own_terms() {
    for (plugin, pointer, mtu) in [
        ("cilium", "/MTU", 1420),
        ("flannel", "/flannel/mtu", 1420),
        ("calico", "/installation/calicoNetwork/mtu", 1370),
    ] {
        let mut cluster = cluster(&format!("network: {{plugin: {plugin}}}"));
        let mut without_it = observed();
        without_it.facts.remove(&name("n2"));
        measure_mtu(&mut cluster, &without_it);
        assert_eq!(releases(&cluster)[0].all_values().pointer(pointer), Some(&json!(mtu)), "{plugin}");
    }
}

#[test]
fn only_a_node_on_a_pools_network_announces_it() {
    let cluster = cluster("addons: {metallb: {pools: {near: 198.18.1.200, routed: 10.9.0.0/28}}}");
    let labels = |host| json!(crate::render::node::pool_labels(&cluster, &observed(), &cluster.hosts[&name(host)]));
    assert_eq!(labels("n1"), json!({"pool.quorate/near": "true", "pool.quorate/routed": "true"}));
    assert_eq!(labels("n2"), json!({"pool.quorate/near": "false", "pool.quorate/routed": "true"}));
}

#[test]
fn a_pool_that_nobody_would_announce_is_reported() {
    for (fields, fault) in [
        ("pools: {a: 10.9.0.0/28}", Some("is on no node's network")),
        ("pools: {a: 198.18.1.200}", Some("is on no worker's network")),
        ("pools: {a: 198.18.1.200}, values: {speaker: {ignoreExcludeLB: true}}", None),
        ("pools: {a: 198.18.2.200}", None),
    ] {
        let cluster = cluster(&format!("addons: {{metallb: {{{fields}}}}}"));
        match (&crate::check::addons::findings(&cluster, &Default::default(), &observed())[..], fault) {
            ([], None) => {}
            ([only], Some(fault)) if only.code.as_str() == "pool-off-network" && only.message.contains(fault) => {}
            (findings, _) => panic!("{fields}: {findings:?}"),
        }
    }
}

#[test]
fn two_subnets_need_a_tunnel() {
    for (rest, is_reported) in [
        ("network: {plugin: flannel}", false),
        ("network: {plugin: flannel}\naddons: {flannel: {values: {flannel: {backend: host-gw}}}}", true),
        ("network: {plugin: cilium}\naddons: {cilium: {values: {autoDirectNodeRoutes: true}}}", true),
    ] {
        let findings = crate::check::hosts::findings(&cluster(rest), &Default::default(), &observed());
        assert_eq!(findings.iter().any(|finding| finding.code.as_str() == "not-one-network"), is_reported, "{rest}");
    }
}

#[test]
fn kubesprays_default_starts_no_dns_cache_on_a_running_cluster_or_without_its_image() {
    let settled = |line, is_running, lacks_image| {
        let origin = Origin { file: "f".into(), line, key: "enable_nodelocaldns".into() };
        let origins = Origins([("dns.localCache".to_owned(), origin)].into());
        let mut spec = spec("dns: {localCache: true}");
        let finding = drop_default_dns_cache(&mut spec, &origins, is_running, || lacks_image);
        (spec.dns.local_cache, finding.map(|finding| finding.code.as_str()))
    };
    assert_eq!(settled(0, false, false), (Some(true), None));
    assert_eq!(settled(0, true, false), (None, None));
    assert_eq!(settled(0, false, true), (None, Some("dns-cache-skipped")));
    assert_eq!(settled(7, true, true), (Some(true), None));
}

#[test]
fn what_runs_keeps_its_version_and_anothers_network_is_not_taken_over() {
    let mut running = cluster("network: {plugin: calico, kubeProxy: ipvs}\naddons: {metallb: {}}").settings;
    assert!(running.addons.strict_arp);
    running.addons.charts.insert("calico".into(), "3.30.0".into());
    assert_eq!(quorate_model::cluster::settings::resolve(&spec(""), Some(&running)), running);
    running.addons = AddonSettings::default();
    let asked = spec("network: {plugin: calico}\naddons: {calico: {version: 3.31.7}}");
    assert!(quorate_model::cluster::settings::resolve(&asked, Some(&running)).network_chart().is_none());
}

#[test]
fn a_release_is_settled_only_once_it_was_seen_to_work() {
    let release = own_chart("values: {a: 1}");
    let ready = || json!({READY_LABEL: "1"});
    let outdated = |state: State| match state {
        State::Outdated { pending, next, .. } => (pending.len(), next),
        other => panic!("{other:?}"),
    };
    let first = revision(&release, 1, "deployed", ready());
    assert_eq!(state(&release, std::slice::from_ref(&first)), State::Settled);
    assert!(matches!(state(&release, &[revision(&release, 2, "deployed", ready())]), State::Unsettled(_)));
    assert_eq!(outdated(state(&release, &[])), (0, 1));
    assert_eq!(outdated(state(&release, &[revision(&release, 1, "failed", json!({}))])), (0, 2));
    assert_eq!(outdated(state(&release, &[revision(&release, 1, "pending-install", json!({}))])), (1, 1));
    assert_eq!(outdated(state(&release, &[revision(&release, 2, "pending-upgrade", ready()), first.clone()])), (1, 2));
    assert_eq!(outdated(state(&own_chart("values: {a: 2}"), std::slice::from_ref(&first))), (0, 2));

    // Helm copies Quorate's labels to a revision that someone makes by hand.
    let by_hand = |status| revision(&release, 2, status, json!({"quorate/revision": "1", READY_LABEL: "1"}));
    assert!(matches!(state(&release, &[first.clone(), by_hand("pending-upgrade")]), State::Busy(_)));
    assert_eq!(outdated(state(&release, &[first.clone(), by_hand("deployed")])), (0, 3));
    assert_eq!(state(&own_chart("namespace: b"), &[first]), State::Elsewhere("a".into()));
}

#[test]
fn omitted_values_keep_those_that_work_and_drop_those_that_never_did() {
    let (before, mut now) = (own_chart("values: {a: 1}"), own_chart(""));
    let (worked, never) =
        ([revision(&before, 1, "deployed", json!({READY_LABEL: "1"}))], [revision(&before, 1, "deployed", json!({}))]);
    assert_eq!(state(&now, &worked), State::Settled);
    assert!(matches!(state(&now, &never), State::Outdated { .. }));
    assert!(matches!(state(&own_chart("values: {}"), &worked), State::Outdated { .. }));
    now.values.insert("replicas".into(), json!(2));
    assert_eq!(state(&now, &worked), State::ValuesOmitted);
}

#[test]
fn what_others_installed_is_left_alone_with_all_that_belongs_to_it() {
    let cluster = cluster("addons: {metallb: {pools: {p: 198.18.1.200}}, a: {version: 1.0.0}}");
    let wanted = releases(&cluster);
    let by_helm = vec![revision(&wanted[0], 1, "deployed", json!({"quorate/digest": null}))];
    let by_manifest = Observed::signs(&wanted).into_iter().map(|path| (path.to_owned(), Workload::default())).collect();
    for observed in [
        Observed { revisions: object(json!(by_helm)), ..Observed::default() },
        Observed { signs: by_manifest, ..Observed::default() },
    ] {
        let plan = plan(&cluster, observed);
        assert_eq!(Vec::from_iter(plan.findings.iter().map(|finding| finding.code.as_str())), ["addon-foreign"]);
        assert_eq!(addon_steps(&plan), ["Install a 1.0.0 in a", "Wait for a"]);
    }
}

fn pod(container: Value) -> Value {
    let mut status = json!({"name": "c", "image": "a.test/b:1", "restartCount": 0});
    lay_over(&mut status, &container);
    json!({"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": {"nodeName": "n1"}, "status": {"containerStatuses": [status]}})
}

fn event(reason: &str, second: u8, message: &str) -> Event {
    let kind = if reason.starts_with("Failed") { "Warning" } else { "Normal" };
    object(
        json!({"involvedObject": {"uid": "u"}, "type": kind, "reason": reason, "message": message, "lastTimestamp": format!("00:{second:02}")}),
    )
}

#[test]
fn a_cause_is_named_and_only_a_lasting_one_ends_the_wait() {
    let waiting = |reason: &str| pod(json!({"state": {"waiting": {"reason": reason, "message": "Back-off"}}}));
    let crashed = |restarts: u8| {
        let ended = json!({"terminated": {"exitCode": 2, "reason": "Error"}});
        pod(json!({"restartCount": restarts, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": ended}))
    };
    let mut unplaced = pod(json!({}));
    unplaced["status"]["conditions"] =
        json!([{"type": "PodScheduled", "status": "False", "message": "Insufficient cpu. preemption: no"}]);
    let answer = |words: &str| vec![event("Failed", 1, &format!("Failed to pull image \"a.test/b:1\": {words}"))];
    let cases = [
        (waiting("ImagePullBackOff"), answer("a.test/b:1: not found"), Some(0), "not found"),
        (waiting("ImagePullBackOff"), answer("i/o timeout"), Some(30), "i/o timeout"),
        (waiting("ContainerCreating"), vec![event("FailedMount", 1, "no secret")], None, "no secret"),
        (
            waiting("ContainerCreating"),
            vec![event("Pulling", 2, "Pulling b"), event("FailedMount", 1, "x")],
            None,
            "Pulling b",
        ),
        (crashed(1), vec![], None, "c exits with status 2 (Error)"),
        (crashed(3), vec![], Some(0), "c exits with status 2 (Error)"),
        (unplaced, vec![], Some(30), "fits on no node: Insufficient cpu."),
    ];
    for (pod, events, lasts_after, end) in cases {
        let [stuck] = &explain(&[object(pod)], &events)[..] else { panic!("{end}") };
        assert!(stuck.lasts_after() == lasts_after && stuck.message.ends_with(end), "{stuck:?}");
    }
    assert!(
        explain(&[object(crashed(1))], &[])[0].log_path().unwrap().contains("/pods/p/log?container=c&previous=true")
    );

    let (maker, denied) =
        (object::<Object>(pod(json!({}))).metadata, event("FailedCreate", 1, "failed calling webhook \"w\""));
    assert_eq!(refused(&maker, std::slice::from_ref(&denied)).map(|stuck| stuck.cause), Some(Cause::Refused));
    assert_eq!(refused(&maker, &[denied, event("SuccessfulCreate", 2, "")]), None);
}

#[test]
fn a_rollout_counts_neither_old_pods_nor_lost_nodes() {
    let workload = |kind: &str, status: Value| {
        object::<Workload>(json!({"kind": kind, "metadata": {"name": "w"}, "spec": {"replicas": 1}, "status": status}))
    };
    let surging = workload("Deployment", json!({"replicas": 2, "updatedReplicas": 1, "availableReplicas": 1}));
    assert_eq!(rollout::lacks(&surging, 0).unwrap(), "Deployment w: 0 of 1 pods are ready");
    let agents =
        workload("DaemonSet", json!({"desiredNumberScheduled": 3, "updatedNumberScheduled": 3, "numberAvailable": 2}));
    assert!(rollout::lacks(&agents, 0).is_some() && rollout::lacks(&agents, 1).is_none());

    let made = |uid: &str, owner: &str, revision: &str| {
        let annotations = json!({"deployment.kubernetes.io/revision": revision});
        json!({"kind": "Deployment", "metadata": {"uid": uid, "ownerReferences": [{"uid": owner}], "annotations": annotations}})
    };
    let (deployment, sets) = (object(made("d", "", "2")), [made("old", "d", "1"), made("new", "d", "2")].map(object));
    let pods = [made("a", "old", ""), made("b", "new", "")].map(object::<Pod>);
    assert_eq!(rollout::present(&deployment, &sets, &pods).unwrap().1, pods[1..]);
}

#[test]
fn each_awaited_kind_of_a_manifest_is_found_at_its_own_path_alone() {
    let kinds = [
        "CustomResourceDefinition",
        "DaemonSet",
        "Deployment",
        "StatefulSet",
        "APIService",
        "ValidatingWebhookConfiguration",
        "MutatingWebhookConfiguration",
    ];
    let paths = |namespace: &str| {
        rollout::AWAITED.map(|(api, resource)| match api {
            "/apis/apps/v1" => format!("{api}/namespaces/{namespace}/{resource}/a"),
            _ => format!("{api}/{resource}/a"),
        })
    };
    for ((kind, (api, _)), own) in kinds.into_iter().zip(rollout::AWAITED).zip(paths("team")) {
        let manifest = json!({"apiVersion": api.strip_prefix("/apis/"), "kind": kind, "metadata": {"name": "a"}});
        let (name, _) =
            crate::plan::addon_losses::objects_in(&manifest.to_string(), "team").unwrap().pop_first().unwrap();
        let mut all = paths("team").into_iter().chain(paths("other"));
        assert!(all.all(|path| rollout::is_at(&name, &path) == (path == own)), "{name}");
    }
}
