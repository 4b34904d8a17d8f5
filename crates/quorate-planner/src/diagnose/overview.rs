//! What `status` shows. Its JSON is this, so scripts depend on the names.

use quorate_model::cluster::Package;
use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::net::IpAddr;

use quorate_model::base::{NodeName, Role, StaticPod, Version};
use quorate_model::cluster::Member;
use quorate_model::observed::{EtcdView, Observation, Quorum, Standing};
use quorate_model::spec::{HostSpec, Spec};
use quorate_model::stored::Latest;
use schemars::JsonSchema;
use serde::Serialize;

use crate::diagnose::Examination;
use crate::resolve::remembered;

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub name: String,
    pub id: Option<String>,
    /// The old one until an upgrade has ended; `None` when no host that answers belongs to a cluster.
    pub kubernetes: Option<Version>,
    pub upgrading_to: Option<Version>,
    /// All that run, by package.
    pub versions: BTreeMap<Package, BTreeSet<Version>>,
    pub endpoint: Option<String>,
    pub virtual_ip: Option<VirtualIpStatus>,
    pub hosts: Vec<HostStatus>,
    pub etcd: EtcdStatus,
    pub addons: Vec<Standing>,
    pub next_expiry: Option<Expiry>,
    pub last_backup: Option<Latest>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct VirtualIpStatus {
    pub address: IpAddr,
    /// One when all is well, unless it is `routed`.
    pub holders: Vec<NodeName>,
    /// It is announced by BGP.
    pub routed: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostStatus {
    pub name: NodeName,
    pub roles: Vec<Role>,
    pub address: Option<IpAddr>,
    pub reachable: bool,
    /// A node is Ready; a host with only etcd has a healthy member.
    pub ready: bool,
    pub state: &'static str,
    pub api_server_ready: Option<bool>,
    pub version: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct EtcdStatus {
    #[serde(flatten)]
    pub quorum: Quorum,
    pub writable: bool,
    pub members: Vec<MemberStatus>,
    /// `NOSPACE` or `CORRUPT`.
    pub alarms: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemberStatus {
    pub name: String,
    pub id: String,
    pub learner: bool,
    pub leader: bool,
    pub healthy: bool,
    pub database_bytes: Option<u64>,
    /// How many of the leader's committed entries it has yet to apply.
    pub lag: Option<u64>,
    pub version: Option<Version>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Expiry {
    pub host: NodeName,
    pub path: String,
    /// Seconds since 1970.
    pub not_after: i64,
}

impl Overview {
    pub fn of(spec: &Spec, observed: &Observation, examination: &Examination) -> Self {
        let (view, settings) = (&observed.etcd, observed.running().map(|claim| &claim.settings));
        let mut members: Vec<MemberStatus> = view.members().iter().map(|member| member_status(member, view)).collect();
        members.sort_by(|one, other| one.name.cmp(&other.name));
        let alarms: Vec<_> = ["NOSPACE", "CORRUPT"].into_iter().filter(|alarm| view.has_alarm(alarm)).collect();
        let servers = observed.facts.values().filter_map(|facts| facts.installation.api_server()?.version);
        let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
        for (package, version) in observed.versions_that_run() {
            versions.entry(package).or_default().insert(version);
        }
        let (old, upgrading_to) = observed.upgrading().unzip();
        Self {
            name: spec.name.clone(),
            id: observed.running().map(|claim| claim.cluster.id.clone()),
            upgrading_to,
            versions,
            kubernetes: old.or(servers.min()).or(settings.map(|settings| settings.versions.kubernetes)),
            endpoint: examination.endpoint(),
            virtual_ip: examination.virtual_ip().map(|address| VirtualIpStatus {
                address,
                holders: examination.holders_of(address).into_iter().cloned().collect(),
                routed: examination.is_virtual_ip_routed(),
            }),
            addons: examination.addons.clone(),
            hosts: spec.hosts.iter().map(|host| host_status(host, observed)).collect(),
            etcd: EtcdStatus {
                quorum: view.quorum(),
                writable: view.has_quorum() && alarms.is_empty(),
                members,
                alarms,
            },
            last_backup: None,
            next_expiry: examination.next_to_expire().map(|(host, certificate)| Expiry {
                host: host.clone(),
                path: certificate.path.clone(),
                not_after: certificate.not_after,
            }),
        }
    }
}

fn host_status(host: &HostSpec, observed: &Observation) -> HostStatus {
    let (name, node, facts) = (&host.name, observed.node(&host.name), observed.facts.get(&host.name));
    let recorded = observed.record(name).map(|record| record.claim.addresses);
    let is_node = host.roles.iter().any(|role| *role != Role::Etcd);
    let in_quorum = observed.etcd.hosts.get(name).is_some_and(|local| local.has_quorum);
    let ready = if is_node { node.is_some_and(|node| node.is_ready()) } else { in_quorum };
    let state = match (facts, ready) {
        (None, _) => "unreachable",
        (Some(facts), _) if recorded.is_none() && facts.installation.maker.is_none() => "not joined",
        (_, true) if node.is_some_and(|node| node.is_cordoned()) => "Ready, cordoned",
        (_, true) => "Ready",
        (_, false) if is_node && observed.nodes.is_none() => "unknown",
        (_, false) => "NotReady",
    };
    HostStatus {
        name: name.clone(),
        roles: host.roles.iter().copied().collect(),
        address: recorded.or_else(|| Some(remembered(name, observed)?.0)).map(|own| own.advertise),
        reachable: facts.is_some(),
        ready,
        state,
        api_server_ready: host
            .roles
            .contains(&Role::ControlPlane)
            .then(|| observed.is_ready(name, StaticPod::ApiServer)),
        version: node.and_then(|node| node.kubelet_version()).map(str::to_owned),
    }
}

fn member_status(member: &Member, view: &EtcdView) -> MemberStatus {
    let status = view.live(member.id).map(|(_, status)| status);
    let leaders = view.leader().and_then(|leader| view.live(leader)).map(|(_, status)| status.committed_index);
    MemberStatus {
        name: member.name.clone(),
        id: member.id.to_string(),
        learner: member.learner,
        leader: view.leader() == Some(member.id),
        healthy: view.is_healthy(member),
        database_bytes: status.map(|status| status.db_size),
        lag: status.zip(leaders).map(|(status, committed)| committed.saturating_sub(status.applied_index)),
        version: status.and_then(|status| status.version),
    }
}
