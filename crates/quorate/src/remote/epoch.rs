//! Gathers the hosts' epochs, raises one, and tells it to every host that answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use quorate_model::base::NodeName;
use quorate_model::cluster::{DataIdentity, LogPosition};
use quorate_model::observed::{Epochs, EtcdView};
use quorate_model::rpc::{Call, GatherFacts, InspectData, ObserveEtcd, ReadEpoch, SignEpoch, TellEpoch, VerifyEpoch};
use quorate_model::stored::{Epoch, Signed};
use quorate_shared::clock::now;

use crate::remote::fleet::Fleet;
use crate::ssh::Session;

/// A rescue must not wait for a host that is dying.
const ANSWER_WITHIN: Duration = Duration::from_secs(4);

async fn ask<C: Call>(session: &Session, request: C) -> Option<C::Reply> {
    tokio::time::timeout(ANSWER_WITHIN, session.call(request)).await.ok()?.ok()
}

pub async fn gather(fleet: &Fleet) -> Epochs {
    let read = join_all(
        fleet.live().into_iter().map(async |session| Some((session.name().clone(), ask(&session, ReadEpoch).await??))),
    );
    let (heard, trusted): (BTreeMap<_, _>, _) = (read.await.into_iter().flatten().collect(), fleet.trusted());
    let mut candidates: Vec<_> = heard.iter().map(|(name, own)| (&own.signed, trusted.contains(name))).collect();
    candidates.sort_by_key(|(signed, is_trusted)| (signed.epoch.number, signed.epoch.revision, *is_trusted));
    candidates.dedup();
    let mut newest = None;
    while let (None, Some((signed, is_trusted))) = (&newest, candidates.pop()) {
        let judges = if is_trusted { Vec::new() } else { fleet.live_trusted() };
        let verdicts = judges.iter().map(|session| ask(session, VerifyEpoch(signed.clone())));
        newest = (join_all(verdicts).await.contains(&Some(true)) || is_trusted).then(|| signed.clone());
    }
    Epochs { newest, heard }
}

/// The hosts whose member the newest epoch has left behind, each with whether its data has diverged.
pub async fn dropped(fleet: &Fleet, epochs: &Epochs, view: &EtcdView) -> BTreeMap<NodeName, bool> {
    let judged = epochs.dropped(view).into_iter().map(async |name| {
        let report = fleet.call(&name, InspectData { read_log: true }).await;
        let committed = report.ok().and_then(|report| report.committed);
        (name, epochs.epoch().is_none_or(|epoch| epoch.has_diverged(committed)))
    });
    join_all(judged).await.into_iter().collect()
}

/// Drops every member but those on `hosts`. A cluster without records has none.
pub async fn raise(
    fleet: &Fleet,
    hosts: &BTreeSet<NodeName>,
    fork: Option<LogPosition>,
    mut fenced: BTreeSet<IpAddr>,
) -> Result<()> {
    let (mut members, mut cluster, mut own) = (BTreeMap::<NodeName, DataIdentity>::new(), None, BTreeSet::new());
    for name in hosts {
        let session = fleet.get(name)?;
        let (local, facts) = tokio::try_join!(session.call(ObserveEtcd::Quickly), session.call(GatherFacts))?;
        members.insert(name.clone(), local.data.with_context(|| format!("{name} has no data of etcd"))?);
        own.extend(facts.record.as_ref().map(|record| record.claim.addresses.advertise));
        cluster = cluster.or(facts.record.map(|record| record.claim.cluster.id));
    }
    let (Some(cluster), epochs) = (cluster, gather(fleet).await) else { return Ok(()) };
    let before = epochs.epoch();
    // What was fenced stays so, unless this history is the one that was dropped.
    let carries_on = epochs.dropped(&crate::remote::etcd::observe(fleet, hosts.iter().cloned()).await).is_empty();
    fenced.extend(before.filter(|_| carries_on).into_iter().flat_map(|epoch| epoch.fenced.iter().copied()));
    let fenced = &fenced - &own;
    let number = now().max(before.map_or(0, |epoch| epoch.number + 1));
    tell_all(fleet, sign(fleet, Epoch { cluster, number, revision: 0, members, fork, fenced }).await, hosts).await
}

/// Lets the balancers use these addresses again.
pub async fn admit(fleet: &Fleet, addresses: &BTreeSet<IpAddr>) -> Result<()> {
    let Some(Signed { epoch, .. }) = gather(fleet).await.newest else { return Ok(()) };
    let signed = sign(fleet, Epoch { revision: epoch.revision + 1, fenced: &epoch.fenced - addresses, ..epoch }).await;
    // Any other host has yet to hear of the epoch, and whether it is a member must then be said.
    let told = join_all(fleet.live().into_iter().map(async |session| {
        ask(&session, ReadEpoch).await?.filter(|own| own.signed.epoch.number == signed.epoch.number)?;
        ask(&session, TellEpoch { signed: signed.clone(), is_member: false }).await
    }));
    told.await.into_iter().flatten().next().context("no host took the epoch")
}

async fn sign(fleet: &Fleet, epoch: Epoch) -> Signed {
    let signers = fleet.live_trusted();
    let all = join_all(signers.iter().map(|session| ask(session, SignEpoch(epoch.clone())))).await;
    Signed { proofs: all.into_iter().flatten().max_by_key(Vec::len).unwrap_or_default(), epoch }
}

/// The members first: the others must not be dropped for an epoch that its own members lack.
async fn tell_all(fleet: &Fleet, signed: Signed, members: &BTreeSet<NodeName>) -> Result<()> {
    let request = TellEpoch { signed, is_member: false };
    let first = join_all(members.iter().map(|name| fleet.call(name, request.clone()))).await;
    // On an adopted cluster, some may have no record to keep it by.
    first.into_iter().reduce(Result::or).transpose()?;
    join_all(fleet.live().iter().map(|session| ask(session, request.clone()))).await;
    Ok(())
}
