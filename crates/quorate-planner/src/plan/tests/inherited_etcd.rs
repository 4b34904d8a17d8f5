use quorate_model::base::{Issued, Profile, Secret, Service, Storage};
use quorate_model::cluster::EtcdLayout;
use quorate_model::observed::{Installation, KeyPair, STOPPED_ETCD_MANIFEST};

use super::*;
use crate::testing::read;

const POD: &str = "metadata: {name: etcd}
spec:
  containers:
  - name: etcd
    image: r.example/etcd:3.5.16-0
    command: [etcd, --name, NAME, --data-dir=/d, --quota-backend-bytes=7, --force-new-cluster,
      '--initial-cluster=NAME=https://OWN:2380', '--listen-metrics-urls=http://OWN:2381,http://127.0.0.1:2381',
      --trusted-ca-file=/s/ca.crt, --peer-trusted-ca-file=/s/ca.crt, --peer-cert-file=/s/p.crt, --peer-key-file=/s/p.key]
    env: [{name: ETCD_LOG_LEVEL, value: warn}]
    livenessProbe: {httpGet: {host: OWN, port: 2381}, failureThreshold: 8}
    volumeMounts: [{name: d, mountPath: /d}]
  volumes: [{name: d, hostPath: {path: /srv/etcd}}]";
const ENV: &str = "# Theirs\nETCD_NAME=NAME\nETCD_ELECTION_TIMEOUT=5000\nETCD_QUOTA_BACKEND_BYTES=7\nETCD_DATA_DIR=/srv/etcd\n\
                   ETCD_INITIAL_CLUSTER=NAME=https://OWN:2380\nETCD_TRUSTED_CA_FILE=/s/ca.pem\nETCD_PEER_TRUSTED_CA_FILE=/s/ca.pem\n\
                   ETCD_PEER_CERT_FILE=/s/p.pem\nETCD_PEER_KEY_FILE=/s/p-key.pem\nGOGC=50\n";

/// `voters` members in the layout, and a file that asks for one more.
fn growing(layout: EtcdLayout, voters: usize) -> (Cluster, World) {
    let mut cluster = cluster_of(&vec![PLANE; voters + 1]);
    cluster.settings.etcd_layout = layout;
    let mut before = cluster.clone();
    let (_, joiner) = before.hosts.pop_last().unwrap();
    let mut world = World::running(&before);
    world.wipe(&joiner);
    for host in before.hosts.values() {
        let own = |text: &str| {
            text.replace("=NAME", "=old").replace("NAME,", "old,").replace("OWN", &host.addresses.address.to_string())
        };
        let facts = world.observed.facts.get_mut(&host.name).unwrap();
        facts.installation = match layout {
            EtcdLayout::Kubeadm => read(&[("/etc/kubernetes/manifests/etcd.yaml", &own(POD))]),
            _ => read(&[
                ("/etc/systemd/system/etcd.service", "[Service]\nEnvironmentFile=/etc/etcd.env\nExecStart=/etcd"),
                ("/etc/etcd.env", &own(ENV)),
            ]),
        };
        facts.record.as_mut().unwrap().claim.settings = cluster.settings.clone();
    }
    (cluster, world)
}

fn etcd_files(plan: &Plan) -> (&Step, Installation) {
    let is_it = |step: &&Step| matches!(step.action, Action::Configure { what: "etcd", .. });
    let step = plan.steps.iter().find(is_it).unwrap_or_else(|| panic!("{:?}", plan.findings));
    (step, read(&Vec::from_iter(step.action.files().iter().map(|file| (&*file.after.path, &*file.after.text)))))
}

fn errors(plan: &Plan) -> Vec<&str> {
    plan.findings.iter().filter(|finding| finding.is_error()).map(|finding| finding.code.as_str()).collect()
}

