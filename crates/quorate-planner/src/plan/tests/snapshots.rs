//! The plans for a wide set of worlds, as `plan --output json` gives them: one step a line, with a digest for each diff.

use quorate_model::base::{Code, ENCRYPTION_KEY, Secret, Service};
use quorate_model::cluster::releases::LOCAL_DNS;
use quorate_model::spec::{KubeProxy, Plugin};
use quorate_model::stored::{Backup, Manifest, Restoring, Rotation, Schedule, Stage, rotation};
use sha2::{Digest, Sha256};

use super::upgrades::{NEW, OLD, running, stop_member};
use super::*;
use crate::resolve::adopted::tests as kubeadm;
use crate::resolve::adopted::tests::{control_plane, packages};
use crate::testing::verified;

fn assert_plan(case: &str, plan: &Plan) {
    let mut text = format!("{}\n", json!({"partial": plan.partial, "findings": codes(plan)}));
    for step in &plan.steps {
        let mut fields = json!(step.view(0));
        for file in fields["files"].as_array_mut().unwrap() {
            let digest = hex::encode(&Sha256::digest(file.to_string())[..4]);
            *file = json!(format!("{} {digest}", file["path"].as_str().unwrap()));
        }
        fields.as_object_mut().unwrap().retain(|_, value| !value.is_null() && *value != json!([]));
        text += &format!("{fields}\n");
    }
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(case, text);
    });
}

fn edited(cluster: &Cluster, edit: impl FnOnce(&mut Cluster)) -> Cluster {
    let mut cluster = cluster.clone();
    edit(&mut cluster);
    cluster
}

fn with_addons(cluster: &Cluster) -> Cluster {
    edited(cluster, |cluster| {
        cluster.settings.addons.local_dns = Some(LOCAL_DNS);
        let addons = json!({"metallb": {"pools": {"lan": ["198.18.1.200/30"]}}, "metrics-server": {}});
        cluster.addons = serde_json::from_value(addons).unwrap();
    })
}

fn with_backups(cluster: &Cluster) -> Cluster {
    let schedule = Schedule::new(&Default::default(), None, Secret::new(""));
    edited(cluster, |cluster| cluster.secrets.backups = Some(Schedule::file(Some(&schedule))))
}

fn small() -> Cluster {
    cluster_of(&[&[ControlPlane, Etcd, Worker]])
}

fn apart() -> Cluster {
    cluster_of(&[&[ControlPlane], &[ControlPlane], &[Etcd], &[Etcd], &[Etcd], &[Worker]])
}

#[test]
fn founding() {
    let usual = testing::cluster();
    let cilium = edited(&usual, |cluster| {
        cluster.settings.plugin = Plugin::Cilium;
        cluster.settings.kube_proxy = KubeProxy::None;
        cluster.settings.addons.charts.insert("cilium".into(), "1.18.0".into());
    });
    let secured = edited(&with_backups(&usual), |cluster| {
        cluster.settings.security.encrypt_secrets = true;
        cluster.settings.security.kubelet_certificates = true;
    });
    for (case, cluster) in [
        ("one-host", small()),
        ("external-etcd", apart()),
        ("virtual-ip", with_virtual_ip(usual.clone(), false)),
        ("kube-vip", with_virtual_ip(usual.clone(), true)),
        ("addons", with_addons(&cilium)),
        ("secured", secured),
    ] {
        assert_plan(&format!("found-{case}"), &World::blank(&cluster).plan(&cluster));
    }
}

#[test]
fn growing() {
    let five = cluster_of(&[PLANE, PLANE, PLANE, PLANE, PLANE]);
    let more_members = cluster_of(&[&[ControlPlane], &[ControlPlane], &[Etcd], &[Etcd], &[Etcd], &[Worker], &[Etcd]]);
    for (case, old, new) in [
        ("one-to-three", cluster_of(&[PLANE]), testing::cluster()),
        ("three-to-five", cluster_of(&[PLANE, PLANE, PLANE]), five),
        ("worker", cluster_of(&[PLANE, PLANE, PLANE]), testing::cluster()),
        ("role", testing::cluster(), cluster_of(&[PLANE, PLANE, PLANE, &[ControlPlane, Etcd, Worker]])),
        ("external-etcd", apart(), more_members),
    ] {
        let mut world = running(&old);
        new.hosts.values().filter(|host| !old.hosts.contains_key(&host.name)).for_each(|host| world.wipe(host));
        assert_plan(&format!("grow-{case}"), &world.plan(&new));
    }
}

