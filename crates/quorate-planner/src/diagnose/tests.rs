//! Faults, one at a time, in the examination of a healthy cluster of three that was recorded on the lab.
//! Its logs and its count of slow syncs were cleared.

use std::collections::BTreeMap;

use quorate_model::base::log::Line;
use quorate_model::base::{Code, StaticPod, Version, catalogue};
use quorate_model::cluster::{Maker, Member, MemberId, PeerUrl};
use quorate_model::observed::{Certificate, EtcdMetrics, LocalEtcd, MemberStatus, Standing};
use quorate_model::rpc::{ComponentState, Failure, Verdict};

use super::*;
use crate::testing::name;

const SILENT: Verdict = Verdict::NotConnected { how: Failure::TimedOut, spare_connected: true };
const VIRTUAL: &str = "198.18.1.100";

struct Case(Examination);

impl Case {
    fn healthy() -> Self {
        Self(serde_json::from_str(include_str!("../../fixtures/examination-1.json")).unwrap())
    }

    fn host(&mut self, host: &str) -> &mut ExaminedHost {
        self.0.hosts.get_mut(&name(host)).unwrap()
    }

    fn node(&mut self, host: &str) -> &mut NodeState {
        self.0.nodes.as_mut().unwrap().get_mut(&name(host)).unwrap()
    }

    fn status(&mut self, host: &str) -> &mut MemberStatus {
        self.host(host).etcd.as_mut().unwrap().status.as_mut().unwrap()
    }

    fn member(&mut self, host: &str) -> &mut MemberSetup {
        self.host(host).setup.member.as_mut().unwrap()
    }

    fn certificate(&mut self, host: &str, file: &str) -> &mut Certificate {
        self.host(host).certificates.found.iter_mut().find(|one| one.path.ends_with(file)).unwrap()
    }

    fn each_etcd(&mut self, change: impl Fn(&mut LocalEtcd)) {
        self.0.hosts.values_mut().filter_map(|host| host.etcd.as_mut()).for_each(change);
    }

    fn add_member(&mut self, learner: bool) {
        let peer_urls = vec![PeerUrl::reported_by_etcd("https://198.18.1.19:2380".into())];
        let member = Member { id: MemberId(0x19), name: String::new(), peer_urls, learner };
        self.each_etcd(|local| local.members.iter_mut().for_each(|members| members.push(member.clone())));
    }

    fn lose_quorum(&mut self) {
        self.each_etcd(|local| local.has_quorum = false);
        self.0.hosts.values_mut().for_each(|host| host.ready_pods.clear());
        self.0.nodes = None;
    }

    fn power_off(&mut self, host: &str) {
        let address = self.node(host).address;
        self.0.hosts.remove(&name(host));
        self.0.paths.retain(|(path, _)| path.from != name(host) && path.to != name(host));
        self.0.silent.insert(name(host), SilentHost { is_down: true, address });
        self.node(host).not_ready = Some("Kubelet stopped posting node status.".into());
    }

    fn says(&mut self, host: &str, component: &str, line: &str) -> &mut ComponentState {
        let components = self.host(host).components.as_mut().unwrap();
        if components.iter().all(|one| one.name != component) {
            let pod = Some(format!("{component}-{host}"));
            components.push(ComponentState { name: component.into(), pod, running: true, ..Default::default() });
        }
        let state = components.iter_mut().find(|one| one.name == component).unwrap();
        state.log = vec![Line { age: 2, text: line.into(), first: true }];
        state
    }

    fn exits(&mut self, host: &str, component: &str, line: &str) {
        let state = self.says(host, component, line);
        (state.running, state.restarts, state.age) = (false, 4, Some(3));
        self.host(host).ready_pods.retain(|pod| pod.name() != component);
        if component == "etcd" {
            let local = self.host(host).etcd.as_mut().unwrap();
            (local.status, local.members, local.has_quorum) = (None, None, false);
            self.host(host).ready_pods.remove(&StaticPod::ApiServer);
        }
    }

