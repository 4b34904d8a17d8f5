//! Against the real kernel, in a network namespace of the test's own.

use std::net::UdpSocket;

use quorate_model::cluster::Endpoint;
use quorate_model::rpc::endpoint::Answer;
use quorate_model::rpc::{Neighbours, ProbeEndpoint};

use super::neighbours::{Card, ask};
use super::*;
use crate::daemon::tests::{Server, authority};
use crate::sys::netns::{isolated, sh};

const CABLE: &str = "ip link add near address 02:00:00:00:00:01 type veth peer far address 02:00:00:00:00:02
    ip link set near up; ip link set far up
    ip address add 192.0.2.1/24 dev near; ip address add 2001:db8::1/64 dev near nodad";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
#[ignore = "needs root, ip and nft"]
fn an_address_is_no_source_and_goes_by_itself() {
    isolated(async {
        sh(CABLE).await;
        let (addresses, card) = (Addresses::open().unwrap(), Card::open("near", 0).unwrap().unwrap());
        let families = [("192.0.2.100", "192.0.2.101", "192.0.2.1"), ("2001:db8::100", "2001:db8::101", "2001:db8::1")];
        for (held, neighbour, own) in families.map(|(held, neighbour, own)| (ip(held), ip(neighbour), ip(own))) {
            addresses.raise(card.index, held, 600).await.unwrap();
            assert_eq!(addresses.held().await.unwrap(), [held].into());
            let socket = UdpSocket::bind((ip(if held.is_ipv4() { "0.0.0.0" } else { "::" }), 0)).unwrap();
            socket.connect((neighbour, 9)).unwrap();
            assert_eq!(socket.local_addr().unwrap().ip(), own);
            addresses.withdraw(own).await.unwrap();
            addresses.withdraw(held).await.unwrap();
            assert!(addresses.held().await.unwrap().is_empty() && UdpSocket::bind((own, 0)).is_ok());

            addresses.raise(card.index, held, 600).await.unwrap();
            addresses.raise(card.index, held, 1).await.unwrap();
            let gone = async {
                while !addresses.held().await.unwrap().is_empty() {
                    sleep(Duration::from_millis(50)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(60), gone).await.unwrap();
        }
        assert!(addresses.is_connected("near").await && !addresses.is_connected("absent").await);
        sh("ip link set far down").await;
        assert!(!addresses.is_connected("near").await);
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_neighbour_that_has_the_address_answers() {
    isolated(async {
        sh(&format!("{CABLE}; ip address add 192.0.2.2/32 dev far; ip address add 2001:db8::2/128 dev far nodad"))
            .await;
        for taken in ["192.0.2.2", "2001:db8::2"] {
            assert_eq!(ask("near", ip(taken)).unwrap(), Neighbours::Taken("02:00:00:00:00:02".into()), "{taken}");
        }
        assert_eq!(ask("near", ip("192.0.2.3")).unwrap(), Neighbours::Free);
        sh("ip link set near arp off").await;
        assert_eq!(ask("near", ip("192.0.2.2")).unwrap(), Neighbours::None);
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn an_announcement_corrects_a_neighbours_cache() {
    isolated(async {
        sh(&format!("{CABLE}; ip address add 192.0.2.2/32 dev far")).await;
        let card = Card::open("far", 0).unwrap().unwrap();
        for moved in ["192.0.2.100", "2001:db8::100"] {
            sh(&format!("ip neighbour add {moved} lladdr 02:00:00:00:00:09 nud stale dev near")).await;
            let mut cache = String::new();
            for _ in 0..100 {
                card.announce(ip(moved)).unwrap();
                cache = sh(&format!("ip neighbour show {moved}")).await;
                if cache.contains("02:00:00:00:00:02") {
                    break;
                }
            }
            assert!(cache.contains("02:00:00:00:00:02"), "{cache}");
        }
    });
}

#[tokio::test]
async fn the_clusters_servers_are_told_from_others_with_the_same_name() {
    let (ours, theirs) = (authority(), authority());
    let server = Server::start(&ours).await;
    let answer = async |host: &str, port, ca_pem| {
        quorate_shared::endpoint::probe(&ProbeEndpoint { endpoint: Endpoint { host: host.into(), port }, ca_pem }).await
    };
    let port = server.address.port();
    assert_eq!(answer("127.0.0.1", port, ours.pem()).await, Answer::Good);
    assert_eq!(answer("localhost", port, ours.pem()).await, Answer::Outdated);
    assert_eq!(answer("localhost", port, theirs.pem()).await, Answer::Stranger);
    assert_eq!(answer("127.0.0.1", port, String::new()).await, Answer::Stranger);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let unanswered = answer("127.0.0.1", silent.local_addr().unwrap().port(), ours.pem()).await;
    assert_eq!(unanswered, Answer::None("timed out".into()));
}
