//! A host that answered, with all that its checks go by.

use crate::cluster::{Cluster, Host};
use crate::facts::{Facts, InterfaceAddress};
use crate::file::Service;
use crate::finding::{Finding, Severity};
use crate::names::{NodeName, Role};
use crate::observed::Survey;
use crate::spec::Origins;

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a NodeName,
    pub host: &'a Host,
    pub facts: &'a Facts,
    pub cluster: &'a Cluster,
    pub origins: &'a Origins,
    pub survey: &'a Survey,
}

impl<'a> Subject<'a> {
    pub fn all(cluster: &'a Cluster, origins: &'a Origins, survey: &'a Survey) -> Vec<Self> {
        let subject = |host: &'a Host| {
            Some(Self { name: &host.name, host, facts: survey.facts.get(&host.name)?, cluster, origins, survey })
        };
        cluster.hosts.values().filter_map(subject).collect()
    }

    pub fn becomes_node(&self) -> bool {
        let was_started = self.facts.services.get(&Service::Kubelet).is_some_and(|kubelet| kubelet.active)
            || self.facts.record.as_ref().is_some_and(|record| record.owned.services.contains(&Service::Kubelet));
        self.host.is_node() && !was_started && self.survey.node(self.name).is_none()
    }

    pub fn becomes_member(&self) -> bool {
        self.host.has(Role::Etcd) && !self.survey.has_etcd_data(self.name)
    }

    /// Whether the cluster has nothing on it yet.
    pub fn is_new(&self) -> bool {
        !self.survey.has_etcd_data(self.name) && (self.becomes_node() || !self.host.is_node())
    }

    pub fn interface(&self) -> Option<&'a InterfaceAddress> {
        self.facts.interface_with(self.host.addresses.node_ip())
    }

    pub fn kubelet_setting(&self, field: &str) -> Option<&'a serde_json::Value> {
        self.cluster.settings.tuning.kubelet.get(field).filter(|value| !value.is_null())
    }

    /// Whether this run would start a kubelet here with a value of `field` that it has not run with.
    pub fn kubelet_gets(&self, field: &str) -> bool {
        let running = self.survey.running().and_then(|claim| claim.settings.tuning.kubelet.get(field));
        self.becomes_node() || running != self.kubelet_setting(field)
    }

    /// An error stops only a run that would walk into it. What runs already in spite of it gets a warning.
    pub fn blame(&self, finding: Finding, is_ahead: bool) -> Finding {
        Finding { severity: if is_ahead { finding.severity } else { Severity::Warning }, ..finding }.on(self.name)
    }
}