    fn give_virtual_ip(&mut self, holders: &[&str], verdict: &Verdict) {
        for (host, examined) in &mut self.0.hosts {
            examined.setup.virtual_ip = VIRTUAL.parse().ok();
            examined.setup.held =
                examined.setup.virtual_ip.into_iter().filter(|_| holders.contains(&host.as_str())).collect();
            examined.endpoints = [(format!("{VIRTUAL}:6443"), verdict.clone())].into();
            examined.certificates.found.iter_mut().for_each(|one| _ = one.names.insert(VIRTUAL.into()));
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let down = |host: &NodeName| (host.clone(), Code::HostUnreachable.error("", "power it on").on(host));
        diagnose(&self.0, &self.0.silent.keys().map(down).collect::<BTreeMap<_, _>>())
    }
}

/// The fault gives one root cause, which comes first, with this code, first host and part of its fix.
#[track_caller]
fn names(code: &str, host: Option<&str>, fix: &str, fault: impl FnOnce(&mut Case)) -> Vec<&'static str> {
    let mut case = Case::healthy();
    fault(&mut case);
    let findings = case.findings();
    let (first, rest) = findings.split_first().expect(code);
    let is_right =
        first.code.as_str() == code && first.hosts.first().map(NodeName::as_str) == host && first.fix.contains(fix);
    let has_one_cause = rest.iter().all(|other| other.follows_from == Some(first.code));
    assert!(is_right && has_one_cause, "wanted {code} on {host:?} from {findings:#?}");
    assert!(catalogue::look_up(code).is_ok());
    rest.iter().map(|symptom| symptom.code.as_str()).collect()
}

#[test]
fn a_healthy_cluster_has_no_finding() {
    let mut case = Case::healthy();
    assert_eq!(case.findings(), []);
    case.give_virtual_ip(&["n2"], &Verdict::Passed);
    assert_eq!(case.findings(), []);
    // In a handover nobody has it at the first look, and it answers at the second.
    case.give_virtual_ip(&[], &Verdict::Passed);
    assert_eq!(case.findings(), []);
    case.give_virtual_ip(&["n1", "n2", "n3"], &Verdict::Passed);
    case.host("n1").setup.announces_by_bgp = true;
    assert_eq!(case.findings(), []);
}

