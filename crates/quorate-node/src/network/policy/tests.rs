//! Random clusters and changes, held against a plain reading of the specification.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Value, from_value, json};

use super::compile::{Peer, Port, Rule, World};
use super::leases::Lease;
use super::objects::Protocol;
use super::*;
use crate::sys::api::Change;
use crate::sys::netns::isolated;

const PODS: u8 = 8;
const PROTOCOLS: [(&str, Protocol); 3] = [("TCP", Protocol::Tcp), ("UDP", Protocol::Udp), ("SCTP", Protocol::Sctp)];
/// One is the start of the other's name.
const NAMESPACES: [&str; 3] = ["a", "a-b", "c"];

fn addresses(pod: u8) -> [IpAddr; 2] {
    [format!("10.244.0.{pod}"), format!("fd00::{pod}")].map(|text| text.parse().unwrap())
}

fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

fn some<T>(rng: &mut Rng, most: usize, mut one: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    (0..rng.usize(..=most)).map(|_| one(rng)).collect()
}

fn labels(rng: &mut Rng) -> Value {
    some(rng, 2, |rng| (pick(rng, &["k", "l"]), pick(rng, &["x", "y"]))).into_iter().collect()
}

fn selector(rng: &mut Rng) -> Value {
    let expression = |rng: &mut Rng| {
        let operator = pick(rng, &["In", "NotIn", "Exists", "DoesNotExist"]);
        json!({"key": pick(rng, &["k", "l"]), "operator": operator, "values": some(rng, 2, |rng| pick(rng, &["x", "y"]))})
    };
    json!({"matchLabels": if rng.bool() { labels(rng) } else { json!({}) }, "matchExpressions": some(rng, 1, expression)})
}

fn policy(rng: &mut Rng) -> Value {
    let peer = |rng: &mut Rng| match rng.u8(..6) {
        0 => json!({"podSelector": selector(rng)}),
        1 => json!({"namespaceSelector": selector(rng)}),
        2 | 3 => json!({"podSelector": selector(rng), "namespaceSelector": selector(rng)}),
        4 => {
            json!({"ipBlock": {"cidr": pick(rng, &["0.0.0.0/0", "10.244.0.3/29"]), "except": some(rng, 2, |rng| pick(rng, &["10.244.0.4/30", "10.244.0.5/32"]))}})
        }
        _ => {
            json!({"ipBlock": {"cidr": pick(rng, &["::/0", "fd00::/125"]), "except": some(rng, 1, |_| "fd00::2/127")}})
        }
    };
    let port = |rng: &mut Rng| {
        let mut port = [json!({}), json!({"port": 80}), json!({"port": 81, "endPort": 82}), json!({"port": "web"})]
            [rng.usize(..4)]
        .take();
        port["protocol"] = pick(rng, &PROTOCOLS).0.into();
        port
    };
    let rules =
        |rng: &mut Rng, side: &str| some(rng, 2, |rng| json!({side: some(rng, 2, peer), "ports": some(rng, 2, port)}));
    let types = pick(rng, &[&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]]);
    json!({"spec": {"podSelector": selector(rng), "policyTypes": types, "ingress": rules(rng, "from"), "egress": rules(rng, "to")}})
}

fn key(pod: u8) -> String {
    format!("{}/p{pod}", NAMESPACES[usize::from(pod % 3)])
}

fn pod(rng: &mut Rng, number: u8, address: u8) -> Value {
    let ports = some(
        rng,
        2,
        |rng| json!({"name": pick(rng, &["web", "other"]), "protocol": pick(rng, &PROTOCOLS).0, "containerPort": rng.u16(80..84)}),
    );
    let status = json!({"podIPs": addresses(address).map(|ip| json!({"ip": ip}))});
    json!({"metadata": {"uid": key(number), "labels": labels(rng)}, "spec": {"containers": [{"ports": ports}]}, "status": status})
}

#[derive(Default)]
struct Cluster {
    pods: BTreeMap<String, Value>,
    namespaces: BTreeMap<String, Value>,
    policies: BTreeMap<String, Value>,
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    selector["matchLabels"].as_object().unwrap().iter().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[expression["key"].as_str().unwrap()];
            match expression["operator"].as_str().unwrap() {
                "In" => items(&expression["values"]).contains(value),
                "NotIn" => !items(&expression["values"]).contains(value),
                operator => value.is_null() == (operator == "DoesNotExist"),
            }
        })
}

impl Cluster {
    fn random(rng: &mut Rng) -> Self {
        let policies = some(rng, 5, |rng| (format!("{}/{}", pick(rng, &NAMESPACES), rng.u8(..4)), policy(rng)));
        Self {
            pods: (1..=PODS).map(|number| (key(number), pod(rng, number, number))).collect(),
            namespaces: NAMESPACES.map(|name| (name.to_owned(), json!({"metadata": {"labels": labels(rng)}}))).into(),
            policies: policies.into_iter().collect(),
        }
    }

