//! Telling and asking the other machines on an interface's network.

use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::bind;
use quorate_model::rpc::Neighbours;
use socket2::{Domain, Protocol, Socket, Type};

use super::frames::{self, Mac};

const ETHERNET: u16 = 1;
const QUESTIONS: usize = 3;
const ANSWER_WITHIN: Duration = Duration::from_millis(300);

/// A socket for whole frames on one interface.
pub struct Card {
    pub index: u32,
    mac: Mac,
    socket: Socket,
}

impl Card {
    /// `None` for an interface without ARP. It receives the frames of the type `hears`, and with 0 none.
    pub fn open(interface: &str, hears: u16) -> Result<Option<Self>> {
        let mut entries = getifaddrs().context("cannot list the interfaces")?;
        // The first entry of an interface is that of its link.
        let entry = entries.find(|entry| entry.interface_name == interface);
        let entry = entry.with_context(|| format!("there is no interface {interface}"))?;
        let link = entry.address.as_ref().and_then(|address| address.as_link_addr());
        let link = link.filter(|link| link.hatype() == ETHERNET && !entry.flags.contains(InterfaceFlags::IFF_NOARP));
        let Some((link, mac)) = link.and_then(|link| Some((link, link.addr()?))) else { return Ok(None) };
        let socket = Socket::new(Domain::PACKET, Type::RAW, Some(Protocol::from(i32::from(hears.to_be()))));
        let socket = socket.context("cannot open a packet socket")?;
        bind(socket.as_raw_fd(), link).with_context(|| format!("cannot bind to {interface}"))?;
        socket.set_nonblocking(hears == 0)?;
        Ok(Some(Self { index: link.ifindex().try_into()?, mac, socket }))
    }

    pub fn announce(&self, address: IpAddr) -> Result<()> {
        let sent = self.socket.send(&frames::announcement(self.mac, address));
        sent.map(drop).with_context(|| format!("cannot announce {address}"))
    }
}

/// Takes a second where nobody answers.
pub fn ask(interface: &str, address: IpAddr) -> Result<Neighbours> {
    let hears = if address.is_ipv4() { frames::ARP } else { frames::IPV6 };
    let Some(Card { mac, mut socket, .. }) = Card::open(interface, hears)? else { return Ok(Neighbours::None) };
    socket.set_read_timeout(Some(ANSWER_WITHIN / 4))?;
    let mut frame = [0; 128];
    for _ in 0..QUESTIONS {
        socket.send(&frames::question(mac, address)).with_context(|| format!("cannot send on {interface}"))?;
        let asked = Instant::now();
        while asked.elapsed() < ANSWER_WITHIN {
            let length = match socket.read(&mut frame) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                other => other.with_context(|| format!("cannot listen on {interface}"))?,
            };
            if let Some(theirs) = frames::claimant(&frame[..length], address) {
                return Ok(Neighbours::Taken(theirs.map(|byte| format!("{byte:02x}")).join(":")));
            }
        }
    }
    Ok(Neighbours::Free)
}
