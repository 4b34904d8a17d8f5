//! Asks the kernel about tables and chains. `nft` does not tell how often one is used, and listing a large table takes it seconds.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, send, socket,
};
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator, parse_i32,
};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::awaitable;

/// The multicast group that hears of every change.
const EVENTS: u32 = 1 << 6;
/// Types of messages, from `linux/netfilter/nf_tables.h`, after their subsystem's number.
const DELETE_TABLE: u16 = 10 << 8 | 2;
const GET_CHAIN: u16 = 10 << 8 | 4;
const GET_RULE: u16 = 10 << 8 | 7;
/// Their attributes.
const TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
const CHAIN_HANDLE: u16 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_USE: u16 = 6;
/// Netlink's header, and netfilter's, which starts with the family.
const HEADERS: [usize; 2] = [16, 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Ip = 2,
    Ip6 = 10,
}

impl Family {
    pub fn name(self) -> &'static str {
        if self == Self::Ip { "ip" } else { "ip6" }
    }
}

#[derive(Debug, PartialEq)]
pub struct Chain {
    pub family: Family,
    pub name: String,
    pub handle: u64,
    /// Its rules, and the jumps to it.
    pub uses: u32,
}

/// Returns once any table is deleted, as by a firewall's reload, or else after `within`. A failure takes that long too.
pub async fn await_deletion(within: Duration) -> Result<()> {
    let listen = async {
        let events = awaitable(open(SockFlag::SOCK_NONBLOCK)?)?;
        bind(events.as_raw_fd(), &NetlinkAddr::new(0, EVENTS))?;
        let mut buffer = vec![0; 1 << 16];
        loop {
            let mut ready = events.readable().await?;
            match recv(events.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Err(Errno::EAGAIN) => ready.clear_ready(),
                Ok(length) if messages(&buffer[..length]).all(|own| own.message_type() != DELETE_TABLE) => {}
                // Many events at once overrun the socket, and a reload makes many.
                Ok(_) | Err(Errno::ENOBUFS) => return anyhow::Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    };
    let deadline = Instant::now() + within;
    let heard = timeout_at(deadline, listen).await.unwrap_or(Ok(()));
    if heard.is_err() {
        sleep_until(deadline).await;
    }
    heard
}

/// Of the tables with this name.
pub fn for_each_chain(table: &str, mut each: impl FnMut(Chain) -> Result<()>) -> Result<()> {
    for family in [Family::Ip, Family::Ip6] {
        let chain = |attributes: &[u8]| {
            text(attributes, TABLE).filter(|own| own == table)?;
            let handle = u64::from_be_bytes(value(attributes, CHAIN_HANDLE)?.try_into().ok()?);
            let uses = u32::from_be_bytes(value(attributes, CHAIN_USE)?.try_into().ok()?);
            Some(Chain { family, name: text(attributes, CHAIN_NAME)?, handle, uses })
        };
        dump(GET_CHAIN, family, &[], |attributes| chain(attributes).map_or(Ok(()), &mut each))?;
    }
    Ok(())
}

pub fn has_rules(table: &str, chain: &Chain) -> Result<bool> {
    let mut has_rules = false;
    dump(GET_RULE, chain.family, &[(TABLE, table), (RULE_CHAIN, &chain.name)], |_| {
        has_rules = true;
        Ok(())
    })?;
    Ok(has_rules)
}

fn value(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    NlasIterator::new(attributes).map_while(Result::ok).find(|own| own.kind() == kind).map(|own| own.value().to_vec())
}

fn text(attributes: &[u8], kind: u16) -> Option<String> {
    Some(String::from_utf8(value(attributes, kind)?).ok()?.trim_end_matches('\0').to_owned())
}

/// Gives `each` the attributes of each answer.
fn dump(kind: u16, family: Family, filter: &[(u16, &str)], mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let filter = Vec::from_iter(filter.iter().map(|(kind, text)| DefaultNla::new(*kind, format!("{text}\0").into())));
    let start = HEADERS[0] + HEADERS[1];
    let mut bytes = vec![0; start + filter.as_slice().buffer_len()];
    filter.as_slice().emit(&mut bytes[start..]);
    bytes[HEADERS[0]] = family as u8;
    let (length, mut request) = (bytes.len().try_into()?, NetlinkBuffer::new(&mut bytes));
    request.set_length(length);
    request.set_message_type(kind);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);

    let kernel = open(SockFlag::empty())?;
    send(kernel.as_raw_fd(), &bytes, MsgFlags::empty())?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = recv(kernel.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        for message in messages(&buffer[..length]) {
            let (head, attributes) = message.payload().split_at_checked(HEADERS[1]).unwrap_or_default();
            match message.message_type() {
                NLMSG_DONE => return Ok(()),
                NLMSG_ERROR => bail!("nftables cannot be read: {}", Errno::from_raw(-parse_i32(head)?)),
                _ => each(attributes)?,
            }
        }
    }
}

fn open(flags: SockFlag) -> nix::Result<OwnedFd> {
    socket(AddressFamily::Netlink, SockType::Raw, flags | SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter)
}

fn messages(mut rest: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(rest).ok()?;
        rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}
