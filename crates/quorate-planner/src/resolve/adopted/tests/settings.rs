//! The settings that have fields of their own are carried, and can be changed.

use std::collections::BTreeMap;

use quorate_model::base::{AUDIT_POLICY, OIDC_CA};
use serde_json::Value;

use super::*;
use crate::check::changes;
use crate::render::adopted::objects::{COREFILE, KUBE_PROXY, KUBE_PROXY_CONFIG};
use crate::resolve::validate;

const THEIR_FLAGS: &str = "    - --audit-policy-file=/etc/keys/policy.yaml\n    - --audit-log-path=/etc/keys/log\n    \
    - --audit-log-maxage=9\n    - --oidc-issuer-url=https://id.example.org\n    - --oidc-client-id=k\n    \
    - --oidc-ca-file=/etc/keys/oidc.crt\n";

/// It does not encrypt.
fn tuned(number: u8) -> Files {
    control_plane(number)
        .replacing("    - --encryption-provider-config=/etc/keys/encryption.yaml\n", THEIR_FLAGS)
        .replacing("    - name: TOKEN\n", "    - name: GOGC\n      value: \"50\"\n    - name: TOKEN\n")
        .replacing("--snapshot-count=10000", "--quota-backend-bytes=8589934592\n    - --election-timeout=5000")
        .replacing("maxPods: 50", &format!("maxPods: 5{number}"))
}

fn world_of(disks: impl IntoIterator<Item = Files>) -> World {
    World::edited(disks, |observed, seen| {
        let objects = seen.objects.as_mut().unwrap();
        objects.insert(COREFILE.into(), json!({"data": {"Corefile": ".:53 {\n  forward . 192.0.2.1\n}\n"}}));
        let config = &mut objects.get_mut(KUBE_PROXY_CONFIG).unwrap()["data"]["config.conf"];
        *config = json!(config.as_str().unwrap().replace("min: null", "min: 7"));
        let node = observed.nodes.as_mut().unwrap().get_mut(&name("n1")).unwrap();
        node.metadata.labels =
            crate::testing::object(json!({CONTROL_PLANE: "", "disk": "ssd", "nvidia.com/gpu.count": "1"}));
        let taints = &mut node.spec.taints;
        taints.push(crate::testing::object(
            json!({"key": "slow", "effect": "NoExecute", "timeAdded": "2020-01-01T00:00:00Z"}),
        ));
        taints.push(crate::testing::object(json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})));
    })
}

fn world() -> World {
    world_of([tuned(1), tuned(2)])
}

fn api_flags(plan: &Plan) -> BTreeMap<String, String> {
    flags(&container(&parse_yaml(&written(plan, "n1", API_SERVER)))["command"])
}

fn for_kubeadm(plan: &Plan) -> String {
    let mut files = plan.steps.iter().flat_map(|step| step.action.files()).map(|change| &change.after);
    files.find(|file| file.path.contains("kubeadm-config")).unwrap().text.clone()
}

fn codes(world: &World, fields: Value) -> Vec<(&'static str, bool)> {
    let (spec, origins) = (world.spec(fields), Origins::default());
    let cluster = resolve(&spec, &origins, &world.observed).cluster;
    let mut findings = validate::settings_findings(&spec, &origins, &cluster.settings);
    findings.extend(changes::findings(&cluster, &origins, &world.observed));
    findings.retain(|finding| finding.code.as_str() != "versions-not-run");
    findings.iter().map(|finding| (finding.code.as_str(), finding.is_error())).collect()
}

#[test]
fn each_setting_comes_out_in_its_field_and_asks_for_nothing() {
    let world = world();
    let file = spec::to_json(&world.spec(json!({})));
    let oidc = json!({"issuerUrl": "https://id.example.org", "clientId": "k"});
    assert_eq!(file["security"], json!({"audit": {"enabled": true, "maxAge": 9}, "oidc": oidc}));
    assert_eq!(file["apiServer"], json!({"args": {"event-ttl": "2h"}, "env": {"GOGC": "50"}}));
    assert_eq!(
        json!([file["etcd"]["quota"], file["etcd"]["electionTimeout"], file["etcd"]["args"]]),
        json!(["8Gi", 5000, null])
    );
    assert_eq!(file["kubeProxy"], json!({"config": {"conntrack": {"min": 7}}}));
    assert_eq!(file["dns"]["upstreams"], json!(["192.0.2.1"]));
    let [first, second] = [0, 1].map(|index| &file["hosts"][index]);
    assert_eq!(
        json!([first["labels"], first["taints"]]),
        json!([{"disk": "ssd"}, [{"key": "slow", "effect": "NoExecute"}]])
    );
    assert_eq!([first, second].map(|host| &host["kubelet"]["config"]["maxPods"]), [51, 52]);
    let plan = world.plan(json!({}));
    assert!(plan.steps.is_empty() && plan.findings.is_empty(), "{plan:#?}");
}

