use std::collections::BTreeSet;

use quorate_model::base::{Finding, Role};
use quorate_model::cluster::{CONTROL_PLANE, Cluster, ProxyVariables};
use quorate_model::observed::{Firewalld, PolicyState, Ufw};
use quorate_model::spec::{FirewallPolicy, SelinuxPolicy, SwapPolicy};
use serde_json::json;

use super::findings;
use crate::plan::{self, Action, Plan, Step};
use crate::render::host_policy::firewall::Pending;
use crate::testing;
use crate::testing::{World, name};

fn opening() -> Cluster {
    let mut cluster = testing::cluster();
    cluster.settings.host_policy.firewall = Some(FirewallPolicy::Open);
    cluster
}

fn with_ufw(rules: &[(&str, bool)]) -> PolicyState {
    let rules = rules.iter().map(|(rule, is_own)| ((*rule).to_owned(), *is_own)).collect();
    PolicyState { ufw: Some(Ufw { rules, has_ipv6: true }), ..PolicyState::default() }
}

/// Blank hosts, of which n2 has this state.
fn world(cluster: &Cluster, policy: PolicyState) -> World {
    let mut world = World::blank(cluster);
    world.contents.hosts.get_mut(&name("n2")).unwrap().policy = policy;
    world
}

fn pending(cluster: &Cluster, host: &str, seen: &PolicyState) -> Pending {
    Pending::of(cluster, &cluster.hosts[&name(host)], &World::blank(cluster).observed, seen)
}

fn planned(cluster: &Cluster, policy: PolicyState) -> Plan {
    plan::converge(&world(cluster, policy).inputs(cluster))
}

fn reported(cluster: &Cluster, policy: PolicyState) -> Vec<Finding> {
    let World { observed, contents } = world(cluster, policy);
    findings(cluster, &observed, &contents, &BTreeSet::new())
}

#[test]
fn etcd_is_opened_to_its_peers_alone_and_others_rules_stay() {
    let old = "allow from 198.18.1.99 to any port 2380 proto tcp";
    let found =
        pending(&opening(), "n1", &with_ufw(&[("allow 22/tcp", false), ("allow 6443/tcp", false), (old, true)]));
    let expected = [
        "allow from 198.18.1.12 to any port 2379 proto tcp",
        "allow from 198.18.1.13 to any port 2379 proto tcp",
        "allow from 198.18.1.12 to any port 2380 proto tcp",
        "allow from 198.18.1.13 to any port 2380 proto tcp",
        "allow from 198.18.1.0/24 to any port 6446 proto tcp",
        "allow from 198.18.1.0/24 to any port 10250 proto tcp",
        "allow from 10.244.0.0/16",
        "route allow from 10.244.0.0/16",
        "route allow to 10.244.0.0/16",
    ];
    assert_eq!(found.ufw_add, expected);
    assert_eq!(found.ufw_remove, [old]);
    assert_eq!(pending(&opening(), "n4", &with_ufw(&[])).ufw_add, expected[4..]);
    assert_eq!(pending(&testing::cluster(), "n1", &with_ufw(&[(old, true)])), Pending::default());
}

#[test]
fn a_control_plane_that_the_file_leaves_out_is_not_cut_off() {
    let cluster = opening();
    let mut observed = World::blank(&cluster).observed;
    let status = json!({"addresses": [{"type": "InternalIP", "address": "198.18.7.7"}]});
    let node = testing::object(json!({"metadata": {"labels": {CONTROL_PLANE: ""}}, "status": status}));
    observed.nodes = Some([(name("n7"), node)].into());
    let rules = Pending::of(&cluster, &cluster.hosts[&name("n1")], &observed, &with_ufw(&[])).ufw_add;
    for port in [2379, 10250] {
        assert!(rules.contains(&format!("allow from 198.18.7.7 to any port {port} proto tcp")), "{rules:?}");
    }
}

#[test]
fn firewalld_is_reloaded_until_it_runs_with_the_policies() {
    let firewalld = Some(Firewalld { has_policies: true, is_stale: false });
    let mut seen = PolicyState { firewalld, ..PolicyState::default() };
    seen.files = pending(&opening(), "n1", &seen).firewalld.into_iter().map(|file| (file.path.clone(), file)).collect();
    assert!(seen.files.len() == 2 && !pending(&opening(), "n1", &seen).opens());
    let mut grown = opening();
    grown.hosts.insert(name("n5"), testing::host(5, &[Role::Worker]));
    assert!(!pending(&grown, "n1", &seen).opens());
    seen.firewalld.as_mut().unwrap().is_stale = true;
    assert!(pending(&opening(), "n1", &seen).opens());
}

#[test]
fn etcd_and_the_kubelets_wait_for_the_proof_of_opened_ports() {
    let plan = planned(&opening(), with_ufw(&[]));
    let one = |kind| plan.steps.iter().find(|step| step.action.kind() == kind).unwrap();
    let (opened, proof) = (one("set-firewall"), one("prove-paths"));
    assert_eq!(proof.needs, [opened.id].into());
    let waits = |step: &&Step| step.action.kind() == "found-etcd" || step.action.summary() == "Start kubelet";
    assert_eq!(plan.steps.iter().filter(waits).filter(|step| step.needs.contains(&proof.id)).count(), 3 + 4);
}

#[test]
fn swap_and_selinux_change_only_when_asked_and_never_from_a_container() {
    let seen =
        PolicyState { swap_is_on: true, selinux_enforces: true, has_network_manager: true, ..Default::default() };
    let kinds = |cluster: &Cluster| {
        let steps = planned(cluster, seen.clone()).steps.into_iter().filter(|step| step.host == Some(name("n2")));
        steps
            .filter(|step| matches!(step.action, Action::SetPolicy { .. }))
            .map(|it| it.action.kind())
            .collect::<Vec<_>>()
    };
    let mut cluster = testing::cluster();
    assert_eq!(kinds(&cluster), ["configure-network-manager"]);
    assert_eq!(reported(&cluster, seen.clone())[0].code.as_str(), "selinux-enforcing");
    cluster.settings.host_policy.swap = Some(SwapPolicy::Disable);
    cluster.settings.host_policy.selinux = Some(SelinuxPolicy::Permissive);
    assert_eq!(kinds(&cluster), ["configure-network-manager", "disable-swap", "set-selinux"]);
    cluster.hosts.get_mut(&name("n2")).unwrap().platform = testing::system_container();
    assert_eq!(kinds(&cluster), ["configure-network-manager"]);
}

#[test]
fn a_proxy_that_would_catch_etcds_traffic_is_named_without_its_password() {
    let proxied = |no_proxy: &str| ProxyVariables::parse(["HTTPS_PROXY=http://me:hunter2@p.test", no_proxy]);
    let by_systemd = |no_proxy| PolicyState { systemd_proxy: proxied(no_proxy), ..PolicyState::default() };
    let found = reported(&testing::cluster(), by_systemd("no_proxy=198.18.1.11,198.18.1.12"));
    assert!(found.len() == 1 && found[0].code.as_str() == "proxy-inherited" && found[0].is_error());
    assert!(found[0].message.contains("reach 198.18.1.13 ") && !found[0].message.contains("hunter2"));
    assert_eq!(reported(&testing::cluster(), by_systemd("NO_PROXY=198.18.0.0/16")), []);
    let found = reported(&testing::cluster(), PolicyState { login_proxy: proxied(""), ..PolicyState::default() });
    assert!(found.len() == 1 && !found[0].is_error());
}
