//! Turns the probes' results into findings: one for each cause, however many paths it breaks.

use quorate_model::base::names::some;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use quorate_model::base::{Code, Finding, MOST_SHOWN, NodeName, list};
use quorate_model::cluster::Cluster;
use quorate_model::observed::{Direction, Drops, Filter};
use quorate_model::rpc::{Failure, Verdict};

use super::blame::{Judge, Probe, nothing_got_through, wrong_host};
use super::{Path, Purpose, Results};
use crate::resolve::group::grouped;

#[derive(Debug, Default)]
pub struct Evidence {
    pub results: Results,
    pub filters: BTreeMap<NodeName, Vec<Filter>>,
}

pub fn findings(cluster: &Cluster, scope: &BTreeSet<NodeName>, evidence: &Evidence) -> Vec<Finding> {
    let report = Report { cluster, evidence, judge: Judge { scope, filters: &evidence.filters } };
    let all = evidence.results.iter().map(|(path, dialled)| (path, &dialled.verdict));
    let (mut required, mut optional): (Vec<Probe>, Vec<Probe>) = all.partition(|(path, _)| path.purpose.is_required());
    let mut findings = Vec::new();
    while let Some(host) = report.judge.cut_off(&required) {
        let its: Vec<_> = required.extract_if(.., |(path, _)| path.touches(host)).collect();
        optional.retain(|(path, _)| !path.touches(host));
        findings.push(report.address_unreachable(host, &its));
    }
    let having = |wanted: fn(&Verdict) -> bool| required.iter().copied().filter(move |(_, verdict)| wanted(verdict));

    let blocked = having(|verdict| matches!(verdict, Verdict::NotConnected { .. } | Verdict::WrongHost(_)));
    for (purpose, probes) in grouped(blocked.map(|probe| (probe.0.purpose, probe))) {
        let blamed = report.judge.blame_port(&probes);
        findings.extend(blamed.iter().map(|(host, its)| report.port_blocked(host, purpose, its)));
    }
    let lost: Vec<_> = having(|verdict| matches!(verdict, Verdict::LargePacketsLost { .. })).collect();
    findings.extend(report.judge.blame_size(&lost).iter().map(|(host, its)| report.large_packets_lost(host, its)));

    let undecided = having(|verdict| matches!(verdict, Verdict::Undecided(_)));
    for (host, its) in grouped(undecided.map(|probe| (&probe.0.to, probe))) {
        findings.push(not_probed(host).details(report.lines(&its)));
    }
    // Where etcd's own port fails too, that is the one to name.
    let is_named = |path: &Path| {
        let peer = evidence.results.get(&Path { purpose: Purpose::EtcdPeer, ..path.clone() });
        path.purpose == Purpose::Epoch && peer.is_some_and(|dialled| dialled.verdict != Verdict::Passed)
    };
    let failed = optional.into_iter().filter(|(path, verdict)| **verdict != Verdict::Passed && !is_named(path));
    for ((purpose, host), its) in grouped(failed.map(|probe| ((probe.0.purpose, &probe.0.to), probe))) {
        findings.push(report.optional_path(host, purpose, &its));
    }
    findings
}

/// For a host whose probes gave no result.
pub fn not_probed(host: &NodeName) -> Finding {
    let fix = "run `quorate check` again; if this stays, look at the host's load and its addresses";
    Code::ProbeIncomplete.warning(format!("not every network path of {host} could be tested"), fix).on(host)
}

struct Report<'a> {
    cluster: &'a Cluster,
    evidence: &'a Evidence,
    judge: Judge<'a>,
}

