//! Which epoch each host has heard of, and whose data it has left behind.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::text::span;
use crate::base::{Code, Finding, NodeName, list};
use crate::observed::{EtcdView, Observation};
use crate::stored::{Epoch, Heard, Signed};

/// What the hosts that answer have heard.
#[derive(Clone, Debug, Default)]
pub struct Epochs {
    /// The newest that a trusted host has, or that a worker can prove.
    pub newest: Option<Signed>,
    pub heard: BTreeMap<NodeName, Heard>,
}

impl Epochs {
    pub fn epoch(&self) -> Option<&Epoch> {
        self.newest.as_ref().map(|signed| &signed.epoch)
    }

    pub fn is_behind(&self, host: &NodeName) -> bool {
        self.epoch().is_some_and(|epoch| self.heard.get(host).is_none_or(|own| epoch.is_newer_than(&own.signed.epoch)))
    }

    /// The hosts whose data is of a history that has ended.
    pub fn dropped(&self, view: &EtcdView) -> BTreeSet<NodeName> {
        let Some(newest) = &self.newest else { return BTreeSet::new() };
        let is_left_behind = |host: &NodeName| {
            let (heard, data) = (self.heard.get(host), view.hosts[host].data);
            let now = Heard::after(heard, newest.clone(), data);
            data.is_some() && now.as_ref().or(heard).is_some_and(|now| now.dropped == data)
        };
        // Another tool may have joined it since, and told it nothing.
        let has_joined = |host: &NodeName| {
            let current = view.hosts.iter().filter(|(name, local)| local.has_quorum && !is_left_behind(name));
            let mut members = current.flat_map(|(_, local)| local.members.iter().flatten());
            !self.heard.contains_key(host)
                && members.any(|member| view.hosts[host].data.is_some_and(|data| data.id == member.id))
        };
        view.hosts.keys().filter(|host| is_left_behind(host) && !has_joined(host)).cloned().collect()
    }
}

impl Observation {
    /// From now on these hosts count as having no member and no API server. Each comes with whether its data has diverged.
    pub fn drop_hosts(&mut self, dropped: BTreeMap<NodeName, bool>) {
        for name in dropped.keys() {
            self.etcd.hosts.insert(name.clone(), Default::default());
        }
        self.ready_pods.retain(|(name, _)| !dropped.contains_key(name));
        self.dropped = dropped;
    }
}

pub fn findings(observed: &Observation, now: i64) -> Vec<Finding> {
    let Some(epoch) = observed.epochs.epoch() else { return Vec::new() };
    let (age, others) = (span(now - epoch.number), list(epoch.members.keys()));
    let finding = |(name, has_diverged): (&NodeName, &bool)| {
        let message = format!("etcd on {name} was dropped {age} ago, when the cluster went on from {others}");
        let fix = format!(
            "with {others} up, `quorate apply` joins it again; if that is lost for good, see `quorate recover`"
        );
        let detail =
            has_diverged.then(|| format!("there are two histories: {name} may hold writes that the cluster lacks"));
        Code::MemberDropped.warning(message, fix).on(name).details(detail)
    };
    observed.dropped.iter().map(finding).collect()
}
