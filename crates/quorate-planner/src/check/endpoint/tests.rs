use quorate_model::base::{Finding, StaticPod, names};
use quorate_model::cluster::endpoint::*;
use quorate_model::cluster::{Cluster, Settings, settings};
use quorate_model::observed::{Facts, Manifest, Observation};
use quorate_model::rpc::Neighbours;
use quorate_model::rpc::endpoint::Answer;
use quorate_model::spec::{KubeProxy, Loaded, Origins, parse};
use serde_json::json;

use crate::check::endpoint_probes::Answers;
use crate::check::{endpoint, endpoint_probes};
use crate::resolve::validate;
use crate::testing::name;
use crate::{render, testing};

const ADDRESS: &str = "{address: 198.18.1.100}";

fn file(endpoint: &str) -> Loaded {
    let hosts = "hosts: [{name: n1, roles: [control-plane, etcd, worker], address: 198.18.1.11}]";
    parse("c.yaml", format!("apiVersion: quorate/v1\nname: prod\nendpoint: {endpoint}\n{hosts}\n").as_bytes()).unwrap()
}

/// The settings after each of these was applied in turn.
fn after(endpoints: &[&str]) -> Settings {
    let apply =
        |running: Option<Settings>, endpoint: &&str| Some(settings::resolve(&file(endpoint).spec, running.as_ref()));
    endpoints.iter().fold(None, apply).unwrap()
}

fn codes(findings: impl IntoIterator<Item = Finding>) -> Vec<String> {
    findings.into_iter().map(|finding| format!("{} {}", finding.code.as_str(), names::list(&finding.hosts))).collect()
}

/// The sample cluster with this virtual IP, on blank hosts.
fn with(virtual_ip: &str) -> (Cluster, Observation) {
    let cluster = Cluster { settings: after(&[&format!("{{virtualIp: {virtual_ip}}}")]), ..testing::cluster() };
    let observed = testing::World::blank(&cluster).observed;
    (cluster, observed)
}

fn facts_of<'a>(observed: &'a mut Observation, host: &str) -> &'a mut Facts {
    observed.facts.get_mut(&name(host)).unwrap()
}

#[test]
fn an_endpoint_that_is_the_virtual_ip_follows_it_and_any_other_stays() {
    let first = "{virtualIp: {address: 198.18.1.100, provider: kube-vip, kubeVip: {services: true}}}";
    let authority = |endpoints: &[&str]| after(endpoints).endpoint.map(|endpoint| endpoint.authority());
    assert_eq!(authority(&[first]).unwrap(), "198.18.1.100:6443");
    assert_eq!(authority(&[first, "{virtualIp: {address: 'fd00::100'}}"]).unwrap(), "[fd00::100]:6443");
    assert_eq!(authority(&[first, "{virtualIp: {provider: none}}"]), None);
    assert_eq!(authority(&["{host: lb.example.org, port: 443}", first]).unwrap(), "lb.example.org:443");
    for unchanged in ["{}", "{virtualIp: {}}", "{virtualIp: {address: 198.18.1.100}}"] {
        assert_eq!(after(&[first, unchanged]), after(&[first]), "{unchanged}");
    }
    assert_eq!(after(&[first, "{virtualIp: {provider: builtin}}"]).virtual_ip.unwrap().provider(), "builtin");
}

#[test]
fn giving_kube_vip_the_services_of_a_running_ipvs_cluster_turns_strict_arp_on() {
    let running = Settings { kube_proxy: KubeProxy::Ipvs, ..after(&["{}"]) };
    for services in [false, true] {
        let own = format!("{{address: 198.18.1.100, provider: kube-vip, kubeVip: {{services: {services}}}}}");
        let wanted = settings::resolve(&file(&format!("{{virtualIp: {own}}}")).spec, Some(&running));
        assert_eq!(wanted.addons.strict_arp, services);
    }
}