#[test]
fn faults_of_hosts_are_named() {
    let symptoms = names("host-unreachable", Some("n3"), "quorate remove n3", |case| case.power_off("n3"));
    assert_eq!(symptoms, ["voter-down", "node-not-ready"]);
    names("clock-skew", Some("n2"), "NTP", |case| case.host("n2").setup.clock_ms = 40_000);
    let symptoms = names("clock-skew", Some("n2"), "NTP", |case| case.host("n2").setup.clock_ms = -86_400_000);
    assert_eq!(symptoms, ["certificate-not-yet-valid"]);
    names("disk-full", Some("n1"), "free", |case| {
        case.host("n1").setup.free_disk_bytes = 1000;
        case.exits("n1", "etcd", r#"{"level":"fatal","msg":"failed to save","error":"no space left on device"}"#);
    });
    names("address-drift", Some("n3"), "give n3 198.18.1.13 again", |case| {
        case.host("n3").setup.addresses[0].network = "198.18.1.77/24".parse().unwrap();
        case.exits("n3", "etcd", "listen tcp 198.18.1.13:2380: bind: cannot assign requested address");
    });
    names("version-skew", Some("n2"), "upgrade", |case| case.node("n2").kubelet = Some(Version::new(1, 29, 4)));
    names("version-skew", Some("n1"), "finish", |case| case.status("n1").version = Some(Version::new(3, 4, 23)));
    names("node-pressure", Some("n1"), "free", |case| case.node("n1").pressures.push("DiskPressure".into()));
    names("node-not-registered", Some("n3"), "logs n3 kubelet", |case| {
        case.0.nodes.as_mut().unwrap().remove(&name("n3"));
    });
    names("port-blocked", Some("n3"), "allow 2380/tcp", |case| {
        let to_n3 = case.0.paths.iter_mut().filter(|(path, _)| path.to == name("n3") && path.port() == 2380);
        to_n3.for_each(|(_, dialled)| dialled.verdict = SILENT);
    });
}

#[test]
fn faults_of_etcd_are_named() {
    names("learner-leftover", None, "quorate remove 19", |case| case.add_member(true));
    names("voter-never-started", None, "quorate remove 19", |case| case.add_member(false));
    let symptoms = names("voter-never-started", Some("n1"), "quorate recover n1", |case| {
        case.0.hosts.retain(|host, _| *host == name("n1"));
        case.0.paths.clear();
        case.each_etcd(|local| local.members.iter_mut().for_each(|all| all.retain(|member| member.name == "n1")));
        case.add_member(false);
        case.lose_quorum();
    });
    assert_eq!(symptoms, ["no-quorum", "component-not-ready", "api-down"]);
    names("etcd-space-alarm", Some("n2"), "alarm disarm", |case| {
        let status = case.status("n2");
        status.errors.push(format!("memberID:{} alarm:NOSPACE ", status.id.0));
    });
    names("etcd-corrupt-alarm", Some("n2"), "remove the member", |case| {
        let status = case.status("n2");
        status.errors.push(format!("memberID:{} alarm:CORRUPT ", status.id.0));
        case.lose_quorum();
    });
    names("etcd-quota-near", Some("n1"), "defragment", |case| case.member("n1").quota = case.status("n1").db_size);
    names("etcd-fragmented", Some("n1"), "defragment", |case| {
        case.member("n1").quota = 2 << 30;
        let status = case.status("n1");
        (status.db_size, status.db_size_in_use) = (163_000_000, 23_000_000);
    });
    names("disk-slow", Some("n3"), "disk of its own", |case| {
        let text = "etcd_disk_wal_fsync_duration_seconds_bucket{le=\"0.128\"} 900\n\
                    etcd_disk_wal_fsync_duration_seconds_count 1000\n";
        case.host("n3").metrics = Some(EtcdMetrics::parse(text));
    });
    names("force-new-cluster-left", Some("n1"), "flag away", |case| case.member("n1").forces_new_cluster = true);
    names("member-removed", Some("n3"), "join n3 again", |case| {
        case.each_etcd(|local| local.members.iter_mut().for_each(|all| all.retain(|member| member.name != "n3")));
        case.host("n3").etcd.as_mut().unwrap().has_quorum = false;
    });
    names("two-etcd-clusters", Some("n3"), "stop etcd", |case| {
        let status = case.status("n3");
        (status.cluster_id, status.applied_index) = (1, 0);
    });
}

#[test]
fn faults_of_certificates_are_named() {
    names("certificate-expired", Some("n2"), "quorate certs renew", |case| {
        case.certificate("n2", "/scheduler.conf").not_after = case.0.now - 60;
        case.exits("n2", "kube-scheduler", "E0101 10:00:00.0 1 run.go:72] Unauthorized");
    });
    names("certificate-expiring", Some("n1"), "kubeadm certs renew", |case| {
        case.host("n1").setup.maker = Some(Maker::Kubeadm);
        case.certificate("n1", "/admin.conf").not_after = case.0.now + 86_400;
    });
    names("certificate-key-mismatch", Some("n1"), "certs renew", |case| {
        case.certificate("n1", "/apiserver.crt").key_matches = Some(false);
    });
    names("certificate-wrong-ca", Some("n3"), "certs renew", |case| {
        case.certificate("n3", "/peer.crt").signed_by = None
    });
    names("certificate-name-missing", Some("n2"), "every name", |case| {
        case.give_virtual_ip(&["n1"], &Verdict::Passed);
        case.certificate("n2", "/apiserver.crt").names.remove(VIRTUAL);
    });
    names("two-clusters", Some("n3"), "reset", |case| case.certificate("n3", "pki/ca.crt").public_key = "other".into());
}

#[test]
fn faults_of_the_endpoint_and_of_addons_are_named() {
    names("virtual-ip-two-holders", Some("n1"), "delete", |case| case.give_virtual_ip(&["n1", "n3"], &Verdict::Passed));
    let symptoms =
        names("virtual-ip-unheld", Some("n1"), "logs HOST quorate", |case| case.give_virtual_ip(&[], &SILENT));
    assert_eq!(symptoms, ["endpoint-unreachable"]);
    let symptoms = names("virtual-ip-deadlock", Some("n1"), "super-admin.conf", |case| {
        case.give_virtual_ip(&[], &SILENT);
        case.host("n1").setup.other_pods.insert("kube-vip".into());
        let line = "E0101 10:00:00.0 1 leaderelection.go:332] error retrieving resource lock kube-system/plndr-cp-lock: \
                    leases.coordination.k8s.io \"plndr-cp-lock\" is forbidden: User \"kubernetes-admin\" cannot get resource";
        case.says("n1", "kube-vip", line);
    });
    assert_eq!(symptoms, ["virtual-ip-unheld", "endpoint-unreachable"]);
    names("endpoint-stale", None, "cluster-info", |case| {
        case.give_virtual_ip(&["n1"], &Verdict::Passed);
        case.host("n1").setup.endpoint = Some(format!("{VIRTUAL}:6443"));
        case.0.published_server = Some("https://198.18.1.11:6443".into());
    });
    names("endpoint-is-a-host", Some("n1"), "virtual IP", |case| {
        case.host("n3").setup.kubelet.as_mut().unwrap().server = Some("https://198.18.1.11:6443".into());
    });
    names("addon-unfinished", None, "quorate apply", |case| {
        let revision = |number: &str, status: &str| {
            let labels = serde_json::json!({"name": "web", "version": number, "status": status, "quorate/ready": "9"});
            crate::testing::object(serde_json::json!({"metadata": {"namespace": "tools", "labels": labels}}))
        };
        assert!(Standing::of(&[revision("9", "deployed")])[0].finished);
        case.0.addons = Standing::of(&[revision("10", "failed"), revision("9", "deployed")]);
    });
    let symptoms = names("crash-loop", Some("n2"), "logs n2 kube-flannel", |case| {
        case.exits("n2", "kube-flannel", "E0101 10:00:00.0 1 main.go:330] Error registering network");
        case.node("n2").not_ready = Some("cni plugin not initialized".into());
        case.0.pods.push(PodState {
            name: "kube-flannel-n2".into(),
            node: Some(name("n2")),
            container: Some("kube-flannel".into()),
            trouble: Some("CrashLoopBackOff".into()),
            ..PodState::default()
        });
    });
    assert_eq!(symptoms, ["node-not-ready"]);
}

#[test]
fn a_component_that_exits_is_named_by_its_own_words() {
    let etcd = |error: &str| format!(r#"{{"level":"fatal","msg":"discovery failed","error":"{error}"}}"#);
    let cases: &[(&str, &str, &str, &str)] = &[
        (
            "etcd",
            &etcd("resolved urls: https://198.18.2.12:2380 != https://198.18.1.12:2380"),
            "peer-url-mismatch",
            "`access_ip`",
        ),
        (
            "etcd",
            &etcd("cannot fetch cluster info from peer urls: could not retrieve"),
            "peers-unreachable",
            "2380/tcp",
        ),
        ("etcd", &etcd("the member has been permanently removed from the cluster"), "member-removed", "join n2 again"),
        ("etcd", &etcd("member 8e9e05c52164694d has already been bootstrapped"), "member-list-mismatch", "remove"),
        ("etcd", &etcd("walpb: crc mismatch"), "etcd-data-damaged", "quorate remove n2"),
        ("etcd", &etcd("listen tcp 127.0.0.1:2379: bind: address already in use"), "port-in-use", "ss -ltnp"),
        ("kube-apiserver", "Error: unknown flag: --gone", "flag-rejected", "correct the flag"),
        ("kube-apiserver", "Error: tls: private key does not match public key", "certificate-key-mismatch", "key"),
        ("kube-apiserver", "F0101 10:00:00.0 1 instance.go:232] Error creating leases", "etcd-unreachable", "etcd"),
        ("kubelet", "running with swap on is not supported, please disable swap", "swap-on", "fstab"),
        ("kubelet", "failed to load kubelet config file, error: strict decoding", "settings-rejected", "setting"),
        ("kubelet", "panic: something new", "crash-loop", "quorate logs n2 kubelet"),
    ];
    for (component, line, code, fix) in cases {
        names(code, Some("n2"), fix, |case| case.exits("n2", component, line));
    }
}

#[test]
fn a_complaint_counts_while_it_lasts_and_blames_the_host_at_fault() {
    let refusal = r#"{"msg":"rejected connection on peer endpoint","error":"x509: certificate is valid for 198.18.1.13, not 198.18.2.13"}"#;
    names("peer-certificate-refused", Some("n3"), "source address", |case| _ = case.says("n1", "etcd", refusal));
    names("snapshot-interrupted", Some("n2"), "mend the link", |case| {
        case.says("n2", "etcd", r#"{"msg":"failed to save incoming database snapshot","error":"unexpected EOF"}"#);
    });
    let mut case = Case::healthy();
    case.says("n1", "etcd", refusal).log[0].age = 300;
    assert_eq!(case.findings(), []);
}

#[test]
fn what_the_test_pods_show_stands_before_any_warning() {
    let lost = Verdict::LargePacketsLost { returning: false };
    let mut trial = active::Trial::default();
    for (from, to, verdict) in [("n1", "n3", SILENT), ("n3", "n2", SILENT), ("n1", "n2", lost)] {
        trial.pods.push((name(from), name(to), verdict));
    }
    trial.dns.insert(name("n3"), Some("no answer".into()));
    let findings = errors_first(&[vec![Code::DiskSlow.warning("", "")], trial.findings()].concat());
    let codes: Vec<&str> = findings.iter().map(|finding| finding.code.as_str()).collect();
    assert_eq!(codes, ["pod-network-broken", "dns-broken", "pod-large-packets-lost", "disk-slow"]);
    assert_eq!((&findings[0].hosts[0], findings[1].follows_from), (&name("n3"), Some(Code::PodNetworkBroken)));
}
