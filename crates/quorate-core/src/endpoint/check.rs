//! What the file and the hosts' facts show to be wrong with a virtual IP.

use std::net::IpAddr;

use super::{KubeVip, VirtualIp};
use crate::cluster::{Cluster, Settings};
use crate::facts::Facts;
use crate::finding::Finding;
use crate::layout::{API_PORT, KUBE_VIP_MANIFEST};
use crate::names::{NodeName, Role, list};
use crate::observed::Survey;
use crate::spec::{Origins, Spec, VirtualIpProvider};
use crate::version::Version;

const ADDRESS: &str = "endpoint.virtualIp.address";
const OLDEST_KUBE_VIP: Version = Version::new(1, 0, 0);
pub(super) const DNS_INSTEAD: &str = "remove the virtual IP, and set `endpoint.host` to a DNS name that has every \
                                      control plane's address, or to a load balancer";

/// What the settings alone show.
pub fn offline(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::from_iter(incomplete(spec, origins, settings));
    let Some(virtual_ip) = &settings.virtual_ip else { return findings };
    let (address, described) = (virtual_ip.address, describe(virtual_ip, origins));
    if let Some(kind) = unusable(address) {
        let message = format!("{described} is {kind} address, which other machines cannot dial");
        findings.push(Finding::error("unusable-address", message, "use a free address on the control planes' network"));
    }
    let ranges = [("pods", settings.pod_ranges()), ("Services", settings.service_ranges())];
    for (users, ranges) in ranges {
        findings.extend(ranges.iter().find(|range| range.contains(&address)).map(|range| {
            let message = format!("{described} is in {range}, from which {users} get their addresses");
            Finding::error("range-overlap", message, "use an address outside that range")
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
            findings.push(Finding::error("invalid-endpoint", message, format!("set `endpoint.port: {API_PORT}`")));
        } else if is_kept && !endpoint.is(address) {
            let message = format!("the endpoint stays {}, though there is {described}", endpoint.authority());
            let fix = format!("write `endpoint.host: {address}` to move it, or {} to keep it", endpoint.host);
            findings.push(Finding::warning("endpoint-kept", message, fix));
        }
    }
    findings.extend(virtual_ip.kube_vip.iter().flat_map(|kube_vip| kube_vip_findings(kube_vip, origins)));
    findings
}

pub(super) fn describe(virtual_ip: &VirtualIp, origins: &Origins) -> String {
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
    Some(Finding::error("invalid-endpoint", message, fix))
}

fn unusable(address: IpAddr) -> Option<&'static str> {
    match address {
        _ if address.is_loopback() => Some("a loopback"),
        _ if address.is_multicast() => Some("a multicast"),
        _ if address.is_unspecified() => Some("the unspecified"),
        _ if address.to_canonical() != address => Some("an IPv4-mapped"),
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
        findings.push(Finding::error("invalid-endpoint", message, format!("use {OLDEST_KUBE_VIP} or later")));
    }
    if kube_vip.bgp.as_ref().is_some_and(|bgp| bgp.system == 0 || bgp.peers.iter().any(|peer| peer.system == 0)) {
        let message = format!("{} names the autonomous system 0", place("bgp"));
        findings.push(Finding::error("invalid-endpoint", message, "use a number such as 65000"));
    }
    for name in kube_vip.env.keys() {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            let message = format!("{} has {name:?}, which cannot name a variable", place("env"));
            findings.push(Finding::error("invalid-env", message, "use letters, digits and '_'"));
        } else if ["address", "vip_address", "cp_enable"].contains(&name.as_str()) {
            let message = format!("{} sets `{name}`, which Quorate derives from the virtual IP", place("env"));
            findings.push(Finding::error("invalid-env", message, format!("remove it, and set `{ADDRESS}`")));
        }
    }
    findings
}

fn hosts_own(described: &str, host: &NodeName) -> Finding {
    let fix = "use a free address; if another program such as keepalived put it there, stop that first";
    Finding::error("virtual-ip-in-use", format!("{described} is an address of {host}"), fix).on(host)
}

