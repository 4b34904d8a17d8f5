//! Who holds the virtual IP, be it through Quorate's daemon or any kube-vip.

use std::net::IpAddr;

use quorate_model::base::{API_PORT, Code, NodeName, list};
use quorate_model::cluster::Endpoint;
use quorate_model::observed::installation::host_of;
use quorate_model::rpc::Verdict;

use super::{Chart, Examination, Part};

impl Examination {
    /// The one in the hosts' settings, else the endpoint's address if a host holds that as one.
    pub fn virtual_ip(&self) -> Option<IpAddr> {
        let held = || host_of(&self.endpoint()?).parse().ok().filter(|address| !self.holders_of(*address).is_empty());
        self.hosts.values().find_map(|host| host.setup.virtual_ip).or_else(held)
    }

    /// As `HOST:PORT`.
    pub(super) fn virtual_endpoint(&self) -> Option<String> {
        let port = self.hosts.values().find_map(|host| Some(host.setup.api_server.as_ref()?.port));
        Some(Endpoint { host: self.virtual_ip()?.to_string(), port: port.unwrap_or(API_PORT) }.authority())
    }

    pub fn holders_of(&self, address: IpAddr) -> Vec<&NodeName> {
        // Older releases of kube-vip add it as an ordinary address.
        let holders = self.hosts.iter().filter(|(_, host)| {
            let setup = &host.setup;
            setup.held.contains(&address) || (setup.virtual_ip == Some(address) && setup.has_address(address))
        });
        holders.map(|(name, _)| name).collect()
    }

    /// By BGP, every control plane has it.
    pub fn is_virtual_ip_routed(&self) -> bool {
        self.hosts.values().any(|host| host.setup.announces_by_bgp)
    }
}

pub fn diagnose(examination: &Examination, chart: &mut Chart) {
    let (Some(address), Some(endpoint)) = (examination.virtual_ip(), examination.virtual_endpoint()) else { return };
    let holders = examination.holders_of(address);
    if holders.len() > 1 && !examination.is_virtual_ip_routed() {
        let message = format!("the virtual IP {address} is on {}, so clients reach either", list(&holders));
        let fix = "see which has not let go, and there run `ip address delete` for it; stop any keepalived that has it";
        chart.add(Code::VirtualIpTwoHolders.error(message, fix).on_all(holders));
        return;
    }
    // A host that could not be examined may hold it, and a handover leaves a gap. So the dialling decides.
    let is_silent = |verdict: &Verdict| matches!(verdict, Verdict::NotConnected { .. });
    let verdicts: Vec<&Verdict> = examination.hosts.values().filter_map(|host| host.endpoints.get(&endpoint)).collect();
    if !holders.is_empty() || verdicts.is_empty() || !verdicts.into_iter().all(is_silent) {
        return;
    }
    let planes: Vec<_> = examination.hosts.iter().filter(|(_, host)| host.setup.api_server.is_some()).collect();
    let by_kube_vip = planes.iter().any(|(_, host)| host.setup.other_pods.contains("kube-vip"));
    let keeper = if by_kube_vip { "kube-vip" } else { "quorate" };
    let finding = Code::VirtualIpUnheld.error(
        format!("no host holds the virtual IP {address}"),
        format!("see `quorate logs HOST {keeper}` on the control planes"),
    );
    let keepers = planes.iter().map(|(name, _)| Part::of(name, keeper));
    let dead = examination.silent.keys().map(|name| Part::Host(name.clone()));
    chart
        .add_after(
            finding.on_all(planes.iter().map(|(name, _)| *name)),
            [Part::Quorum, Part::Api].into_iter().chain(keepers).chain(dead),
        )
        .breaking([Part::VirtualIp]);
}
