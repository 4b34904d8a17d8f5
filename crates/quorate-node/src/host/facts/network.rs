//! Addresses, routes and listening ports.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use futures::{TryStreamExt, future};
use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::{InterfaceFlags, if_nameindex};
use nix::sys::socket::SockaddrStorage;
use quorate_model::observed::{InterfaceAddress, Route};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage};

use crate::sys::disk::{entries, text};
use crate::sys::processes;
use crate::sys::state::HostState;

const ETHERNET_MTU: u32 = 1500;
/// The state column of `/proc/net/tcp`.
const LISTEN: &str = "0A";

pub fn addresses(state: &HostState) -> Result<Vec<InterfaceAddress>> {
    let ip = |socket: SockaddrStorage| -> Option<IpAddr> {
        socket.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| socket.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    let is_local_only = |address: &IpAddr| match address {
        IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unicast_link_local(),
    };
    let unusable = super::ipv6::unusable(state);
    let all = getifaddrs().context("cannot list the addresses")?;
    let usable = all.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|entry| {
        let address = ip(entry.address?).filter(|address| !is_local_only(address) && !unusable.contains(address))?;
        let network = IpNet::with_netmask(address, ip(entry.netmask?)?).ok()?;
        // An address may carry a label such as `eth0:1`.
        let interface = entry.interface_name.split(':').next()?.to_owned();
        let mtu = text(state, &format!("/sys/class/net/{interface}/mtu")).trim().parse().unwrap_or(ETHERNET_MTU);
        Some(InterfaceAddress { interface, network, mtu })
    });
    Ok(usable.collect())
}

/// The IPv4 addresses that have a lifetime, as DHCP clients give them. IPv6 hosts derive theirs, and keep them.
pub async fn leased() -> Result<BTreeSet<IpAddr>> {
    let lease = |message: AddressMessage| {
        message.attributes.iter().find_map(|attribute| match attribute {
            AddressAttribute::Local(own @ IpAddr::V4(_)) => {
                (!message.header.flags.contains(AddressHeaderFlags::Permanent)).then_some(*own)
            }
            _ => None,
        })
    };
    let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
    let all = handle.address().get().execute();
    tokio::select! {
        leased = all.try_filter_map(|message| future::ok(lease(message))).try_collect() => {
            leased.context("cannot list the addresses")
        }
        () = connection => anyhow::bail!("cannot list the addresses: netlink closed"),
    }
}

fn interface_names() -> Result<HashMap<u32, String>> {
    let interfaces = if_nameindex().context("cannot list the interfaces")?;
    Ok(interfaces
        .iter()
        .map(|interface| (interface.index(), interface.name().to_string_lossy().into_owned()))
        .collect())
}

pub async fn routes() -> Result<Vec<Route>> {
    let names = interface_names()?;
    let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
    let all = handle.route().get(RouteMessage::default()).execute();
    tokio::select! {
        routes = all.try_filter_map(|message| future::ok(route(&message, &names))).try_collect() => {
            routes.context("cannot list the routes")
        }
        () = connection => anyhow::bail!("cannot list the routes: netlink closed"),
    }
}

fn route(message: &RouteMessage, names: &HashMap<u32, String>) -> Option<Route> {
    let ip = |address: &RouteAddress| match *address {
        RouteAddress::Inet(v4) => Some(IpAddr::from(v4)),
        RouteAddress::Inet6(v6) => Some(IpAddr::from(v6)),
        _ => None,
    };
    let mut destination: IpAddr = match (message.header.table, message.header.address_family) {
        (RouteHeader::RT_TABLE_MAIN, AddressFamily::Inet) => Ipv4Addr::UNSPECIFIED.into(),
        (RouteHeader::RT_TABLE_MAIN, AddressFamily::Inet6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut gateway, mut index) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Gateway(address) => gateway = ip(address),
            RouteAttribute::Oif(interface) => index = Some(*interface),
            RouteAttribute::MultiPath(hops) => index = hops.first().map(|hop| hop.interface_index),
            _ => {}
        }
    }
    let destination = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
    Some(Route { destination, gateway, interface: names.get(&index?)?.clone() })
}

/// From `SSH_CONNECTION`: the client's address and port, then the server's.
pub fn own_end(connection: &str) -> Option<IpAddr> {
    let address = connection.split_whitespace().nth(2)?.split('%').next()?;
    address.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

pub fn listening(state: &HostState) -> BTreeMap<u16, Option<String>> {
    let rows = |table: &str| {
        let file = fs::File::open(state.path(table)).into_iter();
        file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok).skip(1))
    };
    let listener = |line: String| {
        let columns: Vec<&str> = line.split_whitespace().collect();
        let port = u16::from_str_radix(columns.get(1)?.rsplit(':').next()?, 16).ok()?;
        (*columns.get(3)? == LISTEN).then_some((format!("socket:[{}]", columns.get(9)?), port))
    };
    // The kernel lists them first, and a busy host's connections take it seconds.
    let listeners = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(|table| rows(table).map_while(listener));
    let mut unclaimed: HashMap<String, u16> = listeners.collect();
    let mut ports: BTreeMap<u16, Option<String>> = unclaimed.values().map(|&port| (port, None)).collect();
    for (_, process) in processes(state) {
        if unclaimed.is_empty() {
            break;
        }
        let open = entries(process.join("fd")).filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
        for port in open.filter_map(|target| unclaimed.remove(target.to_str()?)) {
            ports.insert(port, fs::read_to_string(process.join("comm")).ok().map(|name| name.trim().to_owned()));
        }
    }
    ports
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::netns::{isolated, sh};

    #[test]
    fn the_hosts_end_of_the_connection_is_the_third_word() {
        assert_eq!(own_end("192.0.2.1 50000 ::ffff:192.0.2.7 22"), "192.0.2.7".parse().ok());
        assert_eq!(own_end(""), None);
    }

    #[test]
    fn a_listener_is_found_with_its_program() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let own_name = fs::read_to_string("/proc/self/comm").unwrap();
        let ports = listening(&HostState::at("/"));
        assert_eq!(ports[&listener.local_addr().unwrap().port()].as_deref(), Some(own_name.trim()));
    }

    #[test]
    #[ignore = "needs root, ip and nft"]
    fn only_usable_addresses_and_the_main_tables_routes_are_given() {
        isolated(async {
            sh("ip link add lan type veth peer off; ip link set lan up
                ip address add 192.0.2.7/24 dev lan label lan:1; ip address add 169.254.0.7/16 dev lan
                ip address add 198.51.100.7/24 dev off
                ip route add default via 192.0.2.1; ip route add 203.0.113.0/24 dev lan table 7")
            .await;
            let found = addresses(&HostState::at("/")).unwrap();
            let found: Vec<_> = found.iter().map(|own| format!("{} {}", own.interface, own.network)).collect();
            assert_eq!(found, ["lan 192.0.2.7/24"]);
            let routes = routes().await.unwrap().into_iter().filter(|route| route.destination.addr().is_ipv4());
            let routes: Vec<_> =
                routes.map(|to| format!("{} {:?} {}", to.destination, to.gateway, to.interface)).collect();
            assert_eq!(routes, ["0.0.0.0/0 Some(192.0.2.1) lan", "169.254.0.0/16 None lan", "192.0.2.0/24 None lan"]);
        });
    }
}
