//! Whether the control planes can hold the virtual IP.

#[cfg(test)]
mod tests;

use std::net::IpAddr;

use quorate_model::base::{Code, Finding, KUBE_VIP_MANIFEST, NodeName, Role, list};
use quorate_model::cluster::{Cluster, VirtualIp};
use quorate_model::observed::{Facts, Observation};
use quorate_model::spec::Origins;

use crate::resolve::network;
use crate::resolve::validate::endpoint::{DNS_INSTEAD, describe, hosts_own};

/// What the hosts' facts show.
pub fn on_hosts(cluster: &Cluster, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let mut findings = Vec::from_iter(absent_holders(cluster, observed));
    let Some(virtual_ip) = &cluster.settings.virtual_ip else { return findings };
    let described = describe(virtual_ip, origins);
    for (name, facts) in &observed.facts {
        if facts.interface_with(virtual_ip.address).is_some() {
            findings.push(hosts_own(&described, name));
        }
        findings.extend(other_kube_vip(virtual_ip, &described, name, facts));
    }
    let planes: Vec<(&NodeName, &Facts)> =
        cluster.with_role(Role::ControlPlane).filter_map(|host| observed.facts.get_key_value(&host.name)).collect();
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
        return Some(Code::UnusableAddress.error(message, "use a free address within that network"));
    }
    let outside: Vec<_> = planes.iter().filter(|(_, facts)| virtual_ip.interface(facts).is_none()).collect();
    let names = || outside.iter().map(|(name, _)| *name);
    let message = format!("{described} is on no network of {}", list(names()));
    let fix =
        format!("use a free address on a network that all control planes share; if they share none, {DNS_INSTEAD}");
    let finding = Code::VirtualIpOffNetwork.error(message, fix).on_all(names());
    (!outside.is_empty()).then(|| finding.details(planes.iter().map(|(name, facts)| network::has(name, facts))))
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
    Some(Code::VirtualIpInUse.error(message, fix).on(name))
}

fn bound_elsewhere(described: &str, name: &NodeName, facts: &Facts) -> Option<Finding> {
    let manifest = facts.installation.api_server()?;
    let bound = manifest.flags.get("bind-address")?.parse::<IpAddr>().ok().filter(|bound| !bound.is_unspecified())?;
    let message = format!("the API server on {name} listens only on {bound}, so it would not answer on {described}");
    let fix = format!("take --bind-address out of {}, one control plane at a time", manifest.path);
    Some(Code::VirtualIpNotServed.error(message, fix).on(name))
}

/// A control plane that missed a change would come back with an election of its own, and win it.
fn absent_holders(cluster: &Cluster, observed: &Observation) -> Option<Finding> {
    let old = observed.running()?.settings.virtual_ip.as_ref()?;
    let new = cluster.settings.virtual_ip.as_ref()?;
    let planes = cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let absent: Vec<&NodeName> = planes.filter(|name| !observed.facts.contains_key(*name)).collect();
    let message = format!(
        "{} cannot pass from {} to {} without {}, which would come back as a second holder",
        old.address,
        old.provider(),
        new.provider(),
        list(&absent)
    );
    let fix = "bring the host back, or take it out with `quorate remove`";
    (old.address == new.address && old.provider() != new.provider() && !absent.is_empty())
        .then(|| Code::VirtualIpSwitchBlocked.error(message, fix).on_all(absent))
}