    fn table(&self, local: impl Iterator<Item = u8>) -> Table {
        let mut table = Table::default();
        table.pods(Change::Listed(from_value(json!(self.pods)).unwrap()));
        table.namespaces(Change::Listed(from_value(json!(self.namespaces)).unwrap()));
        table.policies(Change::Listed(from_value(json!(self.policies)).unwrap()));
        table.leases(
            local
                .flat_map(|pod| addresses(pod).map(|address| Lease { address, pod: key(pod), uid: key(pod) }))
                .collect(),
        );
        table
    }

    /// Whether the policies of the pod `own` let it talk with `other`, which is a pod if its number is low enough.
    fn allows(&self, is_ingress: bool, own: u8, other: u8, family: usize, protocol: &str, port: u16) -> bool {
        let (kind, list, side) = if is_ingress { ("Ingress", "ingress", "from") } else { ("Egress", "egress", "to") };
        let namespace = |pod: u8| NAMESPACES[usize::from(pod % 3)];
        let is_peer = |peer: &Value| {
            let holds =
                |range: &Value| range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&addresses(other)[family]);
            if let Some(block) = peer.get("ipBlock") {
                return holds(&block["cidr"]) && !items(&block["except"]).iter().any(holds);
            }
            let Some(pod) = self.pods.get(&key(other)) else { return false };
            peer.get("podSelector").is_none_or(|selector| selects(selector, pod))
                && peer.get("namespaceSelector").map_or(namespace(own) == namespace(other), |selector| {
                    selects(selector, &self.namespaces[namespace(other)])
                })
        };
        let target = self.pods.get(&key(if is_ingress { own } else { other })).unwrap_or(&Value::Null);
        let is_port = |rule: &Value| {
            rule["protocol"] == protocol
                && match &rule["port"] {
                    Value::Null => true,
                    Value::Number(first) => {
                        (first.as_u64()..=rule["endPort"].as_u64().or(first.as_u64())).contains(&Some(port.into()))
                    }
                    name => items(&target["spec"]["containers"][0]["ports"])
                        .contains(&json!({"name": name, "protocol": protocol, "containerPort": port})),
                }
        };
        let any =
            |all: &Value, matches: &dyn Fn(&Value) -> bool| items(all).is_empty() || items(all).iter().any(matches);
        let near = self
            .policies
            .iter()
            .filter(|(key, _)| key.split('/').next() == Some(namespace(own)))
            .map(|(_, policy)| &policy["spec"]);
        let applies = |spec: &&Value| {
            items(&spec["policyTypes"]).contains(&kind.into()) && selects(&spec["podSelector"], &self.pods[&key(own)])
        };
        let isolating = Vec::from_iter(near.filter(applies));
        isolating.is_empty()
            || isolating
                .iter()
                .flat_map(|spec| items(&spec[list]))
                .any(|rule| any(&rule[side], &is_peer) && any(&rule["ports"], &is_port))
    }
}

fn passes(world: &World, rules: &[Rule], near: IpAddr, far: IpAddr, protocol: Protocol, port: u16) -> bool {
    let is_peer = |rule: &&Rule| match &rule.peer {
        Peer::Any => true,
        Peer::In(group) => world.members(group).contains(&(far, None)),
        Peer::Block { range, except } => range.contains(&far) && !except.iter().any(|range| range.contains(&far)),
    };
    let is_port = |rule: &&Rule| match &rule.port {
        Port::Any => true,
        Port::All(own) => *own == protocol,
        Port::Range(own, first, last) => *own == protocol && (*first..=*last).contains(&port),
        Port::Named(own, group) => *own == protocol && world.members(group).contains(&(far, Some(port))),
    };
    rules.iter().filter(|rule| rule.pods.contains(&near)).filter(is_port).any(|rule| is_peer(&rule))
}

#[test]
fn the_rules_allow_exactly_what_the_specification_does() {
    let (mut rng, mut counts) = (Rng::with_seed(1), [0; 2]);
    for round in 0..400 {
        let cluster = Cluster::random(&mut rng);
        let world = cluster.table(1..=4).world;
        let rules = world.rules();
        for _ in 0..150 {
            let (is_ingress, own, other, family) = (rng.bool(), rng.u8(1..=4), rng.u8(1..=PODS + 1), rng.usize(..2));
            let ((name, protocol), port) = (pick(&mut rng, &PROTOCOLS), rng.u16(80..84));
            let chain = if is_ingress { &rules.ingress } else { &rules.egress };
            let got = rules.is_open
                || passes(&world, chain, addresses(own)[family], addresses(other)[family], protocol, port);
            assert_eq!(
                got,
                cluster.allows(is_ingress, own, other, family, name, port),
                "round {round}: {own} and {other}, {name} {port}"
            );
            counts[usize::from(got)] += 1;
        }
    }
    assert!(counts.iter().all(|count| *count > 5000), "{counts:?}");
}

