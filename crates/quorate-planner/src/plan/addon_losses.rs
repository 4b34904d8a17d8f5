//! The objects that Helm deletes in an upgrade or an uninstall, and what goes with them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use quorate_model::base::json::text;
use quorate_model::base::{counted, list};
use quorate_model::observed::{Metadata, Object};
use quorate_model::spec;
use serde_json::Value;

use crate::plan::Loss;

const CLAIM: &str = "PersistentVolumeClaim";
/// The cluster makes these again by itself.
const PASSING_KINDS: [&str; 5] = ["Event", "Endpoints", "EndpointSlice", "Lease", "ControllerRevision"];
const IN_EVERY_NAMESPACE: [(&str, &str); 2] = [("ServiceAccount", "default"), ("ConfigMap", "kube-root-ca.crt")];

/// An object as Helm tells it from others, which is without its version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    pub kind: String,
    pub group: String,
    /// Empty for those kinds without one that can hold data.
    pub namespace: String,
    pub name: String,
}

impl ObjectName {
    fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        let group = api_version.rsplit_once('/').map_or("", |(group, _)| group);
        let is_global = matches!((group, kind), ("", "Namespace" | "PersistentVolume") | ("apiextensions.k8s.io", _));
        let namespace = if is_global { "" } else { namespace };
        Self { kind: kind.into(), group: group.into(), namespace: namespace.into(), name: name.into() }
    }

    pub fn is_namespace(&self) -> bool {
        self.group.is_empty() && self.kind == "Namespace"
    }

    pub fn is_definition(&self) -> bool {
        self.kind == "CustomResourceDefinition"
    }

    pub fn is_volume(&self) -> bool {
        self.group.is_empty() && self.kind == "PersistentVolume"
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}

/// The objects of a release's manifest, by name. `None` if it cannot be read.
pub fn objects_in(manifest: &str, namespace: &str) -> Option<BTreeMap<ObjectName, Value>> {
    let mut objects = BTreeMap::new();
    // Helm takes the last of two equal keys.
    let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    for (_, document) in spec::documents(manifest) {
        if document.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#')) {
            continue;
        }
        let object: Value = serde_saphyr::from_str_with_options(&document, options.clone()).ok()?;
        for item in object["items"].as_array().map_or(std::slice::from_ref(&object), Vec::as_slice) {
            let metadata = &item["metadata"];
            let own = metadata["namespace"].as_str().filter(|own| !own.is_empty()).unwrap_or(namespace);
            let name = ObjectName::new(text(&item["apiVersion"]), text(&item["kind"]), own, text(&metadata["name"]));
            objects.extend((!name.kind.is_empty()).then(|| (name, item.clone())));
        }
    }
    Some(objects)
}

