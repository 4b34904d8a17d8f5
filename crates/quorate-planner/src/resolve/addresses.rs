//! One address a host: from the file, else its record, else the network.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{Code, Finding, NodeName, list};
use quorate_model::cluster::{Addresses, Cluster, Settings};
use quorate_model::observed::{Facts, Observation};
use quorate_model::spec::{HostSpec, Origins, Spec};

use super::group::{grouped, repeated};
use super::network::{self, Candidates};
use crate::render;

type Choices = BTreeMap<NodeName, (Addresses, String)>;

pub fn choose(spec: &Spec, origins: &Origins, observed: &Observation, settings: &Settings) -> (Choices, Vec<Finding>) {
    let (mut choices, mut findings) = (Choices::new(), Vec::new());
    let mut open = Vec::new();
    for host in &spec.hosts {
        let Some(facts) = observed.facts.get(&host.name) else { continue };
        match stated(host, facts, origins, observed) {
            Ok(Some(choice)) => drop(choices.insert(host.name.clone(), choice)),
            Ok(None) => open.push((host, facts)),
            Err(finding) => findings.push(*finding),
        }
    }

    let candidates: Vec<Candidates> =
        open.iter().map(|(host, facts)| Candidates::of(&host.name, facts, settings)).collect();
    // A member says more about the network in use than a host that is only listed.
    let settled =
        choices.iter().min_by_key(|(name, _)| (!observed.is_pinned(name), observed.workers.contains_key(*name)));
    let anchor = settled.and_then(|(name, (addresses, _))| {
        Some((name.clone(), observed.facts.get(name)?.interface_with(addresses.node_ip())?.clone()))
    });
    let picks = match (spec.network.nodes, &anchor) {
        (Some(nodes), _) => candidates.iter().map(|host| network::within(host, nodes, origins)).collect(),
        (None, Some((name, address))) => candidates.iter().map(|host| network::towards(host, name, address)).collect(),
        (None, None) => match network::shared(&candidates) {
            Ok(picks) => picks.into_iter().map(Ok).collect(),
            Err(finding) => {
                findings.push(*finding);
                Vec::new()
            }
        },
    };
    for ((host, facts), pick) in open.into_iter().zip(picks) {
        match pick {
            Ok((address, why)) => drop(choices.insert(host.name.clone(), (pair(address, host.advertise, facts), why))),
            Err(finding) => findings.push(*finding),
        }
    }
    findings.extend(duplicates(&choices));
    (choices, findings)
}

fn pair(address: IpAddr, advertise: Option<IpAddr>, facts: &Facts) -> Addresses {
    let advertise = advertise.unwrap_or(address);
    Addresses { address, advertise, nat: facts.interface_with(advertise).is_none(), secondary: None }
}

/// The addresses that the file or the host's record states; `None` if they are left to the network.
fn stated(
    host: &HostSpec,
    facts: &Facts,
    origins: &Origins,
    observed: &Observation,
) -> Result<Option<(Addresses, String)>, Box<Finding>> {
    let name = &host.name;
    if let Some(address) = host.address.filter(|address| facts.interface_with(*address).is_none()) {
        let message = format!("{address} is not an address of {name} ({})", origins.describe_host(name, "address"));
        let fix =
            "write one of the host's own addresses there; an address that is translated to it goes in `advertise`";
        return Err(Code::AddressNotLocal.error(message, fix).on(name).detail(network::has(name, facts)).into());
    }
    if let Some(record) = observed.record(name).filter(|_| observed.is_pinned(name)) {
        let kept = record.claim.addresses;
        let apart = Some(kept.advertise).filter(|own| *own != kept.address);
        let moved = pair(host.address.unwrap_or(kept.address), host.advertise.or(apart), facts);
        let changes = [("address", moved.address, kept.address), ("advertise", moved.advertise, kept.advertise)];
        if let Some((field, written, old)) = changes.into_iter().find(|(_, written, old)| written != old) {
            let source = origins.describe_host(name, field);
            if !record.is_adopted() && record.founders.is_none() {
                return Ok(Some((moved, format!("moves from {old}, by {source}"))));
            }
            let message = format!("{name} joined with {old}, but {source} says {written}");
            let fix = format!("write {old}; or move the host with `quorate remove {name}`, then `quorate apply`");
            return Err(Code::AddressChanged.error(message, fix).on(name).into());
        }
        if let Some(lost) = kept.local().into_iter().find(|address| facts.interface_with(*address).is_none()) {
            let message = format!("{name} joined with {lost}, and no longer has that address");
            let fix = format!(
                "give it {lost} back, as a fixed address; or write its new one as `address`, and `quorate apply` moves it"
            );
            return Err(Code::AddressDrift.error(message, fix).on(name).detail(network::has(name, facts)).into());
        }
        return Ok(Some((kept, "as it joined".to_owned())));
    }
    let own_advertise = host.advertise.filter(|address| facts.interface_with(*address).is_some());
    let field = if host.advertise.is_some() { "advertise" } else { "address" };
    let why = || format!("from {}", origins.describe_host(name, field));
    Ok(host.address.or(own_advertise).map(|address| (pair(address, host.advertise, facts), why())))
}

fn duplicates(choices: &Choices) -> Vec<Finding> {
    let held = choices.iter().flat_map(|(name, (own, _))| {
        [own.advertise].into_iter().chain(own.nat.then_some(own.address)).map(move |address| (address, name))
    });
    let finding = |(address, hosts): (IpAddr, Vec<&NodeName>)| {
        let fix = "give each host an `address` of its own, and list each machine once";
        Code::AddressDuplicate.error(format!("{} share the address {address}", list(&hosts)), fix).on_all(hosts)
    };
    repeated(held).map(finding).collect()
}

/// Leaves out each worker that says it has an address of the API, of etcd or of another host. With a certificate for
/// that, it could pose as it.
pub fn refuse_borrowed(cluster: &mut Cluster, known: &[Finding]) -> Vec<Finding> {
    let trusted = || cluster.hosts.values().filter(|host| host.is_trusted());
    let certified = trusted().flat_map(|host| render::credentials(cluster, host));
    let mut reserved: BTreeSet<IpAddr> = certified.flat_map(|credential| credential.profile.addresses).collect();
    reserved.extend(trusted().flat_map(|host| host.addresses.certified()));
    let mut findings = Vec::new();
    let holders = grouped(cluster.hosts.values().flat_map(|host| {
        let dialled = [host.addresses.advertise].into_iter().chain(host.addresses.secondary);
        dialled.map(|address| (address, host.name.clone()))
    }));
    cluster.hosts.retain(|name, host| {
        let is_anothers = |address: &IpAddr| holders.get(address).into_iter().flatten().any(|other| other != name);
        let own = [host.addresses.address, host.addresses.advertise].into_iter().chain(host.addresses.secondary);
        let borrowed =
            own.into_iter().find(|address| reserved.contains(address) || address.is_loopback() || is_anothers(address));
        let Some(address) = borrowed.filter(|_| !host.is_trusted()) else { return true };
        if !known.iter().any(|finding| finding.code == Code::AddressDuplicate && finding.hosts.contains(name)) {
            let message = format!(
                "{name} is a worker, and would have {address}, at which the API, etcd or another host is reached"
            );
            let fix = format!("give {name} an `address` of its own; if it has joined, `quorate remove {name}` first");
            findings.push(Code::AddressDuplicate.error(message, fix).on(name));
        }
        false
    });
    findings
}
