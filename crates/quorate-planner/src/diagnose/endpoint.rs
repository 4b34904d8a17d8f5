//! The address at which kubelets and people reach the API.

use std::collections::BTreeSet;

use quorate_model::base::{API_PORT, Code, MOST_SHOWN, NodeName, Severity, is_loopback, list};
use quorate_model::cluster::{Endpoint, Maker};
use quorate_model::observed::installation::{host_of, port_of};
use quorate_model::rpc::{Failure, Verdict};

use super::{Chart, Examination, Part};
use crate::resolve::group::grouped;

/// `HOST:PORT` of a URL or of kubeadm's `controlPlaneEndpoint`; `None` for a balancer on the host itself.
fn authority(url: &str) -> Option<String> {
    let host = Some(host_of(url)).filter(|host| !host.is_empty() && !is_loopback(host))?;
    let port = port_of(url).unwrap_or(if url.starts_with("https://") { 443 } else { API_PORT });
    Some(Endpoint { host: host.to_ascii_lowercase(), port }.authority())
}

impl Examination {
    /// The cluster's shared endpoint, as `HOST:PORT`.
    pub fn endpoint(&self) -> Option<String> {
        let setups = || self.hosts.values().map(|host| &host.setup);
        // Without one, Quorate fills kubeadm's field with some control plane.
        let is_quorates = setups().any(|setup| setup.maker == Some(Maker::Quorate) && setup.api_server.is_some());
        let configured = self.configured_endpoint.as_deref().filter(|_| !is_quorates);
        setups().find_map(|setup| setup.endpoint.as_deref()).or(configured).and_then(authority)
    }

    fn kubelet_endpoint(&self, name: &NodeName) -> Option<String> {
        authority(self.hosts.get(name)?.setup.kubelet.as_ref()?.server.as_deref()?)
    }

    /// What a host should dial: its kubelet's server and, from a control plane, the endpoint and the virtual IP.
    pub fn endpoints_of(&self, name: &NodeName) -> BTreeSet<String> {
        let is_plane = self.hosts.get(name).is_some_and(|host| host.setup.api_server.is_some());
        let shared = self.endpoint().into_iter().chain(self.virtual_endpoint()).filter(|_| is_plane);
        self.kubelet_endpoint(name).into_iter().chain(shared).collect()
    }

    /// The control plane whose own address this is. A virtual IP is nobody's.
    fn plane_at(&self, endpoint: &str) -> Option<&NodeName> {
        let place = (Some(host_of(endpoint).parse().ok()?), port_of(endpoint)?);
        let mut servers = self.hosts.iter().filter_map(|(name, host)| Some((name, host.setup.api_server.as_ref()?)));
        servers.find(|(_, server)| (server.advertise, server.port) == place).map(|(name, _)| name)
    }

    /// The host that is down, if this is its address. Dialling it would only take time.
    pub fn dead_host_at(&self, endpoint: &str) -> Option<&NodeName> {
        self.host_at(host_of(endpoint)).filter(|name| self.silent.get(*name).is_some_and(|host| host.is_down))
    }
}

pub fn diagnose(examination: &Examination, chart: &mut Chart) {
    let failures = examination.hosts.iter().flat_map(|(name, host)| {
        let failed = host.endpoints.iter().filter(|(_, verdict)| matches!(verdict, Verdict::NotConnected { .. }));
        failed.map(move |(endpoint, verdict)| (endpoint, (name, verdict)))
    });
    for (endpoint, failed) in grouped(failures) {
        unreachable(examination, endpoint, &failed, chart);
    }
    single_host(examination, chart);
    stale(examination, chart);
}

fn unreachable(examination: &Examination, endpoint: &str, failed: &[(&NodeName, &Verdict)], chart: &mut Chart) {
    let hosts = || failed.iter().map(|(name, _)| *name);
    let cut_off: Vec<&NodeName> =
        hosts().filter(|name| examination.kubelet_endpoint(name).as_deref() == Some(endpoint)).collect();
    let how = |verdict: &Verdict| match verdict {
        Verdict::NotConnected { how: Failure::UnknownName, .. } => "the name does not resolve",
        Verdict::NotConnected { how: Failure::Refused, .. } => "refused",
        _ => "no answer",
    };
    let message = format!("the endpoint {endpoint} cannot be reached from {}", list(hosts().take(MOST_SHOWN)));
    let mut finding = Code::EndpointUnreachable
        .warning(message, "check its DNS name, and the balancer or virtual IP behind it")
        .on_all(hosts())
        .details(
            failed.iter().take(MOST_SHOWN).map(|(name, verdict)| format!("{name} -> {endpoint}  {}", how(verdict))),
        );
    if !cut_off.is_empty() {
        finding.severity = Severity::Error;
        finding = finding.detail(format!("the kubelet uses it on {}", list(cut_off.iter().take(MOST_SHOWN))));
    }
    let mut suspects = Vec::from_iter(examination.dead_host_at(endpoint).map(|name| Part::Host(name.clone())));
    if let Some(plane) = examination.plane_at(endpoint) {
        suspects.extend([Part::of(plane, "kube-apiserver"), Part::Port(plane.clone(), API_PORT)]);
    }
    suspects.extend([Part::VirtualIp, Part::Api]);
    chart.add_after(finding, suspects).breaking(cut_off.into_iter().map(|name| Part::Node(name.clone())));
}

fn single_host(examination: &Examination, chart: &mut Chart) {
    let planes = examination.hosts.values().filter(|host| host.setup.api_server.is_some()).count();
    let plane_of = |name| examination.plane_at(&examination.kubelet_endpoint(name)?).filter(|plane| *plane != name);
    let dependants = examination.hosts.keys().filter(|_| planes > 1).filter_map(|name| Some((plane_of(name)?, name)));
    for (plane, nodes) in grouped(dependants) {
        let message =
            format!("the cluster has {planes} control planes, but some kubelets reach the API through {plane} alone");
        let fix = "move to a virtual IP or a balancer: adopt the cluster, set `endpoint`, and apply";
        let finding = Code::EndpointIsAHost.warning(message, fix).on(plane);
        chart.add(
            finding.detail(format!("without {plane}, these go NotReady: {}", list(nodes.iter().take(MOST_SHOWN)))),
        );
    }
}

fn stale(examination: &Examination, chart: &mut Chart) {
    let published = examination.published_server.as_deref().and_then(authority);
    if let (Some(endpoint), Some(published)) = (examination.endpoint(), published)
        && host_of(&endpoint) != host_of(&published)
    {
        let message = format!("the endpoint is {endpoint}, but nodes that join are sent to {published}");
        chart.add(
            Code::EndpointStale.warning(message, "correct the server in the ConfigMap cluster-info, in kube-public"),
        );
    }
}
