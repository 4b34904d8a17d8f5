//! Routes and interfaces, over netlink.

use rtnetlink::packet_route::address::AddressScope;
use rtnetlink::packet_route::link::{InfoKind, LinkInfo, LinkMessage};
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use futures::future::ready;
use ipnet::IpNet;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol};

use crate::sys::netlink::Netlink;

/// Marks Quorate's routes: `ip route show proto 81`. No routing daemon has registered it.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(81);

pub struct Kernel(Netlink);

pub struct OwnRoute(RouteMessage);

impl OwnRoute {
    /// Its destination and gateway.
    pub fn target(&self) -> Option<(IpNet, IpAddr)> {
        let ip = |address: &RouteAddress| match *address {
            RouteAddress::Inet(v4) => Some(IpAddr::from(v4)),
            RouteAddress::Inet6(v6) => Some(IpAddr::from(v6)),
            _ => None,
        };
        let (mut destination, mut gateway) = (None, None);
        for attribute in &self.0.attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address),
                RouteAttribute::Gateway(address) => gateway = ip(address),
                _ => {}
            }
        }
        IpNet::new(destination?, self.0.header.destination_prefix_length).ok().zip(gateway)
    }
}

impl Kernel {
    pub fn open() -> Result<Self> {
        Netlink::open().map(Self)
    }

    pub async fn own_routes(&self) -> Result<Vec<OwnRoute>> {
        let all = self.0.handle.route().get(RouteMessage::default()).execute();
        let own = all.try_filter(|route| {
            let is_ip = matches!(route.header.address_family, AddressFamily::Inet | AddressFamily::Inet6);
            ready(is_ip && route.header.protocol == PROTOCOL)
        });
        own.map_ok(OwnRoute).try_collect().await.context("cannot list the routes")
    }

    pub fn handle(&self) -> &rtnetlink::Handle {
        &self.0.handle
    }

    /// Never replaces someone else's route. `tunnel` is the index of that interface, if the route takes it.
    pub async fn add_route(&self, range: IpNet, gateway: IpAddr, tunnel: Option<u32>) -> Result<()> {
        let mut route = RouteMessageBuilder::<IpAddr>::new().protocol(PROTOCOL);
        if let Some(index) = tunnel {
            route = route.output_interface(index).onlink();
        }
        let route = route.destination_prefix(range.network(), range.prefix_len())?.gateway(gateway)?.build();
        match self.0.handle.route().add(route).execute().await {
            Err(rtnetlink::Error::NetlinkError(refusal)) => match refusal.to_io().kind() {
                ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => {
                    bail!("that node is not on this host's network, and `quorate apply` has yet to give it a tunnel")
                }
                ErrorKind::AlreadyExists => bail!("something else has a route to that range"),
                _ => Err(refusal.to_io().into()),
            },
            other => Ok(other?),
        }
    }

    pub async fn delete_route(&self, OwnRoute(mut route): OwnRoute) -> Result<()> {
        // The kernel reports flags, such as "link down", that it refuses in a request.
        route.header.flags = Default::default();
        self.0.handle.route().del(route).execute().await.context("cannot delete a route")
    }

    /// The MTU of the interface that has `address`.
    pub async fn mtu_of(&self, address: IpAddr) -> Result<u32> {
        let found: Vec<_> = self.0.handle.address().get().set_address_filter(address).execute().try_collect().await?;
        let index = found.first().with_context(|| format!("no interface has the node's address {address}"))?;
        let link = self.0.handle.link().get().match_index(index.header.index).execute().try_next().await?;
        link.as_ref().and_then(mtu).with_context(|| format!("the interface with {address} has no MTU"))
    }

    pub async fn link(&self, name: &str) -> Result<Option<LinkMessage>> {
        let Ok(index) = nix::net::if_::if_nametoindex(name) else { return Ok(None) };
        Ok(self.0.handle.link().get().match_index(index).execute().try_next().await?)
    }

    /// The indexes of the interfaces with an address that lead to other machines. Bridges and VPNs are their software's.
    pub async fn cards(&self) -> Result<BTreeSet<u32>> {
        let addresses: Vec<_> = self.0.handle.address().get().execute().try_collect().await?;
        let global = addresses.iter().filter(|address| address.header.scope == AddressScope::Universe);
        let is_card = |info: &LinkInfo| match info {
            LinkInfo::Kind(kind) => {
                [InfoKind::Veth, InfoKind::Vlan, InfoKind::Bond, InfoKind::MacVlan, InfoKind::IpVlan].contains(kind)
            }
            _ => true,
        };
        let is_other =
            |attribute: &LinkAttribute| matches!(attribute, LinkAttribute::LinkInfo(all) if !all.iter().all(is_card));
        let mut cards = BTreeSet::new();
        for index in BTreeSet::from_iter(global.map(|address| address.header.index)) {
            let link = self.0.handle.link().get().match_index(index).execute().try_next().await?;
            cards.extend(link.filter(|link| !link.attributes.iter().any(is_other)).map(|_| index));
        }
        Ok(cards)
    }

    pub async fn delete_link(&self, name: &str) -> Result<()> {
        let Ok(index) = nix::net::if_::if_nametoindex(name) else { return Ok(()) };
        self.0.handle.link().del(index).execute().await.with_context(|| format!("cannot delete the interface {name}"))
    }
}

pub fn mtu(link: &LinkMessage) -> Option<u32> {
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::Mtu(mtu) => Some(*mtu),
        _ => None,
    })
}
