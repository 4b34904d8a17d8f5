//! The Ethernet frames with which an address is announced and asked for: ARP (RFC 5227), and neighbour discovery
//! (RFC 4861).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Tells every neighbour that `address` is now at `mac`.
pub fn announcement(mac: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => arp_request(mac, address, address),
        IpAddr::V6(address) => {
            let target_link_address = [2, 1];
            let head = [ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
            icmpv6(mac, address, ALL_NODES, [&head[..], &address.octets(), &target_link_address, &mac].concat())
        }
    }
}

/// Asks who has `address`. It comes from no address, so that nobody learns anything from it.
pub fn question(mac: Mac, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => arp_request(mac, Ipv4Addr::UNSPECIFIED, address),
        IpAddr::V6(address) => {
            let [.., high, low] = address.segments();
            let solicited = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00 | high, low);
            let head = [SOLICITATION, 0, 0, 0, 0, 0, 0, 0];
            icmpv6(mac, Ipv6Addr::UNSPECIFIED, solicited, [&head[..], &address.octets()].concat())
        }
    }
}

/// The sender of a frame that lays claim to `address`.
pub fn claimant(frame: &[u8], address: IpAddr) -> Option<Mac> {
    let has = |offset: usize, bytes: &[u8]| frame.get(offset..offset + bytes.len()) == Some(bytes);
    let claims = match address {
        IpAddr::V4(address) => has(12, &ARP.to_be_bytes()) && has(28, &address.octets()),
        IpAddr::V6(address) => {
            has(12, &IPV6.to_be_bytes())
                && has(20, &[ICMPV6])
                && has(54, &[ADVERTISEMENT])
                && has(62, &address.octets())
        }
    };
    frame.get(6..12).filter(|_| claims)?.try_into().ok()
}

fn arp_request(mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    // Ethernet and IPv4, the lengths of their addresses, and "request".
    let head = [0, 1, 8, 0, 6, 4, 0, 1];
    [&[0xff; 6][..], &mac, &ARP.to_be_bytes(), &head, &mac, &sender.octets(), &[0; 6], &target.octets()].concat()
}

fn icmpv6(mac: Mac, source: Ipv6Addr, group: Ipv6Addr, mut message: Vec<u8>) -> Vec<u8> {
    let (source, group, length) = (source.octets(), group.octets(), message.len() as u8);
    let summed = [&source[..], &group, &[0, length, 0, ICMPV6], &message].concat();
    let mut sum: u32 = summed.chunks_exact(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    message[2..4].copy_from_slice(&(!(sum as u16)).to_be_bytes());
    // Only the highest hop limit shows that no router was passed.
    let head = [0x60, 0, 0, 0, 0, length, ICMPV6, 255];
    [&[0x33, 0x33][..], &group[12..], &mac, &IPV6.to_be_bytes(), &head, &source, &group, &message].concat()
}
