//! Brings hosts into the newest epoch: their dropped data goes aside, they hear of it, and the balancers take them back.

use std::collections::BTreeSet;

use quorate_model::base::{ETCD_KEPT_DIR, NodeName};
use quorate_model::observed::Survey;
use quorate_model::rpc::TellEpoch;

use super::founding::Start;
use super::{Inputs, Loss, Plan, Site, StepId, UpkeepStep};

/// All that a host gets afterwards waits for this, as it does for its claim.
pub(super) fn converge(plan: &mut Plan, inputs: &Inputs, start: &mut Start, sites: &[Site]) {
    let survey = inputs.survey;
    let Some(signed) = survey.epochs.newest.as_ref().filter(|_| survey.running().is_some()) else { return };
    for site in sites {
        let name = site.name();
        let mut then = |plan: &mut Plan, step: UpkeepStep| {
            let id = plan.add(Some(name), step.into(), start.claims.get(name).copied());
            start.claims.insert(name.clone(), id);
            id
        };
        if survey.dropped.contains_key(name) {
            let id = then(plan, UpkeepStep::SetAside);
            plan.steps[id].losses.extend(second_history(survey, name, &format!("stay only in {ETCD_KEPT_DIR}")));
        }
        // An adopted host gets no record for this alone. But a daemon that heard it first would take its member for dropped.
        let can_keep = survey.is_recorded(name) || site.facts.record.is_none() || site.needs.daemon_config.is_some();
        if survey.epochs.is_behind(name) && can_keep {
            then(
                plan,
                UpkeepStep::TellEpoch(Box::new(TellEpoch {
                    signed: signed.clone(),
                    is_member: survey.has_etcd_data(name),
                })),
            );
        }
    }
    let back: Vec<&Site> =
        sites.iter().filter(|site| signed.epoch.fenced.contains(&site.host.addresses.advertise)).collect();
    if !back.is_empty() {
        let needs: Vec<StepId> = back.iter().filter_map(|site| start.claims.get(site.name()).copied()).collect();
        let addresses: BTreeSet<_> = back.iter().map(|site| site.host.addresses.advertise).collect();
        let admitted = plan.add(None, UpkeepStep::Admit(addresses).into(), needs);
        start.claims.extend(back.iter().map(|site| (site.name().clone(), admitted)));
    }
}

/// `fate` says what becomes of the writes.
pub(super) fn second_history(survey: &Survey, name: &NodeName, fate: &str) -> Option<Loss> {
    let what = format!("any writes that {name} took apart from the cluster, which {fate}");
    (survey.dropped.get(name) == Some(&true)).then(|| Loss { id: format!("history/{name}"), what })
}
