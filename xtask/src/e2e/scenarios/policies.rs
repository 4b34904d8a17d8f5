//! NetworkPolicy on real pods: that it fails closed, and that it agrees with kube-router.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::pods::{self, Pod, Port, policy};
use crate::e2e::{Kubectl, World};
use crate::process::{Run, eventually};

fn comes_to(from: &Pod, to: &Pod, wanted: bool) -> Result<()> {
    eventually(&format!("{} to {} {}", from.name, if wanted { "reach" } else { "lose" }, to.name), 10, || {
        ensure!(from.reaches(to)? == wanted);
        Ok(())
    })
}

/// Leaves the daemons as the first release had them, with no right to read policies.
fn blind_daemons(world: &World, kubectl: &Kubectl) -> Result<()> {
    let mut role = kubectl
        .list("clusterroles")?
        .into_values()
        .find(|role| role["metadata"]["name"].to_string().contains("quorate"))
        .unwrap_or_default();
    role["rules"]
        .as_array_mut()
        .into_iter()
        .for_each(|rules| rules.retain(|rule| rule["resources"][0] != "networkpolicies"));
    kubectl.command("replace -f -").feed(role.to_string().as_bytes())?;
    [N1, N2].into_iter().try_for_each(|host| world.lab.sh(host, "systemctl restart quorate").map(drop))
}

pub fn fail_closed(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER);
    let kubectl = world.build(&file)?;
    let mut probed = pods::object("server", N2);
    probed["spec"]["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 90}, "periodSeconds": 1});
    pods::apply(&kubectl, &[probed])?;
    let [friend, near, far] = pods::start(&kubectl, [("friend", N1), ("near", N2), ("far", N1)])?;
    let server = Pod::find(&kubectl, "server")?;

    blind_daemons(world, &kubectl)?;
    let from_friend =
        json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "friend"}}}]}]});
    let kube_system = json!({"podSelector": {"matchExpressions": [{"key": "k8s-app", "operator": "DoesNotExist"}]}, "policyTypes": ["Ingress", "Egress"]});
    pods::apply(&kubectl, &[policy("friends", &from_friend), policy("kube-system/closed", &kube_system)])?;
    world.check("policies that have not held so far are a disruption", || {
        comes_to(&far, &server, true)?;
        world.quorate("plan").succeed()?.mentions("begin to hold: default/friends and kube-system/closed")
    });
    world.apply(&file)?;
    let holds = || {
        [(&far, false), (&near, false), (&friend, true)]
            .into_iter()
            .try_for_each(|(from, wanted)| comes_to(from, &server, wanted))
    };
    world.check("a policy holds between nodes and within one", holds);
    world.check("the kubelet's probe passes", || {
        let _listener = server.inside(|| Ok(std::net::TcpListener::bind("0.0.0.0:90")?))?;
        kubectl.command("wait pod/server --for=condition=Ready --timeout=15s").run()
    });
    world.check("the test pods pass a policy that denies all", || world.quorate("doctor --active").succeed().map(drop));
    world.check("the rules come back after a reload of the firewall", || {
        world.lab.sh(N2, "nft flush ruleset")?;
        std::thread::sleep(Duration::from_secs(1));
        ensure!(!near.reaches(&server)?, "the server is still open");
        holds()
    });
    world.check("they outlive the daemon", || {
        world.lab.sh(N2, "systemctl stop quorate.socket quorate")?;
        holds().and(world.lab.sh(N2, "systemctl start quorate.socket quorate").map(drop))
    });
    world.check("a pod that starts while the policies cannot be read is closed", || {
        blind_daemons(world, &kubectl)?;
        let [new] = pods::start(&kubectl, [("new", N2)])?;
        ensure!(!far.reaches(&new)? && !near.reaches(&new)? && !new.reaches(&friend)?, "it is open");
        world.apply(&file)?;
        comes_to(&friend, &new, true)
    });
    Ok(())
}

