//! Sends and catches the datagrams that test a UDP port.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use quorate_model::rpc::{CatchDatagrams, SendDatagrams};
use tokio::net::UdpSocket;
use tokio::time::timeout;

const WITHIN: Duration = Duration::from_secs(2);
const AGAIN_AFTER: Duration = Duration::from_millis(50);
/// More than a token and a host's name take.
const MOST_BYTES: usize = 512;

pub async fn catch(request: CatchDatagrams) -> Result<Option<BTreeSet<String>>> {
    let CatchDatagrams { address, mut awaited, as_pods: false } = request else {
        return super::pod_packets::catch(request).await.map(Some);
    };
    let socket = match UdpSocket::bind(address).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(None),
        other => other.with_context(|| format!("cannot listen on {address}"))?,
    };
    let listen = async {
        let mut buffer = [0; MOST_BYTES];
        while !awaited.is_empty() {
            let Ok((length, sender)) = socket.recv_from(&mut buffer).await else { continue };
            // The echo only lets the sender stop. A tunnel needs none, so a firewall may drop it.
            if awaited.remove(&*String::from_utf8_lossy(&buffer[..length])) {
                socket.send_to(&buffer[..length], sender).await.ok();
            }
        }
    };
    timeout(WITHIN, listen).await.ok();
    Ok(Some(awaited))
}

pub async fn send(request: SendDatagrams) -> Result<()> {
    if let Some(pods) = request.as_pods {
        return super::pod_packets::send(pods, request).await;
    }
    let SendDatagrams { text, targets, .. } = request;
    let sending: Vec<_> = targets.into_iter().map(|target| until_echoed(&text, target)).collect();
    timeout(WITHIN, try_join_all(sending)).await.map_or(Ok(()), |sent| sent.map(drop))
}

async fn until_echoed(text: &str, target: SocketAddr) -> Result<()> {
    let any: IpAddr = if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await.context("cannot open a UDP socket")?;
    loop {
        // The host's own firewall shows as an error here, and as a loss to the receiver.
        socket.send_to(text.as_bytes(), target).await.ok();
        if timeout(AGAIN_AFTER, socket.recv_from(&mut [0; MOST_BYTES])).await.is_ok_and(|echo| echo.is_ok()) {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_datagram_that_arrived_counts() {
        let taken = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = taken.local_addr().unwrap();
        let request =
            || CatchDatagrams { address, awaited: ["t n1", "t n2"].map(str::to_owned).into(), as_pods: false };
        assert_eq!(catch(request()).await.unwrap(), None);
        drop(taken);
        let from = |text: &str| send(SendDatagrams { text: text.to_owned(), targets: vec![address], as_pods: None });
        let ((), (), missed) = tokio::try_join!(from("t n1"), from("other n2"), catch(request())).unwrap();
        assert_eq!(missed, Some(["t n2".to_owned()].into()));
    }
}
