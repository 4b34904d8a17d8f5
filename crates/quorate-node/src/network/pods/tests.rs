use super::nodes::Share;
use crate::sys::api::Objects;
use quorate_shared::command::run;

use super::*;
use crate::sys::netns::{isolated, sh};

fn share(range: &str, node_ip: &str) -> Share {
    Share { range: range.parse().unwrap(), node_ip: node_ip.parse().ok(), link: None, tunnel_end: node_ip.parse().ok() }
}

fn direct() -> Direct {
    serde_json::from_value(json!({"pods": "10.244.0.0/16", "nodeIp": "198.18.1.1"})).unwrap()
}

async fn sync_routes(pods: IpNet, others: &Objects<Share>) -> Result<()> {
    let own = Share { link: "198.18.1.0/24".parse().ok(), ..share("10.244.0.0/24", "198.18.1.1") };
    Routes::default().sync(&direct(), &[Family { pods, own: Some(own), others: others.clone() }]).await
}

async fn add_interface() {
    sh("ip link add eth0 mtu 1400 type veth peer name other; ip address add 198.18.1.1/24 dev eth0
        ip link set eth0 up; ip link set other up; ip route add 10.244.9.0/24 via 198.18.1.99")
    .await;
}

async fn routes() -> Vec<String> {
    let listed = sh("ip route show root 10.0.0.0/8").await;
    listed.lines().map(|line| line.split(" dev ").next().unwrap().to_owned()).collect()
}

#[test]
fn the_next_hop_is_the_internal_address_of_the_range_s_family() {
    let addresses = [("Hostname", "n2"), ("ExternalIP", "192.0.2.9"), ("InternalIP", "fd00::2")];
    let addresses = addresses.into_iter().chain([("InternalIP", "192.0.2.2")]);
    let addresses: Vec<_> = addresses.map(|(kind, address)| json!({"type": kind, "address": address})).collect();
    let spec = json!({"podCIDR": "10.244.2.0/24", "podCIDRs": ["10.244.2.0/24", "fd01:0:0:2::/64"]});
    let node: Node = serde_json::from_value(json!({"spec": spec, "status": {"addresses": addresses}})).unwrap();
    let pods = "10.244.0.0/16".parse().unwrap();
    assert_eq!(
        node.share(pods),
        Some(Share { tunnel_end: "fd00::2".parse().ok(), ..share("10.244.2.0/24", "192.0.2.2") })
    );
    assert_eq!(node.share("fd01::/56".parse().unwrap()), Some(share("fd01:0:0:2::/64", "fd00::2")));
    assert_eq!(serde_json::from_value::<Node>(json!({"spec": {}})).unwrap().share(pods), None);
}

#[test]
#[ignore = "needs root, ip and nft"]
fn routes_follow_the_nodes_and_leave_others_alone() {
    isolated(async {
        add_interface().await;
        let pods = "10.244.0.0/16".parse().unwrap();
        let mut nodes = Objects::from([
            ("n2".to_owned(), share("10.244.2.0/24", "198.18.1.2")),
            ("n3".to_owned(), share("10.244.3.0/24", "198.18.1.3")),
            ("far".to_owned(), share("10.244.1.0/24", "198.18.7.7")),
            ("odd".to_owned(), share("10.7.0.0/16", "198.18.1.7")),
        ]);
        let fault = sync_routes(pods, &nodes).await.unwrap_err().to_string();
        assert!(fault.contains("(far): that node is not on this host's network"), "{fault}");
        assert!(fault.contains("odd has the range 10.7.0.0/16"), "{fault}");
        let foreign = "10.244.9.0/24 via 198.18.1.99";
        assert_eq!(routes().await, ["10.244.2.0/24 via 198.18.1.2", "10.244.3.0/24 via 198.18.1.3", foreign]);

        nodes = Objects::from([("n2".to_owned(), share("10.244.2.0/24", "198.18.1.22"))]);
        for disturbance in ["ip link set other down", "ip route flush proto 81", "true"] {
            sh(disturbance).await;
            sync_routes(pods, &nodes).await.unwrap();
            assert_eq!(routes().await, ["10.244.2.0/24 via 198.18.1.22", foreign]);
        }
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn rules_come_back_and_everything_is_removed() {
    isolated(async {
        add_interface().await;
        sh("ip link add quorate0 type bridge; nft add table inet site
            nft 'add chain inet site pass { type filter hook forward priority 0; policy drop; }'")
        .await;
        let before = sh("nft list ruleset").await;
        let root = tempfile::tempdir().unwrap();
        let host = HostState::at(root.path());
        let direct = direct();
        write_conflist(&host, &direct, Some(vec!["10.244.1.0/24".parse().unwrap()])).await.unwrap();
        let written: serde_json::Value = serde_json::from_slice(&fs::read(host.path(CONFLIST)).unwrap()).unwrap();
        assert_eq!(written["plugins"][0]["mtu"], 1400);
        assert_eq!(written["plugins"][0]["ipam"]["ranges"][0][0]["subnet"], "10.244.1.0/24");
        sync_routes(direct.pods, &[("n2".to_owned(), share("10.244.2.0/24", "198.18.1.2"))].into()).await.unwrap();

        let mut firewall = Firewall::new(direct.pods);
        for disturbance in ["true", "true", "nft flush table ip quorate", "nft flush chain inet site pass"] {
            sh(disturbance).await;
            firewall.ensure(&Surroundings::default()).await.unwrap();
            let rules = sh("nft list ruleset").await;
            assert_eq!(rules.matches("ip daddr != 10.244.0.0/16 masquerade").count(), 1, "{rules}");
            assert_eq!(rules.matches("10.244.0.0/16 accept").count(), 2, "{rules}");
        }

        for _ in 0..2 {
            remove_all(&host).await.unwrap();
        }
        assert_eq!(sh("nft list ruleset").await, before);
        assert_eq!(routes().await, ["10.244.9.0/24 via 198.18.1.99"]);
        assert!(run("ip", &["link", "show", BRIDGE]).await.is_err());
        assert!(!host.path(CONFLIST).exists());
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_node_on_another_link_is_reached_through_a_tunnel_that_comes_back() {
    isolated(async {
        add_interface().await;
        let far = |end| [("far".to_owned(), Share { link: "none".parse().ok(), ..share("10.244.2.0/24", end) })].into();
        for (disturbance, end) in [
            ("true", "198.18.7.7"),
            ("ip link set quorate-vx down", "198.18.7.7"),
            ("true", "198.18.7.8"),
            ("ip link delete quorate-vx", "198.18.7.8"),
        ] {
            sh(disturbance).await;
            sync_routes(direct().pods, &far(end)).await.unwrap();
            let state = sh("ip route get 10.244.2.5; ip link show quorate-vx; bridge fdb show dev quorate-vx").await;
            for part in
                ["via 10.244.2.0 dev quorate-vx src 10.244.0.0", "mtu 1350", &format!("dst {end} self permanent")]
            {
                assert!(state.contains(part) && state.matches(" dst ").count() == 1, "{state}");
            }
        }
    });
}

#[test]
fn of_two_nodes_with_one_range_the_older_keeps_it() {
    let node = |made: &str| {
        serde_json::from_value(json!({"metadata": {"creationTimestamp": made}, "spec": {"podCIDR": "10.244.1.0/24"}}))
            .unwrap()
    };
    let nodes = [("a".to_owned(), node("2026-02-01T00:00:00Z")), ("b".to_owned(), node("2026-01-01T00:00:00Z"))].into();
    assert!(shares_of(&nodes, direct().pods).keys().eq(["b"]));
}
