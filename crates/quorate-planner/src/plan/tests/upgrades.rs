//! The order of upgrades, reboots and defragmenting.

use quorate_model::base::Version;
use quorate_model::observed::CORDONED;

use super::*;
use crate::testing::read;

/// n1 leads etcd, and n4 to n7 are workers.
fn cluster(kubernetes: Version) -> Cluster {
    let mut cluster = cluster_of(&[PLANE, PLANE, PLANE, &[Worker], &[Worker], &[Worker], &[Worker]]);
    cluster.settings.versions.kubernetes = kubernetes;
    cluster
}

pub(super) const OLD: Version = Version::new(1, 33, 4);
pub(super) const NEW: Version = Version::new(1, 34, 3);

/// With the versions that the hosts and the API would report.
pub(super) fn running(cluster: &Cluster) -> World {
    let (mut world, versions) = (recorded(cluster), cluster.settings.versions);
    for (name, facts) in &mut world.observed.facts {
        let seen = &world.contents.hosts[name].inspection;
        facts.installation = read(&Vec::from_iter(seen.files.values().map(|file| (&*file.path, &*file.text))));
        facts.record.as_mut().unwrap().owned.files.extend(seen.present.iter().cloned());
    }
    for node in world.observed.nodes.as_mut().unwrap().values_mut() {
        node.status.node_info.kubelet_version = Some(format!("v{}", versions.kubernetes));
    }
    for status in world.observed.etcd.hosts.values_mut().flat_map(|local| &mut local.status) {
        status.version = Some(versions.etcd);
    }
    world
}

fn is_chain(plan: &Plan, steps: &[&Step]) -> bool {
    steps.windows(2).all(|pair| depends(plan, pair[1], pair[0]))
}

pub(super) fn stop_member(world: &mut World, host: &str) {
    let local = world.observed.etcd.hosts.get_mut(&name(host)).unwrap();
    (local.status, local.has_quorum, local.unit_active) = (None, false, false);
}

#[test]
fn an_upgrade_backs_up_first_and_keeps_the_skew_rules() {
    let mut wanted = cluster(NEW);
    wanted.settings.versions.etcd.patch += 1;
    wanted.settings.maintenance.max_unavailable = quorate_model::base::Share::Count(2);
    let plan = running(&cluster(OLD)).plan(&wanted);
    let restarted = |what| Vec::from_iter(restarts(&plan).into_iter().filter(|it| it.action.restarts() == Some(what)));
    let (members, servers) = (restarted("etcd"), restarted("kube-apiserver"));
    let (drains, uncordons) = (of_kind(&plan, "drain"), of_kind(&plan, "uncordon"));
    assert_eq!((members.len(), servers.len(), drains.len(), uncordons.len()), (3, 3, 7, 7), "{:?}", plan.findings);
    assert_eq!(members[2].host, Some(name("n1")), "the leader goes last");

    let clients = [restarted("kube-controller-manager"), restarted("kube-scheduler")].concat();
    assert!(is_chain(&plan, &[of_kind(&plan, "back-up"), members, servers.clone()].concat()));
    assert!(clients.iter().all(|client| depends(&plan, client, servers[2]) && depends(&plan, drains[0], client)));

    let staged = [of_kind(&plan, "send-programs"), of_kind(&plan, "load-images")].concat();
    assert!(staged.len() == 14 && staged.iter().all(|step| depends(&plan, drains[0], step)), "{}", staged.len());

    // After the control planes and one worker, two at a time.
    let follows = |later: usize, earlier: usize| depends(&plan, drains[later], uncordons[earlier]);
    assert!((1..5).all(|index| follows(index, index - 1)) && follows(5, 3) && !follows(5, 4) && follows(6, 4));
    let proxy = plan.steps.iter().find(|it| matches!(it.action, Action::ApplyObjects { group: Group::KubeProxy, .. }));
    for late in [proxy.unwrap(), of_kind(&plan, "record-settings")[0]] {
        assert!(uncordons.iter().all(|uncordon| depends(&plan, late, uncordon)), "{late:?}");
    }
}

#[test]
fn a_resumed_upgrade_takes_no_second_backup_and_drains_only_what_is_left() {
    let mut world = running(&cluster(NEW));
    for facts in world.observed.facts.values_mut() {
        facts.record.as_mut().unwrap().claim.settings.versions.kubernetes = OLD;
    }
    let node = world.observed.nodes.as_mut().unwrap().get_mut(&name("n6")).unwrap();
    node.status.node_info.kubelet_version = Some(format!("v{OLD}"));
    let cordoned = world.observed.nodes.as_mut().unwrap().get_mut(&name("n5")).unwrap();
    cordoned.metadata.annotations.insert(CORDONED.into(), "drained".into());
    cordoned.spec.unschedulable = true;
    let plan = world.plan(&cluster(NEW));
    assert_eq!((hosts_of(&plan, "drain"), of_kind(&plan, "back-up").len()), (vec!["n6".to_owned()], 0));
    assert_eq!(hosts_of(&plan, "uncordon"), ["n5", "n6"]);
    assert!(depends(&plan, of_kind(&plan, "drain")[0], of_kind(&plan, "uncordon")[0]));
}

