//! What the kernel knows about IPv6 addresses beyond the addresses themselves.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use crate::sys::disk::text;
use crate::sys::state::HostState;

const GLOBAL_SCOPE: &str = "00";
const TEMPORARY: u32 = 0x01;
const DUPLICATE: u32 = 0x08;

/// Each global address, with its flags and its interface.
fn global_addresses(state: &HostState) -> Vec<(Ipv6Addr, u32, String)> {
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [address, _, _, GLOBAL_SCOPE, flags, interface] => Some((
            u128::from_str_radix(address, 16).ok()?.into(),
            u32::from_str_radix(flags, 16).ok()?,
            interface.to_owned(),
        )),
        _ => None,
    };
    text(state, "/proc/net/if_inet6").lines().filter_map(entry).collect()
}

/// Privacy addresses, which are gone within days, and those that another machine turned out to have.
pub fn unusable(state: &HostState) -> BTreeSet<IpAddr> {
    let unusable = global_addresses(state).into_iter().filter(|(_, flags, _)| flags & (TEMPORARY | DUPLICATE) != 0);
    unusable.map(|(address, ..)| address.into()).collect()
}

/// The interfaces on which the kernel heeds router advertisements now.
pub fn advertised_interfaces(state: &HostState) -> Vec<String> {
    let heeds = |interface: &String| {
        let setting = |name: &str| text(state, &format!("/proc/sys/net/ipv6/conf/{interface}/{name}"));
        matches!((setting("accept_ra").trim(), setting("forwarding").trim()), ("2", _) | ("1", "0"))
    };
    let interfaces: BTreeSet<String> = global_addresses(state).into_iter().map(|(.., interface)| interface).collect();
    interfaces.into_iter().filter(heeds).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    #[test]
    fn privacy_addresses_and_heeded_advertisements_are_found() {
        let addresses = "20010db8000000000000000000000001 02 40 00 80     eth0\n\
                         20010db80000000000000000000000aa 02 40 00 01     eth0\n\
                         fe800000000000000000000000000001 03 40 20 80    veth1\n\
                         fd000000000000000000000000000001 04 40 00 80 quorate0\n";
        let (_root, state) = host_with(&[
            ("/proc/net/if_inet6", addresses),
            ("/proc/sys/net/ipv6/conf/eth0/accept_ra", "1\n"),
            ("/proc/sys/net/ipv6/conf/eth0/forwarding", "0\n"),
            ("/proc/sys/net/ipv6/conf/veth1/accept_ra", "2\n"),
            ("/proc/sys/net/ipv6/conf/quorate0/accept_ra", "1\n"),
            ("/proc/sys/net/ipv6/conf/quorate0/forwarding", "1\n"),
        ]);
        assert_eq!(unusable(&state), ["2001:db8::aa".parse().unwrap()].into());
        assert_eq!(advertised_interfaces(&state), ["eth0"]);
    }
}
