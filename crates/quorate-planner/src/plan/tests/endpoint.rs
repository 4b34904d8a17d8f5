use quorate_model::base::Code;
use quorate_model::cluster::Endpoint;
use quorate_model::observed::Manifest;
use quorate_model::stored::Config;

use super::*;

/// With the files of its virtual IP in place, and `n1` as the holder.
fn holding(cluster: &Cluster) -> World {
    let mut world = recorded(cluster);
    for step in world.plan(cluster).steps {
        for change in step.action.files() {
            let host = world.contents.hosts.get_mut(step.host.as_ref().unwrap()).unwrap();
            host.inspection.files.insert(change.after.path.clone(), change.after.clone());
        }
    }
    world.observed.facts.get_mut(&name("n1")).unwrap().virtual_ips.insert(VIRTUAL_IP);
    world
}

fn all_after(plan: &Plan, later: &str, earlier: &str) -> bool {
    let (later, earlier) = (of_kind(plan, later), of_kind(plan, earlier));
    !later.is_empty()
        && !earlier.is_empty()
        && later.iter().all(|step| earlier.iter().all(|first| depends(plan, step, first)))
}

/// The steps that write the endpoint into a kubeconfig or a ConfigMap.
fn naming(plan: &Plan) -> Vec<&Step> {
    let names_it = |step: &&Step| match &step.action {
        Action::IssueCredentials { credentials, .. } => credentials.iter().any(|own| own.name == "admin.conf"),
        Action::ApplyObjects { paths, .. } => paths.iter().any(|path| path.ends_with("configmaps/cluster-info")),
        _ => false,
    };
    plan.steps.iter().filter(names_it).collect()
}

#[test]
fn nothing_in_a_founding_waits_for_the_virtual_ip_and_a_second_run_has_no_steps() {
    for by_kube_vip in [false, true] {
        let cluster = with_virtual_ip(testing::cluster(), by_kube_vip);
        let plan = World::blank(&cluster).plan(&cluster);
        assert_eq!(hosts_of(&plan, "offer-virtual-ip"), ["n1", "n2", "n3"]);
        assert!(all_after(&plan, "await-endpoint", "offer-virtual-ip") && plan.disruptions().is_empty());
        let own = [of_kind(&plan, "offer-virtual-ip"), of_kind(&plan, "await-endpoint")].concat();
        let own: BTreeSet<StepId> = own.iter().map(|step| step.id).collect();
        let mut others =
            plan.steps.iter().filter(|step| !own.contains(&step.id) && step.action.kind() != "record-settings");
        assert!(others.all(|step| step.needs.is_disjoint(&own) && step.after.is_disjoint(&own)));
        assert!(holding(&cluster).plan(&cluster).steps.is_empty());
    }
}

#[test]
fn the_daemon_reaches_etcd_as_its_api_server_does() {
    let cluster = with_virtual_ip(testing::cluster_of(&[&[ControlPlane], &[Etcd], &[Etcd], &[Etcd]]), false);
    let mut world = holding(&cluster);
    let written = &world.contents.hosts[&name("n1")].inspection.files[DAEMON_CONFIG];
    let access = |file: &File| Config::parse(file.text.as_bytes()).unwrap().virtual_ip.unwrap().etcd;
    assert_eq!(access(written).servers, [12, 13, 14].map(|last| format!("https://198.18.1.{last}:2379")));
    assert_eq!(access(written).key.unwrap(), "/etc/kubernetes/pki/apiserver-etcd-client.key");

    let theirs = "spec:\n  volumes: [{name: etcd, hostPath: {path: /etc/ssl/etcd/ssl}}]\n  containers:\n  \
        - command: [kube-apiserver, '--etcd-servers=https://a:2379', --etcd-certfile=/ssl/node-n1.pem]\n    \
        volumeMounts: [{name: etcd, mountPath: /ssl}]\n";
    let pods = &mut world.observed.facts.get_mut(&name("n1")).unwrap().installation.control_plane;
    pods.insert(StaticPod::ApiServer, Manifest::parse("/theirs.yaml", theirs).unwrap());
    let inherited = access(&of_kind(&world.plan(&cluster), "configure")[0].action.files()[0].after);
    assert_eq!(inherited.servers, ["https://a:2379"]);
    assert_eq!(inherited.certificate.unwrap(), "/etc/ssl/etcd/ssl/node-n1.pem");
}

