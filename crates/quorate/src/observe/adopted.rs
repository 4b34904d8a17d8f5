//! The part of an observation that only a cluster made by another tool needs.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use quorate_model::base::NodeName;
use quorate_model::observed::{Facts, Observation};
use quorate_model::rpc::Fingerprint;
use quorate_planner::render::adopted::inherit;
use quorate_planner::render::adopted::objects::OBJECTS;
use quorate_planner::resolve::adopted;
use quorate_planner::resolve::adopted::Seen;
use serde_json::Value;

use crate::observe;
use crate::remote::fleet::Fleet;
use crate::ssh::CallError;

type Digests = BTreeMap<NodeName, BTreeMap<String, String>>;

/// Gives the hosts that could not be read.
pub async fn recognise(fleet: &Fleet, observed: &mut Observation) -> Vec<(NodeName, CallError)> {
    if !adopted::is_candidate(observed) {
        return Vec::new();
    }
    let (objects, (named, failures)) = tokio::join!(objects(fleet, observed), named(fleet, observed));
    observed.facts.retain(|name, _| failures.iter().all(|(failed, _)| failed != name));
    quorate_planner::resolve::adopted::recognise(observed, Seen { objects, named });
    failures
}

async fn objects(fleet: &Fleet, observed: &Observation) -> Option<BTreeMap<String, Value>> {
    observed.nodes.as_ref()?;
    observe::api(fleet, observed).try_get_all(&OBJECTS).await.ok()
}

/// The files that the control planes name, then the same files on the hosts that might inherit them.
async fn named(fleet: &Fleet, observed: &Observation) -> (Digests, Vec<(NodeName, CallError)>) {
    let (planes, others): (Vec<_>, Vec<_>) =
        observed.facts.iter().partition(|(_, facts)| facts.installation.api_server().is_some());
    let mut failures = Vec::new();
    let own = |&(name, facts): &(&NodeName, &Facts)| {
        let (paths, mounts) = inherit::named_files(&facts.installation);
        (name.clone(), Fingerprint { paths, mounts })
    };
    let mut digests = ask(fleet, planes.iter().map(own).collect(), &mut failures).await;
    let mut paths = BTreeSet::new();
    for (name, facts) in planes {
        let theirs = digests.get(name).into_iter().flat_map(BTreeMap::keys);
        paths.extend(theirs.map(|path| inherit::on_joiner(&facts.installation, path)));
    }
    let same =
        |(name, _): (&NodeName, &Facts)| (name.clone(), Fingerprint { paths: paths.clone(), mounts: Vec::new() });
    digests.extend(ask(fleet, others.into_iter().map(same).collect(), &mut failures).await);
    (digests, failures)
}

async fn ask(fleet: &Fleet, calls: Vec<(NodeName, Fingerprint)>, failures: &mut Vec<(NodeName, CallError)>) -> Digests {
    let mut digests = Digests::new();
    let one = async |(name, call): (NodeName, Fingerprint)| {
        let reply = observe::in_time(&name, fleet.call(&name, call)).await;
        (name, reply)
    };
    for (name, reply) in join_all(calls.into_iter().map(one)).await {
        match reply {
            Ok(reply) => drop(digests.insert(name, reply)),
            Err(error) => failures.push((name, error)),
        }
    }
    digests
}
