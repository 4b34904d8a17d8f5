//! The cluster's identity: founding it, resuming a founding, and entering hosts in it.

use quorate_model::base::{Code, NodeName, Role, SHARED_KEYS, list};
use quorate_model::cluster::{Host, Settings};
use quorate_model::stored::{Claim, Founders, Identity};

use super::{Action, Graph, Inputs, Milestone, StepId, Target};

/// What every later step builds on.
pub struct Start {
    /// The claim whose identity and settings the hosts' records get first.
    base: Claim,
    /// The control plane that holds the shared keys, once the cluster is founded.
    pub signer: NodeName,
    /// The first members, while none of them has started: only then may a host be given the list.
    pub unstarted: Option<Founders>,
}

pub fn begin(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) -> Option<Start> {
    let control_planes = || targets.iter().filter(|target| target.host.has(Role::ControlPlane));
    let start = match inputs.observed.running() {
        // Workers without a control plane have a cluster, whose keys only a backup can bring.
        None if inputs.observed.joined().next().is_some() && inputs.observed.restored.is_none() => {
            return without_keys(graph);
        }
        None => found(graph, inputs, control_planes().next()?.host),
        Some(running) => {
            let unstarted = unstarted_founders(graph, inputs);
            let pending = inputs.observed.records().find(|(_, record)| record.pending_keys.is_some());
            let holder = control_planes()
                .find(|target| SHARED_KEYS.iter().all(|key| target.contents.keys.shared.contains_key(*key)));
            let holder = holder.or_else(|| super::adopted::best_signer(inputs, targets));
            let Some(signer) = pending.map(|(name, _)| name).or(holder.map(Target::name)) else {
                return without_keys(graph);
            };
            let found = pending.map(|(name, record)| {
                let (claim, founders) = (Box::new(record.claim.clone()), record.founders.clone().unwrap_or_default());
                graph.add(Some(name), Action::Found { claim, founders }, [])
            });
            graph.reach(None, Milestone::Founded, found);
            let mut base = running.clone();
            if !inputs.observed.joined().any(|name| inputs.observed.is_recorded(name)) {
                base.cluster.name.clone_from(&inputs.cluster.name);
            }
            Start { base, signer: signer.clone(), unstarted }
        }
    };
    for target in targets {
        let claim = claim(inputs, &start, target);
        let claimed = claim.map(|action| graph.add(Some(target.name()), action, graph.at(Milestone::Founded)));
        graph.reach(Some(target.name()), Milestone::Claimed, claimed);
    }
    Some(start)
}

fn without_keys(graph: &mut Graph) -> Option<Start> {
    let fix = "bring one back, restore /etc/kubernetes/pki on one, or `quorate restore` a backup; Quorate never makes a second CA";
    graph.findings.push(Code::KeysMissing.error("no control plane that answers holds the cluster's keys", fix));
    None
}

fn found(graph: &mut Graph, inputs: &Inputs, signer: &Host) -> Start {
    let cluster = inputs.cluster;
    let founders: Founders =
        cluster.with_role(Role::Etcd).map(|host| (host.name.clone(), host.addresses.peer_url())).collect();
    let base = Claim {
        cluster: Identity { name: cluster.name.clone(), id: inputs.fresh_id.to_owned() },
        name: signer.name.clone(),
        roles: signer.roles.clone(),
        addresses: signer.addresses,
        declared: signer.declared(),
        extras: signer.extras.only_root(),
        // Tuning is recorded once it runs, so that deleting a bad flag from the file is enough to be rid of it.
        settings: Settings { tuning: cluster.settings.tuning.at_founding(), ..cluster.settings.clone() },
        revision: 1,
    };
    let found =
        graph.add(Some(&signer.name), Action::Found { claim: Box::new(base.clone()), founders: founders.clone() }, []);
    graph.reach(None, Milestone::Founded, [found]);
    Start { base, signer: signer.name.clone(), unstarted: Some(founders) }
}

