//! What the file and the hosts' facts show to be wrong with a virtual IP.

use std::net::IpAddr;

use quorate_model::base::{API_PORT, Code, Finding, NodeName, Version};
use quorate_model::cluster::{KubeVip, Settings, VirtualIp};
use quorate_model::spec::{Origins, Spec, VirtualIpProvider};

use super::is_plain;

const ADDRESS: &str = "endpoint.virtualIp.address";
const OLDEST_KUBE_VIP: Version = Version::new(1, 0, 0);
pub(crate) const DNS_INSTEAD: &str = "remove the virtual IP, and set `endpoint.host` to a DNS name that has every \
                                      control plane's address, or to a load balancer";

/// What the settings alone show.
pub fn offline(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::from_iter(incomplete(spec, origins, settings));
    let Some(virtual_ip) = &settings.virtual_ip else { return findings };
    let (address, described) = (virtual_ip.address, describe(virtual_ip, origins));
    if let Some(kind) = unusable(address) {
        let message = format!("{described} is {kind} address, which other machines cannot dial");
        findings.push(Code::UnusableAddress.error(message, "use a free address on the control planes' network"));
    }
    let ranges = [("pods", settings.pod_ranges()), ("Services", settings.service_ranges())];
    for (users, ranges) in ranges {
        findings.extend(ranges.iter().find(|range| range.contains(&address)).map(|range| {
            let message = format!("{described} is in {range}, from which {users} get their addresses");
            Code::RangeOverlap.error(message, "use an address outside that range")
        }));
    }
    let owners = spec.hosts.iter().filter(|host| [host.address, host.advertise].contains(&Some(address)));
    findings.extend(owners.map(|host| hosts_own(&described, &host.name)));
    if let Some(endpoint) = &settings.endpoint {
        let is_kept = spec.endpoint.as_ref().is_some_and(|own| own.host.is_none() && own.virtual_ip.is_some());
        if endpoint.is(address) && endpoint.port != API_PORT {
            let message = format!(
                "the endpoint has the port {} ({}), and the virtual IP leads straight to an API server",
                endpoint.port,
                origins.describe("endpoint.port")
            );
            findings.push(Code::InvalidEndpoint.error(message, format!("set `endpoint.port: {API_PORT}`")));
        } else if is_kept && !endpoint.is(address) {
            let message = format!("the endpoint stays {}, though there is {described}", endpoint.authority());
            let fix = format!("write `endpoint.host: {address}` to move it, or {} to keep it", endpoint.host);
            findings.push(Code::EndpointKept.warning(message, fix));
        }
    }
    findings.extend(virtual_ip.kube_vip.iter().flat_map(|kube_vip| kube_vip_findings(kube_vip, origins)));
    findings
}

pub(crate) fn describe(virtual_ip: &VirtualIp, origins: &Origins) -> String {
    format!("the virtual IP {} ({})", virtual_ip.address, origins.describe(ADDRESS))
}

fn incomplete(spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let written = spec.endpoint.as_ref()?.virtual_ip.as_ref()?;
    let (message, fix) = match &settings.virtual_ip {
        _ if written.provider == Some(VirtualIpProvider::None) => return None,
        None => (format!("{} has no address", origins.describe("endpoint.virtualIp")), "add `address`"),
        Some(VirtualIp { kube_vip: None, .. }) if written.kube_vip.is_some() => (
            format!("{} has no effect on the built-in provider", origins.describe("endpoint.virtualIp.kubeVip")),
            "set `provider: kube-vip`, or remove it",
        ),
        Some(_) => return None,
    };
    Some(Code::InvalidEndpoint.error(message, fix))
}

fn unusable(address: IpAddr) -> Option<&'static str> {
    match address {
        _ if address.is_loopback() => Some("a loopback"),
        _ if address.is_multicast() => Some("a multicast"),
        _ if address.is_unspecified() => Some("the unspecified"),
        _ if address.to_canonical() != address => Some("an IPv4-mapped"),
        IpAddr::V4(v4) if v4.octets()[0] == 0 => Some("a reserved"),
        IpAddr::V4(v4) if v4.is_broadcast() => Some("the broadcast"),
        IpAddr::V4(v4) if v4.is_link_local() => Some("a link-local"),
        IpAddr::V6(v6) if v6.is_unicast_link_local() => Some("a link-local"),
        _ => None,
    }
}

fn kube_vip_findings(kube_vip: &KubeVip, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    let place = |field: &str| origins.describe(&format!("endpoint.virtualIp.kubeVip.{field}"));
    if kube_vip.version < OLDEST_KUBE_VIP {
        let message = format!("{} is {}, whose settings have other names", place("version"), kube_vip.version);
        findings.push(Code::InvalidEndpoint.error(message, format!("use {OLDEST_KUBE_VIP} or later")));
    }
    if kube_vip.bgp.as_ref().is_some_and(|bgp| bgp.system == 0 || bgp.peers.iter().any(|peer| peer.system == 0)) {
        let message = format!("{} names the autonomous system 0", place("bgp"));
        findings.push(Code::InvalidEndpoint.error(message, "use a number such as 65000"));
    }
    for name in kube_vip.env.keys() {
        if name.is_empty() || !is_plain(name, "_") {
            let message = format!("{} has {name:?}, which cannot name a variable", place("env"));
            findings.push(Code::InvalidEnv.error(message, "use letters, digits and '_'"));
        } else if ["address", "vip_address", "cp_enable"].contains(&name.as_str()) {
            let message = format!("{} sets `{name}`, which Quorate derives from the virtual IP", place("env"));
            findings.push(Code::InvalidEnv.error(message, format!("remove it, and set `{ADDRESS}`")));
        }
    }
    findings
}

pub(crate) fn hosts_own(described: &str, host: &NodeName) -> Finding {
    let fix = "use a free address; if another program such as keepalived put it there, stop that first";
    Code::VirtualIpInUse.error(format!("{described} is an address of {host}"), fix).on(host)
}
