//! The VXLAN interface. Each node's hardware address follows from its pod range, so none has to be learnt or published.

use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkInfo, LinkMessage};
use std::net::IpAddr;

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use ipnet::IpNet;
use nix::net::if_::if_nametoindex;
use quorate_model::cluster::pod_network::TUNNEL_PORT;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags};
use rtnetlink::packet_route::neighbour::NeighbourFlags;
use rtnetlink::{LinkUnspec, LinkVxlan};

use super::kernel::{Kernel, mtu};
use crate::network::TUNNEL;

const NETWORK_ID: u32 = 81;

pub struct Tunnel<'a> {
    kernel: &'a Kernel,
    pub index: u32,
}

/// `primary` is the node's range in the primary family.
fn hardware_address(primary: IpNet) -> Vec<u8> {
    [&[0x0a], &digest(&SHA256, primary.to_string().as_bytes()).as_ref()[..5]].concat()
}

/// A host that has moved needs a new interface.
fn sends_from(link: &LinkMessage, local: IpAddr) -> bool {
    let wanted = match local {
        IpAddr::V4(local) => InfoVxlan::Local(local),
        IpAddr::V6(local) => InfoVxlan::Local6(local),
    };
    let has_it = |info: &LinkInfo| matches!(info, LinkInfo::Data(InfoData::Vxlan(all)) if all.contains(&wanted));
    link.attributes
        .iter()
        .any(|attribute| matches!(attribute, LinkAttribute::LinkInfo(infos) if infos.iter().any(has_it)))
}

impl<'a> Tunnel<'a> {
    /// The host's own packets to other nodes' pods get an address of `ranges`, so that the replies take the tunnel too.
    pub async fn ensure(kernel: &'a Kernel, local: IpAddr, ranges: &[IpNet], wanted_mtu: u32) -> Result<Self> {
        let (handle, own) = (kernel.handle(), ranges.first().copied().map(hardware_address).unwrap_or_default());
        let link = kernel
            .link(TUNNEL)
            .await?
            .filter(|link| link.attributes.contains(&LinkAttribute::Address(own.clone())) && sends_from(link, local));
        if let Some(link) =
            link.as_ref().filter(|link| link.header.flags.contains(LinkFlags::Up) && mtu(link) == Some(wanted_mtu))
        {
            return Ok(Self { kernel, index: link.header.index });
        } else if link.is_none() {
            kernel.delete_link(TUNNEL).await?;
            // With a checksum, the receiver can merge packets before it unwraps them.
            let new = LinkVxlan::new(TUNNEL, NETWORK_ID).port(TUNNEL_PORT).learning(false).udp_csum(true).address(own);
            let new = match local {
                IpAddr::V4(local) => new.local(local),
                IpAddr::V6(local) => new.local6(local),
            };
            handle.link().add(new.build()).execute().await?;
        }
        let index = if_nametoindex(TUNNEL)?;
        for range in ranges {
            let mut address = handle.address().add(index, range.network(), range.max_prefix_len()).replace();
            address.message_mut().header.flags = AddressHeaderFlags::Nodad;
            address.execute().await?;
        }
        // Last, so that one which is up is whole.
        handle.link().set(LinkUnspec::new_with_index(index).mtu(wanted_mtu).up().build()).execute().await?;
        Ok(Self { kernel, index })
    }

    /// Has what is routed via the first address of `range` sent to `end`.
    pub async fn lead(&self, range: IpNet, primary: IpNet, end: IpAddr) -> Result<()> {
        let (neighbours, theirs) = (self.kernel.handle().neighbours(), hardware_address(primary));
        neighbours
            .add_bridge(self.index, &theirs)
            .destination(end)
            .flags(NeighbourFlags::Own)
            .replace()
            .execute()
            .await?;
        Ok(neighbours.add(self.index, range.network()).link_layer_address(&theirs).replace().execute().await?)
    }
}