/// Each is the `spec` of a policy, and they are tried in the namespace `x`.
fn cases(pods: &[Pod]) -> Vec<Vec<Value>> {
    let app = |name: &str| json!({"matchLabels": {"app": name}});
    let team = |operator: &str, values: &[&str]| json!({"matchExpressions": [{"key": "team", "operator": operator, "values": values}]});
    let blocks = |place: usize, wide: [&str; 2]| {
        let one = |(address, wide): (&std::net::IpAddr, &str)| json!({"ipBlock": {"cidr": wide, "except": [format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 })]}});
        Value::from_iter(pods[place].addresses.iter().zip(wide).map(one))
    };
    let allowances = [
        (json!([]), json!([])),
        (json!([{"podSelector": {}}]), json!([])),
        (json!([{"podSelector": app("b")}]), json!([])),
        (
            json!([{"podSelector": {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["b"]}]}}]),
            json!([]),
        ),
        (json!([{"namespaceSelector": {}}]), json!([{"port": 81}])),
        (json!([{"namespaceSelector": team("In", &["y"])}]), json!([])),
        (json!([{"namespaceSelector": team("NotIn", &["y"])}]), json!([])),
        (json!([{"namespaceSelector": team("Exists", &[])}]), json!([])),
        (json!([{"namespaceSelector": team("DoesNotExist", &[])}]), json!([])),
        (json!([{"namespaceSelector": team("In", &["y"]), "podSelector": app("b")}]), json!([])),
        (json!([{"namespaceSelector": team("In", &["y"])}, {"podSelector": app("b")}]), json!([])),
        (json!([{"podSelector": app("nobody")}]), json!([])),
        (json!([{"ipBlock": {"cidr": format!("{}/32", pods[4].addresses[0])}}]), json!([])),
        (blocks(3, ["10.244.0.0/16", "fd00:10:244::/56"]), json!([])),
        (blocks(1, ["0.0.0.0/0", "::/0"]), json!([{"port": 80}])),
        (json!([]), json!([{"port": 80}])),
        (json!([]), json!([{"port": 80, "protocol": "UDP"}])),
        (json!([]), json!([{"port": 80, "protocol": "SCTP"}, {"port": 82}])),
        (json!([]), json!([{"protocol": "TCP"}])),
        (json!([]), json!([{"port": 81, "endPort": 90}])),
        (json!([{"namespaceSelector": {}}]), json!([{"port": "web"}])),
        (json!([{"podSelector": {}}]), json!([{"port": "missing"}])),
    ];
    let mut cases = Vec::new();
    for (kind, side) in [("Ingress", "from"), ("Egress", "to")] {
        let spec = |selector: Value, rules: Value| json!({"podSelector": selector, "policyTypes": [kind], kind.to_lowercase(): rules});
        let rule = |place: usize| json!({side: allowances[place].0, "ports": allowances[place].1});
        cases.push(vec![spec(json!({}), json!([]))]);
        cases.extend(
            (0..allowances.len())
                .map(|place| vec![spec(if place % 2 == 0 { app("a") } else { json!({}) }, json!([rule(place)]))]),
        );
        cases.push(vec![spec(json!({}), json!([rule(2), rule(16)])), spec(app("a"), json!([rule(9)]))]);
    }
    // kube-router mixes up the two directions of one policy where it selects both ends.
    let both = json!({"podSelector": app("a"), "policyTypes": ["Ingress", "Egress"], "ingress": [{"ports": [{"port": 80, "endPort": 81}]}], "egress": [{"ports": [{"port": 81, "endPort": 82}]}]});
    [cases, vec![vec![both]]].concat()
}

