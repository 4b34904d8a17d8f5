//! The record that Quorate keeps on each host: who the host is, and what Quorate owns on it.
//!
//! Users' clusters store this format, so every later release must read every [`FORMAT`] up to its own.

use crate::cluster::Extras;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::{NodeName, RECORD, Role, Secret, Service, StaticPod};
use crate::cluster::{Addresses, Declared, PeerUrl, Settings, VirtualIp, is_trusted};
use crate::stored::{Restoring, Runs};

/// 2 adds settings to 1, and changes nothing in it. A release that knows only 1 would drop them as it rewrote a record.
pub const FORMAT: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    #[serde(flatten)]
    pub claim: Claim,
    /// The shared keys by path, from the founding's commit point until they have been written out.
    /// Observation empties the map, so the keys stay on the host and only the `Some` is seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_keys: Option<BTreeMap<String, Secret>>,
    /// The first members of etcd. A host keeps this until its own member has started, and only with it starts as `new`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub founders: Option<Founders>,
    #[serde(default)]
    pub owned: Owned,
    /// Marked before a service's files change and cleared after its restart, so that a killed run loses no restart.
    #[serde(default)]
    pub stale: BTreeSet<Service>,
    /// Likewise, the static pods that have not yet read their renewed kubeconfig.
    #[serde(default)]
    pub stale_pods: BTreeSet<StaticPod>,
    /// What a reset gives back to a kubelet that is not Quorate's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_server: Option<FormerServer>,
    #[serde(default, skip_serializing_if = "Runs::is_default")]
    pub runs: Runs,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restoring: Option<Restoring>,
}

/// The server that a kubeconfig named before it was pointed at the local balancer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerServer {
    pub kubeconfig: String,
    pub server: String,
}

impl Record {
    pub fn new(claim: Claim, founders: Option<Founders>) -> Self {
        let (owned, stale, stale_pods, former_server, runs, restoring) = Default::default();
        Self {
            version: FORMAT,
            claim,
            pending_keys: None,
            founders,
            owned,
            stale,
            stale_pods,
            former_server,
            runs,
            restoring,
        }
    }

    /// Whether another tool built the cluster. Files and services that are there already then stay that tool's.
    pub fn is_adopted(&self) -> bool {
        self.claim.settings.adopted_from.is_some()
    }
}

pub type Founders = BTreeMap<NodeName, PeerUrl>;

/// The part of the record that the planner decides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub cluster: Identity,
    pub name: NodeName,
    pub roles: BTreeSet<Role>,
    pub addresses: Addresses,
    /// The labels and taints that the file last gave the host.
    #[serde(default)]
    pub declared: Declared,
    /// The host's own, once it runs with them.
    #[serde(default, skip_serializing_if = "crate::base::is_default")]
    pub extras: Extras,
    #[serde(with = "super::settings::StoredSettings")]
    pub settings: Settings,
    /// Rises with each change of `settings`: where records differ, the highest holds.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// Random, made at the founding.
    pub id: String,
}

/// What `reset` removes. Each entry is recorded before it is made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owned {
    pub files: BTreeSet<String>,
    /// Those of them that are the user's, and go when they are no longer listed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub placed: BTreeSet<String>,
    /// Folders made to hold those files: removed only when empty.
    pub folders: BTreeSet<String>,
    /// Folders that a service fills with its own data: removed whole.
    pub trees: BTreeSet<String>,
    pub services: BTreeSet<Service>,
    /// The references of imported images, recorded after the import.
    pub images: BTreeSet<String>,
}

impl Settings {
    /// What a worker needs for a reset and a diagnosis. A field that is not named here never reaches one.
    pub fn for_worker(&self) -> Self {
        Self {
            adopted_from: self.adopted_from,
            versions: self.versions,
            pods: self.pods,
            node_prefix: self.node_prefix,
            services: self.services,
            secondary: self.secondary,
            plugin: self.plugin,
            kube_proxy: self.kube_proxy,
            etcd_layout: self.etcd_layout,
            addons: self.addons.clone(),
            dns_domain: self.dns_domain.clone(),
            endpoint: self.endpoint.clone(),
            virtual_ip: self.virtual_ip.as_ref().map(|own| VirtualIp { address: own.address, kube_vip: None }),
            ..Self::unhardened()
        }
    }
}

impl Claim {
    /// As its host may store it. A worker's has revision 0, so that no release takes its settings for the cluster's.
    #[must_use]
    pub fn to_store(self) -> Self {
        if is_trusted(&self.roles) { self } else { Self { settings: self.settings.for_worker(), revision: 0, ..self } }
    }

    /// Whether a worker stores settings that it has no need of.
    pub fn holds_too_much(&self) -> bool {
        !is_trusted(&self.roles) && self.revision > 0
    }
}

/// Why a record that is there cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RecordFault {
    #[error("cannot read {RECORD}: {0}")]
    Unreadable(String),
    #[error("{RECORD} is damaged")]
    Damaged,
    #[error("{RECORD} has format {0}, from a later release of Quorate")]
    Later(u64),
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As hosts store them. These files never change: a new format gets a new one.
    const FORMATS: [&str; FORMAT as usize] =
        [include_str!("../../fixtures/record-1.json"), include_str!("../../fixtures/record-2.json")];

    #[test]
    fn every_format_opens_whole() {
        for text in FORMATS {
            let record: Record = serde_json::from_str(text).unwrap();
            assert_eq!(
                serde_json::to_value(&record).unwrap(),
                serde_json::from_str::<serde_json::Value>(text).unwrap()
            );
        }
    }
}
