//! Writes to the hosts' records outside a plan: how far a restore is, and one that was damaged.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::future::try_join_all;
use quorate_model::base::{Code, ETCD_ENV, Finding, NodeName};
use quorate_model::observed::Observation;
use quorate_model::rpc::{Inspect, InspectKeys, MendRecord, NoteRestore};
use quorate_model::spec::Loaded;
use quorate_model::stored::record::RecordFault;
use quorate_model::stored::{Record, Restoring};
use quorate_planner::plan::record;

use crate::remote::fleet::Fleet;

pub async fn note_restore(fleet: &Fleet, restoring: Option<&Restoring>) -> Result<()> {
    let sessions = fleet.live_trusted();
    Ok(try_join_all(sessions.iter().map(|session| session.call(NoteRestore(restoring.cloned())))).await.map(drop)?)
}

/// Gives the observation a record for each host whose own is damaged, and under the lock gives it to the host too.
pub async fn rebuild(fleet: &Fleet, loaded: &Loaded, observed: &mut Observation, is_locked: bool) -> Vec<Finding> {
    let damaged = observed.facts.iter().filter(|(_, facts)| facts.record_fault == Some(RecordFault::Damaged));
    let mut findings = Vec::new();
    for name in Vec::from_iter(damaged.map(|(name, _)| name.clone())) {
        let Some(record) = rebuilt_for(fleet, loaded, observed, &name).await else { continue };
        if is_locked && fleet.call(&name, MendRecord(record.clone())).await.is_err() {
            continue;
        }
        let (state, fix) = if is_locked {
            ("is rebuilt", "find out what damaged it")
        } else {
            ("can be rebuilt", "run `quorate apply`")
        };
        let message = format!("the record on {name} was damaged, and {state} from the host and its peers");
        findings.push(Code::RecordUnreadable.warning(message, fix).on(&name));
        observed.facts.entry(name).and_modify(|facts| (facts.record, facts.record_fault) = (Some(record), None));
    }
    findings
}

/// `None` unless the host has a CA of the cluster's.
async fn rebuilt_for(fleet: &Fleet, loaded: &Loaded, observed: &Observation, name: &NodeName) -> Option<Record> {
    let authorities = async |host: &NodeName| {
        let keys = fleet.call(host, InspectKeys { credentials: Vec::new() }).await.ok()?;
        Some(keys.shared.into_iter().filter(|(key, _)| key.ends_with("ca.crt")).collect::<BTreeSet<_>>())
    };
    let (own, mut is_ours) = (authorities(name).await?, false);
    for (peer, _) in observed.records() {
        is_ours |= authorities(peer).await.is_some_and(|theirs| !theirs.is_disjoint(&own));
    }
    let mut record = record::most(&loaded.spec, &loaded.origins, observed, name).filter(|_| is_ours)?;
    let look_for = record.owned.files.iter().cloned().collect();
    let present = fleet.call(name, Inspect { look_for, ..Inspect::default() }).await.ok()?.present;
    // An empty file does not count as there, and Quorate writes one.
    record.owned.files.retain(|path| present.contains(path) || path == ETCD_ENV);
    Some(record)
}
