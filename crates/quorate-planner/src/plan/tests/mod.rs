mod drain;
mod encryption;
mod endpoint;
mod inherited_etcd;
mod overlap;
mod settings;
mod snapshots;
mod upgrades;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use quorate_model::base::Role::{ControlPlane, Etcd, Worker};
use quorate_model::base::{DAEMON_CONFIG, Role, StaticPod};
use quorate_model::cluster::{KUBE_VIP_VERSION, KubeVip, MemberId, VirtualIp};
use quorate_model::observed::DNS_DEPLOYMENT;
use quorate_model::stored::Claim;
use serde_json::json;

use super::*;
use crate::render::{self, Group};
use crate::testing;
use crate::testing::{World, YEAR, cluster_of, name};

const PLANE: &[Role] = &[ControlPlane, Etcd];
const VIRTUAL_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 1, 100));

fn with_virtual_ip(mut cluster: Cluster, by_kube_vip: bool) -> Cluster {
    let kube_vip = KubeVip { version: KUBE_VIP_VERSION, services: false, bgp: None, env: BTreeMap::new() };
    let virtual_ip = VirtualIp { address: VIRTUAL_IP, kube_vip: by_kube_vip.then_some(kube_vip) };
    (cluster.settings.endpoint, cluster.settings.virtual_ip) = (Some(virtual_ip.endpoint()), Some(virtual_ip));
    cluster
}

/// Running, with the cluster's settings in its records.
fn recorded(cluster: &Cluster) -> World {
    let mut world = World::running(cluster);
    for record in world.observed.facts.values_mut().filter_map(|facts| facts.record.as_mut()) {
        record.claim = Claim { settings: cluster.settings.clone(), ..record.claim.clone() }.to_store();
    }
    world
}

fn codes(plan: &Plan) -> Vec<&str> {
    plan.findings.iter().map(|finding| finding.code.as_str()).collect()
}

fn of_kind<'a>(plan: &'a Plan, kind: &str) -> Vec<&'a Step> {
    plan.steps.iter().filter(|step| step.action.kind() == kind).collect()
}

fn hosts_of(plan: &Plan, kind: &str) -> Vec<String> {
    of_kind(plan, kind).iter().filter_map(|step| Some(step.host.as_ref()?.to_string())).collect()
}

fn depends(plan: &Plan, later: &Step, earlier: &Step) -> bool {
    let mut needed = BTreeSet::from([later.id]);
    for step in plan.steps.iter().rev() {
        if needed.contains(&step.id) {
            needed.extend(&step.needs);
        }
    }
    later.id != earlier.id && needed.contains(&earlier.id)
}

fn restarts(plan: &Plan) -> Vec<&Step> {
    plan.steps.iter().filter(|step| step.action.restarts().is_some()).collect()
}

#[test]
fn a_founding_commits_first_and_claims_every_member_before_any_starts() {
    let cluster = testing::cluster();
    let plan = World::blank(&cluster).plan(&cluster);
    assert_eq!(hosts_of(&plan, "found"), ["n1"]);
    assert!(plan.steps[1..].iter().all(|step| depends(&plan, step, &plan.steps[0])));
    assert_eq!(hosts_of(&plan, "found-etcd"), ["n1", "n2", "n3"]);
    for start in of_kind(&plan, "found-etcd") {
        assert!(of_kind(&plan, "claim")[..3].iter().all(|claim| depends(&plan, start, claim)));
    }
    assert!(!plan.partial && restarts(&plan).is_empty());
}

#[test]
fn a_founder_that_is_no_member_gives_up_the_list_before_etcd_starts() {
    let cluster = cluster_of(&[&[ControlPlane], &[Etcd], &[Worker]]);
    let plan = World::blank(&cluster).plan(&cluster);
    assert!(depends(&plan, of_kind(&plan, "found-etcd")[0], of_kind(&plan, "forget-founders")[0]));
}

