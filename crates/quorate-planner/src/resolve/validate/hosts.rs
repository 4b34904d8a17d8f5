//! The list of hosts: who is there twice, which roles are filled, and whether addresses can work.

use std::collections::BTreeSet;
use std::net::IpAddr;

use quorate_model::base::{Code, Finding, NodeName, Role, list};
use quorate_model::spec::{HostSpec, Origins, Spec};

use super::ranges;
use crate::resolve::group::repeated;

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = duplicate_names(spec, origins);
    // Origins are kept by name, so the other duplicates could not be told apart.
    if findings.is_empty() {
        findings.extend(duplicate_addresses(spec, origins));
        findings.extend(duplicate_logins(spec, origins));
    }
    findings.extend(roles(spec, origins));
    findings.extend(even_voters(spec, spec.hosts.iter().filter(|host| host.roles.contains(&Role::Etcd)).count()));
    for host in &spec.hosts {
        let unusable = addresses(host)
            .filter_map(|(field, address)| unusable_address(address, &origins.describe_host(&host.name, field)));
        findings.extend(unusable.map(|finding| finding.on(&host.name)));
    }
    findings
}

/// The addresses that are written on a host, by field.
pub fn addresses(host: &HostSpec) -> impl Iterator<Item = (&'static str, IpAddr)> {
    let advertise = host.advertise.filter(|advertise| Some(*advertise) != host.address);
    [("address", host.address), ("advertise", advertise), ("secondaryAddress", host.secondary_address)]
        .into_iter()
        .filter_map(|(field, set)| Some((field, set?)))
}

pub fn unusable_address(address: IpAddr, place: &str) -> Option<Finding> {
    let kind = ranges::reserved(address.into())?;
    Some(Code::UnusableAddress.error(
        format!("{address} ({place}) is {kind} address, which other machines cannot dial"),
        "use an address on a network that the hosts share",
    ))
}

fn duplicate_names(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let finding = |(name, hosts): (&NodeName, Vec<_>)| {
        let later = (2..=hosts.len()).filter_map(|count| origins.0.get(&format!("hosts.{name}#{count}.name")));
        let places = list([origins.describe_host(name, "name")].into_iter().chain(later.map(ToString::to_string)));
        let message = format!("{} hosts are named {name} ({places})", hosts.len());
        Code::DuplicateName.error(message, "give each host its own name; case does not count").on(name)
    };
    repeated(spec.hosts.iter().map(|host| (&host.name, host))).map(finding).collect()
}

fn duplicate_addresses(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let uses =
        spec.hosts.iter().flat_map(|host| addresses(host).map(|(field, address)| (address, (&host.name, field))));
    let finding = |(address, users): (IpAddr, Vec<(&NodeName, &str)>)| {
        let names = users.iter().map(|(name, _)| *name);
        let message = format!("{} have the same address, {address}", list(names.clone()));
        Code::DuplicateAddress
            .error(message, "give each host an address of its own that the others can reach")
            .on_all(names)
            .details(users.iter().map(|(name, field)| format!("{name}: {}", origins.describe_host(name, field))))
    };
    repeated(uses).map(finding).collect()
}

fn duplicate_logins(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let targets = spec.hosts.iter().map(|host| {
        let ssh = spec.ssh_for(host);
        ((ssh.host.unwrap_or_default().to_ascii_lowercase(), ssh.port.unwrap_or(22), ssh.jump, ssh.options), host)
    });
    let field = |host: &HostSpec| match (&host.ssh.host, host.address) {
        (Some(_), _) => "ssh.host",
        (None, Some(_)) => "address",
        (None, None) => "name",
    };
    repeated(targets)
        // Those are reported as duplicate addresses.
        .filter(|(_, hosts)| hosts.iter().any(|host| field(host) != "address"))
        .map(|((target, port, ..), hosts)| {
            let names = hosts.iter().map(|host| &host.name);
            let message = format!("{} are the same machine: SSH goes to {target}, port {port}", list(names.clone()));
            let place = |host: &&HostSpec| format!("{}: {}", host.name, origins.describe_host(&host.name, field(host)));
            Code::DuplicateSshTarget
                .error(message, "list each machine once, with all its roles")
                .on_all(names)
                .details(hosts.iter().map(place))
        })
        .collect()
}

fn roles(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let filled: BTreeSet<Role> = spec.hosts.iter().flat_map(|host| host.roles.iter().copied()).collect();
    let nobody = |role| format!("no host in {} has the {role} role", origins.describe("hosts"));
    let mut findings = Vec::new();
    for (role, code) in [(Role::ControlPlane, Code::NoControlPlane), (Role::Etcd, Code::NoEtcd)] {
        if !filled.contains(&role) {
            let fix = format!("add {role} to the `roles` of one host, or of three to survive the loss of one");
            findings.push(code.error(nobody(role), fix));
        }
    }
    if !filled.contains(&Role::Worker) {
        let message = format!("{}, so ordinary pods have nowhere to run", nobody(Role::Worker));
        findings.push(Code::NoWorker.warning(message, "add worker to a host's `roles`; a control plane can be one"));
    }
    for host in spec.hosts.iter().filter(|host| host.roles.is_empty()) {
        let message = format!("{} has no role ({})", host.name, origins.describe_host(&host.name, "roles"));
        findings.push(Code::NoRoles.error(message, "give it control-plane, etcd or worker").on(&host.name));
    }
    findings
}

/// For the number of voters that the file lists, or that etcd has.
pub fn even_voters(spec: &Spec, voters: usize) -> Option<Finding> {
    let (listed, others): (Vec<_>, Vec<_>) = spec.hosts.iter().partition(|host| host.roles.contains(&Role::Etcd));
    let message = match voters {
        count if count == 0 || count % 2 == 1 => return None,
        2 => "with 2 etcd hosts, losing either one stops the cluster".to_owned(),
        count => format!("{count} etcd hosts survive no more failures than {} do", count - 1),
    };
    let spare = others.iter().min_by_key(|host| (!host.roles.contains(&Role::Worker), &host.name));
    let fix = match spare {
        Some(host) => format!("add etcd to the `roles` of {}, which makes {}", host.name, voters + 1),
        None => "add one more host with the etcd role; a small machine will do".to_owned(),
    };
    Some(Code::EvenVoters.warning(message, fix).on_all(listed.iter().map(|host| &host.name)))
}