#[test]
fn a_joiner_has_its_peers_settings_and_nothing_of_its_peers_identity() {
    for layout in [EtcdLayout::Kubeadm, EtcdLayout::Kubespray] {
        let (cluster, world) = growing(layout, 1);
        let plan = world.plan(&cluster);
        let member = etcd_files(&plan).1.etcd.unwrap();
        assert_eq!((member.layout, &*member.name, &*member.data_dir), (layout, "n2", "/srv/etcd"));
        assert_eq!((&*member.flags["quota-backend-bytes"], &*member.flags["initial-cluster-state"]), ("7", "existing"));
        assert_eq!(member.peer_urls(), ["https://198.18.1.12:2380"]);
        let text = member.settings_file().unwrap().text;
        assert!(["198.18.1.11", "force-new", "=old", "/s/"].iter().all(|word| !text.contains(word)), "{text}");

        // Each certificate that it or its API server names is one that the host is given.
        let host = &cluster.hosts[&name("n2")];
        let stems = crate::render::credentials(&cluster, host).into_iter().filter_map(|one| match one.storage {
            Storage::Pair { stem } => Some(KeyPair::at(&stem).certificate),
            _ => None,
        });
        let given: Vec<String> = stems.collect();
        let client = render::etcd_client_flags(&cluster.settings, host).remove(1).1;
        for path in [member.server.unwrap().certificate, member.peer.unwrap().certificate, client] {
            assert!(given.contains(&path), "{path} is not in {given:?}");
        }
        assert!(plan.steps.iter().all(|step| !matches!(step.action, Action::Restart { service: Service::Etcd, .. })));
    }
}

#[test]
fn a_pod_waits_outside_the_kubelets_folder_and_its_kubelet_and_image_come_first() {
    let (cluster, world) = growing(EtcdLayout::Kubeadm, 1);
    let plan = world.plan(&cluster);
    let (configure, installed) = etcd_files(&plan);
    let manifest = installed.etcd.as_ref().unwrap().manifest().unwrap();
    assert_eq!(manifest.path, STOPPED_ETCD_MANIFEST);
    let pod = manifest.pod();
    assert_eq!(
        pod["metadata"]["annotations"]["kubeadm.kubernetes.io/etcd.advertise-client-urls"],
        "https://198.18.1.12:2379"
    );
    assert_eq!(pod["spec"]["containers"][0]["startupProbe"]["failureThreshold"], 8640);
    assert!(manifest.file("cert-file").is_some());

    let add = of_kind(&plan, "add-learner")[0];
    let starts_kubelet = |step: &&Step| matches!(step.action, Action::Start { service: Service::Kubelet, .. });
    let kubelets: Vec<&Step> = plan.steps.iter().filter(starts_kubelet).collect();
    let loads_it =
        |step: &&Step| matches!(&step.action, Action::LoadImages { pulls, .. } if pulls.contains(&manifest.image));
    assert_eq!(kubelets.len(), 1);
    let first = [configure, kubelets[0], plan.steps.iter().find(loads_it).unwrap()];
    assert!(first.iter().all(|step| depends(&plan, add, step)));
}

#[test]
fn a_members_file_changes_only_where_the_cluster_file_asks() {
    let (mut cluster, world) = growing(EtcdLayout::Kubespray, 1);
    cluster.hosts.pop_last();
    assert!(world.plan(&cluster).steps.is_empty());
    cluster.settings.tuning.etcd.args.insert("election-timeout".into(), "4000".into());
    let plan = world.plan(&cluster);
    let Action::Restart { files, .. } = &plan.steps[0].action else { panic!("{:?}", plan.steps) };
    assert_eq!(files[0].after.text, files[0].before.as_ref().unwrap().text.replace("5000", "4000"));

    let (mut cluster, world) = growing(EtcdLayout::Kubeadm, 1);
    cluster.hosts.pop_last();
    cluster.settings.tuning.etcd.args.insert("log-level".into(), "$(debug)".into());
    let plan = world.plan(&cluster);
    let Action::Restart { files, .. } = &plan.steps[0].action else { panic!("{:?}", plan.steps) };
    let text = &files[0].after.text;
    assert!(text.contains("--log-level=$$(debug)"), "{text}");
    assert!(text.contains("bytes=7") && !text.contains("LOG_LEVEL"), "{text}");
}