#[test]
fn a_move_goes_certificates_proof_names_record_and_restarts_nothing() {
    let (world, mut balanced) = (World::running(&testing::cluster()), testing::cluster());
    balanced.settings.endpoint = Some(Endpoint { host: "lb.example.org".into(), port: 443 });
    for cluster in [balanced, with_virtual_ip(testing::cluster(), false)] {
        let plan = world.plan(&cluster);
        let (proofs, named) = (of_kind(&plan, "await-endpoint"), naming(&plan));
        assert_eq!((proofs.len(), named.len()), (1, 4));
        assert!(of_kind(&plan, "issue-certificates")[..3].iter().all(|issue| depends(&plan, proofs[0], issue)));
        for step in named {
            assert!(depends(&plan, step, proofs[0]) && depends(&plan, of_kind(&plan, "record-settings")[0], step));
        }
        assert!(plan.steps.iter().all(|step| step.action.restarts().is_none() && step.disruption.is_none()));
    }
}

#[test]
fn only_a_waiver_takes_the_proof_away() {
    let mut cluster = testing::cluster();
    let world = World::running(&cluster);
    cluster.settings.endpoint = Some(Endpoint { host: "lb.example.org".into(), port: 443 });
    let mut plan = world.plan(&cluster);
    for (waived, proofs) in [(false, 1), (true, 0)] {
        plan.heed_endpoint_waivers(&cluster, &[Finding { waived, ..Code::EndpointUnproven.error("", "") }]);
        assert_eq!(of_kind(&plan, "await-endpoint").len(), proofs);
    }
}

#[test]
fn one_provider_is_gone_from_every_host_before_the_other_starts() {
    let [builtin, kube_vip] = [false, true].map(|by_kube_vip| with_virtual_ip(testing::cluster(), by_kube_vip));
    let plan = holding(&builtin).plan(&kube_vip);
    assert!(all_after(&plan, "offer-virtual-ip", "release-virtual-ip") && of_kind(&plan, "configure").is_empty());
    assert!(all_after(&plan, "release-virtual-ip", "load-images"));
    let disruptions = Vec::from_iter(plan.disruptions().iter().map(ToString::to_string));
    assert_eq!(disruptions, ["198.18.1.100 does not answer while it passes to kube-vip"]);
    let plan = holding(&kube_vip).plan(&builtin);
    assert!(all_after(&plan, "offer-virtual-ip", "remove-kube-vip"));
    assert!(all_after(&plan, "revoke-kube-vip", "remove-kube-vip"));
}

#[test]
fn the_address_goes_only_after_the_endpoint_has_left_it() {
    let plan = holding(&with_virtual_ip(testing::cluster(), false)).plan(&testing::cluster());
    let releases = of_kind(&plan, "release-virtual-ip");
    assert!(releases.len() == 3 && plan.disruptions().len() == 1);
    assert!(releases.iter().all(|release| naming(&plan).iter().all(|named| depends(&plan, release, named))));
}

#[test]
fn removing_a_host_leaves_the_others_standing() {
    let mut cluster = with_virtual_ip(testing::cluster(), false);
    let world = holding(&cluster);
    let leaving = cluster.hosts.remove(&name("n1")).unwrap();
    let plan = remove(&world.inputs(&cluster), &leaving.name, Some(leaving.addresses.peer_url()), &world.shelves());
    let stands =
        |step: &&Step| Config::parse(step.action.files()[0].after.text.as_bytes()).unwrap().virtual_ip.is_some();
    assert_eq!(of_kind(&plan, "configure").iter().map(stands).collect::<Vec<_>>(), [true, true, false]);
}
