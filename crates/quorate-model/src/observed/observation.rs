//! Everything that is seen of the hosts, etcd and the API before a plan is made.

use crate::base::{Role, Service};
use crate::cluster::{Addresses, Extras, Host};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::base::{Finding, NodeName, StaticPod};
use crate::cluster::{Endpoint, EtcdLayout, Settings, host};
use crate::observed::{Adoption, Epochs, EtcdView, Facts, LocalEtcd, Node, Told};
use crate::stored::{Claim, Record};

/// The first look, which needs nothing resolved.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub facts: BTreeMap<NodeName, Facts>,
    /// Set for a cluster that another tool made. Its members' records in `facts` are then those that they would have.
    pub adoption: Option<std::sync::Arc<Adoption>>,
    /// The hosts whose word counts only for themselves. See [`crate::observed::trust`].
    pub workers: BTreeMap<NodeName, Told>,
    /// The listed hosts that have no facts, and why.
    pub unreachable: BTreeMap<NodeName, Finding>,
    /// The settings of a backup that is to found the cluster, which omitted fields then keep.
    pub restored: Option<Settings>,
    pub etcd: EtcdView,
    pub epochs: Epochs,
    /// The hosts whose member a recovery or a restore has left behind, each with whether its data has diverged.
    pub dropped: BTreeMap<NodeName, bool>,
    /// The control plane's pods that answer as ready.
    pub ready_pods: BTreeSet<(NodeName, StaticPod)>,
    /// `None` when no API server answers.
    pub nodes: Option<BTreeMap<NodeName, Node>>,
}

impl Observation {
    pub fn record(&self, host: &NodeName) -> Option<&Record> {
        self.facts.get(host)?.record.as_ref()
    }

    /// Those of the control planes and etcd's members, which alone speak for the cluster.
    pub fn records(&self) -> impl Iterator<Item = (&NodeName, &Record)> {
        let is_trusted = |(name, record): &(&NodeName, &Record)| {
            !self.workers.contains_key(*name) && host::is_trusted(&record.claim.roles)
        };
        self.facts.iter().filter_map(|(name, facts)| Some((name, facts.record.as_ref()?))).filter(is_trusted)
    }

    /// The hosts that have a record, workers too.
    pub fn joined(&self) -> impl Iterator<Item = &NodeName> {
        self.facts.iter().filter(|(_, facts)| facts.record.is_some()).map(|(name, _)| name)
    }

    /// Whether the host's record is on its disk, so that Quorate may own something there.
    pub fn is_recorded(&self, host: &NodeName) -> bool {
        self.adoption.as_ref().map_or(self.record(host).is_some(), |adoption| adoption.is_recorded(host))
    }

    /// The claim with the newest settings; `None` when there is no cluster yet, or only workers of it answer.
    pub fn running(&self) -> Option<&Claim> {
        self.records().map(|(_, record)| &record.claim).max_by_key(|claim| claim.revision)
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.as_ref()?.get(name)
    }

    pub fn is_ready(&self, host: &NodeName, pod: StaticPod) -> bool {
        self.ready_pods.contains(&(host.clone(), pod))
    }

    pub fn ready_api_servers(&self) -> impl Iterator<Item = &NodeName> {
        self.ready_pods.iter().filter(|(_, pod)| *pod == StaticPod::ApiServer).map(|(host, _)| host)
    }

    /// A host may run an etcd for something else. Its helper can tell only once the host has a record.
    pub fn ignore_unrelated_etcd(&mut self) {
        if self.running().is_some_and(|claim| claim.settings.etcd_layout == EtcdLayout::Other) {
            return;
        }
        let is_other = |name: &NodeName| {
            let member = self.facts.get(name).and_then(|facts| facts.installation.etcd.as_ref());
            member.is_some_and(|member| member.layout == EtcdLayout::Other)
        };
        let cluster_of = |local: &LocalEtcd| local.data.map(|data| data.cluster_id);
        let known = self.etcd.hosts.iter().filter(|(name, _)| !is_other(name));
        let ours: BTreeSet<u64> = known.filter_map(|(_, local)| cluster_of(local)).collect();
        for (name, local) in &mut self.etcd.hosts {
            if is_other(name) && cluster_of(local).is_none_or(|cluster| !ours.contains(&cluster)) {
                *local = LocalEtcd::default();
            }
        }
    }

    pub fn has_etcd_data(&self, host: &NodeName) -> bool {
        self.etcd.hosts.get(host).is_some_and(|local| local.data.is_some())
    }
}

impl Observation {
    /// The hosts that had the address when they were looked at. They are not looked at in one instant, so two can show
    /// during a handover.
    pub fn holders_of(&self, address: IpAddr) -> Vec<&NodeName> {
        self.facts.iter().filter(|(_, facts)| facts.virtual_ips.contains(&address)).map(|(name, _)| name).collect()
    }
}

/// The new endpoint of a cluster that runs with another, or with none.
pub fn moving_to<'a>(wanted: &'a Settings, observed: &Observation) -> Option<&'a Endpoint> {
    let running = &observed.running()?.settings;
    wanted.endpoint.as_ref().filter(|_| wanted.endpoint != running.endpoint)
}

impl Observation {
    /// The host's extras as they were last recorded, the cluster's included.
    pub fn extras_of(&self, host: &NodeName) -> Extras {
        let shared = self.running().map(|claim| claim.settings.tuning.extras.clone()).unwrap_or_default();
        self.record(host).iter().fold(shared, |all, record| all.under(&record.claim.extras))
    }

    /// The addresses that a host which has joined is to give up. Its record has them until all else has followed.
    pub fn moving_from(&self, host: &Host) -> Option<Addresses> {
        let old = self.record(&host.name).filter(|_| self.is_pinned(&host.name))?.claim.addresses;
        ((old.address, old.advertise) != (host.addresses.address, host.addresses.advertise)).then_some(old)
    }

    /// Whether something already depends on the host's recorded address.
    pub fn is_pinned(&self, host: &NodeName) -> bool {
        let in_use = |record: &Record| {
            record.founders.is_some() || record.owned.services.contains(&Service::Kubelet) || self.has_etcd_data(host)
        };
        self.record(host).is_some_and(in_use)
    }

    /// Judged by what the host runs, not by its record: a join that was rolled back leaves it free to drop the role.
    pub fn lost_role(&self, host: &Host) -> Option<Role> {
        let (name, owned) = (&host.name, &self.record(&host.name)?.owned);
        let held = [
            (Role::Etcd, self.has_etcd_data(name)),
            (Role::ControlPlane, owned.files.contains(&StaticPod::ApiServer.manifest_path())),
            (Role::Worker, owned.services.contains(&Service::Kubelet) && !host.is_node()),
        ];
        held.into_iter().find(|(role, held)| *held && !host.has(*role)).map(|(role, _)| role)
    }
}
