//! That every range and address is of the family that its field stands for.

use std::net::IpAddr;

use quorate_model::base::{Code, Finding};
use quorate_model::cluster::{Settings, family_name};
use quorate_model::spec::{Origins, Spec};

pub fn findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let (primary, written) = (settings.pods.addr(), spec.network.secondary.as_ref());
    let pods = format!("{} ({})", settings.pods, origins.describe("network.pods"));
    if written.is_some() && settings.secondary.is_none() {
        let message = format!("{} needs both `pods` and `services`", origins.describe("network.secondary"));
        let fix = "write both, as in {pods: fd00:10:244::/56, services: fd00:10:96::/112}";
        return vec![Code::InvalidRange.error(message, fix)];
    }
    let mut findings = Vec::new();
    let mut expect = |address: IpAddr, place: String, is_primary: bool| {
        if (address.is_ipv4() == primary.is_ipv4()) == is_primary {
            return;
        }
        let family = family_name(address);
        findings.push(if is_primary {
            let message = format!("{place} is {family}, and the pods' range {pods} is {}", family_name(primary));
            let fix = "use one family in `network.pods`, `services` and `nodes` and in the hosts' addresses; the other goes in `network.secondary` and `secondaryAddress`";
            Code::FamilyMismatch.error(message, fix)
        } else {
            let message = format!("{place} is {family}, like {pods}");
            Code::FamilyMismatch.error(message, "use the other family there")
        });
    };
    let ranges = [
        (Some(settings.services), "network.services", true),
        (spec.network.nodes, "network.nodes", true),
        (settings.secondary.map(|family| family.pods), "network.secondary.pods", false),
        (settings.secondary.map(|family| family.services), "network.secondary.services", false),
        (written.and_then(|written| written.nodes), "network.secondary.nodes", false),
    ];
    for (range, path, is_primary) in ranges {
        range.into_iter().for_each(|range| expect(range.addr(), origins.describe(path), is_primary));
    }
    for host in &spec.hosts {
        let secondary = host.secondary_address.filter(|_| settings.secondary.is_some());
        for (field, address) in
            [("address", host.address), ("advertise", host.advertise), ("secondaryAddress", secondary)]
        {
            let place = || origins.describe_host(&host.name, field);
            address.into_iter().for_each(|address| expect(address, place(), field != "secondaryAddress"));
        }
    }
    for host in spec.hosts.iter().filter(|host| host.secondary_address.is_some() && settings.secondary.is_none()) {
        let message = format!(
            "{} has no `network.secondary` to go with it",
            origins.describe_host(&host.name, "secondaryAddress")
        );
        findings
            .push(Code::FamilyMismatch.error(message, "add the second family's ranges, or remove it").on(&host.name));
    }
    findings
}
