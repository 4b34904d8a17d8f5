//! `doctor` and `status` as a terminal of 80 columns shows them.

use std::collections::BTreeMap;

use quorate_model::base::log::Line;
use quorate_model::base::{Role, Version, merged};
use quorate_model::observed::{Quorum, Standing};
use quorate_model::rpc::{Failure, Verdict};
use quorate_model::testing::name;
use quorate_planner::diagnose::overview::{EtcdStatus, Expiry, HostStatus, MemberStatus, Overview, VirtualIpStatus};
use quorate_planner::diagnose::{Examination, diagnose};

use super::style::Style;
use super::{diagnosis, overview};

/// Checks that colour is all that differs, and gives both forms with the escapes made visible.
fn on_a_terminal(text: impl Fn(Style) -> String) -> String {
    let [plain, coloured] = [false, true].map(|colour| text(Style { columns: Some(80), colour }));
    assert!(!plain.contains('\x1b') && plain.lines().all(|line| line.chars().count() <= 80), "{plain}");
    assert_eq!(console::strip_ansi_codes(&coloured), plain);
    format!("{plain}\n--- in colour ---\n{}", coloured.replace('\x1b', "^"))
}

fn recorded() -> Examination {
    serde_json::from_str(include_str!("../../../quorate-planner/fixtures/examination-1.json")).unwrap()
}

fn doctor(examination: &Examination) -> String {
    let found = merged(&diagnose(examination, &BTreeMap::new()));
    on_a_terminal(|style| diagnosis::text(&found, examination, None, style))
}

#[test]
fn doctor_when_all_is_well() {
    insta::assert_snapshot!(doctor(&recorded()));
}

#[test]
fn doctor_with_several_faults() {
    let mut examination = recorded();
    let n2 = examination.hosts.get_mut(&name("n2")).unwrap();
    let local = n2.etcd.as_mut().unwrap();
    (local.status, local.members, local.has_quorum) = (None, None, false);
    let etcd = n2.components.iter_mut().flatten().find(|component| component.name == "etcd").unwrap();
    let text = "flag provided but not defined: -experimental-peer-skip-client-san-verification \x1b[2J".to_owned();
    (etcd.running, etcd.restarts, etcd.age) = (false, 7, Some(3));
    etcd.log = vec![Line { age: 3, text, first: true }];
    examination.nodes.as_mut().unwrap().get_mut(&name("n1")).unwrap().cordoned = true;
    for (_, dialled) in examination.paths.iter_mut().filter(|(path, _)| path.to == name("n3") && path.port() == 10250) {
        dialled.verdict = Verdict::NotConnected { how: Failure::TimedOut, spare_connected: true };
    }
    insta::assert_snapshot!(doctor(&examination));
}

fn cluster(hosts: u8, host_name: fn(u8) -> String) -> Overview {
    let host = |number: u8| HostStatus {
        name: name(&host_name(number)),
        roles: if number <= 3 { vec![Role::ControlPlane, Role::Etcd] } else { vec![Role::Worker] },
        address: Some([198, 18, 1, 10 + number].into()),
        reachable: true,
        ready: true,
        state: "Ready",
        api_server_ready: (number <= 3).then_some(true),
        version: Some("v1.34.3".to_owned()),
    };
    let member = |number: u8| MemberStatus {
        name: host_name(number),
        id: format!("c2ce01ca51be6ab{number}"),
        learner: false,
        leader: number == 1,
        healthy: true,
        database_bytes: Some(23_400_000),
        lag: Some(0),
        version: Some(Version::new(3, 5, 16)),
    };
    let addon =
        |name: &str| Standing { name: name.into(), status: "deployed".into(), finished: true, ..Standing::default() };
    let (first, members) = (name(&host_name(1)), (1..=3).map(member).collect());
    Overview {
        name: "prod".into(),
        kubernetes: Some(Version::new(1, 34, 3)),
        virtual_ip: Some(VirtualIpStatus {
            address: [198, 18, 1, 100].into(),
            holders: vec![first.clone()],
            routed: false,
        }),
        hosts: (1..=hosts).map(host).collect(),
        etcd: EtcdStatus { quorum: Quorum::new(3, 3, 0), writable: true, members, alarms: Vec::new() },
        addons: vec![addon("flannel"), addon("metallb")],
        next_expiry: Some(Expiry { host: first, path: "/etc/kubernetes/admin.conf".into(), not_after: 364 * 86_400 }),
        ..Overview::default()
    }
}

fn status(cluster: &Overview) -> String {
    let screen = overview::text(cluster, 0, Style { columns: Some(80), colour: false });
    assert!(screen.lines().count() < 24, "{screen}");
    on_a_terminal(|style| overview::text(cluster, 0, style))
}

#[test]
fn status_when_all_is_well() {
    insta::assert_snapshot!(status(&cluster(5, |number| format!("n{number}"))));
}

#[test]
fn status_of_a_large_cluster_with_long_names_and_trouble() {
    let mut cluster = cluster(80, |number| format!("kubernetes-production-{number}.rack.example.org"));
    (cluster.hosts[2].reachable, cluster.hosts[2].state) = (false, "unreachable");
    for host in &mut cluster.hosts[40..52] {
        (host.ready, host.state) = (false, "NotReady");
    }
    let name = cluster.etcd.members[2].name.clone();
    cluster.etcd.members[2] = MemberStatus { name, ..MemberStatus::default() };
    cluster.etcd.quorum = Quorum::new(3, 2, 0);
    cluster.virtual_ip.as_mut().unwrap().holders.clear();
    (cluster.addons[1].finished, cluster.addons[1].status) = (false, "failed".into());
    insta::assert_snapshot!(status(&cluster));
}
