use quorate_model::base::Finding;
use quorate_model::cluster::Addresses;
use quorate_model::observed::{Direction, Drops, Filter};
use quorate_model::rpc::Failure;

use super::*;
use crate::testing::{cluster, cluster_of, name};

const PLANE: &[Role] = &[Role::ControlPlane, Role::Etcd];
const WORKER: &[Role] = &[Role::Worker];
const PORT_DROPPED: Verdict = Verdict::NotConnected { how: Failure::TimedOut, spare_connected: true };
const ALL_DROPPED: Verdict = Verdict::NotConnected { how: Failure::TimedOut, spare_connected: false };

fn everyone(cluster: &Cluster) -> BTreeSet<NodeName> {
    cluster.hosts.keys().cloned().collect()
}

struct Scene {
    cluster: Cluster,
    scope: BTreeSet<NodeName>,
    evidence: Evidence,
}

impl Scene {
    /// Every path works. An empty `scope` means all hosts.
    fn new(cluster: Cluster, scope: &[&str]) -> Self {
        let scope = if scope.is_empty() { everyone(&cluster) } else { scope.iter().map(|text| name(text)).collect() };
        let pass = |path| (path, Dialled { verdict: Verdict::Passed, source: None });
        let results = paths(&cluster, &scope).into_iter().map(pass).collect();
        Self { cluster, scope, evidence: Evidence { results, ..Evidence::default() } }
    }

    fn fail(mut self, verdict: Verdict, when: impl Fn(&str, &str, u16) -> bool) -> Self {
        for (path, dialled) in &mut self.evidence.results {
            if path.from != path.to && when(path.from.as_str(), path.to.as_str(), path.port()) {
                dialled.verdict = verdict.clone();
            }
        }
        self
    }

    fn filter(mut self, host: &str, direction: Direction, drops: Drops) -> Self {
        let filter = Filter { direction, drops, place: "nftables table inet filter, chain input".into() };
        self.evidence.filters.entry(name(host)).or_default().push(filter);
        self
    }

    fn findings(&self) -> Vec<Finding> {
        findings(&self.cluster, &self.scope, &self.evidence)
    }

    fn blamed(&self) -> Vec<String> {
        self.findings().iter().map(|finding| format!("{} {}", finding.code.as_str(), finding.hosts[0])).collect()
    }
}

#[test]
fn the_number_of_probes_grows_in_line_with_the_hosts() {
    let count = |workers| {
        let cluster = cluster_of(&[vec![PLANE; 3], vec![WORKER; workers]].concat());
        paths(&cluster, &everyone(&cluster)).len()
    };
    assert_eq!([0, 1, 20, 200].map(count), [0, 1, 20, 200].map(|workers| 30 + 6 * workers));
}

#[test]
fn only_paths_with_an_end_in_scope_are_probed() {
    let cluster = cluster_of(&[&[Role::ControlPlane], &[Role::Etcd], &[Role::Etcd], WORKER]);
    let probed = |host| -> Vec<String> {
        let paths = paths(&cluster, &[name(host)].into());
        paths.iter().map(|path| format!("{}>{}:{}", path.from, path.to, path.port())).collect()
    };
    assert_eq!(probed("n3"), ["n3>n2:2380", "n3>n2:6446", "n1>n3:2379", "n2>n3:2380", "n2>n3:6446"]);
    assert_eq!(probed("n4"), ["n4>n1:6443", "n1>n4:10250"]);
    assert_eq!(Scene::new(cluster, &[]).findings(), []);
}

#[test]
fn a_blocked_port_is_shown_with_both_directions_and_the_chain() {
    let scene =
        Scene::new(cluster_of(&[PLANE, PLANE]), &[]).fail(PORT_DROPPED, |_, to, port| (to, port) == ("n2", 2380));
    let [finding] = &scene.filter("n2", Direction::Incoming, Drops::Ports(2380, 2380)).findings()[..] else { panic!() };
    assert_eq!(finding.message, "n2 cannot be reached on 2380/tcp (etcd peers)");
    let details = [
        "n1 198.18.1.11 -> n2 198.18.1.12:2380  timed out",
        "n2 198.18.1.12 -> n1 198.18.1.11:2380  ok",
        "n2 filters incoming traffic: nftables table inet filter, chain input",
    ];
    assert_eq!(finding.details, details);
    assert_eq!(finding.fix, "allow 2380/tcp from 198.18.1.11 on n2");
    assert_eq!(finding.hosts, [name("n2"), name("n1")]);
}

