//! Where a release stands, from the labels of the Secrets in which Helm keeps its revisions.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::cluster::addons::release::{DIGEST_LABEL, NO_VALUES, READY_LABEL, REVISION_LABEL, VALUES_LABEL};
use crate::cluster::addons::{Builtin, Release};

/// Only metadata, so no release's values are ever read.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// What `query` lists.
    pub revisions: Vec<Value>,
    /// What [`Self::DEPLOYED`] lists.
    pub deployed: Vec<Value>,
    /// Those of `signs` that exist, by path.
    pub signs: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision {
    pub number: u64,
    /// Of its Secret.
    pub path: String,
    namespace: String,
    status: String,
    labels: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Installed as wanted, and seen to work; or uninstalled as wanted.
    Settled,
    /// Installed as wanted by a run that did not see it work.
    Unsettled(Revision),
    /// Helm must run, to make revision `next` or to uninstall.
    Outdated {
        /// Left by a run that was killed. Helm does nothing while one is there.
        pending: Vec<Revision>,
        /// An uninstall was interrupted, and must be finished first.
        half_removed: bool,
        runs: bool,
        next: u64,
    },
    /// Someone else installed it, as this shows.
    Foreign(String),
    /// Someone else's helm is changing it, or was killed while it did.
    Busy(Revision),
    /// It is installed in this other namespace.
    Elsewhere(String),
    /// It must change, and that would drop the values that the file once gave it.
    ValuesOmitted,
}

impl Revision {
    fn read(secret: &Value) -> Option<Self> {
        let (metadata, labels) = (&secret["metadata"], &secret["metadata"]["labels"]);
        let namespace = metadata["namespace"].as_str()?.to_owned();
        Some(Self {
            number: labels["version"].as_str()?.parse().ok()?,
            path: format!("/api/v1/namespaces/{namespace}/secrets/{}", metadata["name"].as_str()?),
            namespace,
            status: labels["status"].as_str()?.to_owned(),
            labels: labels.clone(),
        })
    }

    fn is_marked(&self, label: &str) -> bool {
        self.labels[label].as_str().and_then(|number| number.parse().ok()) == Some(self.number)
    }

    fn is_of_our_release(&self) -> bool {
        self.labels[DIGEST_LABEL].is_string()
    }

    fn is_pending(&self) -> bool {
        self.status.starts_with("pending")
    }
}

impl Observed {
    /// The running revision of every release that Quorate has installed.
    pub const DEPLOYED: &str = "/api/v1/secrets?labelSelector=owner%3Dhelm,status%3Ddeployed,quorate/digest";

    /// Each one's name and namespace, and whether it has values of the user's.
    pub fn deployed(&self) -> impl Iterator<Item = (&str, &str, bool)> {
        self.deployed.iter().filter_map(|secret| {
            let (metadata, labels) = (&secret["metadata"], &secret["metadata"]["labels"]);
            Some((labels["name"].as_str()?, metadata["namespace"].as_str()?, labels[VALUES_LABEL] != NO_VALUES))
        })
    }

    /// The revisions of releases with these names, in any namespace.
    pub fn query(releases: &[Release]) -> String {
        let names: Vec<&str> = releases.iter().map(|release| release.name.as_str()).collect();
        format!("/api/v1/secrets?labelSelector=owner%3Dhelm,name+in+({})", names.join(","))
    }

    /// Objects that a built-in add-on has however it was installed.
    pub fn signs(releases: &[Release]) -> BTreeSet<&'static str> {
        releases.iter().filter_map(|release| release.builtin).flat_map(signs).copied().collect()
    }

    pub fn state(&self, release: &Release) -> State {
        let named = self.revisions.iter().filter(|secret| secret["metadata"]["labels"]["name"] == release.name);
        let (mut here, elsewhere): (Vec<_>, Vec<_>) =
            named.filter_map(Revision::read).partition(|revision| revision.namespace == release.namespace);
        here.sort_by_key(|revision| revision.number);
        let mut pending = Vec::new();
        while let Some(own) = here.pop_if(|last| last.is_pending() && last.is_marked(REVISION_LABEL)) {
            pending.push(own);
        }
        let next = here.last().map_or(1, |last| last.number + 1);
        let Some(last) = here.last().filter(|last| last.status != "uninstalled") else {
            let moved = elsewhere.into_iter().find(|other| other.is_of_our_release() && other.status != "uninstalled");
            return match (moved, self.foreign_sign(release)) {
                _ if !pending.is_empty() => State::Outdated { pending, half_removed: false, runs: false, next },
                (Some(other), _) => State::Elsewhere(other.namespace),
                _ if release.chart.is_none() => State::Settled,
                (None, Some(sign)) => State::Foreign(format!("{sign} exists")),
                (None, None) => State::Outdated { pending, half_removed: false, runs: false, next },
            };
        };
        if !last.is_of_our_release() {
            return State::Foreign(format!("its Helm release in {} was not made by Quorate", release.namespace));
        }
        if last.is_pending() {
            return State::Busy(last.clone());
        }
        let worked = here.iter().rfind(|revision| revision.is_marked(READY_LABEL));
        let kept = worked.map(|revision| &revision.labels[VALUES_LABEL]).filter(|digest| **digest != NO_VALUES);
        let kept = kept.filter(|_| release.omits_values());
        let is_as_wanted = release.chart.is_some()
            && pending.is_empty()
            && last.status == "deployed"
            && last.is_marked(REVISION_LABEL)
            && last.labels[DIGEST_LABEL] == release.digest()
            && last.labels[VALUES_LABEL] == kept.cloned().unwrap_or_else(|| release.own_digest().into());
        match is_as_wanted {
            true if last.is_marked(READY_LABEL) => State::Settled,
            true => State::Unsettled(last.clone()),
            false if kept.is_some() => State::ValuesOmitted,
            false => {
                State::Outdated { pending, half_removed: last.status == "uninstalling", runs: worked.is_some(), next }
            }
        }
    }

    /// The Secrets of the revisions whose objects Helm may delete: the last that was deployed, and all after it.
    pub fn current_revisions(&self, release: &Release) -> Vec<String> {
        let named = self.revisions.iter().filter(|secret| secret["metadata"]["labels"]["name"] == release.name);
        let mut here: Vec<Revision> = named.filter_map(Revision::read).collect();
        here.retain(|revision| revision.namespace == release.namespace && revision.status != "uninstalled");
        let deployed = here.iter().filter(|revision| revision.status == "deployed").map(|it| it.number).max();
        here.into_iter().filter(|revision| Some(revision.number) >= deployed).map(|revision| revision.path).collect()
    }

    fn foreign_sign(&self, release: &Release) -> Option<&'static str> {
        let is_foreign = |path: &&str| self.signs.get(*path).is_some_and(|object| !release.owns(object));
        signs(release.builtin?).iter().copied().find(is_foreign)
    }
}

fn signs(builtin: Builtin) -> &'static [&'static str] {
    match builtin {
        Builtin::Cilium => &["/apis/apps/v1/namespaces/kube-system/daemonsets/cilium"],
        Builtin::Calico => &[
            "/apis/apps/v1/namespaces/kube-system/daemonsets/calico-node",
            "/apis/apps/v1/namespaces/tigera-operator/deployments/tigera-operator",
        ],
        Builtin::Flannel => &[
            "/apis/apps/v1/namespaces/kube-flannel/daemonsets/kube-flannel-ds",
            "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-flannel",
        ],
        Builtin::MetalLb => &["/apis/apiextensions.k8s.io/v1/customresourcedefinitions/ipaddresspools.metallb.io"],
        Builtin::MetricsServer => &["/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io"],
    }
}
