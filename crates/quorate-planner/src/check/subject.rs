//! A host that answered, with all that its checks go by.

use quorate_model::base::{Finding, NodeName, Role, Service, Severity};
use quorate_model::cluster::{Cluster, Host, Settings};
use quorate_model::observed::{Facts, InterfaceAddress, Observation};
use quorate_model::spec::Origins;
use serde_json::{Map, Value};

/// A kubelet from a package is started when it is installed, and has joined nothing by that.
pub fn becomes_node(host: &Host, observed: &Observation) -> bool {
    let has_joined = |facts: &Facts| {
        facts.installation.kubelet.as_ref().is_some_and(|kubelet| kubelet.has_kubeconfig)
            || facts.record.as_ref().is_some_and(|record| record.owned.services.contains(&Service::Kubelet))
    };
    host.is_node() && observed.node(&host.name).is_none() && !observed.facts.get(&host.name).is_none_or(has_joined)
}

#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a NodeName,
    pub host: &'a Host,
    pub facts: &'a Facts,
    pub cluster: &'a Cluster,
    pub origins: &'a Origins,
    pub observed: &'a Observation,
    running: Option<&'a Settings>,
}

impl<'a> Subject<'a> {
    pub fn all(cluster: &'a Cluster, origins: &'a Origins, observed: &'a Observation) -> Vec<Self> {
        let running = observed.running().map(|claim| &claim.settings);
        let subject = |host: &'a Host| {
            Some(Self {
                name: &host.name,
                host,
                facts: observed.facts.get(&host.name)?,
                cluster,
                origins,
                observed,
                running,
            })
        };
        cluster.hosts.values().filter_map(subject).collect()
    }

    pub fn becomes_node(&self) -> bool {
        becomes_node(self.host, self.observed)
    }

    pub fn becomes_member(&self) -> bool {
        self.host.has(Role::Etcd) && !self.observed.has_etcd_data(self.name)
    }

    /// Whether the cluster has nothing on it yet.
    pub fn is_new(&self) -> bool {
        !self.observed.has_etcd_data(self.name) && (self.becomes_node() || !self.host.is_node())
    }

    pub fn interface(&self) -> Option<&'a InterfaceAddress> {
        self.facts.interface_with(self.host.addresses.node_ip())
    }

    pub fn kubelet_setting(&self, field: &str) -> Option<&'a Value> {
        setting(&self.host.kubelet, &self.cluster.settings, field)
    }

    /// Whether this run would start a kubelet here with a value of `field` that it has not run with.
    pub fn kubelet_gets(&self, field: &str) -> bool {
        let own = self.observed.node(self.name).map(|node| node.declared().kubelet).unwrap_or_default();
        let running = self.running.and_then(|settings| setting(&own, settings, field));
        self.becomes_node() || running != self.kubelet_setting(field)
    }

    /// An error stops only a run that would walk into it. What runs already in spite of it gets a warning.
    pub fn blame(&self, finding: Finding, is_ahead: bool) -> Finding {
        Finding { severity: if is_ahead { finding.severity } else { Severity::Warning }, ..finding }.on(self.name)
    }
}

/// A host's own kubelet settings are laid over the cluster's.
fn setting<'a>(own: &'a Map<String, Value>, settings: &'a Settings, field: &str) -> Option<&'a Value> {
    own.get(field).or(settings.tuning.kubelet.get(field)).filter(|value| !value.is_null())
}
