//! Files, serving certificates, `--limit` and saved plans.

use quorate_model::base::{AUDIT_POLICY, Secret};
use quorate_model::cluster::Audit;
use quorate_model::spec::Spec;

use super::*;
use crate::plan::saved::{Basis, Saved};

const TOKENS: &str = "/etc/kubernetes/extra/tokens";

fn with_file(text: &str) -> Cluster {
    let mut cluster = testing::cluster();
    cluster.settings.tuning.api_server.files.insert(TOKENS.into());
    cluster.secrets.files.insert(TOKENS.into(), Secret::new(text));
    cluster
}

fn narrowed(world: &World, cluster: &Cluster, hosts: &[&str]) -> Plan {
    limit::narrow(world.plan(cluster), cluster, &world.observed, &hosts.iter().map(|host| name(host)).collect())
}

fn basis<'a>(world: &'a World, spec: &'a Spec, folder: &'a str) -> Basis<'a> {
    Basis { spec, observed: &world.observed, contents: &world.contents, authorities: Vec::new(), folder }
}

fn saved(world: &World, cluster: &Cluster, spec: &Spec) -> Saved {
    Saved::of(&world.plan(cluster), &basis(world, spec, "/ci"), None)
}

#[test]
fn a_changed_file_restarts_its_reader_and_is_never_shown() {
    let (world, cluster) = (recorded(&with_file("hunter1")), with_file("hunter2"));
    let plan = world.plan(&cluster);
    assert_eq!(hosts_of(&plan, "restart-pod"), ["n1", "n2", "n3"]);
    assert!(plan.steps.iter().all(|step| step.action.restarts() == Some("kube-apiserver")));
    let shown = format!("{plan:?}{cluster:?}{}", json!(saved(&world, &cluster, &Spec::default())));
    assert!(shown.contains(TOKENS) && !shown.contains("hunter"));
}

#[test]
fn kubeadm_learns_of_a_flag_only_once_every_server_runs_with_it() {
    let mut cluster = testing::cluster();
    let world = World::running(&cluster);
    cluster.settings.tuning.api_server.args.insert("event-ttl".into(), "2h".into());
    let plan = world.plan(&cluster);
    let (told, restarts) = (of_kind(&plan, "apply-objects"), restarts(&plan));
    assert!(told.len() == 1 && restarts.len() == 3 && restarts.iter().all(|restart| depends(&plan, told[0], restart)));
}

#[test]
fn files_go_once_nothing_reads_them() {
    let mut before = with_file("a");
    before.settings.tuning.audit = Some(Audit::default());
    let plan = recorded(&before).plan(&testing::cluster());
    let removals = of_kind(&plan, "remove-files");
    assert_eq!(removals[0].action.summary(), format!("Remove {TOKENS} and {AUDIT_POLICY}"));
    assert_eq!(removals.len(), 3);
    assert!(removals.iter().zip(restarts(&plan)).all(|(removal, restart)| depends(&plan, removal, restart)));
}

#[test]
fn a_file_stays_when_it_moves_between_the_hosts_and_a_component() {
    let (mut of_hosts, of_server) = (testing::cluster(), with_file("a"));
    of_hosts.settings.tuning.extras.files.insert(TOKENS.into(), None);
    of_hosts.secrets.host_files.insert((None, TOKENS.into()), Secret::new("a"));
    assert!(of_kind(&recorded(&of_server).plan(&of_hosts), "remove-files").is_empty());
    let mut world = recorded(&of_hosts);
    for record in world.observed.facts.values_mut().filter_map(|facts| facts.record.as_mut()) {
        record.owned.placed.insert(TOKENS.into());
    }
    assert_eq!(hosts_of(&world.plan(&of_server), "remove-files"), ["n4"]);
}

#[test]
fn servers_check_kubelets_only_once_every_node_has_its_certificate() {
    let mut cluster = testing::cluster();
    let mut world = World::running(&cluster);
    cluster.settings.security.kubelet_certificates = true;
    let plan = world.plan(&cluster);
    assert_eq!((hosts_of(&plan, "restart-service").len(), hosts_of(&plan, "restart-pod").len()), (4, 3));
    let first = of_kind(&plan, "restart-pod")[0];
    assert!(of_kind(&plan, "restart-service").iter().all(|kubelet| depends(&plan, first, kubelet)));
    assert_eq!(narrowed(&world, &cluster, &["n1", "n2", "n3"]).findings[0].code.as_str(), "limit-too-narrow");

    world.observed.facts.remove(&name("n4"));
    let plan = world.plan(&cluster);
    assert_eq!((plan.findings[0].code.as_str(), of_kind(&plan, "restart-pod").len()), ("kubelets-unchecked", 0));
}