#[test]
fn repairing() {
    let cluster = testing::cluster();
    let (mut stopped, mut wiped) = (running(&cluster), running(&cluster));
    stop_member(&mut stopped, "n3");
    stopped.observed.facts.get_mut(&name("n3")).unwrap().services.remove(&Service::Etcd);
    wiped.wipe(&cluster.hosts[&name("n3")]);
    assert_plan("repair-stopped-member", &stopped.plan(&cluster));
    assert_plan("repair-wiped-member", &wiped.plan(&cluster));
}

#[test]
fn changing_settings() {
    let usual = testing::cluster();
    let flags = |cluster: &mut Cluster| {
        let tuning = &mut cluster.settings.tuning;
        tuning.api_server.args.insert("event-ttl".into(), "2h".into());
        tuning.etcd.args.insert("snapshot-count".into(), "5000".into());
        tuning.kubelet.insert("maxPods".into(), json!(200));
        tuning.kube_proxy.insert("conntrack".into(), json!({"min": 8}));
    };
    let encrypting = edited(&usual, |cluster| cluster.settings.security.encrypt_secrets = true);
    let certified = edited(&usual, |cluster| cluster.settings.security.kubelet_certificates = true);
    for (case, old, new) in [
        ("flags", &usual, edited(&usual, flags)),
        ("flags-on-one-host", &small(), edited(&small(), flags)),
        ("encryption-on", &usual, encrypting.clone()),
        ("encryption-off", &encrypting, usual.clone()),
        ("kubelet-certificates", &usual, certified),
        ("virtual-ip", &usual, with_virtual_ip(usual.clone(), false)),
        ("addons", &usual, with_addons(&usual)),
        ("backups", &usual, with_backups(&usual)),
    ] {
        let mut world = running(old);
        for host in old.with_role(ControlPlane).filter(|_| old.settings.security.encrypt_secrets) {
            let keys = &mut world.contents.hosts.get_mut(&host.name).unwrap().keys.shared;
            keys.insert(ENCRYPTION_KEY.to_owned(), "digest".to_owned());
        }
        assert_plan(&format!("change-{case}"), &world.plan(&new));
    }
    let whole = running(&usual)
        .plan(&edited(&usual, |cluster| cluster.settings.tuning.kubelet.extend([("maxPods".into(), json!(9))])));
    assert_plan("change-limited", &limit::narrow(whole, &usual, &running(&usual).observed, &[name("n4")].into()));
}

#[test]
fn upgrading() {
    let workers = cluster_of(&[PLANE, PLANE, PLANE, &[Worker], &[Worker], &[Worker]]);
    for (case, cluster) in [("one-host", small()), ("workers", workers), ("external-etcd", apart())] {
        let old = edited(&cluster, |cluster| cluster.settings.versions.kubernetes = OLD);
        let new = edited(&cluster, |cluster| {
            cluster.settings.versions.kubernetes = NEW;
            cluster.settings.versions.etcd.patch += 1;
            cluster.settings.versions.runc.patch += 1;
            cluster.settings.maintenance.max_unavailable = quorate_model::base::Share::Count(2);
        });
        assert_plan(&format!("upgrade-{case}"), &running(&old).plan(&new));
    }
}

#[test]
fn adopted() {
    let (one, three) = (|| vec![control_plane(1)], || Vec::from_iter((1..=3).map(control_plane)));
    for (case, disks, fields) in [
        ("unchanged", three(), json!({})),
        ("flag", three(), json!({"apiServer": {"args": {"event-ttl": "3h"}}})),
        ("grow", vec![control_plane(1), packages(), Default::default()], json!({})),
        ("endpoint", one(), json!({"endpoint": {"host": "api.example.org"}})),
        ("kube-proxy", one(), json!({"kubeProxy": {"config": {"conntrack": {"min": 8}}}})),
        ("upgrade", three(), json!({"kubernetes": {"version": "1.34.9"}})),
        ("addon", one(), json!({"addons": {"metrics-server": {}}})),
    ] {
        assert_plan(&format!("adopted-{case}"), &kubeadm::World::of(disks).plan(fields));
    }
}