#[test]
fn an_address_whose_pod_is_not_known_is_closed_once_any_policy_exists() {
    let mut cluster = Cluster::random(&mut Rng::with_seed(2));
    cluster.policies = [("elsewhere/p".to_owned(), policy(&mut Rng::with_seed(2)))].into();
    cluster.pods.remove(&key(1));
    cluster.pods.get_mut(&key(2)).unwrap()["metadata"]["uid"] = json!("an earlier pod of that name");
    let rules = cluster.table(1..=3).world.rules();
    let open = Rule { pods: addresses(3).into(), peer: Peer::Any, port: Port::Any };
    assert!(!rules.is_open && rules.ingress == [open] && rules.egress == rules.ingress, "{rules:?}");
}

/// Pods may take each other's addresses.
fn disturb(rng: &mut Rng, cluster: &mut Cluster, table: &mut Table) {
    fn change<T: serde::de::DeserializeOwned>(
        all: &mut BTreeMap<String, Value>,
        key: String,
        new: Option<Value>,
    ) -> Change<T> {
        all.remove(&key);
        all.extend(new.clone().map(|new| (key.clone(), new)));
        Change::Set(key, new.map(|new| from_value(new).unwrap()))
    }
    let (number, address, namespace, stays) =
        (rng.u8(1..=PODS), rng.u8(1..=PODS), pick(rng, &NAMESPACES), rng.u8(..4) > 0);
    match rng.u8(..4) {
        0 => table.policies(change(
            &mut cluster.policies,
            format!("{namespace}/{}", rng.u8(..4)),
            stays.then(|| policy(rng)),
        )),
        1 => table.namespaces(change(
            &mut cluster.namespaces,
            namespace.into(),
            stays.then(|| json!({"metadata": {"labels": labels(rng)}})),
        )),
        _ => table.pods(change(&mut cluster.pods, key(number), stays.then(|| pod(rng, number, address)))),
    }
}

/// The rules, each with the elements of its sets in place of their names.
async fn in_kernel(script: &str) -> Vec<String> {
    run_with_input("nft", &["-f", "-"], script).await.unwrap();
    let listed: Value =
        serde_json::from_str(&run("nft", &["-j", &format!("list table {}", nft::TABLE)]).await.unwrap()).unwrap();
    let of = |kind: &'static str| items(&listed["nftables"]).iter().filter_map(move |item| item.get(kind));
    let filled = |rule: String, set: &Value| {
        let elements = BTreeSet::from_iter(items(&set["elem"]).iter().map(Value::to_string));
        rule.replace(&format!("@{}", set["name"].as_str().unwrap()), &format!("{elements:?}"))
    };
    let rules = of("rule").map(|rule| of("set").fold(format!("{} {}", rule["chain"], rule["expr"]), filled));
    rules.chain([format!("{} sets", of("set").count())]).collect()
}

#[test]
#[ignore = "needs root, ip and nft"]
fn changes_leave_the_kernel_with_what_a_new_table_would_have() {
    isolated(async {
        let (mut rng, services) = (Rng::with_seed(3), ["10.96.0.0/12".parse().unwrap()]);
        for round in 0..25 {
            let mut cluster = Cluster::random(&mut rng);
            let (mut table, mut changed) = (cluster.table(1..=4), Vec::new());
            for _ in 0..6 {
                (0..rng.u8(1..5)).for_each(|_| disturb(&mut rng, &mut cluster, &mut table));
                changed = in_kernel(&table.transaction(&services).unwrap()).await;
            }
            assert_eq!(
                changed,
                in_kernel(&cluster.table(1..=4).transaction(&services).unwrap()).await,
                "round {round}"
            );
        }
    });
}

#[test]
fn a_pod_on_another_node_changes_only_its_own_elements() {
    let (mut rng, all) = (Rng::with_seed(4), json!({"matchLabels": {}}));
    let mut cluster = Cluster::random(&mut rng);
    let spec =
        json!({"podSelector": all, "policyTypes": ["Ingress"], "ingress": [{"from": [{"namespaceSelector": all}]}]});
    cluster.policies = [("a/p".to_owned(), json!({"spec": spec}))].into();
    let mut table = cluster.table(1..=4);
    table.transaction(&[]);
    table.pods(Change::Set(key(9), from_value(pod(&mut rng, 9, 9)).unwrap()));
    let wanted =
        "add element inet quorate-policy s1v4 { 10.244.0.9 }\nadd element inet quorate-policy s1v6 { fd00::9 }\n";
    assert_eq!(table.transaction(&[]).unwrap(), wanted);
}
