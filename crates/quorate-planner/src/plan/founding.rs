//! The cluster's identity: founding it, resuming a founding, and entering hosts in it.

use std::collections::BTreeMap;

use quorate_model::base::{Finding, NodeName, Role, SHARED_KEYS, list};
use quorate_model::cluster::{Host, Settings, Tuning};
use quorate_model::stored::{Claim, Founders, Identity};

use super::{Action, Inputs, Plan, Site, StepId};

/// What every later step builds on.
pub struct Start {
    /// The claim whose identity and settings the hosts' records get first.
    base: Claim,
    /// The control plane that holds the shared keys, once `found` is done.
    pub signer: NodeName,
    pub found: Option<StepId>,
    pub claims: BTreeMap<NodeName, StepId>,
    /// The first members, while none of them has started: only then may a host be given the list.
    pub unstarted: Option<Founders>,
}

pub fn begin(plan: &mut Plan, inputs: &Inputs, sites: &[Site]) -> Option<Start> {
    let control_planes = || sites.iter().filter(|site| site.host.has(Role::ControlPlane));
    let mut start = match inputs.survey.running() {
        // Workers without a control plane have a cluster, whose keys only a backup can bring.
        None if inputs.survey.joined().next().is_some() && inputs.survey.restored.is_none() => {
            return without_keys(plan);
        }
        None => found(plan, inputs, control_planes().next()?.host),
        Some(running) => {
            let unstarted = unstarted_founders(plan, inputs);
            let pending = inputs.survey.records().find(|(_, record)| record.pending_keys.is_some());
            let holder = control_planes()
                .find(|site| SHARED_KEYS.iter().all(|key| site.contents.keys.shared.contains_key(*key)));
            let holder = holder.or_else(|| super::adopted::best_signer(inputs, sites));
            let Some(signer) = pending.map(|(name, _)| name).or(holder.map(Site::name)) else {
                return without_keys(plan);
            };
            let found = pending.map(|(name, record)| {
                let (claim, founders) = (Box::new(record.claim.clone()), record.founders.clone().unwrap_or_default());
                plan.add(Some(name), Action::Found { claim, founders }, [])
            });
            let mut base = running.clone();
            if !inputs.survey.joined().any(|name| inputs.survey.is_recorded(name)) {
                base.cluster.name.clone_from(&inputs.cluster.name);
            }
            Start { base, signer: signer.clone(), found, claims: BTreeMap::new(), unstarted }
        }
    };
    for site in sites {
        if let Some(action) = claim(&start, site, inputs.survey.stored_claim(site.name())) {
            start.claims.insert(site.name().clone(), plan.add(Some(site.name()), action, start.found));
        }
    }
    Some(start)
}

fn without_keys(plan: &mut Plan) -> Option<Start> {
    let fix = "bring one back, restore /etc/kubernetes/pki on one, or `quorate restore` a backup; Quorate never makes a second CA";
    plan.findings.push(Finding::error("keys-missing", "no control plane that answers holds the cluster's keys", fix));
    None
}

fn found(plan: &mut Plan, inputs: &Inputs, signer: &Host) -> Start {
    let cluster = inputs.cluster;
    let founders: Founders =
        cluster.with_role(Role::Etcd).map(|host| (host.name.clone(), host.addresses.peer_url())).collect();
    let base = Claim {
        cluster: Identity { name: cluster.name.clone(), id: inputs.fresh_id.to_owned() },
        name: signer.name.clone(),
        roles: signer.roles.clone(),
        addresses: signer.addresses,
        declared: signer.declared(),
        // Tuning is recorded once it runs, so that deleting a bad flag from the file is enough to be rid of it.
        settings: Settings { tuning: Tuning::default(), ..cluster.settings.clone() },
        revision: 1,
    };
    let found =
        plan.add(Some(&signer.name), Action::Found { claim: Box::new(base.clone()), founders: founders.clone() }, []);
    Start { base, signer: signer.name.clone(), found: Some(found), claims: BTreeMap::new(), unstarted: Some(founders) }
}