impl Report<'_> {
    fn address_unreachable(&self, host: &NodeName, probes: &[Probe]) -> Finding {
        let failed: Vec<_> = probes.iter().copied().filter(nothing_got_through).collect();
        let (incoming, outgoing) = split(host, &failed);
        let address = self.advertised(host);
        let message = if incoming.iter().any(wrong_host) {
            format!("another machine answers at {address}, the address of {host}")
        } else if incoming.is_empty() {
            format!("{host} ({address}) cannot reach {} on any port", some(others(host, &outgoing)))
        } else {
            let (ports, others) = (ports(&incoming), others(host, &incoming));
            format!("{host} cannot be reached at {address} from {}, on {ports} or any other port tried", some(others))
        };
        let fix = format!(
            "give {host} an address on the network that the other hosts use (`address`, `advertise` or \
             `network.nodes`); if {address} is right, check the routes and firewalls between them"
        );
        let filters = self.judge.filters_of(host).filter(|filter| filter.drops == Drops::Anything);
        Code::AddressUnreachable
            .error(message, fix)
            .on(host)
            .seen_from(others(host, &failed))
            .details(self.lines(&[incoming, outgoing].concat()))
            .details(filter_lines(host, filters))
    }

    fn port_blocked(&self, host: &NodeName, purpose: Purpose, blocked: &[Probe]) -> Finding {
        let (incoming, outgoing) = split(host, blocked);
        let port = purpose.port();
        let what = format!("{port}/tcp ({})", use_of(purpose));
        let unreached = some(others(host, &outgoing));
        let message = match (incoming.is_empty(), outgoing.is_empty()) {
            (false, true) => format!("{host} cannot be reached on {what}"),
            (true, _) => format!("{host} cannot reach {unreached} on {what}"),
            (false, false) => format!("{host} can neither be reached nor reach {unreached} on {what}"),
        };

        let (mut allow, mut filters) = (Vec::new(), Vec::new());
        if !incoming.is_empty() {
            allow.push(format!("from {}", some(incoming.iter().map(|(path, _)| self.source_of(path)).collect())));
            filters.extend(self.judge.stopping(host, Direction::Incoming, port));
        }
        if !outgoing.is_empty() {
            allow.push(format!("to {}", some(outgoing.iter().map(|(path, _)| path.address).collect())));
            filters.extend(self.judge.stopping(host, Direction::Outgoing, port));
        }
        filters.extend(self.judge.filters_of(host).filter(|filter| filter.names(port)));
        let elsewhere = if filters.is_empty() { ", or in the firewall between the hosts" } else { "" };
        let fix = format!("allow {port}/tcp {} on {host}{elsewhere}", allow.join(", and "));

        let reverses: BTreeSet<_> = blocked.iter().map(|(path, _)| (purpose, &path.to, &path.from)).collect();
        let working = self.evidence.results.iter().filter(|(path, dialled)| {
            dialled.verdict == Verdict::Passed && reverses.contains(&(path.purpose, &path.from, &path.to))
        });
        let working: Vec<_> = working.map(|(path, dialled)| (path, &dialled.verdict)).collect();
        Finding { port: Some(port), ..Code::PortBlocked.error(message, fix) }
            .on(host)
            .seen_from(others(host, blocked))
            .details(self.lines(&[incoming, outgoing, working].concat()))
            .details(filter_lines(host, filters.into_iter()))
    }

    fn large_packets_lost(&self, host: &NodeName, lost: &[Probe]) -> Finding {
        let ports = ports(lost);
        let between = format!("{host} and {}", some(others(host, lost)));
        let message = format!("small packets pass between {between}, but full-size ones are lost ({ports})");
        let fix = format!(
            "lower the MTU of the interface on {host} to what the path carries, or let full-size packets and \
             ICMP \"fragmentation needed\" through"
        );
        Code::LargePacketsLost
            .error(message, fix)
            .on(host)
            .seen_from(others(host, lost))
            .details(self.lines(lost))
            .details(filter_lines(host, self.judge.filters_of(host).filter(|filter| filter.drops == Drops::BySize)))
    }

    fn optional_path(&self, host: &NodeName, purpose: Purpose, failed: &[Probe]) -> Finding {
        let (address, port) = (some(failed.iter().map(|(path, _)| path.address).collect()), purpose.port());
        let finding = if purpose == Purpose::Hairpin {
            Code::NatHairpin.warning(
                format!("{host} cannot reach its own advertised address {address} on {port}/tcp"),
                format!(
                    "turn on hairpin NAT for {address}; until then, pods on {host} fail to reach the API \
                     whenever the kubernetes Service picks this host"
                ),
            )
        } else if purpose == Purpose::Epoch {
            Code::FencingBlocked.warning(
                format!("{host} cannot be reached at {address} on {port}/tcp ({})", use_of(purpose)),
                format!("allow {port}/tcp between the hosts; until then, a member may not hear that it was dropped"),
            )
        } else {
            Code::KubeletUnreachable.warning(
                format!("{host} is behind NAT, and its kubelet cannot be reached at {address} on {port}/tcp"),
                format!(
                    "route {address} from the control planes; until then, `kubectl logs`, `exec` and \
                     `port-forward` fail for pods on {host}"
                ),
            )
        };
        finding.on(host).seen_from(others(host, failed)).details(self.lines(failed))
    }

    fn advertised(&self, host: &NodeName) -> String {
        self.cluster.hosts.get(host).map(|host| host.addresses.advertise.to_string()).unwrap_or_default()
    }

    /// The address that a firewall at the receiver sees, as far as it is known.
    fn source_of(&self, path: &Path) -> String {
        let seen = self.evidence.results.get(path).and_then(|dialled| dialled.source).or_else(|| {
            let mut same_ends = self.evidence.results.iter().filter(|(p, _)| p.from == path.from && p.to == path.to);
            same_ends.find_map(|(_, dialled)| dialled.source)
        });
        seen.map_or_else(|| self.advertised(&path.from), |source| source.to_string())
    }

    fn lines(&self, probes: &[Probe]) -> Vec<String> {
        let line = |&(path, verdict): &Probe| {
            let (source, target) = (self.source_of(path), SocketAddr::new(path.address, path.port()));
            format!("{} {source} -> {} {target}  {}", path.from, path.to, outcome(verdict))
        };
        let more = (probes.len() > MOST_SHOWN).then(|| format!("and {} more", probes.len() - MOST_SHOWN));
        probes.iter().take(MOST_SHOWN).map(line).chain(more).collect()
    }
}

