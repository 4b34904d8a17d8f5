//! Virtual IPs in the kernel.
//!
//! Each is a /32 or /128 that is deprecated from the start, as kube-vip's are too. So the kernel never picks one as the
//! source of a connection, and it can be told from the host's own addresses without any configuration.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use futures::future::ready;
use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, CacheInfo};
use rtnetlink::packet_route::link::LinkFlags;

use crate::sys::netlink::Netlink;

pub struct Addresses(Netlink);

impl Addresses {
    pub fn open() -> Result<Self> {
        Netlink::open().map(Self)
    }

    /// Adds the address, or renews it. The kernel deletes it after `seconds`.
    pub async fn raise(&self, interface: u32, address: IpAddr, seconds: u32) -> Result<()> {
        let mut request = self.0.handle.address().add(interface, address, IpNet::from(address).prefix_len()).replace();
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = seconds;
        let attributes = &mut request.message_mut().attributes;
        attributes.push(AddressAttribute::CacheInfo(lifetimes));
        if address.is_ipv6() {
            // Duplicate detection would keep it silent for a second.
            attributes.push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
        }
        request.execute().await.with_context(|| format!("cannot add {address}"))
    }

    /// Deletes the address from wherever the host has it as a virtual IP.
    pub async fn withdraw(&self, address: IpAddr) -> Result<()> {
        for (_, message) in self.list().await?.into_iter().filter(|(held, _)| *held == address) {
            match self.0.handle.address().del(message).execute().await {
                // Its lifetime has just ended.
                Err(rtnetlink::Error::NetlinkError(refusal))
                    if refusal.to_io().raw_os_error() == Some(Errno::EADDRNOTAVAIL as i32) => {}
                other => other.with_context(|| format!("cannot delete {address}"))?,
            }
        }
        Ok(())
    }

    pub async fn held(&self) -> Result<BTreeSet<IpAddr>> {
        Ok(self.list().await?.into_iter().map(|(address, _)| address).collect())
    }

    async fn list(&self) -> Result<Vec<(IpAddr, AddressMessage)>> {
        let all = self.0.handle.address().get().execute();
        let held = all.try_filter_map(|message| ready(Ok(virtual_ip(&message).map(|address| (address, message)))));
        held.try_collect().await.context("cannot list the addresses")
    }

    /// Whether the interface is up and has a carrier.
    pub async fn is_connected(&self, interface: &str) -> bool {
        let links: Result<Vec<_>, _> = self.0.handle.link().get().match_name(interface).execute().try_collect().await;
        links.is_ok_and(|links| links.iter().any(|link| link.header.flags.contains(LinkFlags::LowerUp)))
    }
}

fn virtual_ip(message: &AddressMessage) -> Option<IpAddr> {
    let address = message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Address(address) => Some(*address),
        _ => None,
    })?;
    let is_alone = message.header.prefix_len == IpNet::from(address).prefix_len();
    (is_alone && message.header.flags.contains(AddressHeaderFlags::Deprecated)).then_some(address)
}
