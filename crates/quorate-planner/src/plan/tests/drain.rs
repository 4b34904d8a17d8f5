//! What a plan says of the pods that it evicts.

use quorate_model::observed::pod::*;
use quorate_model::observed::{Budget, Pod};
use serde_json::Value;

use super::*;

fn pod(name: &str, more: Value) -> Pod {
    let owner = json!([{"kind": "ReplicaSet", "controller": true}]);
    let metadata =
        json!({"name": name, "namespace": "db", "uid": name, "labels": {"app": name}, "ownerReferences": owner});
    let mut pod = json!({"metadata": metadata, "spec": {"nodeName": "n4"}});
    quorate_model::base::json::merge_patch(&mut pod, more.as_object().unwrap());
    testing::object(pod)
}

fn budget(selector: Value) -> Budget {
    testing::object(json!({"metadata": {"name": "b", "namespace": "db"}, "spec": {"selector": selector},
        "status": {"disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1}}))
}

#[test]
fn a_plan_names_what_its_drains_delete_and_only_their_budgets() {
    let cluster = testing::cluster();
    let mut plan = maintenance::reboot(
        &cluster,
        &World::running(&cluster).observed,
        &[name("n4")].into(),
        &[].into(),
        &Action::Reboot { command: None },
    );
    let pods = vec![
        pod("bare", json!({"metadata": {"ownerReferences": [{"kind": "ConfigMap"}]}})),
        pod("done", json!({"metadata": {"ownerReferences": null}, "status": {"phase": "Succeeded"}})),
        pod("cache", json!({"spec": {"volumes": [{"emptyDir": {}}]}})),
    ];
    let budgets = ["cache", "elsewhere"].map(|app| budget(json!({"matchLabels": {"app": app}})));
    let findings = plan.weigh_drains(&[(name("n4"), pods)].into(), &budgets);
    assert_eq!(Vec::from_iter(plan.losses().map(|loss| loss.id())), ["bare"]);
    assert_eq!(plan.steps[0].deletes, ["the emptyDir volumes of db/cache on n4"]);
    assert_eq!(Vec::from_iter(findings.iter().map(|finding| &finding.hosts)), [&[name("n4")]]);
}

#[test]
fn a_budget_selects_as_the_api_does() {
    let selects = |selector| pod("a", json!({})).is_under(&budget(selector));
    let term = |key, operator| json!({"matchExpressions": [{"key": key, "operator": operator, "values": ["a"]}]});
    let hits = [json!({}), term("app", "In"), term("x", "NotIn"), term("app", "Exists"), term("x", "DoesNotExist")];
    let misses = [json!(null), term("x", "In"), term("app", "NotIn"), term("x", "Exists"), term("app", "DoesNotExist")];
    assert_eq!((hits.map(selects), misses.map(selects)), ([true; 5], [false; 5]));
}

#[test]
fn a_pod_is_starting_until_it_is_ready_stuck_or_old() {
    let waiting = |reason| json!({"status": {"containerStatuses": [{"state": {"waiting": {"reason": reason}}}]}});
    assert!(pod("a", waiting("ContainerCreating")).is_starting(600));
    assert!(!pod("a", json!({})).is_starting(LONGEST_START));
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    for other in [waiting("CrashLoopBackOff"), ready, json!({"spec": {"nodeName": null}})] {
        assert!(!pod("a", other).is_starting(0));
    }
}
