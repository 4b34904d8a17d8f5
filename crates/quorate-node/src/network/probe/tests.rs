use std::net::{IpAddr, Ipv4Addr};

use quorate_model::observed::{Direction, Drops};
use quorate_model::rpc::{Failure, Listeners, OpenListeners, Target, Verdict};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::*;
use crate::network::probe::listen::Registry;
use crate::sys::netns::{isolated, sh};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn open(registry: &Registry, name: &str, ports: &[u16]) -> Listeners {
    let request =
        OpenListeners { name: name.parse().unwrap(), address: LOOPBACK, ports: ports.iter().copied().collect() };
    registry.open(&request).unwrap()
}

fn target(port: u16, listeners: &Listeners) -> Target {
    Target { host: LOOPBACK.to_string(), port, listeners: Some(listeners.clone()) }
}

async fn verdicts(targets: Vec<Target>) -> Vec<Verdict> {
    dial::all(targets).await.into_iter().map(|dialled| dialled.verdict).collect()
}

#[tokio::test]
async fn only_the_expected_listener_passes() {
    let registry = Registry::default();
    let (right, other) = (open(&registry, "n1", &[]), open(&registry, "n2", &[]));
    let stranger = TcpListener::bind((LOOPBACK, 0)).await.unwrap();
    let ports = [right.spare_port, other.spare_port, stranger.local_addr().unwrap().port()];
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = stranger.accept().await {
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.ok();
        }
    });
    let expected = Listeners { temporary: ports.map(|port| (port, true)).into(), ..right };
    assert_eq!(
        verdicts(ports.map(|port| target(port, &expected)).into()).await,
        [Verdict::Passed, Verdict::WrongHost("n2".parse().ok()), Verdict::WrongHost(None)]
    );
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_port_in_use_is_left_to_its_owner_and_a_free_one_is_given_back() {
    isolated(async {
        let registry = Registry::default();
        let (first, second) = (open(&registry, "n1", &[2380]), open(&registry, "n1", &[2380]));
        assert_eq!((first.temporary[&2380], second.temporary[&2380]), (true, false));
        assert_eq!(verdicts(vec![target(2380, &first), target(2380, &second)]).await, [const { Verdict::Passed }; 2]);
        registry.close(&first.token).await;
        // Another test's child process holds a copy of the socket between its fork and its exec.
        while TcpListener::bind((Ipv4Addr::UNSPECIFIED, 2380)).await.is_err() {
            assert!(!sh("ss -Hltnp sport = :2380").await.contains(&format!("pid={},", std::process::id())));
        }
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn each_kind_of_filter_gets_its_verdict() {
    isolated(async {
        sh("ip link set lo mtu 1500; nft -f - <<END
            table inet site {
                chain input {
                    type filter hook input priority 0
                    tcp dport 1001 drop
                    tcp dport 1002 reject with tcp reset
                    tcp dport 1003 meta length > 1499 drop
                    tcp sport 1004 meta length > 1499 drop
                }
                chain translate {
                    type nat hook postrouting priority 100
                    tcp dport 1005 snat ip to 127.0.0.9
                }
            }\nEND")
        .await;
        let ports = [1001, 1002, 1003, 1004, 1005];
        let listeners = open(&Registry::default(), "n1", &ports);
        let results = dial::all(ports.map(|port| target(port, &listeners)).into()).await;
        let expected = [
            Verdict::NotConnected { how: Failure::TimedOut, spare_connected: true },
            Verdict::NotConnected { how: Failure::Refused, spare_connected: true },
            Verdict::LargePacketsLost { returning: false },
            Verdict::LargePacketsLost { returning: true },
            Verdict::Passed,
        ];
        assert!(results.iter().map(|dialled| &dialled.verdict).eq(&expected), "{results:?}");
        assert_eq!(results[4].source, "127.0.0.9".parse().ok());
        let place = "nftables table inet site, chain input".to_owned();
        let dropping = Filter { direction: Direction::Incoming, drops: Drops::Ports(1001, 1001), place };
        assert!(read_filters().await.contains(&dropping));
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn the_spare_port_tests_a_real_server_s_path_and_may_be_blocked() {
    isolated(async {
        let _server = TcpListener::bind((LOOPBACK, 2380)).await.unwrap();
        let listeners = open(&Registry::default(), "n1", &[2380]);
        sh("nft add table inet site; nft 'add chain inet site input { type filter hook input priority 0; }'
            ip link set lo mtu 1500; nft 'add rule inet site input meta length > 1400 drop'")
        .await;
        assert_eq!(verdicts(vec![target(2380, &listeners)]).await, [Verdict::LargePacketsLost { returning: false }]);
        sh(&format!("nft add rule inet site input tcp dport {} drop", listeners.spare_port)).await;
        let dialled = dial::all(vec![target(2380, &listeners)]).await.remove(0);
        assert_eq!((dialled.verdict, dialled.source), (Verdict::Passed, Some(LOOPBACK)));
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn many_probes_on_a_slow_link_all_pass() {
    isolated(async {
        sh("ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 8mbit burst 32kb latency 50ms").await;
        let listeners = open(&Registry::default(), "n1", &[6443]);
        assert_eq!(verdicts(vec![target(6443, &listeners); 60]).await, vec![Verdict::Passed; 60]);
    });
}
