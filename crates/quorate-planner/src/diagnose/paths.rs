//! The paths between the hosts of a cluster that runs, at the addresses that its components really use.

use std::net::IpAddr;

use quorate_model::base::{Code, NodeName, Role, StaticPod};
use quorate_model::cluster::{Addresses, Cluster, Host};
use quorate_model::observed::installation::{host_of, port_of};
use quorate_model::rpc::{Dialled, Failure, Verdict};
use quorate_model::spec::Spec;

use super::{Chart, Examination, ExaminedHost, Part};
use crate::diagnose::probe;
use crate::diagnose::probe::{Evidence, Path, Purpose};

impl Examination {
    /// The hosts with their roles and addresses, which is all that the probes read of a cluster.
    pub fn probed_cluster(&self) -> Cluster {
        let host = |(name, host): (&NodeName, &ExaminedHost)| {
            let setup = &host.setup;
            let purposes = [Purpose::Kubelet, Purpose::EtcdPeer, Purpose::Api];
            let used: Vec<IpAddr> =
                purposes.into_iter().filter_map(|purpose| self.address_for(name, purpose)).collect();
            let listened =
                setup.member.iter().flat_map(|member| &member.listen_urls).filter_map(|url| host_of(url).parse().ok());
            let address = used.iter().copied().chain(listened).find(|address| setup.has_address(*address))?;
            let advertise = used.iter().copied().find(|address| !setup.has_address(*address)).unwrap_or(address);
            let roles = [
                (Role::Etcd, setup.member.is_some()),
                (Role::ControlPlane, setup.api_server.is_some()),
                (Role::Worker, setup.kubelet.is_some()),
            ];
            let host = Host {
                extras: Default::default(),
                name: name.clone(),
                roles: roles.into_iter().filter(|(_, has_it)| *has_it).map(|(role, _)| role).collect(),
                addresses: Addresses { advertise, nat: address != advertise, ..Addresses::plain(address) },
                platform: setup.platform.clone()?,
                sources: Default::default(),
                labels: Default::default(),
                taints: Vec::new(),
                kubelet: Default::default(),
                omitted: Default::default(),
                pod_link: None,
            };
            Some((name.clone(), host))
        };
        let settings = quorate_model::cluster::settings::resolve(&Spec::default(), None);
        Cluster::plain(String::new(), settings, self.hosts.iter().filter_map(host).collect())
    }

    /// A server that is not on its usual port is left out.
    pub fn paths_to_probe(&self, cluster: &Cluster) -> Vec<Path> {
        let all = probe::paths(cluster, &cluster.hosts.keys().cloned().collect()).into_iter();
        let between_hosts = all.filter(|path| path.from != path.to);
        between_hosts
            .filter_map(|path| Some(Path { address: self.address_for(&path.to, path.purpose)?, ..path }))
            .collect()
    }

    fn address_for(&self, name: &NodeName, purpose: Purpose) -> Option<IpAddr> {
        let setup = &self.hosts.get(name)?.setup;
        let in_urls = |urls: &[String]| {
            let usual = urls.iter().filter(|url| port_of(url) == Some(purpose.port()));
            usual.filter_map(|url| host_of(url).parse::<IpAddr>().ok()).find(|address| !address.is_loopback())
        };
        match purpose {
            Purpose::EtcdPeer => in_urls(&setup.member.as_ref()?.peer_urls),
            Purpose::EtcdClient => in_urls(&setup.member.as_ref()?.client_urls),
            Purpose::Api => setup.api_server.as_ref().filter(|server| server.port == purpose.port())?.advertise,
            Purpose::Kubelet | Purpose::KubeletBehindNat => {
                setup.kubelet.as_ref()?.node_ips.first().copied().or_else(|| self.node(name)?.address)
            }
            _ => None,
        }
    }

    /// A port that refuses while no server listens on it shows a stopped server, and a path that works.
    pub fn path_results(&self) -> probe::Results {
        let judged = |(path, dialled): &(Path, Dialled)| {
            let is_served = self.hosts.get(&path.to).is_some_and(|host| {
                let server = match path.purpose {
                    Purpose::EtcdPeer | Purpose::EtcdClient => {
                        host.etcd.as_ref().is_some_and(|local| local.status.is_some())
                    }
                    Purpose::Api => host.ready_pods.contains(&StaticPod::ApiServer),
                    _ => true,
                };
                server && host.setup.listening.contains_key(&path.port())
            });
            let is_stopped =
                !is_served && matches!(dialled.verdict, Verdict::NotConnected { how: Failure::Refused, .. });
            (
                path.clone(),
                if is_stopped { Dialled { verdict: Verdict::Passed, source: None } } else { dialled.clone() },
            )
        };
        self.paths.iter().map(judged).collect()
    }
}

pub fn diagnose(examination: &Examination, chart: &mut Chart) {
    let cluster = examination.probed_cluster();
    let evidence = Evidence { results: examination.path_results(), filters: examination.filters.clone() };
    for finding in probe::findings(&cluster, &cluster.hosts.keys().cloned().collect(), &evidence) {
        let Some(host) = finding.hosts.first().cloned().filter(|_| finding.is_error()) else {
            chart.add(finding);
            continue;
        };
        let failed = evidence.results.iter().filter(|(path, dialled)| {
            let is_named = finding.port.is_none_or(|port| port == path.port());
            is_named && path.touches(&host) && dialled.verdict != Verdict::Passed
        });
        let ends = failed.flat_map(|(path, _)| [&path.from, &path.to].map(|end| Part::Port(end.clone(), path.port())));
        let ends: Vec<Part> = ends.collect();
        // Only an address that the host has lost is known to break its ports by now.
        let drift = (finding.code == Code::AddressUnreachable).then_some(Part::Port(host, 2379));
        chart.add_after(finding, drift).breaking(ends);
    }
}