/// What the hosts' facts show.
pub fn on_hosts(cluster: &Cluster, origins: &Origins, survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::from_iter(absent_holders(cluster, survey));
    let Some(virtual_ip) = &cluster.settings.virtual_ip else { return findings };
    let described = describe(virtual_ip, origins);
    for (name, facts) in &survey.facts {
        if facts.interface_with(virtual_ip.address).is_some() {
            findings.push(hosts_own(&described, name));
        }
        findings.extend(other_kube_vip(virtual_ip, &described, name, facts));
    }
    let planes: Vec<(&NodeName, &Facts)> =
        cluster.with_role(Role::ControlPlane).filter_map(|host| survey.facts.get_key_value(&host.name)).collect();
    findings.extend(off_network(virtual_ip, &described, &planes));
    findings.extend(planes.iter().filter_map(|(name, facts)| bound_elsewhere(&described, name, facts)));
    findings
}

fn off_network(virtual_ip: &VirtualIp, described: &str, planes: &[(&NodeName, &Facts)]) -> Option<Finding> {
    let address = virtual_ip.address;
    let mut networks = planes.iter().flat_map(|(_, facts)| &facts.addresses).map(|own| own.network.trunc());
    let has_ends = |network: &ipnet::IpNet| !virtual_ip.is_routed() && network.prefix_len() < 31;
    if let Some(network) = networks.find(|net| has_ends(net) && [net.network(), net.broadcast()].contains(&address)) {
        let message = format!("{described} is an end of {network}, which no host can have");
        return Some(Finding::error("unusable-address", message, "use a free address within that network"));
    }
    let outside: Vec<_> = planes.iter().filter(|(_, facts)| virtual_ip.interface(facts).is_none()).collect();
    let names = || outside.iter().map(|(name, _)| *name);
    let has = |(name, facts): &(&NodeName, &Facts)| {
        format!(
            "{name} has {}",
            list(facts.addresses.iter().map(|own| format!("{} on {}", own.network, own.interface)))
        )
    };
    let message = format!("{described} is on no network of {}", list(names()));
    let fix =
        format!("use a free address on a network that all control planes share; if they share none, {DNS_INSTEAD}");
    let finding = Finding::error("virtual-ip-off-network", message, fix).on_all(names());
    (!outside.is_empty()).then(|| finding.details(planes.iter().map(has)))
}

fn other_kube_vip(virtual_ip: &VirtualIp, described: &str, name: &NodeName, facts: &Facts) -> Option<Finding> {
    let mut theirs = facts.installation.other_pods.iter().filter(|pod| pod.path != KUBE_VIP_MANIFEST);
    let rival = theirs.find(|pod| {
        let mut values = ["address", "vip_address"].into_iter().filter_map(|variable| pod.env.get(variable));
        values.any(|value| value.expose().parse() == Ok(virtual_ip.address))
    })?;
    let message = format!("{described} is held by the static pod {} on {name}, which is not Quorate's", rival.path);
    let fix = "to keep that pod, set `endpoint.virtualIp.provider: none`; to replace it, move its manifest away on every \
               control plane first";
    Some(Finding::error("virtual-ip-in-use", message, fix).on(name))
}

fn bound_elsewhere(described: &str, name: &NodeName, facts: &Facts) -> Option<Finding> {
    let manifest = facts.installation.api_server()?;
    let bound = manifest.flags.get("bind-address")?.parse::<IpAddr>().ok().filter(|bound| !bound.is_unspecified())?;
    let message = format!("the API server on {name} listens only on {bound}, so it would not answer on {described}");
    let fix = format!("take --bind-address out of {}, one control plane at a time", manifest.path);
    Some(Finding::error("virtual-ip-not-served", message, fix).on(name))
}

/// A control plane that missed a change would come back with an election of its own, and win it.
fn absent_holders(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let old = survey.running()?.settings.virtual_ip.as_ref()?;
    let new = cluster.settings.virtual_ip.as_ref()?;
    let planes = cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let absent: Vec<&NodeName> = planes.filter(|name| !survey.facts.contains_key(*name)).collect();
    let message = format!(
        "{} cannot pass from {} to {} without {}, which would come back as a second holder",
        old.address,
        old.provider(),
        new.provider(),
        list(&absent)
    );
    let fix = "bring the host back, or take it out with `quorate remove`";
    (old.address == new.address && old.provider() != new.provider() && !absent.is_empty())
        .then(|| Finding::error("virtual-ip-switch-blocked", message, fix).on_all(absent))
}