#[test]
fn a_member_that_joins_again_with_its_own_file_is_patient_and_never_forced() {
    for layout in [EtcdLayout::Kubeadm, EtcdLayout::Kubespray] {
        let mut member = growing(layout, 1).1.observed.facts[&name("n1")].installation.etcd.clone().unwrap();
        member.env_text = Some(Secret::new(format!("{ENV}ETCD_FORCE_NEW_CLUSTER=true\n")));
        let text = member.joining("a=u1,b=u2".into()).unwrap().text.to_lowercase().replace('_', "-");
        assert!(text.contains("initial-cluster=a=u1,b=u2") && text.contains("state=existing"), "{text}");
        assert!(!text.contains("force-new") && text.contains("8640") == (layout == EtcdLayout::Kubeadm), "{text}");
    }
}

#[test]
fn an_etcd_that_a_worker_runs_for_something_else_is_no_member() {
    let cluster = cluster_of(&[PLANE, &[Role::Worker]]);
    let mut world = World::running(&cluster);
    world.wipe(&cluster.hosts[&name("n2")]);
    let mut theirs = world.observed.etcd.hosts[&name("n1")].clone();
    theirs.data.as_mut().unwrap().cluster_id += 1;
    theirs.status.as_mut().unwrap().cluster_id += 1;
    world.observed.etcd.hosts.insert(name("n2"), theirs);
    world.observed.facts.get_mut(&name("n2")).unwrap().installation =
        read(&[("/lib/systemd/system/etcd.service", "[Service]\nExecStart=/usr/bin/etcd")]);
    assert_eq!(errors(&world.plan(&cluster)), ["two-clusters"]);
    world.observed.ignore_unrelated_etcd();
    assert_eq!(errors(&world.plan(&cluster)), [""; 0]);
}

#[test]
fn members_that_differ_or_cannot_be_matched_stop_a_join() {
    let (mut cluster, mut world) = growing(EtcdLayout::Kubeadm, 2);
    let mut set = |host: &str, flag: &str| {
        let member = world.observed.facts.get_mut(&name(host)).unwrap().installation.etcd.as_mut().unwrap();
        member.flags.insert(flag.into(), "9".into());
    };
    set("n2", "quota-backend-bytes");
    assert_eq!(errors(&world.plan(&cluster)), ["etcd-members-differ"]);
    cluster.settings.tuning.etcd.args.insert("quota-backend-bytes".into(), "9".into());
    assert_eq!(errors(&world.plan(&cluster)), [""; 0]);
    let first = world.observed.facts.get_mut(&name("n1")).unwrap().installation.etcd.as_mut().unwrap();
    first.flags.insert("peer-cert-allowed-cn".into(), "etcd".into());
    assert_eq!(errors(&world.plan(&cluster)), ["etcd-cannot-grow"]);
    cluster.settings.etcd_layout = EtcdLayout::Other;
    assert_eq!(errors(&world.plan(&cluster)), ["setting-fixed", "etcd-cannot-grow"]);
}

#[test]
fn a_peer_certificate_gains_the_address_that_the_joiner_will_see() {
    let (mut cluster, mut world) = growing(EtcdLayout::Kubespray, 1);
    let (own, other) = (cluster.hosts[&name("n1")].addresses.address, "198.18.2.11".parse().unwrap());
    let profile = Profile { common_name: "theirs".into(), addresses: [own].into(), ..Profile::default() };
    let keys = &mut world.contents.hosts.get_mut(&name("n1")).unwrap().keys;
    keys.etcd_peer = Some(Issued { profile, not_after: 0, server: None });
    keys.issued.get_mut("etcd-peer").unwrap().profile.addresses.insert(other);
    cluster.hosts.get_mut(&name("n1")).unwrap().sources = [own].into();
    assert_eq!(hosts_of(&world.plan(&cluster), "issue-certificates"), ["n2"]);

    cluster.hosts.get_mut(&name("n1")).unwrap().sources = [other].into();
    let plan = world.plan(&cluster);
    let step = *of_kind(&plan, "issue-certificates").last().unwrap();
    let Action::IssueCredentials { credentials, .. } = &step.action else { unreachable!() };
    assert_eq!(credentials[0].storage, Storage::Pair { stem: "/s/p.pem".into() });
    assert_eq!(credentials[0].profile.common_name, "theirs");
    assert_eq!(credentials[0].profile.addresses, [own, other].into());
    assert!(depends(&plan, of_kind(&plan, "add-learner")[0], step));
}