#[test]
fn mistakes_in_the_file_are_named_with_their_line() {
    let kube_vip = |fields| format!("{{virtualIp: {{address: 198.18.1.100, provider: kube-vip, kubeVip: {fields}}}}}");
    for (code, endpoint) in [
        ("invalid-endpoint", "{port: 443, virtualIp: {address: 198.18.1.100}}".to_owned()),
        ("invalid-endpoint", "{virtualIp: {address: 198.18.1.100, kubeVip: {services: true}}}".to_owned()),
        ("invalid-endpoint", kube_vip("{version: 0.8.0}")),
        ("invalid-endpoint", kube_vip("{bgp: {peers: [{address: 198.18.1.1, as: 0}]}}")),
        ("invalid-env", kube_vip("{env: {address: 198.18.1.101}}")),
        ("invalid-env", kube_vip("{env: {'a b': c}}")),
        ("range-overlap", "{virtualIp: {address: 10.96.0.7}}".to_owned()),
        ("range-overlap", "{virtualIp: {address: 10.244.3.7}}".to_owned()),
        ("unusable-address", "{virtualIp: {address: 'fe80::1'}}".to_owned()),
        ("virtual-ip-in-use", "{virtualIp: {address: 198.18.1.11}}".to_owned()),
    ] {
        let findings = validate::findings(&file(&endpoint));
        assert!(findings.len() == 1 && findings[0].code.as_str() == code, "{endpoint}: {findings:?}");
        assert!(findings[0].message.contains("c.yaml:3"), "{findings:?}");
    }
    assert_eq!(validate::findings(&file(&kube_vip("{bgp: {peers: [{address: 198.18.1.1, as: 1}]}}"))), []);
}

#[test]
fn the_address_must_be_on_a_network_of_every_control_plane_unless_it_is_routed() {
    let on_hosts =
        |cluster: &Cluster, observed: &Observation| endpoint::on_hosts(cluster, &Origins::default(), observed);
    let (cluster, mut observed) = with(ADDRESS);
    *facts_of(&mut observed, "n4") = testing::facts(&[("eth0", "198.18.2.14/24")]);
    assert_eq!(on_hosts(&cluster, &observed), []);
    assert_eq!(codes(on_hosts(&with("{address: 198.18.1.255}").0, &observed)), ["unusable-address none"]);
    assert_eq!(codes(on_hosts(&with("{address: 198.18.1.12}").0, &observed)), ["virtual-ip-in-use n2"]);
    *facts_of(&mut observed, "n3") = testing::facts(&[("eth0", "198.18.2.13/24")]);
    assert_eq!(codes(on_hosts(&cluster, &observed)), ["virtual-ip-off-network n3"]);
    assert!(on_hosts(&cluster, &observed)[0].fix.contains("DNS name"));
    let routed = "{address: 192.0.2.1, provider: kube-vip, kubeVip: {bgp: {peers: [{address: 198.18.1.1, as: 1}]}}}";
    assert_eq!(on_hosts(&with(routed).0, &observed), []);
}

#[test]
fn what_another_tool_left_in_the_way_is_named() {
    let (cluster, mut observed) = with(ADDRESS);
    let pod = |container| Manifest::parse("/theirs.yaml", &json!({"spec": {"containers": [container]}}).to_string());
    let kube_vip = pod(json!({"env": [{"name": "address", "value": "198.18.1.100"}]}));
    facts_of(&mut observed, "n1").installation.other_pods.extend(kube_vip);
    let api_server = pod(json!({"command": ["kube-apiserver", "--bind-address=198.18.1.12"]})).unwrap();
    facts_of(&mut observed, "n2").installation.control_plane.insert(StaticPod::ApiServer, api_server);
    let findings = endpoint::on_hosts(&cluster, &Origins::default(), &observed);
    assert_eq!(codes(findings), ["virtual-ip-in-use n1", "virtual-ip-not-served n2"]);
}

#[test]
fn the_provider_changes_only_with_every_control_plane_there() {
    let (cluster, mut observed) = with(ADDRESS);
    let mut record = testing::record(&cluster.hosts[&name("n1")]);
    record.claim.settings = with("{address: 198.18.1.100, provider: kube-vip}").0.settings;
    facts_of(&mut observed, "n1").record = Some(record);
    assert_eq!(endpoint::on_hosts(&cluster, &Origins::default(), &observed), []);
    observed.facts.remove(&name("n3"));
    assert_eq!(codes(endpoint::on_hosts(&cluster, &Origins::default(), &observed)), ["virtual-ip-switch-blocked n3"]);
}

