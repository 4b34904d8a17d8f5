//! Everything that a diagnosis rests on. It can be stored, and diagnosed again later.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{Code, Finding, NodeName, StaticPod, Version, version};
use quorate_model::cluster::Member;
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{
    Certificate, Certificates, EtcdMetrics, EtcdView, Filter, LocalEtcd, Node, Observation, Pod, Standing, epochs,
};
use quorate_model::rpc::{ComponentState, Dialled, ServiceFaults, Verdict};
use serde::{Deserialize, Serialize};

use super::setup::Setup;
use crate::diagnose::probe::Path;
use crate::plan::membership::roster;
use crate::resolve;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Examination {
    /// Of the hosts that a recovery or a restore has left behind.
    #[serde(skip)]
    pub dropped: Vec<Finding>,
    /// Seconds since 1970, by the operator's clock.
    pub now: i64,
    pub hosts: BTreeMap<NodeName, ExaminedHost>,
    /// The hosts that are known and could not be examined.
    pub silent: BTreeMap<NodeName, SilentHost>,
    /// `None` when no API server answers.
    pub nodes: Option<BTreeMap<NodeName, NodeState>>,
    /// Those of the cluster's own namespaces and of the add-ons' that are not static.
    pub pods: Vec<PodState>,
    pub addons: Vec<Standing>,
    /// The server in `cluster-info`, which new nodes are sent to.
    pub published_server: Option<String>,
    /// `controlPlaneEndpoint` in `kubeadm-config`.
    pub configured_endpoint: Option<String>,
    /// Of the Ready nodes that failed to reach the `kubernetes` Service or cluster DNS.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<NodeName, ServiceFaults>,
    pub paths: Vec<(Path, Dialled)>,
    pub filters: BTreeMap<NodeName, Vec<Filter>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ExaminedHost {
    pub setup: Setup,
    pub etcd: Option<LocalEtcd>,
    pub metrics: Option<EtcdMetrics>,
    pub ready_pods: BTreeSet<StaticPod>,
    /// `None` if they were not looked at.
    pub components: Option<Vec<ComponentState>>,
    pub certificates: Certificates,
    /// How it fared at each endpoint that it uses, by `HOST:PORT`.
    pub endpoints: BTreeMap<String, Verdict>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SilentHost {
    /// False if it answered, and then refused the login or failed.
    pub is_down: bool,
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeState {
    pub address: Option<IpAddr>,
    pub kubelet: Option<Version>,
    /// `None` while it is Ready.
    pub not_ready: Option<String>,
    pub cordoned: bool,
    /// Such as `DiskPressure`.
    pub pressures: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodState {
    pub namespace: String,
    pub name: String,
    pub node: Option<NodeName>,
    /// The first container that is not ready.
    pub container: Option<String>,
    pub restarts: u64,
    /// Why it does not run, as in `CrashLoopBackOff: back-off 10s`.
    pub trouble: Option<String>,
    /// In seconds.
    pub age: i64,
}

impl Examination {
    /// What an observation alone shows.
    pub fn of(observed: &Observation, now: i64) -> Self {
        let host = |name: &NodeName, facts| ExaminedHost {
            setup: Setup::of(facts),
            etcd: observed.etcd.hosts.get(name).cloned(),
            ready_pods: StaticPod::ALL.into_iter().filter(|pod| observed.is_ready(name, *pod)).collect(),
            ..ExaminedHost::default()
        };
        let silent = observed.unreachable.iter().map(|(name, finding)| {
            let address = resolve::remembered(name, observed).map(|(addresses, _)| addresses.advertise);
            (name.clone(), SilentHost { is_down: finding.code == Code::HostUnreachable, address })
        });
        let states = |nodes: &BTreeMap<NodeName, Node>| {
            nodes.iter().map(|(name, node)| (name.clone(), NodeState::of(node))).collect()
        };
        Self {
            now,
            hosts: observed.facts.iter().map(|(name, facts)| (name.clone(), host(name, facts))).collect(),
            silent: silent.collect(),
            nodes: observed.nodes.as_ref().map(states),
            dropped: epochs::findings(observed, now),
            ..Self::default()
        }
    }

    pub fn etcd(&self) -> EtcdView {
        EtcdView {
            hosts: self.hosts.iter().filter_map(|(name, host)| Some((name.clone(), host.etcd.clone()?))).collect(),
        }
    }

    pub fn node(&self, name: &NodeName) -> Option<&NodeState> {
        self.nodes.as_ref()?.get(name)
    }

    /// The host that has this name or address, silent or not.
    pub fn host_at(&self, place: &str) -> Option<&NodeName> {
        let address: Option<IpAddr> = place.parse().ok();
        let is_named = |name: &NodeName| name.as_str() == place;
        let mut examined = self.hosts.iter().filter(|(name, host)| {
            let mut own_urls = host.setup.member.iter().flat_map(|member| &member.peer_urls);
            let is_advertised =
                address.is_some_and(|address| !address.is_loopback()) && own_urls.any(|url| host_of(url) == place);
            is_named(name) || is_advertised || address.is_some_and(|address| host.setup.has_address(address))
        });
        let mut silent =
            self.silent.iter().filter(|(name, host)| is_named(name) || (address.is_some() && host.address == address));
        examined.next().map(|(name, _)| name).or_else(|| Some(silent.next()?.0))
    }

    /// The host that runs a member, or should.
    pub fn host_of_member<'a>(&'a self, view: &'a EtcdView, member: &Member) -> Option<&'a NodeName> {
        let mut places = member.peer_urls.iter().map(|url| host_of(url.as_str())).chain([member.name.as_str()]);
        roster::holder(view, member.id).or_else(|| places.find_map(|place| self.host_at(place)))
    }

    pub fn next_to_expire(&self) -> Option<(&NodeName, &Certificate)> {
        let all = self.hosts.iter().flat_map(|(name, host)| host.certificates.found.iter().map(move |one| (name, one)));
        all.min_by_key(|(_, certificate)| certificate.not_after)
    }
}

impl ExaminedHost {
    /// The service, or the container that started last.
    pub fn component(&self, name: &str, is_pod: bool) -> Option<&ComponentState> {
        let named = self.components.iter().flatten().filter(|one| one.name == name && one.pod.is_some() == is_pod);
        named.min_by_key(|one| one.age)
    }

    pub fn etcd_component(&self) -> Option<&ComponentState> {
        self.component("etcd", self.setup.member.as_ref()?.is_pod)
    }
}

impl NodeState {
    fn of(node: &Node) -> Self {
        let kinds = node.status.conditions.iter().filter(|own| own.status == "True").map(|own| own.r#type.as_str());
        Self {
            address: node.address(),
            kubelet: node.kubelet_version().and_then(version::version_in),
            not_ready: (!node.is_ready()).then(|| node.why_not_ready().to_owned()),
            cordoned: node.is_cordoned(),
            pressures: kinds.filter(|kind| kind.ends_with("Pressure")).map(str::to_owned).collect(),
        }
    }
}

impl PodState {
    /// `None` for a static pod's mirror, and for a pod that has ended or is ending.
    pub fn of(pod: &Pod, age: i64) -> Option<Self> {
        let container = pod.containers().find(|container| !container.ready);
        (!pod.is_finished() && !pod.is_ending() && !pod.is_static()).then(|| Self {
            namespace: pod.metadata.namespace.clone(),
            name: pod.metadata.name.clone(),
            node: pod.node(),
            container: container.map(|own| own.name.clone()),
            restarts: container.map_or(0, |own| own.restart_count),
            trouble: pod.trouble().or(container.map(|_| "it runs, and is not ready".to_owned())),
            age,
        })
    }
}