#[test]
fn one_host_is_blamed_for_a_port_whichever_way_it_is_blocked() {
    let cases = [
        (true, false, "n2 cannot be reached on"),
        (false, true, "n2 cannot reach n1"),
        (true, true, "n2 can neither be reached nor reach n1"),
    ];
    for (incoming, outgoing, start) in cases {
        let blocked = |from: &str, to: &str, port| port == 2380 && (incoming && to == "n2" || outgoing && from == "n2");
        // No firewall is visible: the pattern shows the host, or else that it is the new one.
        for scene in [Scene::new(cluster(), &[]), Scene::new(cluster_of(&[PLANE, PLANE]), &["n2"])] {
            let scene = scene.fail(PORT_DROPPED, blocked);
            assert_eq!(scene.blamed(), ["port-blocked n2"]);
            assert!(scene.findings()[0].message.starts_with(start), "{:?}", scene.findings());
        }
    }
}

#[test]
fn a_member_s_firewall_outweighs_suspicion_of_the_newcomer() {
    let scene = Scene::new(cluster_of(&[PLANE, WORKER]), &["n2"]).fail(ALL_DROPPED, |_, to, _| to == "n1");
    assert_eq!(scene.filter("n1", Direction::Incoming, Drops::Anything).blamed(), ["port-blocked n1"]);
}

#[test]
fn the_port_for_fencing_is_named_only_where_etcd_s_own_is_open() {
    let closed = |ports: &[u16]| {
        Scene::new(cluster(), &[]).fail(PORT_DROPPED, |_, to, port| to == "n2" && ports.contains(&port))
    };
    assert_eq!(closed(&[6446]).blamed(), ["fencing-blocked n2"]);
    assert_eq!(closed(&[2380, 6446]).blamed(), ["port-blocked n2"]);
}

#[test]
fn a_wrong_address_is_one_finding() {
    for scope in [&[][..], &["n3"]] {
        let scene = || Scene::new(cluster(), scope);
        let wrong_interface = scene().fail(ALL_DROPPED, |_, to, _| to == "n3");
        assert_eq!(wrong_interface.blamed(), ["address-unreachable n3"]);
        let isolated = scene().fail(ALL_DROPPED, |from, to, _| from == "n3" || to == "n3");
        assert_eq!(isolated.blamed(), ["address-unreachable n3"]);
        assert_eq!(isolated.filter("n3", Direction::Incoming, Drops::Anything).blamed(), ["address-unreachable n3"]);
        let taken = scene().fail(Verdict::WrongHost(Some(name("n2"))), |_, to, port| (to, port) == ("n3", 2380));
        assert_eq!(taken.findings()[0].message, "another machine answers at 198.18.1.13, the address of n3");
    }
    let mute = Scene::new(cluster(), &["n4"]).fail(ALL_DROPPED, |from, _, _| from == "n4");
    assert_eq!(mute.blamed(), ["address-unreachable n4"]);
}

#[test]
fn firewalls_that_deny_by_default_are_blocked_ports_unless_there_is_no_route() {
    let guarded = |verdict| {
        let scene = Scene::new(cluster_of(&[PLANE, WORKER]), &["n2"]).fail(verdict, |_, _, _| true);
        scene.filter("n1", Direction::Incoming, Drops::Anything).filter("n2", Direction::Incoming, Drops::Anything)
    };
    assert_eq!(guarded(ALL_DROPPED).blamed(), ["port-blocked n1", "port-blocked n2"]);
    let no_route = Verdict::NotConnected { how: Failure::NoRoute, spare_connected: false };
    assert_eq!(guarded(no_route).blamed(), ["address-unreachable n2"]);
}

#[test]
fn a_black_hole_is_one_finding() {
    let lost = Verdict::LargePacketsLost { returning: false };
    let scene = Scene::new(cluster(), &[]).fail(lost, |from, to, _| from == "n2" || to == "n2");
    assert_eq!(scene.blamed(), ["large-packets-lost n2"]);
    assert!(scene.findings()[0].message.contains("2380/tcp"));
}

#[test]
fn what_only_nat_breaks_is_a_warning() {
    let mut cluster = cluster();
    let private = "10.0.0.2".parse().unwrap();
    let addresses = &mut cluster.hosts.get_mut(&name("n2")).unwrap().addresses;
    *addresses = Addresses { address: private, nat: true, ..*addresses };
    let mut scene = Scene::new(cluster, &[]);
    for (path, dialled) in &mut scene.evidence.results {
        if path.to == name("n2") && (path.from == path.to) != (path.address == private) {
            dialled.verdict = ALL_DROPPED;
        }
    }
    assert_eq!(scene.blamed(), ["nat-hairpin n2", "kubelet-unreachable n2"]);
    assert!(!scene.findings().iter().any(Finding::is_error));
}

#[test]
fn sources_come_from_peer_paths_also_for_members_out_of_scope() {
    let mut results = Scene::new(cluster(), &["n3"]).evidence.results;
    let (peer, other): (IpAddr, IpAddr) = ("192.0.2.1".parse().unwrap(), "192.0.2.2".parse().unwrap());
    for (path, dialled) in &mut results {
        dialled.source = Some(if path.port() == 2380 { peer } else { other });
    }
    assert_eq!(sources(&results), ["n1", "n2", "n3"].map(|host| (name(host), [peer].into())).into());
}
