//! Whether the CAs can be replaced now, and what must wait while they are.

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, NodeName, list};
use quorate_model::observed::{Contents, Observation};
use quorate_model::stored::JOURNAL;

use crate::plan::outage::cannot_spare;

/// A host that misses a phase would be locked out by the next.
pub fn obstacles(observed: &Observation) -> Vec<Finding> {
    if observed.adoption.is_some() {
        let message = "Quorate replaces the keys only of a cluster that it made";
        let fix = "follow Kubernetes' page on the manual rotation of CA certificates; `quorate certs renew` works here";
        return vec![Code::RotationNotPossible.error(message, fix)];
    }
    let members = observed.etcd.members().iter().filter_map(|member| member.name.parse::<NodeName>().ok());
    let known = observed.nodes.iter().flat_map(|nodes| nodes.keys().cloned()).chain(members);
    let mut absent: BTreeSet<NodeName> = known.filter(|name| observed.record(name).is_none()).collect();
    absent.extend(observed.unreachable.keys().cloned());
    let message = format!("replacing the CAs needs every host, and lacks {}", list(&absent));
    let fix = "list those hosts and let them answer, or take them out with `quorate remove`";
    let absent = (!absent.is_empty()).then(|| Code::RotationNotPossible.error(message, fix).on_all(&absent));
    absent
        .into_iter()
        .chain(cannot_spare(observed, observed.etcd.quorum(), observed.etcd.hosts.keys(), "replacing the CAs"))
        .collect()
}

/// The hosts' CAs and manifests differ from what is rendered until the last phase has ended.
pub fn unfinished(contents: &Contents) -> Option<Finding> {
    let holders = contents.hosts.iter().filter(|(_, host)| host.inspection.present.contains(JOURNAL));
    let holders: Vec<&NodeName> = holders.map(|(name, _)| name).collect();
    let fix =
        "run `quorate certs rotate-ca` or `rotate-keys`, whichever began it, until it says that the old keys are gone";
    (!holders.is_empty())
        .then(|| Code::RotationUnfinished.error("the cluster's keys are being replaced", fix).on_all(holders))
}
