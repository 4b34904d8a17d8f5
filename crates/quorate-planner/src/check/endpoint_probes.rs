//! When the virtual IP and the endpoint are probed, and what the answers mean.

use std::collections::BTreeMap;

use quorate_model::base::{API_PORT, Code, Finding, MOST_SHOWN, NodeName, Role, list};
use quorate_model::cluster::{Cluster, Endpoint};
use quorate_model::observed::{Observation, moving_to};
use quorate_model::rpc::Neighbours;
use quorate_model::rpc::endpoint::Answer;
use quorate_model::spec::Origins;

use crate::resolve::adopted::callers;
use crate::resolve::validate::endpoint::{DNS_INSTEAD, describe};

/// Whether the virtual IP is not yet the cluster's, so that whoever answers for it is a stranger.
pub fn is_new_address(cluster: &Cluster, observed: &Observation) -> bool {
    let running = observed.running().and_then(|claim| claim.settings.virtual_ip.as_ref());
    cluster.settings.virtual_ip.as_ref().is_some_and(|wanted| {
        // A run that was interrupted has recorded nothing, but a host of the cluster holds the address.
        let is_held = observed.holders_of(wanted.address).iter().any(|name| observed.record(name).is_some());
        running.is_none_or(|running| running.address != wanted.address) && !is_held
    })
}

/// `answers` has each control plane's interface, and what it found there.
pub fn address_findings(
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    answers: &BTreeMap<NodeName, (String, Neighbours)>,
) -> Vec<Finding> {
    let Some(virtual_ip) = &cluster.settings.virtual_ip else { return Vec::new() };
    let (described, is_new) = (describe(virtual_ip, origins), is_new_address(cluster, observed));
    let (mut tunnels, mut strangers) = (BTreeMap::new(), BTreeMap::new());
    for (name, (interface, answer)) in answers {
        match answer {
            Neighbours::None => _ = tunnels.insert(name, format!("{interface} on {name}")),
            Neighbours::Taken(card) if is_new => {
                strangers.insert(name, format!("{name} gets an answer from {card} on {interface}"));
            }
            Neighbours::Taken(_) | Neighbours::Free => {}
        }
    }
    let mut findings = Vec::new();
    if !tunnels.is_empty() {
        let message =
            format!("{described} cannot be announced on a tunnel, which has no ARP: {}", list(tunnels.values()));
        findings.push(Code::VirtualIpOnTunnel.error(message, DNS_INSTEAD).on_all(tunnels.into_keys()));
    }
    if !strangers.is_empty() {
        let fix = "use a free address, outside the DHCP server's range too";
        let finding = Code::VirtualIpInUse.error(format!("another machine answers for {described}"), fix);
        findings.push(finding.on_all(strangers.keys().copied()).details(strangers.into_values()));
    }
    findings
}

/// Whether kubeconfigs do not name the endpoint yet.
pub fn is_new_endpoint(cluster: &Cluster, observed: &Observation) -> bool {
    observed.running().is_none() || moving_to(&cluster.settings, observed).is_some()
}

/// The endpoint, unless it may lead to a virtual IP that nobody holds yet.
pub fn endpoint_to_probe<'a>(cluster: &'a Cluster, observed: &Observation) -> Option<&'a Endpoint> {
    let awaits_address =
        cluster.settings.virtual_ip.as_ref().is_some_and(|own| observed.holders_of(own.address).is_empty());
    cluster.settings.endpoint.as_ref().filter(|_| !awaits_address)
}

/// What dialling the endpoint gave.
#[derive(Debug, Default)]
pub struct Answers {
    pub hosts: BTreeMap<NodeName, Answer>,
    /// The operator's machine dials only when no host gets through.
    pub operator: Option<Answer>,
}

impl Answers {
    pub fn all(&self) -> impl Iterator<Item = (&str, &Answer)> {
        let hosts = self.hosts.iter().map(|(name, answer)| (name.as_str(), answer));
        hosts.chain(self.operator.iter().map(|answer| ("this machine", answer)))
    }

    /// Whether anyone reached one of the cluster's API servers.
    pub fn any_ours(&self) -> bool {
        self.all().any(|(_, answer)| answer.is_ours())
    }

    fn lines(&self, endpoint: &str) -> impl Iterator<Item = String> {
        let failed = self.all().filter(|(_, answer)| !answer.is_ours());
        failed.map(move |(from, answer)| format!("{from} -> {endpoint}  {answer}")).take(MOST_SHOWN)
    }
}

pub fn endpoint_findings(
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    answers: &Answers,
) -> Option<Finding> {
    let authority = cluster.settings.endpoint.as_ref()?.authority();
    let described = format!("the endpoint {authority} ({})", origins.describe("endpoint.host"));
    let failed: Vec<&NodeName> =
        answers.hosts.iter().filter(|(_, answer)| !answer.is_ours()).map(|(name, _)| name).collect();
    let is_backend = |name: &&NodeName| cluster.hosts.get(*name).is_some_and(|host| host.has(Role::ControlPlane));
    let finding = if answers.all().any(|(_, answer)| *answer == Answer::Stranger) {
        let fix = "point it at this cluster's control planes only, and let a balancer pass TCP on without ending TLS";
        Code::EndpointForeign.error(format!("{described} answers with a certificate that is not this cluster's"), fix)
    } else if observed.ready_api_servers().next().is_none() || failed.is_empty() {
        return None;
    } else if !answers.any_ours() && moving_to(&cluster.settings, observed).is_some() {
        let fix = format!("set up its DNS name and balancer first, with port {} of each control plane", API_PORT);
        Code::EndpointUnproven.error(format!("{described} leads to no API server, so nothing is moved to it"), fix)
    } else if let Some(finding) = callers::endpoint_needed(cluster, observed, &described, &failed) {
        finding
    } else if answers.any_ours() && failed.iter().all(is_backend) {
        let message = format!("{described} works, but not from {}, behind it", list(&failed));
        let fix = "nothing in the cluster needs it; on those hosts, use /etc/kubernetes/super-admin.conf";
        Code::EndpointHairpin.warning(message, fix)
    } else {
        let message = format!("{described} cannot be reached from {}", list(failed.iter().take(MOST_SHOWN)));
        let fix = "check its DNS name and the balancer behind it; nodes do not need it, but kubeconfigs name it";
        Code::EndpointUnreachable.warning(message, fix)
    };
    Some(finding.on_all(failed).details(answers.lines(&authority)))
}