/// The recorded first members, if etcd has started nowhere. They count, and not the file.
fn unstarted_founders(plan: &mut Plan, inputs: &Inputs) -> Option<Founders> {
    let survey = inputs.survey;
    let founders = survey.records().find_map(|(_, record)| record.founders.as_ref())?;
    let has_started = |name: &NodeName| {
        survey.has_etcd_data(name) || survey.record(name).is_some_and(|record| record.founders.is_none())
    };
    if founders.keys().any(has_started) || survey.etcd.hosts.values().any(|local| local.data.is_some()) {
        return None;
    }
    let is_at_hand = |name: &NodeName| {
        let host = inputs.cluster.hosts.get(name).filter(|_| survey.facts.contains_key(name));
        host.is_some_and(|host| host.has(Role::Etcd) && host.addresses.peer_url() == founders[name])
    };
    let missing: Vec<&NodeName> = founders.keys().filter(|name| !is_at_hand(name)).collect();
    if !missing.is_empty() {
        let message =
            format!("the founding of this cluster was interrupted, and cannot go on without {}", list(&missing));
        let fix = "list its first etcd members as they were and let them answer, or start afresh with `quorate reset`";
        let members = founders.iter().map(|(name, url)| format!("first member {name}: {url}"));
        plan.findings.push(Finding::error("founder-missing", message, fix).on_all(missing).details(members));
    }
    Some(founders.clone())
}

fn claim_of(host: &Host, base: &Claim) -> Claim {
    Claim {
        name: host.name.clone(),
        roles: host.roles.clone(),
        addresses: host.addresses,
        declared: host.declared(),
        ..base.clone()
    }
    .to_store()
}

fn claim(start: &Start, site: &Site, stored: Option<&Claim>) -> Option<Action> {
    let (claim, record) = (claim_of(site.host, &start.base), site.facts.record.as_ref());
    // A folder that someone else has filled stays theirs.
    let is_free = |tree: &&String| {
        !site.contents.inspection.present.contains(*tree)
            && record.is_none_or(|record| !record.owned.trees.contains(*tree))
    };
    let trees: std::collections::BTreeSet<String> = site.needs.trees.iter().filter(is_free).cloned().collect();
    let founders = start.unstarted.clone().filter(|founders| founders.contains_key(site.name()));
    let is_current = stored == Some(&claim) && trees.is_empty();
    (!is_current).then(|| Action::Claim { claim: Box::new(claim), founders, trees })
}

/// Once the cluster runs with new settings, they become the ones that an omitted field keeps.
pub fn record_settings(plan: &mut Plan, inputs: &Inputs, start: &Start, sites: &[Site]) {
    // An adopted cluster's objects follow the recorded settings, and cannot while the API is down.
    let is_blind = inputs.survey.adoption.as_ref().is_some_and(|adoption| adoption.objects.is_none());
    if inputs.cluster.settings == start.base.settings || is_blind {
        return;
    }
    let base =
        Claim { settings: inputs.cluster.settings.clone(), revision: start.base.revision + 1, ..start.base.clone() };
    let mut by_host: BTreeMap<Option<NodeName>, Vec<StepId>> = BTreeMap::new();
    for step in &plan.steps {
        by_host.entry(step.host.clone()).or_default().push(step.id);
    }
    let steps_on = |host: Option<&NodeName>| by_host.get(&host.cloned()).into_iter().flatten().copied();
    // One dead worker must not keep the others' settings from being recorded.
    let core = sites.iter().filter(|site| site.host.is_trusted());
    let proof: Vec<StepId> = core.flat_map(|site| steps_on(Some(site.name()))).chain(steps_on(None)).collect();
    let mut first = None;
    for site in sites
        .iter()
        .filter(|site| *site.name() == start.signer)
        .chain(sites.iter().filter(|site| *site.name() != start.signer))
    {
        if claim_of(site.host, &base) == claim_of(site.host, &start.base) {
            continue;
        }
        let needs = first.map_or_else(|| proof.clone(), |first| steps_on(Some(site.name())).chain([first]).collect());
        let id =
            plan.add(Some(site.name()), Action::RecordSettings { claim: Box::new(claim_of(site.host, &base)) }, needs);
        first.get_or_insert(id);
    }
}