pub fn is_kept(object: &Value) -> bool {
    object["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
}

/// The objects that one run of Helm deletes.
pub struct Dropped(pub BTreeSet<ObjectName>);

impl Dropped {
    pub fn summary(&self) -> Option<String> {
        tally(self.0.iter().map(|object| object.kind.as_str()))
    }

    /// Adds those of `objects` that the cluster deletes with their owner.
    pub fn add_dependants(&mut self, version: &str, kind: &str, objects: &[Object]) {
        let name = |own: &Metadata| ObjectName::new(version, kind, &own.namespace, &own.name);
        let owned = objects.iter().map(|object| &object.metadata).filter(|metadata| self.owner_of(metadata).is_some());
        self.0.extend(owned.map(name).collect::<Vec<_>>());
    }

    /// A manifest does not show which kinds have no namespace, so an owner of that name in any namespace counts, unless
    /// it is a StatefulSet.
    fn owner_of(&self, metadata: &Metadata) -> Option<&ObjectName> {
        metadata.owner_references.iter().find_map(|owner| {
            let named = ObjectName::new(&owner.api_version, &owner.kind, &metadata.namespace, &owner.name);
            let is_namesake =
                |own: &&ObjectName| (&own.kind, &own.group, &own.name) == (&named.kind, &named.group, &named.name);
            self.0.iter().filter(is_namesake).find(|own| own.namespace == named.namespace || own.kind != "StatefulSet")
        })
    }

    /// The claims among them, and those that the cluster deletes with them. `claims` are all that exist.
    pub fn lost_claims(&self, claims: &[Object]) -> Vec<Loss> {
        let lost = |Object { metadata }: &Object| {
            let name = ObjectName::new("v1", CLAIM, &metadata.namespace, &metadata.name);
            let why = match self.owner_of(metadata) {
                Some(owner) => format!(", which belongs to the {owner}"),
                None => self.0.contains(&name).then(String::new)?,
            };
            Some(Loss::Object { name: name.to_string(), with: format!("{why}, and as a rule its volume") })
        };
        claims.iter().filter_map(lost).collect()
    }

    /// What is lost with a Namespace or a definition. `inside` has the metadata of what it holds, by version and kind.
    pub fn lost_with(&self, holder: &ObjectName, inside: &[(String, String, Vec<Object>)]) -> Option<Loss> {
        let all = inside.iter().flat_map(|(version, kind, objects)| objects.iter().map(move |it| (version, kind, it)));
        let counts = |(version, kind, Object { metadata }): &(&String, &String, &Object)| {
            let name = ObjectName::new(version, kind, &metadata.namespace, &metadata.name);
            let is_made_again = PASSING_KINDS.contains(&kind.as_str())
                || IN_EVERY_NAMESPACE.contains(&(kind, &name.name))
                || *kind == "Secret" && metadata.label("owner") == Some("helm")
                || metadata.owner_references.iter().any(|owner| owner.controller);
            let is_data = holder.is_definition() || *kind == CLAIM || !is_made_again;
            is_data && !self.0.contains(&name)
        };
        let held = tally(all.filter(counts).map(|(_, kind, _)| kind.as_str()))?;
        Some(Loss::Object { name: holder.to_string(), with: format!(", with {held}") })
    }
}

fn tally<'a>(kinds: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    kinds.for_each(|kind| *counts.entry(kind).or_default() += 1);
    let one = |(kind, count): (&&str, &usize)| match kind.ends_with(['s', 'y']) {
        true => format!("{count} of {kind}"),
        false => counted(*count, kind),
    };
    (!counts.is_empty()).then(|| list(counts.iter().map(one)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const MANIFEST: &str = "---\n# Source: a.yaml\n---
{apiVersion: v1, kind: Namespace, metadata: {name: team, namespace: stray}}
---
apiVersion: v1
kind: List
items:
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db, namespace: team, labels: {a: b, a: c}}}
- {apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: own}}
- {apiVersion: v1, kind: Secret, metadata: {name: s, annotations: {helm.sh/resource-policy: keep}}}
";

    fn dropped() -> Dropped {
        let objects = objects_in(MANIFEST, "default").unwrap();
        Dropped(objects.into_iter().filter(|(_, object)| !is_kept(object)).map(|(name, _)| name).collect())
    }

    fn object(namespace: &str, name: &str, owner: Option<&str>) -> Object {
        let owners = owner
            .map(|name| json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "controller": true}]));
        crate::testing::object(json!({"metadata": {"namespace": namespace, "name": name, "ownerReferences": owners}}))
    }

    #[test]
    fn a_claim_is_lost_by_itself_or_with_its_owner() {
        assert_eq!(dropped().summary().unwrap(), "1 Namespace, 1 PersistentVolumeClaim and 1 StatefulSet");
        let claims =
            [object("default", "own", None), object("team", "data", Some("db")), object("default", "x", Some("db"))];
        let lost = Vec::from_iter(dropped().lost_claims(&claims).into_iter().map(|loss| loss.id()));
        assert_eq!(lost, ["PersistentVolumeClaim default/own", "PersistentVolumeClaim team/data"]);
    }

    #[test]
    fn a_claim_is_lost_with_the_owner_of_its_stateful_set() {
        let mut dropped = Dropped([ObjectName::new("db.test/v1", "Database", "default", "main")].into());
        let owners = json!([{"apiVersion": "db.test/v1", "kind": "Database", "name": "main"}]);
        let set = json!({"metadata": {"namespace": "team", "name": "db", "ownerReferences": owners}});
        dropped.add_dependants("apps/v1", "StatefulSet", &[crate::testing::object(set)]);
        assert_eq!(dropped.lost_claims(&[object("team", "data", Some("db"))]).len(), 1);
    }

    #[test]
    fn a_namespace_is_a_loss_only_with_what_nothing_makes_again() {
        let (dropped, team) = (dropped(), ObjectName::new("v1", "Namespace", "", "team"));
        let of =
            |version: &str, kind: &str, objects: &[Object]| (version.to_owned(), kind.to_owned(), objects.to_vec());
        let mut inside = vec![
            of("apps/v1", "StatefulSet", &[object("team", "db", None)]),
            of("v1", "Pod", &[object("team", "db-0", Some("db"))]),
            of("v1", "ServiceAccount", &[object("team", "default", None)]),
        ];
        assert_eq!(dropped.lost_with(&team, &inside), None);
        inside.push(of("v1", "Secret", &[object("team", "a", None), object("team", "b", None)]));
        assert_eq!(dropped.lost_with(&team, &inside).unwrap().to_string(), "the Namespace team, with 2 Secrets");
    }
}
