//! Where a release stands, from the labels of the Secrets in which Helm keeps its revisions.

use std::collections::{BTreeMap, BTreeSet};

use super::objects::{Labels, Metadata, Object, Workload};
use crate::cluster::addons::Release;
use crate::cluster::addons::release::{DIGEST_LABEL, NO_VALUES, READY_LABEL, REVISION_LABEL, VALUES_LABEL};

/// Only metadata, so no release's values are ever read.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// What `query` lists.
    pub revisions: Vec<Object>,
    /// What [`Self::DEPLOYED`] lists.
    pub deployed: Vec<Object>,
    /// Those of `signs` that exist, by path.
    pub signs: BTreeMap<String, Workload>,
    /// By the name of a settled release.
    pub drifted: BTreeMap<String, Vec<Drifted>>,
}

/// An object of a release that someone has deleted or edited.
#[derive(Clone, Debug)]
pub struct Drifted {
    /// Its name, and what has become of it.
    pub title: String,
    /// The API's path for its kind.
    pub collection: String,
    pub name: String,
    /// As JSON.
    pub wanted: crate::base::Secret,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision {
    pub number: u64,
    /// Of its Secret.
    pub path: String,
    namespace: String,
    status: String,
    labels: Labels,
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
    fn read(Object { metadata }: &Object) -> Option<Self> {
        Some(Self {
            number: metadata.label("version")?.parse().ok()?,
            path: format!("/api/v1/namespaces/{}/secrets/{}", metadata.namespace, metadata.name),
            namespace: metadata.namespace.clone(),
            status: metadata.label("status")?.to_owned(),
            labels: metadata.labels.clone(),
        })
    }

    fn is_marked(&self, label: &str) -> bool {
        self.labels.get(label).and_then(|number| number.parse().ok()) == Some(self.number)
    }

    fn is_of_our_release(&self) -> bool {
        self.labels.contains_key(DIGEST_LABEL)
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
        self.deployed.iter().filter_map(|Object { metadata: own }| {
            Some((own.label("name")?, own.namespace.as_str(), own.label(VALUES_LABEL) != Some(NO_VALUES)))
        })
    }

    /// The revisions of releases with these names, in any namespace.
    pub fn query(releases: &[Release]) -> String {
        let names: Vec<&str> = releases.iter().map(|release| release.name.as_str()).collect();
        format!("/api/v1/secrets?labelSelector=owner%3Dhelm,name+in+({})", names.join(","))
    }

    /// Objects that a built-in add-on has however it was installed.
    pub fn signs(releases: &[Release]) -> BTreeSet<&'static str> {
        releases
            .iter()
            .filter_map(|release| release.builtin)
            .flat_map(|builtin| builtin.about().signs)
            .copied()
            .collect()
    }

    pub fn state(&self, release: &Release) -> State {
        let named = self.revisions.iter().filter(|secret| secret.metadata.label("name") == Some(&release.name));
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
        let kept = worked.and_then(|revision| revision.labels.get(VALUES_LABEL)).filter(|digest| **digest != NO_VALUES);
        let kept = kept.filter(|_| release.omits_values());
        let is_as_wanted = release.chart.is_some()
            && pending.is_empty()
            && last.status == "deployed"
            && last.is_marked(REVISION_LABEL)
            && last.labels.get(DIGEST_LABEL) == Some(&release.digest())
            && last.labels.get(VALUES_LABEL) == Some(kept.unwrap_or(&release.own_digest()));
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
        let named = self.revisions.iter().filter(|secret| secret.metadata.label("name") == Some(&release.name));
        let mut here: Vec<Revision> = named.filter_map(Revision::read).collect();
        here.retain(|revision| revision.namespace == release.namespace && revision.status != "uninstalled");
        let deployed = here.iter().filter(|revision| revision.status == "deployed").map(|it| it.number).max();
        here.into_iter().filter(|revision| Some(revision.number) >= deployed).map(|revision| revision.path).collect()
    }

    fn foreign_sign(&self, release: &Release) -> Option<&'static str> {
        let is_foreign = |path: &&str| self.signs.get(*path).is_some_and(|object| !release.owns(&object.metadata));
        release.builtin?.about().signs.iter().copied().find(is_foreign)
    }
}

impl Release {
    /// Helm writes this on every object of a release.
    pub fn owns(&self, object: &Metadata) -> bool {
        object.annotation("meta.helm.sh/release-name") == Some(&self.name)
            && object.annotation("meta.helm.sh/release-namespace") == Some(&self.namespace)
    }
}
