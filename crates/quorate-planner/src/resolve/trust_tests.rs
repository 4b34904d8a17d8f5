use std::collections::BTreeSet;

use quorate_model::base::{Issued, NodeName, Role};
use quorate_model::cluster::{CONTROL_PLANE, Cluster};
use quorate_model::observed::trust::*;
use quorate_model::stored::Claim;

use crate::testing::{World, name};
use crate::{render, testing};

fn with_secret() -> Cluster {
    let mut cluster = testing::cluster();
    cluster.settings.tuning.api_server.env.insert("TOKEN".into(), "hunter2".into());
    cluster
}

fn trusted(cluster: &Cluster) -> BTreeSet<NodeName> {
    cluster.hosts.values().filter(|host| host.is_trusted()).map(|host| host.name.clone()).collect()
}

#[test]
fn only_a_control_plane_stores_the_control_planes_settings() {
    let cluster = with_secret();
    let stored = |host: &str| {
        let claim = Claim {
            settings: cluster.settings.clone(),
            revision: 7,
            ..testing::record(&cluster.hosts[&name(host)]).claim
        };
        serde_json::to_string(&claim.to_store()).unwrap()
    };
    assert!(stored("n1").contains("hunter2") && !stored("n4").contains("hunter2"));
}

#[test]
fn a_workers_record_steers_nothing_and_is_named() {
    let (cluster, worker) = (testing::cluster(), name("n4"));
    let mut observed = World::running(&cluster).observed;
    let mut honest = observed.clone();
    honest.trust_only(&trusted(&cluster));
    assert_eq!(findings(&honest), []);

    let claim = &mut observed.facts.get_mut(&worker).unwrap().record.as_mut().unwrap().claim;
    (claim.revision, claim.settings) = (99, with_secret().settings);
    claim.roles.insert(Role::ControlPlane);
    observed.trust_only(&observed.vouched_for(&trusted(&cluster)));
    assert_eq!(observed.running().unwrap().settings, cluster.settings);
    assert_eq!(observed.record(&worker).unwrap().claim.roles, [Role::Worker].into());
    assert!(observed.records().all(|(name, _)| *name != worker));
    let found = findings(&observed);
    assert_eq!(
        (found[0].code.as_str(), &found[0].hosts[..], found[0].details.len()),
        ("record-disagrees", &[worker][..], 2)
    );
}

#[test]
fn a_workers_certificate_gives_the_next_one_no_name() {
    let (cluster, worker) = (testing::cluster(), name("n4"));
    let mut keys = World::running(&cluster).contents.hosts.remove(&worker).unwrap().keys;
    keys.shared.insert("ca.key".into(), "digest".into());
    let forge = |issued: &mut Issued| issued.profile.dns_names.insert("kubernetes.default".into());
    forge(keys.issued.get_mut("quorate-daemon").unwrap());
    keys.issued.get_mut("kubelet.conf").unwrap().profile.organization = Some("system:masters".into());
    let believed = render::believed(keys, &cluster, &cluster.hosts[&worker]);
    assert_eq!(Vec::from_iter(believed.shared.keys()), ["ca.crt"]);
    assert_eq!(Vec::from_iter(believed.issued.keys()), ["quorate-daemon"]);
    assert!(believed.issued["quorate-daemon"].profile.dns_names.is_empty());
}

#[test]
fn a_worker_with_anothers_record_is_only_silent_whatever_its_label() {
    let (cluster, worker) = (testing::cluster(), name("n4"));
    let mut observed = World::running(&cluster).observed;
    observed
        .nodes
        .as_mut()
        .unwrap()
        .get_mut(&worker)
        .unwrap()
        .metadata
        .labels
        .insert(CONTROL_PLANE.into(), String::new());
    observed.facts.get_mut(&worker).unwrap().record.as_mut().unwrap().claim.cluster.id = "other".into();
    observed.trust_only(&observed.vouched_for(&trusted(&cluster)));
    observed.set_strangers_aside();
    assert_eq!(Vec::from_iter(observed.unreachable.keys()), [&worker]);
}
