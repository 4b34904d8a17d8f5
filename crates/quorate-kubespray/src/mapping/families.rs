//! IPv6, alone or beside IPv4.

use super::groups::Scope::Nodes;
use super::kind::Kind;
use super::reader::{Reader, ask};
use super::report::Outcome;

/// After the rows, whose IPv4 ranges an IPv6-only cluster replaces.
pub fn map(reader: &mut Reader) {
    const PATH: &str = "network.secondary";
    let stack = reader.shared(Nodes, ask("ipv6_stack", Kind::Switch, PATH));
    let stack = stack.or_else(|| reader.shared(Nodes, ask("enable_dual_stack_networks", Kind::Switch, PATH)));
    let ipv4 = reader.shared(Nodes, ask("ipv4_stack", Kind::Switch, PATH));
    let (has_ipv6, has_ipv4) =
        (stack.as_ref().is_some_and(|it| it.value == true), ipv4.as_ref().is_none_or(|it| it.value == true));
    let section = if has_ipv4 { PATH } else { "network" };
    for setting in stack.iter().chain(&ipv4) {
        match (has_ipv6, has_ipv4) {
            (true, _) => reader.settle(setting, Outcome::Carried, section),
            (false, true) => reader.settle(setting, Outcome::NotNeeded, "the cluster has only IPv4"),
            (false, false) => reader.invalid(setting, "true for one of the two families", ""),
        }
    }
    let ranges = [
        ("kube_pods_subnet_ipv6", Kind::Range, "pods"),
        ("kube_service_addresses_ipv6", Kind::Range, "services"),
        ("kube_network_node_prefix_ipv6", Kind::Prefix, "nodePrefix"),
    ];
    for (variable, kind, field) in ranges.into_iter().filter(|_| has_ipv6) {
        let path = format!("{section}.{field}");
        if let Some(setting) = reader.shared(Nodes, ask(variable, kind, &path)) {
            reader.carry(&setting, &path, setting.value.clone());
        }
    }
}

/// The variables that hold a host's `address` and `advertise`.
pub fn address_variables(reader: &Reader) -> [&'static str; 2] {
    let is_ipv6 = reader.field("network.pods").as_str().is_some_and(|pods| pods.contains(':'));
    if is_ipv6 { ["ip6", "access_ip6"] } else { ["ip", "access_ip"] }
}

pub fn secondary_address(reader: &mut Reader, host: crate::inventory::HostId) -> Option<std::net::IpAddr> {
    if reader.field("network.secondary").is_null() {
        return None;
    }
    let path = reader.host_path("secondaryAddress");
    let setting = reader.on_host(host, ask("ip6", Kind::Address, &path))?;
    reader.carry_on_host(&setting, "secondaryAddress");
    setting.text().parse().ok()
}