#[test]
fn an_interrupted_founding_resumes_from_the_record_and_not_the_file() {
    let cluster = cluster_of(&[PLANE, PLANE, PLANE]);
    let mut world = World::blank(&cluster);
    let founders = cluster.hosts.values().take(2).map(|host| (host.name.clone(), host.addresses.peer_url())).collect();
    let mut record = testing::record(&cluster.hosts[&name("n2")]);
    (record.founders, record.pending_keys) = (Some(founders), Some(BTreeMap::new()));
    world.observed.facts.get_mut(&name("n2")).unwrap().record = Some(record);
    let plan = world.plan(&cluster);
    assert_eq!(hosts_of(&plan, "found"), ["n2"]);
    assert_eq!(hosts_of(&plan, "found-etcd"), ["n1", "n2"]);
    assert!(plan.partial);

    world.observed.facts.remove(&name("n1"));
    let plan = world.plan(&cluster);
    assert_eq!((plan.findings[0].code.as_str(), plan.steps.len()), ("founder-missing", 0));
}

#[test]
fn a_cluster_that_is_as_wanted_has_no_steps() {
    for cluster in [
        testing::cluster(),
        cluster_of(&[&[ControlPlane, Etcd, Worker]]),
        cluster_of(&[&[Etcd], &[ControlPlane], &[Worker]]),
    ] {
        let plan = World::running(&cluster).plan(&cluster);
        assert_eq!(plan.steps.iter().map(|step| step.action.summary()).collect::<Vec<_>>(), [""; 0]);
        assert_eq!(plan.findings, []);
    }
}

#[test]
fn a_new_worker_restarts_nothing_elsewhere() {
    let grown = cluster_of(&[PLANE, PLANE, PLANE, &[Worker], &[Worker]]);
    let mut world = World::running(&testing::cluster());
    world.wipe(&grown.hosts[&name("n5")]);
    let plan = world.plan(&grown);
    // The first few workers are whom etcd's hosts ask for an epoch.
    for step in plan.steps.iter().filter(|step| step.host.as_ref().is_some_and(|host| *host != name("n5"))) {
        let paths = Vec::from_iter(step.action.files().iter().map(|file| file.after.path.as_str()));
        assert!(matches!(step.action, Action::Configure { .. }) && paths == [DAEMON_CONFIG], "{step:?}");
    }
}

#[test]
fn control_planes_join_as_learners_with_everything_in_place_and_restart_nothing() {
    let grown = cluster_of(&[PLANE, PLANE, PLANE]);
    let mut world = World::running(&cluster_of(&[PLANE]));
    grown.hosts.values().skip(1).for_each(|host| world.wipe(host));
    let plan = world.plan(&grown);
    assert_eq!(hosts_of(&plan, "add-learner"), ["n2", "n3"]);
    assert!(of_kind(&plan, "found-etcd").is_empty() && restarts(&plan).is_empty());
    for add in of_kind(&plan, "add-learner") {
        let kinds = ["install-programs", "load-images", "issue-certificates"];
        let preparations =
            plan.steps.iter().filter(|step| step.host == add.host && kinds.contains(&step.action.kind()));
        let later =
            Vec::from_iter(preparations.filter(|step| !depends(&plan, add, step)).map(|step| step.action.summary()));
        let for_other_pods = "Load registry.k8s.io/kube-proxy:v1.34.3 and registry.k8s.io/coredns/coredns:v1.12.1";
        assert_eq!(later, [for_other_pods, "Install kubectl and etcdctl"]);
    }
}

#[test]
fn a_wiped_member_never_starts_as_new() {
    let cluster = testing::cluster();
    let mut world = World::running(&cluster);
    world.wipe(&cluster.hosts[&name("n1")]);
    for status in world.observed.etcd.hosts.values_mut().flat_map(|local| &mut local.status) {
        status.leader = Some(MemberId(2));
    }
    let plan = world.plan(&cluster);
    assert!(of_kind(&plan, "found").is_empty() && of_kind(&plan, "found-etcd").is_empty());
    assert!(depends(&plan, of_kind(&plan, "add-learner")[0], of_kind(&plan, "remove-member")[0]));
}

#[test]
fn changed_flags_restart_one_host_at_a_time_and_are_recorded_last() {
    let mut cluster = testing::cluster();
    let world = World::running(&cluster);
    cluster.settings.tuning.api_server.args.insert("audit-log-maxage".into(), "30".into());
    cluster.settings.tuning.etcd.args.insert("quota-backend-bytes".into(), "8000000000".into());
    let plan = world.plan(&cluster);
    let restarts = restarts(&plan);
    assert_eq!(hosts_of(&plan, "restart-service"), ["n2", "n3", "n1"], "the leader goes last");
    assert_eq!(restarts.len(), 6);
    assert!(restarts.windows(2).all(|pair| depends(&plan, pair[1], pair[0])));
    assert!(of_kind(&plan, "record-settings").iter().all(|record| depends(&plan, record, restarts[5])));
    assert!(plan.disruptions().is_empty());
}

