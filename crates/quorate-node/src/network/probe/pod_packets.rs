//! Packets with pod addresses, handed to a neighbour as a route would. Neither host needs a route or an address for it.

use crate::sys::awaitable;
use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use quorate_model::rpc::{CatchDatagrams, SendDatagrams};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::time::{sleep, timeout};

const WITHIN: Duration = Duration::from_secs(1);
const ROUNDS: u32 = 30;
const UDP: u8 = 17;
const WITH_OWN_HEADER: i32 = 255;

/// The length of the IP header, and the frames' type.
fn layout(address: IpAddr) -> (usize, u16) {
    if address.is_ipv4() { (20, 0x0800) } else { (40, 0x86dd) }
}

/// From the last address of the range to the first, which no pod has. It lives for one hop, so nobody forwards it.
fn packet(pods: IpNet, port: u16, text: &str) -> Vec<u8> {
    let [high, low] = (8 + text.len() as u16).to_be_bytes();
    // The kernel fills in the length and the checksum of IPv4.
    let (head, addresses) = match pods {
        IpNet::V4(pods) => (
            vec![0x45, 0, 0, 0, 0, 0, 0, 0, 1, UDP, 0, 0],
            [(pods.broadcast().to_bits() - 1).to_be_bytes(), pods.network().octets()].concat(),
        ),
        IpNet::V6(pods) => {
            (vec![0x60, 0, 0, 0, high, low, UDP, 1], [pods.broadcast().octets(), pods.network().octets()].concat())
        }
    };
    let mut datagram = [&port.to_be_bytes()[..], &port.to_be_bytes(), &[high, low, 0, 0], text.as_bytes()].concat();
    let summed = [&addresses[..], &[0, UDP, high, low], &datagram, &[0]].concat();
    let sum: u32 = summed.chunks_exact(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    datagram[6..8].copy_from_slice(&((0xffff - sum % 0xffff) as u16).to_be_bytes());
    [head, addresses, datagram].concat()
}

pub async fn send(pods: IpNet, SendDatagrams { text, targets, .. }: SendDatagrams) -> Result<()> {
    let domain = if pods.addr().is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(WITH_OWN_HEADER.into()))
        .context("cannot open a raw socket")?;
    for _ in 0..ROUNDS {
        for target in &targets {
            // The address given here chooses the next hop. A refusal is a loss to the receiver.
            socket.send_to(&packet(pods, target.port(), &text), &SocketAddr::new(target.ip(), 0).into()).ok();
        }
        sleep(WITHIN * 2 / ROUNDS).await;
    }
    Ok(())
}

/// Gives the texts that did not come.
pub async fn catch(CatchDatagrams { address, mut awaited, .. }: CatchDatagrams) -> Result<BTreeSet<String>> {
    let (header, kind) = layout(address.ip());
    let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(Protocol::from(i32::from(kind.to_be()))));
    let socket = socket.context("cannot open a packet socket")?;
    // Loads the destination port, and keeps the packet only if that is the one.
    let (load, jump_if_equal, keep) = (0x28, 0x15, 0x06);
    socket.attach_filter(&[
        SockFilter::new(load, 0, 0, header as u32 + 2),
        SockFilter::new(jump_if_equal, 0, 1, address.port().into()),
        SockFilter::new(keep, 0, 0, 512),
        SockFilter::new(keep, 0, 0, 0),
    ])?;
    let (socket, mut buffer) = (awaitable(socket)?, [0; 512]);
    let listen = async {
        while !awaited.is_empty() {
            let length = socket.async_io(Interest::READABLE, |mut socket| socket.read(&mut buffer)).await?;
            awaited.remove(&*String::from_utf8_lossy(buffer.get(header + 8..length).unwrap_or_default()));
        }
        anyhow::Ok(())
    };
    timeout(WITHIN, listen).await.unwrap_or(Ok(()))?;
    Ok(awaited)
}