/// Into those that `host` receives and those that it dials.
fn split<'a>(host: &NodeName, probes: &[Probe<'a>]) -> (Vec<Probe<'a>>, Vec<Probe<'a>>) {
    probes.iter().partition(|(path, _)| path.to == *host)
}

fn others<'a>(host: &NodeName, probes: &[Probe<'a>]) -> BTreeSet<&'a NodeName> {
    probes.iter().flat_map(|(path, _)| [&path.from, &path.to]).filter(|other| *other != host).collect()
}

fn ports(probes: &[Probe]) -> String {
    let ports: BTreeSet<u16> = probes.iter().map(|(path, _)| path.port()).collect();
    list(ports.iter().map(|port| format!("{port}/tcp")))
}

fn filter_lines<'a>(host: &NodeName, filters: impl Iterator<Item = &'a Filter>) -> BTreeSet<String> {
    let line = |filter: &Filter| match filter.direction {
        Direction::Incoming => format!("{host} filters incoming traffic: {}", filter.place),
        Direction::Outgoing => format!("{host} filters outgoing traffic: {}", filter.place),
    };
    filters.map(line).take(MOST_SHOWN).collect()
}

fn use_of(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::EtcdPeer => "etcd peers",
        Purpose::EtcdClient => "etcd clients",
        Purpose::Api | Purpose::Hairpin => "the API server",
        Purpose::Kubelet | Purpose::KubeletBehindNat => "the kubelet",
        Purpose::Epoch => "fencing",
    }
}

fn outcome(verdict: &Verdict) -> String {
    let text = match verdict {
        Verdict::Passed => "ok",
        Verdict::NotConnected { how: Failure::TimedOut, .. } => "timed out",
        Verdict::NotConnected { how: Failure::Refused, .. } => "refused",
        Verdict::NotConnected { how: Failure::HostUnreachable, .. } => "host unreachable",
        Verdict::NotConnected { how: Failure::NoRoute, .. } => "no route",
        Verdict::NotConnected { how: Failure::Denied, .. } => "not permitted",
        Verdict::NotConnected { how: Failure::UnknownName, .. } => "the name does not resolve",
        Verdict::WrongHost(Some(name)) => return format!("answered by {name}"),
        Verdict::WrongHost(None) => "answered by something else",
        Verdict::LargePacketsLost { returning: false } => "full-size packets do not arrive",
        Verdict::LargePacketsLost { returning: true } => "full-size packets do not come back",
        Verdict::Undecided(why) => why,
    };
    text.to_owned()
}