#[test]
fn a_restart_of_the_only_server_is_declared() {
    let mut cluster = cluster_of(&[&[ControlPlane, Etcd, Worker]]);
    let world = World::running(&cluster);
    cluster.settings.tuning.api_server.args.insert("audit-log-maxage".into(), "30".into());
    assert_eq!(Vec::from_iter(world.plan(&cluster).disruptions()), [&Disruption::ApiOutage(name("n1"), "restarts")]);
}

#[test]
fn certificates_near_their_end_are_renewed_and_their_readers_restarted() {
    let cluster = cluster_of(&[&[ControlPlane, Etcd, Worker]]);
    let mut world = World::running(&cluster);
    world.contents.now = YEAR - 24 * 3600;
    let plan = world.plan(&cluster);
    let restarted: Vec<_> = restarts(&plan).iter().filter_map(|step| step.action.restarts()).collect();
    assert_eq!(hosts_of(&plan, "issue-certificates"), ["n1"]);
    assert_eq!(restarted, [StaticPod::ControllerManager.name(), StaticPod::Scheduler.name()]);
}

#[test]
fn lost_keys_are_never_made_anew() {
    let cluster = testing::cluster();
    let mut world = World::running(&cluster);
    world.contents.hosts.values_mut().for_each(|host| drop(host.keys.shared.remove("ca.key")));
    let plan = world.plan(&cluster);
    assert_eq!((plan.findings[0].code.as_str(), plan.steps.len()), ("keys-missing", 0));
}

#[test]
fn the_last_control_plane_is_not_removed() {
    let mut cluster = cluster_of(&[&[ControlPlane], &[Etcd], &[Worker]]);
    let world = World::running(&cluster);
    cluster.hosts.remove(&name("n1"));
    let plan = remove(&world.inputs(&cluster), &name("n1"), None, &world.shelves());
    assert_eq!((plan.findings[0].code.as_str(), plan.steps.len()), ("last-control-plane", 0));
}

#[test]
fn a_member_left_with_bad_flags_is_mended_without_a_quorum() {
    let cluster = cluster_of(&[&[ControlPlane, Etcd, Worker]]);
    let mut broken = cluster.clone();
    broken.settings.tuning.etcd.args.insert("no-such-flag".into(), "1".into());
    let mut world = World::running(&broken);
    let local = world.observed.etcd.hosts.get_mut(&name("n1")).unwrap();
    (local.status, local.members, local.has_quorum) = (None, None, false);
    let plan = world.plan(&cluster);
    assert_eq!(plan.steps.iter().map(|step| step.action.kind()).collect::<Vec<_>>(), ["start-service", "await-quorum"]);
    assert!(plan.partial && plan.steps[0].action.files()[0].diff().contains("-  --no-such-flag=1"));
}

#[test]
fn a_comment_in_a_manifest_restarts_nothing_and_an_edited_corefile_stays() {
    let cluster = testing::cluster();
    let mut world = World::running(&cluster);
    let files = &mut world.contents.hosts.get_mut(&name("n1")).unwrap().inspection.files;
    files.get_mut(&StaticPod::ApiServer.manifest_path()).unwrap().text += "# looked at\n";
    let objects = &mut world.contents.api.as_mut().unwrap().objects;
    objects.get_mut("/api/v1/namespaces/kube-system/configmaps/coredns").unwrap()["data"]["Corefile"] = json!("mine");
    objects.get_mut(DNS_DEPLOYMENT).unwrap()["spec"]["replicas"] = json!(5);
    assert_eq!(world.plan(&cluster).steps.iter().map(|step| step.action.kind()).collect::<Vec<_>>(), ["configure"]);
}

#[test]
fn a_restart_that_a_killed_renewal_owes_is_made() {
    let cluster = testing::cluster();
    let mut world = World::running(&cluster);
    world.observed.facts.get_mut(&name("n2")).unwrap().record.as_mut().unwrap().stale_pods.insert(StaticPod::Scheduler);
    assert_eq!(hosts_of(&world.plan(&cluster), "restart-pod"), ["n2"]);
}