/// The recorded first members, if etcd has started nowhere. They count, and not the file.
fn unstarted_founders(graph: &mut Graph, inputs: &Inputs) -> Option<Founders> {
    let observed = inputs.observed;
    let founders = observed.records().find_map(|(_, record)| record.founders.as_ref())?;
    let has_started = |name: &NodeName| {
        observed.has_etcd_data(name) || observed.record(name).is_some_and(|record| record.founders.is_none())
    };
    if founders.keys().any(has_started) || observed.etcd.hosts.values().any(|local| local.data.is_some()) {
        return None;
    }
    let is_at_hand = |name: &NodeName| {
        let host = inputs.cluster.hosts.get(name).filter(|_| observed.facts.contains_key(name));
        host.is_some_and(|host| host.has(Role::Etcd) && host.addresses.peer_url() == founders[name])
    };
    let missing: Vec<&NodeName> = founders.keys().filter(|name| !is_at_hand(name)).collect();
    if !missing.is_empty() {
        let message =
            format!("the creation of this cluster was interrupted, and cannot go on without {}", list(&missing));
        let fix = "list its first etcd members as they were and let them answer, or start afresh with `quorate reset`";
        let members = founders.iter().map(|(name, url)| format!("first member {name}: {url}"));
        graph.findings.push(Code::FounderMissing.error(message, fix).on_all(missing).details(members));
    }
    Some(founders.clone())
}

pub(super) fn claim_of(host: &Host, base: &Claim) -> Claim {
    Claim {
        name: host.name.clone(),
        roles: host.roles.clone(),
        addresses: host.addresses,
        declared: host.declared(),
        extras: host.extras.clone(),
        ..base.clone()
    }
    .to_store()
}

/// The record until [`record_settings`]: old extras and addresses stay, to tell a later run what is left to do.
fn first_claim(inputs: &Inputs, start: &Start, host: &Host) -> Claim {
    let stored = inputs.observed.record(&host.name).map(|record| record.claim.extras.clone()).unwrap_or_default();
    let addresses = inputs.observed.moving_from(host).unwrap_or(host.addresses);
    Claim { extras: stored.under(&host.extras.only_root()), addresses, ..claim_of(host, &start.base) }
}

fn claim(inputs: &Inputs, start: &Start, target: &Target) -> Option<Action> {
    let (claim, record, stored) = (
        first_claim(inputs, start, target.host),
        target.facts.record.as_ref(),
        inputs.observed.stored_claim(target.name()),
    );
    // A folder that someone else has filled stays theirs.
    let is_free = |tree: &&String| {
        !target.contents.inspection.present.contains(*tree)
            && record.is_none_or(|record| !record.owned.trees.contains(*tree))
    };
    let trees: std::collections::BTreeSet<String> = target.desired.trees.iter().filter(is_free).cloned().collect();
    let founders = start.unstarted.clone().filter(|founders| founders.contains_key(target.name()));
    let is_current = stored == Some(&claim) && trees.is_empty();
    (!is_current).then(|| Action::Claim { claim: Box::new(claim), founders, trees })
}

/// Once the cluster runs with new settings, they become the ones that an omitted field keeps.
pub fn record_settings(graph: &mut Graph, inputs: &Inputs, start: &Start, targets: &[Target]) {
    // An adopted cluster's objects follow the recorded settings, and cannot while the API is down.
    let is_blind = inputs.observed.adoption.as_ref().is_some_and(|adoption| adoption.objects.is_none());
    let base = match inputs.cluster.settings == start.base.settings || is_blind {
        true => start.base.clone(),
        false => {
            Claim { settings: inputs.cluster.settings.clone(), revision: start.base.revision + 1, ..start.base.clone() }
        }
    };
    // One dead worker must not keep the others' settings from being recorded.
    let core = targets.iter().filter(|target| target.host.is_trusted());
    let proof: Vec<StepId> =
        core.flat_map(|target| graph.steps_on(Some(target.name()))).chain(graph.steps_on(None)).collect();
    let mut first = None;
    let (signer, others): (Vec<_>, Vec<_>) = targets.iter().partition(|target| *target.name() == start.signer);
    for target in signer.into_iter().chain(others) {
        let claim = Box::new(claim_of(target.host, &base));
        if *claim == first_claim(inputs, start, target.host) {
            continue;
        }
        let needs =
            [graph.steps_on(Some(target.name())), first.map_or_else(|| proof.clone(), |first| vec![first])].concat();
        let id = graph.add(Some(target.name()), Action::RecordSettings { claim }, needs);
        first = first.or(Some(id).filter(|_| target.host.is_trusted()));
    }
}