#[test]
fn nothing_that_stops_a_member_runs_while_another_is_down() {
    let old = cluster(OLD);
    let mut world = running(&old);
    assert!(world.plan(&old).steps.is_empty());
    stop_member(&mut world, "n3");
    let reboot = |host| {
        maintenance::reboot(&old, &world.observed, &[name(host)].into(), &[].into(), &Action::Reboot { command: None })
    };
    for plan in [world.plan(&cluster(NEW)), reboot("n2"), maintenance::defragment(&old, &world.observed)] {
        assert!(plan.steps.is_empty() && codes(&plan).contains(&"quorum-at-risk"), "{:?}", plan.findings);
    }
    assert_eq!(hosts_of(&reboot("n3"), "reboot"), ["n3"], "the sick member itself may be rebooted");
}

#[test]
fn reboots_and_defragmenting_go_one_at_a_time_and_the_leader_last() {
    let cluster = cluster(NEW);
    let observed = running(&cluster).observed;
    let reboot = maintenance::reboot(
        &cluster,
        &observed,
        &cluster.hosts.keys().cloned().collect(),
        &[].into(),
        &Action::Reboot { command: None },
    );
    assert_eq!(hosts_of(&reboot, "reboot"), ["n4", "n5", "n6", "n7", "n2", "n3", "n1"]);
    let defragment = maintenance::defragment(&cluster, &observed);
    assert_eq!(hosts_of(&defragment, "defragment"), ["n2", "n3", "n1"]);
    assert!([reboot, defragment].iter().all(|plan| is_chain(plan, &Vec::from_iter(&plan.steps))));
}

#[test]
fn a_percentage_is_of_one_zone_and_zones_take_turns() {
    let mut cluster = cluster_of(&[&[PLANE][..], &[&[Worker][..]; 8]].concat());
    for (index, host) in cluster.hosts.values_mut().skip(1).enumerate() {
        host.labels.insert("topology.kubernetes.io/zone".into(), format!("z{}", index % 2));
    }
    let (observed, workers) = (running(&cluster).observed, cluster.hosts.keys().skip(1).cloned().collect());
    for (percent, at_once) in [(1, 1), (50, 2), (100, 4)] {
        cluster.settings.maintenance.max_unavailable = quorate_model::base::Share::Percent(percent);
        let plan = maintenance::reboot(&cluster, &observed, &workers, &[].into(), &Action::Reboot { command: None });
        let (drains, uncordons) = (of_kind(&plan, "drain"), of_kind(&plan, "uncordon"));
        let follows =
            |drain: &Step, others: &[&Step]| others.iter().filter(|other| depends(&plan, drain, other)).count();
        assert!(drains[4..].iter().all(|drain| follows(drain, &uncordons[..4]) == 4), "{percent}%");
        assert_eq!(drains[4..].iter().filter(|drain| follows(drain, &uncordons[4..]) == 0).count(), at_once);
    }
}

#[test]
fn a_resumed_reboot_first_brings_back_what_is_out_of_service() {
    let cluster = cluster(NEW);
    let mut observed = running(&cluster).observed;
    for host in ["n5", "n7"] {
        let node = observed.nodes.as_mut().unwrap().get_mut(&name(host)).unwrap();
        node.metadata.annotations.insert(CORDONED.into(), "reboot".into());
        node.spec.unschedulable = true;
    }
    let (hosts, done) = (["n4", "n5", "n6", "n7"].map(name).into(), ["n4", "n5"].map(name).into());
    let plan = maintenance::reboot(&cluster, &observed, &hosts, &done, &Action::Reboot { command: None });
    assert_eq!(hosts_of(&plan, "reboot"), ["n7", "n6"]);
    assert_eq!(hosts_of(&plan, "uncordon"), ["n5", "n7", "n6"]);
    assert!(is_chain(&plan, &Vec::from_iter(&plan.steps)));
}

#[test]
fn a_mostly_empty_database_is_defragmented_before_a_join_with_the_leader_last() {
    let (old, grown) = (cluster_of(&[PLANE; 3]), cluster_of(&[PLANE; 5]));
    let mut world = running(&old);
    for status in world.observed.etcd.hosts.values_mut().flat_map(|local| &mut local.status) {
        status.db_size = 163_000_000;
    }
    assert!(world.plan(&old).steps.is_empty());
    grown.hosts.values().skip(3).for_each(|host| world.wipe(host));
    let plan = world.plan(&grown);
    assert_eq!(hosts_of(&plan, "defragment"), ["n2", "n3", "n1"]);
    assert!(is_chain(&plan, &[of_kind(&plan, "defragment"), of_kind(&plan, "add-learner")].concat()));
}