pub fn beside_kube_router(world: &mut World) -> Result<()> {
    let Some(upstream) = world.upstream() else { return Ok(()) };
    world.lab.add_ipv6()?;
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER);
    let file = file.set("network.secondary", json!({"pods": "fd00:10:244::/56", "services": "fd00:10:96::/112"}));
    let kubectl = world.build(&file)?;
    let names = ["x/a", "x/b", "x/c", "y/a", "y/b", "z/a"];
    let namespace = |name: &str| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": if name == "z" { json!({}) } else { json!({"team": name}) }}});
    let spec = json!({"selector": {"app": "a"}, "ports": [{"port": 80}]});
    let mut objects = Vec::from(["x", "y", "z"].map(namespace));
    objects.push(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "x", "name": "a"}, "spec": spec}),
    );
    for (place, name) in names.iter().enumerate() {
        let mut pod = pods::object(name, [N1, N2][place % 2]);
        pod["spec"]["containers"][0]["ports"] = json!([{"name": "web", "containerPort": 80 + place % 3}]);
        objects.push(pod);
    }
    pods::apply(&kubectl, &objects)?;
    let pods = names.iter().map(|name| Pod::find(&kubectl, name)).collect::<Result<Vec<_>>>()?;
    let service = serde_json::from_value(kubectl.get("service a --namespace=x")?["spec"]["clusterIP"].take())?;
    let mut paths = Vec::from_iter(pods[1..].iter().map(|from| (from, &pods[0], service, Port::Tcp(80))));
    for (from, to) in
        pods.iter().flat_map(|from| pods.iter().map(move |to| (from, to))).filter(|(from, to)| from.name != to.name)
    {
        let ports = [Port::Tcp(80), Port::Tcp(81), Port::Tcp(82), Port::Udp(80), Port::Sctp(80)];
        paths.extend(to.addresses.iter().flat_map(|address| ports.map(|port| (from, to, *address, port))));
    }

    // Two policies always exist, so that one call changes the case. One that selects nobody does nothing.
    let set = |specs: &[Value]| {
        let nobody = json!({"podSelector": {"matchLabels": {"app": "nobody"}}});
        let items = [0, 1].map(|place| policy(&format!("x/p{place}"), specs.get(place).unwrap_or(&nobody)));
        kubectl
            .command("replace --validate=false -f -")
            .feed(json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string().as_bytes())
            .or_else(|_| pods::apply(&kubectl, &items).map(|()| String::new()))
    };
    let settles_on = |wanted: &BTreeSet<usize>, seconds| {
        eventually("the same paths", seconds, || {
            let differing = &pods::arrivals(&paths)? ^ wanted;
            let shown = differing.iter().take(4).map(|place| {
                (&paths[*place].0.name, &paths[*place].1.name, paths[*place].2, paths[*place].3, wanted.contains(place))
            });
            ensure!(differing.is_empty(), "{} differ, such as {:?}", differing.len(), Vec::from_iter(shown));
            Ok(())
        })
    };
    let (all, cases, mut ours) = (BTreeSet::from_iter(0..paths.len()), cases(&pods), Vec::new());
    settles_on(&all, 30)?;
    for specs in &cases {
        set(specs)?;
        std::thread::sleep(Duration::from_millis(700));
        ours.push(pods::arrivals(&paths)?);
    }
    let distinct = BTreeSet::from_iter(&ours).len();
    world.figure(format!("{} cases on {} paths give {distinct} different matrices", cases.len(), paths.len()));
    ensure!(distinct >= 40, "the cases show too little");

    world.say("kube-router takes over");
    kubectl.command("delete networkpolicies --all --namespace=x").run()?;
    settles_on(&all, 10)?;
    blind_daemons(world, &kubectl)?;
    for host in [N1, N2] {
        world.install(host, &["ipset"])?;
        std::fs::copy(upstream.join("bin/kube-router"), world.lab.var_lib(host).join("kube-router"))?;
        std::fs::copy(world.path("kubeconfig"), world.lab.var_lib(host).join("kubeconfig"))?;
        let only = "--run-router=false --run-service-proxy=false --enable-cni=false --enable-ipv6 --service-cluster-ip-range=10.96.0.0/12,fd00:10:96::/112";
        world.lab.sh(host, &format!("systemd-run --unit=kube-router /var/lib/kube-router --kubeconfig=/var/lib/kubeconfig --hostname-override={host} {only}"))?;
    }
    for (place, (specs, ours)) in cases.iter().zip(&ours).enumerate() {
        // To kube-router, a port's name that no pod has means every port. The specification says none.
        if json!(specs).to_string().contains("missing") {
            let place = usize::from(specs[0]["policyTypes"][0] == "Ingress");
            ensure!(
                ours.iter().all(|path| ![paths[*path].0, paths[*path].1][place].name.starts_with("x/")),
                "such a name allows something"
            );
            continue;
        }
        set(specs)?;
        // Where two cases in a row agree, the first one's rules must not pass for the second's.
        std::thread::sleep(Duration::from_millis(700));
        if let Err(error) = settles_on(ours, if place == 0 { 30 } else { 8 }) {
            world.check(&format!("kube-router agrees on {}", json!(specs)), || Err(error));
        }
    }
    Ok(())
}