#[test]
fn maintaining() {
    for (size, cluster) in [("one-host", small()), ("four-hosts", testing::cluster())] {
        let World { observed, contents } = running(&cluster);
        let keys = contents.hosts.into_iter().map(|(name, host)| (name, host.keys)).collect();
        let certified = renewal::Certified { cluster: &cluster, observed: &observed, keys: &keys };
        let hosts = cluster.hosts.keys().cloned().collect();
        let check = |case: &str, plan| assert_plan(&format!("{case}-{size}"), &verified(plan, &cluster, &observed));
        check(
            "reboot",
            maintenance::reboot(&cluster, &observed, &hosts, &[].into(), &Action::Reboot { command: None }),
        );
        check("defrag", maintenance::defragment(&cluster, &observed));
        check("renew", certified.renew());
        check("reset", reset(&observed));
        for phase in [rotation::Phase::Trust, rotation::Phase::Sign, rotation::Phase::Retire] {
            let authority = |text| ["ca.crt", "ca.key"].map(|name| (name.to_owned(), Secret::new(text))).into();
            let rotation =
                Rotation { version: 1, phase, finished: false, old: authority("old"), new: authority("new") };
            check(&format!("rotate-{phase:?}").to_lowercase(), certified.rotate(&rotation, true));
        }
    }
}

#[test]
fn removing() {
    for (case, whole, leaving, is_dead) in [
        ("leader", testing::cluster(), "n1", false),
        ("dead-member", testing::cluster(), "n3", true),
        ("worker", testing::cluster(), "n4", false),
        ("external-member", apart(), "n5", false),
    ] {
        let (mut world, mut rest, leaving) = (running(&whole), whole.clone(), name(leaving));
        let host = rest.hosts.remove(&leaving).unwrap();
        if is_dead {
            world.observed.facts.remove(&leaving);
            world.observed.etcd.hosts.remove(&leaving);
            world.observed.ready_pods.retain(|(name, _)| *name != leaving);
            world.observed.unreachable.insert(leaving.clone(), Code::HostUnreachable.error("", ""));
        }
        let plan = remove(&world.inputs(&rest), &leaving, Some(host.addresses.peer_url()), &world.shelves());
        assert_plan(&format!("remove-{case}"), &verified(plan, &rest, &world.observed));
    }
}

#[test]
fn restoring() {
    let cluster = testing::cluster();
    let source = |is_founding, stage| restore::Source {
        snapshot: "etcd.db".into(),
        token: "token".into(),
        revision: 7,
        restoring: Restoring { command: String::new(), snapshot: String::new(), is_founding, stage, since: 0 },
        fenced: BTreeSet::new(),
    };
    let observed = running(&cluster).observed;
    for stage in [Stage::Begun, Stage::Swapped] {
        let plan = restore::in_place(&cluster, &observed, &restore::Programs::default(), &source(false, stage));
        assert_plan(&format!("restore-in-place-{stage:?}").to_lowercase(), &verified(plan, &cluster, &observed));
    }
    let identity = observed.running().unwrap().cluster.clone();
    let manifest = Manifest {
        version: 1,
        taken: 0,
        host: name("n1"),
        cluster: identity.clone(),
        settings: cluster.settings.clone(),
        encrypted: false,
        backups: None,
        servers: BTreeSet::new(),
    };
    let backup = Backup { manifest, spec: Secret::new(""), keys: BTreeMap::new(), files: BTreeMap::new() };
    let mut blank = World::blank(&cluster);
    blank.observed.restored = Some(cluster.settings.clone());
    let plan = restore::found_etcd(&blank.plan(&cluster), &cluster, &identity, &backup, &source(true, Stage::Begun));
    assert_plan("restore-found-etcd", &verified(plan, &cluster, &blank.observed));
    let plan = restore::resume_etcd(&observed, &source(true, Stage::Swapped));
    assert_plan("restore-resume-etcd", &verified(plan, &cluster, &observed));

    let mut bare = running(&cluster);
    (bare.observed.nodes, bare.contents.api) = (None, None);
    bare.observed.ready_pods.clear();
    for host in cluster.with_role(ControlPlane) {
        bare.observed.facts.get_mut(&host.name).unwrap().services.remove(&Service::Kubelet);
        let files = &mut bare.contents.hosts.get_mut(&host.name).unwrap().inspection.files;
        files.retain(|path, _| !path.contains("/manifests/"));
    }
    let plan =
        restore::start_nodes(&bare.plan(&cluster), &cluster, &bare.observed, true, &source(true, Stage::Swapped));
    assert_plan("restore-start-nodes", &verified(plan, &cluster, &bare.observed));
}