#[test]
fn an_answer_for_the_address_counts_unless_it_is_the_clusters_own() {
    let (cluster, mut observed) = with(ADDRESS);
    let answers = [("n1", Neighbours::Free), ("n2", Neighbours::Taken("02:00".into())), ("n3", Neighbours::None)];
    let answers = answers.map(|(host, answer)| (name(host), ("eth0".to_owned(), answer))).into();
    let found = |observed: &Observation| {
        codes(endpoint_probes::address_findings(&cluster, &Origins::default(), observed, &answers))
    };
    assert_eq!(found(&observed), ["virtual-ip-on-tunnel n3", "virtual-ip-in-use n2"]);
    let holder = facts_of(&mut observed, "n1");
    holder.record = Some(testing::record(&cluster.hosts[&name("n1")]));
    holder.virtual_ips.insert("198.18.1.100".parse().unwrap());
    assert_eq!(found(&observed), ["virtual-ip-on-tunnel n3"]);
}

#[test]
fn a_hairpin_is_a_warning_and_a_stranger_an_error() {
    let (mut cluster, mut observed) = (testing::cluster(), with(ADDRESS).1);
    let down = || Answer::None("timed out".into());
    let judge = |cluster: &Cluster, observed: &Observation, plane: Answer, worker: Answer, operator| {
        let answers = Answers { hosts: [(name("n1"), plane), (name("n4"), worker)].into(), operator };
        let finding = endpoint_probes::endpoint_findings(cluster, &Origins::default(), observed, &answers);
        finding.map(|finding| (finding.code.as_str(), finding.is_error()))
    };
    assert_eq!(judge(&cluster, &observed, down(), down(), None), None, "nothing can answer before the founding");
    assert_eq!(judge(&cluster, &observed, down(), Answer::Stranger, None), Some(("endpoint-foreign", true)));
    facts_of(&mut observed, "n1").record = Some(testing::record(&cluster.hosts[&name("n1")]));
    observed.ready_pods.insert((name("n1"), StaticPod::ApiServer));
    assert_eq!(judge(&cluster, &observed, down(), Answer::Good, None), Some(("endpoint-hairpin", false)));
    assert_eq!(judge(&cluster, &observed, down(), down(), Some(down())), Some(("endpoint-unreachable", false)));
    cluster.settings.endpoint = Some(Endpoint { host: "new.example.org".into(), port: 443 });
    assert_eq!(judge(&cluster, &observed, Answer::Outdated, Answer::Outdated, None), None);
    assert_eq!(judge(&cluster, &observed, down(), down(), Some(down())), Some(("endpoint-unproven", true)));
    assert_eq!(
        judge(&cluster, &observed, down(), down(), Some(Answer::Outdated)),
        Some(("endpoint-unreachable", false))
    );
}

#[test]
fn kube_vip_dials_its_own_server_and_gets_its_peers_in_its_own_form() {
    let peers = "[{address: 198.18.1.1, as: 65010}, {address: 'fd00::10', as: 2, multihop: true}]";
    let own = format!("{{bgp: {{peers: {peers}}}, env: {{vip_leaseduration: 15, note: $(HOME)}}}}");
    let (cluster, _) = with(&format!("{{address: 192.0.2.1, provider: kube-vip, kubeVip: {own}}}"));
    let files = render::kube_vip::files(&cluster.settings, &cluster.hosts[&name("n2")], "lo");
    let manifest = Manifest::parse(&files[1].path, &files[1].text).unwrap();
    for (variable, value) in [
        ("bgp_peers", "198.18.1.1:65010::false,[fd00::10]:2::true"),
        ("bgp_routerid", "198.18.1.12"),
        ("kubernetes_addr", "https://127.0.0.1:6443"),
        ("note", "$$(HOME)"),
        ("vip_arp", "false"),
        ("vip_leaseduration", "15"),
    ] {
        assert_eq!(manifest.env[variable].expose(), value);
    }
    assert!(!files[0].text.contains("192.0.2.1"));
    assert!(manifest.volumes.iter().all(|volume| !volume.host_path.ends_with(".conf")), "no administrator's rights");
}