#[test]
fn a_limit_keeps_the_order_and_records_only_what_runs_everywhere() {
    let mut cluster = testing::cluster();
    let world = World::running(&cluster);
    cluster.settings.tuning.scheduler.args.insert("v".into(), "1".into());
    let plan = narrowed(&world, &cluster, &["n1", "n3"]);
    assert_eq!((plan.steps.len(), plan.findings[0].code.as_str()), (2, "limited"));
    assert!(hosts_of(&plan, "restart-pod") == ["n1", "n3"] && depends(&plan, &plan.steps[1], &plan.steps[0]));
    let plan = narrowed(&world, &cluster, &["n1", "n2", "n3"]);
    assert_eq!((hosts_of(&plan, "record-settings").len(), plan.findings.len()), (3, 0));
}

#[test]
fn a_limit_lets_one_worker_join_and_splits_no_founding() {
    let grown = cluster_of(&[PLANE, PLANE, PLANE, &[Worker], &[Worker], &[Worker]]);
    let mut world = World::running(&testing::cluster());
    grown.hosts.values().skip(4).for_each(|host| world.wipe(host));
    assert_eq!(hosts_of(&narrowed(&world, &grown, &["n6"]), "await-node"), ["n6"]);
    let plan = narrowed(&World::blank(&grown), &grown, &["n1", "n2"]);
    assert_eq!((plan.findings[0].code.as_str(), plan.steps.len()), ("limit-too-narrow", 0));
    assert_eq!(hosts_of(&narrowed(&World::blank(&grown), &grown, &["n1", "n2", "n3"]), "found-etcd").len(), 3);
}

#[test]
fn a_saved_plan_outlives_heartbeats_elections_and_time_and_names_what_moved() {
    let (mut cluster, mut spec) = (testing::cluster(), Spec::default());
    let mut world = World::running(&cluster);
    cluster.settings.tuning.etcd.args.insert("log-level".into(), "warn".into());
    cluster.settings.tuning.kubelet.insert("maxPods".into(), json!(9));
    let then = Saved::parse(json!(saved(&world, &cluster, &spec)).to_string().as_bytes()).unwrap();
    world.contents.now += 3600;
    for node in world.observed.nodes.iter_mut().flatten().map(|(_, node)| node) {
        node.status.conditions[0].last_heartbeat_time = Some("later".into());
    }
    for status in world.observed.etcd.hosts.values_mut().filter_map(|local| local.status.as_mut()) {
        (status.leader, status.term, status.db_size) = (Some(MemberId(3)), 3, 2000);
    }
    assert_eq!(then.moved(&saved(&world, &cluster, &spec)), None);

    spec.dns.domain = Some("other".into());
    world.observed.nodes.as_mut().unwrap().get_mut(&name("n4")).unwrap().spec.unschedulable = true;
    let files = &mut world.contents.hosts.get_mut(&name("n2")).unwrap().inspection.files;
    files.get_mut("/etc/systemd/system/etcd.service").unwrap().text += "# edited\n";
    assert_eq!(
        then.moved(&saved(&world, &cluster, &spec)).unwrap().details,
        ["`dns.domain` was added", "the Node n4 has changed", "\"Restart etcd\" on n2 has other contents"]
    );
}

#[test]
fn a_foundings_random_identity_is_no_part_of_its_saved_plan() {
    let (cluster, spec) = (testing::cluster(), Spec::default());
    let world = World::blank(&cluster);
    let other = converge(&Inputs { fresh_id: "other", ..world.inputs(&cluster) });
    let then = saved(&world, &cluster, &spec);
    assert_eq!(then.moved(&Saved::of(&other, &basis(&world, &spec, "/"), None)), None);
    assert!(then.moved(&saved(&World::running(&cluster), &cluster, &spec)).is_some());
    assert!(Saved::parse(br#"{"kind": "quorate-plan", "version": 2}"#).unwrap_err().contains("later release"));
}
