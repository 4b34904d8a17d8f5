//! Dials the `kubernetes` Service, and asks cluster DNS for it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::future::select_ok;
use quorate_model::rpc::{DialServices, ServiceFaults};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

use crate::sys::installed;
use crate::sys::state::HostState;

/// Each has a port of its own, so a Service with one dead backend sends some of them to another.
const ATTEMPTS: u32 = 12;
const ATTEMPT_EVERY: Duration = Duration::from_millis(150);
const ANSWER_WITHIN: Duration = Duration::from_millis(1800);

/// From the host's own network, where kube-proxy's rules hold as they do for its pods.
pub async fn dial(state: Arc<HostState>, DialServices { api }: DialServices) -> Result<ServiceFaults> {
    let kubelet = installed::files(&state).kubelet;
    let dns = kubelet.as_ref().and_then(|kubelet| kubelet.cluster_dns());
    // Without a route, the host's packets never reach those rules, and a pod's do.
    let has_route = async |to: SocketAddr| socket_for(to).await.is_ok();
    let connected = async {
        let connect = async || Ok(TcpStream::connect(api).await.map(drop)?);
        let fault = if has_route(api).await { any_attempt(connect).await.err() } else { None };
        fault.map(|error| format!("{api}: {error}"))
    };
    let resolved = async {
        let (server, domain) = dns?;
        has_route(SocketAddr::new(server, 53)).await.then_some(())?;
        resolve(server, &format!("kubernetes.default.svc.{domain}")).await.err().map(|error| error.to_string())
    };
    let (api, dns) = tokio::join!(connected, resolved);
    Ok(ServiceFaults { api, dns })
}

pub async fn resolve(server: IpAddr, name: &str) -> Result<()> {
    let exchange = async || {
        let (socket, mut answer) = (socket_for(SocketAddr::new(server, 53)).await?, [0; 512]);
        socket.send(&query(name, server.is_ipv6())).await?;
        socket.recv(&mut answer).await?;
        Ok(answer)
    };
    let answer = any_attempt(exchange).await.map_err(|_| anyhow!("{server} does not answer for {name}"))?;
    let (code, answers) = (answer[3] & 0xf, u16::from_be_bytes([answer[6], answer[7]]));
    // A cache on an IPv4 address may serve a cluster of IPv6, which has no record of the kind that was asked for.
    ensure!(
        code == 0 && (answers > 0 || is_link_local(server)),
        "{server} has no address for {name} (response code {code})"
    );
    Ok(())
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if address.is_link_local())
}

async fn socket_for(peer: SocketAddr) -> std::io::Result<UdpSocket> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
    socket.connect(peer).await.map(|()| socket)
}

async fn any_attempt<T, Attempt: Future<Output = Result<T>>>(attempt: impl Fn() -> Attempt) -> Result<T> {
    let one = |index: u32| {
        let attempt = attempt();
        Box::pin(async move {
            sleep(ATTEMPT_EVERY * index).await;
            timeout(ANSWER_WITHIN, attempt).await.unwrap_or_else(|_| Err(anyhow!("timed out")))
        })
    };
    select_ok((0..ATTEMPTS).map(one)).await.map(|(answer, _)| answer)
}

fn query(name: &str, for_ipv6: bool) -> Vec<u8> {
    // An identifier, the wish for recursion, and one question.
    let mut packet = vec![0x51, 0x44, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.').filter(|label| !label.is_empty()) {
        packet.push(label.len().min(63) as u8);
        packet.extend(label.bytes().take(63));
    }
    packet.extend([0, 0, if for_ipv6 { 28 } else { 1 }, 0, 1]);
    packet
}