#[test]
fn their_policy_and_ca_stay_until_one_is_written() {
    let kept = api_flags(&world().plan(json!({"security": {"audit": {"maxAge": 3}, "oidc": {"clientId": "l"}}})));
    let watched = ["audit-log-maxage", "audit-log-path", "audit-policy-file", "oidc-ca-file"];
    assert_eq!(watched.map(|flag| &kept[flag]), ["3", "/etc/keys/log", "/etc/keys/policy.yaml", "/etc/keys/oidc.crt"]);

    let plan = world().plan(json!({"security": {"audit": {"policy": "ours"}, "oidc": {"ca": "PEM"}}}));
    let moved = api_flags(&plan);
    assert_eq!(watched.map(|flag| &moved[flag]), ["9", "/etc/keys/log", AUDIT_POLICY, OIDC_CA]);
    assert_eq!(written(&plan, "n2", AUDIT_POLICY), "ours");
    for text in [written(&plan, "n2", API_SERVER), for_kubeadm(&plan)] {
        assert!(text.contains(&format!("mountPath: {AUDIT_POLICY}")), "{text}");
    }

    let off = api_flags(&world().plan(json!({"security": {"audit": {"enabled": false}, "oidc": {"enabled": false}}})));
    assert!(off.keys().all(|flag| !flag.starts_with("audit-") && !flag.starts_with("oidc-")), "{off:?}");
}

#[test]
fn encryption_comes_in_stages_and_kubeadm_is_told() {
    let plan = world().plan(json!({"security": {"encryptSecrets": true}}));
    let kinds: Vec<&str> = plan.steps.iter().map(|step| step.action.kind()).collect();
    assert_eq!(kinds.iter().filter(|kind| **kind == "restart-pod").count(), 4, "{kinds:?}");
    let told = plan.steps.iter().rfind(|step| step.action.kind() == "patch-object").unwrap();
    assert!(follows(&plan, told, &|step| step.action.kind() == "rewrite-secrets"));
    assert!(for_kubeadm(&plan).contains("/etc/kubernetes/pki/quorate-encryption.yaml"));
}

#[test]
fn a_pod_that_has_its_keys_elsewhere_gets_their_usual_folder_too() {
    let moved = tuned(1).0[API_SERVER].replace("Path: /etc/kubernetes/pki", "Path: /etc/kubernetes/ssl");
    let plan =
        world_of([tuned(1).with(&[(API_SERVER, &moved)])]).plan(json!({"security": {"kubeletCertificates": true}}));
    let text = written(&plan, "n1", API_SERVER);
    assert!(
        text.contains("kubelet-certificate-authority") && text.contains("mountPath: /etc/kubernetes/pki\n"),
        "{text}"
    );
}

#[test]
fn kube_proxys_new_configuration_is_proved_and_can_be_undone() {
    let plan = world().plan(json!({"kubeProxy": {"config": {"conntrack": {"min": 8}}}}));
    let proof = plan.steps.iter().find(|step| step.action.kind() == "prove-kube-proxy").unwrap();
    assert!(follows(&plan, proof, &|step| step.action.summary() == "Restart kube-proxy"));
    let waits = |step: &Step| matches!(&step.action, Action::PatchObject(it) if it.path == KUBE_PROXY && it.is_awaited);
    assert!(!follows(&plan, proof, &waits) && plan.steps.iter().any(waits), "a stall must not skip the undoing");
    let Action::ProveKubeProxy { undo } = &proof.action else { panic!() };
    assert!(json!(undo).to_string().contains("min: 7"));
    assert!(
        plan.steps
            .iter()
            .filter(|step| step.action.kind() == "record-settings")
            .all(|record| { follows(&plan, record, &|step| step.id == proof.id) })
    );
}

#[test]
fn what_cannot_work_is_refused_with_its_reason() {
    let encrypted = World::of([control_plane(1)]);
    assert_eq!(codes(&encrypted, json!({"security": {"encryptSecrets": false}})), [("encryption-foreign", true)]);
    let as_it_is = json!({"security": {"encryptSecrets": true}});
    assert_eq!(codes(&encrypted, as_it_is.clone()), [("encryption-replaced", false)]);
    let plan = encrypted.plan(as_it_is);
    assert!(plan.steps.is_empty() && plan.findings.is_empty(), "{plan:#?}");

    let naming = |path: &str| codes(&encrypted, json!({"apiServer": {"args": {"token-auth-file": path}}}));
    assert_eq!((naming("/etc/keys/tokens"), naming("/etc/other/tokens")), (vec![], vec![("path-not-mounted", true)]));
    assert_eq!(codes(&world(), json!({"etcd": {"dataDir": "/data/etcd"}})), [("setting-fixed", true)]);
    let twice = json!({"etcd": {"args": {"election-timeout": "4000"}}});
    assert_eq!(codes(&world(), twice), [("field-overridden", false)]);

    let mut full = world();
    full.observed.etcd.hosts.get_mut(&name("n2")).unwrap().status.as_mut().unwrap().db_size = 3 << 30;
    let with_quota = |quota: &str| codes(&full, json!({"etcd": {"quota": quota}}));
    assert_eq!((with_quota("4Gi"), with_quota("3Gi")), (vec![], vec![("quota-too-small", true)]));
}
