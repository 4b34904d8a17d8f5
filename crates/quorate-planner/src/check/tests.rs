use quorate_model::base::{Code, Finding, Role, StaticPod, Version};
use quorate_model::cluster::Cluster;
use quorate_model::observed::{Contents, Facts, HostContents, Inspection, Observation, Route};
use quorate_model::spec::{Origins, Spec};
use quorate_model::stored::Claim;

use super::*;
use crate::render::desired::DesiredState;
use crate::testing;
use crate::testing::{World, name};

fn joined(cluster: &Cluster) -> Observation {
    let mut observed = World::blank(cluster).observed;
    observed.facts.iter_mut().for_each(|(name, facts)| facts.record = Some(testing::record(&cluster.hosts[name])));
    observed
}

fn n2(observed: &mut Observation) -> &mut Facts {
    observed.facts.get_mut(&name("n2")).unwrap()
}

/// "code on host", with "?" after a warning.
fn said(findings: &[Finding]) -> Vec<String> {
    let one = |finding: &Finding| {
        let host = finding.hosts.first().map(|host| format!(" on {host}")).unwrap_or_default();
        format!("{}{host}{}", finding.code.as_str(), if finding.is_error() { "" } else { "?" })
    };
    findings.iter().map(one).collect()
}

#[test]
fn each_fault_of_a_host_is_blamed_on_that_host() {
    let route = |to: &str| Route { destination: to.parse().unwrap(), gateway: None, interface: "docker0".into() };
    let after = |change: &dyn Fn(&mut Facts)| {
        let cluster = testing::cluster();
        let mut observed = World::blank(&cluster).observed;
        observed.facts.values_mut().for_each(|facts| facts.routes.push(route("0.0.0.0/0")));
        change(n2(&mut observed));
        said(&hosts::findings(&cluster, &Origins::default(), &observed))
    };
    assert_eq!(after(&|facts| facts.routes.push(route("172.17.0.0/16"))), [""; 0]);
    assert_eq!(after(&|facts| facts.routes.push(route("10.244.8.0/24"))), ["range-overlap on n2"]);
    assert_eq!(after(&|facts| facts.nameservers = None), ["resolver-missing on n2"]);
    assert_eq!(after(&|facts| facts.nameservers = Some(vec![[127, 0, 0, 1].into()])), ["resolver-loop on n2"]);
    assert_eq!(after(&|facts| facts.system.missing_cgroups = ["memory".into()].into()), ["cgroup-missing on n2"]);
    assert_eq!(after(&|facts| facts.tools.retain(|tool| tool == "mount")), ["tool-missing on n2"]);
    assert_eq!(after(&|facts| facts.kernel = "5.4.0-generic".into()), ["kernel-old on n2"]);
    assert_eq!(after(&|facts| facts.memory_bytes = 1 << 30), ["memory-low on n2?"]);
    assert_eq!(after(&|facts| facts.clock_ms = -30_000), ["clock-skew on n2?"]);
    assert_eq!(after(&|facts| facts.clock_ms = 600_000), ["clock-skew on n2"]);
}

#[test]
fn only_another_installation_is_foreign() {
    let cluster = testing::cluster();
    let (host, mut observed) = (&cluster.hosts[&name("n2")], World::blank(&cluster).observed);
    let with = |facts: &Facts, paths: &[&str]| {
        let paths: std::collections::BTreeSet<String> = paths.iter().map(|path| (*path).to_owned()).collect();
        let seen = Inspection { present: paths.clone(), listed: paths, ..Inspection::default() };
        said(&foreign::findings(&cluster, host, &DesiredState::of(&cluster, None, host), facts, &seen))
    };
    let facts = n2(&mut observed);
    assert_eq!(with(facts, &["/etc/kubernetes/audit.yaml", "/usr/local/bin/kubectl", "/opt/cni/bin/bridge"]), [""; 0]);
    for path in [
        "/var/lib/etcd",
        "/etc/kubernetes/pki",
        "/etc/kubernetes/admin.conf",
        "/etc/cni/net.d/10-calico.conflist",
        "/usr/local/bin/kubelet",
    ] {
        assert_eq!(with(facts, &[path]), ["foreign-state on n2"], "{path}");
    }
    facts.listening.insert(6443, Some("haproxy".into()));
    assert_eq!(with(facts, &[]), ["port-in-use on n2"]);
}

#[test]
fn hosts_must_be_the_files_one_cluster() {
    let check = |cluster: &str, change: &dyn Fn(&mut Claim)| {
        let mut observed = joined(&testing::cluster());
        change(&mut n2(&mut observed).record.as_mut().unwrap().claim);
        said(&identity::findings(&Spec { name: cluster.into(), ..Spec::default() }, &Origins::default(), &observed))
    };
    assert_eq!(check("prod", &|_| ()), [""; 0]);
    assert_eq!(check("staging", &|_| ()), ["other-cluster on n1"]);
    assert_eq!(check("prod", &|claim| claim.cluster.id = "ffff".into()), ["two-clusters on n1"]);
    assert_eq!(check("prod", &|claim| claim.name = name("old")), ["host-renamed on n2"]);
}

#[test]
fn a_dead_host_stops_a_founding_but_not_a_cluster() {
    let cluster = testing::cluster();
    for (mut observed, wanted) in
        [(World::blank(&cluster).observed, "host-unreachable"), (joined(&cluster), "host-unreachable?")]
    {
        observed.unreachable.insert(name("n9"), Code::HostUnreachable.error("", ""));
        assert_eq!(said(&identity::unreachable(&Spec::default(), &observed)), [wanted]);
    }
}

#[test]
fn what_cannot_change_is_refused() {
    let running = testing::cluster();
    let mut observed = joined(&running);
    for host in ["n2", "n3"] {
        let record = observed.facts.get_mut(&name(host)).unwrap().record.as_mut().unwrap();
        record.owned.files.insert(StaticPod::ApiServer.manifest_path());
    }
    let after = |change: &dyn Fn(&mut Cluster)| {
        let mut cluster = running.clone();
        change(&mut cluster);
        said(&changes::findings(&cluster, &Origins::default(), &observed))
    };
    assert_eq!(after(&|cluster| cluster.settings.endpoint = None), [""; 0]);
    assert_eq!(after(&|cluster| cluster.settings.versions.kubernetes = Version::new(1, 35, 0)), [""; 0]);
    assert_eq!(after(&|cluster| cluster.settings.services = "10.0.0.0/16".parse().unwrap()), ["setting-fixed"]);
    let demoted =
        |cluster: &mut Cluster, host| cluster.hosts.get_mut(&name(host)).unwrap().roles = [Role::Worker].into();
    assert_eq!(after(&|cluster| demoted(cluster, "n2")), [""; 0]);
    assert_eq!(
        after(&|cluster| ["n2", "n3"].into_iter().for_each(|host| demoted(cluster, host))),
        ["role-removed on n2", "role-removed on n3"]
    );
}

#[test]
fn the_odd_copy_of_a_key_is_blamed() {
    let holding = |(host, digest): (&str, &str)| {
        let mut contents = HostContents::default();
        contents.keys.shared.insert("ca.crt".into(), digest.into());
        (name(host), contents)
    };
    let hosts = [("n1", "a"), ("n2", "b"), ("n3", "a")].map(holding).into();
    assert_eq!(said(&keys::findings(&Contents { hosts, ..Contents::default() })), ["keys-differ on n2"]);
}
